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
    """Return a cache key: ``pt2kit-1:`` and the SHA-256 of the `canonical_form`.

    It is the same in every process, and in every release of pt2kit that gives that prefix. It
    covers the graph, the ranges and guards, the structure of inputs and outputs, and the names,
    dtypes, shapes and devices of inputs and weights, with the inputs' strides. It ignores the names
    of nodes and symbols, metadata, sample inputs, extra files, the format, and the weights' strides
    and ties.

    A tensor subclass counts by its attributes, so a file that does not record them has another key
    than its program. A raw Triton kernel gives a key that matches no other, with a warning.

    Args:
        program_or_file: An ``ExportedProgram``, or the file of an archive.
        weights: Also cover the values of the weights and constants, which reads them all.
    """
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
    """Return the signature, ranges, guards, weight shapes and graph of a program, as text.

    It is the same for a program and its file, however symbols and nodes are named.

    `fingerprint` describes the other options.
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
