"""One call of a program, with flat inputs and outputs under the names that `inspect` shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from pt2kit.checks import Checked, Input
from pt2kit.compat.pytrees import pytree
from pt2kit.container import File
from pt2kit.errors import InputError, Pt2Error, quote
from pt2kit.fx.decode.sample_inputs import decode_samples
from pt2kit.objects.decode.arguments import constant_input
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.devices import torch_dtype
from pt2kit.objects.loading import Loading, LoadOptions, RunnerOptions
from pt2kit.runtime.inputs import require_dtype
from pt2kit.runtime.loader import modules_of
from pt2kit.runtime.registry import wanted_by
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.treespec import Tree

if TYPE_CHECKING:
    from pt2kit.archive.reader import Reader
    from pt2kit.replay.examples import Example
    from pt2kit.runtime.profiling import Profile

#: Each value with the name of its input. One without a name takes the next input that is free.
Given = Sequence[tuple[str | None, Any]]


def run_once(
    f: File,
    given: Given,
    *,
    model: str | None,
    runtime: str,
    ignore_machine: bool,
    seed: int | None,
    on_profile: Callable[[Profile, list[list[int]], Reader, str], object] | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Load a model, call it with the given values, and return its outputs by name."""
    loading = Loading(f, LoadOptions(**load_options))
    with loading.reader as reader:
        name = reader.select_one(model, wanted_by(runtime))
        args, kwargs = _arguments(loading, name, given)
        options = RunnerOptions(ignore_machine=ignore_machine)
        module = modules_of(loading, [name], runtime, options)[name]
        if on_profile is not None:
            from pt2kit.runtime.profiling import profile
            from pt2kit.runtime.session import first_session

            session = first_session({name: module})
            module = session[name]
            with _naming_failures(reader.label):
                found, origins = profile(session, name, args, kwargs)
            on_profile(found, origins, reader, name)
    if seed is not None:
        torch.manual_seed(seed)
    with _naming_failures(reader.label), torch.no_grad():
        result = module(*args, **kwargs)
    leaves, _ = pytree.tree_flatten_with_path(result)
    return {f"output{pytree.keystr(path)}": leaf for path, leaf in leaves}


@contextmanager
def _naming_failures(label: str) -> Iterator[None]:
    try:
        yield
    except Pt2Error:
        raise
    except Exception as error:  # Operators raise all kinds.
        problem = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
        raise Pt2Error(f"{label}: the program failed with {problem}") from error


def example_of(loading: Loading, model: str | None, given: Given) -> Example:
    from pt2kit.replay.examples import Example

    args, kwargs = _arguments(loading, name := loading.reader.select_one(model, "either"), given)
    return Example(tuple(args), kwargs, model=name)


def _arguments(loading: Loading, name: str, given: Given) -> Any:
    reader = loading.reader
    with loading.refusing_all([name]):
        has_program = name in reader.program_names
        checked = loading.program(name) if has_program else reader.build(name).signature
    if checked is None:
        return _positional_call(given, loading.map_location), {}
    loading.expect_devices([checked])
    return _call(checked, loading.with_new_memory(), given)


def _positional_call(given: Given, device: Any) -> list[Any]:
    if not given:
        raise InputError(
            "Compiled code has no sample inputs.", "Pass each, in order, with --input."
        )
    if len(given) > 1 and any(name is not None for name, _ in given):
        raise InputError(
            "Compiled code alone takes inputs by position.", "Pass .npy files, in order."
        )
    return [v.to(device) if isinstance(v, torch.Tensor) else v for _, v in given]


