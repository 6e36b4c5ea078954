"""Stored descriptions to example values: fake tensors and symbolic numbers in a new ShapeEnv."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.compat import import_module
from pt2kit.compat.eager import lazy_clone
from pt2kit.compat.tracing import (
    declare_symbol,
    int_infinity,
    keep_guard,
    new_fake,
    new_fake_mode,
    reserve_symbol_numbers,
    symbolic_number,
    sympy_functions,
    value_range,
    without_guards,
)
from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.objects.devices import META, Placement, torch_dtype
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.dtypes import DTYPE_BY_CODE, LAYOUTS, STRIDED
from pt2kit.schema.program import OBLIVIOUS_SIZES, SymBool, SymExpr, SymFloat, SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import is_unbacked, linear_form, nodes_in, symbol_prefix, to_infix

_KINDS = {SymInt: int, SymFloat: float, SymBool: bool}


class ExampleDecoder:
    """Nothing is imported or built until the first value is asked for."""

    def __init__(self, checked: Checked, placement: Placement) -> None:
        #: For the shape environment, so that a program derived from this one keeps them.
        self.guards: list[str] = []
        self.checked, self.placement = checked, placement
        #: The data-dependent symbols that no node has been found to bring in yet.
        self.unbound: set[Any] = set()
        self._numbers: dict[Any, Any] = {}
        self._templates: dict[TensorMeta, torch.Tensor] = {}
        self._has_started = False

    def start_over(self) -> None:
        """Before a pass over the graph. One that was interrupted leaves nothing to rely on."""
        if self._has_started:
            self._numbers, self._templates = {}, {}
            vars(self).pop("mode", None)
        self._has_started = True
        names = self.symbols.names if self.checked.sizes else ()
        self.unbound = {self.symbols.symbol(name) for name in names if is_unbacked(name)}

    @cached_property
    def symbols(self) -> Symbols:
        return Symbols(self.checked)

    @cached_property
    def mode(self) -> Any:
        mode = new_fake_mode()
        if self.checked.sizes or self.checked.guards:
            self._declare(mode.shape_env)
        return mode

    def number(self, stored: SymInt | SymFloat | SymBool) -> Any:
        kind = _KINDS[type(stored)]
        if stored.as_expr is None:
            return kind(getattr(stored, f"as_{kind.__name__}"))
        if stored not in self._numbers:
            expr = self.symbols.expression(self.checked.sizes[stored.as_expr.expr_str])
            if expr.free_symbols:
                is_backed = not any(is_unbacked(symbol.name) for symbol in expr.free_symbols)
                hint = _hint(stored.as_expr) if is_backed else None
                hint = None if hint is None else kind(hint)
                self._numbers[stored] = symbolic_number(self.mode.shape_env, expr, kind, hint)
            else:
                self._numbers[stored] = kind(expr)
        return self._numbers[stored]

    def tensor(self, meta: TensorMeta) -> torch.Tensor:
        """A fake tensor with a storage of its own."""
        mode, device = self.mode, self.placement(meta.device)
        if meta.layout != STRIDED and (sparse := self._sparse(meta)) is not None:
            return new_fake(mode, sparse.requires_grad_(meta.requires_grad), device)
        if meta not in self._templates:
            self._templates[meta] = self._strided(meta)
        # Working out a symbolic tensor's layout costs ten times as much as cloning it.
        tensor = lazy_clone(self._templates[meta])
        return new_fake(mode, tensor.requires_grad_() if meta.requires_grad else tensor, device)

    def _strided(self, meta: TensorMeta) -> torch.Tensor:
        sizes, strides = ([self.number(n) for n in part] for part in (meta.sizes, meta.strides))
        dtype, offset = torch_dtype(DTYPE_BY_CODE[meta.dtype]), self.number(meta.storage_offset)
        with without_guards(self.mode):
            if str(dtype).startswith(("torch.qint", "torch.quint")):  # These have no meta kernel.
                plain = torch.uint8 if dtype.itemsize == 1 else torch.int32
                return torch.empty_strided(sizes, strides, dtype=plain, device=META).view(dtype)
            tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=META)
            if type(offset) is int and not offset:
                return tensor
            count = tensor.untyped_storage().nbytes() // dtype.itemsize + offset
            base = torch.empty(count, dtype=dtype, device=META)
            return base.as_strided(sizes, strides, offset).detach()

    def _sparse(self, meta: TensorMeta) -> torch.Tensor | None:
        """None for a layout or a shape that torch has no such meta tensor for."""
        sizes, layout = [size.as_int for size in meta.sizes], getattr(torch, LAYOUTS[meta.layout])
        if None in sizes or layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
            return None
        dtype = torch_dtype(DTYPE_BY_CODE[meta.dtype])
        return torch.empty(sizes, dtype=dtype, layout=layout, device=META)

    def _declare(self, shape_env: Any) -> None:
        symbols, (hints, in_sizes) = self.symbols, self._survey()
        ranges = {
            size.args[0]: (low, high)
            for size, low, high in self.checked.ranges
            if size.op == "Symbol"
        }
        numbers: dict[str, set[int]] = {"s": set(), "u": set(), "zuf": set()}
        oblivious = self._oblivious_sizes()
        for name in symbols.names:
            symbol, prefix = symbols.symbol(name), symbol_prefix(name)
            numbers.get(prefix, numbers["s"]).add(int(name.removeprefix(prefix)))
            low, high = ranges.get(name, (None, None))
            is_integer = not is_float(Expr("Symbol", (name, ())))
            hint, is_size = None, name in (in_sizes if is_unbacked(name) else oblivious)
            if not is_unbacked(name):
                hint = hints.get(
                    name, max(low or 0, 2) if high is None else min(max(low or 0, 2), high)
                )
                if symbol.is_positive and is_integer and name not in oblivious:
                    # Tracing assumes that a size is not 0 or 1, whatever range the Dim declares.
                    low = max(low or 0, 2 if hint >= 2 else 1)
                    high = high if high is None else max(high, low)
                hint = (symbols.sympy.Integer if is_integer else symbols.sympy.Float)(hint)
            if is_size:
                low = max(low or 0, 0)
            declare_symbol(shape_env, symbol, symbols.bounds(low, high, is_integer), hint, is_size)
        counts = (max(numbers[prefix], default=-1) + 1 for prefix in ("u", "zuf"))
        reserve_symbol_numbers(shape_env, numbers["s"], *counts)
        for index, guard in enumerate(self.guards):
            marker = symbols.sympy.Symbol(f"guard{index}", integer=True)
            keep_guard(shape_env, marker, guard)

    def _oblivious_sizes(self) -> Collection[object]:
        """The symbols that tracing let be 0 or 1. Stock torch does not record which they are."""
        notes = self.checked.model.program.notes
        if notes is not None and isinstance(names := notes.values.get(OBLIVIOUS_SIZES), list):
            return names
        nodes = (node for size in self.checked.sizes.values() for node in nodes_in(size))
        return set(self.symbols.names) if any(map(_allows_below_two, nodes)) else ()

    def _survey(self) -> tuple[dict[str, Any], set[str]]:
        """Each symbol's example value, and the symbols that are the size of some tensor."""
        exprs: dict[SymExpr, None] = {}
        in_sizes = set()
        for graph in graphs_in(self.checked.model.program.graph_module.graph):
            for meta in dict.fromkeys(graph.tensor_values.values()):
                for size in meta.sizes:
                    if (
                        size.as_expr
                        and (tree := self.checked.sizes[size.as_expr.expr_str]).op == "Symbol"
                    ):
                        in_sizes.add(tree.args[0])
                exprs.update(
                    (n.as_expr, None)
                    for n in (*meta.sizes, *meta.strides, meta.storage_offset)
                    if n.as_expr
                )
            for table in (graph.sym_int_values, graph.sym_float_values):
                exprs.update((n.as_expr, None) for n in table.values() if n.as_expr)
        hints: dict[str, Any] = {}
        for expr in exprs:
            hint, line = _hint(expr), linear_form(self.checked.sizes[expr.expr_str])
            if hint is not None and line is not None:
                root = hint if isinstance(hint, float) else line.solve(hint)
                if root is not None:
                    hints.setdefault(line.symbol, root)
        return hints, in_sizes


