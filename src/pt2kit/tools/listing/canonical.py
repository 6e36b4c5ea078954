"""The canonical form of a program, and the key that hashes it.

A key is a promise: any change to this text for any program needs a new `VERSION`.
"""

from __future__ import annotations

import copy
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any, Final

from pt2kit.checks import Checked
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.checks.signature import Input
from pt2kit.container.read_plan import read_ahead
from pt2kit.errors import UnsupportedError, warn
from pt2kit.schema.dtypes import LAYOUTS, STRIDED, device_text
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import Tensor, Value
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import guard_text
from pt2kit.syntax.sizes import symbols_in
from pt2kit.tools.dense import elements_in
from pt2kit.tools.display import range_text
from pt2kit.tools.listing.graph import Body, Ref, call_text, listing, term_text
from pt2kit.tools.listing.literals import tree_text, value_text
from pt2kit.tools.listing.shapes import (
    Shapes,
    Symbolic,
    canonical_symbols,
    has_plain_strides,
    source_of,
)

VERSION: Final = "pt2kit-1"

#: What torch calls a tensor that ``forward`` spells out. It is code rather than a weight.
_LITERAL: Final = re.compile(r"(.*\.)?lifted_tensor_[0-9]+")
_LITERAL_ELEMENTS: Final = 1024


def key_of(text: str) -> str:
    return f"{VERSION}:{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()}"


def text_for_key(checked: Checked, weights: bool) -> str:
    text = Canonical(checked).text(weights)
    try:
        refuse_process_indices(checked)
    except UnsupportedError as error:  # Programs with different kernels must not have one key.
        warn(f"This key will match no other. {error.problem}", error.remedy)
        return f"{text}unique {os.urandom(16).hex()}\n"
    return text


def _is_literal(name: str, value: Value) -> bool:
    is_small = isinstance(value, Tensor) and value.numel <= _LITERAL_ELEMENTS
    return is_small and _LITERAL.fullmatch(name) is not None


