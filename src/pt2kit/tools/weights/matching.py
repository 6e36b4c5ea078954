"""Which of a checkpoint's tensors goes to which weight, and what to do when they do not fit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote, warn
from pt2kit.schema.values import Tensor, type_of
from pt2kit.tools.listing.literals import value_text
from pt2kit.tools.weights.blanks import is_blank, left_out
from pt2kit.tools.weights.by_name import Weight, common_weight, unplain_reason
from pt2kit.tools.weights.casting import can_cast, cast
from pt2kit.tools.weights.renaming import Renaming, suggest_rules

Weights = Mapping[str, list[Weight]]


class Leeway(NamedTuple):
    """The arguments of `replace_weights` of these names."""

    partial: bool
    ignore_unknown: bool
    cast: bool


class Match:
    """A checkpoint's tensors against the weights. `targets` says which name stands for which."""

    def __init__(
        self,
        weights: Weights,
        checkpoint: Mapping[str, Tensor],
        targets: Mapping[str, str],
        renaming: Renaming,
        label: str,
        *,
        can_choose: bool,
    ) -> None:
        #: Whether the caller has the option ``model``, which a save lacks.
        self._can_choose = can_choose
        self._weights = weights
        self._checkpoint = checkpoint
        self._targets = targets
        self._renaming = renaming
        self._label = label
        self._given = {to: checkpoint[name] for name, to in targets.items() if to in weights}
        self.unknown = [name for name in checkpoint if name not in targets]
        every = [weight for namesakes in weights.values() for weight in namesakes]
        tensors = [(w.name, w.value) for w in every if isinstance(w.value, Tensor)]
        left = left_out(tensors, self._given)
        self._blank = list(dict.fromkeys(name for name, t in left if is_blank(t) and t.numel))
        old = {tensor for _, tensor in left if not is_blank(tensor)}
        lacking = [
            weight.name
            for weight in every
            if weight.is_state and weight.name not in self._given
            if not isinstance(weight.value, Tensor) or weight.value in old
        ]
        #: What a state dict has, and keeps its old values.
        self.missing = list(dict.fromkeys(lacking))

    def values(self, leeway: Leeway, optional: Collection[str]) -> dict[str, Tensor]:
        """Return the new values by weight, and in its dtype. The `optional` may be missing."""
        self._check_names(leeway, [name for name in self.missing if name not in optional])
        return {name: self._fitted(name, new, leeway.cast) for name, new in self._given.items()}

    def _check_names(self, leeway: Leeway, missing: list[str]) -> None:
        label = self._label
        unknown = self.unknown
        self._refuse_wholes()
        likely, renamed = self._likely_names()
        if unknown and not self._given:
            problem = f"has none of the checkpoint's weights, such as {quote(unknown[0])}"
            remedy = _prefix_for(self._weights, unknown) or renamed or _other_names(self._weights)
            raise Pt2Error(f"{label}: {problem}.", remedy)
        if unknown and not leeway.ignore_unknown:
            skip = Remedy("Pass {ignore_unknown} to skip.", ignore_unknown=True)
            if likely:
                template = "Pass {rename} if it is that, and {ignore_unknown} to skip it if not."
                skip = Remedy(template, rename=None, ignore_unknown=True)
            raise Pt2Error(f"{label}: has no weight {some(unknown)}.{likely}", renamed or skip)
        if self._blank:
            raise Pt2Error(
                f"{label}: the checkpoint lacks {some(self._blank)}, and the program has no data "
                f"for {'them' if self._blank[1:] else 'it'}.{likely}",
                renamed or _remedy_for_blanks(self._blank),
            )
        if missing and not leeway.partial:
            problem = f"{label}: the checkpoint lacks {some(missing)}.{likely}"
            raise Pt2Error(problem, renamed or self._remedy_for_missing())
        if renamed:
            warn(f"{label}: {some(self.missing)} keep their old values.{likely}", renamed)

    def _refuse_wholes(self) -> None:
        """Refuse a plain tensor for a subclass, whose old values would stay without a word."""
        wholes = {w.whole for same in self._weights.values() for w in same if w.whole}
        for whole in self._renaming.targets(self.unknown, wholes).values():
            parts = [name for name, same in self._weights.items() if same[0].whole == whole]
            raise UnsupportedError(
                f"{self._label}: {quote(whole)} is quantised, or of another tensor subclass, and "
                f"is stored as {some(parts)}. The checkpoint has one plain tensor for it.",
                "Load the checkpoint into the model, quantise that, and export it again. Only an "
                "archive from pt2kit convert --precision takes float checkpoints.",
            )

    def _likely_names(self) -> tuple[str, Remedy | None]:
        """Describe the names left over on both sides that look alike, with any rules for them."""
        lacking = {n: type_of(self._weights[n][0].value) for n in (*self._blank, *self.missing)}
        wanted = {name: kind[1] for name, kind in lacking.items() if kind is not None}
        spare = {name: self._checkpoint[name].sizes for name in self.unknown}
        rules, pairs = suggest_rules(spare, wanted, self._renaming, self._targets)
        if pairs:
            old, new = next(iter(pairs.items()))
            more = f", and {len(pairs) - 1} more pair up so" if len(pairs) > 1 else ""
            remedy = Remedy("If that is right, pass {rename}.", rename=self._renaming.rules | rules)
            return f" The checkpoint's {quote(old)} looks like {quote(new)}{more}.", remedy
        shapes = set(wanted.values())
        if old := next((name for name, shape in spare.items() if shape in shapes), ""):
            alike = some([name for name, shape in wanted.items() if shape == spare[old]])
            return f" The checkpoint's {quote(old)} has the shape of {alike}.", None
        return "", None

    def _remedy_for_missing(self) -> Remedy:
        lacking, given = (
            {weight.owner for name in names for weight in self._weights[name]}
            for names in (self.missing, self._given)
        )
        if self._can_choose and (whole := sorted(given - lacking)):
            template = "They belong to {}. Pass {model} to leave that."
            return Remedy(template, some(sorted(lacking)), model=whole[0])
        return Remedy("Pass {partial} to leave them.", partial=True)

    def _fitted(self, name: str, new: Tensor, may_cast: bool) -> Tensor:
        label = self._label
        common_weight(self._weights[name], label)
        for old in (weight.value for weight in self._weights[name]):
            if reason := unplain_reason(old):
                raise UnsupportedError(
                    f"{label}: cannot replace {quote(name)}, since {reason}.",
                    "Load the program, set the weight, and save it.",
                )
            is_castable = old.sizes == new.sizes and can_cast(new.dtype, old.dtype)
            if (old.dtype, old.sizes) != (new.dtype, new.sizes) and not (is_castable and may_cast):
                raise Pt2Error(
                    f"{label}: {quote(name)} is {value_text(old)}, and the checkpoint has "
                    f"{value_text(new)}.",
                    Remedy("Pass {cast} to convert it, or export the model again.", cast=True)
                    if is_castable
                    else "Convert the checkpoint, or export the model again.",
                )
        return new if new.dtype == old.dtype else cast(name, new, old.dtype)


def _remedy_for_blanks(names: list[str]) -> str:
    if any("lifted_tensor_" in name for name in names):
        return (
            "The values of a tensor that forward() makes on meta are lost. Export the model with "
            "fake tensors instead, and with real inputs."
        )
    return (
        "Make them real before the export, such as by building their module again outside of the "
        "meta device or the fake mode. Export with fake tensors if meta then mixes with them. "
        "Or add them to the checkpoint."
    )


def _prefix_for(weights: Collection[str], unknown: Iterable[str]) -> Remedy | None:
    for name in unknown:
        if longer := next((other for other in weights if other.endswith(f".{name}")), None):
            return Remedy("Pass {prefix} to match them.", prefix=longer.removesuffix(name))
    return None


def _other_names(weights: Collection[str]) -> Remedy | str:
    if not weights:
        return "It lists no weights. Those inside compiled code change only by compiling again."
    return Remedy(
        "Its own are named like {}. Pass {rename}.", quote(next(iter(weights))), rename=None
    )


def some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(quote, names[:3])) + more
