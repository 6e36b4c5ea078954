"""Files from a newer torch: what is unknown but unused is dropped, and errors name the versions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from pt2kit.errors import CorruptArchiveError, NotRegisteredError, UnsupportedError, quote
from pt2kit.schema import json_io
from pt2kit.schema.program import SCHEMA_VERSION, PayloadConfig, Program
from pt2kit.versions.releases import NEWEST, Version, release_number


def _writer(program: Program) -> Version:
    return release_number(program.torch_version) or (0, 0)


def is_unknown_release(program: Program) -> bool:
    return schema_of(program) > NEWEST.schema or _writer(program) > NEWEST.number


def known_config(text: bytes, program: Program, where: str) -> bytes:
    """A config of weights or constants, without the empty fields that a newer torch added."""
    if not is_unknown_release(program):
        return text
    document = json_io.plain_json(text, where)
    if unknown := json_io.drop_unknown(document, PayloadConfig):
        note = version_note(program.torch_version, schema_of(program))
        raise UnsupportedError(f"{where}: {quote(min(unknown), 300)} is unknown. {note}")
    try:
        return msgspec.json.encode(document)
    except (UnicodeError, RecursionError):
        return text  # Its reader says what is wrong.


@contextlib.contextmanager
def blaming_newer_format(program: Program) -> Iterator[None]:
    """What looks like damage in a file of an unknown release is more likely a new feature."""
    try:
        yield
    except CorruptArchiveError as error:
        if is_unknown_release(program):
            error.args = (f"{error} {version_note(program.torch_version, schema_of(program))}",)
        raise


@contextlib.contextmanager
def blaming_older_torch(program: Program, running: str) -> Iterator[None]:
    """Name both versions if the running torch lacks something and the writer's was newer."""
    try:
        yield
    except (NotRegisteredError, UnsupportedError) as error:
        if _writer(program) > (release_number(running) or NEWEST.number):
            written = quote(program.torch_version)
            error.args = (f"{error} The file is from torch {written}, and this is {running}.",)
        raise


def schema_of(program: Program) -> tuple[int, int]:
    return program.schema_version.major, program.schema_version.minor


def schema_of_document(document: dict[str, Any]) -> tuple[int, int]:
    match document.get("schema_version"):
        case {"major": int(major), "minor": int(minor)}:
            return major, minor
    return 0, 0


def version_note(torch_version: object, schema: tuple[int, int]) -> str:
    """For an error about something unknown: both versions, and what to do."""
    known = f"{SCHEMA_VERSION[0]}.{SCHEMA_VERSION[1]}"
    return (
        f"The file is from torch {quote(torch_version)} (schema {schema[0]}.{schema[1]}), and this "
        f"pt2kit knows up to torch {NEWEST.name} (schema {known}). Upgrade pt2kit, or "
        "save the program again with an older target."
    )


def refuse_unknown(document: dict[str, Any], where: str) -> None:
    """Drop the unknown keys of a program that hold nothing, and refuse the others."""
    if unknown := json_io.drop_unknown(document, Program):
        note = version_note(document.get("torch_version"), schema_of_document(document))
        raise UnsupportedError(f"{where}: {quote(min(unknown), 300)} is unknown. {note}")
