"""Checked programs, checked builds and other files to an archive for one torch release."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.critical import IN_BUILD, critical_features, stub, wording
from pt2kit.archive.draft import Draft, pad_to_whole_elements
from pt2kit.archive.extra_files import encode_extra
from pt2kit.archive.finder import fetch_alike
from pt2kit.archive.layouts import pickled, raw
from pt2kit.archive.layouts.torch_save import write_saved
from pt2kit.archive.lookalikes import Lookalikes, find_lookalikes, numbered_saves, open_question
from pt2kit.archive.paths import check_model_name
from pt2kit.archive.sharing import same_weights, sharing_groups, state_of, tensors_of
from pt2kit.archive.stock_form import lower
from pt2kit.checks.program import Checked
from pt2kit.container import Buffer, Entry, File, write_zip
from pt2kit.errors import Remedy, UnsupportedError, quote, warn
from pt2kit.limits import TRUST_ALL, Progress
from pt2kit.schema import json_io
from pt2kit.schema.arguments import ATEN, HIGHER_ORDER
from pt2kit.schema.manifest import (
    FORMAT_VERSIONS,
    TABLES,
    Feature,
    ProgramEntry,
    Table,
    WholeProgram,
    digest,
)
from pt2kit.schema.model import Model
from pt2kit.schema.program import PayloadConfig, Program, Ranks, SchemaVersion
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Storage
from pt2kit.versions.features import Gap, refusal

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild
    from pt2kit.schema.examples import Recording

_EMPTY_CONFIG = msgspec.json.encode(PayloadConfig({}))
_FOR_FOLDERS = Remedy("Pass {target} or later.", target="2.8")


class Writer(Draft):
    """Plans an archive and then writes it, so that a refusal touches no file."""

    warn: Callable[[str], object] = staticmethod(warn)
    _lookalikes: Sequence[Lookalikes] = ()
    _programs: Mapping[str, Checked] = {}

    def add_extra_files(self, files: Mapping[str, Any]) -> None:
        folder = paths.FLAT_EXTRA if self.is_flat else paths.EXTRA
        for name, value in files.items():
            member, data, kind = encode_extra(name, value, folder)
            self.add_file(member, data)
            if kind is not None:
                self.manifest.extra_files[name] = kind

    def add_models(
        self, programs: Mapping[str, Checked], builds: Mapping[str, CheckedBuild] = {}
    ) -> None:
        """Plan programs and builds under their keys, with the weights in common that they can."""
        for name in (*programs, *builds):
            check_model_name(name)
        if self.is_flat and (builds or len(programs) > 1):
            raise UnsupportedError(
                f"A file for torch {self.release.name} holds one program and no compiled code, "
                f"and there are {quote([*programs, *builds], 400)}.",
                _FOR_FOLDERS,
            )
        signatures = filter(None, (build.signature for build in builds.values()))
        for checked in (*programs.values(), *signatures):
            if checked.ranks is not None:
                self._require_format(_format_for(checked.ranks))
        if len(programs) + len(builds) > 1:
            fetch_alike([(t.storage.data for t in tensors_of(programs, builds) if t.storage)])
        # A target asks for programs that stock torch reads.
        held = [n for n in builds if builds[n].can_hold_program and not self.is_explicit]
        if programs.keys() - held:  # Pickled weights are then shared, and so hold nothing.
            held = [name for name in held if builds[name].blob is not None]
        for name in (name for name in programs if name not in held):
            self._add_program(paths.DEFAULT_MODEL if self.is_flat else name, programs[name])
        # Asked for "a", older loaders of torch take the last library in any folder named "a...".
        for name in sorted(builds, reverse=True):
            from pt2kit.archive.builds.write import add_build

            model = programs[name].model if name in held and name in programs else None
            stored = add_build(self, name, builds[name], model)
            if model is not None:
                self._add_program_in_build(name, model, stored)
        for name, checked in programs.items():  # It also lists them in the caller's order.
            stored_name = paths.DEFAULT_MODEL if self.is_flat else name
            entry = self.manifest.programs[stored_name] = self.manifest.programs.pop(stored_name)
            entry.writes = _writes(checked)
            if (notes := checked.model.program.notes) is not None and notes.forms:
                self._require_format(FORMAT_VERSIONS[3])
        self._programs = programs
        if len(programs) + len(builds) > 1:
            self.manifest.same_weights = same_weights(programs, builds)
        if len({*programs, *builds}) > 1:
            self.manifest.sharing = sharing_groups(state_of(programs, builds))
            self._lookalikes = find_lookalikes(programs, builds)
            self.manifest.saves = numbered_saves(self._lookalikes, programs, builds)

    def add_recordings(self, recordings: list[Recording]) -> None:
        if recordings:
            from pt2kit.archive.examples import example_members, renamed

            if self.is_flat:
                names = {call.model for one in recordings for call in one.calls}
                recordings = renamed(recordings, dict.fromkeys(names, paths.DEFAULT_MODEL))
            self.entries += example_members(recordings)

    def add_plan(self) -> None:
        """Add the plan for C++, once the models have been added."""
        from pt2kit.archive.plan import plans_for
        from pt2kit.plans.without_python import operators_to_link, without_python

        if self._lookalikes:
            raise open_question(
                "The plan for C++",
                self._lookalikes,
                "Write the archive without a plan. Then add that with pt2kit convert --cpp and "
                "--share-state or --no-share-state.",
            )
        for name, plan in plans_for(self.members()).items():
            self.add_file(name, plan)
        origins: dict[str, str] = {}
        for checked in self._programs.values():
            origins |= operators_to_link(without_python(checked, TRUST_ALL))
        if origins:
            self.add_file(paths.PLAN_ORIGINS, msgspec.msgpack.encode(sorted(origins.items())))

    def write(self, f: File, progress: Progress | None = None) -> None:
        write_zip(f, self.members(), progress)

    def members(self) -> list[Entry]:
        if self.is_flat:
            if not self.manifest.programs:
                problem = f"A file for torch {self.release.name} must hold a program."
                raise UnsupportedError(problem, _FOR_FOLDERS)
            root = ""
            header = {paths.FLAT_VERSION: "{}.{}".format(*self.release.schema)}
        else:
            root = f"{paths.ROOT}/"
            header = {paths.FORMAT: "pt2", paths.ARCHIVE_VERSION: "0"}
            header |= {".data/version": "6\n", paths.BYTE_ORDER: "little"}
        is_shared = bool(self.manifest.sharing and self.manifest.same_weights)
        if is_shared or any(entry.needs for entry in self.manifest.programs.values()):
            self._require_format(FORMAT_VERSIONS[1])
        if self.manifest.saves:
            self._require_format(FORMAT_VERSIONS[2])
        entries = [Entry(name, Buffer(text.encode())) for name, text in header.items()]
        entries.append(Entry(paths.MANIFEST, Buffer(_encode(self.manifest))))
        entries += [*self.entries, *self.payloads.members()]
        return [Entry(root + entry.name, entry.payload) for entry in entries]

    def _require_format(self, version: int) -> None:
        self.manifest.format_version = max(self.manifest.format_version, version)

    def _add_program(self, name: str, checked: Checked) -> None:
        program = checked.model.program
        if not self.release.has("guards"):
            from pt2kit.archive.guard_nodes import with_guard_nodes

            program = with_guard_nodes(checked, self.release)
        program = replace(program, schema_version=SchemaVersion(*self.release.schema))
        model = replace(checked.model, name=name, program=program)
        lowered = lower(checked, program, self.release)
        self.payloads.begin(name)
        entry = ProgramEntry("", tied=_tied_groups(model))
        if features := critical_features(checked, lowered, self.release):
            self._accept(name, features)
            entry.needs = list(features)
            self._add_whole_program(model, {}, paths.WEIGHTS)
            samples = None
            texts = [_encode(stub(program, entry.needs)), *[_EMPTY_CONFIG] * 2]
        else:
            entry.notes = program.notes
            entry.graphs = lowered.graphs
            samples = model.samples
            texts = [self._program_text(lowered.program), *self._add_tables(model, entry)]
        member = pickled.FLAT_SAMPLES if self.is_flat else paths.samples(name)
        self.add_file(member, b"" if samples is None else write_saved(samples, self.protocol)[0])
        self.add_file(paths.FLAT_PROGRAM if self.is_flat else paths.program(name), texts[0])
        for table, text in zip(raw.STOCK_TABLES, texts[1:], strict=False):
            self.add_file(paths.config(table, name), text)
        entry.digest = digest(texts)
        entry.same_storage = self.payloads.same_storage
        self.manifest.programs[name] = entry

    def _add_program_in_build(self, name: str, model: Model, stored: Mapping[Storage, str]) -> None:
        """A program whose `stored` weights are those of a build. torch's members leave it out."""
        self.payloads.begin(name)
        entry = ProgramEntry("", [*model.needs, IN_BUILD], tied=_tied_groups(model))
        self._add_whole_program(replace(model, name=name), stored, paths.HIDDEN_WEIGHTS)
        entry.same_storage = self.payloads.same_storage
        self.manifest.programs[name] = entry

    def _program_text(self, program: Program) -> bytes:
        if not self.is_explicit and self.release.layout == "raw":
            return _encode(program)
        from pt2kit.versions.downgrade.steps import downgrade

        document = downgrade(json_io.to_plain(program), self.release)
        if not self.release.has("quoted infinities"):  # msgspec cannot write them bare.
            return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
        return _encode(document)

    def _accept(self, name: str, features: Mapping[Feature, Gap]) -> None:
        listing = "; ".join(f"{wording(what)} (in {gap.place})" for what, gap in features.items())
        program = f"Program {quote(name)}"
        torch = f"torch {self.release.name}"
        if self.is_explicit or self.release.layout != "raw":
            problem = f"{program} cannot be written for {torch}, which cannot read: {listing}."
            raise refusal(problem, *(gap.since for gap in features.values()))
        self.warn(f"{program} will load only with pt2kit, since {torch} cannot read: {listing}.")

    def _add_tables(self, model: Model, entry: ProgramEntry) -> list[bytes]:
        """Plan the weights and constants, and return their configs if the layout has any."""
        if self.release.layout == "raw":
            pad_to_whole_elements(value for _, _, value in model.entries())
            return [raw.write_config(table, model, self, entry) for table in raw.STOCK_TABLES]
        for table in raw.STOCK_TABLES:
            pickled.write_table(table, model, self)
        return []

    def _add_whole_program(self, model: Model, stored: Mapping[Storage, str], folder: str) -> None:
        def weight(storage: Storage) -> str:
            return stored.get(storage) or self.payloads.raw(storage, f"{folder}weight_")

        def sample(storage: Storage) -> str:
            return self.payloads.raw(storage, f"{paths.SAMPLES}input_")

        tables = {
            table: {name: to_tagged(value, weight) for name, value in model.table(table).items()}
            for table in TABLES
        }
        whole = WholeProgram(model.program, tables, to_tagged(model.samples, sample))
        self.add_file(paths.whole_program(model.name), _encode(whole))


def _format_for(ranks: Ranks) -> int:
    is_strided = any(shard.runs is not None for shard in ranks.shards.values())
    return FORMAT_VERSIONS[2 if is_strided or ranks.version is not None else 1]


def _writes(checked: Checked) -> list[str] | None:
    if checked.schemas is None:
        return checked.model.writes
    is_custom = (
        not t.startswith((ATEN, HIGHER_ORDER)) for t, schema in checked.schemas.items() if schema
    )
    return sorted(checked.written) if any(is_custom) else None


def _tied_groups(model: Model) -> list[list[tuple[Table, str]]]:
    groups: dict[int, list[tuple[Table, str]]] = {}
    for table, name, value in model.entries():
        if isinstance(value, msgspec.Struct):
            groups.setdefault(id(value), []).append((table, name))
    return [group for group in groups.values() if len(group) > 1]


def _encode(document: object) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError as error:
        raise UnsupportedError(
            f"The text {quote(error.object)} is not valid Unicode, so JSON cannot hold it.",
            "Remove the lone surrogate from it.",
        ) from error
