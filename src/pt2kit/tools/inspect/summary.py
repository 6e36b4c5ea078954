"""What a program takes, gives and holds, as plain records."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import msgspec

from pt2kit.checks import Checked
from pt2kit.schema.arguments import variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE, device_text
from pt2kit.schema.model import lifted_target
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import Fake, Tensor, Value, Wrapper, tensors_in
from pt2kit.syntax.sizes import symbols_in
from pt2kit.syntax.treespec import leaf_labels
from pt2kit.tools.listing.canonical import Canonical, key_of
from pt2kit.tools.listing.graph import Ref, Term, by_name, listing, steps_in, term_text
from pt2kit.tools.listing.shapes import Input, Shapes, readable_shapes, user_inputs
from pt2kit.tools.verify.requirements import Requirement, requirements_of
from pt2kit.versions.newer import schema_of
from pt2kit.versions.releases import writer_of


class ValueInfo(msgspec.Struct, frozen=True):
    """An input or an output."""

    name: str
    type: str
    """For people: ``float32[batch, 3]``, ``int(seq)``, or a constant's value."""
    dtype: str | None = None
    shape: tuple[int | str, ...] | None = None
    device: str | None = None


class RangeInfo(msgspec.Struct, frozen=True):
    """The bounds of a dynamic size. None means unbounded."""

    name: str
    min: int | None
    max: int | None


class WeightInfo(msgspec.Struct, frozen=True):
    """A parameter, buffer or constant. Only a tensor has a dtype and a shape."""

    name: str
    kind: str
    dtype: str | None
    shape: tuple[int, ...] | None
    bytes: int
    shares_with: str | None
    """The first weight that lies in the same storage."""


class ProgramInfo(msgspec.Struct, frozen=True):
    name: str
    torch_version: str
    """The torch that exported it."""
    format: str
    """The torch release whose format it is in."""
    schema: str
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    mutates: tuple[str, ...]
    """The buffers, parameters and inputs whose updates the signature lists."""
    ranges: tuple[RangeInfo, ...]
    guards: tuple[str, ...]
    """Conditions on the inputs beyond their shapes and ranges."""
    weights: tuple[WeightInfo, ...]
    parameter_count: int
    """Elements, with tied parameters counted once."""
    weight_bytes: int
    """As stored, with each storage counted once."""
    operators: dict[str, int]
    """The number of calls of each, most used first."""
    requirements: tuple[Requirement, ...]
    needs_trust: tuple[str, ...]
    fingerprint: str


def summarise(checked: Checked, needs_trust: Collection[str]) -> ProgramInfo:
    model, program = checked.model, checked.model.program
    form, shapes, schema = Canonical(checked), readable_shapes(checked), schema_of(program)
    specs = [variant(spec) for spec in program.graph_module.signature.output_specs]
    weights = tuple(_weights(checked))
    parameters = {_view(model.state[w.name]): w for w in weights if w.kind == "parameter"}
    storages = {t.storage for _, _, value in model.entries() for t in tensors_in(value)}
    return ProgramInfo(
        name=model.name,
        torch_version=program.torch_version,
        format=writer_of(program.torch_version, schema).name,
        schema="{}.{}".format(*schema),
        inputs=_inputs(form.inputs, shapes),
        outputs=tuple(_outputs(form, shapes)),
        mutates=tuple(
            getattr(body, f"{kind.removesuffix('_mutation')}_name")
            for kind, body in specs
            if kind.endswith("_mutation")
        ),
        ranges=tuple(
            RangeInfo(shapes.expression(size), low, high)
            for size, low, high in checked.ranges
            if any(symbol in form.origins for symbol in symbols_in(size))
        ),
        guards=tuple(form.respelled(shapes).guards()),
        weights=weights,
        parameter_count=sum(_product(weight.shape) for weight in parameters.values()),
        weight_bytes=sum(storage.data.size for storage in storages if storage is not None),
        operators=dict(Counter(step.target for step in steps_in(form.body)).most_common()),
        requirements=tuple(requirements_of(checked)),
        needs_trust=tuple(needs_trust),
        fingerprint=key_of(form.text()),
    )


def inputs_of(checked: Checked) -> tuple[ValueInfo, ...]:
    return _inputs(user_inputs(checked, listing(checked)), readable_shapes(checked))


def _inputs(inputs: list[Input], shapes: Shapes) -> tuple[ValueInfo, ...]:
    return tuple(_value(given.label, [given.ref], shapes) for given in inputs)


def user_outputs(form: Canonical) -> list[tuple[str, Term]]:
    """What the caller gets, each under the label that a person would write."""
    specs = form.module.signature.output_specs
    pairs = zip(specs, form.body.outputs, strict=True)
    terms = [term for spec, term in pairs if variant(spec)[0] in ("user_output", "loss_output")]
    labels = leaf_labels(form.checked.call.outputs, "output")
    if len(labels) != len(terms):
        labels = [f"output[{position}]" for position in range(len(terms))]
    return list(zip(labels, terms, strict=True))


def _outputs(form: Canonical, shapes: Shapes) -> Iterator[ValueInfo]:
    return (_value(label, term, shapes) for label, term in user_outputs(form))


def _value(name: str, term: Term, shapes: Shapes) -> ValueInfo:
    ref = term[0]
    if not isinstance(ref, Ref) or ref.meta is None:
        return ValueInfo(name, term_text(term, by_name))
    if not isinstance(ref.meta, TensorMeta):
        return ValueInfo(name, shapes.type_of(ref))
    meta = ref.meta
    shape = tuple(shapes.number(n) if n.as_int is None else n.as_int for n in meta.sizes)
    dtype = DTYPE_BY_CODE[meta.dtype].name
    return ValueInfo(name, shapes.type_of(ref), dtype, shape, device_text(meta.device))


def _weights(checked: Checked) -> Iterator[WeightInfo]:
    model, kinds = checked.model, {}
    for kind, body in map(variant, model.program.graph_module.signature.input_specs):
        kinds[lifted_target(kind, body)] = kind
    owners: dict[object, str] = {}
    for name, value in {**model.state, **model.constants}.items():
        tensors = [tensor for tensor in tensors_in(value) if tensor.storage is not None]
        owner = owners.setdefault(tensors[0].storage, name) if tensors else name
        kind = kinds.get(name, "")
        if kind not in ("parameter", "buffer"):
            is_parameter = getattr(value, "is_parameter", False)
            in_state = "parameter" if is_parameter else "buffer"
            kind = in_state if name in model.state else "constant"
        size = sum(tensor.numel * tensor.dtype.itemsize for tensor in tensors)
        yield WeightInfo(name, kind, *_type(value), size, None if owner == name else owner)


def _type(value: Value) -> tuple[str | None, tuple[int, ...] | None]:
    if isinstance(value, Tensor):
        return value.dtype.name, value.sizes
    if isinstance(value, (Fake, Wrapper)):
        sizes = tuple(size.as_int or 0 for size in value.meta.sizes)
        return DTYPE_BY_CODE[value.meta.dtype].name, sizes
    return None, None


def _view(value: Value) -> object:
    """Equal for the names of one tied weight, which stock torch stores as separate views."""
    if isinstance(value, Tensor) and value.storage is not None:
        return value.storage, value.offset, value.numel
    return id(value)


def _product(shape: tuple[int, ...] | None) -> int:
    return 0 if shape is None else math.prod(shape)
