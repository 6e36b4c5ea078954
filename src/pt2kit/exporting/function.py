"""A function of the user's, which returns a module and sample calls."""

from __future__ import annotations

import copy
import importlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.compat.pytrees import pytree
from pt2kit.errors import InputError, MismatchError, UnsupportedError, quote
from pt2kit.exporting.job import ExportJob, explained
from pt2kit.replay.copying import copied
from pt2kit.replay.distance import Tolerances, distance
from pt2kit.replay.examples import Example, listed_examples
from pt2kit.tasks.card import Card


def function_job(source: str | Callable[[], Any]) -> ExportJob:
    if isinstance(source, str):
        name = source
    else:
        name = f"{source.__module__}:{getattr(source, '__qualname__', type(source).__name__)}"
    with explained(name, "called"):
        result = (_imported(source) if isinstance(source, str) else source)()
    if not (
        isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], torch.nn.Module)
    ):
        raise InputError(
            f"{quote(name)} returned {quote(result, 60)}.",
            "Return a module and a list of sample calls, as in: return model, [(x,), (y,)]",
        )
    module = result[0].eval()
    try:
        calls = listed_examples(result[1])
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{quote(name)} returned no list of sample calls.",
            "Give each as a tuple of arguments or a dict of keywords, as in [(x,), (y,)].",
        ) from error
    with explained(name, "run on its sample calls"):
        twin = _with_own_state(module)
        # Only a second call shows whether the model remembers the first.
        examples = [_answered(twin, call) for call in (calls if calls[1:] else calls * 2)]
        _refuse_python_state(name, twin, calls[-1])

    def trace() -> dict[str, torch.export.ExportedProgram]:
        program = _traced(module, calls)
        _refuse_other_answers_at_short_sizes(name, module, program, calls)
        return {DEFAULT_MODEL: program}

    return ExportJob(card=Card(source=name), examples=examples, trace=trace)


def _imported(name: str) -> Any:
    module, _, function = name.partition(":")
    return operator.attrgetter(function)(importlib.import_module(module))


def _with_own_state(module: torch.nn.Module) -> torch.nn.Module:
    """Copy a module but for its weights, so that calls leave the state that is to be saved."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    derived = [one for one in attributes if isinstance(one, torch.Tensor) and not one.is_leaf]
    return copy.deepcopy(module, {id(one): one for one in (*module.parameters(), *derived)})


def _answered(module: torch.nn.Module, call: Example) -> Example:
    args, kwargs = copied((call.args, call.kwargs or {}))  # The module may write to them.
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(call.seed)
        outputs = module(*args, **kwargs)
    return Example(call.args, call.kwargs, outputs=outputs, seed=call.seed)


def _refuse_python_state(name: str, module: torch.nn.Module, call: Example) -> None:
    """Repeat the last call, which leaves a cache as it is, and see whether a number changes."""

    def plain_attributes() -> dict[str, str]:
        return {
            f"{path}.{key}".lstrip("."): repr(value)
            for path, part in module.named_modules()
            for key, value in vars(part).items()
            if isinstance(value, int | float | str)
        }

    before = plain_attributes()
    _answered(module, call)
    for key, value in plain_attributes().items():
        if before.get(key) != value:
            raise UnsupportedError(
                f"{quote(name)} changes its attribute {quote(key)} with each call, and a trace "
                "keeps only the first value.",
                "Keep it in a buffer, or take it out.",
            )


def _refuse_other_answers_at_short_sizes(
    name: str, module: torch.nn.Module, program: torch.export.ExportedProgram, calls: list[Example]
) -> None:
    """torch traces as if no dynamic size were 0 or 1, and yet the program takes those."""
    for call in _shortened(calls):
        try:
            answers = [_answered(_with_own_state(one), call) for one in (module, program.module())]
        except Exception:  # Then there is no answer that could be wrong.
            continue
        eager, traced = (pytree.tree_leaves(answer.outputs) for answer in answers)
        pairs = zip(eager, traced, strict=False)
        if len(eager) != len(traced) or any(
            distance(*pair, Tolerances(), may_cast=False).beyond for pair in pairs
        ):
            sizes = [list(leaf.shape) for leaf in _tensors_in(call)]
            raise MismatchError(
                f"{quote(name)} answers otherwise once exported, for inputs of the sizes {sizes}.",
                "A trace cannot follow a test for a size of 0 or 1. Write the model without it, or "
                "give calls of one size.",
            )


def _shortened(calls: list[Example]) -> Iterator[Example]:
    """Cut each group of dynamic sizes that are equal in every call to 1, and then to 0."""
    groups = defaultdict[tuple[int, ...], list[tuple[int, int]]](list)
    for place, tensors in enumerate(zip(*map(_tensors_in, calls), strict=True)):
        for dim, sizes in enumerate(zip(*(one.shape for one in tensors), strict=True)):
            if len(set(sizes)) > 1:
                groups[sizes].append((place, dim))
    sample = min(calls, key=_count_of_short_sizes)
    leaves, structure = pytree.tree_flatten((sample.args, sample.kwargs))
    for group, size in itertools.product(groups.values(), (1, 0)):
        short = _tensors_in(sample)
        for place, dim in group:
            short[place] = short[place].narrow(dim, 0, size).contiguous()
        cut = iter(short)
        own = [next(cut) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        yield Example(*pytree.tree_unflatten(own, structure), seed=sample.seed)


def _tensors_in(call: Example) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves((call.args, call.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _traced(module: torch.nn.Module, calls: list[Example]) -> torch.export.ExportedProgram:
    """Export with the sizes dynamic that differ between the calls."""
    shapes = torch.export.AdditionalInputs()
    for call in calls:
        shapes.add(call.args, call.kwargs)
    sample = min(calls, key=_count_of_short_sizes)
    args, kwargs = copied((sample.args, sample.kwargs))
    dynamic = shapes.dynamic_shapes(module, args, kwargs)
    with torch.no_grad():
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)


def _count_of_short_sizes(call: Example) -> int:
    """Count the sizes of 0 and 1, which torch takes for constants."""
    return sum(size < 2 for tensor in _tensors_in(call) for size in tensor.shape)
