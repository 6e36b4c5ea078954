"""Two graphs lined up step by step, so that one edit is one difference."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from pt2kit.tools.diff.difference import Difference
from pt2kit.tools.listing.graph import Body, Ref, Step, Term, call_text, subgraphs, term_text


def compare_graphs(a: Body, b: Body, place: str = "") -> Iterator[Difference]:
    wiring = _Wiring()
    pairs = list(_pairs(a.steps, b.steps))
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

    def __init__(self) -> None:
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
        others = self._sources(new)
        inputs = {ref.id for ref in others if ref not in self.results}
        return any(
            self.twins.get(ref) in others if ref in self.results else ref.id in inputs
            for ref in self._sources(old)
        )

    def _sources(self, ref: Ref) -> set[Ref]:
        found, waiting = {ref}, [ref]
        while waiting:
            fresh = set(self.through.get(waiting.pop(), ())) - found
            found |= fresh
            waiting += fresh
        return found


def _pairs(a: Sequence[Step], b: Sequence[Step]) -> Iterator[tuple[Step | None, Step | None]]:
    """Equal calls are paired first, then calls of one operator, then what faces each other."""
    for old, new, is_equal in _runs(a, b, [_key(s) for s in a], [_key(s) for s in b]):
        if is_equal:
            yield from zip(old, new, strict=True)
            continue
        for left, right, _ in _runs(old, new, [s.target for s in old], [s.target for s in new]):
            if len(left) == len(right):
                yield from zip(left, right, strict=True)
            else:
                yield from ((step, None) for step in left)
                yield from ((None, step) for step in right)


def _runs(
    a: Sequence[Step], b: Sequence[Step], a_keys: list[str], b_keys: list[str]
) -> Iterator[tuple[Sequence[Step], Sequence[Step], bool]]:
    # The matcher is quadratic, and in a repetitive graph it may pair one layer with another.
    head, tail, shortest = 0, 0, min(len(a), len(b))
    while head < shortest and a_keys[head] == b_keys[head]:
        head += 1
    while tail < shortest - head and a_keys[-1 - tail] == b_keys[-1 - tail]:
        tail += 1
    yield a[:head], b[:head], True
    middles = a_keys[head : len(a) - tail], b_keys[head : len(b) - tail]
    for tag, i, j, k, m in difflib.SequenceMatcher(None, *middles, autojunk=False).get_opcodes():
        yield a[head + i : head + j], b[head + k : head + m], tag == "equal"
    yield a[len(a) - tail :], b[len(b) - tail :], True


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
