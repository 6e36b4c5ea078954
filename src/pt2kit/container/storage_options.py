"""The argument ``storage_options``, on its way from a public call to the backends of its URLs."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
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


def takes_storage_options(*files: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function with that keyword. `files` names its parameters that may hold URLs."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if (options := kwargs.get("storage_options")) is None:
                return function(*args, **kwargs)
            from inspect import signature

            bound = signature(function).bind(*args, **kwargs)
            for name in files:
                if isinstance(given := bound.arguments.get(name), Iterator):
                    is_file = hasattr(given, "read") or hasattr(given, "write")
                    bound.arguments[name] = given if is_file else list(given)
            urls = list(_urls_in([bound.arguments.get(name) for name in files]))
            token = _by_scheme.set(_keyed_by_scheme(options, urls))
            try:
                return function(*bound.args, **bound.kwargs)
            finally:
                _by_scheme.reset(token)

        return call

    return decorate


def _urls_in(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        if is_url(path := without_file_scheme(os.fsdecode(value))):
            yield path
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _urls_in(item)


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
