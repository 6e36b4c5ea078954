"""Opening a file through the cache: from a sound and current entry, or else by making one."""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import IO, Annotated, Final

import msgspec

from pt2kit.container.cache.download import Digests, Download, open_private
from pt2kit.container.cache.folder import ARCHIVE, LINK, OTHER, Cache, CachedFile, size_limit
from pt2kit.container.cache.reuse import UNREADABLE, find_copies, members_in
from pt2kit.container.files import is_url, label_of, wrong_digest
from pt2kit.container.log import log
from pt2kit.container.mapping import check_by_reading
from pt2kit.container.members import Member
from pt2kit.container.sources import FileSource, Source, open_path
from pt2kit.container.threads import run_tasks, usable_cores
from pt2kit.container.urls import Url, Version, without_caches, without_signature
from pt2kit.container.zip_index import sealed_digest
from pt2kit.errors import FileAccessError
from pt2kit.limits import Limits, Progress

_MOST_REPAIRS: Final = 2


class _Link(msgspec.Struct, frozen=True):
    """The entry that a URL last gave, and the store's version of it if that has any."""

    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}$")]
    version: Version | None
    #: It tells two downloads of the same content apart.
    nonce: str
    #: Whether some of its members were copied from other entries, and not seen at this URL.
    has_reused: bool


class Fetching:
    """One file on its way through the cache. With `magic` it is an archive."""

    def __init__(
        self,
        path: str,
        cache_dir: str,
        *,
        magic: bytes,
        limits: Limits,
        sha256: str | None,
        progress: Progress | None,
    ) -> None:
        self._path = without_caches(path)
        self._label = label_of(path)
        self._size_limit = size_limit()
        self._cache = Cache(cache_dir)
        self._magic = magic
        self._suffix = ARCHIVE if magic else OTHER
        self._limits = limits
        self._sha256 = sha256
        self._progress = progress
        self._needs_own_bytes = isinstance(path, Url) and path.needs_own_bytes
        self._has_reused = False
        self._key = _key_of(without_signature(self._path))
        self._link_path = self._cache.path / f"{self._key}{LINK}"

    def open(self) -> Source:
        """Return a checked entry. What is no sound archive is not kept, and comes as it is."""
        seen = self._read_link()
        entry = self._checked(self._current_entry(seen, is_new=False))
        repairs = 0
        while entry is None:
            with ExitStack() as turns:
                turns.enter_context(self._cache.turn("source", self._key))
                if self._sha256 is not None:  # Workers may have it from different mirrors.
                    turns.enter_context(self._cache.turn("content", self._sha256))
                link = self._read_link()
                if repairs < _MOST_REPAIRS:
                    entry = self._current_entry(None if link == seen else link, is_new=True)
                if entry is None:
                    return self._download()
            entry = self._checked(entry)  # Those who have waited do this at the same time.
            seen = link
            repairs += 1
        return entry

    def _current_entry(self, link: _Link | None, *, is_new: bool) -> CachedFile | None:
        """Open the entry that the pin, or else the store, vouches for.

        One without a version will do if it `is_new`, as another worker fetched it during this call.
        """
        if self._sha256 is not None and not self._needs_own_bytes:
            return self._entry(self._sha256)
        if link is None or self._sha256 not in (None, link.sha256):
            return None
        if self._needs_own_bytes and link.has_reused:
            return None
        from pt2kit.container.remote import is_current

        is_good = is_new if link.version is None else is_current(self._path, link.version)
        return self._entry(link.sha256) if is_good else None

    def _entry(self, sha256: str) -> CachedFile | None:
        return self._cache.open(sha256 + self._suffix, self._label)

    def _checked(self, entry: CachedFile | None) -> CachedFile | None:
        if entry is None or entry.is_intact(self._progress):
            return entry
        log.warning("%s: its copy in the cache is damaged, so it is fetched again.", self._label)
        with closing(entry):
            entry.remove()
        return None

    def _read_link(self) -> _Link | None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode(self._link_path.read_bytes(), type=_Link)
        return None

    def _download(self) -> Source:
        if is_url(self._path):
            from pt2kit.container.remote import Opening, open_url

            source = open_url(self._path, Opening(self._magic, keep=self._from_stream))
            if not source.remote:
                return source
        else:
            source = open_path(self._path, self._magic)
        with ExitStack() as opened:
            opened.callback(source.close)
            try:
                members = members_in(source, self._limits) if self._magic else []
            except UNREADABLE:  # The caller says what is wrong, and need not wait for the rest.
                opened.pop_all()
                return source
            return self._from_ranges(source, members)

    def _from_stream(self, stream: IO[bytes], size: int, version: Version | None) -> Source:
        with self._partial_file(version) as download:
            digests = download.fill_from_stream(stream, size, self._magic)
            return self._finish(download, digests, version)

    def _from_ranges(self, source: Source, members: list[Member]) -> Source:
        stored = getattr(source, "stored", None)
        version = stored and stored.version
        whole = self._sha256 or (stored and stored.sha256)
        sealed = sealed_digest(source) if members and not whole else None
        with self._partial_file(version) as download:
            with ExitStack() as origins:
                copies = []
                may_reuse = source.remote and not self._needs_own_bytes
                if may_reuse and (whole or sealed):
                    copies = find_copies(members, self._cache, self._limits, origins)
                elif may_reuse and members:
                    log.info("%s: no digest is known, so nothing is reused.", self._label)
                try:
                    download.resize(source.size)
                except FileAccessError:  # The disk may hold it in place of the earlier versions.
                    origins.close()
                    copies = []
                digests = download.fill(source, copies)
            if copies and digests.whole != whole and digests.sealed != sealed:
                log.warning("%s: its digest differs, so it is fetched in full.", self._label)
                digests = download.fill(source, [])
                copies = []
            self._has_reused = bool(copies)
            return self._finish(download, digests, version)

    @contextmanager
    def _partial_file(self, version: Version | None) -> Iterator[Download]:
        """Open the download. It stays after a failure, unless that is for lack of room."""
        stamp = _key_of(self._key, version or os.urandom(16))[:16]
        download = Download(self._cache, self._key, stamp, self._label, self._progress)
        with closing(download):
            try:
                yield download
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    download.discard()
                raise

    def _finish(self, download: Download, digests: Digests, version: Version | None) -> Source:
        if self._sha256 not in (None, digests.whole):
            download.discard()
            raise wrong_digest(self._label, digests.whole, str(self._sha256))
        with closing(download.content()) as file:
            if self._magic and not self._is_sound(file):
                download.discard()
                return FileSource(self._label, os.dup(file.fileno()))
        if (entry := self._checked(self._entry(digests.whole))) is None:
            entry = download.publish(digests.whole + self._suffix)
        else:  # Others may have its pages already.
            download.discard()
        link = _Link(digests.whole, version, os.urandom(8).hex(), self._has_reused)
        with suppress(OSError), open(self._link_path, "wb", opener=open_private) as out:
            out.write(msgspec.json.encode(link))
        self._cache.prune(self._size_limit)
        return entry

    def _is_sound(self, file: Source) -> bool:
        try:
            members = members_in(file, self._limits)
            run_tasks([partial(check_by_reading, member) for member in members], usable_cores())
        except UNREADABLE:
            return False
        return True


def _key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
