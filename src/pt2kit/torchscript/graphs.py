"""A TorchScript graph as plain records, which are read before any tracing starts."""

from __future__ import annotations

import re
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pt2kit.errors import quote

_PLACE = re.compile(r'File "(?:[^"]*[/\\])?([^"]*)", line (\d+)')
_MARKED = re.compile(r"(.*)\n *~+ <--- HERE")
_TRACED = re.compile(r"([^/\\\n]*)\((\d+)\): ")


class ScriptStep(NamedTuple):
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list[ScriptBlock]
    #: A constant's value, a name, an overload or a class. For an ``if``, whether it gives one bool.
    detail: Any
    #: The line of the script's source, as a message names it. It may be empty.
    line: str


class ScriptBlock(NamedTuple):
    inputs: list[int]
    steps: list[ScriptStep]
    outputs: list[int]

    def walk(self) -> Iterator[ScriptStep]:
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


def read_block(block: Any, constant: Callable[[Any], Any]) -> ScriptBlock:
    """Read a graph or one of its blocks. `constant` gives what stands for a constant's value."""
    steps = [
        ScriptStep(
            kind=node.kind(),
            inputs=_numbers(node.inputs()),
            outputs=_numbers(node.outputs()),
            blocks=[read_block(inner, constant) for inner in node.blocks()],
            detail=_detail(node, constant),
            line=_line(_origin(node).sourceRange()),
        )
        for node in block.nodes()
    ]
    return ScriptBlock(_numbers(block.inputs()), steps, _numbers(block.outputs()))


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _detail(node: Any, constant: Callable[[Any], Any]) -> Any:
    match node.kind():
        case "prim::Constant":
            is_function = node.output().type().kind() == "FunctionType"
            return None if is_function else constant(node.output().toIValue())
        case "prim::GetAttr" | "prim::SetAttr" | "prim::CallMethod":
            return node.s("name")
        case "prim::If":
            return [value.type().kind() for value in node.outputs()] == ["BoolType"]
        case "prim::TupleConstruct":
            return _tuple_class(node.output().type())
        case "prim::Enter" | "prim::Exit":
            return node.input().type().name()
        case "prim::ConstantChunk":
            return node.i("chunks"), node.i("dim")
        case "prim::isinstance":
            return [kind.kind() for kind in node.tys("types")]
    return node.schema().partition("(")[0].partition(".")[2] or "default"


def _tuple_class(kind: Any) -> Any:
    fields = re.findall(r"(\w+) : ", str(kind))
    if len(fields) != len(kind.elements()) or not fields:
        return None
    return namedtuple(kind.annotation_str.rpartition(".")[2], fields)


def _origin(node: Any) -> Any:
    """In a file, an ``if`` has the place of its first statement, so its test stands for it."""
    return _origin(node.input().node()) if node.kind() == "prim::If" else node


def _line(source: str) -> str:
    """Shorten torch's excerpt. That of a traced file starts with the stack of the trace."""
    if traced := _TRACED.search(source.partition("\n")[0]):
        return f"line {traced[2]} of {quote(traced[1])}"
    place = _PLACE.search(source)
    marked = _MARKED.search(source)
    if place is None or marked is None or place[1] == "<string>":  # That is one of torch's helpers.
        return ""
    return f"line {place[2]} of {quote(place[1])}, {quote(marked[1].strip())}"
