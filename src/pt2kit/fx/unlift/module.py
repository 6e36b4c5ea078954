"""A program as a graph module that holds its weights, built in one pass."""

from __future__ import annotations

import inspect
import types
from typing import Any, NoReturn

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from pt2kit.compat.pytrees import pytree, tree_children
from pt2kit.compat.tracing import generate_code, guards_of
from pt2kit.compat.unlifting import (
    GUARDS,
    CallCheck,
    GuardsFn,
    copy_attribute,
    install_graph,
    is_called_by_a_client_without_guards,
    take_trees,
    torchs_guards,
)
from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.graph import UnliftedGraph
from pt2kit.fx.unlift.guards import guard_function
from pt2kit.fx.unlift.regions import spare_dynamo
from pt2kit.gc_pause import paused_gc
from pt2kit.syntax.escaping import safe_path
from pt2kit.versions.releases import has_known_module

_UPDATES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class _NotUsual(Exception):
    """torch's own ``module()`` would do more for this program, or warn, or raise."""


def unlift(program: Any, as_loaded: AsLoaded, check_guards: bool) -> fx.GraphModule | None:
    """None where the job is torch's."""
    if not has_known_module(torch.__version__) or is_called_by_a_client_without_guards():
        return None
    with paused_gc():
        try:
            plan = _Plan(program)
        except _NotUsual:
            return None
        graph = UnliftedGraph(program.graph, as_loaded, plan.paths, plan.updated)
        take_trees(graph.graph, list(plan.signature.parameters), *program.call_spec)
        module = _module_with_weights(program, plan)
    ranges = program.range_constraints
    module.range_constraints = ranges if as_loaded.has_unread_ranges(program) or ranges else []
    if check_guards and plan.inputs and program.example_inputs:
        module.add_module(GUARDS, _guards(program, as_loaded, plan))
        graph.add_guards_call()
    graph.finish()
    with paused_gc():
        install_graph(module, graph.graph)
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                generate_code(part)
                spare_dynamo(part)
    return module


