"""Putting a checkpoint's values into an archive's programs and builds."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec

from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.checks.meta_doubts import doubt_error, find_doubt, sound_devices
from pt2kit.checks.unused import may_be_blank
from pt2kit.container import File, atomic_output
from pt2kit.container.identity import refuse_same_file
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, Trust, TrustArgument
from pt2kit.schema.devices import device_for_weights
from pt2kit.schema.program import Device
from pt2kit.schema.values import Tensor
from pt2kit.tools.precision.checkpoints import encoded_like, stored_weights
from pt2kit.tools.ranks.versions import follow_checkpoint
from pt2kit.tools.rewrite.contents import Contents, read_contents, write_contents
from pt2kit.tools.weights.assigning import Assigner
from pt2kit.tools.weights.blanks import (
    Identities,
    give_blanks,
    lacks_values,
    leave_meta,
    refuse_lost_sharing,
)
from pt2kit.tools.weights.by_name import same_values, weights_by_name, weights_of
from pt2kit.tools.weights.matching import Leeway, Match, some
from pt2kit.tools.weights.renaming import RenameArgument, Renaming
from pt2kit.tools.weights.safetensors import read_checkpoint
from pt2kit.tools.weights.shards import by_rank, own_parts, shards_in
from pt2kit.tools.weights.shared_state import StateKeeper

if TYPE_CHECKING:
    import torch

    from pt2kit.archive.builds.build import Build


class Replacement(msgspec.Struct, frozen=True):
    """Says what `replace_weights` did."""

    changed: tuple[str, ...]
    """The weights whose values are new, with those that share their memory."""
    dropped_builds: tuple[str, ...]
    """The compiled builds that were left out."""
    unchanged: tuple[str, ...] = ()
    """All other weights and constants."""
    missing: tuple[str, ...] = ()
    """Those of them that a state dict has, and the checkpoint lacks."""
    ignored: tuple[str, ...] = ()
    """The checkpoint's tensors that no weight took."""


