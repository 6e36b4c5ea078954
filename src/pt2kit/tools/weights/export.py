"""An archive's weights as a safetensors checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from pt2kit.archive.reader import Reader
from pt2kit.container import File
from pt2kit.errors import Pt2Error, UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress
from pt2kit.schema.values import Tensor
from pt2kit.tools.rewrite.convert import read_contents
from pt2kit.tools.verify.requirements import NotedTrust
from pt2kit.tools.weights.by_name import the_one, unplain_reason, view_of, weights_by_name
from pt2kit.tools.weights.safetensors import unfit_reason, write_checkpoint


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
) -> None:
    """A tied weight is written under its first name, and the metadata maps the others to that."""
    with Reader(src, limits=limits) as reader:
        contents = read_contents(reader, NotedTrust(), None if model is None else [model])
        for name, build in contents.builds.items():
            if not build.weights and name not in contents.programs:
                problem = f"{reader.label}: the build {quote(name)} lists no weights"
                if not contents.programs:
                    raise UnsupportedError(f"{problem}. Export them from its exported program.")
                warn(f"{problem}, so any that are inside its code are left out.")
        tensors: dict[str, Tensor] = {}
        tied: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name, namesakes in weights_by_name(contents).items():
            is_excluded = any(fnmatchcase(name, pattern) for pattern in exclude)
            if is_excluded or not (constants or any(weight.is_state for weight in namesakes)):
                continue
            value = the_one(namesakes, reader.label).value
            if reason := unplain_reason(value) or unfit_reason(value):
                raise UnsupportedError(
                    f"{reader.label}: cannot export {quote(name)}, since {reason}. "
                    "Leave it out with --exclude."
                )
            short = name.removeprefix(prefix)
            if short in tensors or short in tied:
                raise Pt2Error(f"Without the prefix, two weights are named {quote(short)}.")
            first = first_names.setdefault(view_of(value), short)
            if first == short or untie or not value.numel:
                tensors[short] = value
            else:
                tied[short] = first
        write_checkpoint(dst, tensors, tied, shard_bytes=shard_bytes, progress=progress)
