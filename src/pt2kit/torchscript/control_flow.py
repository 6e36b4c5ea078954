"""A branch or a loop that each call decides, as ``cond``, ``while_loop`` or ``scan``.

Subgraphs have no effects. What their code does to lists, dicts, attributes and tensors from
outside becomes a result, and is done again once they have run.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import torch

from pt2kit.compat.torchscript import assume, higher_order, version_of
from pt2kit.torchscript import slots
from pt2kit.torchscript.aliases import by_memory
from pt2kit.torchscript.slots import ResultSlot, Rows, extracted, filled, fresh, slots_in, unified
from pt2kit.torchscript.tracer import (
    SHARED_WRITE,
    Raised,
    Scope,
    Tracer,
    Untraceable,
    both,
    boxed,
    unboxed,
)

#: Every list and dict that the code can reach. An object's attributes are a dict.
Containers = list[Any]
Tensors = Sequence[torch.Tensor]
_GOING: Final = ResultSlot(torch.bool, torch.device("cpu"), [], is_number=True)
_ROUND: Final = ResultSlot(torch.int64, torch.device("cpu"), [], is_number=True)


def _contents(containers: Containers) -> list[Any]:
    return list(map(copy.copy, containers))


def _put(containers: Containers, contents: list[Any]) -> None:
    for container, content in zip(containers, contents, strict=True):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(content)


@contextmanager
def restoring(containers: Containers) -> Iterator[None]:
    before = _contents(containers)
    try:
        yield
    finally:
        _put(containers, before)


class _Captures:
    """The values from outside that a rehearsal has used, as the operands of its subgraph."""

    def __init__(self, tracer: Tracer, scope: Scope) -> None:
        self._tracer = tracer
        self.written = scope.written()
        if any(scope.aliases_of(tensor)[1:] for tensor in self.written):
            raise Untraceable("it writes to a tensor there, and also uses a view from before")
        keys = set(map(id, self.written))
        self._read = [value for key, value in scope.used.items() if key not in keys]

    def read(self) -> list[Any]:
        apply = self._tracer.apply
        return [apply(boxed, value) if _needs_box(value) else value for value in self._read]

    def entered(self, operands: Sequence[Any]) -> Any:
        """Enter the subgraph, given its inputs for `written` and then for `read`."""
        count = len(self.written)
        pairs = zip(self._read, operands[count:], strict=True)
        read = [unboxed(own) if _needs_box(value) else own for value, own in pairs]
        written = map(fresh, operands[:count])
        return self._tracer.recording([*self.written, *self._read], [*written, *read])

    def results(self) -> list[torch.Tensor]:
        return [self._tracer.apply(fresh, tensor) for tensor in self.written]

    def write_back(self, results: Tensors) -> None:
        self._tracer.written |= by_memory(self.written)
        for tensor, result in zip(self.written, results, strict=True):
            self._tracer.apply(torch.Tensor.copy_, tensor, result)


def _needs_box(value: Any) -> bool:
    return isinstance(value, torch.SymFloat | torch.SymBool)


def branch(
    tracer: Tracer, containers: Containers, test: Any, sides: Sequence[Callable[[], Any]]
) -> Any:
    """Run the first of two `sides` if `test` holds, and else the second."""

    def outcome(side: Callable[[], Any]) -> Any:
        with restoring(containers):
            return side(), _contents(containers)

    scope = tracer.new_scope()
    outcomes = []
    for position, side in enumerate(sides):
        try:
            with tracer.rehearsing(scope):
                outcomes.append(outcome(side))
        except Raised as error:
            tracer.require(test if position else tracer.apply(torch.sym_not, test), str(error))
            return sides[1 - position]()
    with tracer.rehearsing(scope):
        template = unified(tracer, *outcomes, may_resize=True)
        for one in outcomes:
            extracted(tracer, template, one)
    captures = _Captures(tracer, scope)

    def subgraph(side: Callable[[], Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> tuple[torch.Tensor, ...]:
            with captures.entered(operands):
                values = extracted(tracer, template, outcome(side))
                return (*captures.results(), *values) or (boxed(False),)

        return run

    operands = (*captures.written, *captures.read())
    if tracer.is_rehearsing:
        tracer.apply(lambda *_: None, test, operands)
        results = captures.results() + [slots.example(tracer, one) for one in slots_in(template)]
    else:
        results = tracer.apply(higher_order("cond"), test, *map(subgraph, sides), operands)
    count = len(captures.written)
    captures.write_back(results[:count])
    parts = (slots.in_slots(template, one) for one in outcomes)
    tracer.aliases.note_copies(results[count : count + len(slots_in(template))], *parts)
    value, contents = filled(tracer, template, results[count:])
    for one in outcomes:
        tracer.aliases.note_containers(containers, one, (value, contents))
    _put(containers, contents)
    return value


class RolledLoop:
    """The rounds of a loop from `first` on. Making one rehearses it, and changes nothing.

    Args:
        limit: The round before which it ends at the latest, or None.
        body: Maps the round and the variables to whether to go on, followed by the new variables.
    """

    def __init__(
        self,
        tracer: Tracer,
        containers: Containers,
        first: int,
        limit: Any,
        variables: list[Any],
        body: Callable[[Any, list[Any]], list[Any]],
    ) -> None:
        self._tracer = tracer
        self._first = first
        self._limit = limit
        self._body = body
        with tracer.rehearsing(scope := tracer.new_scope()), restoring(containers):
            lengths = list(map(len, containers))
            number = filled(tracer, _ROUND, [slots.example(tracer, _ROUND)])
            assume(number >= first)
            body(number, variables)
            growth = [len(one) - length for one, length in zip(containers, lengths, strict=True)]
        tracer.written |= by_memory(scope.written())  # A round comes after those before it.
        pairs = list(zip(containers, growth, strict=True))
        #: The lists that each round appends to, each with how many tensors it appends.
        self._growing = [(one, count) for one, count in pairs if count > 0 and type(one) is list]
        self._containers = [one for one, count in pairs if count <= 0 or type(one) is not list]
        lasts = [items[-1] if items else None for items, _ in self._growing]
        self._start = [variables, _contents(self._containers), lasts]
        self._template = [_GOING, _ROUND, *self._start]
        #: What a round ends with.
        self._end = self._template
        while self._rehearse():
            pass

    def _rehearse(self) -> bool:
        """Widen the template to what a round gives, and tell whether that has changed it."""
        tracer = self._tracer
        before = slots_in(self._template)
        with tracer.rehearsing(scope := tracer.new_scope()):
            entered = [slots.example(tracer, slot) for slot in before]
            versions = list(map(version_of, entered))
            state, appended = self._round(entered)
            self._template = unified(tracer, self._template, state, may_resize=False)
            extracted(tracer, self._template, state)
        self._end = state
        self._captures = _Captures(tracer, scope)
        if len(slots_in(self._template)) > len(before):
            return True
        is_written = [version_of(one) != old for one, old in zip(entered, versions, strict=True)]
        self._follow_aliases(scope, entered, is_written, appended)
        return False

    def _follow_aliases(
        self, scope: Scope, entered: Tensors, is_written: list[bool], appended: list[Any]
    ) -> None:
        """Find all that each slot and list may hold, and refuse a write to what two may."""
        aliases = self._tracer.aliases
        starts = slots.in_slots(self._template, [True, 0, *self._start])
        ends = slots.in_slots(self._template, self._end)
        lasts = self._start[-1]
        parts = [*zip(starts, ends, strict=True), *zip(lasts, appended, strict=True)]
        held = list(map(by_memory, parts))
        # A value may pass through several variables, one in each round.
        for middle, own in itertools.product(range(len(entered)), held):
            if aliases.overlap(own, entered[middle]):
                own |= held[middle]
        self._held = held
        self._overwritten = list(itertools.compress(held, is_written))
        clashes: list[tuple[Any, Any]] = [(self._captures.written, held)]
        for own in self._overwritten:
            clashes.append((own, [scope.used, *(other for other in held if other is not own)]))
        if any(itertools.starmap(aliases.overlap, clashes)):
            raise Untraceable(SHARED_WRITE)

    def _filled(self, tensors: Tensors) -> Any:
        state = filled(self._tracer, self._template, tensors)
        for source in [True, 0, *self._start], self._end:
            self._tracer.aliases.note_containers(self._containers, source[2:], state[2:])
        return state

    def _round(self, tensors: Tensors) -> tuple[Any, list[list[torch.Tensor]]]:
        """Run the body once. Returns the new state, and what it has appended to each list."""
        tracer = self._tracer
        _, number, variables, contents, lasts = self._filled(tensors)
        assume(number >= self._first)
        lists = [items for items, _ in self._growing]
        with restoring(self._containers + lists):
            _put(self._containers, contents)
            _put(lists, [[Rows(None), last] for last in lasts])
            goes_on, *variables = self._body(number, variables)
            self._may_break = goes_on is not True
            number = tracer.apply(operator.add, number, 1)
            going = is_going(tracer, goes_on, number, self._limit)
            if any(len(items) != count + 2 for items, count in self._growing):
                raise Untraceable("the rounds of its loop append different numbers of tensors")
            appended = [items[2:] for items in lists]
            lasts = [items[-1] for items in lists]
            return [going, number, variables, _contents(self._containers), lasts], appended

    def _step(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        """The subgraph of one round. It returns the carried tensors, and then the rows."""
        count = len(slots_in(self._template))
        with self._captures.entered(operands[count:]):
            state, appended = self._round(list(map(fresh, operands[:count])))
            rows = [self._tracer.apply(torch.stack, items) for items in appended]
            values = extracted(self._tracer, self._template, state)
            return (*values, *self._captures.results(), *rows)

    def run(self, goes_on: Any) -> list[Any]:
        """Add the loop to the graph, and return its variables."""
        tracer = self._tracer
        going = is_going(tracer, goes_on, self._first, self._limit)
        state = extracted(tracer, self._template, [going, self._first, *self._start])
        carried = (*state, *self._captures.results())
        shared = tuple(self._captures.read())
        if self._growing:
            blanks = [tracer.apply(torch.stack, [items[-1]] * n) for items, n in self._growing]
            is_counted = goes_on is True and not self._may_break
            results = tracer.apply(self._scan, carried, shared, blanks, self._limit, is_counted)
        else:
            results = tracer.apply(self._while, carried, shared)
        self._captures.write_back(results[len(state) : len(carried)])
        tracer.aliases.note_missed_write(self._overwritten)
        tracer.written |= by_memory(self._overwritten)
        tracer.aliases.note_copies([*results[: len(state)], *results[len(carried) :]], self._held)
        _, _, variables, contents, _ = self._filled(results[: len(state)])
        _put(self._containers, contents)
        for (items, _), rows in zip(self._growing, results[len(carried) :], strict=True):
            items[-1] = Rows(rows)
        return variables

    def _while(self, carried: Tensors, shared: tuple[Any, ...]) -> Any:
        def step(*operands: Any) -> Any:
            return self._step(*operands)[: len(carried)]

        return higher_order("while_loop")(lambda going, *_: fresh(going), step, carried, shared)

    def _scan(
        self,
        carried: Tensors,
        shared: tuple[Any, ...],
        blanks: Tensors,
        limit: Any,
        is_counted: bool,
    ) -> list[torch.Tensor]:
        """The carried tensors, and for each list its last tensor with the appended ones.

        A scan cannot stop or be empty, so rounds past the end give `blanks`, which are cut off.
        """
        count = len(carried)

        def step(*operands: Any) -> Any:
            return self._step(*operands[: count + len(shared)])

        def skip(*operands: Any) -> Any:
            return tuple(map(fresh, (*operands[:count], *operands[-len(blanks) :])))

        def either(*operands: Any) -> Any:
            own = (*operands[:count], *operands[count + 1 :])
            return list(higher_order("cond")(own[0], step, skip, own))

        if limit is None:  # Only running it tells how long it is.
            limit = self._while(carried, shared)[1].item()
            assume(limit >= self._first)
        # A length that the tracer cannot see through needs no guard against being 1.
        length = boxed(torch.sym_max(limit - self._first, 1)).item()
        assume(length >= 1)
        rounds = torch.arange(length)
        results = higher_order("scan")(either, list(carried), [rounds], (*shared, *blanks))
        done = results[1].item() - self._first
        assume(done >= 0)
        lists = []
        for blank, rows in zip(blanks, results[count:], strict=True):
            total = (limit - self._first) * len(blank) + 1
            if not is_counted or self._tracer.input_size(total) is None:
                total = done * len(blank) + 1
            joined = torch.cat([blank[:1], rows.flatten(0, 1)])
            lists.append(joined.index_select(0, torch.arange(total, device=rows.device)))
        return [*results[:count], *lists]


def is_going(tracer: Tracer, goes_on: Any, number: Any, limit: Any) -> Any:
    """Whether a loop runs the round of this number."""
    if limit is None:
        return goes_on
    return tracer.apply(both, goes_on, tracer.compare(operator.lt, number, limit))