class _Plan:
    """What the program's signature says now, which may not be what was loaded."""

    def __init__(self, program: Any) -> None:
        self.program, specs = program, program.graph_signature.input_specs
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        _expect(len(specs) == len(placeholders) and not _has_dead_code(program))
        self.inputs: list[fx.Node] = []
        self.paths: dict[fx.Node, str] = {}
        #: By path: each weight, its kind, and whether it is persistent.
        self.weights: dict[str, tuple[Any, InputKind, bool]] = {}
        for node, spec in zip(placeholders, specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.inputs.append(node)
            else:
                self.paths[node] = spec.target
                self.add_weight(spec.target, spec.kind, spec.persistent is not False)
        self.unused = [path for path in program.constants if path not in self.weights]
        for path in self.unused:
            self.add_weight(path, InputKind.CONSTANT_TENSOR, False)
        self.updated = self.updated_inputs()
        self.signature = self.forward_signature()

    def add_weight(self, path: str, kind: InputKind, is_persistent: bool) -> None:
        _expect(kind is not InputKind.TOKEN and safe_path(path) == path and "@" not in path)
        # Names such as ``half`` are methods too, and torch treats them in ways of its own.
        _expect(not any(hasattr(torch.nn.Module, part) for part in path.split(".")))
        is_state = kind is InputKind.PARAMETER or (kind is InputKind.BUFFER and is_persistent)
        value = (self.program.state_dict if is_state else self.program.constants).get(path)
        if isinstance(value, torch.Tensor):
            _expect(isinstance(value, torch.nn.Parameter) == (kind is InputKind.PARAMETER))
            _expect(is_state or not value.requires_grad)
        else:
            _expect(isinstance(value, torch.ScriptObject) and kind is InputKind.CUSTOM_OBJ)
        self.weights[path] = value, kind, is_persistent

    def updated_inputs(self) -> list[fx.Node | None]:
        specs = self.program.graph_signature.output_specs
        results = self.program.graph.output_node().args[0]
        _expect(isinstance(results, tuple | list) and len(results) == len(specs))
        _expect(not any(isinstance(result, tuple | list | dict) for result in results))
        known = {node.name: node for node in self.inputs}
        known |= {path: node for node, path in self.paths.items()}
        targets = [spec.target if spec.kind.name in _UPDATES else None for spec in specs]
        _expect(all(target is None or target in known for target in targets))
        _expect(all(spec.kind is not OutputKind.TOKEN for spec in specs))
        return [None if target is None else known[target] for target in targets]

    def forward_signature(self) -> inspect.Signature:
        call, samples = self.program.module_call_graph[0].signature, self.program.example_inputs
        _expect(call is not None and call.in_spec is not None)
        _expect([part.type for part in tree_children(call.in_spec)] == [tuple, dict])
        _expect(not any(isinstance(leaf, torch.nn.Module) for leaf in pytree.tree_leaves(samples)))
        args, kwargs = tree_children(call.in_spec)
        unnamed = [*(f"arg_{place}" for place in range(args.num_children)), *kwargs.context]
        names, kind = call.forward_arg_names or unnamed, inspect.Parameter.POSITIONAL_OR_KEYWORD
        _expect("self" not in names)
        try:
            return inspect.Signature([inspect.Parameter(name, kind) for name in names])
        except (TypeError, ValueError):
            raise _NotUsual from None


def _expect(condition: bool) -> None:
    if not condition:
        raise _NotUsual


def _has_dead_code(program: Any) -> bool:
    """Of the kind that torch removes, which it does in every dialect but one."""
    if program.verifiers[0].dialect == "TRAINING":
        return False
    modules = (part for part in program.graph_module.modules() if isinstance(part, fx.GraphModule))
    unused = (node for part in modules for node in part.graph.nodes if not node.users)
    return not all(node.is_impure(impure_random=False) for node in unused)


def _module_with_weights(program: Any, plan: _Plan) -> fx.GraphModule:
    root = program.graph_module
    module = fx.GraphModule(root, fx.Graph())
    owners: dict[str, torch.nn.Module] = {"": module}

    def owner_of(path: str) -> torch.nn.Module:
        if path not in owners:
            parent, _, name = path.rpartition(".")
            owners[path] = getattr(owner_of(parent), name, None) or torch.nn.Module()
            owner_of(parent).add_module(name, owners[path])
        return owners[path]

    def place(path: str) -> None:
        (value, kind, is_persistent), (parent, _, name) = plan.weights[path], path.rpartition(".")
        if kind is InputKind.BUFFER:
            owner_of(parent).register_buffer(name, value, is_persistent)
        else:
            setattr(owner_of(parent), name, value)

    for node in program.graph.nodes:
        if node in plan.paths:
            place(plan.paths[node])
        elif node.op in ("get_attr", "call_module"):
            copy_attribute(root, module, node.target)
    for path in plan.unused:
        place(path)
    module.meta.update(root.meta)
    module.validate_inputs = True
    module.register_forward_pre_hook(CallCheck(), with_kwargs=True)
    module.train, module.eval = (types.MethodType(call, module) for call in (_train, _eval))
    return module


def _guards(program: Any, as_loaded: AsLoaded, plan: _Plan) -> torch.nn.Module:
    args, kwargs = program.example_inputs
    arguments = plan.signature.bind(*args, **kwargs).arguments
    paths = [path for path, _ in pytree.tree_leaves_with_path(arguments)]
    checked = as_loaded.describing(program, plan.inputs)
    if function := checked and guard_function(checked, guards_of(program), paths):
        return GuardsFn(function)
    return torchs_guards(program, plan.inputs, paths, plan.signature)


def _train(self: fx.GraphModule, mode: bool = True) -> NoReturn:
    raise NotImplementedError("Calling train() is not supported yet.")


def _eval(self: fx.GraphModule, mode: bool = True) -> NoReturn:
    raise NotImplementedError("Calling eval() is not supported yet.")
