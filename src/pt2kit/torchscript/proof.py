"""Holding a converted archive to the answers of its script."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Final

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.errors import CallError, MismatchError, Pt2Error, quote, warn
from pt2kit.replay.copying import copied
from pt2kit.replay.distance import Tolerances, distance
from pt2kit.replay.examples import Example
from pt2kit.runtime.session import Session
from pt2kit.torchscript.calls import MethodCalls, ScriptCall, size_in
from pt2kit.torchscript.exporting import ExportedMethod
from pt2kit.torchscript.loading import ScriptFile

EXPORT_INSTEAD = "Change that part of the script, or export the original model with torch.export."
#: A bound is tried if it is within this size, or within this many times the given one.
_SMALL: Final = 1024
_NEAR: Final = 8


class _Dropped(Exception):
    """A call that the caller did not give is left out. It may have changed the state."""


def program_name(method: str, methods: Mapping[str, object]) -> str:
    return "model" if list(methods) == ["forward"] else method


def at_line(line: str) -> str:
    return f" That is at {line}." if line else ""


def _seeded(function: Any, calls: MethodCalls, call: ScriptCall) -> Any:
    """Call with the seed of a recorded example, and leave the caller's generators as they are."""
    args, kwargs = calls.arguments(copied(call.leaves))
    with torch.random.fork_rng(), torch.jit.optimized_execution(False):
        torch.manual_seed(0)
        return copied(function(*args, **kwargs))


def script_answer(script: Any, label: str, calls: MethodCalls, call: ScriptCall) -> Any:
    try:
        with torch.enable_grad():
            method = script if call.method == "forward" else getattr(script, call.method)
            return _seeded(method, calls, call)
    except (RuntimeError, torch.jit.Error) as error:
        raise CallError(
            f"{label}: the script's {quote(call.method)} fails on a call: {_reason(error)}.",
            "Give calls that it answers, in an order in which it does.",
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, Pt2Error):
        return quote(error.problem, 300)
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return quote(lines[-1] if "TorchScript" in lines[0] else lines[0], 300)


class ScriptProof:
    """The script and the archive's `session`, side by side."""

    def __init__(
        self, file: ScriptFile, methods: dict[str, ExportedMethod], session: Session
    ) -> None:
        self._file = file
        self._methods = methods
        self._session = session
        self._refusals: list[tuple[ScriptCall, str]] = []
        #: What to tell the caller about a method's line, for smaller and for larger sizes.
        self._warnings: dict[tuple[str, str, bool], str] = {}

    def examples(self, given: list[ScriptCall]) -> list[Example]:
        """Run the calls, some more of them, and those at other sizes, all in a row."""
        more = [call._replace(is_given=False) for call in given * 3][: max(2, 4 - len(given))]
        more += [call for one in self._methods.values() for call in one.calls.at_other_sizes()]
        # These are mostly refused, and each refusal repeats the calls before it.
        bounds = [call for one in self._methods.values() for call in self._past_bounds(one)]
        calls = given + bounds + more
        while True:
            script = self._file.load()
            self._session.reset()
            examples: list[Example] = []
            try:
                for call in calls:
                    examples.append(self._example(script, call))
                break
            except _Dropped:
                del calls[len(examples)]
        for call, problem in self._refusals:
            answered = [one for one in calls if one.method == call.method]
            for size in self._methods[call.method].calls.dynamic:
                values = {size_in(one.leaves, size) for one in answered}
                if len(values) == 1 and size_in(call.leaves, size) not in values:
                    raise MismatchError(problem, EXPORT_INSTEAD)  # That size is as good as fixed.
        for problem in self._warnings.values():
            warn(problem, "It answers the calls that were given.")
        return examples

    def _past_bounds(self, method: ExportedMethod) -> Iterator[ScriptCall]:
        """A call just past each bound that the trace has assumed. A far one is only told."""
        calls = method.calls
        sample = calls.sample()
        bounds = {(tuple(group), number): expr for group, number, expr in method.past_bounds()}
        for (group, number), expr in bounds.items():
            if number <= max(_SMALL, _NEAR * size_in(sample.leaves, group[0])):
                yield calls.with_sizes(group, number)
                continue
            line = method.assumptions[expr]
            self._warnings[calls.method, line, True] = (
                f"{self._file.label}: its program refuses a call of {quote(calls.method)} with "
                f"{calls.describe(group[0])}={number}. It needs {method.text(expr)}.{at_line(line)}"
            )

    def _example(self, script: Any, call: ScriptCall) -> Example:
        method = self._methods[call.method]
        name = program_name(call.method, self._methods)
        try:
            expected = script_answer(script, self._file.label, method.calls, call)
        except CallError:
            if call.is_given:
                raise
            raise _Dropped from None
        sizes = [
            f"{method.calls.describe(s)}={size_in(call.leaves, s)}" for s in method.calls.dynamic
        ]
        where = f"a call of {quote(call.method)}" + (f" with {', '.join(sizes)}" if sizes else "")
        broken = method.broken_by(call)
        line = method.assumptions.get(broken, method.last_line)
        try:
            with torch.no_grad():
                actual = _seeded(self._session[name], method.calls, call)
        except Exception as error:  # Operators raise all kinds.
            needs = "" if broken is None else f" It needs {method.text(broken)}."
            problem = (
                f"{self._file.label}: the script answers {where}, and its program refuses it: "
                f"{_reason(error)}.{needs}{at_line(line)}"
            )
            if call.is_given or not sizes:
                raise MismatchError(problem, EXPORT_INSTEAD) from error
            self._refusals.append((call, problem))
            sample = method.calls.sample().leaves
            is_larger = any(
                size_in(call.leaves, s) > size_in(sample, s) for s in method.calls.dynamic
            )
            self._warnings.setdefault((call.method, line, is_larger), problem)
            raise _Dropped from None
        if difference := _difference(expected, actual):
            raise MismatchError(
                f"{self._file.label}: for {where}, {difference}.{at_line(line)}", EXPORT_INSTEAD
            )
        tensors = (one for one in pytree.tree_leaves(expected) if isinstance(one, torch.Tensor))
        if not call.is_given and any(one.isnan().any() for one in tensors):
            raise _Dropped  # Recording it would warn of a call that the caller has not made.
        # The script's own containers may be of other classes.
        outputs = pytree.tree_unflatten(pytree.tree_leaves(expected), pytree.tree_structure(actual))
        return Example(*method.calls.arguments(call.leaves), model=name, outputs=outputs)


def _difference(expected: Any, actual: Any) -> str | None:
    ours, _ = pytree.tree_flatten_with_path(actual)
    theirs = pytree.tree_leaves(expected)
    if len(ours) != len(theirs):
        return f"the script gives {len(theirs)} values and its program {len(ours)}"
    for (path, own), other in zip(ours, theirs, strict=True):
        if (found := distance(other, own, Tolerances(), may_cast=False)).beyond:
            return (
                f"the script gives {found.expected} in output{pytree.keystr(path)} and its "
                f"program {found.actual}"
            )
    return None
