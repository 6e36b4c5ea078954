"""Files from a newer torch: what is unknown but unused is dropped, and errors name the versions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import msgspec

from pt2kit import versions
from pt2kit.archive.programs import schema_of, version_note
from pt2kit.errors import CorruptArchiveError, NotRegisteredError, UnsupportedError, quote
from pt2kit.schema import documents
from pt2kit.schema.program import PayloadConfig, Program
from pt2kit.versions.releases import Number, release_number


def _writer(program: Program) -> Number:
    return release_number(program.torch_version) or (0, 0)


def is_unknown_release(program: Program) -> bool:
    return schema_of(program) > versions.NEWEST.schema or _writer(program) > versions.NEWEST.number


def known_config(text: bytes, program: Program, where: str) -> bytes:
    """A config of weights or constants, without the empty fields that a newer torch added."""
    if not is_unknown_release(program):
        return text
    document = documents.plain_json(text, where)
    if unknown := documents.drop_unknown(document, PayloadConfig):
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
        if _writer(program) > (release_number(running) or versions.NEWEST.number):
            written = quote(program.torch_version)
            error.args = (f"{error} The file is from torch {written}, and this is {running}.",)
        raise
