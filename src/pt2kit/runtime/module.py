"""A module that runs a checked program with no FX, fake tensors, sympy or dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pt2kit.checks import Checked
from pt2kit.checks.signature import Input
from pt2kit.compat.eager import attach, ordinary_tensors, submodules_of
from pt2kit.objects.decode.arguments import Operators
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.loading import Loading, Weights, decode_weights
from pt2kit.runtime.inputs import InputChecker, can_check
from pt2kit.runtime.interpreter import NeedsGraphModule, Routine
from pt2kit.schema.arguments import NONE, value_name
from pt2kit.syntax.escaping import safe_path
from pt2kit.versions.newer import blaming_older_torch

#: Makes the function from a program's inputs, weights included, to its outputs.
Prepare = Callable[[Checked, ValueDecoder], Callable[..., Any]]
#: For a constant that the graph does not take.
_NOT_TAKEN = Input("tensor_constant", -1, NONE, "")


def _routine(checked: Checked, decoder: ValueDecoder) -> Routine:
    return Routine(checked.graph, Operators(checked, decoder))


def program_module(
    checked: Checked, loading: Loading, prepare: Prepare = _routine
) -> ProgramModule | None:
    """None if the program needs torch's own module."""
    if not can_check(checked):
        return None
    with ordinary_tensors(), blaming_older_torch(checked.model.program, torch.__version__):
        decoder = loading.decoder(_refuse_fake)
        try:
            plan = _Plan(checked, decoder, prepare)
            return ProgramModule(plan, decode_weights(checked.model, decoder))
        except NeedsGraphModule:
            return None


def _refuse_fake(_: object) -> NoReturn:
    raise NeedsGraphModule("fake weights")


class _Plan:
    """All that a call needs but the weights. It never changes, so copies of a module share it."""

    def __init__(self, checked: Checked, decoder: ValueDecoder, prepare: Prepare) -> None:
        self.run = prepare(checked, decoder)
        self.check_inputs = InputChecker(checked, decoder)
        self.out_spec = decode_tree(checked.call.outputs, decoder, checked.model.where)
        self.inputs = checked.inputs
        self.user_inputs = [given.position for given in checked.user_inputs]
        #: Each input that an output is copied into, and that output.
        self.updates = [(o.updates.position, o.position) for o in checked.outputs if o.updates]
        updated = {value_name(o.arg): o.updates.position for o in checked.outputs if o.updates}
        #: Whether each result is an input (one that was updated to it), and its position.
        self.results = [
            ((name := value_name(output.arg)) in updated, updated.get(name, output.position))
            for output in checked.outputs
            if output.updates is None and output.kind != "token"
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
                submodules_of(modules[above])[name] = modules[-1]
            return numbers[path]

        taken = [(safe_path(given.target), given) for given in plan.inputs if given.target]
        listed = dict(taken)
        for path, given in taken + [(p, _NOT_TAKEN) for p in weights.constants if p not in listed]:
            prefix, _, name = path.rpartition(".")
            is_state = given.kind == "parameter" or bool(given.persistent)
            number, value = owner(prefix), (weights.state if is_state else weights.constants)[path]
            if given.kind == "tensor_constant" and getattr(value, "requires_grad", False):
                value = value.detach()
            table = attach(modules[number], name, value, given.kind, given.persistent is not False)
            self._slots.append((number, table, name, given.position))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        inputs = self._weights(len(plan.inputs) + 1)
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
            modules.append(submodules_of(modules[parent])[name])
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
