"""Opening, uploading, listing and removing what a URL names."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

from pt2kit.container.files import label_of
from pt2kit.container.read_plan import GAP
from pt2kit.container.remote.backends import (
    HTTP,
    BackendObject,
    file_system,
    hub_commit,
    protocols_of,
    s3_authorities,
    s3_signer,
    web_options,
)
from pt2kit.container.remote.failures import StatusError, explained, retrying
from pt2kit.container.remote.http import HttpObject
from pt2kit.container.remote.source import RemoteSource
from pt2kit.container.sources import Source, spool
from pt2kit.container.urls import on_store_of, schemes_of
from pt2kit.errors import FileAccessError, NotAnArchiveError

# On these, an object appears only when its upload is complete. Others need a rename.
_ATOMIC_UPLOADS = HTTP | {"s3", "gs", "gcs", "abfs", "az", "hf", "oci", "oss"}


def open_url(url: str, magic: bytes, *, one_version: bool = False) -> Source:
    """Open a URL for reading. A long stream that does not begin with `magic` is cut short.

    With `one_version`, an object whose version the server does not tell comes in one request.
    """
    if (on_web := _on_web(url)) is not None:
        with explained(url, "read"):
            return retrying(is_known_host=False)(_open_by_http, url, on_web, magic, one_version)
    fs, path = file_system(url)
    # What a signed URL cannot do, such as pass a customer's key, the backend does or explains.
    with suppress(Exception):
        if (sign := s3_signer(fs, path)) is not None:
            signed = HttpObject(label_of(url), sign, {}, s3_authorities())
            return retrying(is_known_host=False)(_open_by_http, url, signed, magic, one_version)
    with explained(url, "read"):
        return retrying(is_known_host=False)(_open_by_backend, url, fs, path, magic, one_version)


def _on_web(url: str) -> HttpObject | None:
    """Return our own client for a web URL, unless it has options that only fsspec's takes."""
    scheme, *chain = schemes_of(url)
    if chain or scheme not in HTTP or (options := web_options(url, scheme)).keys() - {"headers"}:
        return None
    return HttpObject(label_of(url), lambda: str(url), options.get("headers") or {})


def _open_by_http(url: str, stored: HttpObject, magic: bytes, one_version: bool) -> Source:
    source: Source | None = None
    try:
        body, is_ranged = stored.start(GAP)
        if is_ranged and one_version and stored.size > GAP and not stored.has_version:
            body.close()
            body, is_ranged = stored.whole()
        with closing(body):
            if not is_ranged:
                return spool(label_of(url), body, magic)
            source = RemoteSource(url, stored, body.read(GAP))
            return source
    finally:
        if source is None:
            stored.close()


def _open_by_backend(url: str, fs: Any, path: str, magic: bytes, one_version: bool) -> Source:
    stored = BackendObject(label_of(url), fs, path)
    if stored.info.get("type") == "directory":
        raise NotAnArchiveError(
            f"{label_of(url)}: this is a remote folder.", "Download it first, or name a file."
        )
    if stored.size > GAP and (stored.has_version or not one_version) and stored.has_ranges():
        return RemoteSource(url, stored)
    # It is small, or of unknown size, or on a server without ranges: fetch it once, whole.
    with stored.whole() as stream:
        return spool(label_of(url), stream, magic)


def is_remote_folder(url: str) -> bool:
    """Tell whether a URL names a folder. On a web server it must end in a slash."""
    if url.endswith("/") or schemes_of(url)[0] in HTTP:
        return url.partition("?")[0].endswith("/")
    fs, path = file_system(url)
    with explained(url, "read"):
        fs.invalidate_cache(path)
        return bool(fs.isdir(path))


def at_one_revision(url: str) -> str:
    """A URL whose neighbours are of the same upload, on the one store that knows of such."""
    if schemes_of(url) != ["hf"]:
        return url
    with explained(url, "read"):
        fixed = hub_commit(*file_system(url))
    return url if fixed is None else on_store_of(url, f"hf://{fixed}")


@contextmanager
def upload(url: str) -> Iterator[IO[bytes]]:
    """A local file that is sent once it is whole, since closing a remote file would commit it."""
    on_web = _on_web(url)
    if on_web is None and url.endswith("/"):
        raise FileAccessError(f"{label_of(url)}: cannot write: it is a folder.", "Name a file.")
    fs, path = file_system(url) if on_web is None else (None, "")
    with tempfile.TemporaryDirectory(prefix="pt2kit-") as folder:
        local = os.path.join(folder, "upload")
        with open(local, "wb") as out:
            yield out
        with explained(url, "write"):
            if on_web is None:
                retrying(is_known_host=False)(_send, fs, local, path)
            else:
                with closing(on_web):
                    retrying(is_known_host=False)(on_web.put, local)


def _send(fs: Any, local: str, path: str) -> None:
    protocols = protocols_of(fs)
    if protocols & HTTP:  # Without a length the body is sent in chunks, which stores refuse.
        headers = {**fs.kwargs.get("headers", {}), "Content-Length": str(os.path.getsize(local))}
        options = {"allow_redirects": False, "raise_for_status": _require_success}
        fs.put_file(local, path, method="put", headers=headers, **options)
    elif protocols & _ATOMIC_UPLOADS:
        fs.put_file(local, path)
    else:
        draft = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            fs.put_file(local, draft)
            fs.mv(draft, path)
        except BaseException:
            with suppress(Exception):
                fs.rm_file(draft)
            raise


async def _require_success(answer: Any) -> None:
    if answer.status >= 300:
        answer.release()
        raise StatusError(answer.status)


def names_in(url: str) -> list[str] | None:
    """The files in a remote folder. None on a web server, which neither lists nor removes."""
    if schemes_of(url)[0] in HTTP:
        return None
    fs, path = file_system(url)
    with explained(url, "list"):
        fs.invalidate_cache(path)
        return [name.rpartition("/")[2] for name in fs.ls(path, detail=False)]


def remove(url: str) -> None:
    fs, path = file_system(url)
    with explained(url, "remove it"):
        fs.rm_file(path)


def location_of(url: str) -> tuple[str, str] | str:
    """Where the bytes lie, under any caches and archives: a store and a key, or a local path."""
    schemes = schemes_of(url)
    if len(schemes) > 1:
        url = on_store_of(url, url[url.rindex(f"::{schemes[-1]}") + 2 :])
    if schemes[-1] in HTTP:
        return "http", url
    fs, path = file_system(url)
    protocols = protocols_of(fs)
    return path if "file" in protocols else (min(protocols), path)
