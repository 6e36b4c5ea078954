"""fsspec's file systems: finding the one for a URL, and reading one version of an object on it."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import IO, Any
from urllib.parse import quote, urlsplit

from pt2kit.container.files import label_of, without_file_scheme
from pt2kit.container.remote import failures
from pt2kit.container.remote.failures import changed, explained
from pt2kit.container.urls import options_of, schemes_of
from pt2kit.errors import UnsupportedError

HTTP = frozenset({"http", "https"})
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
#: Beside the asynchronous ones. Others, such as tar and ftp, have one handle for all reads.
_FOR_THREADS = frozenset({"memory", "file", "hf"})
#: What each backend calls the version of an object, or at least the time of its last change.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash", "sha", "Digest", "Content-MD5"),
    *("Last-Modified", "last_modified", "mtime", "modify", "created", "size"),
)
_SIGNED_FOR = 3600


def file_system(url: str) -> tuple[Any, str]:
    with explained(url, "connect"):
        schemes = schemes_of(url)
        try:
            from fsspec.core import url_to_fs

            options = {scheme: _options(url, scheme) for scheme in schemes}
            outer, link, inner = url.rpartition("::")
            if (path := without_file_scheme(inner)) != inner:  # fsspec leaves %20 as it is.
                url = f"{outer}{link}file://{path}"
            elif schemes[-1] in HTTP:
                url = quote(url, safe="".join(map(chr, range(33, 127))))
            return url_to_fs(str(url), **(options if len(schemes) > 1 else options[schemes[0]]))
        except ImportError as error:
            scheme = url.partition("://")[0].rpartition("::")[2]
            package = _INSTALL.get(scheme, f"'fsspec[{scheme}]'")
            raise UnsupportedError(
                f"{label_of(url)}: {scheme}:// needs a package that is not installed.",
                f"Run: pip install {package}",
            ) from error


def _options(url: str, scheme: str) -> dict[str, Any]:
    if scheme not in HTTP:
        return options_of(url, scheme)
    import aiohttp

    # By default aiohttp respells a signed URL, and cuts off any transfer after five minutes.
    timeout = aiohttp.ClientTimeout(sock_connect=failures.STALLED, sock_read=failures.STALLED)
    given = web_options(url, scheme)
    return {
        "encoded": True,
        **given,
        "client_kwargs": {"timeout": timeout, **given.get("client_kwargs", {})},
    }


def web_options(url: str, scheme: str) -> dict[str, Any]:
    """Return the options of fsspec's configuration for the web, overridden by those of `url`."""
    try:
        from fsspec.config import conf
    except ImportError:
        conf = {}
    return {
        **conf.get("http", {}),
        **conf.get("https", {}),
        **options_of(url, scheme),
    }


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def s3_signer(fs: Any, path: str) -> Callable[[], str] | None:
    """What makes a signed URL for an object, unless only botocore can reach its server."""
    from urllib.request import getproxies, proxy_bypass

    if type(fs).__name__ != "S3FileSystem" or fs.req_kw:
        return None
    if not path.partition("/")[2]:  # A bucket's own URL answers with a listing.
        return None
    if "verify" in fs.client_kwargs or {"proxies", "client_cert"} & fs.config_kwargs.keys():
        return None
    # Unless it is told, botocore signs URLs in an old way that many buckets refuse.
    config = {"signature_version": "s3v4", **fs.config_kwargs}
    options = {**fs.storage_options, "config_kwargs": config}

    def sign() -> str:
        return type(fs)(**options).sign(path, _SIGNED_FOR)  # fsspec keeps one for each process.

    where = urlsplit(sign())
    return None if where.scheme in getproxies() and not proxy_bypass(where.netloc) else sign


def s3_authorities() -> str | None:
    return os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")


def hub_commit(fs: Any, path: str) -> str | None:
    """Pin `path` to its present commit, if it is in a repository of the Hugging Face Hub."""
    if "hf" not in protocols_of(fs) or not hasattr(fs, "resolve_path"):
        return None
    if not hasattr(found := fs.resolve_path(path), "repo_id"):  # A bucket has no commits.
        return None
    from huggingface_hub import HfApi

    commit = found.revision
    if not (len(commit) == 40 and set(commit) <= set("0123456789abcdef")):
        hub = HfApi(endpoint=fs.endpoint, token=fs.token)
        commit = hub.repo_info(found.repo_id, revision=commit, repo_type=found.repo_type).sha
    kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
    return f"{kind}{found.repo_id}@{commit}/{found.path_in_repo}"


class BackendObject:
    """An object behind fsspec. With no conditional read, each one rechecks the version."""

    def __init__(self, label: str, fs: Any, path: str) -> None:
        fixed = hub_commit(fs, path)
        self._label = label
        self._fs = fs
        self._path = fixed or path
        self._is_fixed = bool(fixed)
        is_plain = type(fs).__module__ != "fsspec.implementations.cached"
        self.concurrent = is_plain and bool(fs.async_impl or protocols_of(fs) & _FOR_THREADS)
        self._turn = nullcontext() if self.concurrent else threading.Lock()
        # The Hub's cat_file opens a file, which would read megabytes ahead.
        self._options = {"cache_type": "none"} if is_plain and "hf" in protocols_of(fs) else {}
        self.info = self._fs.info(self._path) if self._is_fixed else self._fresh_info()
        self.size: int = self.info.get("size") or 0

    @property
    def has_version(self) -> bool:
        """Whether a change would be noticed, even one that keeps the size."""
        return self._is_fixed or any(self.info.get(key) for key in _VERSION_KEYS if key != "size")

    def open(self, start: int, stop: int) -> IO[bytes]:
        with self._turn:
            try:
                data = self._fs.cat_file(self._path, start=start, end=stop, **self._options)
            except Exception:
                self._confirm()  # A range may fail because the object has become shorter.
                raise
            self._confirm()
        if len(data) > stop - start:
            raise ConnectionError("the server sent the whole file where a range was asked for")
        return io.BytesIO(data)

    def has_ranges(self) -> bool:
        """Try a range through a file, since cat_file takes the whole body if it is ignored."""
        if self.size < 2 or not protocols_of(self._fs) & HTTP:
            return self.size > 0
        with self._fs.open(self._path, "rb", size=self.size, cache_type="none") as file:
            try:
                file.seek(self.size - 1)
                return len(file.read(1)) == 1
            except ValueError:
                return False

    def whole(self) -> IO[bytes]:
        is_web = bool(protocols_of(self._fs) & HTTP)
        return self._fs.open(self._path, "rb", **({"block_size": 0} if is_web else {}))

    def _confirm(self) -> None:
        if not self._is_fixed and _version(self._fresh_info()) != _version(self.info):
            raise changed(self._label)

    def close(self) -> None:
        """Do nothing, since the file system is fsspec's, and other callers share it."""

    def _fresh_info(self) -> dict[str, Any]:
        self._fs.invalidate_cache(self._path)  # A remembered listing may be of an older version.
        return self._fs.info(self._path)


def _version(info: dict[str, Any]) -> list[object]:
    return [info.get(key) for key in _VERSION_KEYS]
