"""Files behind a URL, through fsspec. Only this module imports it, and only when it is used."""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from pt2kit.container.files import access_error, label_of, without_file_scheme
from pt2kit.container.sources import Source, spool
from pt2kit.errors import FileAccessError, NotAnArchiveError, Pt2Error, UnsupportedError

_READ_AHEAD = 64 << 10  # Enough for a header with a small member, or for most indexes.
_CHAIN = re.compile(r"[^\[?]*::")  # Not the :: of an IPv6 address or of a query.
_HTTP = frozenset({"http", "https"})
# On these, an object appears only when its upload is complete. Others need a rename.
_ATOMIC_UPLOADS = _HTTP | {"s3", "gs", "gcs", "abfs", "az", "hf", "oci", "oss"}
_INSTALL = {
    "http": "'pt2kit[remote]'",
    "https": "'pt2kit[remote]'",
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "hf": "huggingface_hub",
    "sftp": "fsspec paramiko",
    "ssh": "fsspec paramiko",
}


class RemoteSource(Source):
    """Reads by ranges. It keeps the file's tail, and the last range that each thread fetched."""

    step = 8 << 20
    remote = True

    def __init__(self, url: str, fs: Any, path: str, size: int, tail: bytes) -> None:
        super().__init__(label_of(url), size)
        self._url = url
        self._fs = fs
        self._path = path
        self._tail = size - len(tail), tail
        self._recent = threading.local()

    def expect(self, start: int, stop: int) -> None:
        self._require(start, stop - start)
        if start < stop:
            self._block(start, stop)

    def close(self) -> None:
        super().close()
        self._recent = threading.local()

    def _read(self, offset: int, size: int) -> bytes:
        size = min(size, self.step)
        start, data = self._block(offset, offset + size)
        return data[offset - start : offset - start + size]

    def _block(self, start: int, stop: int) -> tuple[int, bytes]:
        for first, data in (self._tail, getattr(self._recent, "block", self._tail)):
            if first <= start and stop <= first + len(data):
                return first, data
        stop = min(max(stop, start + _READ_AHEAD), self.size)
        with _explained(self._url, "read"):
            data = self._fs.cat_file(self._path, start=start, end=stop)
        if len(data) != stop - start:
            raise FileAccessError(
                f"{self.label}: asked for {stop - start:,} bytes and got {len(data):,}.",
                "The file may have changed on the server; open it again.",
            )
        self._recent.block = start, data
        return start, data


def open_url(url: str, magic: bytes) -> Source:
    label = label_of(url)
    fs, path = _file_system(url)
    with _explained(url, "read"):
        fs.invalidate_cache(path)  # A remembered listing may hold an older size.
        info = fs.info(path)
        if info.get("type") == "directory":
            raise NotAnArchiveError(
                f"{label}: this is a remote folder.", "Download it first, or name a file."
            )
        size, http = info.get("size"), bool(_protocols(fs) & _HTTP)
        if size and size > _READ_AHEAD:
            start = size - _READ_AHEAD
            tail = _http_tail(fs, path, size) if http else fs.cat_file(path, start=start, end=size)
            if len(tail) == _READ_AHEAD:
                return RemoteSource(url, fs, path, size, tail)
        # It is small, or of unknown size, or on a server without ranges: fetch it once, whole.
        with fs.open(path, "rb", **({"block_size": 0} if http else {})) as stream:
            return spool(label, stream, magic)


def _http_tail(fs: Any, path: str, size: int) -> bytes:
    # If the server ignores the range, cat_file takes the whole body; a file object refuses it.
    with fs.open(path, "rb", size=size, cache_type="none") as file, suppress(ValueError):
        file.seek(size - _READ_AHEAD)
        return file.read(_READ_AHEAD)
    return b""


@contextmanager
def upload(url: str) -> Iterator[IO[bytes]]:
    """A local file that is sent once it is whole, since closing a remote file would commit it."""
    fs, path = _file_system(url)
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        local = os.path.join(folder, "upload")
        with open(local, "wb") as out:
            yield out
        with _explained(url, "write"):
            _send(fs, local, path)


def names_in(url: str) -> list[str] | None:
    """The files in a remote folder. None on a web server, which neither lists nor removes."""
    fs, path = _file_system(url)
    if _protocols(fs) & _HTTP:
        return None
    with _explained(url, "list"):
        fs.invalidate_cache(path)
        return [name.rpartition("/")[2] for name in fs.ls(path, detail=False)]


def remove(url: str) -> None:
    fs, path = _file_system(url)
    with _explained(url, "remove it"):
        fs.rm_file(path)


def _send(fs: Any, local: str, path: str) -> None:
    protocols = _protocols(fs)
    if protocols & _ATOMIC_UPLOADS:
        fs.put_file(local, path, **({"method": "put"} if protocols & _HTTP else {}))
        return
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        fs.put_file(local, draft)
        fs.mv(draft, path)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(draft)
        raise


def location_of(url: str) -> tuple[str, str] | str:
    """Where the bytes lie, under any caches and archives: a store and a key, or a local path."""
    fs, path = _file_system(url.rpartition("::")[2] if _CHAIN.match(url) else url)
    protocols = _protocols(fs)
    return path if "file" in protocols else (min(protocols), path)


def _protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _file_system(url: str) -> tuple[Any, str]:
    with _explained(url, "connect"):
        try:
            from fsspec.core import url_to_fs

            outer, link, inner = url.rpartition("::")
            if (path := without_file_scheme(inner)) != inner:  # fsspec leaves %20 as it is.
                return url_to_fs(f"{outer}{link}file://{path}")
            return url_to_fs(url)
        except ImportError as error:
            scheme = url.partition("://")[0].rpartition("::")[2]
            package = _INSTALL.get(scheme, f"'fsspec[{scheme}]'")
            raise UnsupportedError(
                f"{label_of(url)}: {scheme}:// needs a package that is not installed.",
                f"Run: pip install {package}",
            ) from error


@contextmanager
def _explained(url: str, action: str) -> Iterator[None]:
    """Each backend has exceptions of its own, with no common base."""
    try:
        yield
    except Pt2Error:
        raise
    except Exception as error:
        cause: BaseException = error
        # fsspec's HTTP backend calls every failure "not found", a refused login included.
        if isinstance(error, FileNotFoundError) and _hides_another_failure(error):
            cause = error.__cause__ or error
        if (status := getattr(cause, "status", None)) is not None:  # Its text has the whole URL.
            cause = OSError(f"the server answered {status}")
        remedy = "Check the URL, the connection and your credentials."
        raise access_error(label_of(url), action, cause, remedy) from error


def _hides_another_failure(error: FileNotFoundError) -> bool:
    cause = error.__cause__
    return type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", 0) != 404
