"""State that looks shared, between models of which no archive says whether it is.

torch records no sharing, and nothing is known of programs that were saved apart and merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import Final, NamedTuple

from pt2kit.archive.paths import split_rank
from pt2kit.archive.sharing import Builds, Programs, connected, state_of, stored_memory, tensors_of
from pt2kit.container import same_bytes
from pt2kit.errors import Pt2Error, Remedy, quote
from pt2kit.schema.model import Model, Save
from pt2kit.schema.values import ScriptObject, Storage, Tensor, Value, tensors_in

_SAY_WHICH: Final = Remedy(
    "Pass {share_state} if it is one state, and {no_share_state} if it is not.",
    share_state=True,
    no_share_state=True,
)


class Candidate(NamedTuple):
    """A weight of one model."""

    model: str
    name: str
    value: Value
    save: Save | None


class Lookalikes(NamedTuple):
    """Weights of several models with one name and one layout, of which some are written to."""

    weights: list[Candidate]

    @property
    def models(self) -> list[str]:
        return [weight.model for weight in self.weights]


def find_lookalikes(programs: Programs, builds: Builds) -> list[Lookalikes]:
    """The weights that may have been one state, though they are stored apart."""
    # Without a record of its writes, every buffer of a build would look like a cache.
    builds = {
        name: build
        for name, build in builds.items()
        if build.interface is not None and build.interface.writes is not None
    }
    state = {weight for one in state_of(programs, builds) for weight in one.weights}
    if not state:
        return []
    groups = (part for group in _alike(programs, builds) for part in _without_unequal(group))
    return [
        Lookalikes(group)
        for group in groups
        if any((weight.model, weight.name) in state for weight in group) and _is_unsettled(group)
    ]


def open_question(
    place: str, found: Sequence[Lookalikes], remedy: Remedy | str = _SAY_WHICH
) -> Pt2Error:
    """The error for a caller who would have to guess."""
    first = found[0]
    return Pt2Error(
        f"{place}: the models {quote(first.models, 400)} look as if they share the state "
        f"{quote(first.weights[0].name)}, and the archive does not say whether they do.",
        remedy,
    )


def join_lookalikes(found: Sequence[Lookalikes], programs: Programs, builds: Builds) -> None:
    """Make each group one state, with the values of its first model.

    Models that prove to be methods of one module also get their weights in common.
    """
    if not found:
        return
    links: list[tuple[Storage, ...]] = []
    for group in [one.weights for one in found] + _common_weights(found, programs, builds):
        if all(_has_data(weight.value) for weight in group):
            parts = ([tensor.storage for tensor in tensors_in(one.value)] for one in group)
            links += zip(*parts, strict=True)
        else:
            for weight in (one for one in group[1:] if one.model in programs):
                _give(programs, weight, group[0].value)
    order = {storage: at for at, storage in enumerate(dict.fromkeys(chain(*links)))}
    storages: dict[Storage, Storage] = {}
    for same in connected(links):
        storages.update(dict.fromkeys(same, min(same, key=order.__getitem__)))
    # The other views of a storage go with it, and so do the builds that read it.
    for tensor in set(tensors_of(programs, builds)):
        joined = storages.get(tensor.storage) if tensor.storage else None
        if joined is not None and tensor.extent <= joined.data.size:
            tensor.storage = joined


def _common_weights(
    found: Sequence[Lookalikes], programs: Programs, builds: Builds
) -> list[list[Candidate]]:
    """Group the weights of models that share state, if no two of one name differ.

    A new state dict for one model then reaches the others, which fill the same cache.
    """
    state = {(weight.model, weight.name) for one in found for weight in one.weights}

    def is_weight(one: Candidate) -> bool:
        is_listed = one.model not in programs or one.name in programs[one.model].model.state
        return is_listed and (one.model, one.name) not in state

    alike = [list(filter(is_weight, group)) for group in _alike(programs, builds)]
    common = []
    for models in map(set, connected([one.models for one in found])):
        parts = ([weight for weight in group if weight.model in models] for group in alike)
        groups = [part for part in parts if len(part) > 1]
        if all(_are_equal(group[0].value, one.value) for group in groups for one in group[1:]):
            common += groups
    return common


def _are_equal(first: Value, other: Value) -> bool:
    for a, b in zip(tensors_in(first), tensors_in(other), strict=True):
        if a.storage is b.storage:
            continue
        if a.storage is None or b.storage is None or not same_bytes(a.storage.data, b.storage.data):
            return False
    return True


def settle_lookalikes(programs: Programs, builds: Builds, *, share_state: bool) -> None:
    """Join them or leave them apart, so that the archive which is written next says which."""
    if share_state:
        join_lookalikes(find_lookalikes(programs, builds), programs, builds)
    for model in _models(programs, builds).values():
        model.save = None


def numbered_saves(
    found: Sequence[Lookalikes], programs: Programs, builds: Builds
) -> dict[str, int]:
    """Work out `Manifest.saves`, which keeps the question open in a rewritten archive."""
    if not found:
        return {}
    weights = (weight for one in found for weight in one.weights)
    alone = {one.model for one in weights if _is_foreign(one) or _lacks_values(one.value)}
    numbers: dict[object, int] = {}
    return {
        name: numbers.setdefault(name if name in alone else model.save, len(numbers))
        for name, model in _models(programs, builds).items()
    }


def _models(programs: Programs, builds: Builds) -> dict[str, Model]:
    """Collect the models by name. A build that pt2kit compiled has one, with no weights."""
    models = {name: checked.model for name, checked in programs.items()}
    for name, build in builds.items():
        if build.signature is not None:
            models.setdefault(name, build.signature.model)
    return models


def _alike(programs: Programs, builds: Builds) -> Iterator[list[Candidate]]:
    """Weights of one rank, layout and name. A name may differ by the path of a wrapper module."""
    by_name: defaultdict[object, list[Candidate]] = defaultdict(list)
    by_inner_name: defaultdict[object, list[list[Candidate]]] = defaultdict(list)
    for name, model in _models(programs, builds).items():
        weights = model.weights() if name in programs else builds[name].weights
        wrapper = _common_owner(model.state or weights)
        rank = split_rank(name)
        for path, value in weights.items():
            kind = rank and rank[1], _layout(value)
            group = by_name[kind, path]
            if not group:
                by_inner_name[kind, path.removeprefix(wrapper)].append(group)
            group.append(Candidate(name, path, value, model.save))
    for groups in by_inner_name.values():
        united = [weight for group in groups for weight in group]
        # "encoder.cache" in two programs and "decoder.cache" in two others are two caches.
        has_one_meaning = sum(len(group) > 1 for group in groups) < 2
        if has_one_meaning and len({weight.model for weight in united}) == len(united):
            yield united
        else:
            yield from groups


def _common_owner(paths: Iterable[str]) -> str:
    """The path of the innermost module that has all these weights, with its last dot."""
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    return "".join(f"{names[0]}." for names in takewhile(lambda one: len(set(one)) == 1, levels))


def _layout(value: Value) -> object:
    if isinstance(value, ScriptObject):
        return value.class_name
    return type(value), *((t.dtype, t.sizes, t.strides, t.offset) for t in tensors_in(value))


def _without_unequal(group: list[Candidate]) -> list[list[Candidate]]:
    """Split a group by its values, if torch wrote it: unequal weights were not one storage."""
    if len({weight.save for weight in group}) > 1 or not _is_foreign(group[0]):
        return [group]
    parts: defaultdict[object, list[Candidate]] = defaultdict(list)
    for weight in group:
        payloads = (tensor.storage.data for tensor in tensors_in(weight.value) if tensor.storage)
        parts[tuple(getattr(payload, "crc", None) for payload in payloads)].append(weight)
    return list(parts.values())


def _is_unsettled(group: list[Candidate]) -> bool:
    if len(group) < 2:
        return False
    if any(_lacks_values(weight.value) for weight in group):
        return True  # An archive links storages, and these have none.
    if len({frozenset(stored_memory(weight.value)) for weight in group}) == 1:
        return False
    return len({weight.save for weight in group}) > 1 or any(map(_is_foreign, group))


def _is_foreign(weight: Candidate) -> bool:
    return weight.save is not None and weight.save.number is None


def _lacks_values(value: Value) -> bool:
    return isinstance(value, Tensor) and value.storage is None


def _has_data(value: Value) -> bool:
    return not isinstance(value, ScriptObject) and not _lacks_values(value)


def _give(programs: Programs, weight: Candidate, value: Value) -> None:
    model = programs[weight.model].model
    for table in (model.state, model.constants):
        table.update({name: value for name, own in table.items() if own is weight.value})
