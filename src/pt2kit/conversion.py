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
    """Write an archive again for another precision, release or device, or make one of TorchScript.

    It needs no torch, except with `inputs` or `precision`. With `precision`, torch runs the result
    to measure its error, and a `PrecisionReport` is returned. The members that other tools added
    are carried over, but for hidden and ``.pt2`` files in an unpacked folder.

    With `inputs`, `src` is [a TorchScript file](torchscript.md), which torch loads and runs. If
    ``forward`` is the only method that is called, its program is named ``model``. An argument that
    no call gives keeps its default, and is no input. The weights of a frozen file become buffers
    named ``constant``, ``constant_1`` and so on. The script's code is converted in this way:

    - A test of ranks, flags, strings or fixed sizes keeps only the side that is taken, a loop of
      fixed length is unrolled, and ``print`` and warnings are dropped.
    - A ``raise`` or an ``assert`` fails the call with a ``RuntimeError`` that has its message.
    - A ``squeeze`` of a dynamic size fails the calls in which that is 1, unless its result only
      goes on to the outputs. A slice such as ``x[:2]`` or ``x[1:]`` fails those that are too short.
    - A loop that starts a list or changes a shape in its first round must run in every call.
    - An attribute that is assigned becomes state, which starts from the file's values. It may start
      as None or empty, and the state may take up to eight combinations of shapes.

    The archive must then give the script's answers, within the tolerances of `check`, on your calls
    and with each dynamic size at 1, at 2, past yours and past each bound that was assumed. If it
    only refuses some of those other sizes, a warning says which it needs. A bound above 1,024 and
    above eight times the given size is reported without being tried.

    Args:
        inputs: Calls of the script, each a tuple of arguments, a dict of keywords or an `Example`
            whose ``model`` names a method. Or a dict of such lists by method. Sizes and integers
            that differ between the calls are dynamic.
        dynamic: More dimensions that are dynamic, by the name of their input.
        precision: [How to store](precision.md) the layers' weights: ``bfloat16``, ``int8``,
            ``int4``, or ``int8-dynamic``, which also rounds the inputs of linear layers.
        keep: Names or glob patterns of the layers and weights that stay as they are.
        max_error: The relative error of an output past which the result is refused. The default
            [suits the precision](precision.md#how-much-it-costs). Infinity also accepts a result
            that cannot be run here.
        target: The torch release that must read the result. By default it is the one that wrote the
            source, or 2.9 if that is older than 2.6 or cannot read the result.
        models: The names of the programs and compiled builds to keep. By default, all.
        strip: Leave out stack traces, recorded examples and the values of the sample inputs.
        device: Where the programs are to run: a device, or a dict from saved devices to new ones.
            It moves what ``map_location`` would, and this machine need not have the device.
        drop_unused: Leave out the weights that a program never uses, also from its state dict.
        drop_builds: Leave out the compiled builds, which cannot move to another device.
        cpp: Whether `dst` has the plan that lets C and C++ run it. By default, if `src` has one or
            is a TorchScript file.
        digest: Whether `dst` ends in its own SHA-256, for caches. By default, if `src` does.
        share_state: Record whether state that looks shared is, where the source does not say, as a
            plan for C++ needs. `load_modules` describes it. False also lets `models` split it.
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
