"""`open`, `Archive`, and the whole archive as one record for ``pt2kit inspect``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked, check_model
from pt2kit.container import File
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.schema.model import Model
from pt2kit.schema.values import tensors_in
from pt2kit.tools.inspect.summary import ProgramInfo, ValueInfo, inputs_of, summarise
from pt2kit.tools.listing.canonical import Canonical
from pt2kit.tools.listing.code import code_lines
from pt2kit.tools.rewrite.extra import ExtraInfo, list_extras
from pt2kit.tools.verify.requirements import NotedTrust

if TYPE_CHECKING:
    from pt2kit.archive.builds import Build


class BuildInfo(msgspec.Struct, frozen=True):
    """A compiled build, and what it runs on. What it does not record is None."""

    name: str
    bytes: int
    torch_version: str | None
    device: str | None
    platform: str | None
    machine: str | None
    instruction_set: str | None
    compute_capability: str | None
    needs_pt2kit: bool
    """Whether it shares its weights, which stock torch cannot load."""
    inputs: tuple[ValueInfo, ...] | None


class Archive:
    """An open archive. Each part is read when it is asked for, so keep it open until then."""

    def __init__(self, f: File, *, limits: Limits = DEFAULT_LIMITS) -> None:
        self._reader = Reader(f, limits=limits)

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pt2kit.Archive {self._reader.label}>"

    def close(self) -> None:
        self._reader.container.close()

    @property
    def models(self) -> list[str]:
        """The names of the exported programs."""
        return self._reader.model_names

    @property
    def members(self) -> dict[str, int]:
        """The size of each file below the archive's root folder."""
        return members_of(self._reader)

    @property
    def builds(self) -> list[BuildInfo]:
        return builds_of(self._reader)

    @property
    def extra_files(self) -> dict[str, Any]:
        """Each as it was saved: text, bytes or a JSON value."""
        return self._reader.extra_files()

    def program(self, model: str | None = None) -> ProgramInfo:
        """Describe a program. `model` names it if there are several."""
        return program_of(self._reader, self._reader.choose(model))


def open(f: File, *, limits: Limits = DEFAULT_LIMITS) -> Archive:
    """Open an archive of any torch release from a path, a binary file or an fsspec URL."""
    return Archive(f, limits=limits)


def read_only(reader: Reader, name: str | None) -> Checked:
    """A program for tools that run nothing, so that nothing in it needs trust."""
    with paused_gc():
        model = reader.model(reader.choose(name), samples=False)
        return check_model(model, reader.limits, NotedTrust())


def program_of(reader: Reader, name: str) -> ProgramInfo:
    trust = NotedTrust()
    with paused_gc():
        return summarise(check_model(reader.model(name), reader.limits, trust), trust.refused)


def members_of(reader: Reader) -> dict[str, int]:
    return {name: member.size for name, member in reader.directory.members.items()}


def call_of(reader: Reader, name: str, build: Build) -> Checked | None:
    """How a build is called, as a program without nodes. Stock torch does not record that."""
    if build.interface is None:
        return None
    model = Model(
        name, build.interface.signature, where=reader.directory.where(paths.BUILDS + name)
    )
    return check_model(model, reader.limits, NotedTrust())


def builds_of(reader: Reader) -> list[BuildInfo]:
    if not reader.builds:
        return []
    from pt2kit.archive.builds import read_builds

    return [
        BuildInfo(
            name=name,
            bytes=sum(member.size for member in reader.builds[name].values()),
            torch_version=build.origin.torch_version or None,
            device=build.origin.device or None,
            platform=build.origin.platform or None,
            machine=build.origin.machine or None,
            instruction_set=build.origin.vector_isa or None,
            compute_capability=build.origin.compute_capability or None,
            needs_pt2kit=build.shares_weights and bool(build.weights),
            inputs=None if (call := call_of(reader, name, build)) is None else inputs_of(call),
        )
        for name, build in read_builds(reader).items()
    ]


class Overview(msgspec.Struct, omit_defaults=True):
    file: str
    bytes: int
    programs: list[ProgramInfo]
    shared_bytes: int
    """What storing equal weights once for all programs saves."""
    builds: list[BuildInfo]
    extra_files: list[ExtraInfo]
    members: dict[str, int]
    code: dict[str, str] = {}
    canonical: dict[str, str] = {}


def overview_of(reader: Reader, model: str | None, *, code: bool, canonical: bool) -> Overview:
    builds = [build for build in builds_of(reader) if model in (None, build.name)]
    is_only_build = model is not None and builds and model not in reader.model_names
    names = reader.model_names if model is None else [] if is_only_build else [reader.choose(model)]
    size, extras = reader.container.size, list_extras(reader)
    found = Overview(reader.label, size, [], 0, builds, extras, members_of(reader))
    seen: set[object] = set()
    with paused_gc():
        for name in names:
            trust = NotedTrust()
            checked = check_model(reader.model(name), reader.limits, trust)
            found.programs.append(summarise(checked, trust.refused))
            tensors = (t for _, _, value in checked.model.entries() for t in tensors_in(value))
            payloads = {tensor.storage.data for tensor in tensors if tensor.storage}
            found.shared_bytes += sum(payload.size for payload in payloads if payload in seen)
            seen |= payloads
            if code:
                found.code[name] = "\n".join(code_lines(checked))
            if canonical:
                found.canonical[name] = Canonical(checked).text().removesuffix("\n")
    return found
