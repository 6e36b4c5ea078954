"""The precisions, and what a program says of the weights that it stores in one.

The record lies in the program's ``custom`` metadata, which torch keeps too. Only the tools read it,
since the graph spells all arithmetic out.
"""

from __future__ import annotations

import json
import math
from typing import Final, Literal

import msgspec

from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.model import Model
from pt2kit.schema.program import Program
from pt2kit.schema.values import Tensor, contiguous_strides

Precision = Literal["bfloat16", "int8", "int8-dynamic", "int4"]
Coding = Literal["bfloat16", "int8", "int4"]
#: The relative error of an output past which a result is far off.
MAX_ERRORS: Final = {"bfloat16": 0.05, "int8": 0.2, "int8-dynamic": 0.3, "int4": 0.5}
#: How many int4 numbers share a scale. The first half lies in the low bits of their bytes.
GROUP: Final = 32
FLOATS: Final = ("bfloat16", "float16", "float32", "float64")
_KEY: Final = "pt2kit_precision"


class StoredWeight(msgspec.Struct, frozen=True, omit_defaults=True):
    """A weight as the model has it, and how it is stored: as a row of numbers for each channel."""

    coding: Coding
    dtype: Literal["bfloat16", "float16", "float32", "float64"]
    sizes: tuple[int, ...]
    #: How many of the first dimensions count channels.
    channel_dims: int = 1
    #: Whether it is a matrix whose columns are the channels.
    is_transposed: bool = False
    #: The layout that it is given again, if the graph may rely on that.
    memory_format: int | None = None

    @property
    def row_sizes(self) -> tuple[int, ...]:
        """Its sizes with the channels first."""
        return self.sizes[::-1] if self.is_transposed else self.sizes

    @property
    def channels(self) -> int:
        return math.prod(self.row_sizes[: self.channel_dims])

    @property
    def width(self) -> int:
        return math.prod(self.row_sizes[self.channel_dims :])

    @property
    def strides(self) -> tuple[int, ...]:
        """Those of the weight, when its rows lie one after the other."""
        return (1, self.sizes[0]) if self.is_transposed else contiguous_strides(self.sizes)

    def names(self, name: str) -> list[str]:
        """Name its parts. Integers get a new name, so that no float checkpoint loads into them."""
        return [name] if self.coding == "bfloat16" else [f"{name}_{self.coding}", f"{name}_scale"]

    def parts(self) -> list[Tensor]:
        """Describe its codes, and then any scales."""
        if self.coding == "bfloat16":
            return [Tensor(None, DTYPE_BY_NAME["bfloat16"], self.sizes, self.strides)]
        if self.coding == "int8":
            ones = (1,) * (len(self.sizes) - self.channel_dims)
            sizes = self.row_sizes
            return [_dense("int8", *sizes), _dense("float32", *sizes[: self.channel_dims], *ones)]
        groups = self.channels, self.width // GROUP
        return [_dense("uint8", *groups, GROUP // 2), _dense("bfloat16", *groups, 1)]


def _dense(dtype: str, *sizes: int) -> Tensor:
    return Tensor(None, DTYPE_BY_NAME[dtype], sizes, contiguous_strides(sizes))


class PrecisionRecord(msgspec.Struct, frozen=True):
    precision: Precision
    weights: dict[str, StoredWeight]

    def label(self, name: str) -> str:
        """Say how a weight is stored, for people."""
        coding = self.weights[name].coding
        return self.precision if self.precision.startswith(coding) else coding


def write_record(program: Program, record: PrecisionRecord) -> None:
    metadata = program.graph_module.metadata
    custom = json.loads(metadata.get("custom") or "{}") | {_KEY: msgspec.to_builtins(record)}
    program.graph_module.metadata = metadata | {"custom": json.dumps(custom)}


def read_record(model: Model) -> PrecisionRecord | None:
    """Return the record of a checked model, unless the weights are no longer as it says."""
    text = model.program.graph_module.metadata.get("custom") or ""
    if _KEY not in text:
        return None
    try:
        record = msgspec.convert(json.loads(text)[_KEY], PrecisionRecord)
    except (msgspec.ValidationError, LookupError, TypeError):
        return None
    weights = model.weights()
    present = {name: one for name, one in record.weights.items() if one.names(name)[0] in weights}
    for name, stored in present.items():
        if not _is_sound(stored):
            return None
        for part, wanted in zip(stored.names(name), stored.parts(), strict=True):
            found = weights.get(part)
            is_plain = isinstance(found, Tensor) and found.is_plain and found.storage is not None
            if not is_plain or (found.dtype, found.sizes) != (wanted.dtype, wanted.sizes):  # type: ignore[union-attr]
                return None
    return PrecisionRecord(record.precision, present)


def _is_sound(stored: StoredWeight) -> bool:
    rank = len(stored.sizes)
    has_rows = 0 < stored.channel_dims < rank and min(stored.sizes) > 0
    is_whole = stored.coding != "int4" or stored.width % GROUP == 0
    return has_rows and is_whole and (rank == 2 or not stored.is_transposed)
