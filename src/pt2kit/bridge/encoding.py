"""What the graphs of one program share while it is being saved."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from pt2kit.bridge.compat import HigherOrderOperator
from pt2kit.bridge.describe import Describer
from pt2kit.bridge.descriptions import Descriptions
from pt2kit.bridge.metadata import MetadataEncoder
from pt2kit.bridge.operators import operator_name, operator_schema
from pt2kit.schema.values import Value

_UNNAMED = ("",) * 256


class Target(NamedTuple):
    name: str
    schema: Any
    parameters: Sequence[str]
    is_higher_order: bool


class Encoding:
    def __init__(self, describe: Describer, descriptions: Descriptions) -> None:
        self.describe, self.descriptions = describe, descriptions
        self.metadata = MetadataEncoder(describe)
        self.objects: dict[str, Value] = {}
        self.targets: dict[Any, Target] = {}

    def target(self, op: Any) -> Target:
        name, op_schema = operator_name(op), operator_schema(op)
        parameters: Sequence[str] = _UNNAMED
        if op_schema is not None:
            parameters = [p.name for p in op_schema.arguments if not p.kwarg_only]
        elif name.startswith(("_operator.", "math.", "torch.sym_", "torch._sym_")):
            parameters = (*inspect.signature(op).parameters, *_UNNAMED)
        self.targets[op] = Target(name, op_schema, parameters, isinstance(op, HigherOrderOperator))
        return self.targets[op]
