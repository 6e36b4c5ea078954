"""Two graphs lined up step by step, so that one edit is one difference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, zip_longest
from operator import attrgetter

from pt2kit.tools.diff.alignment import equal_pairs
from pt2kit.tools.diff.difference import Difference
from pt2kit.tools.listing.graph import Body, Ref, Step, Term, call_text, subgraphs, term_text

#: Looking through added and removed steps stops here, and their users then count as changed.
_VISITS_PER_STEP = 20


def compare_graphs(a: Body, b: Body, place: str = "") -> Iterator[Difference]:
    pairs = list(_pairs(a.steps, b.steps, (_key, attrgetter("target"))))
    wiring = _Wiring(_VISITS_PER_STEP * len(pairs))
    for old, new in pairs:
        wiring.note(old, new)
    for old, new in pairs:
        if old is None or new is None:
            name = (old or new).name  # type: ignore[union-attr]
            yield Difference("graph", f"{place}node {name}", _shown(old), _shown(new))
        else:
            yield from _compare_steps(old, new, wiring, f"{place}node {old.name}")
    if len(a.inputs) != len(b.inputs) and place:  # The signature covers the outermost graph's.
        yield Difference("graph", f"{place}inputs", str(len(a.inputs)), str(len(b.inputs)))
    for position, terms in enumerate(zip_longest(a.outputs, b.outputs)):
        if None in terms or not wiring.same(*terms):
            before, after = (None if term is None else term_text(term, _name) for term in terms)
            yield Difference("graph", f"{place}output {position}", before, after)


def _compare_steps(old: Step, new: Step, wiring: _Wiring, place: str) -> Iterator[Difference]:
    names = [name for name, _ in old.args]
    if (old.target, names) != (new.target, [name for name, _ in new.args]):
        yield Difference("graph", place, _shown(old), _shown(new))
    else:
        for position, ((name, before), (_, after)) in enumerate(
            zip(old.args, new.args, strict=True)
        ):
            if not wiring.same(before, after):
                where = f"{place} ({old.target}), argument {name or position}"
                yield Difference("graph", where, term_text(before, _name), term_text(after, _name))
    for first, second in zip(subgraphs(old), subgraphs(new), strict=False):
        yield from compare_graphs(first, second, f"{place}, {first.name}, ")


class _Wiring:
    """Which value of the second graph stands for which of the first."""

    def __init__(self, visits: int) -> None:
        self.visits = visits
        self.twins: dict[Ref, Ref] = {}
        #: The results of an added or removed step, to the values that it takes.
        self.through: dict[Ref, list[Ref]] = {}
        self.results: set[Ref] = set()

    def note(self, old: Step | None, new: Step | None) -> None:
        for step in filter(None, (old, new)):
            self.results.update(step.results)
            if old is None or new is None:
                taken = [token for token in step.tokens() if isinstance(token, Ref)]
                self.through.update(dict.fromkeys(step.results, taken))
        if old is not None and new is not None:
            self.twins.update(zip(old.results, new.results, strict=False))

    def same(self, before: Term, after: Term) -> bool:
        if term_text(before, _blank) != term_text(after, _blank):
            return False
        refs = ([token for token in term if isinstance(token, Ref)] for term in (before, after))
        return all(self._same_value(*pair) for pair in zip(*refs, strict=True))

    def _same_value(self, old: Ref, new: Ref) -> bool:
        """A step that was spliced into an edge is reported itself, and not again by its user."""
        if self.twins.get(old) is new:
            return True
        others = self._sources(new)
        inputs = {ref.id for ref in others if ref not in self.results}
        return any(
            self.twins.get(ref) in others if ref in self.results else ref.id in inputs
            for ref in self._sources(old)
        )

    def _sources(self, ref: Ref) -> set[Ref]:
        found, waiting = {ref}, [ref]
        while waiting and self.visits > 0:
            fresh = set(self.through.get(waiting.pop(), ())) - found
            found |= fresh
            waiting += fresh
            self.visits -= len(fresh)
        return found


def _pairs(
    a: Sequence[Step], b: Sequence[Step], keys: Sequence[Callable[[Step], str]]
) -> Iterator[tuple[Step | None, Step | None]]:
    """Steps are paired by the first of `keys`, the rest by the next, then what faces each other."""
    if not (keys and a and b):
        if len(a) == len(b):
            yield from zip(a, b, strict=True)
        else:
            yield from ((step, None) for step in a)
            yield from ((None, step) for step in b)
        return
    equal = equal_pairs(list(map(keys[0], a)), list(map(keys[0], b)))
    for (i, j), (k, m) in pairwise([(-1, -1), *equal, (len(a), len(b))]):
        yield from _pairs(a[i + 1 : k], b[j + 1 : m], keys[1:])
        if k < len(a):
            yield a[k], b[m]


def _key(step: Step) -> str:
    def spell(token: Ref | Body) -> str:
        # An input or a weight keeps its place when steps come and go.
        if isinstance(token, Ref) and token.id.startswith(("@", "%in")):
            return token.id
        return _blank(token)

    return call_text(step, spell)


def _blank(token: Ref | Body) -> str:
    return "%" if isinstance(token, Ref) else "graph"


def _name(token: Ref | Body) -> str:
    return getattr(token, "weight", None) or token.name


def _shown(step: Step | None) -> str | None:
    return None if step is None else call_text(step, _name)
