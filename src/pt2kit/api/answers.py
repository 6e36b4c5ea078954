"""Recording an archive's answers, checking them, and finding where two archives diverge."""

from __future__ import annotations

from pt2kit.container import File
from pt2kit.container.pinning import SignatureBundle
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import with_parameter_renamed
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument, check_progress_argument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import REPLAY_MMAP, Loading, LoadOptions
from pt2kit.replay.checking import CheckReport, check_archive
from pt2kit.replay.comparing import Comparison, compare_files
from pt2kit.replay.distance import Tolerances, TolerancesArgument
from pt2kit.replay.examples import ExamplesArgument


def record(
    src: File,
    dst: File,
    examples: ExamplesArgument = None,
    *,
    model: str | None = None,
    replace: bool = False,
    runtime: str = "python",
    device: MapLocation = None,
    ignore_machine: bool = False,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write an archive again with calls and their answers recorded. No other member changes.

    The calls run in order from the saved state, without gradients or autocast. They leave torch's
    random generators as they were, and no other thread should draw from those meanwhile.

    Args:
        examples: Calls to add, as for `save`. By default the answers of those that are there are
            recorded again, and a model that has none gets its sample inputs.
        model: Only this model. It is also that of each call which names none.
        replace: Drop the examples that are there.

    `check` describes the other options.
    """
    from pt2kit.replay.recording import record_archive

    src, dst, examples = bind_urls(
        src, dst, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    check_progress_argument(progress)
    with with_parameter_renamed("map_location", "device"):
        record_archive(
            src,
            dst,
            examples,
            model=model,
            is_replacing=replace,
            runtime=runtime,
            device=device,
            ignore_machine=ignore_machine,
            trust=trust,
            limits=limits,
            progress=progress,
        )


def check(
    f: File,
    *,
    model: str | None = None,
    runtime: str = "python",
    device: MapLocation = None,
    tolerances: TolerancesArgument = None,
    ignore_machine: bool = False,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> CheckReport:
    """Run an archive on its recorded examples, and report whether it gives their answers.

    It fails if an output, an input that the call wrote to, or the state after a call differs. It
    also fails if the outputs have other keys, fields or nesting, if a call raises, or if nothing is
    recorded. The order of keys does not count, and a list stands for a tuple. Of a large change to
    the state, the record has only some elements and the means of blocks.

    An element passes if it is within ``atol + rtol * |recorded|``, and a NaN only where one was
    recorded. The [default ``rtol``](releasing.md#check) depends on the dtype. A sum that cancels
    keeps the rounding of its terms, so by default each element gets an ``atol`` of its own:

    - It is 64 times the typical difference in the element's row and column, and at most ``2 *
      rtol`` times their typical magnitude. Elements that agree exactly have no say.
    - Values far below all the large ones, as scores are beside pixels, are held to their own
      magnitude. One small value alone cannot be told from a sum that cancelled, so record several
      rows of such an output.
    - A part that is all rounding may be off by what the others are allowed, up to ``rtol`` itself.

    A model that draws random numbers passes only where a seed gives the same numbers, which for a
    build takes the compiler's option ``fallback_random``.

    Args:
        model: Only this model's outputs and state.
        device: Where to run, as with ``map_location``.
        tolerances: ``rtol`` or ``(rtol, atol)`` for every floating-point dtype, or a dict of them
            by dtype. They also take the place of the error that a smaller precision has recorded.
        progress: Called with the calls made so far and the total.

    `load_module` describes the other options.
    """
    allowed = Tolerances(tolerances)
    check_progress_argument(progress)
    options = LoadOptions(
        map_location=device,
        mmap=REPLAY_MMAP,
        sha256=sha256,
        signature=signature,
        trust=trust,
        limits=limits,
        storage_options=storage_options,
        cache_dir=cache_dir,
    )
    with with_parameter_renamed("map_location", "device"):
        loading = Loading(f, options)
        with loading.reader:
            return check_archive(loading, model, runtime, allowed, ignore_machine, progress)


def compare(
    a: File,
    b: File | None = None,
    *,
    examples: ExamplesArgument = None,
    model: str | tuple[str, str] | None = None,
    runtime: str | tuple[str, str] = "python",
    device: MapLocation | tuple[MapLocation, MapLocation] = None,
    tolerances: TolerancesArgument = None,
    page: File | None = None,
    ignore_machine: bool = False,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Comparison:
    """Run the archives `a` and `b`, or `a` twice, on the same inputs, and find where they diverge.

    Outputs and state are held to the rules of `check`. Unless `model` names one, it also fails if
    one side lacks a model, or if a model has no call and you gave no `examples`. Both sides must
    share their state alike. Each of `model`, `runtime` and `device` is one value, or a pair.

    They first diverge at the earliest node that adds more than the tolerance or takes a changed
    weight, or else at the one that adds most. With state, that may be in an earlier call than the
    one whose outputs differ. Where the graphs differ, values are matched by module path, torch
    function and call order, and a gross difference that later nodes undo is left out. A loop's body
    is compared in its first round, and a fused step of ``fast`` as its last node. A build, ``cpp``,
    and a program that runs through FX or uses ``jvp`` are compared only at their outputs.

    Args:
        examples: The calls, as for `save`. By default they are those that either archive has
            recorded, and the sample inputs of a model that has none.
        page: Where to write the graph page of `a`, coloured by error.
        progress: Called with the values compared so far and the total, which may grow.

    `check` describes the other options.
    """
    allowed = Tolerances(tolerances)
    check_progress_argument(progress)
    a, b, page, examples = bind_urls(
        a, b, page, examples, storage_options=storage_options, cache_dir=cache_dir
    )
    with with_parameter_renamed("map_location", "device"):
        return compare_files(
            a,
            b,
            examples,
            model=model,
            runtime=runtime,
            device=device,
            tolerances=allowed,
            page=page,
            ignore_machine=ignore_machine,
            trust=trust,
            limits=limits,
            progress=progress,
        )
