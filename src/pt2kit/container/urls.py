"""URLs that carry the caller's ``storage_options`` for their own store, and for no other.

A public call binds its file arguments once. Whatever takes a `File` then passes the options on,
and the call's ``cache_dir`` with them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from pt2kit.container.files import is_url, path_in
from pt2kit.limits import CACHE_VARIABLE, Progress

StorageOptions: TypeAlias = Mapping[str, Any] | None
#: None takes the folder from the environment, and False uses no cache.
CacheDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None

#: fsspec's caches, of whole files and of blocks.
FILE_CACHES = frozenset({"simplecache", "filecache"})
BLOCK_CACHES = frozenset({"blockcache", "cached"})
#: The fields with which S3, CloudFront, Google and Azure sign a URL. They choose no other object.
_SIGNING = (
    r"(?i)(x-amz-|x-goog-).*|(awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|sig|se|st|skt|ske)=.*"
)
_SCHEME = r"(?:^|::)([A-Za-z][\w+.-]+)(?=::|://)"


class Url(str):
    """A URL with the options of its backends, by scheme. As text it is the URL alone."""

    options: Mapping[str, Mapping[str, Any]] = {}
    cache_dir: CacheDir = None
    #: It is told of a download into the cache.
    progress: Progress | None = None
    #: Whether the cache may give only bytes that all came from this URL's current version.
    needs_own_bytes = False


class Version(NamedTuple):
    """What tells one version of an object from the next."""

    tag: str | None
    #: Only if there is no tag.
    date: str | None = None
    size: int | None = None
    #: Stands for where the redirects ended. Tags and dates of two files may be equal.
    place: str = ""


class Stores:
    """The ``storage_options`` of one call, sorted by the stores that its `files` name."""

    def __init__(
        self,
        *files: object,
        storage_options: StorageOptions,
        cache_dir: CacheDir = None,
        progress: Progress | None = None,
    ) -> None:
        if cache_dir is not False and not isinstance(cache_dir, str | os.PathLike | None):
            raise TypeError(f"cache_dir must be a folder or False, not {type(cache_dir).__name__}")
        cache_folder(cache_dir)
        self.cache_dir = cache_dir
        self._progress = progress
        self._by_scheme = None
        if storage_options is not None:
            urls = [url for url in map(_url_in, files) if url is not None]
            self._by_scheme = _keyed_by_scheme(storage_options, urls)
            for scheme in self._by_scheme.keys() & {"http", "https"}:
                _check_headers(self._by_scheme[scheme].get("headers") or {})

    def bind(self, f: Any) -> Any:
        """Return `f` as a `Url` if it is a URL. One that was bound before keeps what it has."""
        if (text := _url_in(f)) is None:
            return f
        url = Url(text)
        vars(url).update(vars(f) if isinstance(f, Url) else {})
        if self._by_scheme is not None:
            url.options = {scheme: self._by_scheme.get(scheme, {}) for scheme in schemes_of(text)}
        if self.cache_dir is not None:
            url.cache_dir = self.cache_dir
        url.progress = self._progress or url.progress
        return url


def bind_urls(
    *files: object, storage_options: StorageOptions, cache_dir: CacheDir = None
) -> list[Any]:
    """Return all the file arguments of a call, with each URL among them as a `Url`."""
    stores = Stores(*files, storage_options=storage_options, cache_dir=cache_dir)
    return [stores.bind(f) for f in files]


def cache_folder(cache_dir: CacheDir) -> str | None:
    """Return the folder that a ``cache_dir`` argument means, if any."""
    folder = os.environ.get(CACHE_VARIABLE) if cache_dir is None else cache_dir
    if folder and is_url(os.fspath(folder)):
        raise ValueError("cache_dir must be a local folder, not a URL")
    return os.fspath(folder) if folder else None


def on_store_of(origin: str, name: str) -> str:
    """Return `name`, which was derived from the path or URL `origin`, with the same options."""
    if not isinstance(origin, Url):
        return name
    url = Url(name)
    vars(url).update(vars(origin))
    return url


def without_signature(url: str) -> str:
    address, _, query = url.partition("?")
    fields = [field for field in query.split("&") if field and not re.fullmatch(_SIGNING, field)]
    return f"{address}?{'&'.join(fields)}"


def without_caches(url: str, caches: frozenset[str] = FILE_CACHES | BLOCK_CACHES) -> str:
    """Take these caches of fsspec's out of a chain."""
    return on_store_of(url, re.sub(rf"(?:^|(?<=::))(?:{'|'.join(caches)})(?:://)?::", "", url))


def options_of(url: str, scheme: str) -> dict[str, Any]:
    """Return the caller's options for one of the backends of `url`."""
    return dict(url.options.get(scheme, {})) if isinstance(url, Url) else {}


def schemes_of(url: str) -> list[str]:
    """List the schemes of a URL. A chain such as ``tar://a.pt2::s3://bucket/a.tar`` has several."""
    return re.findall(_SCHEME, url.partition("?")[0])


def _url_in(f: object) -> str | None:
    path = path_in(f)
    return path if path is not None and is_url(path) else None


def _keyed_by_scheme(options: object, urls: list[str]) -> dict[str, Mapping[str, Any]]:
    """Sort the options by scheme. Nothing is guessed, or a store could get another's secrets."""
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
    schemes = {scheme for url in urls for scheme in schemes_of(url)}
    is_nested = all(isinstance(value, Mapping) for value in options.values())
    if is_nested and (not options or schemes & options.keys() or _are_schemes(options)):
        return dict(options)
    stores = sorted({schemes_of(url)[-1] for url in urls})
    if len(stores) > 1:
        raise ValueError(
            f"This call has URLs of the kinds {' and '.join(stores)}, so storage_options must say "
            f'which each option is for, as in {{"{stores[-1]}": {{...}}}}.'
        )
    return dict.fromkeys(stores, options)


def _check_headers(headers: object) -> None:
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a dict, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(value, str):
            raise TypeError(f"The header {name!r} must be a str, not {type(value).__name__}")


def _are_schemes(options: Mapping[str, Any]) -> bool:
    try:
        from fsspec import available_protocols
    except ImportError:  # Then no URL opens anyway.
        return False
    return options.keys() <= set(available_protocols())
