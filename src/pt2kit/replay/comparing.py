"""Two archives on the same calls: whether their outputs agree, and where they diverge.

A first run measures the error at every pair of values. A second feeds each node of one side the
inputs that the other side had, which tells a node that adds error from one that passes it on.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from pt2kit.container import File, atomic_output
from pt2kit.container.identity import refuse_overwriting
from pt2kit.errors import CallError, UnsupportedError, quote
from pt2kit.limits import Limits, Progress, TrustArgument
from pt2kit.objects.views import inner_tensors
from pt2kit.replay.checking import (
    HIDDEN_STATE,
    OutputCheck,
    compare_outputs,
    other_form,
    state_checks,
)
from pt2kit.replay.distance import EXACT, Distance, Tolerances, distance
from pt2kit.replay.examples import ExampleMaker, ExamplesArgument
from pt2kit.replay.lockstep import WatchedModel, run_in_step
from pt2kit.replay.plain_values import is_measurable
from pt2kit.replay.sides import CallPair, Matchup, Side, input_order, matchup_of, open_sides
from pt2kit.replay.state import between_states
from pt2kit.syntax.stack_traces import shorten_paths
from pt2kit.tools.diff.counterparts import (
    Counterparts,
    Dataflow,
    Point,
    counterparts,
    module_prefixes,
)
from pt2kit.tools.draw.overlay import Overlay, Reading
from pt2kit.tools.listing.shapes import Shapes, readable_shapes

_INPUT_NUMBER = re.compile(r"(?<=^input )\d+")


class NodeInfo(msgspec.Struct, frozen=True):
    """A node of a graph, and where it came from."""

    module: str
    """The path of the innermost module, or an empty string for the model itself."""
    node: str
    operator: str
    source: str
    """The file, the line and its code, or an empty string in a stripped archive."""


class Divergence(NodeInfo, frozen=True):
    """A node of the first program, and how far the second is from it there."""

    other: NodeInfo | None
    """Its counterpart in the second program."""
    only_in: str
    """``a`` or ``b`` if it has no counterpart, and then it is a node of that side."""
    error: float
    """The norm of the difference over that of the value, with all that came before."""
    added: float
    """The same when both sides get equal inputs, which leaves what is added here."""
    weights: tuple[str, ...]
    """Those that it takes, and that differ."""


class Comparison(msgspec.Struct, frozen=True):
    """What `compare` found. It is true if outputs and state agree, and there is no problem."""

    a: str
    b: str
    ok: bool
    outputs: tuple[OutputCheck, ...]
    """Of every call, with `a` as what is expected."""
    model: str
    example: int
    """The call that `first` and `layers` are of."""
    first: Divergence | None
    """Where they diverge. None if no value differs, or none could be compared."""
    layers: tuple[Divergence, ...]
    """The calls of modules in order, each under its node that adds most."""
    nan_in_a: NodeInfo | None
    nan_in_b: NodeInfo | None
    """The first node that makes a NaN, in any call."""
    notes: tuple[str, ...]
    state: tuple[OutputCheck, ...] = ()
    """The buffers and caches that a call changed on either side."""
    problems: tuple[str, ...] = ()
    """The reasons to fail that are no value's, such as a model that one side lacks."""

    @property
    def ranked(self) -> list[Divergence]:
        """The layers that add to the error, worst first."""
        return sorted((layer for layer in self.layers if layer.added), key=lambda x: -x.added)

    def __bool__(self) -> bool:
        return self.ok


def compare_files(
    a: File,
    b: File | None,
    examples: ExamplesArgument | ExampleMaker,
    *,
    model: Any,
    runtime: Any,
    device: Any,
    tolerances: Tolerances,
    page: File | None,
    ignore_machine: bool,
    trust: TrustArgument,
    limits: Limits,
    progress: Progress | None,
) -> Comparison:
    """Compare two archives. `pt2kit.compare` describes the options."""
    if page is not None:
        from pt2kit.tools.draw.render import refuse_replacing_with_picture

        refuse_overwriting(page, a)
        if b is not None:
            refuse_overwriting(page, b)
        refuse_replacing_with_picture(page)
    with open_sides(a, b, model, runtime, device, trust, limits) as sides:
        matchup = matchup_of(sides, examples, ignore_machine)
        comparer = _Comparer(matchup, tolerances, progress)
        comparison = comparer.run()
        if page is not None:
            text = comparer.page()
            with atomic_output(page) as out:
                out.write(text.encode())
    return comparison


def compare_sides(sides: tuple[Side, Side]) -> Comparison:
    """Compare two open archives on their examples."""
    return _Comparer(matchup_of(sides, None, ignore_machine=False), Tolerances(), None).run()


