"""What a program takes, gives and holds, as plain records."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from pt2kit.archive.sharing import State
from pt2kit.checks import Checked
from pt2kit.checks.unused import unused_weights
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.dtypes import DTYPE_BY_CODE, device_text
from pt2kit.schema.model import Model
from pt2kit.schema.program import Ranks, TensorMeta
from pt2kit.schema.values import identity_of, tensors_in, type_of
from pt2kit.syntax.sizes import symbols_in
from pt2kit.syntax.subclass_pickles import subclass_view
from pt2kit.tools.listing.canonical import Canonical, key_of
from pt2kit.tools.listing.graph import Body, Ref, Term, by_name, term_text
from pt2kit.tools.listing.shapes import Shapes, readable_shapes
from pt2kit.tools.precision.record import PrecisionRecord, read_record
from pt2kit.tools.verify.requirements import Requirement, requirements_of
from pt2kit.versions.releases import format_of, schema_of


class ValueInfo(msgspec.Struct, frozen=True):
    """Describes an input or an output."""

    name: str
    """Its name, or its path in a container."""
    type: str
    """For people: ``float32[batch, 3]``, ``int(seq)``, or a constant's value."""
    dtype: str | None = None
    """A tensor's dtype."""
    shape: tuple[int | str, ...] | None = None
    """A tensor's sizes, with the dynamic ones as text."""
    device: str | None = None
    """A tensor's device."""


class RangeInfo(msgspec.Struct, frozen=True):
    """Gives the bounds of a dynamic size."""

    name: str
    """The name of its ``Dim``, or in torch's own files a symbol such as ``s77``."""
    min: int | None
    """The least value, or None if there is no bound."""
    max: int | None
    """The greatest value, or None if there is no bound."""


class WeightInfo(msgspec.Struct, frozen=True):
    """Describes a parameter, buffer or constant."""

    name: str
    """Its full name, as in a state dict."""
    kind: str
    """``parameter``, ``buffer`` or ``constant``."""
    dtype: str | None
    """Its dtype, or None if it is no tensor."""
    shape: tuple[int, ...] | None
    """Its sizes, or None if it is no tensor."""
    bytes: int
    """Its size as stored."""
    shares_with: str | None
    """The first weight that lies in the same storage."""
    is_used: bool = True
    """False if the program never reads it, so that ``convert(drop_unused=True)`` drops it."""
    subclass: str | None = None
    """Of a tensor subclass, such as a quantised weight. Its `dtype` is that of most of its data."""
    precision: str | None = None
    """What `convert` stored it in. It then stands for its codes and its scales."""


class RankInfo(msgspec.Struct, frozen=True):
    """Describes the process that a program with collectives or DTensors was exported in."""

    rank: int
    """Its rank."""
    world_size: int
    """The number of ranks."""
    mesh: tuple[int, ...] | None
    """The shape of the first mesh that its weights are on."""
    placements: dict[str, tuple[str, ...]]
    """Those of each weight that is or was a DTensor."""


class ProgramInfo(msgspec.Struct, frozen=True):
    """Describes an exported program: what it takes, gives, holds and needs."""

    name: str
    """Its name in the archive."""
    torch_version: str
    """The torch that exported it."""
    format: str
    """The torch release whose format it is in."""
    schema: str
    """The version of torch's schema that it is in."""
    inputs: tuple[ValueInfo, ...]
    """What it takes."""
    outputs: tuple[ValueInfo, ...]
    """What it returns."""
    mutates: tuple[str, ...]
    """The buffers, parameters and inputs whose updates the signature lists."""
    ranges: tuple[RangeInfo, ...]
    """The bounds of its dynamic sizes."""
    guards: tuple[str, ...]
    """Conditions on the inputs beyond their shapes and ranges."""
    weights: tuple[WeightInfo, ...]
    """Its parameters, buffers and constants."""
    parameter_count: int
    """Elements, with tied parameters counted once."""
    weight_bytes: int
    """As stored, with each storage counted once."""
    operators: dict[str, int]
    """The number of calls of each, most used first."""
    requirements: tuple[Requirement, ...]
    """What the loading process must have."""
    needs_trust: tuple[str, ...]
    """The names that ``trust`` must hold to load it."""
    fingerprint: str
    """Its `fingerprint`, without the weights' values."""
    ranks: RankInfo | None = None
    """Where it was exported, if it is one rank's program."""


class StateInfo(msgspec.Struct, frozen=True):
    """Describes a storage or an object that some program or build writes to."""

    names: tuple[str, ...]
    """The weights that lie in it."""
    bytes: int
    """Its size."""
    models: tuple[str, ...]
    """Those that have it. Several share it."""
    writers: tuple[str, ...]
    """Those that write to it."""


