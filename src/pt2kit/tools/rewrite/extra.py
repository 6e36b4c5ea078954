"""Reading and setting one extra file, with every other member copied as it is."""

from __future__ import annotations

import codecs
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from pt2kit.archive import paths
from pt2kit.archive.destination import refuse_replacing_other
from pt2kit.archive.directory import Directory
from pt2kit.archive.extra_files import ExtraKind, encode_extra
from pt2kit.archive.reader import Reader
from pt2kit.container import Buffer, Entry, File, Member, Payload, Zip, atomic_output, read_all
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.container.zip_index import sealed_digest
from pt2kit.errors import Pt2Error, quote
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress
from pt2kit.schema.json_io import is_json, plain_json
from pt2kit.schema.manifest import FORMAT_VERSIONS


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
        remedy = f"Choose one of {quote(list(members), 1000)}." if members else "It has none."
        raise Pt2Error(f"{reader.label}: has no extra file {quote(name)}.", remedy)
    return members[name]


def set_extra(
    src: File,
    dst: File,
    name: str,
    content: Any,
    *,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write an archive again with the extra file `name` added or replaced. No program is parsed.

    `content` is text, bytes or a JSON value, and comes back as it went in.
    """
    src, dst = bind_urls(src, dst, storage_options=storage_options, cache_dir=cache_dir)
    _, data, kind = encode_extra(name, content, "")
    put_extra(src, dst, name, Buffer(data), {name: kind}, limits, progress)


def put_extra(
    src: File,
    dst: File,
    name: str,
    content: Payload,
    kinds: Mapping[str, ExtraKind],
    limits: Limits,
    progress: Progress | None,
) -> None:
    """Set one extra file. It keeps the type that it loads as, unless `kinds` gives another."""
    # The source closes first, since Windows cannot replace an open file.
    with atomic_output(dst, [src]) as out, Reader(src, limits) as reader:
        refuse_replacing_other(dst, [src])
        directory = reader.directory
        members = dict[str, Payload](reader.container.members)
        root = directory.root
        old_kind = reader.manifest.extra_files.get(name)
        if (kind := kinds.get(name, old_kind)) == "json":
            content = _checked_json(content, f"{reader.label}: the extra file {quote(name)}")
        if kind != old_kind:
            members[root + paths.MANIFEST] = _manifest_with(directory, name, kind)
        folder = paths.FLAT_EXTRA if directory.is_flat else paths.EXTRA
        member = root + (folder if _is_text(content) else paths.BINARY_EXTRA) + name
        if (old := reader.extra_members.get(name)) is not None and old.name != member:
            del members[old.name]
        members[member] = content
        zip_like(directory, members).write(out, progress)


def zip_like(directory: Directory, members: Mapping[str, Payload]) -> Zip:
    """Plan a zip file of `members`, which are named as in the container of `directory`."""
    # An unpacked folder may be the root itself, which a zip file must name.
    prefix = "" if directory.root or directory.is_flat else f"{paths.ROOT}/"
    entries = (Entry(prefix + path, data) for path, data in members.items())
    return Zip(entries, digest=sealed_digest(directory.container.source) is not None)


def _manifest_with(directory: Directory, name: str, kind: ExtraKind) -> Payload:
    """Set an extra file's kind in the manifest, as JSON so that it keeps its format version."""
    document: Any = {"format_version": FORMAT_VERSIONS[0]}
    if paths.MANIFEST in directory.members:
        document = plain_json(directory.text(paths.MANIFEST), directory.where(paths.MANIFEST))
    kinds = {**document.get("extra_files", {}), name: kind}
    document["extra_files"] = {key: value for key, value in kinds.items() if value is not None}
    return Buffer(json.dumps(document).encode())


def _is_text(content: Payload) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for chunk in content.chunks():
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _checked_json(content: Payload, where: str) -> Payload:
    """Check that `content` is JSON, and return the very bytes that were checked."""
    data = read_all(content)
    try:
        if not is_json(json.loads(data)):
            raise ValueError("a number is not finite")
    except (ValueError, RecursionError) as error:
        raise Pt2Error(
            f"{where} loads as a JSON value, and the new content is none ({error}).",
            "Pass valid JSON.",
        ) from error
    return Buffer(data)
