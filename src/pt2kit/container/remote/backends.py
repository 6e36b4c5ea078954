"""fsspec's file systems: finding the one for a URL, and reading one version of an object on it."""

from __future__ import annotations

import io
import os
import posixpath
import threading
from contextlib import nullcontext
from typing import IO, Any

from pt2kit.container.files import label_of, without_file_scheme
from pt2kit.container.remote.failures import changed, explained
from pt2kit.container.remote.http import HttpObject
from pt2kit.container.remote.routes import WebOptions
from pt2kit.container.urls import Version, options_of, schemes_of
from pt2kit.errors import UnsupportedError

HTTP = frozenset({"http", "https"})
_INSTALL = {
    "http": "fsspec",
    "https": "fsspec",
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
    *("ETag", "etag", "generation", "blob_id", "xet_hash", "sha"),
    *("last_modified", "mtime", "modify", "created"),
)
_SIGNED_FOR = 3600


def file_system(url: str) -> tuple[Any, str]:
    with explained(url, "connect"):
        schemes = schemes_of(url)
        try:
            from fsspec.core import url_to_fs

            options = {scheme: options_of(url, scheme) for scheme in schemes}
            outer, link, inner = url.rpartition("::")
            if (path := without_file_scheme(inner)) != inner:  # fsspec leaves %20 as it is.
                url = f"{outer}{link}file://{path}"
            elif schemes[-1] in HTTP:
                from pt2kit.container.remote.chains import PREFIX

                options[PREFIX + schemes[-1]] = {"web_options": options.pop(schemes[-1])}
                url = f"{outer}{link}{PREFIX}{inner}"
            return url_to_fs(str(url), **(options if len(schemes) > 1 else options[schemes[0]]))
        except ImportError as error:
            scheme = url.partition("://")[0].rpartition("::")[2]
            package = _INSTALL.get(scheme, f"'fsspec[{scheme}]'")
            raise UnsupportedError(
                f"{label_of(url)}: {scheme}:// needs a package that is not installed.",
                f"Run: pip install {package}",
            ) from error


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def is_s3(fs: Any) -> bool:
    return any(kind.__name__ == "S3FileSystem" for kind in type(fs).__mro__)


def signed_object(url: str, fs: Any, path: str) -> HttpObject:
    """Reach an object of S3 with our own client, by a URL that s3fs signs."""
    if fs.req_kw or {"proxies", "client_cert"} & fs.config_kwargs.keys():
        raise ValueError("requester_pays, proxies and client_cert need botocore")
    if not path.partition("/")[2]:
        raise ValueError("a bucket's own URL answers with a listing")
    # Unless it is told, botocore signs URLs in an old way that many buckets refuse.
    config = {"signature_version": "s3v4", **fs.config_kwargs}
    options = {**fs.storage_options, "config_kwargs": config}

    def sign() -> str:
        return type(fs)(**options).sign(path, _SIGNED_FOR)  # fsspec keeps one for each process.

    trusted = fs.client_kwargs.get("verify", os.environ.get("AWS_CA_BUNDLE") or True)
    return HttpObject(label_of(url), sign, WebOptions({"ssl": trusted}))


def fresh_info(fs: Any, path: str) -> dict[str, Any]:
    """Describe an object as it is now, and not as a remembered listing has it."""
    fs.invalidate_cache(path)
    fs.invalidate_cache(posixpath.dirname(path))
    return fs.info(path)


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
        self.concurrent = bool(fs.async_impl or protocols_of(fs) & _FOR_THREADS)
        self._turn = nullcontext() if self.concurrent else threading.Lock()
        # The Hub's cat_file opens a file, which would read megabytes ahead.
        self._options = {"cache_type": "none"} if "hf" in protocols_of(fs) else {}
        self.info = fs.info(self._path) if self._is_fixed else fresh_info(fs, path)
        self.size: int = self.info.get("size") or 0
        self.version = _version(self.info)
        self.sha256: str | None = getattr(self.info.get("lfs"), "sha256", None)

    def open(self, start: int, stop: int) -> IO[bytes]:
        with self._turn:
            try:
                data = self._fs.cat_file(self._path, start=start, end=stop, **self._options)
            except Exception:
                self._confirm()  # A range may fail because the object has become shorter.
                raise
            self._confirm()
        return io.BytesIO(data)

    def whole(self) -> IO[bytes]:
        return self._fs.open(self._path, "rb")

    def _confirm(self) -> None:
        """Raise if the object is no longer the version that was opened."""
        if not self._is_fixed and _version(fresh_info(self._fs, self._path)) != self.version:
            raise changed(self._label)

    def close(self) -> None:
        """Do nothing, since the file system is fsspec's, and other callers share it."""


def _version(info: dict[str, Any]) -> Version | None:
    marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    return Version(" ".join(marks), size=info.get("size")) if marks else None