def _call(checked: Checked, loading: Loading, given: Given) -> Any:
    """Build ``(args, kwargs)`` from the given values or, if there are none, from the samples."""
    decoder = loading.decoder(lambda _: torch.empty(0, device="meta"))
    spec = decode_tree(checked.call.inputs, decoder, checked.model)
    chosen = _assigned(given, checked)
    samples = None
    if checked.model.samples is not None and not given:
        samples = pytree.tree_leaves(decode_samples(checked, spec, decoder))
    leaves = []
    missing = []
    for position, wanted in enumerate(checked.user_inputs):
        if position in chosen:
            leaves.append(_fitted(chosen[position], wanted, loading))
        elif wanted.kind == "constant_input":
            leaves.append(constant_input(wanted.arg, decoder, "a constant input"))
        elif samples is None or getattr(samples[position], "is_meta", False):
            missing.append(wanted.label)
        else:
            leaves.append(samples[position])
    if missing:
        lack = "was given no value" if given else "has no sample"
        flags = " ".join(f"--input {quote(f'{label}=FILE.npy')}" for label in missing[:3])
        raise InputError(
            f"{checked.model.where}: {lack} for the input {', '.join(missing)}.",
            f"Pass {flags}{', and so on' if missing[3:] else ''}.",
        )
    return spec.unflatten(leaves)


def _assigned(given: Given, checked: Checked) -> dict[int, Any]:
    """Map the values to their inputs' positions. The graph's name for an input counts too."""
    inputs = checked.user_inputs
    keyed = _keyed_leaves(checked)
    variable = [position for position, wanted in enumerate(inputs) if wanted.description]
    positions = {inputs[position].name: position for position in variable}
    positions |= {wanted.label: position for position, wanted in enumerate(inputs)}
    labels = ", ".join(wanted.label for wanted in inputs) or "none"
    chosen: dict[int, Any] = {}
    for name, value in sorted(given, key=lambda pair: pair[0] is None):
        free = [position for position in variable if position not in chosen]
        position = next(iter(free), None) if name is None else positions.get(name)
        if position is None:
            problem = (
                "There are more values than inputs"
                if name is None
                else f"No input is named {quote(name)}"
            )
            raise InputError(f"{problem}.", f"The program takes: {labels}.")
        if position in chosen:
            raise InputError(f"The input {inputs[position].label} is given twice.")
        if name is None and position in keyed and len(free) > 1:
            raise InputError(
                f"The inputs {', '.join(inputs[at].label for at in free if at in keyed)} were "
                "exported by name, and have no order.",
                f"Name each, as in --input {quote(f'{inputs[position].label}=FILE.npy')}.",
            )
        chosen[position] = value
    return chosen


def _keyed_leaves(checked: Checked) -> set[int]:
    """Find the inputs that were exported by keyword, or among several entries of a dict."""

    def are_keyed(tree: Tree) -> list[bool]:
        if tree.kind == "leaf" or (tree.kind == "mapping" and len(tree.children) > 1):
            return [tree.kind == "mapping"] * tree.leaf_count
        return [is_keyed for child in tree.children for is_keyed in are_keyed(child)]

    return {leaf for leaf, is_keyed in enumerate(are_keyed(checked.call.inputs)) if is_keyed}


def _fitted(value: Any, wanted: Input, loading: Loading) -> Any:
    meta = wanted.description
    if not isinstance(meta, TensorMeta):
        return value.item() if isinstance(value, torch.Tensor) and not value.dim() else value
    dtype = torch_dtype(DTYPE_BY_CODE[meta.dtype])
    if isinstance(value, int) or (isinstance(value, float) and dtype.is_floating_point):
        value = torch.tensor(value, dtype=dtype)
    require_dtype(wanted.label, value, dtype)
    return value.to(loading.placement(meta.device))


def describe(name: str, value: Any, with_values: bool) -> dict[str, Any]:
    """An output as plain data. A complex number is a pair."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        is_plain = value is None or isinstance(value, bool | int | float | str)
        return {
            "name": name,
            "type": type(value).__name__,
            "value": value if is_plain else repr(value),
        }
    dtype = str(value.dtype).removeprefix("torch.")
    shape = list(value.shape)
    entry = {"name": name, "type": f"{dtype}{shape}", "dtype": dtype, "shape": shape}
    if with_values:
        plain = value.dequantize() if value.is_quantized else value.to_dense().resolve_conj()
        entry["value"] = (torch.view_as_real(plain) if plain.is_complex() else plain).tolist()
    return entry


def preview(value: Any) -> list[str]:
    return repr(value.detach() if isinstance(value, torch.Tensor) else value).split("\n")
