"""Compiling a program with its weights kept outside the code, and linking the build to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from msgspec.structs import replace
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from pt2kit.archive import paths
from pt2kit.archive.builds.build import COMPILED_VALUES, LITERAL, Build, CheckedBuild, check_build
from pt2kit.archive.builds.interface import interface_of, may_be_compiled_from, record_conditions
from pt2kit.archive.builds.read import build_from_files
from pt2kit.archive.builds.size_conditions import size_conditions
from pt2kit.archive.builds.weights import (
    baked_weights,
    borrow_weights,
    digest_of,
    has_original_names,
    unify_storages,
)
from pt2kit.archive.paths import check_model_name
from pt2kit.checks.program import Checked
from pt2kit.compat import inductor
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.compat.pytrees import pytree
from pt2kit.compat.tracing import symbolic_parts
from pt2kit.container import same_bytes
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.limits import TRUST_ALL, UNLIMITED
from pt2kit.objects.devices import torch_dtype
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.views import Cloner, is_ordinary, view_key
from pt2kit.plans.default_dtype import default_uses
from pt2kit.runtime.aoti.host import record_host
from pt2kit.schema.arguments import label_of_node
from pt2kit.schema.values import Storage, Tensor

_METADATA = "aot_inductor.metadata"
#: With any of these, the caller may have let the compiler put values of weights in the code.
_FOLDING_OPTIONS = {"always_keep_tensor_constants", "joint_graph_constant_folding"}


def compile_program(
    program: ExportedProgram,
    written: Collection[str],
    configs: Mapping[str, Any],
    share_weights: bool,
    where: str,
) -> list[Any]:
    """The list that ``package_pt2`` takes as `aoti_files`. `written` names the state."""
    samples = _samples(program, where)
    module = program.module(check_guards=False)
    attributes = {
        name: value
        for name, value in program.constants.items()
        if isinstance(value, torch.Tensor)
        # The compiler can write only to a buffer. transformers' static cache passes for a literal.
        if name in written or not name.rpartition(".")[2].startswith(LITERAL)
    }
    for name in attributes:
        _make_buffer(module, name)
    _drop_aliases(module, written)
    _copy_state(module, written)
    options: dict[str, Any] = {"always_keep_tensor_constants": True}
    if any(t.numel() == 1 for t in (*program.state_dict.values(), *attributes.values())):
        options["joint_graph_constant_folding"] = False  # It would fold such a weight's value in.
    options |= inductor.weight_options(configs, share_weights)
    options |= {**configs, "aot_inductor.package": True}
    if _METADATA in options:  # The compiler adds to it in place.
        options[_METADATA] = dict(options[_METADATA])
    return inductor.compile_to_files(module, samples, options)


def require_default_dtype(checked: Checked, where: str) -> None:
    """Refuse another default dtype than the export's, since the compiler traces again with it."""
    for use in default_uses(checked):
        if (dtype := torch_dtype(use.default)) != torch.get_default_dtype():
            raise UnsupportedError(
                f"{where}: {label_of_node(use.node)} was exported while the default dtype was "
                f"{dtype}, and it is now {torch.get_default_dtype()}.",
                f"Call torch.set_default_dtype({dtype}) first, or save the program and compile "
                "what pt2kit.load returns.",
            )


def _make_buffer(module: torch.nn.Module, name: str) -> None:
    """Make a buffer of an attribute, so that the compiler keeps its name."""
    path, _, leaf = name.rpartition(".")
    try:
        owner = module.get_submodule(path)
    except AttributeError:
        return  # The graph does not use it.
    if isinstance(vars(owner).get(leaf), torch.Tensor):
        owner.register_buffer(leaf, vars(owner).pop(leaf))


def _drop_aliases(module: torch.fx.GraphModule, written: Collection[str]) -> None:
    """Leave state only one name. The compiler refuses two, even if the graph uses only one."""
    if not written:
        return
    first: dict[object, str] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in written and not node.users:
            module.graph.erase_node(node)
        elif node.target in written and is_ordinary(value := attrgetter(node.target)(module)):
            node.target = first.setdefault(view_key(value), node.target)
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for path, _, name in (name.rpartition(".") for name in written if name not in used):
        with contextlib.suppress(AttributeError):  # torch has left it out already.
            delattr(module.get_submodule(path), name)
    module.recompile()


def _copy_state(module: torch.nn.Module, written: Collection[str]) -> None:
    """Give the module copies of its state, since the compiler really runs a counter's update."""
    clone = Cloner()
    weights = dict(module.named_parameters(remove_duplicate=False))
    weights.update(module.named_buffers(remove_duplicate=False))
    for name in filter(written.__contains__, weights):
        path, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(path), leaf, clone(weights[name]))


