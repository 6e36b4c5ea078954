"""`convert` and `merge`: whole archives, written again."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pt2kit.archive import paths
from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.archive.examples import renamed
from pt2kit.archive.lookalikes import find_lookalikes, settle_lookalikes
from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import check_share_state, parted_groups
from pt2kit.container import File, atomic_output, same_bytes
from pt2kit.container.files import is_url, label_of, path_of
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, Trust, TrustArgument
from pt2kit.schema.devices import DeviceMap, DeviceRule, device_for_weights
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.program import Device
from pt2kit.tools.ranks.versions import refuse_mixed_ranks
from pt2kit.tools.rewrite.contents import Contents, read_contents, trust_needed, write_contents
from pt2kit.tools.rewrite.edits import drop_unused_weights, move_programs

if TYPE_CHECKING:
    import torch

    from pt2kit.tools.precision.shrinking import Shrinking

T = TypeVar("T")
_KINDS = {"cpu", "cuda", "hip", "hpu", "ipu", "lazy", "maia", "meta", "mps", "mtia", "xla", "xpu"}
DeviceArgument: TypeAlias = "str | torch.device | Mapping[Any, Any] | None"


def convert_archive(
    src: File,
    dst: File,
    *,
    target: str | None = None,
    models: Collection[str] | None = None,
    strip: bool = False,
    device: DeviceArgument = None,
    drop_unused: bool = False,
    drop_builds: bool = False,
    cpp: bool | None = None,
    digest: bool | None = None,
    share_state: bool | None = None,
    shrinking: Shrinking | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> None:
    """Do for an archive what `pt2kit.convert` describes."""
    check_share_state(share_state)
    devices = DeviceMap(rule := _device_rule(device))
    with atomic_output(dst, [src]) as out, ExitStack() as stack:
        reader = stack.enter_context(Reader(src, limits, Trust(trust)))
        refuse_replacing_other(dst, [src])
        contents = read_contents(reader, models, examples=not strip or shrinking is not None)
        if models is not None and share_state is not False:
            _refuse_parting(reader, contents)
        if drop_builds:
            _drop_builds(contents, reader.label)
        if device is not None:
            _move(contents, devices, reader.label)
            _warn_of_slips(rule, devices, reader.label)
        if drop_unused:
            for checked in contents.programs.values():
                drop_unused_weights(checked)
            contents.check_again()
        _settle_state(contents, share_state)
        if shrinking is not None:
            shrinking.apply(reader, contents, stack, progress)
            contents.recordings = [] if strip else contents.recordings
            progress = shrinking.on_written
        contents.has_plan = contents.has_plan if cpp is None else cpp
        contents.has_digest = contents.has_digest if digest is None else digest
        write_contents(contents, out, target=target, strip=strip, progress=progress)


def merge(
    sources: Mapping[str, File] | Iterable[File | tuple[str, File]],
    dst: File,
    *,
    target: str | None = None,
    strip: bool = False,
    prefix_extras: bool = False,
    cpp: bool | None = None,
    digest: bool | None = None,
    share_state: bool | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Bundle archives as `dst`, with equal weights stored once. It needs no torch.

    ExecuTorch files and the members of other tools are carried along, and two of one name must be
    equal.

    Args:
        sources: Files, pairs of a name and a file, or a dict of files by name. A given name becomes
            that of the archive's model or, if it has several, a prefix. Otherwise a model keeps its
            name, unless that is ``model``, which becomes the name of its file.
        prefix_extras: Put each archive's extra files in a folder of that name. Otherwise extra
            files of one name must be equal.
        cpp: Whether `dst` has a plan for C and C++. By default, if any of the sources has one.

    `convert` describes the other options.
    """
    if isinstance(sources, (str, bytes, os.PathLike)) or hasattr(sources, "read"):
        raise TypeError("sources must be a list or a dict of files, not one file")
    if not (listed := list(sources.items() if isinstance(sources, Mapping) else sources)):
        raise ValueError("There is nothing to merge: sources is empty")
    named = [source if isinstance(source, tuple) else (None, source) for source in listed]
    given_names = [name for name, _ in named]
    dst, *files = bind_urls(
        dst, *(f for _, f in named), storage_options=storage_options, cache_dir=cache_dir
    )
    check_share_state(share_state)
    merged = Contents()
    with atomic_output(dst, files) as out, ExitStack() as readers:
        opened = [readers.enter_context(Reader(f, limits, Trust(trust))) for f in files]
        refuse_replacing_other(dst, files)
        needs = (trust_needed(reader, reader.program_names) for reader in opened)
        with Trust(trust).refusing_all(lambda: ChainMap(*needs)):
            read = [read_contents(reader, examples=not strip) for reader in opened]
        for given, f, reader, contents in zip(given_names, files, opened, read, strict=True):
            name = _stem(f) if given is None else given
            names = _new_names(reader.select(None), name, is_given=given is not None)
            _add_models(merged.programs, contents.programs, names, reader.label)
            _add_models(merged.builds, contents.builds, names, reader.label)
            merged.recordings += renamed(contents.recordings, names)
            _add_files(merged, contents, f"{name}/" if prefix_extras else "", reader.label)
        refuse_mixed_ranks(merged.programs, merged.builds)
        _settle_state(merged, share_state)
        merged.has_plan = any(one.has_plan for one in read) if cpp is None else cpp
        merged.has_digest = any(one.has_digest for one in read) if digest is None else digest
        write_contents(merged, out, target=target, strip=strip, progress=progress)


