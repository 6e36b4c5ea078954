"""What a compiled build takes, gives, holds and needs, whether or not its program came with it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from pt2kit.archive.builds.build import CheckedBuild
from pt2kit.archive.builds.generated_cpp import CompiledInput, Size, wrapper_source
from pt2kit.archive.builds.interface import Inferred
from pt2kit.archive.builds.outputs import outputs_in
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.limits import Limits
from pt2kit.schema.values import Storage, Tensor
from pt2kit.syntax.treespec import Tree, is_call_tree, leaf_labels, parameters_of, parse_tree
from pt2kit.tools.inspect.summary import RangeInfo, ValueInfo, WeightInfo, inputs_of
from pt2kit.tools.listing.canonical import Canonical
from pt2kit.tools.listing.graph import listing
from pt2kit.tools.listing.shapes import readable_shapes
from pt2kit.tools.verify.requirements import Requirement, requirements_of_build

_UNKNOWN = "not recorded"


class BuildInfo(msgspec.Struct, frozen=True):
    """Describes a compiled build, and what it runs on. What it does not record is None."""

    name: str
    """The name of its model."""
    bytes: int
    """The size of its files."""
    torch_version: str | None
    """The torch that compiled it."""
    device: str | None
    """The kind of device that it runs on."""
    platform: str | None
    """The operating system."""
    machine: str | None
    """The kind of processor."""
    instruction_set: str | None
    """The vector instructions that it needs."""
    compute_capability: str | None
    """The architecture of its GPU."""
    needs_pt2kit: bool
    """Whether it shares its weights, which torch cannot load."""
    inputs: tuple[ValueInfo, ...] | None
    """What it takes."""
    outputs: tuple[ValueInfo, ...] | None
    """What it returns."""
    ranges: tuple[RangeInfo, ...]
    """The bounds of its dynamic sizes."""
    guards: tuple[str, ...]
    """Further conditions on the inputs."""
    weights: tuple[WeightInfo, ...] | None
    """Those that the code reads."""
    has_weights: bool | None
    """False if their values must come from ``load_constants`` or from the program."""
    metadata: dict[str, str]
    """torch's entries, and those that the author added."""
    requirements: tuple[Requirement, ...]
    """What the loading process must have."""


def summarise_build(reader: Reader, name: str, build: CheckedBuild | None = None) -> BuildInfo:
    build = build or reader.build(name)
    origin, limits = build.origin, reader.limits
    inputs, ranges = _inputs(build, limits)
    is_listed = build.code is not None or bool(build.weights)
    return BuildInfo(
        name=name,
        bytes=sum(member.size for member in reader.build_files[name].values()),
        torch_version=origin.torch_version or None,
        device=origin.device or None,
        platform=origin.platform or None,
        machine=origin.machine or None,
        instruction_set=origin.vector_isa or None,
        compute_capability=origin.compute_capability or None,
        needs_pt2kit=build.shares_weights and bool(build.weights),
        inputs=inputs,
        outputs=_outputs(build, inputs or (), limits),
        ranges=ranges,
        guards=tuple(_guards(build.signature)) if build.signature else (),
        weights=tuple(_weights(build)) if is_listed else None,
        has_weights=not build.lacks_weights if is_listed else None,
        metadata=dict(build.metadata),
        requirements=tuple(requirements_of_build(build, limits)),
    )


def _inputs(
    build: CheckedBuild, limits: Limits
) -> tuple[tuple[ValueInfo, ...] | None, tuple[RangeInfo, ...]]:
    code, signature = build.code, build.signature
    if signature is not None:
        shapes = readable_shapes(signature)
        ranges = (RangeInfo(shapes.expression(size), *ends) for size, *ends in signature.ranges)
        return inputs_of(signature, listing(signature)), tuple(ranges)
    if code is None:
        return None, ()
    tree, labels = _tree(build, "in", limits), []
    if tree is not None and is_call_tree(tree):
        labels = [label for n, part in parameters_of(tree, None) for label in leaf_labels(part, n)]
    if len(labels) != code.input_count:  # Which of the leaves are tensors is not recorded.
        labels = [f"tensor_{place}" for place in range(code.input_count)]
    if code.inputs is None:
        return tuple(ValueInfo(label, _UNKNOWN) for label in labels), ()
    device = build.origin.device
    sizes = Inferred(code.inputs, device).known_sizes
    inputs = tuple(
        _tensor(label, of.dtype.name, shape, of.device or device)
        for label, of, shape in zip(labels, code.inputs, sizes, strict=True)
        if of.dtype
    )
    return inputs, tuple(dict.fromkeys(_ranges(inputs, code.inputs)))


