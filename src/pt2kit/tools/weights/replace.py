"""Putting a checkpoint's values into an archive's programs and builds."""

from __future__ import annotations

import mmap
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec

from pt2kit.archive.reader import Reader
from pt2kit.container import Buffer, File, Payload, Window, atomic_output
from pt2kit.container.identity import refuse_same_file
from pt2kit.container.output import write_fully
from pt2kit.container.sources import FileSource
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, Trust, TrustArgument
from pt2kit.schema.values import Storage, Tensor, identity_of, is_contiguous
from pt2kit.tools.dense import dense, scatter
from pt2kit.tools.listing.literals import value_text
from pt2kit.tools.rewrite.contents import Contents, read_contents, write_contents
from pt2kit.tools.weights.by_name import (
    Weight,
    common_weight,
    same_values,
    unplain_reason,
    weights_by_name,
    weights_of,
)
from pt2kit.tools.weights.safetensors import read_checkpoint

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import Build


class Replacement(msgspec.Struct, frozen=True):
    """What `replace_weights` did."""

    changed: tuple[str, ...]
    """The weights whose values are new, with those that share their memory."""
    dropped_builds: tuple[str, ...]


def replace_weights(
    src: File,
    checkpoint: File,
    dst: File,
    *,
    model: str | None = None,
    prefix: str = "",
    partial: bool = False,
    ignore_unknown: bool = False,
    drop_builds: bool = False,
    target: str | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> Replacement:
    """Write `src` as `dst`, which may be the same path, with the values of a checkpoint.

    Names, shapes and dtypes must match. One name of a tied weight is enough. It needs no torch.

    Args:
        checkpoint: A safetensors file, the index of its shards, or their folder.
        model: Only this program and its builds.
        prefix: What the archive's names have before the checkpoint's, such as ``"model."``.
        partial: Keep the weights that the checkpoint lacks.
        ignore_unknown: Skip the tensors that the archive lacks.
        drop_builds: Leave out each compiled build that cannot take the new values.
    """
    refuse_same_file(dst, checkpoint, "the checkpoint")
    with atomic_output(dst, [src]) as out, ExitStack() as stack:
        reader = stack.enter_context(Reader(src, limits, Trust(trust)))
        contents = read_contents(reader)
        chosen = (
            contents if model is None else _chosen(contents, reader.select_one(model, "either"))
        )
        weights = weights_by_name(chosen)
        known = {*weights, *(fqn for build in chosen.builds.values() for fqn in _inside(build))}
        values = {
            prefix + name if prefix + name in known else name: tensor
            for name, tensor in read_checkpoint(checkpoint, stack, limits, dst).items()
        }
        # Only compiled code has these, so nothing tells whether their values are new.
        baked = {name for name in values if name in known and name not in weights}
        values = {name: tensor for name, tensor in values.items() if name not in baked}
        _check_names(weights, values, partial, ignore_unknown, reader.label)
        values = {name: tensor for name, tensor in values.items() if name in weights}
        _check_types(weights, values, reader.label)
        assigner = _Assigner(stack)
        tensors = [
            (weight.name, weight.value)
            for name, checked in chosen.programs.items()
            for weight in weights_of(name, checked.model)
            if isinstance(weight.value, Tensor)
        ]
        changed = assigner.assign(tensors, values)
        # A build may store apart what a program holds as two views of one storage.
        values |= {name: tensor for name, tensor in tensors if name in changed}
        dropped = []
        for name, build in chosen.builds.items():
            stale = [fqn for fqn in changed if not build.can_replace(fqn)]
            if stale := sorted([*stale, *baked.intersection(_inside(build))]):
                _refuse_stale(name, stale[0], drop_builds, reader.label)
                dropped.append(name)
        kept = (build for name, build in chosen.builds.items() if name not in dropped)
        changed |= assigner.assign([t for build in kept for t in _tensors_of(build)], values)
        contents.builds = {n: build for n, build in contents.builds.items() if n not in dropped}
        write_contents(contents, out, target=target, progress=progress)
    return Replacement(tuple(name for name in weights if name in changed), tuple(dropped))


def _chosen(contents: Contents, model: str) -> Contents:
    """The program, its build, and each build without a program that may be compiled from it."""
    if model not in contents.programs:
        return Contents(builds={model: contents.builds[model]})
    program = contents.programs[model]
    own = {weight.name: weight.value for weight in weights_of(model, program.model)}
    builds = {
        name: build
        for name, build in contents.builds.items()
        if name == model
        or (
            name not in contents.programs
            and all(same_values(own.get(fqn), t) for fqn, t in build.weights.items())
        )
    }
    return Contents({model: program}, builds)


def _inside(build: Build) -> list[str]:
    return build.interface.inside if build.interface else []


def _tensors_of(build: Build) -> list[tuple[str, Tensor]]:
    """Each under every name that gives it values."""
    aliases = build.interface.aliases.items() if build.interface else ()
    tied = [(alias, build.weights[name]) for alias, name in aliases if name in build.weights]
    copies = [
        (name, build.weights[copy])
        for copy, original in build.copies.items()
        for name in (original, *(alias for alias, to in aliases if to == original))
        if copy in build.weights
    ]
    return [*build.weights.items(), *tied, *copies]


def _check_names(
    weights: Mapping[str, list[Weight]],
    values: Mapping[str, Tensor],
    partial: bool,
    ignore_unknown: bool,
    label: str,
) -> None:
    def views(name: str) -> set[object]:
        return {identity_of(weight.value) for weight in weights[name]}

    known = [name for name in values if name in weights]
    unknown = [name for name in values if name not in weights]
    if values and not known:
        problem = f"has none of the checkpoint's weights, such as {quote(unknown[0])}"
        raise Pt2Error(f"{label}: {problem}.", _remedy_for_names(weights, unknown))
    if unknown and not ignore_unknown:
        remedy = Remedy("Pass {ignore_unknown} to skip.", ignore_unknown=True)
        raise Pt2Error(f"{label}: has no weight {_some(unknown)}.", remedy)
    given = set().union(*map(views, known))
    missing = [
        name
        for name, namesakes in weights.items()
        if any(weight.is_state for weight in namesakes)
        if name not in values and given.isdisjoint(views(name))
    ]
    if missing and not partial:
        remedy = Remedy("Pass {partial} to leave them.", partial=True)
        lacking = {weight.owner for name in missing for weight in weights[name]}
        if whole := sorted({weight.owner for name in known for weight in weights[name]} - lacking):
            remedy = Remedy(
                "They belong to {}. Pass {model} to leave that.",
                _some(sorted(lacking)),
                model=whole[0],
            )
        raise Pt2Error(f"{label}: the checkpoint lacks {_some(missing)}.", remedy)


def _remedy_for_names(weights: Iterable[str], unknown: list[str]) -> Remedy | str:
    names = list(weights)
    for name in unknown:
        if longer := next((other for other in names if other.endswith(f".{name}")), None):
            return Remedy("Pass {prefix} to match them.", prefix=longer.removesuffix(name))
    if not names:
        return "It lists no weights. Those inside compiled code change only by compiling again."
    return f"Rename them. Its own are named like {quote(names[0])}."


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(quote, names[:3])) + more