def _refuse_parting(reader: Reader, contents: Contents) -> None:
    """Refuse to keep only some of the models that share state, or that look as if they do."""
    kept = {*contents.programs, *contents.builds}
    groups = [*reader.sharing_groups()]
    if not reader.records_all_sharing:
        with suppress(Pt2Error):  # A fault in another model is no reason to refuse these.
            found = find_lookalikes(*reader.joined(reader.select(None), {}))
            groups += [one.models for one in found]
    for taken, left in parted_groups(groups, kept):
        raise Pt2Error(
            f"{reader.label}: {quote(taken)} may share state with {quote(left, 400)}.",
            Remedy("Keep them all, or pass {share_state} to part it.", share_state=False),
        )


def _settle_state(contents: Contents, share_state: bool | None) -> None:
    if share_state is not None:
        settle_lookalikes(contents.programs, contents.builds, share_state=share_state)
        contents.check_again()


def _device_rule(device: DeviceArgument) -> DeviceRule:
    if isinstance(device, Mapping):
        return {
            device_text(device_for_weights(old)): device_for_weights(new)
            for old, new in device.items()
        }
    return None if device is None else device_for_weights(device)


def _warn_of_slips(rule: DeviceRule, devices: DeviceMap, label: str) -> None:
    """Warn of a device that looks misspelt. It is no error, as a backend may have any name."""
    for kind in sorted({device.type for device in devices.chosen.values()} - _KINDS):
        if all(saved.type != kind for saved in devices.used):
            warn(f"torch has no device {quote(kind)}, unless a package adds it when it is loaded.")
    if isinstance(rule, Mapping) and all(old == new for old, new in devices.chosen.items()):
        used = sorted(map(device_text, devices.used))
        warn(f"{label}: nothing is moved, since its programs are on {quote(used)}.")


def _drop_builds(contents: Contents, label: str) -> None:
    if alone := [name for name in contents.builds if name not in contents.programs]:
        raise Pt2Error(
            f"{label}: has only compiled code for {quote(alone)}, so nothing would be left of it.",
            Remedy("Name the others with {models}.", models=None) if contents.programs else "",
        )
    contents.builds = {}


def _move(contents: Contents, devices: DeviceMap, label: str) -> None:
    devices.used.update(*(checked.usage.devices for checked in contents.programs.values()))
    for name, build in contents.builds.items():
        if (moved := devices(Device(kind := build.origin.device or "cpu"))).type != kind:
            raise UnsupportedError(
                f"{label}: the build {quote(name)} is compiled for {kind}, not for {moved.type}.",
                Remedy("Pass {drop_builds}, and compile it again.", drop_builds=True),
            )
    move_programs(contents.programs.values(), devices)
    contents.check_again()


def _stem(f: File) -> str:
    if (path := path_of(f, "read")) is None:
        return paths.DEFAULT_MODEL
    path = label_of(path) if is_url(path) else os.path.abspath(path)
    return os.path.splitext(os.path.basename(path))[0]


def _new_names(names: list[str], new: str, is_given: bool) -> dict[str, str]:
    if len(names) == 1 and (is_given or names[0] == paths.DEFAULT_MODEL):
        return {names[0]: new}
    return {name: f"{new}.{name}" if is_given else name for name in names}


def _add_models(
    merged: dict[str, T], models: dict[str, T], names: dict[str, str], label: str
) -> None:
    for name, model in models.items():
        if names[name] in merged:
            raise Pt2Error(
                f"{label}: an earlier archive also gives a model named {quote(names[name])}.",
                Remedy("Give each its own name with {sources}.", sources=None),
            )
        merged[names[name]] = model


def _add_files(merged: Contents, contents: Contents, prefix: str, label: str) -> None:
    in_folders = Remedy("Pass {prefix_extras} to give each archive a folder.", prefix_extras=True)
    for name, value in contents.extra_files.items():
        # repr() tells 1 from True and 1.0.
        if repr(merged.extra_files.setdefault(prefix + name, value)) != repr(value):
            raise Pt2Error(
                f"{label}: its extra file {quote(name)} differs from that of an earlier archive.",
                in_folders,
            )
    for name, payload in contents.others.items():
        has_own_place = name.startswith((paths.EXECUTORCH, paths.LIBRARIES))
        first = merged.others.setdefault(name if has_own_place else prefix + name, payload)
        if first is not payload and not same_bytes(first, payload):
            raise Pt2Error(
                f"{label}: {quote(name)} differs from that of an earlier archive.",
                "Package one of them under another name." if has_own_place else in_folders,
            )
