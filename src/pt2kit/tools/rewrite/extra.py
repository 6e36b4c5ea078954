"""Reading and setting one extra file, with every other member copied as it is."""

from __future__ import annotations

import codecs

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.reader import Reader
from pt2kit.container import Entry, File, Member, Payload, atomic_output, read_all, write_zip
from pt2kit.errors import Pt2Error, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress


class ExtraInfo(msgspec.Struct, frozen=True):
    name: str
    bytes: int
    type: str
    """What it loads as: text, bytes or json."""


def extra_type(reader: Reader, name: str) -> str:
    is_binary = paths.BINARY_EXTRA + name in reader.directory.members
    return reader.manifest.extra_files.get(name) or ("bytes" if is_binary else "text")


def list_extras(reader: Reader) -> list[ExtraInfo]:
    members = reader.extra_members.items()
    return [ExtraInfo(name, member.size, extra_type(reader, name)) for name, member in members]


def find_extra(reader: Reader, name: str) -> Member:
    members = reader.extra_members
    if name not in members:
        others = f"Choose one of {quote(list(members), 1000)}" if members else "It has none"
        raise Pt2Error(f"{reader.label}: has no extra file {quote(name)}. {others}.")
    return members[name]


def set_extra(
    src: File,
    dst: File,
    name: str,
    content: Payload,
    *,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
) -> None:
    """Add or replace an extra file. No program is parsed, so this suits any release."""
    # The source closes first, since Windows cannot replace an open file.
    with atomic_output(dst) as out, Reader(src, limits=limits) as reader:
        directory = reader.directory
        marker = paths.FLAT_PROGRAM if directory.is_flat else paths.FORMAT
        root = directory.members[marker].name.removesuffix(marker)
        folder = paths.FLAT_EXTRA if directory.is_flat else paths.EXTRA
        if extra_type(reader, name) == "json":
            _require_json(content, f"{reader.label}: the extra file {quote(name)}")
        new = Entry(root + (folder if _is_text(content) else paths.BINARY_EXTRA) + name, content)
        old = reader.extra_members.get(name)
        if old is not None and old.name.startswith(root + paths.BINARY_EXTRA):
            new = Entry(old.name, content) if name in reader.manifest.extra_files else new
        members = reader.container.members.values()
        entries = [new if member is old else Entry(member.name, member) for member in members]
        entries += [new] if old is None else []
        # An unpacked folder may be the root itself, which a zip file must name.
        prefix = "" if root or directory.is_flat else f"{paths.ROOT}/"
        write_zip(out, [Entry(prefix + entry.name, entry.payload) for entry in entries], progress)


def _is_text(content: Payload) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for chunk in content.chunks():
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _require_json(content: Payload, where: str) -> None:
    try:
        msgspec.json.decode(read_all(content))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Pt2Error(
            f"{where} loads as a JSON value, and the new content is none ({error}). "
            "Pass valid JSON."
        ) from error
