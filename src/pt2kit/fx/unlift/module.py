"""A program as a graph module that holds its weights, built in one pass."""

from __future__ import annotations

import inspect
import types
from typing import Any, NoReturn

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from pt2kit.compat.capabilities import TorchChangedError, warn_of_public_route
from pt2kit.compat.graphs import generate_code, guards_of
from pt2kit.compat.pytrees import pytree, tree_children
from pt2kit.compat.regions import spare_dynamo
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
from pt2kit.errors import quote
from pt2kit.fx.unlift.as_loaded import AsLoaded
from pt2kit.fx.unlift.graph import UnliftedGraph
from pt2kit.fx.unlift.guards import QuickCheck, guard_function
from pt2kit.fx.unlift.slow_paths import LeftToTorch, expect, log_slow_path
from pt2kit.gc_pause import paused_gc
from pt2kit.objects.control_flow import IN_PYTHON
from pt2kit.syntax.escaping import safe_path

_UPDATES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")
_EDITED = "its signature no longer fits its graph and its weights"
_TOKENS = "it has effect tokens"


def unlift(program: Any, as_loaded: AsLoaded, check_guards: bool) -> fx.GraphModule:
    """Build the program's module, or have torch do it where that would do something else."""
    try:
        return _built(program, as_loaded, check_guards)
    except LeftToTorch as reason:
        log_slow_path("build the module", reason)
    except TorchChangedError as error:
        warn_of_public_route(error)
        log_slow_path("build the module", error.problem.removesuffix("."))
    return program.module(check_guards)


def _built(program: Any, as_loaded: AsLoaded, check_guards: bool) -> fx.GraphModule:
    expect(not is_called_by_a_client_without_guards(), "torch gives this caller no guards")
    with paused_gc():
        plan = _Plan(program)
        graph = UnliftedGraph(program.graph, as_loaded, plan.paths, plan.updated, plan.dead)
        take_trees(graph.graph, list(plan.signature.parameters), *program.call_spec)
        module = _module_with_weights(program, plan)
    ranges = program.range_constraints
    module.range_constraints = ranges if as_loaded.has_unread_ranges(program) or ranges else []
    quick_check = None
    if check_guards and plan.inputs and program.example_inputs:
        module.add_module(GUARDS, _guards(program, as_loaded, plan))
        graph.add_guards_call()
    else:
        try:
            quick_check = QuickCheck(as_loaded.describing(program, plan.inputs))
        except LeftToTorch as reason:
            log_slow_path("check each call", reason)
    module.register_forward_pre_hook(CallCheck(quick_check), with_kwargs=True)
    graph.finish()
    with paused_gc():
        install_graph(module, graph.graph)
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                generate_code(part)
                spare_dynamo(part, IN_PYTHON.__getitem__)
    return module


