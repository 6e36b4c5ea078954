"""Every check that needs no torch, with all the findings instead of the first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.libraries import libraries_in
from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import tensors_of
from pt2kit.checks.portability import refuse_process_indices
from pt2kit.checks.program import Checked
from pt2kit.checks.unused import lack_of_data
from pt2kit.container import File, Member, Payload
from pt2kit.container.files import label_of
from pt2kit.container.pinning import Pin, SignatureBundle, pin_of
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.urls import CacheDir, StorageOptions, Stores, Url, bind_urls
from pt2kit.errors import (
    LimitError,
    NotAnArchiveError,
    Pt2Error,
    Remedy,
    UnsupportedError,
    UntrustedError,
    WrongFileError,
    quote,
)
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits, Progress, Trust, TrustArgument
from pt2kit.schema.values import Value, lacks_data, tensors_in
from pt2kit.tools.inspect.builds import BuildInfo, summarise_build
from pt2kit.tools.verify.requirements import Requirement, requirements_of

FindingKind = Literal[
    "damaged",
    "untrusted",
    "limit",
    "unsupported",
    "not an archive",
    "unverified",
    "strict",
    "wrong file",
]
_KINDS: Final[dict[type[Pt2Error], FindingKind]] = {
    WrongFileError: "wrong file",
    UntrustedError: "untrusted",
    LimitError: "limit",
    UnsupportedError: "unsupported",
    NotAnArchiveError: "not an archive",
}


class Finding(msgspec.Struct, frozen=True):
    """Gives a reason not to rely on an archive."""

    kind: FindingKind
    """``damaged``, ``untrusted``, ``limit``, ``unsupported``, ``not an archive``, ``wrong file``
    for a digest or a signature, ``unverified`` for a folder, which has no CRCs, or ``strict``.
    """
    place: str
    """The member, or an empty string for the whole file."""
    message: str
    """What is wrong, and what to do."""


class Report(msgspec.Struct, frozen=True):
    """Says what `verify` found. It is true if the archive passed."""

    file: str
    """The name of the archive."""
    ok: bool
    """Whether there is no finding."""
    findings: tuple[Finding, ...]
    """What is wrong with it."""
    requirements: tuple[Requirement, ...]
    """What the loading process must have."""
    warnings: tuple[str, ...]
    """What loading would warn of."""
    builds: tuple[BuildInfo, ...] = ()
    """The compiled builds that came without their programs."""

    def __bool__(self) -> bool:
        return self.ok


def verify(
    f: File,
    *,
    trust: TrustArgument = False,
    strict: bool = False,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Report:
    """Check the CRC of every member, and every program and build by the rules of the loaders.

    It needs no torch. What is wrong with the content is a `Finding`, and only a file that cannot be
    read raises. One that lacks the given `sha256` or `signature` is looked at no further. What only
    the loading process can settle, such as a custom operator, is listed as a `Requirement`.

    Args:
        strict: Also fail for each warning, and for each requirement that `trust` does not name.
            Native code goes by the name of its build or library.
    """
    stores = Stores(f, storage_options=storage_options, cache_dir=cache_dir)
    pin = pin_of(sha256, signature, progress, stores)
    return Verification(stores.bind(f), Trust(trust), str).run(strict, limits, progress, pin)


class Verification:
    """One run of `verify`. `spell` words each remedy, for the library or for the command."""

    def __init__(self, f: File, trust: Trust, spell: Callable[[Remedy], str]) -> None:
        (self.f,) = bind_urls(f, storage_options=None)
        if isinstance(self.f, Url):  # What is on the server is to be checked, not a sound twin.
            self.f.needs_own_bytes = True
        self.trust = trust
        self.spell = spell
        self.label = label_of(f)
        #: By message, since a damaged member fails its CRC and then whatever reads it.
        self.findings: dict[str, Finding] = {}
        self.requirements: list[Requirement] = []
        self.warnings: list[str] = []
        self.builds: list[BuildInfo] = []

    def run(
        self, strict: bool, limits: Limits, progress: Progress | None, pin: Pin | None
    ) -> Report:
        # Trust is asked for afterwards, so that one refusal hides no other finding.
        with self.step(""), Reader(self.f, limits, TRUST_ALL, pin=pin, warn=self.warn) as reader:
            self.members(reader, progress)
            for name in reader.program_names:
                member = paths.FLAT_PROGRAM if reader.directory.is_flat else paths.program(name)
                with self.step(member):
                    self.program(reader.program(name), member)
            for name in reader.build_files:
                self.requirements.append(Requirement("native code", name, paths.BUILDS + name))
                with self.step(paths.BUILDS + name):
                    self.build(reader, name)
            for one in libraries_in(reader.directory):
                need = Requirement("native code", one.trust_name, paths.LIBRARIES, one.platform)
                self.requirements.append(need)
            with self.step(paths.EXAMPLES):
                self.examples(reader)
            with self.step(paths.PLAN):
                self.plan(reader)
            for name, file in reader.extra_members.items():
                if reader.manifest.extra_files.get(name) == "json":
                    with self.step(paths.EXTRA + name):
                        reader.extra_file(name, file)
        if strict:
            self.refuse_the_rest()
        return Report(
            file=self.label,
            ok=not self.findings,
            findings=tuple(self.findings.values()),
            requirements=tuple(self.requirements),
            warnings=tuple(self.warnings),
            builds=tuple(self.builds),
        )

    def add(self, kind: FindingKind, place: str, problem: str, remedy: Remedy) -> None:
        message = f"{problem} {self.spell(remedy)}".removeprefix(f"{self.label}: ").rstrip()
        self.findings.setdefault(message, Finding(kind, place, message))

    def warn(self, problem: str, remedy: str) -> None:
        self.warnings.append(problem.removeprefix(f"{self.label}: "))

    @contextmanager
    def step(self, place: str) -> Iterator[None]:
        try:
            yield
        except Pt2Error as error:
            if isinstance(error, OSError):
                raise
            kinds = [kind for cls, kind in _KINDS.items() if isinstance(error, cls)]
            self.add(kinds[0] if kinds else "damaged", place, error.problem, error.remedy)

    def members(self, reader: Reader, progress: Progress | None) -> None:
        if reader.container.source is None:
            remedy = Remedy("Verify the .pt2 file that it was unpacked from.")
            self.add("unverified", "", "a folder has no CRCs, so damage would not show.", remedy)
            return
        names = {member.name: name for name, member in reader.directory.members.items()}
        members = reader.container.members.values()
        done = 0
        total = sum(member.size for member in members)
        with read_ahead(members, _read_again(reader) if reader.container.source.remote else ()):
            for member in members:
                with self.step(names.get(member.name, member.name)):
                    for chunk in member.chunks():
                        done += len(chunk)
                        if progress is not None:
                            progress(done, total)

    def program(self, checked: Checked, member: str) -> None:
        for need in requirements_of(checked):
            self.requirements.append(replace(need, place=f"{member}: {need.place}"))
        values = {f"weight {quote(name)}": value for _, name, value in checked.model.entries()}
        self.tensors(values | {"a sample input": checked.model.samples}, member)
        if lack := lack_of_data(checked):
            self.warn(*lack)
        self.ask_for_trust(checked, member)
        refuse_process_indices(checked)

    def build(self, reader: Reader, name: str) -> None:
        build = reader.build(name)
        folder = paths.BUILDS + name
        self.tensors(build.weights, folder)
        info = summarise_build(reader, name, build)
        listed = set[tuple[str, str]]()
        if name in reader.program_names:
            listed = {(need.kind, need.name) for need in self.requirements}
        else:
            self.builds.append(info)
        for need in (need for need in info.requirements if (need.kind, need.name) not in listed):
            self.requirements.append(Requirement(need.kind, need.name, f"{folder}: {need.place}"))
        if build.signature is not None:
            self.ask_for_trust(build.signature, folder)

    def examples(self, reader: Reader) -> None:
        if paths.EXAMPLES in reader.directory.members:
            from pt2kit.archive.examples import read_recordings

            read_recordings(reader, self.trust)

    def plan(self, reader: Reader) -> None:
        """Check the stored plan, if the programs are sound enough to be planned again."""
        is_sound = all(finding.kind == "unverified" for finding in self.findings.values())
        if paths.PLAN in reader.directory.members and is_sound:
            from pt2kit.archive.stored_plan import check_stored_plan

            check_stored_plan(reader, self.warn)

    def ask_for_trust(self, checked: Checked, place: str) -> None:
        for item, (reason, where) in checked.usage.trust.items():
            with self.step(place):
                self.trust.require(item, reason, where)

    def tensors(self, values: Mapping[str, Value], place: str) -> None:
        empty = []
        for label, value in values.items():
            for tensor in tensors_in(value):
                data = tensor.storage and tensor.storage.data
                if lacks_data(tensor):
                    empty.append(label)
                elif isinstance(data, Member) and data.parent is not None:
                    with self.step(place):
                        data.check()  # A zip tool gives a damaged inner file a good outer CRC.
        if empty:
            others = f", as are those of {len(empty) - 1} more" if len(empty) > 1 else ""
            problem = f"{empty[0]}: its payload is empty{others}. torch would load zeros."
            remedy = 'If it was exported with fake weights, load it with map_location="meta".'
            self.add("damaged", place, f"{place}: {problem}", Remedy(remedy))

    def refuse_the_rest(self) -> None:
        for warning in self.warnings:
            place = paths.PLAN if warning.startswith(paths.PLAN) else paths.MANIFEST
            self.add("strict", place, warning, Remedy())
        refused = [need for need in self.requirements if not self.trust.allows(need.name)]
        for need in refused:
            problem = f"{need.place}: needs {need.kind} {quote(need.name)}."
            remedy = Remedy("To allow that, pass {trust}.", trust={need.name})
            self.add("strict", need.place.partition(": ")[0], problem, remedy)
        self.warnings = []
        self.requirements = [n for n in self.requirements if n not in refused]


def _read_again(reader: Reader) -> set[Payload]:
    """The members that the checks after their CRCs' may read: all but bare tensor data."""
    programs = reader.survey(reader.program_names, samples=False)
    tensors = tensors_of({checked.model.name: checked for checked in programs}, {})
    bare = {tensor.storage.data for tensor in tensors if tensor.storage}
    members = reader.container.members.values()
    return {one for one in members if one not in bare and not one.name.endswith(".blob")}
