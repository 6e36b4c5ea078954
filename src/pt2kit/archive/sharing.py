"""What the models of an archive have in common, and which of that is state.

State is whatever some program or build writes to, through any alias or view.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec.structs import replace

from pt2kit.checks.program import Checked
from pt2kit.errors import quote
from pt2kit.schema.manifest import Holder
from pt2kit.schema.model import Model
from pt2kit.schema.values import Object, ScriptObject, Tensor, Value, plain_parts, tensors_in

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild

T = TypeVar("T")
Programs = Mapping[str, Checked]
Builds = Mapping[str, "CheckedBuild"]


class State(NamedTuple):
    """One storage or object that is written to."""

    #: The weights that lie in it, each as the model's name and its own.
    weights: list[tuple[str, str]]
    writers: list[str]
    size: int

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(model for model, _ in self.weights))


def check_share_state(value: object) -> None:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"share_state must be True, False or None, not {quote(value)}")


def tensors_of(programs: Programs, builds: Builds) -> Iterator[Tensor]:
    """Yield every tensor among the weights and objects of these models."""
    for checked in programs.values():
        for _, _, value in checked.model.entries():
            yield from tensors_in(value)
    for build in builds.values():
        for weight in build.weights.values():
            yield from tensors_in(weight)


def state_of(programs: Programs, builds: Builds) -> list[State]:
    written = {name: (c.model.weights(), c.written) for name, c in programs.items()}
    tables = [*written.items()]
    tables += [(n, (dict(b.weights), b.written)) for n, b in builds.items() if n not in programs]
    found: dict[object, State] = {}
    for model, (weights, names) in tables:
        for value in (value for name, value in weights.items() if name in names):
            for key, size in stored_memory(value).items():
                writers = found.setdefault(key, State([], [], size)).writers
                if model not in writers[-1:]:
                    writers.append(model)
    if not found:
        return []
    for model, (weights, _) in tables:
        for name, value in weights.items():
            for key in stored_memory(value):
                if key in found:
                    found[key].weights.append((model, name))
    return list(found.values())


def sharing_groups(state: Iterable[State]) -> list[list[str]]:
    """The sets of models that state connects."""
    groups = connected(one.models for one in state)
    return sorted(sorted(group) for group in groups if len(group) > 1)


def connected(links: Iterable[Iterable[T]]) -> list[set[T]]:
    """The sets that are left once all links with an item in common are united."""
    groups: dict[T, set[T]] = {}
    for link in links:
        found = [groups.setdefault(item, {item}) for item in link]
        largest = max(found, key=len, default=set())
        for group in {id(one): one for one in found if one is not largest}.values():
            largest |= group
            groups.update(dict.fromkeys(group, largest))
    return list({id(group): group for group in groups.values()}.values())


def same_weights(programs: Programs, builds: Builds) -> list[list[Holder]]:
    """The weights that are one storage or object, beyond what `same_storage` can say."""
    groups: dict[object, list[Holder]] = {}
    for holder, value in _holdings(programs, builds).items():
        if isinstance(value, ScriptObject):
            groups.setdefault(value, []).append(holder)
        elif builds and isinstance(value, Tensor) and value.storage is not None:
            groups.setdefault(value.storage, []).append(holder)
    return [group for group in groups.values() if len({holder[:2] for holder in group}) > 1]


def join(groups: Iterable[list[Holder]], programs: Programs, builds: Builds) -> None:
    """Make one again what was one when it was saved, among the models that were read."""
    held = _holdings(programs, builds) if groups else {}
    for group in groups:
        first, *others = [holder for holder in group if holder in held] or [group[0]]
        for kind, model, name in others:
            ours = held[kind, model, name]
            theirs = held[first]
            if isinstance(ours, ScriptObject) and isinstance(theirs, ScriptObject):
                programs[model].model.constants[name] = theirs
            elif _has_room(theirs, ours):
                ours.storage = theirs.storage
    _join_state_by_name(programs, builds)


def _join_state_by_name(programs: Programs, builds: Builds) -> None:
    """Give each build the state of the program of its name, whatever the manifest says."""
    paired = {name: build for name, build in builds.items() if name in programs and build.weights}
    state = state_of(programs, {}) if paired else []
    names = {weight for one in state for weight in one.weights}
    for model, build in paired.items():
        for name, value in programs[model].model.weights().items():
            if (model, name) not in names:
                continue
            for fqn, theirs in plain_parts(name, value):
                ours = build.weights.get(fqn)
                if ours is None or not isinstance(theirs, Tensor):
                    continue
                if replace(ours, storage=theirs.storage, offset=theirs.offset).view == theirs.view:
                    ours.storage = theirs.storage or ours.storage
                    ours.offset = theirs.offset


def _has_room(holder: Value, view: Value) -> bool:
    if not (isinstance(holder, Tensor) and isinstance(view, Tensor) and holder.storage):
        return False
    return view.storage is not None and view.extent <= holder.storage.data.size


def _holdings(programs: Programs, builds: Builds) -> dict[Holder, Value]:
    """Collect the weights by holder. Programs come first, as a build's copy may be padded."""
    held: dict[Holder, Value] = {}
    for model, checked in programs.items():
        held.update((("program", model, n), part) for n, part in plain_weights(checked.model))
    for model, build in builds.items():
        held.update((("build", model, fqn), weight) for fqn, weight in build.weights.items())
    return held


def plain_weights(model: Model) -> Iterator[tuple[str, Value]]:
    return (part for name, value in model.weights().items() for part in plain_parts(name, value))


def stored_memory(value: Value) -> dict[object, int]:
    """The storages or the object that a write to a weight changes, with their sizes."""
    sizes: dict[object, int] = {
        t.storage: t.storage.data.size for t in tensors_in(value) if t.storage
    }
    is_object = isinstance(value, ScriptObject) or (
        not sizes and isinstance(value, Tensor | Object)
    )
    return {value: sum(sizes.values())} if is_object else sizes


def parted_groups(
    groups: Iterable[list[str]], names: Collection[str]
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each group of models that `names` splits, as those taken and those left."""
    for group in groups:
        taken = [name for name in group if name in names]
        if 0 < len(taken) < len(group):
            yield taken, [name for name in group if name not in names]