class _Plan:
    """What the program's signature says now, which may not be what was loaded."""

    def __init__(self, program: Any) -> None:
        self.program = program
        specs = program.graph_signature.input_specs
        placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
        expect(len(specs) == len(placeholders), _EDITED)
        self.dead = _dead_nodes(program)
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
        expect(kind is not InputKind.TOKEN, _TOKENS)
        # Names such as ``half`` are methods too, and torch treats them in ways of its own.
        is_method = any(hasattr(torch.nn.Module, part) for part in path.split("."))
        is_plain = safe_path(path) == path and "@" not in path and not is_method
        expect(is_plain, f"the weight {quote(path)} has no ordinary name")
        is_state = kind is InputKind.PARAMETER or (kind is InputKind.BUFFER and is_persistent)
        value = (self.program.state_dict if is_state else self.program.constants).get(path)
        if isinstance(value, torch.Tensor):
            expect(isinstance(value, torch.nn.Parameter) == (kind is InputKind.PARAMETER), _EDITED)
            is_frozen = is_state or not value.requires_grad
            expect(is_frozen, f"the constant {quote(path)} requires a gradient")
        else:
            is_object = isinstance(value, torch.ScriptObject) and kind is InputKind.CUSTOM_OBJ
            expect(is_object, f"{quote(path)} is neither a tensor nor a torchbind object")
        self.weights[path] = value, kind, is_persistent

    def updated_inputs(self) -> list[fx.Node | None]:
        specs = self.program.graph_signature.output_specs
        results = self.program.graph.output_node().args[0]
        expect(isinstance(results, tuple | list) and len(results) == len(specs), _EDITED)
        is_nested = any(isinstance(result, tuple | list | dict) for result in results)
        expect(not is_nested, "an output of the graph is a container")
        known = {node.name: node for node in self.inputs}
        known |= {path: node for node, path in self.paths.items()}
        targets = [spec.target if spec.kind.name in _UPDATES else None for spec in specs]
        expect(all(target is None or target in known for target in targets), _EDITED)
        expect(all(spec.kind is not OutputKind.TOKEN for spec in specs), _TOKENS)
        return [None if target is None else known[target] for target in targets]

    def forward_signature(self) -> inspect.Signature:
        call = self.program.module_call_graph[0].signature
        expect(call is not None and call.in_spec is not None, _EDITED)
        expect([part.type for part in tree_children(call.in_spec)] == [tuple, dict], _EDITED)
        samples = pytree.tree_leaves(self.program.example_inputs)
        expect(not any(isinstance(one, torch.nn.Module) for one in samples), "an input is a module")
        args, kwargs = tree_children(call.in_spec)
        unnamed = [*(f"arg_{place}" for place in range(args.num_children)), *kwargs.context]
        names = call.forward_arg_names or unnamed
        expect("self" not in names, "an input is named self")
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        try:
            return inspect.Signature([inspect.Parameter(name, kind) for name in names])
        except (TypeError, ValueError) as error:
            raise LeftToTorch(f"its inputs cannot be parameters ({error})") from None


def _dead_nodes(program: Any) -> set[fx.Node]:
    """Find the unused nodes that torch removes, which it does in every dialect but one."""
    if program.verifiers[0].dialect == "TRAINING":
        return set()
    root, *others = program.graph_module.modules()
    for part in others:
        is_whole = not isinstance(part, fx.GraphModule) or not _unused(part.graph)
        expect(is_whole, "a subgraph of a decomposed program has nodes that nothing uses")
    return _unused(root.graph)


def _unused(graph: fx.Graph) -> set[fx.Node]:
    unused: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if unused.issuperset(node.users) and not node.is_impure():
            unused.add(node)
    return unused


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
        value, kind, is_persistent = plan.weights[path]
        parent, _, name = path.rpartition(".")
        if kind is InputKind.BUFFER:
            owner_of(parent).register_buffer(name, value, is_persistent)
        else:
            setattr(owner_of(parent), name, value)

    for node in program.graph.nodes:
        if node in plan.paths:
            place(plan.paths[node])
        elif node.op in ("get_attr", "call_module") and node not in plan.dead:
            copy_attribute(root, module, node.target)
    for path in plan.unused:
        place(path)
    module.meta.update(root.meta)
    module.validate_inputs = True
    module.train, module.eval = (types.MethodType(call, module) for call in (_train, _eval))
    return module


def _guards(program: Any, as_loaded: AsLoaded, plan: _Plan) -> torch.nn.Module:
    args, kwargs = program.example_inputs
    arguments = plan.signature.bind(*args, **kwargs).arguments
    paths = [path for path, _ in pytree.tree_leaves_with_path(arguments)]
    try:
        checked = as_loaded.describing(program, plan.inputs)
        return GuardsFn(guard_function(checked, guards_of(program), paths))
    except LeftToTorch as reason:
        log_slow_path("work out the guards", reason)
    return torchs_guards(program, plan.inputs, paths, plan.signature)


def _train(self: fx.GraphModule, mode: bool = True) -> NoReturn:
    raise NotImplementedError("Calling train() is not supported yet.")


def _eval(self: fx.GraphModule, mode: bool = True) -> NoReturn:
    raise NotImplementedError("Calling eval() is not supported yet.")
