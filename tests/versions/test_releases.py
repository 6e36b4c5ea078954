import subprocess
import sys

import pytest

from pt2kit.errors import UnsupportedError
from pt2kit.schema.manifest import Feature
from pt2kit.schema.model import Usage
from pt2kit.schema.program import SCHEMA_VERSION
from pt2kit.versions.features import gaps
from pt2kit.versions.releases import NEWEST, RELEASES, find_release, nearest_release, writer_of


def test_the_table_has_no_holes_and_ends_at_our_schema():
    assert [row.name for row in RELEASES] == [f"2.{n}" for n in range(1, len(RELEASES) + 1)]
    assert [row.schema for row in RELEASES] == sorted(row.schema for row in RELEASES)
    assert NEWEST.schema == SCHEMA_VERSION


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("2.7", "2.7"),
        ("2.7.1", "2.7"),
        ("2.10", "2.10"),
        ("2.13.0+cpu", "2.13"),
        ("2.9.0a0", "2.9"),
    ],
)
def test_a_target_may_be_any_spelling_of_a_version(target, name):
    assert find_release(target).name == name


@pytest.mark.parametrize(
    ("target", "error"),
    [
        (2.7, TypeError),
        *((text, ValueError) for text in ("", "2", "latest", "2.x", "2.7.x", "2.²")),
        *((text, UnsupportedError) for text in ("2.5", "1.13", "2.99", "3.0")),
    ],
)
def test_other_targets_are_refused(target, error):
    with pytest.raises(error, match="target"):
        find_release(target)


def test_an_unknown_torch_is_taken_for_the_nearest():
    assert nearest_release("3.1.0") is nearest_release("nightly") is NEWEST
    assert nearest_release("2.0.1").name == "2.1"


@pytest.mark.parametrize(
    ("version", "schema", "name"),
    [
        (None, (5, 3), "2.4"),
        ("2.13.0", (8, 7), "2.7"),  # Converted.
        ("2.13.0+cpu", (8, 20), "2.13"),
        ("2.9.0.dev1", (8, 10), "2.8"),
        ("3.0.0", (9, 1), NEWEST.name),
    ],
)
def test_the_writer_follows_from_the_schema(version, schema, name):
    assert writer_of(version, schema).name == name


def test_gaps_close_as_releases_advance():
    usage = Usage(
        variants=dict.fromkeys(["as_tensor", "as_complex", "as_slice"], "a node"),
        dtypes=dict.fromkeys([7, 33, "qint8"], "a value"),
        targets=dict.fromkeys(
            ["_operator.lshift", "math.floor", "builtins.round", "torch.ops.mine.f.default"],
            "a node",
        ),
        functions=dict.fromkeys(["FloorDiv", "OpaqueUnaryFn_sqrt"], "a value"),
    )

    def lacking(release):
        return {feature.detail for feature in gaps(release, usage)}

    never, old = {"slice", "qint8", "builtins.round", "OpaqueUnaryFn_sqrt"}, find_release("2.7")
    assert lacking(NEWEST) == never
    assert lacking(find_release("2.12")) == never | {"math.floor"}
    assert lacking(old) == never | {"math.floor", "float8_e8m0fnu", "complex", "_operator.lshift"}
    assert gaps(old, usage)[Feature("dtype", "float8_e8m0fnu")] == ("a value", (2, 12))


def test_reading_and_writing_import_no_step_until_they_need_one():
    code = "import sys, pt2kit; pt2kit.convert; print(*(m for m in sys.modules if 'grade' in m))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
