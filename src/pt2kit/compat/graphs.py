"""FX graphs and exported programs, built without their checks and without generating code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pt2kit.compat import import_module
from pt2kit.compat.capabilities import needs_private, shortcut_for

#: From a node's kind, target, name, arguments, keywords and metadata to the node.
NodeAdder = Callable[[str, Any, str, Any, Any, dict[str, Any]], torch.fx.Node]


def _public_node_adder(graph: torch.fx.Graph) -> NodeAdder:
    def add(
        op: str, target: Any, name: str, args: Any, kwargs: Any, meta: dict[str, Any]
    ) -> torch.fx.Node:
        node = graph.create_node(op, target, args, kwargs, name)
        node.name = name  # FX would change one that is a builtin's, and a signature may have it.
        node.meta = meta
        return node

    return add


@shortcut_for(_public_node_adder)
def node_adder(graph: torch.fx.Graph) -> NodeAdder:
    """Get a ``Graph.create_node`` for names that are known to be unique, at a third of its cost."""
    _direct_node_adder(torch.fx.Graph())("placeholder", "x", "x", (), {}, {})  # It may fail.
    return _direct_node_adder(graph)


def _direct_node_adder(graph: torch.fx.Graph) -> NodeAdder:
    names = graph._graph_namespace._obj_to_name
    used = graph._graph_namespace._used_names
    append = _appender(graph._root)
    index = graph._find_nodes_lookup_table

    def add(
        op: str, target: Any, name: str, args: Any, kwargs: Any, meta: dict[str, Any]
    ) -> torch.fx.Node:
        node = torch.fx.Node(graph, name, op, target, args, kwargs)
        object.__setattr__(node, "meta", meta)
        names[node] = name
        used.add(name)
        append(node)
        index.insert(node)
        graph._len += 1
        return node

    return add


def _appender(root: torch.fx.Node) -> Callable[[torch.fx.Node], None]:
    """Get what links a new node in last. torch's own is slow where it is written in Python."""
    if hasattr(root, "_prepend"):
        return root.prepend
    put = object.__setattr__  # The node's own would look it up in the graph's index each time.

    def append(node: torch.fx.Node) -> None:
        last = root._prev
        put(node, "_sort_key", (0,) if last is root else (last._sort_key[0] + 1,))
        put(node, "_prev", last)
        put(node, "_next", root)
        put(last, "_next", node)
        put(root, "_prev", node)

    return append


def _public_graph_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    return torch.fx.GraphModule(attributes, graph)


@shortcut_for(_public_graph_module)
def lazy_graph_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A graph module that generates its code when that is first needed."""
    lazy_class = import_module("torch.fx._lazy_graph_module")._LazyGraphModule
    graph_module = lazy_class({}, torch.fx.Graph())
    for name, value in attributes.items():
        setattr(graph_module, name, value)
    graph_module.graph = graph
    type(graph_module).__deepcopy__ = _deepcopy_with_code  # Each has a class of its own.
    return graph_module


def _deepcopy_with_code(graph_module: Any, memo: dict[int, Any]) -> Any:
    """Copying fills the metadata, which would add the code to the dict that is being copied."""
    generate_code(graph_module)
    return torch.fx.GraphModule.__deepcopy__(graph_module, memo)


def generate_code(graph_module: Any) -> None:
    if hasattr(graph_module, "real_recompile"):  # Any other kind has its code already.
        graph_module.real_recompile()


@needs_private
def find_verifier(dialect: str) -> Any:
    try:
        return import_module("torch._export.verifier").load_verifier(dialect)
    except KeyError:
        return None


def _public_program(graph_module: torch.fx.GraphModule, parts: dict[str, Any]) -> Any:
    program = torch.export.ExportedProgram(graph_module, graph_module.graph, **parts)
    program.graph_module.meta.update(graph_module.meta)
    return program


@shortcut_for(_public_program)
def assemble_program(graph_module: torch.fx.GraphModule, parts: dict[str, Any]) -> Any:
    """An ``ExportedProgram`` of `parts` that our checks have passed, named as it takes them.

    The constructor would generate code and read every example value, so it gets an empty graph.
    """
    empty = torch.fx.Graph()
    empty.output(())
    signature = torch.export.ExportGraphSignature([], [])
    program = torch.export.ExportedProgram({}, empty, signature, {}, {}, [])
    for name, value in {"graph_module": graph_module, **parts}.items():
        getattr(program, f"_{name}")  # Setting an attribute that torch no longer has would pass.
        setattr(program, f"_{name}", value)
    return program


@needs_private
def guards_of(program: Any) -> list[str]:
    return list(program._guards_code)


@needs_private
def set_guards(program: Any, guards: list[str]) -> None:
    program._guards_code[:] = guards


@needs_private
def node_source(plain: dict[str, Any]) -> Any:
    return torch.fx.traceback.NodeSource._from_dict(plain)
