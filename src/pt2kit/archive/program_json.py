"""A program's JSON, from any release, to the newest schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from pt2kit.container.crc import crc32
from pt2kit.errors import CorruptArchiveError
from pt2kit.limits import Limits
from pt2kit.schema import json_io
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.program import SCHEMA_VERSION, Program, SymBool, SymFloat, SymInt
from pt2kit.syntax.sizes import parse_size, to_srepr
from pt2kit.versions.newer import refuse_unknown, schema_of, schema_of_document
from pt2kit.versions.upgrade.steps import upgrade

_Sym = TypeVar("_Sym", SymInt, SymFloat, SymBool)
_NEEDS_NO_UPGRADE = (8, 14)


def read_program(text: bytes, limits: Limits, where: str) -> tuple[Program, dict[str, bytes]]:
    """The program, and the ``torch.save`` files that torch 2.1 kept inside its JSON."""
    program = json_io.try_decode(text, Program)
    if program is not None and _NEEDS_NO_UPGRADE <= schema_of(program) <= SCHEMA_VERSION:
        return program, {}
    document = json_io.plain_json(text, where)
    if not isinstance(document, dict):
        raise CorruptArchiveError(f"{where}: is not a program. Save the program again.")
    try:
        upgraded = upgrade(document, limits)
    except CorruptArchiveError as error:
        raise CorruptArchiveError(f"{where}: {error}") from error
    try:
        if schema_of_document(upgraded.program) > SCHEMA_VERSION:
            refuse_unknown(upgraded.program, where)
        program = json_io.convert(upgraded.program, Program, where)
    except CorruptArchiveError:
        refuse_unknown(upgraded.program, where)
        program = json_io.convert(upgraded.program, Program, where)
    if schema_of(program) < (8, 0):
        _SizeRewriter(limits, where).rewrite(program)
    return program, upgraded.literal_constants


def digest(texts: Sequence[bytes]) -> str:
    """It has to notice an edit, not a forgery: whoever can edit the graph can edit this too."""
    crc = 0
    for text in texts:
        crc = crc32(text, crc)
    return f"crc32:{crc:08x}:{sum(map(len, texts))}"


def matches_digest(expected: str, texts: Sequence[bytes], where: str) -> bool:
    """Whether these are the documents that were written, white space and encoding aside."""
    if digest(texts) == expected:
        return True
    try:
        compact = [msgspec.json.encode(json_io.plain_json(text, where)) for text in texts]
    except (UnicodeError, RecursionError):
        return False
    return digest(compact) == expected


class _SizeRewriter:
    """Up to torch 2.5 sizes are infix text, which stock torch misreads."""

    def __init__(self, limits: Limits, where: str) -> None:
        self.limits, self.where = limits, where
        self.texts: dict[str, str] = {}

    def rewrite(self, program: Program) -> None:
        program.range_constraints = {
            self.key(key): bounds for key, bounds in program.range_constraints.items()
        }
        try:
            graphs = list(graphs_in(program.graph_module.graph))
        except ValueError:
            return  # A union without one variant, which the checks report.
        for graph in graphs:
            graph.sym_int_values = self.table(graph.sym_int_values)
            graph.sym_float_values = self.table(graph.sym_float_values)
            graph.sym_bool_values = self.table(graph.sym_bool_values)
            for name, meta in graph.tensor_values.items():
                graph.tensor_values[name] = replace(
                    meta,
                    sizes=tuple(map(self.value, meta.sizes)),
                    strides=tuple(map(self.value, meta.strides)),
                    storage_offset=self.value(meta.storage_offset),
                )

    def key(self, key: str) -> str:
        tree = parse_size(key, self.limits, self.where)
        return tree.args[0] if tree.op == "Symbol" else key

    def table(self, values: dict[str, _Sym]) -> dict[str, _Sym]:
        return {name: self.value(value) for name, value in values.items()}

    def value(self, value: _Sym) -> _Sym:
        if value.as_expr is None:
            return value
        text = value.as_expr.expr_str
        if text not in self.texts:
            self.texts[text] = to_srepr(parse_size(text, self.limits, self.where))
        return replace(value, as_expr=replace(value.as_expr, expr_str=self.texts[text]))
