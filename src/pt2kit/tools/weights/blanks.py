"""Weights that were exported on ``meta`` or as fakes, on their way to having data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

from pt2kit.checks import Checked
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_CODE, STRIDED
from pt2kit.schema.model import without_data
from pt2kit.schema.program import SHARED_BLANK, SOUND_ON, Device, ProgramNotes, notes_of
from pt2kit.schema.values import Fake, Storage, Tensor, Value, Wrapper, overlaps, walk
from pt2kit.tools.rewrite.edits import move_programs

#: By program and weight: a key that is equal for those which were one storage in the live model.
Identities = Mapping[tuple[str, str], Hashable]
_META = Device("meta")
_STEP = 1 << 20


class Blank:
    """The room of a storage that has no data yet. No archive is written with one."""

    def __init__(self) -> None:
        self.size = 0

    def chunks(self) -> Iterator[bytes]:
        return (bytes(min(_STEP, self.size - start)) for start in range(0, self.size, _STEP))


def is_blank(value: Value) -> bool:
    return isinstance(value, Tensor) and isinstance(value.storage and value.storage.data, Blank)


def lacks_values(value: Value) -> bool:
    return isinstance(value, Fake) or (isinstance(value, Tensor) and value.storage is None)


class _Holding(NamedTuple):
    """A weight without data, and the bytes of its storage that it spans."""

    owner: str
    name: str
    value: Value
    start: int
    stop: int


def note_shared_state(programs: Mapping[str, Checked], identities: Identities) -> None:
    """Mark the programs whose state overlaps another weight, which an archive of blanks loses."""
    groups: dict[Hashable, list[_Holding]] = {}
    for (owner, name), identity in identities.items():
        model = programs[owner].model
        value = model.state[name] if name in model.state else model.constants[name]
        if lacks_values(value) and isinstance(tensor := _as_tensor(value), Tensor):
            start = tensor.offset * tensor.dtype.itemsize
            holding = _Holding(owner, name, value, start=start, stop=tensor.extent)
            groups.setdefault(identity, []).append(holding)
    for group in groups.values():
        for one in (one for one in group if one.name in programs[one.owner].written):
            apart = (o for o in group if o.owner != one.owner or o.value is not one.value)
            if any(one.start < other.stop and other.start < one.stop for other in apart):
                notes_of(programs[one.owner].model.program).values[SHARED_BLANK] = one.name


def refuse_lost_sharing(programs: Mapping[str, Checked], *, by_name: bool) -> None:
    """Refuse to fill state that was one with another before it was saved without data.

    With `by_name`, state of one name counts as shared, since other writers leave no mark.
    """
    holders = Counter(name for checked in programs.values() for name in checked.weight_inputs)
    for checked in programs.values():
        notes = checked.model.program.notes
        marked = notes.values.get(SHARED_BLANK) if notes else None
        names = [marked] if isinstance(marked, str) else []
        if by_name and len(programs) > 1:
            names += [name for name in sorted(checked.written) if holders[name] > 1]
        weights = checked.model.weights()
        if doubtful := [name for name in names if lacks_values(weights.get(name))]:
            raise UnsupportedError(
                f"{checked.model.where}: the state {quote(doubtful[0])} was saved without data, "
                "and an archive does not record which programs or views shared it.",
                "Pass weights= when the exported programs are first saved.",
            )


def give_blanks(programs: Mapping[str, Checked], identities: Identities | None) -> None:
    """Give each weight without data a blank storage, shared as the weights were."""
    written = {name for checked in programs.values() for name in checked.written}
    storages: dict[Hashable, Storage] = {}
    made: dict[Value, Value] = {}

    def filled(value: Value, owner: str, name: str) -> Value:
        if isinstance(value, Wrapper):
            value.parts = {k: filled(v, owner, f"{name}.{k}") for k, v in value.parts.items()}
        if not lacks_values(value):
            return value
        if value in made or not isinstance(tensor := _as_tensor(value), Tensor):
            return made.get(value, value)
        # What nothing writes to can be shared safely, and is then loaded once.
        key = (identities or {}).get((owner, name), name if name not in written else (owner, name))
        storage = tensor.storage = storages.setdefault(key, Storage(Blank()))
        storage.data.size = max(storage.data.size, tensor.extent)  # type: ignore[misc]
        made[value] = tensor
        return tensor

    for owner, checked in programs.items():
        for table, name, value in list(checked.model.entries()):
            # Tracing can leave a fake among the constants, which no node reads.
            if table != "objects" and (name in checked.weight_inputs or type(value) is not Fake):
                checked.model.table(table)[name] = filled(value, owner, name)


def _as_tensor(value: Tensor | Fake) -> Tensor | Fake:
    if isinstance(value, Tensor):
        return value
    meta = value.meta
    numbers = (*meta.sizes, *meta.strides, meta.storage_offset)
    if meta.layout != STRIDED or any(number.as_int is None for number in numbers):
        return value
    return Tensor(
        storage=None,
        dtype=DTYPE_BY_CODE[meta.dtype],
        sizes=tuple(size.as_int or 0 for size in meta.sizes),
        strides=tuple(stride.as_int or 0 for stride in meta.strides),
        offset=meta.storage_offset.as_int or 0,
        device=meta.device,
        requires_grad=meta.requires_grad,
        is_parameter=value.is_parameter,
    )


def left_out(
    tensors: Collection[tuple[str, Tensor]], given: Collection[str]
) -> list[tuple[str, Tensor]]:
    """List the tensors that get no values: not by name, by a tie, or as a view of a storage."""
    named = [tensor for name, tensor in tensors if name in given and tensor.storage]
    views = {tensor.view for tensor in named}
    whole = {
        tensor.storage
        for tensor in named
        if tensor.storage and tensor.nbytes == tensor.storage.data.size
        if not overlaps(tensor.sizes, tensor.strides)
    }
    return [
        (name, tensor)
        for name, tensor in tensors
        if name not in given and tensor.view not in views and tensor.storage not in whole
    ]


def leave_meta(programs: Collection[Checked], device: Device) -> None:
    """Move the programs to `device`. Their sample inputs stay without values, as if stripped."""
    devices = DeviceMap()
    devices.used.update(*(checked.usage.devices for checked in programs))
    devices.chosen[_META] = device
    stripped = [one.model for one in programs if any(map(lacks_values, walk(one.model.samples)))]
    move_programs(programs, devices)
    for model in stripped:
        model.samples = without_data(model.samples)
    for program in (checked.model.program for checked in programs):
        if program.notes is not None:
            program.notes.values.pop(SOUND_ON, None)
            program.notes = None if program.notes == ProgramNotes() else program.notes
