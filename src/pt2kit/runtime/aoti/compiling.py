"""Having torch compile a program so that every weight stays outside the code, under its name."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from pt2kit.archive.builds import Build, build_from_files
from pt2kit.bridge import compat, compat_aoti
from pt2kit.bridge.describe import Describer
from pt2kit.errors import UnsupportedError, quote
from pt2kit.runtime.aoti.host import record_host
from pt2kit.schema.values import Tensor

#: What torch's export calls a tensor that was written as a literal.
_LITERAL = "lifted_tensor_"


def compile_program(
    program: ExportedProgram, configs: Mapping[str, Any], share_weights: bool, where: str
) -> list[Any]:
    """The list that ``package_pt2`` takes as `aoti_files`."""
    samples = _samples(program, where)
    module = program.module(check_guards=False)
    attributes = {
        name: value
        for name, value in program.constants.items()
        if isinstance(value, torch.Tensor) and not name.rpartition(".")[2].startswith(_LITERAL)
    }
    for name in attributes:
        _make_buffer(module, name)
    options = {"always_keep_tensor_constants": True}
    if any(t.numel() == 1 for t in (*program.state_dict.values(), *attributes.values())):
        options["joint_graph_constant_folding"] = False  # It would fold such a weight's value in.
    options |= compat_aoti.weight_options(configs, share_weights)
    # The compiler adds to the metadata in place.
    metadata = (
        {"aot_inductor.metadata": dict(configs["aot_inductor.metadata"])}
        if "aot_inductor.metadata" in configs
        else {}
    )
    return compat_aoti.compile_to_files(
        module, samples, {**options, **configs, **metadata, "aot_inductor.package": True}
    )


def _make_buffer(module: torch.nn.Module, name: str) -> None:
    """The compiler keeps the name of a buffer, and gives a plain attribute a number."""
    path, _, leaf = name.rpartition(".")
    try:
        owner = module.get_submodule(path)
    except AttributeError:
        return  # The graph does not use it.
    if isinstance(vars(owner).get(leaf), torch.Tensor):
        owner.register_buffer(leaf, vars(owner).pop(leaf))


def _samples(program: ExportedProgram, where: str) -> Any:
    if program.example_inputs is None:
        raise UnsupportedError(
            f"{where}: has no sample inputs, which the compiler needs. Set its example_inputs."
        )
    nodes = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    inputs = [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    leaves, spec = compat.pytree.tree_flatten(program.example_inputs)
    for place, node in enumerate(inputs[: len(leaves)]):
        traced, sample = node.meta.get("val"), leaves[place]
        if isinstance(traced, (torch.SymInt, torch.SymFloat)) and not traced.node.expr.is_number:
            raise UnsupportedError(
                f"{where}: its input {quote(node.name)} is a number that may vary, and compiled "
                "code takes only tensors. Export it with a tensor there, or with a fixed value."
            )
        if isinstance(sample, torch.Tensor) and sample.is_meta and traced is not None:
            # The program was saved without the values of its samples.
            leaves[place] = torch.zeros_like(sample, device=traced.device)
    return spec.unflatten(leaves)


def gather_build(files: Sequence[Any], describe: Describer, where: str) -> Build:
    """`files` are paths, and at most one of torch's ``Weights``."""
    if not isinstance(files, (list, tuple)) or not all(
        isinstance(item, (str, os.PathLike, Mapping)) for item in files
    ):
        raise TypeError(
            f"{where} must be a list of files, not {quote(files)}. Pass what "
            'torch._inductor.aot_compile returns with the option "aot_inductor.package".'
        )
    build = build_from_files((f for f in files if f and not isinstance(f, Mapping)), where)
    if not build.files:
        raise ValueError(f"{where} lists no file of compiled code")
    for weights in (item for item in files if isinstance(item, Mapping)):
        for fqn, (tensor, _) in weights.items():
            with compat.ordinary_tensors():
                weight = describe(tensor.detach(), f"{where}: weight {fqn!r}")
            if not isinstance(weight, Tensor) or not weight.is_plain or weight.storage is None:
                raise UnsupportedError(
                    f"{where}: the weight {quote(fqn)} is not a plain tensor with data. "
                    "Compile the model with its weights in the library or in a blob."
                )
            build.weights[fqn] = weight
    record_host(build)
    return build
