"""An archive's weights as a safetensors checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from pt2kit.archive.reader import Reader
from pt2kit.container import File
from pt2kit.container.identity import refuse_overwriting
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits, Progress
from pt2kit.schema.values import Tensor
from pt2kit.tools.rewrite.contents import Contents, read_contents
from pt2kit.tools.weights.by_name import common_weight, unplain_reason, weights_by_name
from pt2kit.tools.weights.leftovers import find_leftovers
from pt2kit.tools.weights.safetensors import MARK, plan_checkpoint, unfit_reason, write_checkpoint
from pt2kit.tools.weights.shards import shards_in


def export_weights(
    src: File,
    dst: File,
    *,
    model: str | None = None,
    prefix: str = "",
    exclude: Collection[str] = (),
    constants: bool = False,
    untie: bool = False,
    shard_bytes: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write an archive's parameters and buffers as safetensors. It needs no torch.

    A tensor subclass goes out as its inner tensors. One rank's shard is refused, and so is a build
    whose weights are only inside its code.

    The file, the shards and the index of an earlier export to `dst` are removed once the new ones
    are written, so the two sets are never mixed. A kill in that moment may leave some shards
    without an index. Any other file under one of the new names is an error, and over HTTP so is a
    change between one file and shards.

    Args:
        dst: A file, or a folder for ``model.safetensors``. The name of a new folder ends in ``/``.
        model: Only this program or build. By default all, and two weights of one name must be
            equal.
        prefix: What to take off the front of the names, such as ``"model."``.
        exclude: Glob patterns of weights to leave out.
        constants: Add constants and non-persistent buffers.
        untie: Write a tied weight under each of its names. Otherwise it is written under the first,
            and the file's metadata maps the others to that.
        shard_bytes: Split into shards of at most this size, with an index.
    """
    if shard_bytes is not None and (type(shard_bytes) is not int or shard_bytes < 0):
        raise ValueError(f"shard_bytes must be a number of bytes, not {quote(shard_bytes)}")
    src, dst = bind_urls(src, dst, storage_options=storage_options, cache_dir=cache_dir)
    refuse_overwriting(dst, src)
    patterns = [exclude] if isinstance(exclude, str) else exclude
    with Reader(src, limits, TRUST_ALL) as reader:
        contents = read_contents(reader, model)
        _refuse_weights_in_code(contents, reader.label)
        shards = shards_in(contents)
        weights = weights_by_name(contents)
        for pattern in (p for p in patterns if not any(fnmatchcase(name, p) for name in weights)):
            warn(f"{reader.label}: no weight matches {quote(pattern)}, so it excludes nothing.")
        tensors: dict[str, Tensor] = {}
        tied: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name, namesakes in weights.items():
            is_excluded = any(fnmatchcase(name, pattern) for pattern in patterns)
            if is_excluded or not (constants or any(weight.is_state for weight in namesakes)):
                continue
            if name in shards:
                raise UnsupportedError(
                    f"{reader.label}: {quote(name)} is one rank's shard, not the whole weight.",
                    "Read whole weights with pt2kit.distributed.StorageReader.",
                )
            value = common_weight(namesakes, reader.label).value
            if reason := unplain_reason(value) or unfit_reason(value):
                raise UnsupportedError(
                    f"{reader.label}: cannot export {quote(name)}, since {reason}.",
                    Remedy("Leave it out with {exclude}.", exclude=[name]),
                )
            short = name.removeprefix(prefix)
            if short in tensors or short in tied:
                problem = f"Without the prefix, two weights are named {quote(short)}."
                raise Pt2Error(problem, Remedy("Choose another {prefix}.", prefix=None))
            first = first_names.setdefault(value.view, short)
            if first == short or untie or not value.numel:
                tensors[short] = value
            else:
                tied[short] = first
        if patterns and not tensors:
            problem = f"{reader.label}: no weight is left to export."
            raise Pt2Error(problem, Remedy("Check {exclude}.", exclude=None))
        checkpoint = plan_checkpoint(dst, tensors, shard_bytes)
        for file in checkpoint.files:
            refuse_overwriting(file, src)
        leftovers = find_leftovers(checkpoint, limits)
        if leftovers.must_go_first:
            write_checkpoint(checkpoint, tied | MARK, progress, make_room=leftovers.remove)
        else:
            write_checkpoint(checkpoint, tied | MARK, progress)
            leftovers.remove()


def _refuse_weights_in_code(contents: Contents, label: str) -> None:
    for name, build in contents.builds.items():
        if build.weights or name in contents.programs:
            continue
        problem = f"{label}: the build {quote(name)} lists no weights"
        if not contents.programs:
            raise UnsupportedError(f"{problem}.", "Export them from its exported program.")
        if build.code is None or build.code.constants:
            raise UnsupportedError(
                f"{problem}, so those that it uses would be left out.",
                Remedy("Choose a program with {model}.", model=None),
            )
