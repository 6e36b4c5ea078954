"""The argument ``storage_options``, on its way from a public call to the backends of its URLs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias, TypeVar

from pt2kit.container.files import is_url, without_file_scheme

StorageOptions: TypeAlias = Mapping[str, Any] | None
P = ParamSpec("P")
T = TypeVar("T")

_SCHEME = re.compile(r"(?:^|::)([A-Za-z][\w+.-]+)(?=::|://)")
_by_scheme: ContextVar[Mapping[str, Mapping[str, Any]] | None] = ContextVar("options", default=None)


def schemes_of(url: str) -> list[str]:
    """More than one for a chain such as ``tar://model.pt2::s3://bucket/model.tar``."""
    return _SCHEME.findall(url.partition("?")[0])


def options_for(scheme: str) -> dict[str, Any]:
    return dict((_by_scheme.get() or {}).get(scheme, {}))


def takes_storage_options(
    *files: str, listed: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function with that keyword.

    `files` names its parameters that may be URLs, and `listed` one that holds several.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if (options := kwargs.get("storage_options")) is None:
                return function(*args, **kwargs)
            from inspect import signature

            bound = signature(function).bind(*args, **kwargs)
            given = [bound.arguments.get(name) for name in files]
            if listed is not None:
                if isinstance(several := bound.arguments[listed], Iterator) and not hasattr(
                    several, "read"
                ):
                    several = bound.arguments[listed] = list(several)
                given += _files_among(several)
            paths = (
                without_file_scheme(os.fsdecode(f))
                for f in given
                if isinstance(f, str | os.PathLike)
            )
            urls = list(filter(is_url, paths))
            token = _by_scheme.set(_keyed_by_scheme(options, urls))
            try:
                return function(*bound.args, **bound.kwargs)
            finally:
                _by_scheme.reset(token)

        return call

    return decorate


def _files_among(several: object) -> list[object]:
    if isinstance(several, Mapping):
        return list(several.values())
    items = several if isinstance(several, Collection) and not isinstance(several, str) else ()
    return [item[-1] if isinstance(item, tuple) else item for item in items]


def _keyed_by_scheme(options: object, urls: list[str]) -> dict[str, Mapping[str, Any]]:
    """One store's credentials must never be offered to another, so nothing is guessed."""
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


def _are_schemes(options: Mapping[str, Any]) -> bool:
    try:
        from fsspec import available_protocols
    except ImportError:  # Then no URL opens anyway.
        return False
    return options.keys() <= set(available_protocols())
