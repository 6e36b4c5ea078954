"""Everything in an archive as checked records, to be changed and written again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.examples import only_of, read_recordings
from pt2kit.archive.foreign import foreign_members, refuse_taken_name
from pt2kit.archive.reader import Reader
from pt2kit.archive.writer import Writer
from pt2kit.checks import Checked, check_model
from pt2kit.container import Payload, Zip
from pt2kit.container.zip_index import sealed_digest
from pt2kit.errors import UnsupportedError, warn
from pt2kit.limits import TRUST_ALL, Progress
from pt2kit.schema.examples import Recording
from pt2kit.schema.model import strip as strip_model
from pt2kit.syntax.stack_traces import shorten_paths
from pt2kit.tools.ranks.versions import keep_versions
from pt2kit.versions.releases import OLDEST_RAW, default_target, find_release

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild


class Contents(msgspec.Struct):
    """All that an archive holds. Tensor data stays in the source, which must stay open."""

    programs: dict[str, Checked] = {}
    builds: dict[str, CheckedBuild] = {}
    extra_files: dict[str, Any] = {}
    #: By member name: ExecuTorch's files and those of other tools, which are carried along unread.
    others: dict[str, Payload] = {}
    recordings: list[Recording] = []
    #: Whether to write a plan for C++. It is always made anew.
    has_plan: bool = False
    #: Whether the file ends in its own digest.
    has_digest: bool = False

    def check_again(self) -> None:
        """Check the programs again after they were edited."""
        for name, checked in self.programs.items():
            self.programs[name] = check_model(
                checked.model, checked.limits, TRUST_ALL, checked.schemas
            )


def read_contents(
    reader: Reader, models: Iterable[str] | str | None = None, *, examples: bool = True
) -> Contents:
    """Read and check an archive. `models` picks programs and builds by name."""
    names = reader.select(models)
    with reader.trust.refusing_all(lambda: trust_needed(reader, names)):
        programs = {name: reader.program(name) for name in names if name in reader.program_names}
    contents = Contents(
        programs,
        # A build is copied as it is. Whoever loads it trusts its native code, and so all of it.
        {name: reader.build(name, TRUST_ALL) for name in names if name in reader.build_files},
        reader.extra_files(),
        dict(foreign_members(reader.directory)),
        read_recordings(reader) if examples else [],
        bool(programs) and paths.PLAN in reader.directory.members,
        sealed_digest(reader.container.source) is not None,
    )
    reader.join(contents.programs, contents.builds)
    keep_versions(reader, contents.programs, contents.builds)
    return contents


def trust_needed(reader: Reader, names: Iterable[str]) -> dict[str, tuple[str, str]]:
    programs = reader.survey(names, samples=True)
    return {item: need for checked in programs for item, need in checked.usage.trust.items()}


def write_contents(
    contents: Contents,
    out: IO[bytes],
    *,
    target: str | None = None,
    strip: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write an archive, with the programs and builds under their keys in `contents`."""
    for checked in contents.programs.values():
        shorten_paths(checked.graph)
    if strip:
        for checked in contents.programs.values():
            strip_model(checked.model)
        contents.check_again()
    contents.recordings = only_of(contents.recordings, {**contents.programs, **contents.builds})
    programs = [checked.model.program for checked in contents.programs.values()]
    has_executorch = any(name.startswith(paths.EXECUTORCH) for name in contents.others)
    needs_folders = bool(programs[1:] or contents.builds or has_executorch)
    release = default_target(programs, needs_folders) if target is None else find_release(target)
    try:
        writer = _planned(contents, Writer(release, is_explicit=target is not None))
    except UnsupportedError:
        if target is not None or release.layout == "raw":
            raise
        # An old release may have written what it cannot read back.
        writer = _planned(contents, Writer(OLDEST_RAW, is_explicit=False))
        warn(f"The result is for torch {OLDEST_RAW.name}, since {release.name} cannot read it.")
    if contents.has_plan:
        writer.add_plan()
    Zip(writer.members(), digest=contents.has_digest).write(out, progress)


def _planned(contents: Contents, writer: Writer) -> Writer:
    writer.add_extra_files(contents.extra_files)
    for name, payload in contents.others.items():
        refuse_taken_name(name, is_flat=writer.is_flat)
        writer.add_file(name, payload)
    writer.add_models(contents.programs, contents.builds)
    writer.add_recordings(contents.recordings)
    return writer