def _check_types(
    weights: Mapping[str, list[Weight]], values: Mapping[str, Tensor], label: str
) -> None:
    for name, new in values.items():
        common_weight(weights[name], label)
        for old in (weight.value for weight in weights[name]):
            reason = unplain_reason(old, needs_data=False)
            if reason or old.device.type == "meta":
                raise UnsupportedError(
                    f"{label}: cannot replace {quote(name)}, since {reason or 'it is on meta'}.",
                    "Load the program, set the weight, and save it.",
                )
            if (old.dtype, old.sizes) != (new.dtype, new.sizes):
                raise Pt2Error(
                    f"{label}: {quote(name)} is {value_text(old)}, and the checkpoint has "
                    f"{value_text(new)}.",
                    "Convert the checkpoint, or export the model again.",
                )


def _refuse_stale(build: str, weight: str, is_dropped: bool, label: str) -> None:
    if not is_dropped:
        raise UnsupportedError(
            f"{label}: the build {quote(build)} may have {quote(weight)} inside its compiled "
            "code, where it would keep the old values.",
            Remedy("Pass {drop_builds}, and compile it again.", drop_builds=True),
        )


class _Assigner:
    """A storage that must be pieced together goes to a temporary file, which `stack` keeps."""

    def __init__(self, stack: ExitStack) -> None:
        self._scratch = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._source = FileSource("a temporary file", os.dup(self._scratch.fileno()))
        stack.callback(self._source.close)

    def assign(
        self, tensors: Iterable[tuple[str, Tensor]], values: Mapping[str, Tensor]
    ) -> set[str]:
        """Give the named `tensors` their `values`. Return the names of all that changed.

        As with ``load_state_dict``, a tensor that overlaps an assigned one changes with it.
        """
        groups: dict[object, list[tuple[str, Tensor]]] = {}
        for name, tensor in tensors:
            if tensor.numel:
                groups.setdefault(tensor.storage or id(tensor), []).append((name, tensor))
        changed: set[str] = set()
        for group in groups.values():
            given = [(name, tensor) for name, tensor in group if name in values]
            if not all(same_values(tensor, values[name]) for name, tensor in given):
                self._rewrite(group, given, values)
                changed.update(name for name, _ in group)
        return changed

    def _rewrite(
        self,
        group: list[tuple[str, Tensor]],
        given: list[tuple[str, Tensor]],
        values: Mapping[str, Tensor],
    ) -> None:
        name, first = given[0]
        old = first.storage.data if first.storage else Buffer(b"")
        size = max(old.size, first.extent)
        is_whole = (
            is_contiguous(first.sizes, first.strides)
            and first.nbytes == size
            and all(tensor.view == first.view for _, tensor in given)
        )
        writes = [(tensor, dense(values[name])) for name, tensor in given]
        storage = Storage(writes[0][1] if is_whole else self._pieced(old, size, writes))
        for _, tensor in group:
            tensor.storage = storage
        for name, tensor in given[is_whole:]:
            if not same_values(tensor, values[name]):
                sharing = quote(list(dict.fromkeys(name for name, _ in given)), 400)
                raise Pt2Error(
                    f"The weights {sharing} share memory, and the checkpoint gives one element "
                    f"two values (in {quote(name)}).",
                    "Keep one of a tied pair, or make them agree.",
                )

    def _pieced(self, old: Payload, size: int, writes: list[tuple[Tensor, Payload]]) -> Payload:
        file, granule = self._scratch, mmap.ALLOCATIONGRANULARITY
        start = -(-file.seek(0, os.SEEK_END) // granule) * granule
        position = start
        for chunk in old.chunks():
            file.seek(position)  # On Windows, reading an earlier piece moves it.
            write_fully(file, chunk)
            position += len(chunk)
        file.truncate(start + size)
        with mmap.mmap(file.fileno(), size, offset=start) as mapped, memoryview(mapped) as view:
            for tensor, new in writes:
                scatter(new, tensor, view)
        self._source.size = start + size
        return Window(self._source, start, size)
