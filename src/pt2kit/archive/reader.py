"""An archive of any release, as models, extra files and compiled builds."""

from __future__ import annotations

from types import TracebackType
from typing import Any

from msgspec.structs import astuple

from pt2kit.archive import paths
from pt2kit.archive.critical import refuse_unknown_needs
from pt2kit.archive.directory import Directory
from pt2kit.archive.extra_files import decode_extra
from pt2kit.archive.layouts import pickled, raw
from pt2kit.archive.program_json import matches_digest, read_program
from pt2kit.archive.stock_form import refine
from pt2kit.archive.storages import Known, Storages
from pt2kit.container import File, Member, open_container
from pt2kit.errors import CorruptArchiveError, Pt2Error, UnsupportedError, quote, warn
from pt2kit.limits import DEFAULT_LIMITS, Limits, within_stack
from pt2kit.schema import json_io
from pt2kit.schema.manifest import FORMAT_VERSION, Manifest, ProgramEntry, WholeProgram
from pt2kit.schema.model import Model
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import Tensor, Value
from pt2kit.versions.newer import blaming_newer_format, known_config, schema_of

_AGAIN = "Restore the file from a good copy, or save the program again."


class Reader:
    """Opening reads the index and the manifest. Tensor data is never read here."""

    def __init__(self, f: File, *, limits: Limits = DEFAULT_LIMITS, verify: bool = True) -> None:
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a pt2kit.Limits, not {quote(limits)}")
        self.container = open_container(f, limits=limits, verify=verify)
        try:
            self.directory = Directory(self.container, limits)
            self.manifest = self._read_manifest()
        except BaseException:
            self.container.close()
            raise
        self.limits, self.label = limits, self.container.label
        self._storages: Known = {}

    def __enter__(self) -> Reader:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.container.close()

    @property
    def model_names(self) -> list[str]:
        if self.directory.is_flat:
            return [paths.DEFAULT_MODEL]
        files = self.directory.under(paths.MODELS)
        names = [file.removesuffix(".json") for file in files if file.endswith(".json")]
        for file, member in files.items():
            if not file.endswith(".json"):
                member.start()
        held = [name for name in self.manifest.programs if self.is_in_build(name)]
        return list(dict.fromkeys(names + held))

    def is_in_build(self, name: str) -> bool:
        """Whether a program's weights lie in a compiled build, and only pt2kit sees it."""
        entry = self.manifest.programs.get(name)
        return entry is not None and paths.IN_BUILD in entry.needs

    @property
    def builds(self) -> dict[str, dict[str, Member]]:
        """The files of each compiled model."""
        builds: dict[str, dict[str, Member]] = {}
        for path, member in self.directory.under(paths.BUILDS).items():
            name, slash, file = path.partition("/")
            if slash:
                builds.setdefault(name, {})[file] = member
        return builds

    @property
    def extra_members(self) -> dict[str, Member]:
        folder = paths.FLAT_EXTRA if self.directory.is_flat else paths.EXTRA
        return {**self.directory.under(folder), **self.directory.under(paths.BINARY_EXTRA)}

    def extra_files(self) -> dict[str, Any]:
        return {name: self.extra_file(name, member) for name, member in self.extra_members.items()}

    def extra_file(self, name: str, member: Member) -> Any:
        kind, where = self.manifest.extra_files.get(name), self.directory.where(member.name)
        if kind == "json":
            self.limits.enforce("json_bytes", member.size, where)
        return decode_extra(member.read(), kind, where)

    def choose(self, name: str | None) -> str:
        """The program that a ``model`` argument means."""
        names = self.model_names
        if name is not None and not isinstance(name, str):
            raise TypeError(f"model must be the name of a program, not {quote(name)}")
        if name in names or (name is None and len(names) == 1):
            return names[0] if name is None else name
        if name in self.builds or (not names and self.builds):
            problem = (
                f"has only compiled code for {quote(name or list(self.builds))}, and no exported "
                "program. Load it with pt2kit.aoti_load_package."
            )
        elif not names:
            problem = "holds no program. Read its other files with pt2kit.load_pt2."
        else:
            asked = "several programs" if name is None else f"no program {quote(name)}"
            problem = f"holds {asked}. Pass model= with one of {quote(names, 1000)}."
        raise Pt2Error(f"{self.label}: {problem}")

    def model(self, name: str, *, samples: bool = True) -> Model:
        """A program and the descriptions of its tensors. It has passed no check yet."""
        directory = self.directory
        member = paths.FLAT_PROGRAM if directory.is_flat else paths.program(name)
        if self.is_in_build(name) and member not in directory.members:
            member, texts, entry = paths.whole_program(name), [], self.manifest.programs[name]
        else:
            is_raw = self._has_configs(name)
            configs = [paths.config(table, name) for table in raw.STOCK_TABLES] if is_raw else []
            texts = [directory.text(part) for part in (member, *configs)]
            entry = self._entry(name, texts, member)
        storages = Storages(directory, name, entry.same_storage, self._storages)
        with within_stack(directory.where(member)):
            if entry.needs:
                model = self._whole_model(name, entry, storages, samples)
            else:
                model = self._stock_model(name, member, texts, entry, storages)
                if samples:
                    model.samples = self._samples(model, storages)
        _tie(model, entry, directory.where(paths.MANIFEST))
        return model

    def _read_manifest(self) -> Manifest:
        if paths.MANIFEST not in self.directory.members:
            return Manifest(FORMAT_VERSION)
        text, where = self.directory.text(paths.MANIFEST), self.directory.where(paths.MANIFEST)
        manifest = json_io.try_decode(text, Manifest)
        if manifest is not None and manifest.format_version == FORMAT_VERSION:
            return manifest
        match document := json_io.plain_json(text, where):
            case {"format_version": int(version)} if version != FORMAT_VERSION:
                raise UnsupportedError(
                    f"{where}: has format version {version}, and this pt2kit reads version "
                    f"{FORMAT_VERSION}. Upgrade pt2kit."
                )
        return json_io.convert(document, Manifest, where)

    def _has_configs(self, name: str) -> bool:
        members = self.directory.members
        if self.directory.is_flat:
            return False
        pickles = [paths.pickled_table(table, name) for table in raw.STOCK_TABLES]
        has_configs = any(paths.config(table, name) in members for table in raw.STOCK_TABLES)
        for pickle in pickles:
            if has_configs and pickle in members:
                raise CorruptArchiveError(
                    f"{self.directory.where(pickle)}: stands beside a config of the same weights, "
                    f"so it is unclear which are meant. {_AGAIN}"
                )
        return has_configs or not any(pickle in members for pickle in pickles)

    def _entry(self, name: str, texts: list[bytes], member: str) -> ProgramEntry:
        entry, where = self.manifest.programs.get(name), self.directory.where(member)
        if entry is not None and not matches_digest(entry.digest, texts, where):
            if entry.needs:
                raise CorruptArchiveError(
                    f"{where}: was changed after it was saved, but the program itself lies in "
                    f"{paths.whole_program(name)}. {_AGAIN}"
                )
            warn(
                f"{where}: was changed after it was saved, so {paths.MANIFEST} is ignored for it. "
                "The program loads as stock torch would load it; save it again to fix this."
            )
            entry = None
        return entry or ProgramEntry("")

    def _stock_model(
        self, name: str, member: str, texts: list[bytes], entry: ProgramEntry, storages: Storages
    ) -> Model:
        where = self.directory.where(member)
        program, literals = read_program(texts[0], self.limits, where)
        if any(verifier.startswith(paths.NEEDS_PT2KIT) for verifier in program.verifiers):
            raise CorruptArchiveError(
                f"{where}: needs {paths.MANIFEST}, which is missing or does not describe it. "
                + _AGAIN
            )
        program.notes = entry.notes
        try:
            refine(program, entry.graphs)
        except (ValueError, LookupError, RecursionError) as error:
            raise CorruptArchiveError(
                f"{where}: does not fit {paths.MANIFEST}. {_AGAIN}"
            ) from error
        model = Model(name, program, where=where)
        for position, table in enumerate(raw.STOCK_TABLES, 1):
            if len(texts) > 1:
                config = self.directory.where(paths.config(table, name))
                text = known_config(texts[position], program, config)
                with blaming_newer_format(program):
                    model.table(table).update(raw.read_table(table, text, entry, storages))
            elif found := pickled.table_member(self.directory, table, name, schema_of(program)):
                model.table(table).update(pickled.read_table(found, storages))
        model.constants.update(pickled.read_literals(literals, self.directory))
        return model

    def _samples(self, model: Model, storages: Storages) -> Value:
        if not self.directory.is_flat:
            return storages.saved(paths.samples(model.name))
        if schema_of(model.program) < (5, 3) and pickled.FLAT_SAMPLES not in self.directory.members:
            return None
        return storages.saved(pickled.FLAT_SAMPLES)

    def _whole_model(
        self, name: str, entry: ProgramEntry, storages: Storages, samples: bool
    ) -> Model:
        member = paths.whole_program(name)
        where = self.directory.where(member)
        # Where the weights lie is a matter of this archive, and no part of the model.
        needs = [feature for feature in entry.needs if feature != paths.IN_BUILD]
        refuse_unknown_needs(needs, where)
        whole = json_io.decode(self.directory.text(member), WholeProgram, where)
        model = Model(name, whole.program, needs=needs, where=where)
        for table, values in whole.tables.items():
            for key, tagged in values.items():
                model.table(table)[key] = from_tagged(tagged, self.limits, where, storages.at)
        if samples:
            model.samples = from_tagged(whole.samples, self.limits, where, storages.at)
        return model


def _tie(model: Model, entry: ProgramEntry, where: str) -> None:
    for group in entry.tied:
        if not group or not all(name in model.table(table) for table, name in group):
            raise CorruptArchiveError(f"{where}: ties {quote(group)}, which are missing. {_AGAIN}")
        first = model.table(group[0][0])[group[0][1]]
        for table, name in group[1:]:
            other = model.table(table)[name]
            if type(other) is type(first) and (
                type(first) is not Tensor or _same_view(first, other)
            ):
                model.table(table)[name] = first


def _same_view(first: Tensor, other: Tensor) -> bool:
    return astuple(first)[:5] == astuple(other)[:5]
