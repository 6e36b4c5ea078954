"""The state after each call, in records and in comparisons."""

import io
import json
from unittest import mock

import pytest
import torch
from cli.shell import command
from replay.models import file_of
from support import export, members, rezipped

import pt2kit
from pt2kit import errors
from pt2kit.runtime.weight_slots import WeightSlots

ROW, STATE = torch.linspace(1, 2, 64), "pt2kit/examples/state.json"
CALLS = [(ROW * n,) for n in (1, 2, 3)]


def program(write, rows=4, dtype=torch.float32, name="cache", fill=0):
    """Its output says nothing of its state."""

    def forward(m, x):
        write(getattr(m, name), x.to(dtype))
        return x * 2

    return export(forward, ROW, buffers={name: torch.full((rows, 64), fill).to(dtype)})


def verdicts(old, new, **options):
    last = file_of(old, examples=CALLS)
    assert pt2kit.check(last, tolerances=0)
    new = file_of(new, examples=last)
    return pt2kit.check(new, **options), pt2kit.compare(last, new, **options)


def second_row(cache, x):
    cache[1].copy_(x)


def everywhere(cache, x):
    cache.add_(x)


FAULTS = {
    "other values": lambda cache, x: cache[1].copy_(x * 1.5),
    "another place": lambda cache, x: cache[2].copy_(x),
    "a further write": lambda cache, x: (cache[1].copy_(x), cache[-1, -1].add_(1)),
    "no write": lambda cache, x: None,
}


@pytest.mark.parametrize("rows", [4, 4096])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_write_fails_though_the_outputs_agree(fault, rows):
    for found in verdicts(program(second_row, rows), program(FAULTS[fault], rows)):
        assert not found and all(output.ok for output in found.outputs)
        assert (found.state[0].name, found.state[0].ok) == ("cache after the call", False)


def test_a_write_where_there_was_none():
    assert not any(verdicts(program(FAULTS["no write"]), program(second_row)))


def test_another_start_in_a_part_that_no_call_writes():
    assert not any(verdicts(program(second_row, 4096), program(second_row, 4096, fill=1)))


def test_one_wrong_element_among_more_changes_than_are_recorded():
    def wrong(cache, x):
        cache.add_(x)[777, 5].add_(1)

    assert not any(verdicts(program(everywhere, 4096), program(wrong, 4096)))


@pytest.mark.parametrize("write", [second_row, everywhere])
def test_rounding_and_a_new_name_pass(write):
    def rounded(cache, x):
        write(cache, x / 7 * 7)

    for found in verdicts(program(write, 4096), program(rounded, 4096, name="memory")):
        assert found and max(one.error for one in found.state) > 0


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.int64, torch.complex128, torch.float8_e5m2]
)
def test_other_dtypes(dtype):
    old, new = (program(write, 64, dtype) for write in (second_row, FAULTS["another place"]))
    assert not any(verdicts(old, new))


@pytest.mark.parametrize("write", [second_row, everywhere])
def test_a_large_state_makes_a_small_record(write):
    files = members(file_of(program(write, 1 << 14), examples=CALLS).getvalue())
    size = sum(len(data) for name, data in files.items() if "examples" in name)
    assert size < len(CALLS) * (5_000 if write is second_row else 50_000)


def test_the_state_survives_the_tools_and_shows_in_the_command():
    last = file_of(program(second_row, 64), examples=CALLS)
    pt2kit.convert(file_of(program(FAULTS["other values"], 64), examples=last), f := io.BytesIO())
    assert "cache after the call" in command("check", "-", stdin=f.getvalue(), status=1).out


def test_a_record_without_state_is_checked_at_its_outputs():
    files = members(file_of(program(second_row), examples=CALLS).getvalue())
    del files[STATE]
    report = pt2kit.check(rezipped(files))
    assert report and not report.state and "without its state" in report.notes[0]
    pt2kit.record(rezipped(files), again := io.BytesIO())
    assert len(pt2kit.check(again).state) == len(CALLS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda calls: calls.pop(),
        lambda calls: calls[0]["cache"].update(means=None),
        lambda calls: calls[0]["cache"].update(shape=[1, 1]),
        lambda calls: calls[0]["cache"].update(positions=calls[0]["cache"]["values"]),
    ],
)
def test_a_damaged_record_is_refused(damage):
    files = members(file_of(program(second_row, 64), examples=CALLS).getvalue())
    document = json.loads(files[STATE])
    damage(document["recordings"][0])
    with pytest.raises(errors.CorruptArchiveError, match="Record"):
        pt2kit.check(rezipped(files | {STATE: json.dumps(document)}))


@pytest.mark.filterwarnings("ignore:The models .* share state")
def test_the_work_grows_linearly_with_the_programs():
    def reads(count):
        programs = dict.fromkeys((f"p{n}" for n in range(count)), one)
        with mock.patch.object(WeightSlots, "read", autospec=True, side_effect=read) as counted:
            assert pt2kit.check(f := file_of(programs, examples=True)) and pt2kit.compare(f)
        return counted.call_count

    one, read = program(everywhere), WeightSlots.read
    assert reads(20) < 6 * reads(4)
