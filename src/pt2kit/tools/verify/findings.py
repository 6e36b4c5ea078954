"""Every check that needs no torch, with all the findings instead of the first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Final, Literal

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.extra_files import decode_extra
from pt2kit.archive.layouts import raw
from pt2kit.archive.program_json import matches_digest
from pt2kit.archive.reader import Reader
from pt2kit.checks import check_model
from pt2kit.container import File, Member
from pt2kit.container.files import is_url, label_of, path_of
from pt2kit.errors import (
    LimitError,
    NotAnArchiveError,
    Pt2Error,
    UnsupportedError,
    UntrustedError,
    quote,
)
from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.schema.model import Model
from pt2kit.schema.values import lacks_data, tensors_in
from pt2kit.tools.verify.requirements import NotedTrust, Requirement, requirements_of

FindingKind = Literal[
    "damaged", "untrusted", "limit", "unsupported", "not an archive", "unverified", "strict"
]
_KINDS: Final[dict[type[Pt2Error], FindingKind]] = {
    UntrustedError: "untrusted",
    LimitError: "limit",
    UnsupportedError: "unsupported",
    NotAnArchiveError: "not an archive",
}


class Finding(msgspec.Struct, frozen=True):
    """A reason not to rely on an archive."""

    kind: FindingKind
    place: str
    """The member, or an empty string for the whole file."""
    message: str


class Report(msgspec.Struct, frozen=True):
    """What `verify` found. It is true if the archive passed."""

    file: str
    ok: bool
    """Whether there is no finding."""
    findings: tuple[Finding, ...]
    requirements: tuple[Requirement, ...]
    warnings: tuple[str, ...]
    """What loading would warn of."""

    def __bool__(self) -> bool:
        return self.ok


def verify(
    f: File,
    *,
    trust: bool | Collection[str] = False,
    strict: bool = False,
    limits: Limits = DEFAULT_LIMITS,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Check the CRC of every member, and every program by the rules that `load` applies.

    What is wrong with the content is a finding. Only a file that cannot be read raises.
    With `strict`, so is each warning, and each requirement that `trust` does not name.
    """
    check = _Verification(NotedTrust(trust), _label(f))
    with check.step(""), Reader(f, limits=limits) as reader:
        check.label = reader.label
        check.members(reader, progress)
        for name in reader.model_names:
            check.program(reader, name)
        check.other_files(reader)
    if strict:
        check.refuse_the_rest()
    findings = tuple(check.findings.values())
    return Report(
        check.label, not findings, findings, tuple(check.requirements), tuple(check.warnings)
    )


def _label(f: File) -> str:
    path = path_of(f, "read")
    if path is not None and is_url(path):
        from pt2kit.container.remote import label_of_url

        return label_of_url(path)
    return label_of(f) if path is None else path


class _Verification:
    def __init__(self, trust: NotedTrust, label: str) -> None:
        self.trust, self.label = trust, label
        #: By message, since a damaged member fails its CRC and then whatever reads it.
        self.findings: dict[str, Finding] = {}
        self.requirements: list[Requirement] = []
        self.warnings: list[str] = []

    def add(self, kind: FindingKind, place: str, message: str) -> None:
        message = message.removeprefix(f"{self.label}: ")
        self.findings.setdefault(message, Finding(kind, place, message))

    @contextmanager
    def step(self, place: str) -> Iterator[None]:
        try:
            yield
        except Pt2Error as error:
            if isinstance(error, OSError):
                raise
            kinds = [kind for cls, kind in _KINDS.items() if isinstance(error, cls)]
            self.add(kinds[0] if kinds else "damaged", place, str(error))

    def members(self, reader: Reader, progress: Callable[[int, int], None] | None) -> None:
        if not reader.container.has_checksums:
            remedy = "Verify the .pt2 file that it was unpacked from."
            self.add("unverified", "", f"a folder has no CRCs, so damage would not show. {remedy}")
            return
        names = {member.name: name for name, member in reader.directory.members.items()}
        members = reader.container.members.values()
        done, total = 0, sum(member.size for member in members)
        for member in members:
            with self.step(names.get(member.name, member.name)):
                for chunk in member.chunks():
                    done += len(chunk)
                    if progress is not None:
                        progress(done, total)

    def program(self, reader: Reader, name: str) -> None:
        member = paths.FLAT_PROGRAM if reader.directory.is_flat else paths.program(name)
        self.trust.refused.clear()
        with self.step(member):
            self.drop_stale_entry(reader, name, member)
            model = reader.model(name)
            checked = check_model(model, reader.limits, self.trust)
            self.requirements += [
                Requirement(need.kind, need.name, f"{member}: {need.place}")
                for need in requirements_of(checked)
            ]
            self.tensors(model, member)
        for error in self.trust.refused.values():
            self.add("untrusted", member, str(error))

    def drop_stale_entry(self, reader: Reader, name: str, member: str) -> None:
        """The reader would issue a warning, which belongs in the report instead."""
        entry, directory = reader.manifest.programs.get(name), reader.directory
        if entry is None or entry.needs:
            return
        configs = [paths.config(table, name) for table in raw.STOCK_TABLES]
        texts = [directory.text(part) for part in (member, *configs) if part in directory.members]
        if not matches_digest(entry.digest, texts, directory.where(member)):
            del reader.manifest.programs[name]
            self.warnings.append(
                f"{member}: was changed after it was saved, so {paths.MANIFEST} is ignored for it."
            )

    def tensors(self, model: Model, member: str) -> None:
        values = [(f"weight {quote(name)}", value) for _, name, value in model.entries()]
        empty = []
        for label, value in (*values, ("a sample input", model.samples)):
            for tensor in tensors_in(value):
                data = tensor.storage and tensor.storage.data
                if lacks_data(tensor):
                    empty.append(label)
                elif isinstance(data, Member) and data.parent is not None:
                    with self.step(member):
                        data.check()  # A zip tool gives a damaged inner file a good outer CRC.
        if empty:
            others = f", as are those of {len(empty) - 1} more" if len(empty) > 1 else ""
            self.add(
                "damaged",
                member,
                f"{member}: {empty[0]}: its payload is empty{others}. Stock torch would load "
                'zeros. If the model was exported with fake weights, pass map_location="meta".',
            )

    def other_files(self, reader: Reader) -> None:
        for name, member in reader.extra_members.items():
            if reader.manifest.extra_files.get(name) == "json":
                with self.step(paths.EXTRA + name):
                    decode_extra(member.read(), "json", reader.directory.where(paths.EXTRA + name))
        for name in reader.builds:
            self.requirements.append(Requirement("native code", name, paths.BUILDS + name))

    def refuse_the_rest(self) -> None:
        for warning in self.warnings:
            self.add("strict", paths.MANIFEST, warning)
        refused = [need for need in self.requirements if not self.trust.allows(need.name)]
        for need in refused:
            name = quote(need.name)
            problem = f"needs {need.kind} {name}. To allow that, pass trust={{{name}}}."
            self.add("strict", need.place.partition(": ")[0], f"{need.place}: {problem}")
        self.warnings, self.requirements = [], [n for n in self.requirements if n not in refused]