def replace_weights(
    src: File,
    checkpoint: File,
    dst: File,
    *,
    model: str | None = None,
    prefix: str = "",
    rename: RenameArgument = None,
    cast: bool = False,
    partial: bool = False,
    ignore_unknown: bool = False,
    device: str | torch.device | None = None,
    drop_builds: bool = False,
    target: str | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Replacement:
    """Write an archive again with the values of a checkpoint. It needs no torch.

    Names, shapes and dtypes must match, and ties and strides are kept. A program that was exported
    on ``meta`` or with fake weights gets its data in this way, and each rank's program takes its
    part of a whole checkpoint. Compiled builds get the new values too. If a changed weight may lie
    inside a build's code, the call fails rather than leave it stale.

    Args:
        checkpoint: The safetensors files, as in the ``weights`` of `save`. Its ``F4`` is torch's
            ``float4_e2m1fn_x2``, and a tensor of six bits can only be skipped.
        model: Only this program and its builds. State that others share with it stays shared.
        drop_builds: Leave out each compiled build that cannot take the new values.
        target: The torch release that must read the result, as for `convert`.

    `save` describes the other options.
    """
    replacer = Replacer(
        prefix=prefix,
        rename=rename,
        cast=cast,
        partial=partial,
        ignore_unknown=ignore_unknown,
        device=device,
    )
    src, checkpoint, dst = bind_urls(
        src, checkpoint, dst, storage_options=storage_options, cache_dir=cache_dir
    )
    refuse_same_file(dst, checkpoint, "the checkpoint")
    with atomic_output(dst, [src]) as out, ExitStack() as stack:
        reader = stack.enter_context(Reader(src, limits, Trust(trust)))
        contents = read_contents(reader)
        chosen = (
            contents if model is None else _chosen(contents, reader.select_one(model, "either"))
        )
        tensors = read_checkpoint(checkpoint, stack, limits, dst)
        refuse_replacing_other(dst, [src])
        parts = by_rank(chosen)
        if shards_in(chosen) and len(by_rank(contents)) > len(parts):
            problem = f"{reader.label}: the other ranks would keep their old shards."
            raise Pt2Error(problem, Remedy("Leave out {model}.", model=None))
        if any(map(may_be_blank, chosen.programs.values())):
            _refuse_doubts(chosen, contents, replacer.kind)
        state = StateKeeper(contents)
        results = [
            replacer.fill(one, tensors, stack, reader.label, drop_builds=drop_builds)
            for one in parts
        ]
        done = _combined(results)
        contents.programs |= {name: one for part in parts for name, one in part.programs.items()}
        contents.builds = {n: b for n, b in contents.builds.items() if n not in done.dropped_builds}
        state.restore(reader.label)
        follow_checkpoint(chosen.programs, chosen.builds, tensors, ignored=done.ignored)
        write_contents(contents, out, target=target, progress=progress)
    return done


def _refuse_doubts(chosen: Contents, contents: Contents, kind: str) -> None:
    """Refuse the blanks of which only a save with ``weights`` can make a sound archive."""
    for checked in chosen.programs.values():
        if kind not in sound_devices(checked) and (doubt := find_doubt(checked)):
            raise doubt_error(checked.model.where, doubt)
    # Ranks have the same names, and no memory in common.
    of_rank: dict[int | None, dict[str, Checked]] = {}
    for name, checked in contents.programs.items():
        of_rank.setdefault(checked.ranks.rank if checked.ranks else None, {})[name] = checked
    for programs in of_rank.values():
        refuse_lost_sharing(programs, by_name=True)


def _combined(results: list[Replacement]) -> Replacement:
    """Join the ranks' results. A weight changed if it did on any rank."""
    changed = dict.fromkeys(name for one in results for name in one.changed)
    unchanged = dict.fromkeys(name for one in results for name in one.unchanged)
    missing = dict.fromkeys(name for one in results for name in one.missing)
    return Replacement(
        changed=tuple(changed),
        dropped_builds=tuple(name for one in results for name in one.dropped_builds),
        unchanged=tuple(name for name in unchanged if name not in changed),
        missing=tuple(name for name in missing if name not in changed),
        ignored=tuple(n for n in results[0].ignored if all(n in one.ignored for one in results)),
    )


class Replacer:
    """What `replace_weights` and a save with ``weights`` have in common."""

    def __init__(
        self,
        *,
        prefix: str,
        rename: RenameArgument,
        cast: bool,
        partial: bool,
        ignore_unknown: bool,
        device: object,
    ) -> None:
        self._renaming = Renaming(rename, prefix)
        self._leeway = Leeway(partial=partial, ignore_unknown=ignore_unknown, cast=cast)
        self._device = None if device is None else device_for_weights(device)
        #: The kind of device that takes the place of ``meta``.
        self.kind = "cpu" if self._device is None else self._device.type

    def fill(
        self,
        contents: Contents,
        checkpoint: dict[str, Tensor],
        stack: ExitStack,
        label: str,
        *,
        drop_builds: bool = False,
        identities: Identities | None = None,
    ) -> Replacement:
        """Change `contents` in place. Live programs come with `identities`, and must be whole."""
        weights = weights_by_name(contents)
        is_live = identities is not None
        known = {*weights, *(fqn for build in contents.builds.values() for fqn in _inside(build))}
        self._renaming.warn_of_idle_rules(checkpoint)
        stored = stored_weights(contents.programs)
        targets = self._renaming.targets(checkpoint, known | stored.keys())
        checkpoint, targets = encoded_like(stored, checkpoint, targets, stack, label)
        checkpoint = own_parts(contents, checkpoint, targets, label)
        empty = {name for name, same in weights.items() if any(lacks_values(w.value) for w in same)}
        is_filling = bool(empty.intersection(known if is_live else targets.values()))
        if is_filling:
            refuse_lost_sharing(contents.programs, by_name=False)
            give_blanks(contents.programs, identities)
            weights = weights_by_name(contents)
        match = Match(weights, checkpoint, targets, self._renaming, label, can_choose=not is_live)
        values = match.values(self._leeway, optional=_caches(contents) if is_filling else ())
        # Only compiled code has these, so nothing tells whether their values are new.
        baked = {name for name in targets.values() if name not in weights}
        if (unset := sorted(known - weights.keys() - baked)) and not self._leeway.partial:
            problem = f"{label}: the checkpoint lacks {some(unset)}, which compiled code has."
            raise Pt2Error(problem, Remedy("Pass {partial} to leave them.", partial=True))
        changed, dropped = _assign(contents, values, baked, stack, drop_builds, label)
        programs = contents.programs.values()
        has_meta = any(checked.is_traced_on_meta for checked in programs)
        if self._device is not None and not (is_filling and has_meta):
            warn(f"{label}: no weight is filled on meta, so the device changes nothing.")
        if is_filling:
            leave_meta(programs, self._device or Device("cpu"))
            contents.check_again()
        return Replacement(
            changed=tuple(name for name in weights if name in changed),
            dropped_builds=tuple(dropped),
            unchanged=tuple(name for name in weights if name not in changed),
            missing=tuple(name for name in match.missing if name not in changed),
            ignored=tuple(match.unknown),
        )


def _caches(contents: Contents) -> set[str]:
    """The buffers that a program writes to. If they are real in a blank, that is on purpose."""
    return {
        name
        for checked in contents.programs.values()
        for name, given in checked.weight_inputs.items()
        if given.kind == "buffer" and name in checked.written
    }


def _assign(
    contents: Contents,
    values: dict[str, Tensor],
    baked: set[str],
    stack: ExitStack,
    drop_builds: bool,
    label: str,
) -> tuple[set[str], list[str]]:
    """Assign the values. Return the weights that changed, and the builds that cannot follow."""
    assigner = Assigner(stack)
    tensors = [
        (weight.name, weight.value)
        for name, checked in contents.programs.items()
        for weight in weights_of(name, checked.model)
        if isinstance(weight.value, Tensor)
    ]
    changed = assigner.assign(tensors, values)
    # A build may store apart what a program holds as two views of one storage.
    values = values | {name: tensor for name, tensor in tensors if name in changed}
    dropped = []
    for name, build in contents.builds.items():
        stale = [fqn for fqn in changed if not build.can_replace(fqn)]
        if stale := sorted([*stale, *baked.intersection(_inside(build))]):
            if not drop_builds:
                raise UnsupportedError(
                    f"{label}: the build {quote(name)} may have {quote(stale[0])} inside its "
                    "compiled code, where it would keep the old values.",
                    Remedy("Pass {drop_builds}, and compile it again.", drop_builds=True),
                )
            dropped.append(name)
    kept = (build for name, build in contents.builds.items() if name not in dropped)
    changed |= assigner.assign([t for build in kept for t in _tensors_of(build)], values)
    return changed, dropped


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
    """List a build's tensors, each under every name that gives it values."""
    aliases = build.interface.aliases.items() if build.interface else ()
    tied = [(alias, build.weights[name]) for alias, name in aliases if name in build.weights]
    copies = [
        (name, build.weights[copy])
        for copy, original in build.copies.items()
        for name in (original, *(alias for alias, to in aliases if to == original))
        if copy in build.weights
    ]
    return [*build.weights.items(), *tied, *copies]
