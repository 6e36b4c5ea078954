"""What must hold of a program's sizes for its compiled code to be right when one of them is 1.

torch traces and compiles as if every dynamic size were at least 2, and records no guard for what
follows from that. This finds those assumptions again in the graph. A condition is a size
expression that must not be negative.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from pt2kit.checks.effects import INDEXING
from pt2kit.checks.program import Checked
from pt2kit.schema.arguments import (
    ATEN,
    HIGHER_ORDER,
    description_of,
    items_of,
    leaves_in,
    leaves_of,
    tensors_among,
    variant,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import Argument, Graph, Node, SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import integer, is_unbacked, normal_form, symbols_in

#: These make, merge or reduce dimensions, and do so in one way for every size from 1 up.
_UNIFORM: Final = frozenset(
    """view _unsafe_view reshape view_as reshape_as flatten unflatten ravel expand expand_as
    broadcast_to broadcast_tensors repeat tile repeat_interleave meshgrid cat concat concatenate
    stack hstack vstack constant_pad_nd arange zeros ones full empty empty_strided empty_permuted
    rand randn randint new_zeros new_ones new_full new_empty new_empty_strided eye sym_size
    sym_numel sym_stride sym_storage_offset _assert_tensor_metadata type_as sum nansum mean prod
    amax amin aminmax max min argmax argmin any all logsumexp norm linalg_norm linalg_vector_norm
    count_nonzero nonzero masked_select mse_loss l1_loss cross_entropy_loss nll_loss nll_loss_nd
    nll_loss_forward mm bmm addmm baddbmm matmul mv dot outer linear einsum embedding convolution
    _convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu""".split()  # noqa: SIM905
)
_SELECTING: Final = frozenset({"select", "select_scatter"})
_SLICING: Final = frozenset({"slice", "slice_scatter", "narrow"})


class _Number(NamedTuple):
    expr: Expr
    #: Its value while the program was traced.
    hint: int


def at_least(size: Expr, least: int) -> Expr:
    return _sum(size, integer(-least))


def size_conditions(checked: Checked) -> list[Expr]:
    """Find the conditions on the sizes of the inputs alone. The code checks the others itself."""
    found: dict[Expr, None] = {}
    for graph in checked.graphs():
        found |= dict.fromkeys(_Rules(checked, graph).conditions())
    return [one for one in found if (names := symbols_in(one)) and not any(map(is_unbacked, names))]


class _Rules:
    def __init__(self, checked: Checked, graph: Graph) -> None:
        self._graph = graph
        self._expr = functools.cache(lambda size: normal_form(checked.size_of(size)))

    def conditions(self) -> Iterator[Expr]:
        sizes = (size for meta in self._graph.tensor_values.values() for size in meta.sizes)
        yield from (at_least(self._expr(size), 1) for size in dict.fromkeys(sizes))
        for value in self._graph.sym_int_values.values():
            if (number := self._from_record(value)).hint > 0:
                yield number.expr
        for node in self._graph.nodes:
            if not node.target.startswith("torch.ops."):
                yield from self._of_arithmetic(node)
            elif not node.target.startswith(HIGHER_ORDER):
                yield from self._of_operator(node)

    def _of_operator(self, node: Node) -> Iterator[Expr]:
        name = node.target.removeprefix(ATEN).partition(".")[0].removesuffix("_")
        is_indexing = re.fullmatch(INDEXING, name) is not None
        if not is_indexing:
            name = name.removesuffix("_copy")
        args = {named.name: named.arg for named in node.inputs}
        subject = next(iter(self._tensors(args.values())), None)
        if subject is not None and subject.sizes:
            if name in _SELECTING | _SLICING:
                yield from self._of_window(name, subject, args, node)
                return
            if is_indexing:
                yield from self._of_indexing(subject, args)
                return
            if name == "squeeze":
                dims = _integers(args["dim"]) if "dim" in args else range(len(subject.sizes))
                yield from (at_least(self._size(subject, dim), 2) for dim in dims)
        yield from map(_keeps_its_sign, filter(None, map(self._number, leaves_in(args.values()))))
        mode = args.get("mode", {}).get("as_string", "constant")
        if name not in _UNIFORM and (name, mode) != ("pad", "constant"):
            # Of any other operator it is only known that it carries a dimension through.
            taken = self._dimensions(args.values())
            made = self._dimensions(node.outputs)
            for one, others in ((taken, made), (made, taken)):
                available = sum(others, Counter[Expr]())
                yield from (at_least(size, 2) for sizes in one for size in sizes - available)

    def _of_window(
        self, name: str, subject: TensorMeta, args: dict[str, Argument], node: Node
    ) -> Iterator[Expr]:
        """Require that a slice fits, since the compiler drops checks that a size of 2 passes."""
        dim = args.get("dim", {}).get("as_int", 0)
        size = self._size(subject, dim)
        length = integer(1)
        if name in _SLICING:
            windows = self._tensors([args["src"]] if "src" in args else node.outputs)
            length = self._size(windows[0], dim) if windows else integer(2)
            if length == size:
                return
        start = self._number(args.get("index") or args.get("start")) or _Number(integer(0), 0)
        step = self._number(args.get("step")) or _Number(integer(1), 1)
        first = _sum(size, start.expr) if start.hint < 0 else start.expr
        last = _sum(first, Expr("Mul", (at_least(length, 1), step.expr)))
        yield first
        yield at_least(_sum(size, _negative(last)), 1)

    def _of_indexing(self, subject: TensorMeta, args: dict[str, Argument]) -> Iterator[Expr]:
        """Require 2 elements where an index has a fixed shape: the code checks no constant."""
        dim = args.get("dim", {}).get("as_int", 0)
        indices = items_of(args["indices"]) if "indices" in args else [args["index"]]
        for arg in indices or ():
            index = next(iter(self._tensors([arg])), None)
            if index is not None and DTYPE_BY_CODE[index.dtype].name == "bool":
                dim += len(index.sizes)
                continue
            if index is not None and all(size.as_expr is None for size in index.sizes):
                yield at_least(self._size(subject, dim), 2)
            dim += 1

    def _of_arithmetic(self, node: Node) -> Iterator[Expr]:
        name = node.target.rpartition(".")[2]
        numbers = [self._number(named.arg) for named in node.inputs]
        if name in ("floordiv", "truediv", "mod") and numbers and numbers[-1] is not None:
            yield _keeps_its_sign(numbers[-1])
        if len(numbers) != 2 or numbers[0] is None or numbers[1] is None:
            return
        left = numbers[0]
        right = numbers[1]
        gap = _sum(left.expr, _negative(right.expr))
        hint = left.hint - right.hint
        # The compiler may have taken the outcome of a comparison for certain.
        if name in ("ge", "lt"):
            yield gap if hint >= 0 else at_least(_negative(gap), 1)
        elif name in ("gt", "le"):
            yield at_least(gap, 1) if hint > 0 else _negative(gap)
        elif name in ("eq", "ne"):
            square = Expr("Mul", (gap, gap))
            yield at_least(square, 1) if hint else _negative(square)
        elif name in ("sym_max", "sym_min") and node.outputs:
            result = self._number(node.outputs[0]) or left
            for operand in (left, right):
                excess = _sum(result.expr, _negative(operand.expr))
                yield excess if name == "sym_max" else _negative(excess)

    def _tensors(self, args: Iterable[Argument]) -> list[TensorMeta]:
        return tensors_among(args, self._graph)

    def _dimensions(self, args: Iterable[Argument]) -> list[Counter[Expr]]:
        """The dynamic sizes of each tensor."""
        return [
            Counter(self._expr(size) for size in meta.sizes if size.as_expr is not None)
            for meta in self._tensors(args)
        ]

    def _size(self, meta: TensorMeta, dim: int) -> Expr:
        return self._expr(meta.sizes[dim % len(meta.sizes)]) if meta.sizes else integer(1)

    def _number(self, arg: Argument | None) -> _Number | None:
        if arg is None:
            return None
        if (plain := arg.get("as_sym_int", arg).get("as_int")) is not None:
            return _Number(integer(plain), plain)
        record = description_of(arg, self._graph) if variant(arg)[0] == "as_sym_int" else None
        return self._from_record(record) if isinstance(record, SymInt) else None

    def _from_record(self, record: SymInt) -> _Number:
        return _Number(self._expr(record), 1 if record.traced is None else record.traced)


def _integers(arg: Argument) -> list[int]:
    return [leaf["as_int"] for leaf in leaves_of(arg) if "as_int" in leaf]


def _keeps_its_sign(number: _Number) -> Expr:
    if number.hint == 0:
        return number.expr
    return at_least(number.expr if number.hint > 0 else _negative(number.expr), 1)


def _sum(*terms: Expr) -> Expr:
    return Expr("Add", terms)


def _negative(term: Expr) -> Expr:
    return Expr("Mul", (integer(-1), term))
