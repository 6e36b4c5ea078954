"""A function of the user's, which returns a module and sample calls."""

from __future__ import annotations

import copy
import importlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.compat.pytrees import pytree
from pt2kit.errors import InputError, quote
from pt2kit.exporting.job import ExportJob, explained
from pt2kit.replay.copying import copied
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
    return ExportJob(
        card=Card(source=name),
        examples=examples,
        trace=lambda: {DEFAULT_MODEL: _traced(module, calls)},
    )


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
    leaves = pytree.tree_leaves((call.args, call.kwargs))
    return sum(size < 2 for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape)
