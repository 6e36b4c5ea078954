"""Example values (fake tensors and symbolic numbers) to their stored descriptions."""

from __future__ import annotations

import math
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.tracing import device_of, static_description, symbolic_parts, traced_exprs
from pt2kit.objects.devices import LAYOUT_CODES, stored_device, stored_dtype
from pt2kit.schema.arguments import json_float
from pt2kit.schema.program import Hint, Range, SymBool, SymExpr, SymFloat, SymInt, TensorMeta


class ExampleEncoder:
    """A graph has few distinct shapes, so each is described once."""

    def __init__(self) -> None:
        self._metas: dict[tuple[Any, ...], TensorMeta] = {}
        self._ints: dict[Any, SymInt] = {}
        #: Of the first symbolic value that was described.
        self.shape_env: Any = None

    def tensor(self, tensor: torch.Tensor) -> TensorMeta:
        key = static_description(tensor)
        if key is None:
            return self._described(tensor)
        return self._metas.get(key) or self._metas.setdefault(key, self._described(tensor))

    def _described(self, tensor: torch.Tensor) -> TensorMeta:
        layout, sizes = tensor.layout, tensor.shape
        if layout is torch.strided or layout is torch.jagged:
            numbers = (*sizes, *tensor.stride(), tensor.storage_offset())
        else:
            numbers = (*sizes, *(0,) * len(sizes), 0)
        device = device_of(tensor)
        key = (tensor.dtype, device, layout, tensor.requires_grad, traced_exprs(numbers))
        meta = self._metas.get(key)
        if meta is None:
            stored, rank = tuple(map(self.integer, numbers)), len(sizes)
            meta = self._metas[key] = TensorMeta(
                stored_dtype(tensor.dtype).code,
                stored[:rank],
                tensor.requires_grad,
                stored_device(device),
                stored[rank:-1],
                stored[-1],
                LAYOUT_CODES[layout],
            )
        return meta

    def integer(self, number: int | torch.SymInt) -> SymInt:
        if not isinstance(number, torch.SymInt):
            return SymInt(None, int(number))
        key = traced_exprs((number,))
        if key not in self._ints:
            expr, hint = self._parts(number)
            if expr.is_Integer:
                self._ints[key] = SymInt(None, int(expr))
            else:
                stored = Hint(as_int=hint) if type(hint) is int else None
                self._ints[key] = SymInt(SymExpr(_expression_text(expr), stored))
        return self._ints[key]

    def real(self, number: float | torch.SymFloat) -> SymFloat:
        if not isinstance(number, torch.SymFloat):
            return SymFloat(None, json_float(float(number)))
        expr, hint = self._parts(number)
        if expr.is_Number:
            return SymFloat(None, json_float(float(expr)))
        stored = None if hint is None else Hint(as_float=json_float(float(hint)))
        return SymFloat(SymExpr(_expression_text(expr), stored))

    def truth(self, value: bool | torch.SymBool) -> SymBool:
        expr = self._parts(value)[0] if isinstance(value, torch.SymBool) else value
        if not getattr(expr, "free_symbols", None) and expr in (True, False):
            return SymBool(None, bool(expr))
        return SymBool(SymExpr(_expression_text(expr)))

    def _parts(self, number: Any) -> tuple[Any, Any]:
        expr, hint, shape_env = symbolic_parts(number)
        self.shape_env = self.shape_env or shape_env
        return expr, hint


def _expression_text(expr: Any) -> str:
    return import_module("sympy").srepr(expr)


def stored_range(bounds: Any) -> Range:
    """Whole bounds, or None where there is none. A fractional bound is rounded outward."""
    numbers: list[int | None] = []
    for bound, outward in ((bounds.lower, math.floor), (bounds.upper, math.ceil)):
        if getattr(bound, "is_Integer", False) and bound.is_finite and hasattr(bound, "p"):
            numbers.append(int(bound))
        else:
            numbers.append(outward(float(bound)) if math.isfinite(float(bound)) else None)
    return Range(*numbers)
