"""What `verify` reads of an archive's extra files."""

import io
from unittest import mock

from support import mlp, saved

import pt2kit


def test_a_json_extra_past_the_limit_is_a_finding_and_is_not_decoded():
    f = io.BytesIO(saved(mlp(), extra_files={"table.json": ["x" * 200_000]}))
    assert pt2kit.verify(f)
    with mock.patch("pt2kit.archive.extra_files.plain_json") as decode:
        (finding,) = pt2kit.verify(f, limits=pt2kit.Limits(json_bytes=100_000)).findings
    assert (finding.kind, finding.place) == ("limit", "extra/table.json")
    decode.assert_not_called()