class _Pairing:
    """A model of each side, and the values that stand for each other."""

    def __init__(self, a: WatchedModel, b: WatchedModel) -> None:
        self.models = a, b
        self.pairs = counterparts(a.flow, b.flow) if a.flow and b.flow else []
        self._prefixes = module_prefixes(a.flow, b.flow) if a.flow and b.flow else ("", "")
        self._is_changed: dict[str, bool] = {}

    def as_named_by_first(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """The second side's outputs, with each changed input at the first side's position."""
        order = input_order(*(model.player.signature(model.name) for model in self.models))
        return {
            _INPUT_NUMBER.sub(lambda found: str(order[int(found[0])]), name): value
            for name, value in outputs.items()
        }

    def changed_weights(self, pair: Counterparts) -> list[str]:
        own, other = self._prefixes
        a, b = self.models
        twins = {own + b.whole_name(name).removeprefix(other): name for name in pair.weights[1]}
        names = {a.whole_name(name): name for name in pair.weights[0]}
        for name in (twins.keys() & names.keys()) - self._is_changed.keys():
            with a.player.plain_modes():
                saved = a.saved_parts(name), b.saved_parts(b.whole_name(twins[name]))
                self._is_changed[name] = not _is_same(*saved)
        return [name for name in names if self._is_changed.get(name)]


class _Turn(msgspec.Struct, eq=False):
    """One call on both sides, and what it showed."""

    pairing: _Pairing
    calls: CallPair
    number: int
    outputs: list[OutputCheck] = []
    state: list[OutputCheck] = []
    #: In the order of the first side's graph.
    errors: dict[Counterparts, Distance] = {}
    added: dict[Counterparts, Distance] = {}

    @property
    def size(self) -> int:
        flow = self.pairing.models[1].flow
        return len(flow.points) if flow else 0

    @property
    def is_ok(self) -> bool:
        return all(one.ok for one in self.outputs + self.state)

    @property
    def badness(self) -> tuple[bool, float]:
        """A key by which all calls that fail are equally bad, so that the first is looked into."""
        if not self.is_ok:
            return True, 0
        return False, max((found.relative for found in self.errors.values()), default=0)

    def added_by(self, pair: Counterparts) -> Distance:
        return self.added.get(pair, Distance())


class _Comparer:
    def __init__(self, matchup: Matchup, tolerances: Tolerances, progress: Progress | None) -> None:
        self._players = matchup.players
        self._tolerances = tolerances
        self._progress = progress
        self._notes = list(matchup.notes)
        self._done = 0
        self._total = 0
        self._problems = list(matchup.problems)
        pairings: dict[str, _Pairing] = {}
        numbers = Counter[str]()

        def turn(calls: CallPair) -> _Turn:
            if (name := calls[0].model) not in pairings:
                pairings[name] = self._pairing(name, calls[1].model)
            numbers[name] += 1
            return _Turn(pairings[name], calls, numbers[name] - 1)

        self._sequences = [list(map(turn, sequence)) for sequence in matchup.sequences]
        self._turns = [turn for sequence in self._sequences for turn in sequence]
        self._nans: list[Point | None] = [None, None]

    def run(self) -> Comparison:
        self._total = sum(turn.size for turn in self._turns) or 1
        for sequence in self._sequences:
            self._reset()
            for turn in sequence:
                self._measure(turn)
                for n, model in enumerate(turn.pairing.models):
                    self._nans[n] = self._nans[n] or model.first_nan
        self._place = self._cause(max(self._turns, key=lambda turn: turn.badness))
        if self._progress is not None:
            self._progress(self._total, self._total)
        return self._report()

    def page(self) -> str:
        """Draw each program of the first side: in the call at fault, or else in its worst."""
        from pt2kit.tools.draw.render import draw_overlays, file_name

        at_fault, first = self._place
        worst: dict[str, _Turn] = {}
        for turn in self._turns:
            name = turn.calls[0].model
            worst[name] = max(worst.get(name, turn), turn, key=lambda turn: turn.badness)
        worst[at_fault.calls[0].model] = at_fault
        reader = self._players[0].reader
        if not (drawn := [name for name in reader.program_names if name in worst]):
            raise UnsupportedError(
                f"{reader.label}: has only compiled code for {quote(at_fault.calls[0].model)}, "
                "so no graph to draw.",
                "Put the archive that has the program first.",
            )
        # The page is made to be passed on, so its source lines name no folder.
        for model in (model for turn in worst.values() for model in turn.pairing.models):
            if model.flow is not None:
                shorten_paths(model.flow.checked.graph)
        found = self._report()
        found = replace(found, a=file_name(found.a), b=file_name(found.b), layers=())
        overlays = {name: _overlay(worst[name], first, self._nans) for name in drawn}
        return draw_overlays(f"{found.a} against {found.b}", overlays, comparison=found)

    def _report(self) -> Comparison:
        turn, first = self._place
        turns, nans, notes = self._turns, self._nans, list(self._notes)
        outputs = tuple(output for turn in turns for output in turn.outputs)
        state = tuple(one for turn in turns for one in turn.state)
        if all(one.type == "None" for one in outputs + state):
            self._problems.append("The calls have no output that could be compared.")
        if first is not None:
            notes += _lone_inputs(first)
            a, b = turn.pairing.models
            notes += filter(None, (a.fusion_note(first.a), b.fusion_note(first.b)))
        return Comparison(
            a=self._players[0].reader.label,
            b=self._players[1].reader.label,
            ok=not self._problems and all(turn.is_ok for turn in turns),
            outputs=outputs,
            model=turn.calls[0].model,
            example=turn.number,
            first=None if first is None else _divergence(turn, first),
            layers=tuple(_layers(turn)),
            nan_in_a=None if nans[0] is None else _node_info(nans[0]),
            nan_in_b=None if nans[1] is None else _node_info(nans[1]),
            notes=tuple(dict.fromkeys(notes)),
            state=state,
            problems=tuple(dict.fromkeys(self._problems)),
        )

    def _pairing(self, own: str, other: str) -> _Pairing:
        a = WatchedModel(self._players[0], own, lambda: None)
        b = WatchedModel(self._players[1], other, self._advance)
        for model in (model for model in (a, b) if model.flow is None):
            self._notes.append(
                f"{quote(model.name)} {model.hindrance}, so only its outputs and state count."
            )
        return _Pairing(a, b)

    def _advance(self) -> None:
        self._done += 1
        if self._progress is not None:
            self._progress(min(self._done, self._total), self._total)

    def _reset(self) -> None:
        for player in self._players:
            player.reset()

    def _measure(self, turn: _Turn) -> None:
        models = turn.pairing.models
        own = turn.pairing.models[0]
        a, b, errors = run_in_step(models, turn.calls, turn.pairing.pairs, self._tolerances)
        name = own.name
        number = turn.number
        tolerances = self._tolerances
        outputs = turn.pairing.as_named_by_first(b.outputs)
        with own.player.plain_modes():
            found = compare_outputs(name, number, a.outputs, outputs, tolerances, may_cast=True)
            turn.outputs = list(found)
            turn.state = state_checks(name, number, between_states(a.state, b.state, tolerances))
        if all(model.player.knows_keys(model.name) for model in models):
            self._problems += other_form(name, a.outputs, outputs)
        if a.state.is_hidden or b.state.is_hidden:
            self._notes.append(f"{quote(name)} {HIDDEN_STATE}.")
        if a.is_random and not turn.is_ok:
            self._notes.append(
                f"{quote(own.name)} draws random numbers, which other kernels draw differently."
            )
        if own.flow is not None:
            turn.errors = _true_pairs(errors, own.flow)

    def _cause(self, worst: _Turn) -> tuple[_Turn, Counterparts | None]:
        """Find the node at fault. It may be in an earlier call, which spoilt only the state."""
        sequence = next(sequence for sequence in self._sequences if worst in sequence)
        turns = sequence[: sequence.index(worst) + 1]
        if not any(found.largest for turn in turns for found in turn.errors.values()):
            return worst, None
        self._total += sum(turn.size for turn in turns)
        self._reset()
        for turn in turns:
            try:
                _, _, turn.added = run_in_step(
                    turn.pairing.models, turn.calls, turn.errors, self._tolerances, is_isolated=True
                )
            except CallError:
                self._notes.append("The layers could not be run apart, so each has all the error.")
                turn.added = turn.errors
            for pair in turn.errors:
                own = turn.added_by(pair)
                if own.beyond or (own.largest and turn.pairing.changed_weights(pair)):
                    return turn, pair
        added = ((turn, pair) for turn in turns for pair, own in turn.added.items() if own.largest)
        # If no node adds any, a kernel is not deterministic.
        earliest = next((pair for pair, found in worst.errors.items() if found.largest), None)
        return max(added, key=lambda one: one[0].added[one[1]].relative, default=(worst, earliest))


def _true_pairs(
    errors: dict[Counterparts, Distance], flow: Dataflow
) -> dict[Counterparts, Distance]:
    """The closest of each value's candidates, without the differences that come to nothing."""
    taken = set[Point]()
    best = []
    for pair in sorted(errors, key=lambda pair: (pair.lone is not None, errors[pair].relative)):
        if taken.isdisjoint((pair.a, pair.b) if pair.lone is None else (pair.lone,)):
            taken |= {pair.a, pair.b}
            best.append(pair)
    best.sort(key=lambda pair: errors[pair].relative)  # So that a value keeps its largest.
    undone = flow.undone({pair.a: errors[pair].relative for pair in best})
    best.sort(key=lambda pair: (pair.a.order, pair.b.order))
    return {pair: errors[pair] for pair in best if pair.a not in undone}


def _layers(turn: _Turn) -> Iterator[Divergence]:
    for _, run in groupby(turn.errors, key=lambda pair: (pair.lone or pair.a).module or pair):
        pairs = reversed(list(run))
        yield _divergence(turn, max(pairs, key=lambda pair: turn.added_by(pair).relative))


def _divergence(turn: _Turn, pair: Counterparts) -> Divergence:
    added = turn.added_by(pair).relative
    own, other = (pair.b, pair.a) if pair.lone is pair.b else (pair.a, pair.b)
    return Divergence(
        **msgspec.structs.asdict(_node_info(own)),
        other=None if pair.lone else _node_info(other),
        only_in="" if pair.lone is None else "a" if pair.lone is pair.a else "b",
        error=turn.errors[pair].relative,
        added=added,
        weights=tuple(turn.pairing.changed_weights(pair) if added else ()),
    )


def _lone_inputs(first: Counterparts) -> Iterator[str]:
    for points, side in zip(first.lone_inputs, ("second", "first"), strict=True):
        for point in points:
            source = f" ({point.source})" if point.source else ""
            yield f"They first diverge after {point.step.name}{source}, which the {side} side lacks."


def _node_info(point: Point) -> NodeInfo:
    return NodeInfo(point.module, point.step.name, point.step.target, point.source)


def _is_same(a: list[Any], b: list[Any]) -> bool:
    own = [tensor for part in a for tensor in inner_tensors(part)]
    other = [tensor for part in b for tensor in inner_tensors(part)]
    pairs = (pair for pair in zip(own, other, strict=False) if all(map(is_measurable, pair)))
    differences = (distance(*_as_narrow(*pair), EXACT, may_cast=False).beyond for pair in pairs)
    return len(own) == len(other) and not any(differences)


def _as_narrow(a: Any, b: Any) -> tuple[Any, Any]:
    """Both in the narrower dtype, since a weight that was only cast has not changed."""
    if not (a.is_floating_point() and b.is_floating_point()):
        return a, b
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return a.to(dtype), b.to(dtype)


def _overlay(turn: _Turn, first: Counterparts | None, nans: list[Point | None]) -> Overlay:
    a, b = turn.pairing.models
    nodes = defaultdict[int, list[Reading]](list)
    positions = {point: at for (at, _), point in a.flow.by_place.items()} if a.flow else {}
    if b.flow is not None:
        shapes = readable_shapes(b.flow.checked)
        for pair, found in turn.errors.items():
            added = turn.added_by(pair).relative if turn.added else None
            may_add = found.largest and added != 0
            weights = tuple(turn.pairing.changed_weights(pair) if may_add else ())
            roles = ("first",) * (pair is first) + ("nan_in_b",) * (pair.b is nans[1])
            details = tuple(_other_side(pair, found, shapes))
            reading = Reading(found.relative, added, weights, roles, details=details)
            nodes[positions[pair.a]].append(reading)
    if nans[0] is not None and nans[0] in positions:
        nodes[positions[nans[0]]].append(Reading(roles=("nan_in_a",)))
    checked = a.flow.checked if a.flow else a.player.reader.program(a.name, samples=False)
    outputs = {output.name: Reading(output.relative) for output in turn.outputs}
    return Overlay(checked, nodes, outputs, (("Colours", f"of call #{turn.number}"),))


def _other_side(pair: Counterparts, found: Distance, shapes: Shapes) -> Iterator[tuple[str, str]]:
    other = pair.b
    if pair.lone is pair.a:
        yield "In B", "no such node"
    else:
        label = "Only in B" if pair.lone is other else "Node in B"
        yield label, f"{other.step.name} ({other.step.target})"
        if other.source not in ("", pair.a.source):
            yield "Source in B", other.source
    if found.largest and found.place is None:
        yield "Result", f"{found.expected} in A, {found.actual} in B"
        return
    yield "Result in B", shapes.type_of(other.ref)
    if found.place is not None:
        yield "Furthest apart", f"{found.expected} in A, {found.actual} in B, at {[*found.place]}"
