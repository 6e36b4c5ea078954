"""Files from a newer torch: what is unknown but unused is dropped, and errors name the versions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from pt2kit.errors import CorruptArchiveError, NotRegisteredError, UnsupportedError, quote
from pt2kit.schema import json_io
from pt2kit.schema.program import PayloadConfig, Program
from pt2kit.versions.releases import NEWEST, Version, release_number, schema_of

_UPGRADE = "Upgrade pt2kit, or save the program again with an older target."


def _exporter(program: Program) -> Version:
    return release_number(program.torch_version) or (0, 0)


def _is_unknown_release(program: Program) -> bool:
    return schema_of(program) > NEWEST.schema or _exporter(program) > NEWEST.number


def _both_versions(torch_version: object, schema: Version) -> str:
    theirs, ours = ("{}.{}".format(*numbers) for numbers in (schema, NEWEST.schema))
    return (
        f"The file is from torch {quote(torch_version)} (schema {theirs}), and this pt2kit knows "
        f"up to torch {NEWEST.name} (schema {ours})."
    )


def unknown(thing: str, torch_version: object, schema: Version) -> UnsupportedError:
    """`thing` has the place, and what was found there."""
    return UnsupportedError(
        f"{thing} is unknown. {_both_versions(torch_version, schema)}", _UPGRADE
    )


def refuse_unknown_keys(
    document: Any, kind: type, torch_version: object, schema: Version, where: str
) -> None:
    """Drop the keys that `kind` lacks if they hold nothing, and refuse the others."""
    if keys := json_io.drop_unknown(document, kind):
        raise unknown(f"{where}: {quote(min(keys), 300)}", torch_version, schema)


def known_config(text: bytes, program: Program, where: str) -> bytes:
    """A config of weights or constants, without the empty fields that a newer torch added."""
    if not _is_unknown_release(program):
        return text
    document = json_io.plain_json(text, where)
    refuse_unknown_keys(document, PayloadConfig, program.torch_version, schema_of(program), where)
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
        if not _is_unknown_release(program):
            raise
        note = _both_versions(program.torch_version, schema_of(program))
        raise CorruptArchiveError(f"{error.problem} {note}", _UPGRADE) from error


@contextlib.contextmanager
def blaming_older_torch(program: Program, running: str) -> Iterator[None]:
    """Name both versions if the running torch lacks something and the writer's was newer."""
    try:
        yield
    except (NotRegisteredError, UnsupportedError) as error:
        if _exporter(program) <= (release_number(running) or NEWEST.number):
            raise
        note = f"The file is from torch {quote(program.torch_version)}, and this is {running}."
        raise type(error)(f"{error.problem} {note}", error.remedy) from error
