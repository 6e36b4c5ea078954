"""The dtypes and sizes of a build's outputs, by following their variables through its C++."""

from __future__ import annotations

import re
from collections import Counter
from typing import Final, NamedTuple

from pt2kit.archive.builds.generated_cpp import Size, listed_sizes
from pt2kit.schema.dtypes import DTYPE_BY_NAME, DType

_NAME: Final = r"(\w{1,200})"
_SHAPE: Final = rf"\d\d?, {_NAME}, \w{{1,200}}"
_VIEW: Final = rf"reinterpret_tensor_wrapper\({_NAME}, {_SHAPE},"
_ARRAY = re.compile(rf"int64_t (?:\*)?{_NAME}(?:\[\])? ?= ?(?:\{{(.{{,999}})\}}|nullptr);")
_NEW = re.compile(
    rf"aoti_torch_empty_strided\({_SHAPE}, cached_torch_dtype_{_NAME}, "
    rf"cached_torch_device_type_{_NAME}, +[^,\n]{{,40}}, &{_NAME}\)"
)
#: Each gives a variable, the one whose tensor it takes over, and any new sizes.
_STEPS: Final = (
    re.compile(rf"RAIIAtenTensorHandle {_NAME}\({_NAME}\);()"),
    re.compile(rf"\b{_NAME} = std::move\({_NAME}\);()"),
    re.compile(rf"\b{_NAME} = (?:wrap_with_raii_handle_if_needed\()?{_VIEW}"),
)
_OUTPUT = re.compile(
    rf"output_handles\[(\d{{1,9}})\] = "
    rf"(?:{_NAME}\.release\(\)|(?:wrap_with_raii_handle_if_needed\()?{_VIEW})"
)


class CompiledOutput(NamedTuple):
    dtype: DType
    device: str
    sizes: tuple[Size, ...]


def outputs_in(source: str) -> dict[int, CompiledOutput]:
    """By position. One that an operator allocates, or that depends on a branch, is left out."""
    source = source.rpartition("::run_impl(")[2]
    arrays = _once(_ARRAY.findall(source))
    made = _once([(row[3], *row[:3]) for row in _NEW.findall(source)])
    steps = _once([row for step in _STEPS for row in step.findall(source)])
    found = {}
    for position, (released, viewed, shape) in _once(_OUTPUT.findall(source)).items():
        name = released or viewed
        for _ in steps:  # A longer way would be a circle.
            if name not in steps:
                break
            name, sizes = steps[name]
            shape = shape or sizes
        if name in made and (shape := shape or made[name][0]) in arrays:
            _, dtype, device = made[name]
            if dtype in DTYPE_BY_NAME:
                listed = tuple(listed_sizes(arrays[shape][0]).values())
                found[int(position)] = CompiledOutput(DTYPE_BY_NAME[dtype], device, listed)
    return found


def _once(rows: list[tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """By their first items, the rows that no other contradicts."""
    counts = Counter(row[0] for row in set(rows))
    return {row[0]: row[1:] for row in rows if counts[row[0]] == 1}