def _allows_below_two(size: Expr) -> bool:
    """Tracing simplifies ``Max(1, s0)`` and ``Min(2, s0)`` away if it takes s0 for 2 or more."""
    if size.op not in ("Max", "Min"):
        return False
    has_bound = any(arg.op == "Integer" and arg.args[0] in (1, 2) for arg in size.args)
    return has_bound and any(a.op == "Symbol" and not is_unbacked(a.args[0]) for a in size.args)


def _hint(expr: SymExpr) -> int | float | None:
    hint = expr.hint
    if hint is None:
        return None
    if hint.as_float is None:
        return hint.as_bool if hint.as_int is None else hint.as_int
    return float(hint.as_float)


class Symbols:
    """One program's expressions. A symbol has the same assumptions wherever it stands."""

    def __init__(self, checked: Checked) -> None:
        self.checked, self.sympy = checked, import_module("sympy")
        self.functions = sympy_functions()
        self._assumptions: dict[str, Any] = {}
        self._built: dict[Expr, Any] = {}
        # Range keys are infix text and carry none, so those of the graph's values prevail.
        keys = checked.model.program.range_constraints
        for text in sorted(checked.sizes, key=lambda text: text in keys or "Symbol" not in text):
            for node in nodes_in(checked.sizes[text]):
                if node.op == "Symbol":
                    self._assumptions.setdefault(*node.args)

    @property
    def names(self) -> list[str]:
        return list(self._assumptions)

    def symbol(self, name: str) -> Any:
        return self.expression(Expr("Symbol", (name, ())))

    def expression(self, tree: Expr) -> Any:
        try:
            return self._build(tree)
        except UnsupportedError:
            raise
        except Exception as error:  # sympy refuses nonsense in many ways.
            raise CorruptArchiveError(
                f"{self.checked.model.where}: the size {to_infix(tree)} makes no sense "
                f"({type(error).__name__}).",
                "Export the program again.",
            ) from error

    def bounds(self, low: int | None, high: int | None, is_integer: bool = True) -> Any:
        infinity = int_infinity() if is_integer else self.sympy.oo
        number = self.sympy.Integer if is_integer else self.sympy.Float
        return value_range(
            -infinity if low is None else number(low), infinity if high is None else number(high)
        )

    def range_constraints(self) -> dict[Any, Any]:
        return {
            self.expression(size): self.bounds(low, high, not is_float(size))
            for size, low, high in self.checked.ranges
        }

    def _build(self, tree: Expr) -> Any:
        if tree not in self._built:
            self._built[tree] = self._node(*tree)
        return self._built[tree]

    def _node(self, op: str, args: tuple[Any, ...]) -> Any:
        sympy = self.sympy
        if op == "Symbol":
            return sympy.Symbol(args[0], **dict(self._assumptions[args[0]]))
        if op == "Float":
            return sympy.Float(args[0], precision=args[1])
        if op in ("Integer", "Rational"):
            return getattr(sympy, op)(*args)
        if not args:
            return int_infinity() if op == "int_oo" else getattr(sympy, op)
        operands = [self._build(arg) for arg in args]
        if op == "ExprCondPair":
            return tuple(operands)
        if op == "Pow" and operands[1].free_symbols:
            op = "PowByNatural"  # It stays bounded for a huge example value.
        function = getattr(self.functions, op, None) if op not in _SYMPY_ONLY else None
        function = function or getattr(sympy, op, None)
        if function is None:
            raise UnsupportedError(f"This torch has no size function {op}.", "Upgrade torch.")
        return function(*operands)


_SYMPY_ONLY = frozenset({"Add", "Mul", "Pow"})


def is_float(size: Expr) -> bool:
    return size.op == "Symbol" and symbol_prefix(size.args[0]) in ("zf", "zuf")
