"""The programs of all ranks as one archive, which rank 0 writes as it reads from the others."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch.distributed as dist
from msgspec.structs import replace
from torch.export import ExportedProgram

from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.archive.paths import of_rank
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.compat.process_groups import has_process_group
from pt2kit.container import File, Zip, atomic_output
from pt2kit.container.sources import Source
from pt2kit.container.urls import StorageOptions, bind_urls
from pt2kit.distributed.lowering import on_local_shards
from pt2kit.distributed.relay import PeerSource, gathered, host_group, serve, together
from pt2kit.errors import RankError, quote
from pt2kit.fx.encode.program import ProgramEncoder
from pt2kit.fx.saving import new_writer, programs_by_name
from pt2kit.limits import TRUST_ALL, UNLIMITED, Progress, check_progress_argument, within_stack
from pt2kit.schema.program import RankVersion
from pt2kit.tools.ranks.digests import Replica, digest_of, replicas_of
from pt2kit.tools.ranks.versions import own_version, refuse_unequal_replicas
from pt2kit.tools.rewrite.contents import Contents, read_contents, write_contents


def save(
    ep: ExportedProgram | Mapping[str, ExportedProgram],
    f: File,
    *,
    extra_files: Mapping[str, Any] | None = None,
    strip: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write the program of each rank as one archive. Every rank calls it.

    DTensor weights become this rank's plain shards, and equal weights are stored once. Only rank 0
    uses `f`, `extra_files` and `progress`. It returns on all ranks when the archive is whole, and
    raises on all if it fails on any. The ranks wait for up to a day, whatever your group's timeout
    is. A replicated DTensor that differs between the ranks is a `RankError`.

    Args:
        ep: This rank's program, or a dict of them by name. It must take and return plain tensors,
            and should not be decomposed beforehand, which loses the places of its shards.

    `pt2kit.save` describes the other options.
    """
    if not has_process_group():
        remedy = "Call torch.distributed.init_process_group first, or use pt2kit.save."
        raise RankError("There is no process group.", remedy)
    with host_group() as group:
        with together(group):
            (f,) = bind_urls(f, storage_options=storage_options)
            check_progress_argument(progress)
            programs = _own_programs(ep, strip)
            report = {
                name: _Report(version=own_version(checked), replicas=replicas_of(checked))
                for name, checked in programs.items()
            }
        _join_versions(programs, gathered(report, group))
        with together(group):
            own = _own_archive(programs, extra_files if dist.get_rank() == 0 else None)
        sizes = gathered(own.size, group)
        with together(group), ExitStack() as stack:
            if dist.get_rank() == 0:
                peers = (PeerSource(rank, size, group) for rank, size in enumerate(sizes) if rank)
                _write([own, *(stack.enter_context(closing(peer)) for peer in peers)], f, progress)
            else:
                serve(own, group)


def _own_programs(programs: object, strip: bool) -> dict[str, Checked]:
    """Encode this rank's programs, by the names that the caller gave them."""
    if not (live := programs_by_name(programs)):
        raise TypeError(f"ep must be an ExportedProgram or a dict of them, not {quote(programs)}")
    encoder = ProgramEncoder()
    checked = {}
    with within_stack("The archive"):
        for name, program in live.items():
            program = on_local_shards(program, f"Program {quote(name)}")
            stored = of_rank(name, dist.get_rank())
            checked[name] = encoder.encode(stored, program, strip=strip, is_of_rank=True)
            refuse_process_indices(checked[name])
    return checked


class _Report(NamedTuple):
    """What a rank tells the others of one of its programs."""

    version: RankVersion
    replicas: dict[Replica, str]


def _join_versions(programs: dict[str, Checked], reports: list[dict[str, _Report]]) -> None:
    """Give this rank's `programs` the digest of all ranks', unless those cannot be one model."""
    names = sorted(reports[0])
    for rank, others in enumerate(reports):
        if sorted(others) != names:
            raise RankError(
                f"Rank 0 saves {quote(names)}, and rank {rank} saves {quote(sorted(others))}.",
                "Give them the same names on every rank.",
            )
    for name in names:
        refuse_unequal_replicas(
            {of_rank(name, rank): one[name].replicas for rank, one in enumerate(reports)}
        )
    model = digest_of([[one[name].version for one in reports] for name in names])
    for name, checked in programs.items():
        assert checked.ranks is not None  # It was encoded as a rank's.
        checked.ranks.version = replace(reports[dist.get_rank()][name].version, model=model)


def _own_archive(programs: dict[str, Checked], extra_files: object) -> Source:
    """Plan this rank's archive as a source, which reads from the tensors' own memory."""
    writer = new_writer(None, extra_files)
    writer.warn = lambda _: None  # Writing the whole archive says it again.
    with within_stack("The archive"):
        writer.add_models({checked.model.name: checked for checked in programs.values()})
    return Zip(writer.members()).preview(f"Rank {dist.get_rank()}")


def _write(sources: list[Source], f: File, progress: Progress | None) -> None:
    refuse_replacing_other(f)
    merged = Contents()
    for source in sources:
        contents = read_contents(Reader(source, UNLIMITED, TRUST_ALL, verify=False))
        merged.programs |= contents.programs
        merged.extra_files |= contents.extra_files
    with atomic_output(f) as out:
        write_contents(merged, out, progress=progress)
