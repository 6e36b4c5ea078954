"""A marker in each string of the schema never becomes code, an import or a file's name."""

import contextlib
import importlib
import pickle

import msgspec.inspect as types
import pytest
from safety import specimens as s
from safety.isolation import in_child
from safety.schema_walk import Planter, renamed, string_fields
from safety.watch import BREAKOUTS, CALL, IN_ANY_QUOTES, MARK, NAMES, Watch

from pt2kit.checks import signature
from pt2kit.fx.decode import graph
from pt2kit.schema.manifest import Manifest, WholeProgram
from pt2kit.schema.program import PayloadConfig, Program

KINDS = {
    s.PROGRAM: Program,
    s.WEIGHTS: PayloadConfig,
    s.CONSTANTS: PayloadConfig,
    s.MANIFEST: Manifest,
    s.WHOLE: WholeProgram,
}


@pytest.fixture(scope="module")
def forms():
    data = s.saved(s.varied())
    s.load(data).module()  # Imports what the children need, once.
    return s.editable(data), s.editable(s.in_our_form(data))


def planted(forms, marker):
    """Each place, with the marker there alone and then also wherever that text is repeated."""
    planter, olds = Planter(marker, 1 if marker in NAMES else 4), {"", "x"}
    for members in forms:
        for name in (name for name in KINDS if name in members):
            for trail, old, document in planter.plant(members[name], types.type_info(KINDS[name])):
                alone = {**members, name: document}
                yield trail, alone
                if old not in olds and (everywhere := renamed(members, old, marker)) != alone:
                    olds.add(old)
                    yield trail, everywhere


def sweep(forms, marker, only=""):
    watch, loaded, findings = Watch(), 0, []
    for trail, members in planted(forms, marker):
        if only in trail[-1]:
            did_load, seen = watch.use(s.sealed(members))
            loaded += did_load
            findings += [(trail[-3:], event) for event in seen[:1]]
    return loaded, findings


def test_the_walk_reaches_every_string_field(forms):
    reached = {trail[-1].partition("/")[0] for trail, _ in planted(forms, MARK)}
    assert string_fields(*KINDS.values()) - reached == set()


_SLOW = [pytest.param(marker, marks=pytest.mark.slow) for marker in (*BREAKOUTS, *NAMES[1:])]


@pytest.mark.parametrize("marker", [IN_ANY_QUOTES, NAMES[0], *_SLOW])
def test_a_marker_in_any_field_stays_text(forms, marker):
    loaded, findings = in_child(sweep, forms, marker)
    assert findings == []
    assert loaded > 20  # Or the sweep would show only that its archives are malformed.


@pytest.mark.parametrize(
    ("module", "guard", "lax", "field", "marker"),
    [
        (signature, "is_variable", bool, "forward_arg_names", f"a={CALL}"),
        (graph, "inert", lambda value: value, "as_string", f"a'+{CALL}+'"),
    ],
)
def test_the_sweep_notices_a_missing_check(forms, monkeypatch, module, guard, lax, field, marker):
    monkeypatch.setattr(module, guard, lax)
    assert in_child(sweep, forms, marker, field)[1]


@pytest.mark.parametrize(
    "act",
    [
        lambda: importlib.import_module(MARK),
        lambda: open(f"/{MARK}/file").close(),
        lambda: pickle.loads(pickle.dumps(range)),
        lambda: compile(f"f({CALL})", "", "eval"),
    ],
)
def test_the_watch_sees(act):
    def watched():
        watch = Watch()
        compile(f"f({CALL!r})  # {CALL}", "", "eval")
        assert not watch.seen
        with contextlib.suppress(ImportError, OSError):
            act()
        return watch.seen

    assert in_child(watched)
