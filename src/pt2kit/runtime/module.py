"""A module that runs a checked program with no FX, fake tensors, sympy or dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pt2kit.checks import Checked
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.objects.decode.arguments import Operators
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import ValueDecoder, Weights, decode_weights
from pt2kit.objects.devices import Placement
from pt2kit.objects.memory import Memory
from pt2kit.runtime.inputs import InputChecker, can_check
from pt2kit.runtime.interpreter import NeedsFullPath, Routine
from pt2kit.schema.arguments import value_name, variant
from pt2kit.schema.model import lifted_target
from pt2kit.syntax.escaping import safe_path
from pt2kit.versions.newer import blaming_older_torch

#: Makes the function from a program's inputs, weights included, to its outputs.
Prepare = Callable[[Checked, ValueDecoder], Callable[..., Any]]


def _routine(checked: Checked, decoder: ValueDecoder) -> Routine:
    return Routine(checked.model.program.graph_module.graph, Operators(checked, decoder))


def direct_module(
    checked: Checked, memory: Memory, placement: Placement, prepare: Prepare = _routine
) -> torch.nn.Module | None:
    """None if the program needs torch's own module."""
    if not can_check(checked):
        return None
    with ordinary_tensors(), blaming_older_torch(checked.model.program, torch.__version__):
        decoder = ValueDecoder(memory, placement, checked.trust, checked.limits, _refuse_fake)
        try:
            plan = _Plan(checked, decoder, prepare)
            return ProgramModule(plan, decode_weights(checked.model, decoder))
        except NeedsFullPath:
            return None


def _refuse_fake(_: object) -> NoReturn:
    raise NeedsFullPath("fake weights")


class _Plan:
    """All that a call needs but the weights. It never changes, so copies of a module share it."""

    def __init__(self, checked: Checked, decoder: ValueDecoder, prepare: Prepare) -> None:
        module = checked.model.program.graph_module
        self.run = prepare(checked, decoder)
        self.check_inputs = InputChecker(checked, decoder)
        self.out_spec = decode_tree(checked.call.outputs, decoder, checked.model.where)
        #: The kind and path of each weight, and its place among the graph's inputs.
        self.lifted: list[tuple[str, str, int]] = []
        self.user_inputs: list[int] = []
        self.input_count = len(module.signature.input_specs)
        places: dict[tuple[str, str | None], int] = {}
        for place, (kind, body) in enumerate(map(variant, module.signature.input_specs)):
            if (target := lifted_target(kind, body)) is not None:
                is_temporary = kind == "buffer" and not body.persistent
                self.lifted.append(
                    ("temporary" if is_temporary else kind, safe_path(target), place)
                )
                places[kind, target] = place
            elif kind != "token":
                self.user_inputs.append(place)
                places["user_input", value_name(module.graph.inputs[place])] = place
        #: The input that each output is copied into.
        self.updates: list[tuple[int, int]] = []
        updated, returned = {}, []
        for place, (kind, body) in enumerate(map(variant, module.signature.output_specs)):
            if kind.endswith("_mutation"):
                subject = kind.removesuffix("_mutation")
                updated[body.arg.name] = places[subject, getattr(body, f"{subject}_name")]
                self.updates.append((updated[body.arg.name], place))
            elif kind != "token":
                returned.append(place)
        #: Whether each result is an input (one that was updated to it), and its place.
        names = [value_name(module.graph.outputs[place]) for place in returned]
        self.results = [
            (name in updated, updated.get(name or "", place))
            for name, place in zip(names, returned, strict=True)
        ]

    def __deepcopy__(self, memo: Any) -> _Plan:
        return self


class ProgramModule(torch.nn.Module):
    """What `pt2kit.load_module` returns. Weights are looked up on each call, as in any module."""

    runtime = "python"

    def __init__(self, plan: _Plan, weights: Weights) -> None:
        super().__init__()
        self._plan = plan
        #: Each submodule as its parent's number and its name; each weight as its owner's.
        self._tree: list[tuple[int, str]] = []
        self._slots: list[tuple[int, str, str, int]] = []
        modules: list[torch.nn.Module] = [self]
        numbers = {"": 0}

        def owner(path: str) -> int:
            if path not in numbers:
                parent, _, name = path.rpartition(".")
                self._tree.append((above := owner(parent), name))
                numbers[path] = len(modules)
                modules.append(torch.nn.Module())
                modules[above]._modules[name] = modules[-1]
            return numbers[path]

        listed = {path for _, path, _ in plan.lifted}
        spare = [("tensor_constant", path, -1) for path in weights.constants if path not in listed]
        for kind, path, place in (*plan.lifted, *spare):
            prefix, _, name = path.rpartition(".")
            number = owner(prefix)
            value = (weights.state if kind in ("parameter", "buffer") else weights.constants)[path]
            self._slots.append((number, _register(modules[number], kind, name, value), name, place))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        inputs = self._weights(plan.input_count + 1)
        inputs.pop()  # Where the constants that the graph does not take were put.
        for place, leaf in zip(plan.user_inputs, plan.check_inputs(args, kwargs), strict=True):
            inputs[place] = leaf
        outputs = plan.run(*inputs)
        for target, place in plan.updates:
            inputs[target].copy_(outputs[place])
        results = [(inputs if is_input else outputs)[place] for is_input, place in plan.results]
        return plan.out_spec.unflatten(results)

    def _owners(self) -> list[torch.nn.Module]:
        modules: list[Any] = [self]
        for parent, name in self._tree:
            modules.append(modules[parent]._modules[name])
        return modules

    def _weights(self, count: int) -> list[Any]:
        modules, values = self._owners(), [None] * count
        for number, table, name, place in self._slots:
            try:
                values[place] = getattr(modules[number], table)[name]
            except KeyError:  # Pruning or a parametrization has replaced it.
                values[place] = getattr(modules[number], name)
        return values

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """``to`` and its relatives also take along the constants, which the graph needs."""
        modules = self._owners()
        for number, table, name, _ in self._slots:
            attributes = vars(modules[number])
            if table == "__dict__" and isinstance(attributes.get(name), torch.Tensor):
                attributes[name] = fn(attributes[name])
        return super()._apply(fn, *args, **kwargs)

    def train(self, mode: bool = True) -> NoReturn:
        raise NotImplementedError(
            "A program stays in the mode in which it was exported. "
            "Call train() or eval() on the model before exporting it."
        )


def _register(module: torch.nn.Module, kind: str, name: str, value: Any) -> str:
    """Put a weight on its module, and return the name of the dict that holds it."""
    table = {"parameter": "_parameters", "buffer": "_buffers", "temporary": "_buffers"}.get(
        kind, "__dict__"
    )
    if kind == "temporary":
        module._non_persistent_buffers_set.add(name)
    elif kind == "tensor_constant" and getattr(value, "requires_grad", False):
        value = value.detach()
    getattr(module, table)[name] = value
    return table
