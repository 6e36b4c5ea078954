"""Rules that turn a checkpoint's names into a program's, and finding the rules that would."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeAlias

from pt2kit.errors import Pt2Error, Remedy, quote, warn

RenameArgument: TypeAlias = Mapping[str, str] | Callable[[str], str] | None
#: By name, the sizes of each tensor.
Shapes = Mapping[str, object]
#: The parts of a name before, between and after its numbers.
_Pattern = tuple[tuple[str, ...], ...]
_MOST_PATTERNS = 500


class Renaming:
    def __init__(self, rename: RenameArgument = None, prefix: str = "") -> None:
        self.prefix, self.function = prefix, rename if callable(rename) else None
        rules = {} if rename is None or callable(rename) else rename
        if not isinstance(rules, Mapping) or not all(
            isinstance(text, str) for rule in rules.items() for text in rule
        ):
            raise TypeError(f"rename must be a dict of names or a function, not {quote(rename)}")
        self.rules = {old.strip("."): new.strip(".") for old, new in rules.items()}
        if "" in self.rules:
            raise ValueError("A rule needs a name to replace. To add to every name, pass a prefix")
        longest_first = sorted(self.rules, key=len, reverse=True)
        self._parts = re.compile(rf"(?<![^.])(?:{'|'.join(map(re.escape, longest_first))})(?![^.])")

    def __call__(self, name: str) -> str:
        if self.function is not None:
            if not isinstance(new := self.function(name), str):
                raise TypeError(f"rename must return a name, not {quote(new)} for {quote(name)}")
            return new
        if not self.rules:
            return name
        renamed = self._parts.sub(lambda found: self.rules[found[0]], name)
        return ".".join(filter(None, renamed.split("."))) if renamed != name else name

    def targets(self, names: Iterable[str], known: Collection[str]) -> dict[str, str]:
        """Each of the checkpoint's `names` to the `known` one that it stands for, if any does."""
        found: dict[str, str] = {}
        sources: dict[str, str] = {}
        for name in names:
            new = self(name)
            choices = self.prefix + new, new, self.prefix + name, name
            if (target := next((one for one in choices if one in known), None)) is None:
                continue
            if (other := sources.setdefault(target, name)) != name:
                raise Pt2Error(
                    f"The checkpoint's {quote(other)} and {quote(name)} would both be "
                    f"{quote(target)}.",
                    Remedy("Check {rename} and {prefix}.", rename=None, prefix=None),
                )
            found[name] = target
        return found

    def warn_of_idle_rules(self, names: Iterable[str]) -> None:
        used = (
            {found for name in names for found in self._parts.findall(name)} if self.rules else ()
        )
        for old in (old for old in self.rules if old not in used):
            warn(
                f"The rule for {quote(old)} renames nothing in the checkpoint.",
                "A rule replaces whole parts of a name, from dot to dot.",
            )


def suggest_rules(
    unknown: Shapes, missing: Shapes, renaming: Renaming, targets: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Rules to add, and the names that they pair. None of them changes one of `targets`.

    Names pair up if their numbers and shapes agree, and their words leave no doubt.
    """
    if renaming.function is not None:
        return {}, {}
    known, rules, paired = {*missing, *targets.values()}, dict[str, str](), dict[str, str]()
    for old, new, pairs in _pairs(_by_pattern(unknown), _by_pattern(missing), renaming.prefix):
        wanted = {**targets, **paired, **pairs}
        for context in range(max(map(len, old)) + 1):
            more = {**_rules_between(old, new, context), **rules}
            trial = Renaming({**more, **renaming.rules}, renaming.prefix)
            if all(trial.targets([name], known).get(name) == to for name, to in wanted.items()):
                rules, paired = {**rules, **more}, {**paired, **pairs}
                break
    return rules, paired


def _by_pattern(shapes: Shapes) -> dict[_Pattern, dict[object, str]]:
    """For each pattern, its names by their numbers and shape."""
    found: dict[_Pattern, dict[object, str]] = {}
    for name, shape in shapes.items():
        words, numbers = [list[str]()], list[str]()
        for part in name.split("."):
            if part.isdigit():
                words, numbers = [*words, []], [*numbers, part]
            else:
                words[-1].append(part)
        found.setdefault(tuple(map(tuple, words)), {})[(*numbers, shape)] = name
    return found if len(found) <= _MOST_PATTERNS else {}


def _pairs(
    olds: Mapping[_Pattern, dict[object, str]],
    news: Mapping[_Pattern, dict[object, str]],
    prefix: str,
) -> Iterable[tuple[_Pattern, _Pattern, dict[str, str]]]:
    """Those of which each is the other's only best match."""
    scores = {
        (old, new): _resemblance(old, new)
        for old in olds
        for new in news
        if olds[old].keys() == news[new].keys()
    }
    rivals: dict[tuple[int, _Pattern], list[tuple[int, ...]]] = {}
    for pair, score in scores.items():
        for side in enumerate(pair):
            rivals.setdefault(side, []).append(score)
    lead = tuple(filter(None, prefix.split(".")))
    for (old, new), score in scores.items():
        is_clear = all(sum(s >= score for s in rivals[side]) == 1 for side in enumerate((old, new)))
        if is_clear and (any(score) or len(olds[old]) > 1):
            pairs = {name: news[new][key] for key, name in olds[old].items()}
            first = new[0][len(lead) :] if new[0][: len(lead)] == lead else new[0]
            yield old, (first, *new[1:]), pairs


def _resemblance(old: _Pattern, new: _Pattern) -> tuple[int, ...]:
    """The parts in common, then other parts that hold one another, then those of one initial."""
    ours, theirs = ({part.lower() for words in one for part in words} for one in (old, new))
    others = [(a, b) for a in ours - theirs for b in theirs - ours]
    inside = sum(min(len(a), len(b)) > 2 and (a in b or b in a) for a, b in others)
    return len(ours & theirs), inside, sum(a[:1] == b[:1] for a, b in others)


def _rules_between(old: _Pattern, new: _Pattern, context: int) -> dict[str, str]:
    """Each holds what differs, and up to `context` equal parts on either side."""
    rules = {}
    for before, after in zip(old, new, strict=True):
        head = _common(before, after)
        tail = _common(before[head:][::-1], after[head:][::-1])
        head, tail = max(head - context, 0), max(tail - context, 0)
        if before != after and (parts := before[head : len(before) - tail]):
            rules[".".join(parts)] = ".".join(after[head : len(after) - tail])
    return {old: new for old, new in rules.items() if old.strip(".")}


def _common(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return next(
        (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