class Canonical:
    """The parts of the form, each keyed by a place that two programs can share."""

    def __init__(self, checked: Checked) -> None:
        self.checked, self.body = checked, listing(checked)
        self.origins = canonical_symbols(checked, self.body)
        self.shapes = Shapes(checked, {key: found.name for key, found in self.origins.items()})

    def respelled(self, shapes: Shapes) -> Canonical:
        """The same parts with other names for the symbols."""
        other = copy.copy(self)
        other.shapes = shapes
        return other

    def text(self, weights: bool = False) -> str:
        lines = [f"{place}: {text}" for place, text in self.signature().items()]
        lines += sorted(f"range {self.shapes.expression(s)}: {text}" for s, text in self.ranges())
        lines += [f"guard {text}" for text in self.guards()]
        table = dict(sorted(self.weights().items()))
        hashed = {name: v for name, (_, v) in table.items() if weights or _is_literal(name, v)}
        with read_ahead(elements_in(hashed.values())):
            for name, (kind, value) in table.items():
                lines.append(f"{kind} {value_text(name)}: {value_text(value, name in hashed)}")
        return "\n".join([VERSION, *lines, *_graph_lines(self.body, ""), ""])

    def signature(self) -> dict[str, str]:
        checked, call = self.checked, self.checked.call
        names = ", ".join(checked.parameter_names)
        parts = {"parameters": f"({names})", "input structure": tree_text(call.inputs)}
        parts |= {f"input {given.label}": self._input_type(given) for given in checked.user_inputs}
        parts["output structure"] = tree_text(call.outputs)
        for output in (output for output in checked.outputs if output.kind != "user_output"):
            target = output.updates.label if output.updates else output.target
            subject = "" if target is None else f" {value_text(target)}"
            parts[f"output {output.position}"] = output.kind + subject
        entries = checked.model.program.graph_module.module_call_graph
        for entry, inner in zip(entries, checked.calls, strict=True):
            if entry.fqn and inner is not None:
                trees = f"{tree_text(inner.inputs)} -> {tree_text(inner.outputs)}"
                parts[f"module {value_text(entry.fqn)}"] = trees
        return parts

    def ranges(self) -> Iterator[tuple[Expr, str]]:
        """Without those of symbols that were specialised or replaced, which nothing uses."""
        for size, low, high in self.checked.ranges:
            symbols = symbols_in(size)
            if symbols and all(symbol in self.origins for symbol in symbols):
                yield size, range_text(low, high)

    def guards(self) -> list[str]:
        """In terms of symbols, and without those that the inputs' types already state."""
        texts = set()
        for guard in self.checked.guards:
            text = guard_text(guard, self._spell)
            if guard.op == "chain" and guard.args[1::2] == ("==",):
                left, right = map(self._operand, guard.args[::2])
                if left == right:
                    continue
            texts.add(text)
        return sorted(texts)

    def weights(self) -> dict[str, tuple[str, Value]]:
        """Each weight and constant with its role, and its device unless that is the CPU."""
        model, roles = self.checked.model, {}
        for name, given in self.checked.weight_inputs.items():
            role = "non_persistent_buffer" if given.persistent is False else given.kind
            roles[name] = role + _placement(given.description)
        tables = {**model.constants, **model.state}
        return {name: (roles.get(name, "unused"), value) for name, value in tables.items()}

    def _input_type(self, given: Input) -> str:
        ref = self.body.inputs[given.position]
        if ref.meta is None:
            return "object" if ref.name in self.checked.graph.custom_obj_values else ref.name
        text = self.shapes.type_of(ref) + _placement(ref.meta)
        if isinstance(ref.meta, TensorMeta) and not has_plain_strides(ref.meta):
            text += f" strides {self.shapes.numbers(ref.meta.strides)}"
        return text

    def _operand(self, node: Expr) -> str:
        text = guard_text(node, self._spell)
        return f"({text})" if node.op in ("chain", "unary", "if", "**") else text

    def _in_order(self, chain: tuple[Any, ...]) -> str | None:
        """torch sorts operands by the names of their symbols, which must not show in a key."""
        signs = ("+", *chain[1::2])
        if set(signs) <= {"+", "-"}:
            terms = sorted(zip(signs, map(self._operand, chain[::2]), strict=True))
            return " ".join(part for term in terms for part in term).removeprefix("+ ")
        if set(signs[1:]) == {"*"}:
            return "*".join(sorted(map(self._operand, chain[::2])))
        if signs[1:] in (("==",), ("!=",)):
            sides = sorted(map(self._operand, chain[::2]), key=lambda text: (text.isdigit(), text))
            return f" {signs[1]} ".join(sides)
        return None

    def _spell(self, node: Expr) -> str | None:
        if node.op == "chain":
            return self._in_order(node.args)
        if node.op == "apply" and node.args[0].removeprefix("torch.sym_") in ("min", "max"):
            operands = sorted(guard_text(arg, self._spell) for arg in node.args[1:])
            return f"{node.args[0]}({', '.join(operands)})"
        subject = node.args[0] if node.op == "size" else node
        if subject.op != "input" or subject.args[1] is None:
            return None
        given = self.checked.user_inputs[subject.args[1]]
        meta = given.description
        if node.op == "size" and isinstance(meta, TensorMeta) and node.args[1] < len(meta.sizes):
            text = self.shapes.number(meta.sizes[node.args[1]])
            return text if text.isalnum() else f"({text})"
        if node.op == "input":
            return self.shapes.number(meta) if isinstance(meta, Symbolic) else source_of(given)
        return None


def _placement(meta: object) -> str:
    if not isinstance(meta, TensorMeta):
        return ""
    layout = "" if meta.layout == STRIDED else f" {LAYOUTS[meta.layout]}"
    return layout + ("" if meta.device.type == "cpu" else f" on {device_text(meta.device)}")


def _graph_lines(body: Body, indent: str) -> Iterator[str]:
    inner: list[Body] = []

    def spell(token: Ref | Body) -> str:
        if isinstance(token, Ref):
            return token.id
        inner.append(token)
        return f"graph/{len(token.inputs)}"

    for index, step in enumerate(body.steps):
        yield f"{indent}%{index} = {call_text(step, spell)}"
        while inner:
            yield from _graph_lines(inner.pop(0), indent + "  ")
    yield f"{indent}return {', '.join(term_text(term, spell) for term in body.outputs)}"
