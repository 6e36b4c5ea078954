"""The weights of an archive's programs and builds under one set of names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pt2kit.archive.finder import likeness
from pt2kit.container import same_bytes
from pt2kit.errors import Pt2Error, Remedy, quote
from pt2kit.schema.model import Model
from pt2kit.schema.values import Tensor, Value, is_contiguous
from pt2kit.tools.dense import dense
from pt2kit.tools.listing.literals import named_parts
from pt2kit.tools.rewrite.contents import Contents
from pt2kit.tools.weights.blanks import is_blank


class Weight(NamedTuple):
    name: str
    value: Value
    owner: str
    #: Whether a ``state_dict()`` has it, unlike a constant or a non-persistent buffer.
    is_state: bool
    #: The weight of a tensor subclass that it is an inner tensor of, if any.
    whole: str = ""


def weights_of(owner: str, model: Model) -> Iterator[Weight]:
    """A tensor subclass counts as its inner tensors, under ``name.part``."""
    for table, name, value in model.entries():
        if table != "objects":
            for path, part in (named_parts(name, value) or {name: value}).items():
                yield Weight(path, part, owner, table == "state", "" if path == name else name)


def weights_by_name(contents: Contents) -> dict[str, list[Weight]]:
    """A build counts only where no program of its name says more."""
    found = [w for name, c in contents.programs.items() for w in weights_of(name, c.model)]
    for owner, build in contents.builds.items():
        if owner not in contents.programs:
            known = build.interface
            aliases = (
                {a: n for a, n in known.aliases.items() if n in build.weights} if known else {}
            )
            copies = build.copies
            own = {name: name for name in build.weights if name not in copies}
            for name, stored in (own | aliases).items():
                is_state = not known or name not in known.optional
                found.append(Weight(name, build.weights[stored], owner, is_state))
    by_name: dict[str, list[Weight]] = {}
    for weight in found:
        by_name.setdefault(weight.name, []).append(weight)
    return by_name


def common_weight(namesakes: list[Weight], label: str) -> Weight:
    """Programs may share a name only for the same values, or the name means nothing."""
    first, *others = namesakes
    for other in others:
        if not same_values(first.value, other.value):
            raise Pt2Error(
                f"{label}: {quote(first.owner)} and {quote(other.owner)} have different weights "
                f"named {quote(first.name)}.",
                Remedy("Choose one with {model}.", model=None),
            )
    return first


def same_values(a: Value, b: Value) -> bool:
    if unplain_reason(a) or unplain_reason(b):
        return unplain_reason(a) == unplain_reason(b)  # They are refused where they are used.
    if (a.dtype, a.sizes) != (b.dtype, b.sizes):
        return False
    if is_blank(a) or is_blank(b):
        return is_blank(a) and is_blank(b)
    if a.storage.data is b.storage.data and a.view[1:] == b.view[1:]:
        return True
    first, second = dense(a), dense(b)
    if is_contiguous(a.sizes, a.strides) and likeness(first) != likeness(second):
        return False  # On a server, that took a few bytes and not a piece of each.
    return same_bytes(first, second)


def unplain_reason(value: Value) -> str | None:
    """Why a dtype, a shape and elements do not describe `value`, if they do not."""
    if not isinstance(value, Tensor):
        return "it is not a dense tensor"
    if value.conj or value.neg or value.quantizer:
        return "it is quantized, or a lazily conjugated or negated view"
    return "it was saved without data" if value.storage is None else None
