"""What happens when torch has renamed or changed one of the private names that pt2kit uses.

No version is consulted. A private name is looked up when it is first needed. If that fails, a
shortcut gives way to the public route with one warning, and anything else raises one clear error.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Final, ParamSpec, TypeVar

import torch

from pt2kit.errors import UnsupportedError, quote, warn

P = ParamSpec("P")
T = TypeVar("T")

_SYMPTOMS: Final = (AttributeError, ImportError, TypeError)
_REMEDY: Final = "Upgrade pt2kit, or use a release of torch that it supports."
#: What has been warned of.
_told: set[str] = set()


class TorchChangedError(UnsupportedError):
    """The running torch lacks a private name, or has it in another form."""


@contextmanager
def private_imports() -> Iterator[None]:
    """Guard the import of names without which a module of this package is of no use."""
    try:
        yield
    except _SYMPTOMS as error:
        raise torch_changed(error) from error


def needs_private(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function whose private names have no public counterpart."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except _SYMPTOMS as error:
            if not _blames_torch(error):
                raise
            raise torch_changed(error) from error

    return call


def shortcut_for(public: Callable[P, T]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function that does what `public` does. It must fail before it changes anything."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        chosen = function

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            nonlocal chosen
            try:
                return chosen(*args, **kwargs)
            except (*_SYMPTOMS, TorchChangedError) as error:
                if isinstance(error, TorchChangedError):
                    warn_of_public_route(error)
                elif _blames_torch(error):
                    warn_of_public_route(torch_changed(error))
                else:
                    raise
            chosen = public
            return public(*args, **kwargs)

        return call

    return decorate


def warn_of_public_route(error: TorchChangedError) -> None:
    if error.problem not in _told:
        _told.add(error.problem)
        warn(f"{error.problem} A slower, public route is taken.", error.remedy)


def _blames_torch(error: Exception) -> bool:
    """Whether this package's own use of torch failed, and not code that torch went on to run."""
    if isinstance(error, ImportError):
        return (error.name or "").startswith("torch")
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, AttributeError) and frames[-1].f_code.co_name == "__getattr__":
        frames.pop()  # Some of torch's modules and classes refuse a name in Python.
    return frames[-1].f_globals["__name__"].startswith("pt2kit.compat.")


def torch_changed(error: Exception) -> TorchChangedError:
    detail = quote(str(error).partition("\n")[0].partition(" (/")[0], 300)
    return TorchChangedError(
        f"torch {torch.__version__} has changed a private name that pt2kit uses: {detail}.", _REMEDY
    )


class PrivateModule:
    """A private module of torch's for other packages to use. A missing name is a clear error."""

    def __init__(self, module: ModuleType) -> None:
        vars(self).update(vars(module))

    def __getattr__(self, name: str) -> Any:
        error = AttributeError(f"{vars(self)['__name__']} has no attribute {name!r}")
        raise error if name.startswith("__") else torch_changed(error)