def _samples(program: ExportedProgram, where: str) -> Any:
    if program.example_inputs is None:
        raise UnsupportedError(
            f"{where}: has no sample inputs, which the compiler needs.", "Set its example_inputs."
        )
    nodes = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    inputs = [node for node, spec in nodes if spec.kind == InputKind.USER_INPUT]
    leaves, spec = pytree.tree_flatten(program.example_inputs)
    for place, node in enumerate(inputs[: len(leaves)]):
        traced = node.meta.get("val")
        sample = leaves[place]
        is_symbolic = isinstance(traced, (torch.SymInt, torch.SymFloat))
        if is_symbolic and not symbolic_parts(traced)[0].is_number:
            raise UnsupportedError(
                f"{where}: its input {quote(node.name)} is a number that may vary, and compiled "
                "code takes only tensors.",
                "Export it with a tensor there, or with a fixed value.",
            )
        if isinstance(sample, torch.Tensor) and sample.is_meta and traced is not None:
            # The program was saved without the values of its samples.
            leaves[place] = torch.zeros_like(sample, device=traced.device)
    return spec.unflatten(leaves)


def linked_builds(
    aoti_files: Sequence[Any] | Mapping[str, Sequence[Any]],
    programs: Mapping[str, Checked],
    encoder: ValueEncoder,
    share_weights: bool,
    compiled_with: Mapping[str, Any] | None = None,
) -> dict[str, CheckedBuild]:
    """Make a checked build of each list of files, with what the program of its name knows.

    `compiled_with` has the caller's options, if it was pt2kit that ran the compiler.
    """
    builds = {}
    originals = dict[object, Storage]()
    is_named = isinstance(aoti_files, Mapping)
    named: Any = aoti_files if is_named else {paths.DEFAULT_MODEL: aoti_files}
    for name, files in named.items():
        check_model_name(name)
        where = f"aoti_files[{name!r}]" if is_named else "aoti_files"
        build = _gather_build(files, encoder, originals, where)
        build.shares_weights = share_weights
        build.holds_program = compiled_with is not None
        if name in programs:
            _link(build, programs[name], compiled_with)
        _warn_if_unshared(name, build)
        builds[name] = check_build(build, where, UNLIMITED, TRUST_ALL)
    return builds


def _gather_build(
    files: Sequence[Any], encoder: ValueEncoder, originals: dict[object, Storage], where: str
) -> Build:
    """Make a build of `files`, which are paths and at most one of torch's ``Weights``.

    The compiler hands over a copy of a weight that is written to, with the address of the
    original. `originals` has the storages of earlier builds by those addresses.
    """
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
        for fqn, (tensor, properties) in weights.items():
            with ordinary_tensors():
                weight = encoder(tensor.detach(), f"{where}: weight {fqn!r}")
            if not isinstance(weight, Tensor) or not weight.is_plain or weight.storage is None:
                raise UnsupportedError(
                    f"{where}: the weight {quote(fqn)} is not a plain tensor with data.",
                    "Compile the model with its weights in the library or in a blob.",
                )
            address = getattr(properties, "storage_ptr", None) or weight.storage
            first = originals.setdefault(address, weight.storage)
            is_copy = first is not weight.storage and same_bytes(first.data, weight.storage.data)
            build.weights[fqn] = replace(weight, storage=first) if is_copy else weight
    record_host(build)
    return build


def _link(build: Build, checked: Checked, compiled_with: Mapping[str, Any] | None) -> None:
    if build.code is None:
        return
    model = checked.model
    if not may_be_compiled_from(checked, build.code):
        raise UnsupportedError(
            f"The build {quote(model.name)} has other inputs or outputs than the program of that "
            "name.",
            "Give them different names.",
        )
    known = interface_of(checked, build.code)
    build.interface = known
    record_conditions(known, size_conditions(checked))
    parameters = [given.target for given in checked.inputs if given.kind == "parameter"]
    known.keeps_parameters = checked.written.isdisjoint(parameters)
    if compiled_with is not None:
        if _FOLDING_OPTIONS.isdisjoint(compiled_with) and has_original_names(build.code, model):
            dead = dict.fromkeys([*known.inside, *baked_weights(build, model)])
            known.unused = [*known.unused, *dead]
            known.inside = []
        metadata = known.signature.graph_module.metadata
        metadata[COMPILED_VALUES] = digest_of(baked_weights(build, model))
    if build.shares_weights:
        borrow_weights(build, model)
    if different := unify_storages(build, model, () if compiled_with is None else build.written):
        raise UnsupportedError(
            f"The build {quote(model.name)} and the program of that name have different values "
            f"for {quote(different, 300)}.",
            'Compile the program again, with an "aot_inductor.output_path" that no other model '
            "has.",
        )


def _warn_if_unshared(name: str, build: Build) -> None:
    code = build.code
    is_inside = code is not None and code.constants and code.has_weights
    if build.shares_weights and (is_inside or build.has_opaque_blob):
        warn(
            f"The build {quote(name)} holds its weights in a form that cannot be shared, so they "
            "are stored again.",
            "Compile it with pt2kit.aoti_compile_and_package, or with "
            '"aot_inductor.package_constants_in_so" off, and without freezing.',
        )
