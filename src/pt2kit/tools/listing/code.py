"""A graph as Python-like text for people. It is never run."""

from __future__ import annotations

from collections.abc import Iterator

from pt2kit.checks import Checked
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.tagged import from_tagged
from pt2kit.syntax.module_stack import NO_MODULE, StackEntry, awkward_paths, read_stack
from pt2kit.tools.display import printable
from pt2kit.tools.listing.graph import Body, Ref, Step, listing, subgraphs, term_text
from pt2kit.tools.listing.shapes import Shapes, readable_shapes


class ModuleStacks:
    """The calls of submodules that each step lies in, outermost first."""

    def __init__(self, checked: Checked) -> None:
        self._awkward = awkward_paths(checked.model.module_paths())
        self._known: dict[str, list[StackEntry]] = {}
        self._checked = checked
        #: By the id of a node whose names torch's text cannot spell.
        self._exact = {
            id(node): graph.notes.values.get(node.name or "", {}).get("nn_module_stack")
            for graph in graphs_in(checked.graph)
            if graph.notes is not None and graph.notes.values
            for node in graph.nodes
        }

    def of(self, step: Step) -> list[StackEntry]:
        if (tagged := self._exact.get(id(step.node))) is not None:
            exact = from_tagged(tagged, self._checked.limits, self._checked.model.where)
            return [entry for entry in _entries(exact) if entry[1] not in NO_MODULE]
        text = step.node.metadata.get("nn_module_stack", "")
        if text not in self._known:
            entries = read_stack(text, self._awkward)
            self._known[text] = [entry for entry in entries if entry[1] not in NO_MODULE]
        return self._known[text]


def _entries(stack: object) -> Iterator[StackEntry]:
    for item in stack.items() if isinstance(stack, dict) else ():
        match item:
            case str(key), (str(path), str(cls)):
                yield key, path, cls


def class_name(entry: StackEntry) -> str:
    return entry[2].rpartition(".")[2]


def code_of_program(checked: Checked) -> str:
    lines = _function(listing(checked), readable_shapes(checked), ModuleStacks(checked))
    return "\n".join(map(printable, lines))


def _function(body: Body, shapes: Shapes, stacks: ModuleStacks) -> Iterator[str]:
    inputs = [_typed(ref, shapes) for ref in body.inputs if ref.weight is None]
    yield f"def {body.name}({', '.join(inputs)}):"
    module = None
    for step in body.steps:
        for inner in subgraphs(step):
            yield from (f"    {line}" for line in _function(inner, shapes, stacks))
        if (stack := stacks.of(step)) and stack[-1] != module:
            yield f"    # {stack[-1][1]} ({class_name(stack[-1])})"
        elif module and not stack and step.node.metadata.get("nn_module_stack"):
            yield "    # self"
        module = stack[-1] if stack else None
        results = ", ".join(_typed(ref, shapes) for ref in step.results)
        yield f"    {results}{' = ' * bool(results)}{_call(step)}"
    yield f"    return {', '.join(term_text(term, _spell) for term in body.outputs)}"


def _call(step: Step) -> str:
    """Values come by position until the first literal, which a name makes readable."""
    args, is_named = [], False
    for name, term in step.args:
        is_named = is_named or all(isinstance(token, str) for token in term)
        args.append(f"{name}=" * bool(name and is_named) + term_text(term, _spell))
    return f"{step.target}({', '.join(args)})"


def _typed(ref: Ref, shapes: Shapes) -> str:
    return ref.name if ref.meta is None else f"{ref.name}: {shapes.type_of(ref)}"


def _spell(token: Ref | Body) -> str:
    weight = token.weight if isinstance(token, Ref) else None
    return token.name if weight is None else f"self.{weight}"