def _guards(signature: Checked) -> Iterable[str]:
    return Canonical(signature).respelled(readable_shapes(signature)).guards()


def _ranges(inputs: Sequence[ValueInfo], compiled: Sequence[CompiledInput]) -> Iterator[RangeInfo]:
    for value, of in zip(inputs, compiled, strict=True):
        for dim, size in enumerate(value.shape or ()):
            if isinstance(size, str):
                name = f"{value.name}.size({dim})" if size == "?" else size
                yield RangeInfo(name, of.lows.get(dim), of.highs.get(dim))


def _outputs(
    build: CheckedBuild, inputs: Sequence[ValueInfo], limits: Limits
) -> tuple[ValueInfo, ...] | None:
    if (code := build.code) is None:
        return None
    tree = build.signature.call.outputs if build.signature else _tree(build, "out", limits)
    labels = leaf_labels(tree, "output") if tree else []
    if len(labels) != code.output_count:
        labels = [f"output[{place}]" for place in range(code.output_count)]
    # The source has symbols for the sizes that the program's author may have named.
    shapes = (value.shape for value in inputs if value.shape is not None)
    names = {
        symbol: str(size)
        for of, shape in zip(code.inputs or (), shapes, strict=False)
        for dim, size in enumerate(shape)
        if isinstance(symbol := of.sizes.get(dim), str)
    }
    found = outputs_in(wrapper_source(build.files, limits, build.where))
    numbers = set(build.interface.numbers if build.interface else ())
    return tuple(
        _tensor(label, of.dtype.name, [_renamed(size, names) for size in of.sizes], of.device)
        if (of := found.get(place)) and place not in numbers
        else ValueInfo(label, "number" if place in numbers else _UNKNOWN)
        for place, label in enumerate(labels)
    )


def _tree(build: CheckedBuild, side: str, limits: Limits) -> Tree | None:
    text = build.code.specs.get(side) if build.code else None
    return parse_tree(text, {}, limits, build.where) if text else None


def _renamed(size: Size, names: Mapping[str, str]) -> Size:
    if not isinstance(size, str):
        return size
    return names.get(size) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size)


def _tensor(name: str, dtype: str, sizes: Sequence[Size], device: str) -> ValueInfo:
    shape = tuple("?" if size is None else size for size in sizes)
    return ValueInfo(name, f"{dtype}[{', '.join(map(str, shape))}]", dtype, shape, device or None)


def _weights(build: CheckedBuild) -> Iterator[WeightInfo]:
    owners: dict[Storage | None, str] = {}

    def described(name: str, kind: str, tensor: Tensor) -> WeightInfo:
        owner = owners.setdefault(tensor.storage, name) if tensor.storage else name
        shares_with = None if owner == name else owner
        return WeightInfo(name, kind, tensor.dtype.name, tensor.sizes, tensor.nbytes, shares_with)

    if build.code is None:
        yield from (described(fqn, "constant", tensor) for fqn, tensor in build.weights.items())
        return
    tied: dict[str, list[str]] = {}
    for alias, fqn in build.interface.aliases.items() if build.interface else ():
        tied.setdefault(fqn, []).append(alias)
    for c in build.code.constants:
        kind = "parameter" if c.is_parameter else "buffer" if c.is_buffer else "constant"
        if c.fqn in build.weights:
            info = described(c.fqn, kind, build.weights[c.fqn])
        elif c.dtype is None:
            info = WeightInfo(c.fqn, kind, None, c.sizes, c.room, None)
        else:
            size = math.prod(c.sizes) * c.dtype.itemsize
            info = WeightInfo(c.fqn, kind, c.dtype.name, c.sizes, size, None)
        yield info
        for alias in tied.get(c.fqn, ()):
            yield msgspec.structs.replace(info, name=alias, shares_with=info.shares_with or c.fqn)
    for name, file in build.objects.items():
        yield WeightInfo(name, "constant", None, None, file.size, None)
