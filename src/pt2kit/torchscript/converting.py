"""From a TorchScript file and some calls to an archive that has given the same answers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pt2kit.api.answers import record
from pt2kit.api.load_module import load_modules
from pt2kit.api.save import package_pt2
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import methods_of, native_module
from pt2kit.container import File
from pt2kit.errors import InputError, MismatchError, Remedy, UnsupportedError, quote
from pt2kit.limits import UNLIMITED, Limits
from pt2kit.replay.examples import Example
from pt2kit.torchscript.calls import (
    DynamicArgument,
    InputsArgument,
    MethodCalls,
    listed_calls,
)
from pt2kit.torchscript.exporting import Strategy, export_methods
from pt2kit.torchscript.loading import ScriptFile
from pt2kit.torchscript.model import ScriptModel
from pt2kit.torchscript.proof import (
    EXPORT_INSTEAD,
    ScriptProof,
    at_line,
    program_name,
    script_answer,
)
from pt2kit.torchscript.tracer import LostWrite, Untraceable


def convert_script(
    src: File, folder: Path, inputs: InputsArgument, dynamic: DynamicArgument, limits: Limits
) -> Path:
    """Write the archive in a scratch `folder`, and return its path."""
    examples = listed_calls(inputs)
    leaves = pytree.tree_leaves([(one.args, one.kwargs) for one in examples])
    devices = (leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor))
    file = ScriptFile(src, limits, next(devices, torch.device("cpu")))
    script = file.load()
    methods = _methods(script, file.label, examples, dynamic or {})
    remaining = {name: iter(one.calls) for name, one in methods.items()}
    given = [next(remaining[one.model or ""]) for one in examples]
    for call in given:  # A wrong call is told as that, and not as a fault of the script.
        script_answer(script, file.label, methods[call.method], call)
    model = ScriptModel(native_module(file.load()), list(methods), file.device)
    strategies = [Strategy()]
    if any(one.dynamic for one in methods.values()):
        strategies.append(Strategy(guards_sizes=True))
    if any(step.kind == "prim::SetAttr" for one in model.graphs.values() for step in one.walk()):
        strategies.append(Strategy(lists_numbers=True))
    if any(one.dynamic for one in methods.values()):
        strategies.append(Strategy(ignores_ones=True))
    path = folder / "script.pt2"
    errors: list[Exception] = []
    for strategy in strategies:
        if strategy.guards_sizes and isinstance(errors[0], LostWrite):
            continue  # It would only hide the path that raises.
        try:
            exported = export_methods(model, list(methods.values()), strategy)
            programs = {program_name(name, methods): one.program for name, one in exported.items()}
            package_pt2(path, exported_programs=programs, extra_files=file.extra_files)
            proved = ScriptProof(file, exported, load_modules(path, limits=UNLIMITED)).examples(
                given
            )
        except (Untraceable, UnsupportedError, MismatchError) as error:
            errors.append(error)
        else:
            record(path, path, proved, limits=UNLIMITED)
            return path
    if isinstance(first := errors[0], Untraceable):
        problem = f"{file.label}: cannot be converted, because {first}.{at_line(first.line)}"
        raise UnsupportedError(problem, EXPORT_INSTEAD) from first
    raise first


def _methods(
    script: Any, label: str, examples: list[Example], dynamic: Mapping[str, Any]
) -> dict[str, MethodCalls]:
    known = methods_of(native_module(script))
    methods = {}
    for name in dict.fromkeys(one.model or "" for one in examples):
        if name not in known:
            raise InputError(
                f"{label}: has no method {quote(name)}.", f"It has {quote(list(known), 400)}."
            )
        own = [one for one in examples if one.model == name]
        methods[name] = MethodCalls(known[name].schema, own)
    for name, dims in dynamic.items():
        if not (takers := [one for one in methods.values() if name in one.labels]):
            labels = [label for one in methods.values() for label in one.labels]
            raise InputError(
                f"No input is named {quote(name)}.",
                Remedy("Give {dynamic} one of {}.", quote(labels, 400), dynamic=None),
            )
        for one in takers:
            one.make_dynamic(name, dims)
    return methods
