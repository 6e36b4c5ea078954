"""Runs a script's graph on the values of a trace. What is known then leaves nothing behind."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.tracing import symbolic_shapes
from pt2kit.torchscript.builtins import whole
from pt2kit.torchscript.control_flow import Containers, RolledLoop, branch, is_going
from pt2kit.torchscript.graphs import ScriptBlock, ScriptStep
from pt2kit.torchscript.model import Instance, ScriptModel, WeightName
from pt2kit.torchscript.operators import ScriptOperators
from pt2kit.torchscript.slots import UNSET
from pt2kit.torchscript.tracer import Tracer, Untraceable, both, decided, either, untraceable

#: A ``while`` is a loop of this many rounds.
_NO_LIMIT: Final = (1 << 63) - 1
#: Blocks of only these steps can both be run, as ``and`` and ``or`` of sizes give.
_HARMLESS: Final = {
    *("prim::Constant", "prim::GetAttr", "aten::size", "aten::dim", "aten::len", "aten::__not__"),
    *("aten::eq", "aten::ne", "aten::lt", "aten::le", "aten::gt", "aten::ge", "prim::If"),
}
_CLASSES: Final[dict[str, Any]] = {
    "TensorType": torch.Tensor,
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}


class ScriptInterpreter:
    """One trace of one method.

    Args:
        module: Holds the weights of the trace.
        after_step: May raise `Untraceable`, which then names that step.
    """

    def __init__(
        self,
        model: ScriptModel,
        module: torch.nn.Module,
        tracer: Tracer,
        after_step: Callable[[], None],
    ) -> None:
        self.tracer = tracer
        self._model = model
        self._module = module
        self._after_step = after_step
        self._operators = ScriptOperators(
            tracer, any(one.requires_grad for one in model.weights.values())
        )
        #: Is called when the script raises an error.
        self.before_raise: Callable[[], None] = lambda: None
        #: The attributes that are read where they may still have the value of an earlier call.
        self.inherited: set[tuple[str, str]] = set()
        self._assigned: set[tuple[str, str]] = set()
        self._depth = 0
        self._frames: list[dict[int, Any]] = []
        self._grad_modes: list[bool] = []
        self.modules = {path: Instance({}, path) for path in model.attributes}
        for path, attributes in model.attributes.items():
            self.modules[path].attributes = pytree.tree_map(self.live, attributes)

    def live(self, value: Any) -> Any:
        """The trace's own value for a leaf of the model."""
        if isinstance(value, Instance):
            return self.modules[value.path]
        if isinstance(value, WeightName):
            return operator.attrgetter(value.name)(self._module)
        return value

    def call(self, method: str, args: list[Any]) -> Any:
        self._assigned = set()
        self._depth = self.tracer.depth
        root = self.modules[""]
        is_forward = method == "forward"
        for hook in self._model.hooks_before if is_forward else ():
            if (changed := self._run_graph(hook, [root, tuple(args)])) is not None:
                args = list(changed) if isinstance(changed, tuple) else [changed]
        result = self._run_graph(self._model.graphs[method], [root, *args])
        for hook in self._model.hooks_after if is_forward else ():
            if (changed := self._run_graph(hook, [root, tuple(args), result])) is not None:
                result = changed
        return result

    def containers(self) -> Containers:
        found: dict[int, Any] = {}

        def add(values: Any) -> None:
            for value in values:
                value = value.attributes if isinstance(value, Instance) else value
                if isinstance(value, list | dict | tuple) and id(value) not in found:
                    found[id(value)] = value
                    add(value.values() if isinstance(value, dict) else value)

        add(self.modules.values())
        for frame in self._frames:
            add(frame.values())
        return [value for value in found.values() if not isinstance(value, tuple)]

    def _run_graph(self, graph: ScriptBlock, args: list[Any]) -> Any:
        self._frames.append({})
        try:
            return self._run(graph, args)[0]
        finally:
            self._frames.pop()

    def _run(self, block: ScriptBlock, args: list[Any]) -> list[Any]:
        frame = self._frames[-1]
        frame.update(zip(block.inputs, args, strict=True))
        try:
            for step in block.steps:
                results = self._at_line(step, [frame[number] for number in step.inputs])
                frame.update(zip(step.outputs, results, strict=True))
            return [frame[number] for number in block.outputs]
        finally:
            for number in (*block.inputs, *(one for step in block.steps for one in step.outputs)):
                frame.pop(number, None)

    def _at_line(self, step: ScriptStep, args: list[Any]) -> Any:
        tracer = self.tracer
        line = tracer.line = step.line or tracer.line
        known = len(tracer.shape_env.guards)
        count = tracer.shape_env.num_deferred_runtime_asserts
        try:
            results = self._step(step, args)
            self._after_step()
        except Exception as error:
            raise untraceable(error, step.kind, line) from error
        for guard in tracer.shape_env.guards[known:]:
            tracer.assumptions.setdefault(guard.expr, line)
        if tracer.shape_env.num_deferred_runtime_asserts != count:
            for check in itertools.chain(*tracer.shape_env.deferred_runtime_asserts.values()):
                tracer.checks.setdefault(check.expr, line)
        return results

    def _step(self, step: ScriptStep, args: list[Any]) -> Any:
        """The values of a step's outputs."""
        match step.kind.removeprefix("prim::"), *args:
            case ("Constant",):
                return [self._constant(step.detail)]
            case ("Uninitialized",):
                return [UNSET]
            case "If", test:
                return self._if(step, test)
            case "Loop", limit, goes_on, *variables:
                return self._loop(step.blocks[0], limit, goes_on, variables)
            case "GetAttr", Instance(attributes, path):
                if (path, step.detail) not in self._assigned:
                    self.inherited.add((path, step.detail))
                return [attributes[step.detail]]
            case "SetAttr", Instance(attributes, path) as owner, value:
                if self.tracer.depth == self._depth and owner is self.modules[path]:
                    self._assigned.add((path, step.detail))
                attributes[step.detail] = value
                return []
            case ("CreateObject",):
                return [Instance({})]
            case "CallMethod", Instance(path=path), *_:
                return [self._run_graph(self._model.graphs[path + step.detail], args)]
            case "ModuleContainerIndex", Instance(attributes), key:
                return [attributes[str(key)]]
            case "TupleConstruct", *_:
                return [step.detail(*args) if step.detail else tuple(args)]
            case "TupleUnpack" | "ListUnpack", items:
                return whole(items)
            case "ConstantChunk", tensor:
                return self.tracer.apply(torch.chunk, tensor, *step.detail)
            case "isinstance", value:
                return [any(isinstance(value, _CLASSES[kind]) for kind in step.detail)]
            case "Enter", _ if step.detail == "no_grad":
                self._grad_modes.append(self._operators.is_grad_enabled)
                self._operators.is_grad_enabled = False
                return [None]
            case "Exit", _:
                self._operators.is_grad_enabled = self._grad_modes.pop()
                return [None]
            case "RaiseException", *_:
                self.before_raise()
            case ("aten::is_grad_enabled",):
                return [self._operators.is_grad_enabled]
        result = self._operators.call(step, args)
        return result if step.outputs[1:] else [result] * len(step.outputs)

    def _constant(self, value: Any) -> Any:
        live = pytree.tree_map(self.live, value)
        if (
            isinstance(value, WeightName)
            and (number := self._model.integers.get(value)) is not None
        ):
            self._operators.know_integer(live, number)
        return live

    def _if(self, step: ScriptStep, test: Any) -> list[Any]:
        sides = [functools.partial(self._run, block, []) for block in step.blocks]
        if (known := decided(test)) is not None:
            return sides[0 if known else 1]()
        is_of_data = symbolic_shapes().has_free_unbacked_symbols(test)
        if self.tracer.guards_sizes and not is_of_data:
            return sides[0 if test else 1]()
        if step.detail and all(
            one.kind in _HARMLESS for side in step.blocks for one in side.walk()
        ):
            return self.tracer.apply(_chosen, test, *(side() for side in sides))
        return branch(self.tracer, self.containers(), test, sides)

    def _loop(self, block: ScriptBlock, limit: Any, goes_on: Any, variables: list[Any]) -> Any:
        """Unroll a loop for as long as it is known to go on."""

        def body(number: Any, variables: list[Any]) -> list[Any]:
            return self._run(block, [number, *variables])

        tracer = self.tracer
        limit = None if type(limit) is int and limit == _NO_LIMIT else limit
        number = 0
        may_peel = True
        while (known := decided(going := is_going(tracer, goes_on, number, limit))) is not False:
            if known is None:
                try:
                    loop = RolledLoop(tracer, self.containers(), number, limit, variables, body)
                except Untraceable:
                    if not may_peel:
                        raise
                else:
                    return loop.run(goes_on)
                # The first round often differs: it makes a state, or starts a list.
                may_peel = False
                tracer.require(going, "a loop of the script must run at least once")
            goes_on, *variables = body(number, variables)
            number += 1
        return variables


def _chosen(test: Any, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    """Choose between two truth values, and keep what they say about sizes."""
    (a,) = if_true
    (b,) = if_false
    return [either(both(test, a), both(torch.sym_not(test), b))]
