"""Each rank's module from an archive of all ranks. No rank waits for another to load."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pt2kit.archive.paths import DEFAULT_MODEL, of_rank, split_rank
from pt2kit.archive.reader import Reader
from pt2kit.container import File
from pt2kit.container.urls import CacheDir, StorageOptions
from pt2kit.distributed.groups import CollectiveTrust, Team
from pt2kit.errors import Pt2Error, RankError, Remedy, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress, TrustArgument
from pt2kit.objects.devices import MapLocation
from pt2kit.objects.loading import Loading, LoadOptions, RunnerOptions
from pt2kit.runtime.loader import modules_of
from pt2kit.runtime.module import ProgramModule
from pt2kit.runtime.registry import wanted_by

if TYPE_CHECKING:
    import torch
    from torch.distributed import DeviceMesh, ProcessGroup

    from pt2kit.container.pinning import SignatureBundle
    from pt2kit.runtime.session import Session


def load_module(
    f: File,
    runtime: str = "python",
    *,
    mesh: DeviceMesh | ProcessGroup | None = None,
    model: str | None = None,
    share_state: bool | None = None,
    device: str | torch.device | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> ProgramModule:
    """Load this rank's module, and read only its own bytes.

    No rank waits for another, so a load may fail on one alone. The first call checks that all have
    loaded one version. Two calls at once on one group raise a `RankError`, as does every later one.
    The functional collectives need no `trust` here. Each program names the device of its rank, so
    pass `map_location` if this rank's is another.

    To run builds, have each rank compile what ``pt2kit.load`` gives for its ``model.rank0``,
    ``model.rank1`` and so on, and `merge` the packages under those names. A build needs the world
    and the groups that it was compiled in.

    Args:
        mesh: A ``DeviceMesh`` or a ``ProcessGroup`` of the ranks that run the model together, with
            the size and shape that it was saved on. By default, all ranks. With ``mesh["tp"]``,
            four processes serve two copies of an archive of two ranks.
        model: Which program, if each rank saved several.

    `pt2kit.load_module` describes the other options.
    """
    options = LoadOptions.among(locals())
    team = Team(mesh, trust)
    loading = Loading(f, options)
    with loading.reader as reader, options.worded_as_given():
        held = _models_of(reader, team)
        if model is None and len(held) > 1 and DEFAULT_MODEL not in held:
            remedy = Remedy("Pass {model} with one of {}.", quote(held, 1000), model=None)
            raise Pt2Error(f"{reader.label}: holds several programs for each rank.", remedy)
        name = model
        if name is None:
            name = DEFAULT_MODEL if len(held) > 1 else held[0]
        return _modules(loading, team, held, [name], runtime, share_state)[name]


def load_modules(
    f: File,
    runtime: str = "python",
    *,
    mesh: DeviceMesh | ProcessGroup | None = None,
    model: str | Collection[str] | None = None,
    share_state: bool | None = None,
    device: str | torch.device | None = None,
    map_location: MapLocation = None,
    mmap: bool = False,
    prefetch: bool = False,
    verify: bool = True,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    trust: TrustArgument = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Session:
    """Load this rank's modules as a `Session`, with their weights and state shared.

    `pt2kit.distributed.load_module` describes the other options.
    """
    from pt2kit.runtime.session import first_session

    options = LoadOptions.among(locals())
    team = Team(mesh, trust)
    loading = Loading(f, options)
    with loading.reader as reader, options.worded_as_given():
        held = _models_of(reader, team)
        names = [model] if isinstance(model, str) else list(model or held)
        return first_session(_modules(loading, team, held, names, runtime, share_state))


def _models_of(reader: Reader, team: Team) -> list[str]:
    found = list(filter(None, map(split_rank, reader.program_names)))
    if not found:
        problem = f"{reader.label}: is not an archive of several ranks."
        raise RankError(
            problem,
            "Load it with pt2kit.load_module, or shard its weights with "
            "pt2kit.distributed.StorageReader. To merge the ranks' own files, name them "
            "model.rank0, model.rank1 and so on.",
        )
    if (size := max(rank for _, rank in found) + 1) != team.size:
        saved = reader.trusting().program(of_rank(*found[0]), samples=False).ranks
        if saved is not None and saved.world_size > size:
            problem = f"{reader.label}: has only {size} of its {saved.world_size} ranks' programs."
            raise RankError(problem, "Merge all of them, or save again.")
        raise RankError(
            f"{reader.label}: holds the programs of {size} ranks, and is loaded on {team.size}.",
            f"Run it on {size}, or pass a mesh of that many. For another number, reshard its "
            "weights with pt2kit.distributed.StorageReader and export again.",
        )
    if not (own := [name for name, rank in found if rank == team.rank]):
        raise RankError(f"{reader.label}: has no program for rank {team.rank}.", "Save it again.")
    return own


def _modules(
    loading: Loading,
    team: Team,
    held: list[str],
    names: list[str],
    runtime: str,
    share_state: bool | None,
) -> dict[str, Any]:
    reader = loading.reader
    reader.trust = CollectiveTrust(loading.options.trust)
    for name in (name for name in names if name not in held):
        remedy = Remedy("Pass {model} with one of {}.", quote(held, 1000), model=None)
        raise Pt2Error(f"{reader.label}: holds no program {quote(name)}.", remedy)
    stored = reader.select(
        [of_rank(name, team.rank) for name in dict.fromkeys(names)], wanted_by(runtime)
    )
    modules = modules_of(
        loading, stored, runtime, RunnerOptions(), team.adopt, share_state=share_state
    )
    return dict(zip(dict.fromkeys(names), modules.values(), strict=True))