def summarise_state(state: Iterable[State]) -> list[StateInfo]:
    return [
        StateInfo(
            tuple(dict.fromkeys(n for _, n in one.weights)),
            one.size,
            tuple(one.models),
            tuple(one.writers),
        )
        for one in state
    ]


def summarise(checked: Checked) -> ProgramInfo:
    model, program = checked.model, checked.model.program
    form, shapes, weights = (
        Canonical(checked),
        readable_shapes(checked),
        tuple(summarise_weights(checked)),
    )
    targets = (node.target for graph in graphs_in(checked.graph) for node in graph.nodes)
    returned = (output for output in checked.outputs if output.is_for_caller)
    return ProgramInfo(
        name=model.name,
        torch_version=program.torch_version,
        format=format_of(program).name,
        schema="{}.{}".format(*schema_of(program)),
        inputs=inputs_of(checked, form.body),
        outputs=tuple(_value(o.label, form.body.outputs[o.position], shapes) for o in returned),
        mutates=tuple(output.target or "" for output in checked.outputs if output.updates),
        ranges=tuple(
            RangeInfo(shapes.expression(size), low, high)
            for size, low, high in checked.ranges
            if any(symbol in form.origins for symbol in symbols_in(size))
        ),
        guards=tuple(form.respelled(shapes).guards()),
        weights=weights,
        parameter_count=parameter_count(model, weights),
        weight_bytes=stored_bytes(model),
        operators=dict(Counter(t.removeprefix("torch.ops.") for t in targets).most_common()),
        requirements=tuple(requirements_of(checked)),
        needs_trust=tuple(checked.usage.trust),
        fingerprint=key_of(form.text()),
        ranks=None if checked.ranks is None else _summarise_ranks(checked.ranks),
    )


def _summarise_ranks(ranks: Ranks) -> RankInfo:
    mesh = tuple(ranks.meshes[0].shape) if ranks.meshes else None
    placements = {name: tuple(shard.placements) for name, shard in ranks.shards.items()}
    return RankInfo(ranks.rank, ranks.world_size, mesh, placements)


def inputs_of(checked: Checked, body: Body) -> tuple[ValueInfo, ...]:
    shapes, inputs = readable_shapes(checked), checked.user_inputs
    return tuple(_value(given.label, [body.inputs[given.position]], shapes) for given in inputs)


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


def parameter_count(model: Model, weights: Iterable[WeightInfo]) -> int:
    parameters = {
        identity_of(model.state.get(w.name, model.state.get(f"{w.name}_{w.dtype}"))): w
        for w in weights
        if w.kind == "parameter"
    }
    return sum(math.prod(w.shape) for w in parameters.values() if w.shape is not None)


def stored_bytes(model: Model) -> int:
    storages = {t.storage for _, _, value in model.entries() for t in tensors_in(value)}
    return sum(storage.data.size for storage in storages if storage is not None)


def summarise_weights(checked: Checked) -> Iterator[WeightInfo]:
    found = {weight.name: weight for weight in _each_weight(checked)}
    record = read_record(checked.model) or PrecisionRecord("int8", {})
    wholes = {stored.names(name)[0]: name for name, stored in record.weights.items()}
    for codes, name in wholes.items():
        stored = record.weights[name]
        first = found[codes]
        scales = [found.pop(scale) for scale in stored.names(name)[1:]]
        found[codes] = replace(
            first,
            name=name,
            dtype=stored.coding,
            shape=stored.sizes,
            bytes=sum(part.bytes for part in (first, *scales)),
            shares_with=wholes.get(first.shares_with or "", first.shares_with),
            precision=record.label(name),
        )
    return iter(found.values())


def _each_weight(checked: Checked) -> Iterator[WeightInfo]:
    model, owners, unused = checked.model, dict[object, str](), unused_weights(checked)
    for name, value in model.weights().items():
        tensors = [tensor for tensor in tensors_in(value) if tensor.storage is not None]
        owner = owners.setdefault(tensors[0].storage, name) if tensors else name
        view = subclass_view(value)
        kind = given.kind if (given := checked.weight_inputs.get(name)) else ""
        if kind not in ("parameter", "buffer"):
            in_state = "parameter" if getattr(view or value, "is_parameter", False) else "buffer"
            kind = in_state if name in model.state else "constant"
        dtype, sizes = type_of(view or value) or (None, None)
        if view is not None and (parts := tensors_in(view)):
            dtype = max(parts, key=lambda part: (part.numel, -part.dtype.itemsize)).dtype.name
        shape = None if sizes is None else tuple(size or 0 for size in sizes)
        size = sum(tensor.nbytes for tensor in tensors)
        sharer, subclass = None if owner == name else owner, str(view.cls) if view else None
        yield WeightInfo(name, kind, dtype, shape, size, sharer, name not in unused, subclass)
