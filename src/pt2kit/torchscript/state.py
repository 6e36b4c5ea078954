"""The attributes that a script assigns, as buffers.

A buffer has one shape, but an attribute may start as None or as an empty tensor. So the state is
in one of a few forms. A buffer holds the number of the current one, and each method has a branch
for each. The forms are found by tracing: one that is new makes the conversion start again.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any, Final, NamedTuple, NoReturn

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import memory_of
from pt2kit.errors import quote
from pt2kit.torchscript.aliases import by_memory
from pt2kit.torchscript.control_flow import branch, restoring
from pt2kit.torchscript.interpreter import ScriptInterpreter
from pt2kit.torchscript.model import ScriptModel, WeightName
from pt2kit.torchscript.tracer import SYMBOLIC, LostWrite, Untraceable, box_dtype, boxed, unboxed

_MOST_FORMS: Final = 8
#: Forms that differ only in numbers are joined once there are more than this. A flag stays known.
_MOST_ALIKE: Final = 2
#: A module's path, and the name of its attribute.
_Attribute = tuple[str, str]


class NewForm(Exception):
    """The state has a form that the programs so far do not handle."""


class _Stored(NamedTuple):
    """A leaf of the state that a buffer holds. Any other is a constant of its form."""

    dtype: torch.dtype
    sizes: tuple[int, ...] = ()
    is_number: bool = False


class _Form(NamedTuple):
    structure: Any
    leaves: tuple[Any, ...]

    def outline(self) -> object:
        """What is left without the values of numbers."""
        return self.structure, list(map(_as_stored, self.leaves))

    def covers(self, other: _Form) -> bool:
        pairs = zip(self.leaves, other.leaves, strict=False)
        is_alike = self.outline() == other.outline()
        # Unlike ``==``, this holds for NaN.
        return is_alike and all(isinstance(own, _Stored) or own in [leaf] for own, leaf in pairs)


def _as_stored(leaf: Any) -> Any:
    dtype = box_dtype(leaf)
    return leaf if dtype is None else _Stored(dtype, is_number=True)


class ScriptState:
    """The state of all the methods of one script."""

    def __init__(self, model: ScriptModel, lists_numbers: bool) -> None:
        self._model = model
        self._most_alike = _MOST_FORMS if lists_numbers else _MOST_ALIKE
        self._attributes: list[_Attribute] = []
        #: The first is that of the saved values.
        self._forms: list[_Form] = []
        self._buffers: dict[tuple[int, _Stored], WeightName] = {}
        self._number: WeightName | None = None
        self._weights = dict(model.weights)
        leaves = pytree.tree_leaves(model.attributes)
        #: How many attributes have each weight in the file.
        self._holders = collections.Counter(one for one in leaves if isinstance(one, WeightName))
        #: The pairs of `_places` that may have one tensor between two calls.
        self._shared: set[tuple[object, object]] = set()
        #: The attributes that may have changed at an error, each with the error's line.
        self._lost: dict[_Attribute, str] = {}
        #: Those that any method reads from an earlier call. Only their changes matter.
        self._inherited: set[_Attribute] = set()

    def run(self, interpreter: ScriptInterpreter, call: Callable[[], Any]) -> Any:
        """Trace `call` between a read and a write of the state."""
        tracer = interpreter.tracer
        sides = [functools.partial(self._run_in, interpreter, call, one) for one in self._forms]
        if self._number is None:
            return self._run_in(interpreter, call, self._forms[0] if self._forms else None)
        number = interpreter.live(self._number).item()

        def from_position(position: int) -> Any:
            if not position:
                return sides[0]()
            test = tracer.apply(lambda own: own == position, number)
            rest = functools.partial(from_position, position - 1)
            return branch(tracer, interpreter.containers(), test, [sides[position], rest])

        return from_position(len(sides) - 1)

    def _run_in(
        self, interpreter: ScriptInterpreter, call: Callable[[], Any], form: _Form | None
    ) -> Any:
        with restoring(interpreter.containers()):
            if form is not None:
                self._shared |= self._shared_now(interpreter)  # In the file.
                self._read(interpreter, form)
            places = self._places(interpreter)
            for a, b in self._shared:
                if a in places and b in places:
                    interpreter.tracer.aliases.join(places[a], places[b])
            before = _snapshot(interpreter)
            interpreter.before_raise = functools.partial(self._note_lost, interpreter, before)
            result = call()
            self._refuse_lost(interpreter)
            after = _snapshot(interpreter)
            changed = [key for key in after if not _is_same(before[key], after[key])]
            if new := [key for key in changed if key not in self._attributes]:
                self._attributes += new
                self._start_with([self._form_of(self._saved())])
            if form is not None:
                if shared := self._shared_now(interpreter) - self._shared:
                    self._shared |= shared
                    raise NewForm
                self._write(interpreter)
            return result

    def _note_lost(self, interpreter: ScriptInterpreter, before: dict[_Attribute, Any]) -> None:
        """The script keeps what it has written before an error, and a program does not."""
        tracer = interpreter.tracer
        written = tracer.aliases.of(tracer.written).keys()
        for key, after in _snapshot(interpreter).items():
            if not _is_same(before[key], after) or (written and written & by_memory(after[0])):
                self._lost.setdefault(key, tracer.line)
        self._refuse_lost(interpreter)

    def _refuse_lost(self, interpreter: ScriptInterpreter) -> None:
        self._inherited |= interpreter.inherited
        for key, line in self._lost.items():
            if key in self._inherited:
                raise LostWrite(
                    f"it changes its attribute {quote(''.join(key))} before it raises an error, "
                    "and a call that fails cannot keep such a change",
                    line,
                )

    def _places(self, interpreter: ScriptInterpreter) -> dict[object, torch.Tensor]:
        """Each tensor that outlasts a call, by its attribute and position, or as a constant."""
        constants = (one for one in map(WeightName, self._weights) if one not in self._holders)
        places: dict[object, Any] = {one: interpreter.live(one) for one in constants}
        for key, (leaves, _) in _snapshot(interpreter).items():
            places |= {(key, position): leaf for position, leaf in enumerate(leaves)}
        return {place: leaf for place, leaf in places.items() if isinstance(leaf, torch.Tensor)}

    def _shared_now(self, interpreter: ScriptInterpreter) -> set[tuple[object, object]]:
        places = self._places(interpreter)
        memories = {place: memory_of(tensor) for place, tensor in places.items()}
        shared: set[tuple[object, object]] = set()
        for place, tensor in places.items():
            if isinstance(place, tuple) and place[0] in self._attributes:
                same = interpreter.tracer.aliases.of(tensor)
                shared |= {(place, one) for one in places if one != place and memories[one] in same}
        return shared

    def _saved(self) -> list[Any]:
        values = [self._model.attributes[path][name] for path, name in self._attributes]
        return pytree.tree_map_only(WeightName, lambda one: self._weights[one.name], values)

    def _named_leaves(self, values: list[Any]) -> list[tuple[str, Any]]:
        pairs = zip(self._attributes, values, strict=True)
        return [("".join(key), leaf) for key, value in pairs for leaf in pytree.tree_leaves(value)]

    def _form_of(self, values: list[Any]) -> _Form:
        leaves = []
        for name, leaf in self._named_leaves(values):
            if isinstance(leaf, torch.Tensor):
                sizes = [
                    size.node.expr if type(size) is torch.SymInt else size for size in leaf.shape
                ]
                if not all(type(size) is int or size.is_number for size in sizes):
                    raise Untraceable(
                        f"the size of its attribute {quote(name)} follows a dynamic size, and "
                        "the state of a program has fixed sizes"
                    )
                leaf = _Stored(leaf.dtype, tuple(map(int, sizes)))
            leaves.append(_as_stored(leaf) if isinstance(leaf, SYMBOLIC) else leaf)
        return _Form(pytree.tree_structure(values), tuple(leaves))

    def _read(self, interpreter: ScriptInterpreter, form: _Form) -> None:
        leaves = []
        for position, leaf in enumerate(form.leaves):
            if isinstance(leaf, _Stored):
                buffer = interpreter.live(self._buffers[position, leaf])
                read = unboxed if leaf.is_number else torch.clone
                leaf = interpreter.tracer.apply(read, buffer)
            leaves.append(leaf)
        values = pytree.tree_unflatten(leaves, form.structure)
        for (path, name), value in zip(self._attributes, values, strict=True):
            interpreter.modules[path].attributes[name] = value

    def _write(self, interpreter: ScriptInterpreter) -> None:
        values = [interpreter.modules[path].attributes[name] for path, name in self._attributes]
        held = [
            one for module in interpreter.modules.values() for one in module.attributes.values()
        ]
        maybe_shared = interpreter.tracer.aliases.containers
        for key, value in zip(self._attributes, values, strict=True):
            others = [one for one in held if one is value or id(one) in maybe_shared]
            is_shared = any(one is value for one in others) and others[1:]
            if isinstance(value, list | dict) and is_shared:
                raise Untraceable(f"its list or dict {quote(''.join(key))} is another one too")
        reached = self._form_of(values)
        number = next((n for n, form in enumerate(self._forms) if form.covers(reached)), None)
        if number is None:
            self._start_with(self._with(reached))
        apply = interpreter.tracer.apply
        pairs = zip(self._forms[number].leaves, pytree.tree_leaves(values), strict=True)
        for position, (leaf, value) in enumerate(pairs):
            if isinstance(leaf, _Stored):
                buffer = interpreter.live(self._buffers[position, leaf])
                apply(torch.Tensor.copy_, buffer, apply(boxed, value) if leaf.is_number else value)
        if self._number is not None:
            apply(torch.Tensor.fill_, interpreter.live(self._number), number)

    def _with(self, new: _Form) -> list[_Form]:
        alike = [form for form in self._forms if form.outline() == new.outline()]
        is_stored = any(isinstance(leaf, _Stored) and leaf.is_number for leaf in new.leaves)
        if len(alike) >= self._most_alike or (alike and is_stored):
            columns = zip(new.leaves, *(form.leaves for form in alike), strict=True)
            leaves = [one[0] if len(set(one)) == 1 else _as_stored(one[0]) for one in columns]
            joined = _Form(new.structure, tuple(leaves))
            return [
                joined if form is alike[0] else form
                for form in self._forms
                if form not in alike[1:]
            ]
        if len(self._forms) == _MOST_FORMS:
            names = ["".join(key) for key in self._attributes]
            raise Untraceable(
                f"its attributes {quote(names)} take more than {_MOST_FORMS} different shapes "
                "as it is called, and the state of a program has fixed sizes"
            )
        return [*self._forms, new]

    def _start_with(self, forms: list[_Form]) -> NoReturn:
        self._forms = forms
        raise NewForm

    def add_buffers(self) -> None:
        """Give the model the buffers that the forms need. No trace may be running."""
        model = self._model
        model.weights = dict(self._weights)
        self._buffers = {}
        self._number = None
        saved = pytree.tree_leaves(
            [model.attributes[path][name] for path, name in self._attributes]
        )
        for number, form in enumerate(self._forms):
            values = pytree.tree_unflatten([0] * len(form.leaves), form.structure)
            names = [name for name, _ in self._named_leaves(values)]
            for position, (name, leaf) in enumerate(zip(names, form.leaves, strict=True)):
                if not isinstance(leaf, _Stored) or (position, leaf) in self._buffers:
                    continue
                value = 0 if number else saved[position]
                if (
                    isinstance(value, WeightName)
                    and value.name == name
                    and self._holders[value] == 1
                ):
                    self._buffers[position, leaf] = value
                    continue
                if isinstance(value, WeightName):  # It may be another attribute's too.
                    tensor = self._weights[value.name].detach().clone()
                else:
                    device = "cpu" if leaf.is_number else model.device
                    tensor = torch.full(leaf.sizes, value, dtype=leaf.dtype, device=device)
                self._buffers[position, leaf] = model.add_weight(name, tensor)
        if self._forms[1:]:
            self._number = model.add_weight("state_form", torch.tensor(0))


def _snapshot(interpreter: ScriptInterpreter) -> dict[_Attribute, Any]:
    return {
        (path, name): pytree.tree_flatten(value)
        for path, module in interpreter.modules.items()
        for name, value in module.attributes.items()
    }


def _is_same(before: Any, after: Any) -> bool:
    leaves, structure = after
    return before[1] == structure and all(map(operator.is_, before[0], leaves))
