"""The ATen nodes that make a weight of its codes, or round a layer's input.

Each is a list of stages, which a conversion inserts and the tools find again. The operators are
core ones, so that decomposing a program leaves them as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec.structs import replace

from pt2kit.checks.editing import GraphEditor, dense_like
from pt2kit.passes.stored_weights import LEAST_MAGNITUDE, LEVELS
from pt2kit.schema.arguments import ATEN, value_name
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import (
    KEYWORD,
    POSITIONAL,
    Argument,
    NamedArgument,
    Node,
    SymInt,
    TensorMeta,
)
from pt2kit.tools.precision.record import GROUP, StoredWeight

#: An argument, the number of an earlier stage, or a list of such numbers.
_Operand = Argument | int | list[int]
_KEYWORDS: Final = ("dtype", "memory_format")


class Stage(NamedTuple):
    target: str
    result: TensorMeta
    args: dict[str, _Operand]


class _Stages(list[Stage]):
    def add(self, target: str, result: TensorMeta, /, **args: _Operand) -> int:
        self.append(Stage(ATEN + target, result, args))
        return len(self) - 1

    def cast(self, operand: _Operand, result: TensorMeta) -> int:
        return self.add(
            "_to_copy.default", result, self=operand, dtype={"as_scalar_type": result.dtype}
        )

    def cast_last(self, dtype: str) -> None:
        """Give the last result the model's dtype."""
        if self[-1].result.dtype != (code := DTYPE_BY_NAME[dtype].code):
            self.cast(len(self) - 1, replace(self[-1].result, dtype=code))


def weight_stages(stored: StoredWeight, parts: list[Argument], like: TensorMeta) -> list[Stage]:
    """Make the whole weight, on the device of `like`."""
    stages = _Stages()
    strides = tuple(SymInt(as_int=stride) for stride in stored.strides)
    whole = replace(dense_like(like, stored.sizes, stored.dtype), strides=strides)
    rows = dense_like(like, stored.row_sizes, "float32")
    if stored.coding == "bfloat16":
        stages.cast(parts[0], whole)
    elif stored.coding == "int8":
        stages.add("mul.Tensor", rows, self=parts[0], other=parts[1])
    else:
        _unpack(stages, stored, parts, rows)
    stages.cast_last(stored.dtype)
    if stored.is_transposed and stored.coding != "bfloat16":
        stages.add("permute.default", whole, self=len(stages) - 1, dims={"as_ints": [1, 0]})
    if stored.memory_format is not None:
        layout: Argument = {"as_memory_format": stored.memory_format}
        laid_out = replace(whole, strides=like.strides)
        stages.add("clone.default", laid_out, self=len(stages) - 1, memory_format=layout)
    return stages


def _unpack(stages: _Stages, stored: StoredWeight, parts: list[Argument], rows: TensorMeta) -> None:
    groups = stored.channels, stored.width // GROUP
    half = dense_like(rows, (*groups, GROUP // 2), "uint8")
    floats = dense_like(rows, (*groups, GROUP), "float32")
    low = stages.add("bitwise_and.Scalar", half, self=parts[0], other={"as_int": 15})
    high = stages.add("bitwise_right_shift.Tensor_Scalar", half, self=parts[0], other={"as_int": 4})
    both = dense_like(rows, (*groups, GROUP), "uint8")
    codes = stages.add("cat.default", both, tensors=[low, high], dim={"as_int": -1})
    levels = stages.add("sub.Tensor", floats, self=stages.cast(codes, floats), other={"as_int": 8})
    numbers = stages.add("mul.Tensor", floats, self=levels, other=parts[1])
    stages.add("view.default", rows, self=numbers, size={"as_ints": list(stored.row_sizes)})


def lookup_stages(
    stored: StoredWeight, parts: list[Argument], indices: Argument, result: TensorMeta
) -> list[Stage]:
    """Make only the rows of an embedding that are asked for."""
    stages = _Stages()
    codes = dense_like(result, result.sizes, stored.coding)
    rows = stages.add("embedding.default", codes, weight=parts[0], indices=indices)
    if stored.coding == "int8":
        column = dense_like(result, (*result.sizes[:-1], 1), "float32")
        scales = stages.add("embedding.default", column, weight=parts[1], indices=indices)
        stages.add(
            "mul.Tensor", dense_like(result, result.sizes, "float32"), self=rows, other=scales
        )
    stages.cast_last(stored.dtype)
    return stages


def rounding_stages(x: Argument, like: TensorMeta) -> list[Stage]:
    """Round each row to multiples of its largest magnitude over 127."""
    stages = _Stages()
    rows = dense_like(like, like.sizes, "float32")
    column = dense_like(like, (*like.sizes[:-1], 1), "float32")
    last = stages.add("abs.default", rows, self=x)
    last = stages.add(
        "amax.default", column, self=last, dim={"as_ints": [-1]}, keepdim={"as_bool": True}
    )
    last = stages.add("clamp.default", column, self=last, min={"as_float": LEAST_MAGNITUDE})
    step = stages.add("mul.Tensor", column, self=last, other={"as_float": 1 / LEVELS})
    last = stages.add("div.Tensor", rows, self=x, other=step)
    last = stages.add("round.default", rows, self=last)
    stages.add("mul.Tensor", rows, self=last, other=step)
    return stages


def insert_stages(
    editor: GraphEditor, stages: Sequence[Stage], node: Node, stem: str, *, replaces: bool = False
) -> Argument:
    """Add the stages before `node`, as part of its layer. If it `replaces`, `node` is the last."""
    results: list[Argument] = []
    for stage in stages[:-1] if replaces else stages:
        result = editor.new_value(stem, stage.result)
        new = Node(stage.target, _inputs(stage, results), [result], dict(node.metadata))
        new.name = value_name(result)
        editor.insert(new, before=node)
        results.append(result)
    if not replaces:
        return results[-1]
    editor.change(node, _inputs(stages[-1], results), stages[-1].target)
    return node.outputs[0]


def spells(nodes: Sequence[Node], stages: Sequence[Stage]) -> bool:
    """Tell whether the nodes are exactly these stages."""
    results: list[Argument] = []
    for node, stage in zip(nodes, stages, strict=False):
        wanted = [(one.name, one.arg) for one in _inputs(stage, results)]
        if node.target != stage.target or [(one.name, one.arg) for one in node.inputs] != wanted:
            return False
        if len(node.outputs) != 1 or "as_tensor" not in node.outputs[0]:
            return False
        results += node.outputs
    return len(results) == len(stages)


def _inputs(stage: Stage, results: list[Argument]) -> list[NamedArgument]:
    def stored(operand: _Operand) -> Argument:
        if isinstance(operand, list):
            return {"as_tensors": [results[number]["as_tensor"] for number in operand]}
        return results[operand] if isinstance(operand, int) else operand

    return [
        NamedArgument(name, stored(operand), KEYWORD if name in _KEYWORDS else POSITIONAL)
        for name, operand in stage.args.items()
    ]
