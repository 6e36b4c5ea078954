"""The differences between two tables of weights, and between two files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest

from pt2kit.archive.finder import fetch_alike
from pt2kit.container import Payload, read_all, same_bytes
from pt2kit.schema.values import Tensor, Value, Wrapper, tensors_in
from pt2kit.syntax.subclass_pickles import subclass_view, without_attributes
from pt2kit.tools.diff.difference import (
    Difference,
    DifferenceKind,
    compare_tables,
    deviation,
    is_numeric,
)
from pt2kit.tools.listing.literals import named_parts, sha256_of, value_text

#: By name: a role such as "parameter", and the value.
WeightTable = Mapping[str, tuple[str, Value]]
_LONGEST_TEXT = 1 << 20
_CONTEXT = 40


def compare_weights(
    a: WeightTable, b: WeightTable, on_bytes: Callable[[int], object] | None
) -> Iterator[Difference]:
    """Values are compared only if there is an `on_bytes` to tell of the reading."""
    a, b = _with_parts(a, b), _with_parts(b, a)
    for name in {**a, **b}:
        before, after = (_described(*table[name]) if name in table else None for table in (a, b))
        found = None
        if on_bytes is not None and name in a and name in b:
            old, new = a[name][1], b[name][1]
            if _are_comparable(old, new):
                found = deviation(old, new, on_bytes)
            elif before == after and not named_parts(name, old):
                before, after = value_text(old, True), value_text(new, True)
        if found is not None or before != after:
            yield Difference("weight", name, before, after, deviation=found)
    common = [name for name in a if name in b]
    yield from compare_tables("weight", _sharing(a, common), _sharing(b, common))


def _with_parts(table: WeightTable, other: WeightTable) -> WeightTable:
    """A tensor subclass is followed by its inner tensors, which have the numbers."""
    found = {}
    for name, (role, value) in table.items():
        twin = other[name][1] if name in other else None
        if isinstance(twin, Wrapper) and twin.attributes is None:
            value = without_attributes(value)  # The other file did not record them.
        found[name] = role, subclass_view(value) or value
        found |= {path: ("inner tensor", part) for path, part in named_parts(name, value).items()}
    return found


def _described(role: str, value: Value) -> str:
    return f"{role} {value_text(value)}".strip()


def _are_comparable(old: Value, new: Value) -> bool:
    return (
        all(
            isinstance(value, Tensor)
            and value.storage is not None
            and not (value.conj or value.neg or value.quantizer)
            and is_numeric(value.dtype)
            for value in (old, new)
        )
        and old.sizes == new.sizes
    )


def _sharing(table: WeightTable, names: list[str]) -> dict[str, str]:
    owners: dict[object, str] = {}
    shared = {}
    for name in sorted(names):
        value = table[name][1]
        if isinstance(value, Tensor) and value.storage is not None and value.numel:
            owner = owners.setdefault(value.storage, name)
            if owner != name:
                shared[f"{name}, memory"] = f"shared with {owner}"
    return shared


def values_to_compare(a: WeightTable, b: WeightTable) -> list[tuple[Value, Value]]:
    """In the order in which `compare_weights` reads them."""
    a, b = _with_parts(a, b), _with_parts(b, a)
    pairs = ((value, b[name][1]) for name, (_, value) in a.items() if name in b)
    return [pair for pair in pairs if _are_comparable(*pair)]


def bytes_to_compare(a: WeightTable, b: WeightTable) -> int:
    tensors = (tensor for name in a if name in b for tensor in tensors_in(a[name][1]))
    return sum(tensor.nbytes for tensor in tensors)


def compare_files(
    kind: DifferenceKind, a: Mapping[str, Payload], b: Mapping[str, Payload]
) -> Iterator[Difference]:
    fetch_alike((file, b[name]) for name, file in a.items() if name in b)
    for name in {**a, **b}:
        old, new = a.get(name), b.get(name)
        if old is None or new is None:
            before, after = (None if f is None else f"{f.size:,} bytes" for f in (old, new))
            yield Difference(kind, name, before, after)
        elif not same_bytes(old, new):
            yield _first_line(kind, name, old, new) or Difference(
                kind, name, _with_digest(old), _with_digest(new)
            )


def _with_digest(file: Payload) -> str:
    return f"{file.size:,} bytes, sha256 {sha256_of(file)[:16]}"


def _first_line(kind: DifferenceKind, name: str, old: Payload, new: Payload) -> Difference | None:
    """The first line that differs, cut to where it does. None unless both are text."""
    if max(old.size, new.size) > _LONGEST_TEXT:
        return None
    try:
        texts = [read_all(file).decode().splitlines(keepends=True) for file in (old, new)]
    except UnicodeDecodeError:
        return None
    lines = enumerate(zip_longest(*texts, fillvalue=""), 1)
    number, pair = next((number, pair) for number, pair in lines if pair[0] != pair[1])
    column = next(i for i, (x, y) in enumerate(zip_longest(*pair)) if x != y)
    start, stop = max(column - _CONTEXT, 0), column + _CONTEXT
    before, after = (
        "..." * bool(start) + repr(line[start:stop]) + "..." * (len(line) > stop) for line in pair
    )
    return Difference(kind, f"{name}, line {number}", before, after)
