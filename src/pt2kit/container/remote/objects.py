"""Opening, listing and removing what a URL names."""

from __future__ import annotations

import errno
import os
from contextlib import closing
from typing import Any

from pt2kit.container.files import label_of
from pt2kit.container.log import log
from pt2kit.container.read_plan import GAP
from pt2kit.container.remote.backends import (
    HTTP,
    BackendObject,
    file_system,
    fresh_info,
    hub_commit,
    is_s3,
    protocols_of,
    signed_object,
)
from pt2kit.container.remote.failures import attempt, explained, is_unanswered, retrying
from pt2kit.container.remote.http import web_object
from pt2kit.container.remote.source import Opening, RemoteSource, open_on_web
from pt2kit.container.sources import FileSource, Source
from pt2kit.container.urls import (
    BLOCK_CACHES,
    FILE_CACHES,
    Version,
    on_store_of,
    schemes_of,
    without_caches,
)
from pt2kit.errors import FileAccessError, NotAnArchiveError, Pt2Error


def open_url(url: str, opening: Opening) -> Source:
    """Open one version of what a URL names."""
    if opening.is_peek:  # It is about to be replaced, or read in full.
        url = without_caches(url)
    elif BLOCK_CACHES & set(schemes_of(url)):
        log.warning("%s: blockcache can mix two versions, so it is not used.", label_of(url))
        url = without_caches(url, BLOCK_CACHES)
    if schemes_of(url)[0] in HTTP:
        return attempt(url, "read", lambda: open_on_web(url, web_object(url), opening))
    fs, path = file_system(url)
    if schemes_of(url)[0] in FILE_CACHES:
        return attempt(url, "read", _open_cached_file, url, fs, path)
    if not is_s3(fs):
        return attempt(url, "read", _open_by_backend, url, fs, path, opening)
    with explained(url, "read"):
        try:
            signed = signed_object(url, fs, path)
            return retrying(is_known_host=False)(open_on_web, url, signed, opening)
        except Exception as error:
            if isinstance(error, Pt2Error) or is_unanswered(error):
                raise
            reason = str(error) if isinstance(error, ValueError) else "a signed URL failed"
    # What a signed URL cannot do, such as pass a customer's key, the backend does or explains.
    source = attempt(url, "read", _open_by_backend, url, fs, path, opening)
    log.warning("%s: s3fs reads it, which is slower, since %s.", label_of(url), reason)
    return source


def _open_cached_file(url: str, fs: Any, path: str) -> Source:
    """Read the cache's own copy, since the store's size and date may be of another version."""
    with fs.open(path, "rb") as file:
        return FileSource(label_of(url), os.dup(file.fileno()))


def _open_by_backend(url: str, fs: Any, path: str, opening: Opening) -> Source:
    stored = BackendObject(label_of(url), fs, path)
    if stored.info.get("type") == "directory":
        raise NotAnArchiveError(
            f"{label_of(url)}: this is a remote folder.", "Download it first, or name a file."
        )
    if stored.size > GAP and (stored.version is not None or opening.is_peek):
        return RemoteSource(url, stored)
    with stored.whole() as stream:
        return opening.read_whole(url, stream, stored)


def is_current(url: str, version: Version) -> bool:
    """Ask the store whether `url` still names this version."""
    if len(schemes_of(url)) > 1:  # A reproducible tar file gives every version one date.
        return False
    if schemes_of(url)[0] in HTTP:
        with explained(url, "read"):
            stored = web_object(url)
    else:
        fs, path = file_system(url)
        if not version.place:
            return attempt(url, "read", BackendObject, label_of(url), fs, path).version == version
        try:
            stored = signed_object(url, fs, path)  # It was read through a signed URL.
        except ValueError:
            return False
    try:
        with closing(stored):
            return attempt(url, "read", stored.is_at, version)
    except FileAccessError as error:
        if error.errno in (errno.EACCES, errno.EOPNOTSUPP):  # Of this request, but maybe no other.
            return False
        raise


def is_remote_folder(url: str) -> bool:
    """Tell whether a URL names a folder. On a web server it must end in a slash."""
    url = without_caches(url)
    if url.endswith("/") or schemes_of(url)[0] in HTTP:
        return url.partition("?")[0].endswith("/")
    try:
        return attempt(url, "read", fresh_info, *file_system(url))["type"] == "directory"
    except FileNotFoundError:
        return False
    except PermissionError:  # A bucket that cannot be listed says so of a folder.
        return True


def at_one_revision(url: str) -> str:
    """A URL whose neighbours are of the same upload, on the one store that knows of such."""
    if schemes_of(url) != ["hf"]:
        return url
    fixed = attempt(url, "read", hub_commit, *file_system(url))
    return url if fixed is None else on_store_of(url, f"hf://{fixed}")


def names_in(url: str) -> list[str] | None:
    """The files in a remote folder. None on a web server, which neither lists nor removes."""
    url = without_caches(url)
    if schemes_of(url)[0] in HTTP:
        return None
    fs, path = file_system(url)

    def listed() -> list[str]:
        fs.invalidate_cache(path)
        return [name.rpartition("/")[2] for name in fs.ls(path, detail=False)]

    return attempt(url, "list", listed)


def remove(url: str) -> None:
    fs, path = file_system(without_caches(url))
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
