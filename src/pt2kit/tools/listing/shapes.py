"""Names for a program's size symbols, and its values' types as text."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pt2kit.checks import Checked
from pt2kit.checks.signature import Input
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import SymBool, SymFloat, SymInt, TensorMeta
from pt2kit.schema.values import is_contiguous
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import (
    is_unbacked,
    linear_form,
    normal_form,
    symbol_prefix,
    symbols_in,
    to_infix,
)
from pt2kit.tools.listing.graph import Body, Ref, subgraphs

Symbolic = SymInt | SymFloat | SymBool


def source_of(given: Input) -> str:
    """An input as torch spells it: ``L['batch']['mask']``."""
    return f"L[{given.parameter!r}]{given.path}"


def has_plain_strides(meta: TensorMeta) -> bool:
    """Whether the example was contiguous. Releases spell the same strides differently."""
    sizes, strides = ([_example(n) for n in numbers] for numbers in (meta.sizes, meta.strides))
    return -1 in sizes or -1 in strides or is_contiguous(sizes, strides)


def _example(number: SymInt) -> int:
    hint = number.as_expr and number.as_expr.hint
    value = hint.as_int if hint else number.as_int
    return -1 if value is None else value


class Shapes:
    """Prints sizes with `names` in place of their symbols."""

    def __init__(self, checked: Checked, names: Mapping[str, str]) -> None:
        self.checked, self.names = checked, names
        self._texts: dict[str, str] = {}

    def expression(self, tree: Expr) -> str:
        return to_infix(normal_form(tree, self.names))

    def number(self, number: Symbolic) -> str:
        if number.as_expr is None:
            return str(getattr(number, number.__struct_fields__[1]))
        text = number.as_expr.expr_str
        if text not in self._texts:
            self._texts[text] = self.expression(self.checked.sizes[text])
        return self._texts[text]

    def numbers(self, numbers: tuple[SymInt, ...]) -> str:
        return f"[{', '.join(map(self.number, numbers))}]"

    def type_of(self, ref: Ref) -> str:
        """Such as ``float32[batch, 3]`` or ``int(2*seq)``. Empty for a constant or an object."""
        meta = ref.meta
        if meta is None:
            return ""
        if isinstance(meta, TensorMeta):
            return DTYPE_BY_CODE[meta.dtype].name + self.numbers(meta.sizes)
        return f"{type(meta).__name__.removeprefix('Sym').lower()}({self.number(meta)})"


def readable_shapes(checked: Checked) -> Shapes:
    """With the names of the ``Dim``s, where the archive has them."""
    notes, names = checked.model.program.notes, {}
    for key, name in notes.dim_names.items() if notes else ():
        tree = checked.sizes[key]
        if tree.op == "Symbol" and name.isidentifier():
            names[tree.args[0]] = name
    for key, name in notes.dim_names.items() if notes else ():
        # A root that stands in no input by itself is named only inside "2*n + 1".
        words = [word for word in name.replace("*", " ").split() if word.isidentifier()]
        if (linear := linear_form(checked.sizes[key])) and len(words) == 1:
            names.setdefault(linear.symbol, words[0])
    return Shapes(checked, names)


class SymbolOrigin(NamedTuple):
    name: str  #: The canonical name.
    place: str  #: Where the symbol first stands, for people.


def canonical_symbols(checked: Checked, body: Body) -> dict[str, SymbolOrigin]:
    """Each symbol that the graph uses, named as torch would name it in a fresh export.

    A symbol of an input is numbered by the SHA-256 of its source modulo 100, or else by the
    next free number. One that a node defines is numbered in the order of the nodes.
    """
    origins: dict[str, SymbolOrigin] = {}
    taken: set[int] = set()
    beyond = itertools.count(100)
    places = [
        (checked.sizes[number.as_expr.expr_str], source, place)
        for given in checked.user_inputs
        for number, source, place in _places(given)
        if number.as_expr is not None
    ]
    # A size that is the symbol itself is its source, rather than one derived from it.
    for tree, source, place in sorted(places, key=lambda item: item[0].op != "Symbol"):
        for symbol in symbols_in(tree):
            if symbol not in origins:
                number = int(hashlib.sha256(source.encode()).hexdigest(), 16) % 100
                while number in taken and number < 100:
                    number += 1
                taken.add(number := number if number < 100 else next(beyond))
                origins[symbol] = SymbolOrigin(f"{symbol_prefix(symbol)}{number}", place)
    counts, of_inputs = Counter[str](), {origin.name for origin in origins.values()}
    for symbol, ref in _defined_symbols(checked, body):
        if symbol not in origins:
            prefix = symbol_prefix(symbol) if is_unbacked(symbol) else "w"
            name = f"{prefix}{counts[prefix]}"
            while name in of_inputs:
                name += "_"  # An input can carry a data-dependent size too.
            origins[symbol] = SymbolOrigin(name, ref.name)
            counts[prefix] += 1
    return origins


def _places(given: Input) -> Iterator[tuple[Symbolic, str, str]]:
    meta, source = given.description, source_of(given)
    if isinstance(meta, TensorMeta):
        strides = () if has_plain_strides(meta) else meta.strides
        for kind, numbers in (("size", meta.sizes), ("stride", strides)):
            for dim, number in enumerate(numbers):
                yield number, f"{source}.{kind}()[{dim}]", f"{given.label}.{kind}({dim})"
    elif meta is not None:
        yield meta, source, given.label


def _results_in(body: Body) -> Iterator[Ref]:
    """Each subgraph's before those of the step that runs it. Fingerprints depend on this order."""
    for step in body.steps:
        for inner in subgraphs(step):
            yield from _results_in(inner)
        yield from step.results


def _defined_symbols(checked: Checked, body: Body) -> Iterator[tuple[str, Ref]]:
    seen = set()
    for ref in (*body.inputs, *_results_in(body)):
        for number in ref.meta.sizes if isinstance(ref.meta, TensorMeta) else (ref.meta,):
            if number is not None and number.as_expr and number.as_expr.expr_str not in seen:
                seen.add(number.as_expr.expr_str)
                for symbol in symbols_in(checked.sizes[number.as_expr.expr_str]):
                    yield symbol, ref
