"""An archive of any release, as checked programs, checked builds and extra files."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, Literal

from pt2kit.archive import paths, sharing
from pt2kit.archive.critical import IN_BUILD, refuse_unknown_features
from pt2kit.archive.directory import Directory
from pt2kit.archive.extra_files import decode_extra
from pt2kit.archive.layouts import pickled, raw
from pt2kit.archive.sharing import Builds, Programs
from pt2kit.archive.stock_form import refine
from pt2kit.archive.storages import Known, Storages
from pt2kit.checks.program import Checked, check_model
from pt2kit.container import File, Member, open_container
from pt2kit.container.read_plan import read_ahead
from pt2kit.errors import CorruptArchiveError, Pt2Error, Remedy, quote, warn
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import (
    DEFAULT_LIMITS,
    TRUST_ALL,
    TRUST_NOTHING,
    Limits,
    Trust,
    past_stack,
    within_stack,
)
from pt2kit.schema import json_io
from pt2kit.schema.manifest import (
    FORMAT_VERSIONS,
    Manifest,
    ProgramEntry,
    WholeProgram,
    matches_digest,
)
from pt2kit.schema.model import Model, Save
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import Tensor, Value
from pt2kit.versions.documents import read_manifest, read_program
from pt2kit.versions.newer import blaming_newer_format, known_config
from pt2kit.versions.releases import format_of

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild
    from pt2kit.container.pinning import Pin
    from pt2kit.container.sources import Source

#: What a caller can use: an exported program, a compiled build, or either.
Wanted = Literal["program", "build", "either"]
_RUN_COMPILED: Final = Remedy(
    "Load it with pt2kit.aoti_load_package, or run it with {runtime}.", runtime="aoti"
)


class Reader:
    """An open archive. It reads the index and the manifest at once, and never tensor data."""

    def __init__(
        self,
        f: File | Source,
        limits: Limits = DEFAULT_LIMITS,
        trust: Trust = TRUST_NOTHING,
        *,
        verify: bool = True,
        pin: Pin | None = None,
        warn: Callable[[str, str], object] = warn,
    ) -> None:
        if not isinstance(limits, Limits):
            raise TypeError(f"limits must be a pt2kit.Limits, not {quote(limits)}")
        self.container = open_container(f, limits=limits, verify=verify, pin=pin)
        try:
            self.directory = directory = Directory(self.container, limits)
            self.manifest = Manifest(FORMAT_VERSIONS[0])
            if paths.MANIFEST in directory.members:
                text = directory.text(paths.MANIFEST)
                self.manifest = read_manifest(text, directory.where(paths.MANIFEST))
        except BaseException:
            self.container.close()
            raise
        self.limits = limits
        self.trust = trust
        self.label = self.container.label
        self._warn = warn
        self._storages: Known = {}
        self._identity = object()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.container.close()
        if isinstance(error, RecursionError):
            raise past_stack(self.label) from None

    @cached_property
    def program_names(self) -> list[str]:
        if self.directory.is_flat:
            return [paths.DEFAULT_MODEL]
        files = self.directory.under(paths.MODELS)
        names = [file.removesuffix(".json") for file in files if file.endswith(".json")]
        for file, member in files.items():
            if not file.endswith(".json"):
                member.start()  # Reads its own header, in case the index garbled its name.
        held = [name for name, entry in self.manifest.programs.items() if IN_BUILD in entry.needs]
        return list(dict.fromkeys(names + held))

    @cached_property
    def build_files(self) -> dict[str, dict[str, Member]]:
        """The files of each compiled build."""
        builds: dict[str, dict[str, Member]] = {}
        for path, member in self.directory.under(paths.BUILDS).items():
            name, slash, file = path.partition("/")
            if slash:
                builds.setdefault(name, {})[file] = member
        return builds

    def select(self, names: Iterable[str] | str | None, wanted: Wanted = "either") -> list[str]:
        """What a ``model`` argument means: the models that it names or, if it is None, all."""
        programs = [] if wanted == "build" else self.program_names
        held = list(dict.fromkeys([*programs, *(() if wanted == "program" else self.build_files)]))
        if names is None:
            return held
        chosen = [names] if isinstance(names, str) else list(names)
        known = set(held)
        for name in chosen:
            if not isinstance(name, str):
                raise TypeError(f"model must be the name of a model, not {quote(name)}")
            if name not in known:
                raise self._no_such_model(name, held, wanted)
        return chosen

    def select_one(self, name: str | None, wanted: Wanted = "program") -> str:
        """Choose one model. Without a name it is the only one, or else ``model``."""
        if name is not None:
            return self.select([name], wanted)[0]
        held = (wanted == "either" and self.program_names) or self.select(None, wanted)
        if len(held) == 1 or paths.DEFAULT_MODEL in held:
            return held[0] if len(held) == 1 else paths.DEFAULT_MODEL
        raise self._no_such_model(None, held, wanted)

    def program(self, name: str, *, samples: bool = True) -> Checked:
        directory = self.directory
        entry = self.manifest.programs.get(name)
        member = paths.FLAT_PROGRAM if directory.is_flat else paths.program(name)
        configs = [paths.config(table, name) for table in raw.STOCK_TABLES]
        zips = [paths.samples(name)] if samples else []
        directory.prefetch([member, *configs, paths.whole_program(name)], zips)
        if entry is not None and IN_BUILD in entry.needs and member not in directory.members:
            member = paths.whole_program(name)
            texts = []
        else:
            parts = [member, *configs] if self._is_raw(name) else [member]
            texts = [directory.text(part) for part in parts]
            entry = self._current_entry(name, texts, member)
        storages = Storages(directory, name, entry.same_storage, self._storages)
        with within_stack(directory.where(member)):
            if entry.needs:
                model = self._whole_model(name, entry, storages, samples)
            else:
                model = self._stock_model(name, member, texts, entry, storages)
                model.samples = self._samples(model, storages) if samples else None
        _tie(model, entry, directory.where(paths.MANIFEST))
        model.writes = entry.writes
        model.save = self._save_of(name, is_recorded=entry is self.manifest.programs.get(name))
        return check_model(model, self.limits, self.trust)

    def build(self, name: str, trust: Trust | None = None) -> CheckedBuild:
        from pt2kit.archive.builds.read import read_build

        files = self.build_files[name]
        entry = self.manifest.builds.get(name)
        texts = (file for file in files if file.endswith((".json", ".cpp")))
        self.directory.prefetch(f"{paths.BUILDS}{name}/{file}" for file in texts)
        build = read_build(name, files, entry, self.directory, trust or self.trust, self._storages)
        if build.signature is not None:
            build.signature.model.save = self._save_of(name, is_recorded=True)
        return build

    def join(self, programs: Programs, builds: Builds) -> None:
        """Give these models the storages and objects in common that they had when saved."""
        if len(programs) + len(builds) > 1:
            sharing.join(self.manifest.same_weights, programs, builds)

    def state(self, names: Collection[str], known: Programs) -> list[sharing.State]:
        """What these models write to."""
        return sharing.state_of(*self.joined(names, known))

    def joined(self, names: Collection[str], known: Programs) -> tuple[Programs, Builds]:
        """Return these models, joined. Those not `known` are read on trust, as none is loaded."""
        trusting = self.trusting()
        names = set(names)
        programs = {
            n: known.get(n) or trusting.program(n, samples=False)
            for n in self.program_names
            if n in names
        }
        builds = {name: trusting.build(name) for name in self.build_files if name in names}
        self.join(programs, builds)
        return programs, builds

    @cached_property
    def records_all_sharing(self) -> bool:
        """Whether no two models can share state without the manifest saying so."""
        is_recorded = self.manifest.programs.keys() >= set(self.program_names)
        return len(self.select(None)) < 2 or (is_recorded and not self.manifest.saves)

    def survey(self, names: Iterable[str], *, samples: bool) -> Iterator[Checked]:
        """The programs among `names` that can be read at all, whatever trust they need."""
        for name in (name for name in names if name in self.program_names):
            with suppress(Pt2Error):
                yield self.trusting().program(name, samples=samples)

    def sharing_groups(self) -> list[list[str]]:
        """The sets of models that share state."""
        if self.manifest.sharing is not None:
            return self.manifest.sharing
        has_links = any(entry.same_storage for entry in self.manifest.programs.values())
        has_pickles = sum(paths.WEIGHTS_CONFIG in files for files in self.build_files.values()) > 1
        if len(self.select(None)) > 1 and (has_links or has_pickles):
            with suppress(Pt2Error):  # A fault in another model is no reason to refuse this one.
                return sharing.sharing_groups(self.state(self.select(None), {}))
        return []

    @cached_property
    def extra_members(self) -> dict[str, Member]:
        folder = paths.FLAT_EXTRA if self.directory.is_flat else paths.EXTRA
        return {**self.directory.under(folder), **self.directory.under(paths.BINARY_EXTRA)}

    def extra_files(self) -> dict[str, Any]:
        with read_ahead(self.extra_members.values()):
            return {name: self.extra_file(name, file) for name, file in self.extra_members.items()}

    def extra_file(self, name: str, member: Member) -> Any:
        kind = self.manifest.extra_files.get(name)
        where = self.directory.where(member.name)
        if kind == "json":
            self.limits.enforce("json_bytes", member.size, where)
        return decode_extra(member.read(), kind, where)

    def trusting(self) -> Reader:
        trusting = copy.copy(self)
        trusting.trust = TRUST_ALL
        trusting._warn = lambda *_: None
        return trusting

    def _no_such_model(self, name: str | None, held: list[str], wanted: Wanted) -> Pt2Error:
        builds = list(self.build_files)
        remedy = Remedy()
        noun = "compiled model" if wanted == "build" or not self.program_names else "program"
        if wanted == "program" and (name in builds or (builds and not held)):
            problem = f"has only compiled code for {quote(name or builds)}, and no exported program"
            remedy = _RUN_COMPILED
        elif name is None and held and all(map(paths.split_rank, held)):
            problem = "holds the programs of several ranks"
            template = (
                "Load it with pt2kit.distributed.load_module, or pass {model} with one of {}."
            )
            remedy = Remedy(template, quote(held, 1000), model=None)
        elif held:
            problem = f"holds several {noun}s" if name is None else f"holds no {noun} {quote(name)}"
            remedy = Remedy("Pass {model} with one of {}.", quote(held, 1000), model=None)
        elif wanted == "build":
            problem = "holds no compiled code"
            remedy = Remedy("Make some with pt2kit.aoti_compile_and_package.")
        else:
            problem = "holds no program"
            remedy = Remedy("Read its other files with pt2kit.open.")
        return Pt2Error(f"{self.label}: {problem}.", remedy)

    def _save_of(self, name: str, *, is_recorded: bool) -> Save:
        return Save(self._identity, self.manifest.saves.get(name, 0) if is_recorded else None)

    def _is_raw(self, name: str) -> bool:
        members = self.directory.members
        if self.directory.is_flat:
            return False
        pickles = [paths.pickled_table(table, name) for table in raw.STOCK_TABLES]
        has_configs = any(paths.config(table, name) in members for table in raw.STOCK_TABLES)
        for pickle in pickles:
            if has_configs and pickle in members:
                raise CorruptArchiveError(
                    f"{self.directory.where(pickle)}: stands beside a config of the same weights, "
                    "so it is unclear which are meant."
                )
        return has_configs or not any(pickle in members for pickle in pickles)

    def _current_entry(self, name: str, texts: list[bytes], member: str) -> ProgramEntry:
        """The manifest's entry for a program, unless the program was edited since."""
        entry = self.manifest.programs.get(name)
        where = self.directory.where(member)
        if entry is None or matches_digest(entry.digest, texts, where):
            return entry or ProgramEntry("")
        problem = f"{where}: was changed after it was saved"
        if entry.needs:
            whole = paths.whole_program(name)
            raise CorruptArchiveError(f"{problem}, but the program itself lies in {whole}.")
        self._warn(
            f"{problem}, so {paths.MANIFEST} is ignored for it.",
            "The program loads as torch would load it; save it again to fix this.",
        )
        return ProgramEntry("")

    def _stock_model(
        self, name: str, member: str, texts: list[bytes], entry: ProgramEntry, storages: Storages
    ) -> Model:
        directory = self.directory
        where = self.directory.where(member)
        program, literals = read_program(texts[0], self.limits, where)
        if any(verifier.startswith(paths.NEEDS_PT2KIT) for verifier in program.verifiers):
            raise CorruptArchiveError(
                f"{where}: needs {paths.MANIFEST}, which is missing or does not describe it."
            )
        program.notes = entry.notes
        try:
            refine(program, entry.graphs)
        except (ValueError, LookupError, RecursionError) as error:
            raise CorruptArchiveError(f"{where}: does not fit {paths.MANIFEST}.") from error
        model = Model(name, program, where=where)
        for position, table in enumerate(raw.STOCK_TABLES, 1):
            if len(texts) > 1:
                config = directory.where(paths.config(table, name))
                text = known_config(texts[position], program, config)
                with blaming_newer_format(program):
                    model.table(table).update(raw.read_config(table, text, entry, storages))
            elif found := pickled.table_member(directory, table, name, format_of(program)):
                model.table(table).update(pickled.read_table(found, storages))
        model.constants.update(pickled.read_literals(literals, directory))
        return model

    def _samples(self, model: Model, storages: Storages) -> Value:
        if not self.directory.is_flat:
            return storages.saved(paths.samples(model.name))
        is_there = pickled.FLAT_SAMPLES in self.directory.members
        is_due = is_there or format_of(model.program).has("sample inputs")
        return storages.saved(pickled.FLAT_SAMPLES) if is_due else None

    def _whole_model(
        self, name: str, entry: ProgramEntry, storages: Storages, samples: bool
    ) -> Model:
        member = paths.whole_program(name)
        where = self.directory.where(member)
        refuse_unknown_features(entry.needs, where)
        text = self.directory.text(member)
        with paused_gc():
            whole = json_io.decode(text, WholeProgram, where)
        # Where the weights lie is a matter of this archive, and no part of the model.
        needs = [feature for feature in entry.needs if feature != IN_BUILD]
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
            raise CorruptArchiveError(f"{where}: ties {quote(group)}, which are missing.")
        first = model.table(group[0][0])[group[0][1]]
        for table, name in group[1:]:
            other = model.table(table)[name]
            if type(other) is type(first) and (
                type(first) is not Tensor or first.view == other.view
            ):
                model.table(table)[name] = first
