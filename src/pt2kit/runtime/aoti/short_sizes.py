"""Whether compiled code can take a call in which a dynamic size is 0 or 1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from pt2kit.archive.builds.generated_cpp import CompiledInput, wrapper_source
from pt2kit.archive.builds.interface import Inferred, recorded_conditions
from pt2kit.checks import Checked
from pt2kit.limits import UNLIMITED
from pt2kit.runtime.aoti.cache import Library
from pt2kit.schema.program import SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import evaluate_size, normal_form, symbols_in


class ShortSizes:
    """Works out the conditions on such sizes when a call first needs them.

    They come from the package, or else from the program, or else from the source.
    """

    def __init__(
        self,
        signature: Checked,
        program: Checked | None,
        library: Library,
        inputs: Sequence[CompiledInput],
        trusts_caller: bool,
    ) -> None:
        self._signature = signature
        self._program = program
        self._library = library
        self._inputs = inputs
        self._trusts_caller = trusts_caller

    @cached_property
    def _exact(self) -> list[Expr] | None:
        recorded = recorded_conditions(self._signature)
        if recorded is not None or self._program is None:
            return recorded
        from pt2kit.archive.builds.size_conditions import size_conditions

        return size_conditions(self._program)

    @property
    def is_exact(self) -> bool:
        """Whether the conditions come from the program, and not only from the source."""
        return self._exact is not None

    @cached_property
    def _conditions(self) -> list[tuple[set[str], Expr]]:
        conditions = self._from_source() if self._exact is None else self._exact
        return [(set(symbols_in(condition)), condition) for condition in conditions]

    def _from_source(self) -> list[Expr]:
        from pt2kit.archive.builds.kernel_accesses import BufferLayout, symbols_that_cannot_be_one
        from pt2kit.archive.builds.size_conditions import at_least

        if self._trusts_caller:
            return []
        layouts = {
            of.name: BufferLayout(_texts(meta.sizes), _texts(meta.strides))
            for of, meta in zip(self._inputs, Inferred(self._inputs, "").metas, strict=True)
        }
        wrapper = wrapper_source(self._library.files, UNLIMITED, "")
        doubtful = symbols_that_cannot_be_one(wrapper, self._library.sources(), layouts)
        # The signature may have other names for the same sizes.
        described = (given.description for given in self._signature.user_inputs)
        metas = [meta for meta in described if isinstance(meta, TensorMeta)]
        known: list[BufferLayout | None] = [*layouts.values()] or [None] * len(metas)
        return [
            at_least(Expr("Symbol", (symbol, ())), 2)
            for meta, layout in zip(metas, known, strict=True)
            for dim, size in enumerate(meta.sizes)
            if layout is None or not doubtful.isdisjoint(layout.symbols(dim))
            for symbol in symbols_in(normal_form(self._signature.size_of(size)))
        ]

    def allows(self, short: set[str], values: Mapping[Expr, int]) -> bool:
        """Whether the code can take these `values`, of which the `short` symbols are below 2."""
        try:
            return all(
                evaluate_size(condition, values) >= 0
                for symbols, condition in self._conditions
                if not short.isdisjoint(symbols)
            )
        except (LookupError, ArithmeticError):
            return False


def _texts(sizes: Sequence[SymInt]) -> list[str]:
    return [str(size.as_int) if size.as_expr is None else size.as_expr.expr_str for size in sizes]
