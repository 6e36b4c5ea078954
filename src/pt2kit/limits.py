"""The arguments that most calls take: ``limits``, ``trust``, ``progress`` and opset versions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from pt2kit.errors import LimitError, Remedy, UntrustedError, quote

#: The environment variable that stands in for a ``cache_dir`` argument.
CACHE_VARIABLE = "PT2KIT_CACHE_DIR"
#: Called with the bytes done so far and the total.
Progress = Callable[[int, int], object]
TrustArgument = bool | Collection[str]
#: What needs trust, each with the reason and the first place.
Needs = Mapping[str, tuple[str, str]]


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """Caps what an archive may ask of a reader. Each default is far above real use."""

    members: int = 1_000_000
    """Members in one zip file or folder."""
    json_bytes: int = 1 << 30
    """Bytes in one JSON document, zip index or pickle stream."""
    nesting: int = 100
    """Depth of modules, subgraphs, arguments, tree specs, expressions and pickled values."""
    expression_chars: int = 100_000
    """Characters in one size expression or guard."""
    inflation_ratio: int = 200
    """Inflated bytes per stored byte, once an archive inflates to more than 64 MiB."""
    tensor_bytes: int = 1 << 40
    """Bytes that one stored tensor's shape and dtype declare."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if type(value) not in (int, float) or not value >= 0:
                raise ValueError(f"The limit {name} must be 0 or more, not {quote(value)}")

    def enforce(self, limit: str, amount: int, where: str) -> None:
        """Raise `LimitError` if `amount` is past the field named `limit`."""
        allowed = getattr(self, limit)
        if amount > allowed:
            raise LimitError(
                f"{where}: {amount:,} is past the limit {limit}={allowed:,}.",
                Remedy("If the file is sound, pass {limits}.", limits={limit: amount}),
            )


DEFAULT_LIMITS = Limits()
#: For a program that is being saved, which comes from the caller and not from a file.
UNLIMITED = Limits(**dict.fromkeys(Limits.__struct_fields__, 1 << 62))


@contextmanager
def within_stack(where: str) -> Iterator[None]:
    """Python's stack is the limit on nesting once `Limits.nesting` has been raised above it."""
    try:
        yield
    except RecursionError:
        raise past_stack(where) from None


def past_stack(where: str) -> LimitError:
    return LimitError(
        f"{where}: is past the limit on nesting that Python's stack sets.",
        "If the file is sound, raise it with sys.setrecursionlimit.",
    )


class Trust:
    """The ``trust`` argument: everything, nothing, or the named operators and classes."""

    def __init__(self, trust: TrustArgument = False) -> None:
        if isinstance(trust, bool):
            names: Collection[str] = ()
        elif isinstance(trust, (set, frozenset, list, tuple)) and all(
            isinstance(name, str) for name in trust
        ):
            names = trust
        else:
            raise TypeError(f"trust must be True, False or a set of names, not {quote(trust)}")
        self._everything = trust is True
        self._names = frozenset(names)

    def allows(self, item: str) -> bool:
        return self._everything or item in self._names

    def require(self, item: str, reason: str, where: str) -> None:
        """Raise `UntrustedError` unless `item` is allowed. `reason` continues its name."""
        self.require_all({item: (reason, where)})

    def require_all(self, needs: Needs) -> None:
        """One refusal for all. Its remedy takes the place of the caller's argument."""
        if refused := [item for item in needs if not self.allows(item)]:
            reason, where = needs[refused[0]]
            problem = f"{where}: {quote(refused[0])} {reason}.{_others(refused[1:], needs)}"
            remedy = Remedy("If you trust this file, pass {trust}.", trust=set(needs))
            raise UntrustedError(problem, remedy)

    @contextmanager
    def refusing_all(self, survey: Callable[[], Needs]) -> Iterator[None]:
        """Add to a refusal all else that `survey` finds, so that following its remedy works."""
        try:
            yield
        except UntrustedError as error:
            named, needs = error.remedy.options.get("trust", ()), survey()
            more = [item for item in needs if item not in named and not self.allows(item)]
            if needs.keys() <= set(named):
                raise
            remedy = copy.copy(error.remedy)
            remedy.options = {"trust": {*named, *needs}}
            raise type(error)(error.problem + _others(more, needs), remedy) from None


def _others(items: list[str], needs: Needs) -> str:
    return "".join(f" Also, {quote(item)} {needs[item][0]}." for item in items)


#: For a program that comes from the caller, and for tools that run and write nothing.
TRUST_ALL = Trust(True)
TRUST_NOTHING = Trust(False)


def check_opset_argument(name: str, value: object) -> None:
    is_valid = value is None or (
        isinstance(value, Mapping)
        and all(isinstance(key, str) and type(version) is int for key, version in value.items())
    )
    if not is_valid:
        raise TypeError(f"{name} must map names to whole numbers, not {quote(value)}")


def check_progress_argument(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total), not {quote(progress)}")
