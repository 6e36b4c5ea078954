"""Models and other files to the members of an archive, for one torch release."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.critical import find_needs, stub
from pt2kit.archive.draft import Payloads, pad_to_whole_elements
from pt2kit.archive.extra_files import encode_extra
from pt2kit.archive.guard_nodes import assert_guards
from pt2kit.archive.layouts import pickled, raw
from pt2kit.archive.layouts.torch_save import write_saved
from pt2kit.archive.program_json import digest
from pt2kit.archive.stock_form import lower
from pt2kit.container import Buffer, Entry, File, Payload, write_zip
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.limits import UNLIMITED, Progress
from pt2kit.schema import json_io
from pt2kit.schema.manifest import (
    FORMAT_VERSION,
    TABLES,
    Manifest,
    ProgramEntry,
    Table,
    WholeProgram,
)
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.program import PayloadConfig, Program, SchemaVersion
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.values import Storage
from pt2kit.versions.downgrade.steps import downgrade
from pt2kit.versions.releases import Release

_EMPTY_CONFIG = msgspec.json.encode(PayloadConfig({}))


class Writer:
    """Collects members in memory, without tensor data, so that a refusal touches no file.

    With `is_explicit` the release must read the result, so a critical feature is an error.
    """

    def __init__(self, release: Release, *, is_explicit: bool, protocol: int = 2) -> None:
        self.release, self.is_explicit, self.protocol = release, is_explicit, protocol
        self.is_flat = release.layout == "flat"
        self.manifest = Manifest(FORMAT_VERSION)
        self.payloads = Payloads()
        self._entries: list[Entry] = []

    def add_file(self, name: str, payload: Payload | bytes) -> None:
        self._entries.append(
            Entry(name, Buffer(payload) if isinstance(payload, bytes) else payload)
        )

    def add_extra_files(self, files: Mapping[str, Any]) -> None:
        folder = paths.FLAT_EXTRA if self.is_flat else paths.EXTRA
        for name, value in files.items():
            member, data, kind = encode_extra(name, value, folder)
            self.add_file(member, data)
            if kind is not None:
                self.manifest.extra_files[name] = kind

    def add_model(self, model: Model, usage: Usage) -> None:
        """`usage` comes from the checks, which the model must have passed."""
        check_model_name(model.name)
        if self.is_flat and self.manifest.programs:
            raise UnsupportedError(
                f"torch {self.release.name} reads one program from a file, and {quote(model.name)} "
                'is a second. Save each to its own file, or choose target="2.8" or later.'
            )
        program = replace(model.program, schema_version=SchemaVersion(*self.release.schema))
        model = replace(model, program=self._prepared(program))
        model.name = paths.DEFAULT_MODEL if self.is_flat else model.name
        lowered = lower(model, usage, self.release)
        self.payloads.begin(model.name)
        entry = ProgramEntry("", tied=_tied_groups(model))
        if needs := find_needs(model, usage, lowered, self.release):
            self._accept_needs(model, needs)
            entry.needs = list(needs)
            texts = self._add_whole(model, entry)
        else:
            entry.notes, entry.graphs = model.program.notes, lowered.graphs
            texts = [self._program_text(lowered.program), *self._add_tables(model, entry)]
            self._add_samples(model.name, model.samples)
        self.add_file(paths.FLAT_PROGRAM if self.is_flat else paths.program(model.name), texts[0])
        for table, text in zip(raw.STOCK_TABLES, texts[1:], strict=False):
            self.add_file(paths.config(table, model.name), text)
        entry.digest, entry.same_storage = digest(texts), self.payloads.same_storage
        self.manifest.programs[model.name] = entry

    def add_model_in_build(self, model: Model, stored: Mapping[Storage, str]) -> None:
        """A program whose `stored` weights lie in a build's blob. torch's members leave it out."""
        self.payloads.begin(model.name)
        entry = ProgramEntry("", [*model.needs, paths.IN_BUILD], tied=_tied_groups(model))
        self._add_whole_program(model, stored)
        entry.same_storage = self.payloads.same_storage
        self.manifest.programs[model.name] = entry

    def write(self, f: File, progress: Progress | None = None) -> None:
        if self.is_flat:
            if not self.manifest.programs:
                raise UnsupportedError(
                    f"A file for torch {self.release.name} must hold a program. "
                    'Add one, or choose target="2.8" or later.'
                )
            root, header = "", {paths.FLAT_VERSION: "{}.{}".format(*self.release.schema)}
        else:
            root, header = f"{paths.ROOT}/", {paths.FORMAT: "pt2", paths.ARCHIVE_VERSION: "0"}
            header |= {".data/version": "6\n", paths.BYTE_ORDER: "little"}
        entries = [Entry(name, Buffer(text.encode())) for name, text in header.items()]
        entries.append(Entry(paths.MANIFEST, Buffer(_encode(self.manifest))))
        entries += [*self._entries, *self.payloads.entries]
        write_zip(f, [Entry(root + entry.name, entry.payload) for entry in entries], progress)

    def _prepared(self, program: Program) -> Program:
        if self.release.layout == "raw":
            return program
        prepared = json_io.to_plain(program)
        assert_guards(prepared, self.release, UNLIMITED)
        return msgspec.convert(prepared, Program, str_keys=True)

    def _program_text(self, program: Program) -> bytes:
        if not self.is_explicit and self.release.layout == "raw":
            return _encode(program)
        document = downgrade(json_io.to_plain(program), self.release)
        if self.release.number < (2, 7):
            # It expects inf and NaN as bare words, which msgspec cannot write.
            return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
        return _encode(document)

    def _accept_needs(self, model: Model, needs: dict[str, str]) -> None:
        listing = "; ".join(f"{feature} (in {place})" for feature, place in needs.items())
        if self.is_explicit or self.release.layout != "raw":
            raise UnsupportedError(
                f"Program {quote(model.name)} cannot be written for torch {self.release.name}, "
                f"which cannot read: {listing}. Choose a newer target, or none for a file that "
                "only pt2kit reads."
            )
        warn(
            f"Program {quote(model.name)} will load only with pt2kit, since torch "
            f"{self.release.name} cannot read: {listing}."
        )

    def _add_tables(self, model: Model, entry: ProgramEntry) -> list[bytes]:
        """Plan the weights and constants, and return their configs if the layout has any."""
        if self.release.layout == "raw":
            pad_to_whole_elements(value for _, _, value in model.entries())
            return [
                raw.write_table(table, model, self.payloads, entry, self.protocol)
                for table in raw.STOCK_TABLES
            ]
        for table in raw.STOCK_TABLES:
            member = pickled.write_table(table, model, self.payloads, self.protocol, self.is_flat)
            self._entries.append(member)
        return []

    def _add_samples(self, name: str, samples: object) -> None:
        member = pickled.FLAT_SAMPLES if self.is_flat else paths.samples(name)
        self.add_file(member, b"" if samples is None else write_saved(samples, self.protocol)[0])

    def _add_whole(self, model: Model, entry: ProgramEntry) -> list[bytes]:
        self._add_whole_program(model, {})
        self._add_samples(model.name, None)
        return [_encode(stub(model.program, entry.needs)), _EMPTY_CONFIG, _EMPTY_CONFIG]

    def _add_whole_program(self, model: Model, stored: Mapping[Storage, str]) -> None:
        def weight(storage: Storage) -> str:
            return stored.get(storage) or self.payloads.raw(storage, f"{paths.WEIGHTS}weight_")

        def sample(storage: Storage) -> str:
            return self.payloads.raw(storage, f"{paths.SAMPLES}input_")

        tables = {
            table: {name: to_tagged(value, weight) for name, value in model.table(table).items()}
            for table in TABLES
        }
        whole = WholeProgram(model.program, tables, to_tagged(model.samples, sample))
        self.add_file(paths.whole_program(model.name), _encode(whole))


def check_model_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"The name of a model must be a str, not {quote(name)}")
    if not name.isprintable() or name in ("", ".", "..") or "/" in name or "\\" in name:
        raise ValueError(
            f"{quote(name)} cannot name a model, since it becomes part of a file name. "
            "Choose one without slashes or control characters."
        )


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
            f"The text {quote(error.object)} is not valid Unicode, so JSON cannot hold it. "
            "Remove the lone surrogate from it."
        ) from error
