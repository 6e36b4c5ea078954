"""`convert`, of an archive or of a TorchScript file. Only the second needs torch."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.container import File
from pt2kit.container.identity import refuse_overwriting
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument
from pt2kit.tools.precision.shrinking import Measured, PrecisionReport, shrinking_for
from pt2kit.tools.rewrite.archives import DeviceArgument, convert_archive

if TYPE_CHECKING:
    from pt2kit.archive.reader import Reader
    from pt2kit.tools.precision.record import Precision
    from pt2kit.tools.rewrite.contents import Contents
    from pt2kit.torchscript.calls import DynamicArgument, InputsArgument


def convert(
    src: File,
    dst: File,
    *,
    inputs: InputsArgument | None = None,
    dynamic: DynamicArgument = None,
    precision: Precision | None = None,
    keep: Collection[str] = (),
    max_error: float | None = None,
    target: str | None = None,
    models: Collection[str] | None = None,
    strip: bool = False,
    device: DeviceArgument = None,
    drop_unused: bool = False,
    drop_builds: bool = False,
    cpp: bool | None = None,
    digest: bool | None = None,
    share_state: bool | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> PrecisionReport | None:
    """Write the archive `src` again as `dst`, which may be the same path. It needs no torch.

    With `inputs`, `src` is a TorchScript file, which torch loads and runs. With `precision`, torch
    runs the result to measure its error, and a report is returned.

    Args:
        inputs: Calls of the script, each a tuple of arguments, a dict of keywords or an `Example`
            whose ``model`` names a method. Or a dict of such lists by method. Sizes and integers
            that differ between the calls are dynamic.
        dynamic: More dimensions that are dynamic, by the name of their input.
        precision: How to store the layers' weights: ``bfloat16``, ``int8``, ``int4``, or
            ``int8-dynamic``, which also rounds the inputs of linear layers.
        keep: Names or glob patterns of the layers and weights that stay as they are.
        max_error: The relative error of an output past which the result is refused. By default it
            suits the precision. Infinity also accepts a result that cannot be run here.
        target: The torch release that must read `dst`. By default it is the one that wrote
            `src`, or 2.9 if that is older than 2.6.
        models: The names of the programs and compiled builds to keep. By default, all.
        strip: Leave out stack traces, recorded examples and the values of the sample inputs.
        device: Where the programs are to run: a device, or a dict from saved devices to new
            ones. It moves what ``map_location`` would, and this machine need not have the device.
        drop_unused: Leave out the weights that a program never reads.
        drop_builds: Leave out the compiled builds, which cannot move to another device.
        cpp: Whether `dst` has the plan that lets C and C++ run it. By default, if `src` has one
            or is a TorchScript file.
        digest: Whether `dst` ends in its own SHA-256, for caches. By default, if `src` does.
        share_state: Whether state that looks shared is, where `src` does not say. `dst` then
            does. `load_modules` describes it. False also lets `models` part shared state.
    """
    src, dst = bind_urls(src, dst, storage_options=storage_options, cache_dir=cache_dir)
    if inputs is None and dynamic is not None:
        raise ValueError("dynamic is for a TorchScript file, and needs inputs")
    shrinking = shrinking_for(precision, keep, max_error, _measure)
    with ExitStack() as stack:
        if inputs is not None:
            from pt2kit.torchscript.converting import convert_script

            refuse_overwriting(dst, src, "the TorchScript file")
            refuse_replacing_other(dst)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            src = convert_script(src, folder, inputs, dynamic, limits)
            cpp = cpp is not False
        convert_archive(
            src,
            dst,
            target=target,
            models=models,
            strip=strip,
            device=device,
            drop_unused=drop_unused,
            drop_builds=drop_builds,
            cpp=cpp,
            digest=digest,
            share_state=share_state,
            shrinking=shrinking,
            trust=trust,
            limits=limits,
            progress=progress,
        )
    return None if shrinking is None else shrinking.report


def _measure(reader: Reader, contents: Contents, max_error: float) -> Measured | None:
    try:
        from pt2kit.replay.precision import measure
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        if math.isinf(max_error):
            return None
        remedy = Remedy("Install it, or pass {max_error} to do without.", max_error=math.inf)
        raise UnsupportedError("Measuring the error of a precision needs torch.", remedy) from error
    return measure(reader, contents, max_error)
