"""Cache keys for programs. Only a live program needs torch."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from pt2kit.archive.reader import Reader
from pt2kit.container import File
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits, within_stack
from pt2kit.tools.listing.canonical import key_of, text_for_key

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def fingerprint(
    program_or_file: ExportedProgram | File,
    *,
    weights: bool = False,
    model: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> str:
    """A cache key: a version prefix, then the SHA-256 of the `canonical_form`."""
    (program_or_file,) = bind_urls(
        program_or_file, storage_options=storage_options, cache_dir=cache_dir
    )
    return key_of(canonical_form(program_or_file, weights=weights, model=model, limits=limits))


def canonical_form(
    program_or_file: ExportedProgram | File,
    *,
    weights: bool = False,
    model: str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> str:
    """The signature, ranges, guards, weight shapes and graph of a program, as text.

    It is the same for a program and its file, however symbols and nodes are named.

    Args:
        weights: Also cover the values of the weights and constants, which reads them all.
        model: Which program, if the archive has several.
    """
    (program_or_file,) = bind_urls(
        program_or_file, storage_options=storage_options, cache_dir=cache_dir
    )
    is_path = isinstance(program_or_file, (str, bytes, os.PathLike))
    if is_path or hasattr(program_or_file, "read"):
        with Reader(program_or_file, limits, TRUST_ALL) as reader:
            return text_for_key(reader.program(reader.select_one(model), samples=False), weights)
    export = sys.modules.get("torch.export")
    if export is None or not isinstance(program_or_file, export.ExportedProgram):
        kind = type(program_or_file).__name__
        raise TypeError(f"Pass an ExportedProgram, a path, a URL or a binary file, not {kind}.")
    if model is not None:
        raise TypeError("model= picks a program from an archive. Leave it out for a program.")
    from pt2kit.fx.encode.program import ProgramEncoder

    with paused_gc(), within_stack("The program"):
        return text_for_key(ProgramEncoder().encode("model", program_or_file), weights)
