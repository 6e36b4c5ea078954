"""`open`, `Archive`, and the whole archive as one record for ``pt2kit inspect``."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Any

import msgspec

from pt2kit.archive.directory import Directory
from pt2kit.archive.examples import counts_by_model, read_recordings
from pt2kit.archive.libraries import libraries_in
from pt2kit.archive.lookalikes import find_lookalikes
from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import tensors_of
from pt2kit.container import File, open_container
from pt2kit.container.files import NotAFile
from pt2kit.container.pinning import SignatureBundle, pin_of
from pt2kit.container.urls import CacheDir, StorageOptions, Stores, bind_urls
from pt2kit.errors import Pt2Error, quote
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits, within_stack
from pt2kit.tools.inspect.builds import BuildInfo, summarise_build
from pt2kit.tools.inspect.summary import ProgramInfo, StateInfo, summarise, summarise_state
from pt2kit.tools.listing.canonical import Canonical
from pt2kit.tools.listing.code import code_of_program
from pt2kit.tools.precision.folding import folded
from pt2kit.tools.rewrite.extra import ExtraInfo, list_extras


class Archive(NotAFile):
    """Reads each part of an archive when it is asked for, so keep it open until then.

    It takes the parameters of `open`. Its records are immutable, and ``msgspec.to_builtins`` makes
    plain data of them.
    """

    def __init__(
        self,
        f: File,
        *,
        sha256: str | None = None,
        signature: SignatureBundle | None = None,
        limits: Limits = DEFAULT_LIMITS,
        storage_options: StorageOptions = None,
        cache_dir: CacheDir = None,
    ) -> None:
        stores = Stores(f, storage_options=storage_options, cache_dir=cache_dir)
        pin = pin_of(sha256, signature, stores=stores)
        self._reader = Reader(stores.bind(f), limits, TRUST_ALL, pin=pin)

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<pt2kit.Archive {self._reader.label}>"

    def close(self) -> None:
        """Close the file, as the end of a ``with`` block does."""
        self._reader.container.close()

    @property
    def models(self) -> list[str]:
        """The names of the exported programs."""
        return self._reader.select(None, "program")

    @property
    def members(self) -> dict[str, int]:
        """The size of each file below the archive's root folder."""
        return members_of(self._reader)

    @property
    def builds(self) -> list[BuildInfo]:
        """The compiled builds. No code is loaded to describe them."""
        return [summarise_build(self._reader, name) for name in self._reader.build_files]

    @property
    def state(self) -> list[StateInfo]:
        """What the models write to, and which of them share it."""
        return summarise_state(self._reader.state(self._reader.select(None), {}))

    @property
    def examples(self) -> dict[str, int]:
        """How many calls of each model are recorded."""
        return counts_by_model(read_recordings(self._reader))

    @property
    def extra_files(self) -> dict[str, Any]:
        """The extra files, each as it was saved: text, bytes or a JSON value."""
        return self._reader.extra_files()

    def program(self, model: str | None = None) -> ProgramInfo:
        """Describe a program. `model` names it if there are several."""
        with within_stack(self._reader.label):
            return summarise(self._reader.program(self._reader.select_one(model)))

    def code(self, model: str | None = None) -> str:
        """Return the graph of the program `model` as Python-like text, with shapes and modules."""
        with within_stack(self._reader.label):
            return code_of_program(folded(self._reader.program(self._reader.select_one(model))))

    def read(self, member: str) -> bytes:
        """Return the bytes of `member`, which is one of `members`, with its CRC checked."""
        if (found := self._reader.directory.members.get(member)) is None:
            problem = f"{self._reader.label}: has no member {quote(member)}."
            longer = [name for name in self.members if name.endswith(f"/{member}")]
            raise Pt2Error(
                problem, f"Pass {quote(longer[0])}." if longer else "Choose one of its .members."
            )
        return found.read()


def open(
    f: File,
    *,
    sha256: str | None = None,
    signature: SignatureBundle | None = None,
    limits: Limits = DEFAULT_LIMITS,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> Archive:
    """Open an `Archive` of any torch release, to see what it holds. It needs no torch."""
    return Archive(
        f,
        sha256=sha256,
        signature=signature,
        limits=limits,
        storage_options=storage_options,
        cache_dir=cache_dir,
    )


def is_pt2_package(
    serialized_model: bytes | File,
    *,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> bool:
    """Say whether `serialized_model`, bytes or a file, has the layout of torch 2.8 and later.

    As with torch's function, a file that cannot be read gives False. Nothing is verified.
    """
    (f,) = bind_urls(serialized_model, storage_options=storage_options, cache_dir=cache_dir)
    f = io.BytesIO(f) if isinstance(f, bytes | bytearray | memoryview) else f
    with suppress(Pt2Error), open_container(f) as container:
        return not Directory(container, DEFAULT_LIMITS).is_flat
    return False


def members_of(reader: Reader) -> dict[str, int]:
    return {name: member.size for name, member in reader.directory.members.items()}


class Overview(msgspec.Struct, omit_defaults=True):
    file: str
    bytes: int
    programs: list[ProgramInfo]
    shared_bytes: int
    """What storing equal weights once for all programs saves."""
    builds: list[BuildInfo]
    extra_files: list[ExtraInfo]
    members: dict[str, int]
    state: list[StateInfo]
    may_share_state: list[str] = []
    """The models that look as if they share state, where the archive does not say."""
    libraries: list[tuple[str, str]] = []
    """The name by which each packed library is trusted, and its platform."""
    examples: dict[str, int] = {}
    code: dict[str, str] = {}
    canonical: dict[str, str] = {}


def overview_of(reader: Reader, model: str | None, *, code: bool, canonical: bool) -> Overview:
    names = reader.select(model)
    builds = [summarise_build(reader, name) for name in names if name in reader.build_files]
    found = Overview(
        file=reader.label,
        bytes=reader.container.size,
        programs=[],
        shared_bytes=0,
        builds=builds,
        extra_files=list_extras(reader),
        members=members_of(reader),
        state=[],
        libraries=[(one.trust_name, one.platform) for one in libraries_in(reader.directory)],
    )
    seen: set[object] = set()
    programs = {}
    for name in (name for name in names if name in reader.program_names):
        checked = programs[name] = reader.program(name)
        found.programs.append(summarise(checked))
        tensors = tensors_of({name: checked}, {})
        payloads = {tensor.storage.data for tensor in tensors if tensor.storage}
        found.shared_bytes += sum(payload.size for payload in payloads if payload in seen)
        seen |= payloads
        if code:
            found.code[name] = code_of_program(folded(checked))
        if canonical:
            found.canonical[name] = Canonical(checked).text().removesuffix("\n")
    # Another model is read only if it shares state with these.
    partners = (name for group in reader.sharing_groups() if {*group} & {*names} for name in group)
    state = reader.state([*names, *partners], programs)
    counts = counts_by_model(read_recordings(reader))
    found.examples = {name: counts[name] for name in names if name in counts}
    chosen = set(names)
    found.state = summarise_state(one for one in state if not chosen.isdisjoint(one.models))
    if not reader.records_all_sharing:
        with suppress(Pt2Error):  # A fault in another model is no reason to refuse these.
            lookalikes = find_lookalikes(*reader.joined(reader.select(None), programs))
            unsettled = {name for one in lookalikes for name in one.models}
            found.may_share_state = [name for name in names if name in unsettled]
    return found
