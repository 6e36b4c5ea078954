"""Choosing the weights of an archive's programs that go into fewer bits, and rewriting those."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Final, NamedTuple

from msgspec.structs import replace

from pt2kit.archive.sharing import Programs, state_of
from pt2kit.checks import Checked
from pt2kit.checks.editing import GraphEditor
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote
from pt2kit.passes.layouts import format_of, memory_format
from pt2kit.schema.arguments import aten_name, value_name, with_leaves
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import Argument, Node, SymInt, TensorMeta
from pt2kit.schema.values import Storage, Tensor
from pt2kit.tools.dense import dense
from pt2kit.tools.precision.codes import Encoder, refuse_unless_finite
from pt2kit.tools.precision.record import (
    FLOATS,
    GROUP,
    Coding,
    Precision,
    PrecisionRecord,
    StoredWeight,
    write_record,
)
from pt2kit.tools.precision.signature import WeightExchange
from pt2kit.tools.precision.spelling import (
    insert_stages,
    lookup_stages,
    rounding_stages,
    weight_stages,
)
from pt2kit.tools.precision.uses import PRODUCTS, Use, uses_of_weights

#: Smaller weights, and those with shorter rows, save next to nothing.
_LEAST_ELEMENTS: Final = 256
_LEAST_WIDTH: Final = 16
#: The smallest weights stay floats up to the first share of all numbers, and int8 up to the second.
_SHARE_IN_FLOATS: Final = 0.015
_SHARE_IN_INT8: Final = 0.08
_FLOAT32: Final = DTYPE_BY_NAME["float32"].code


class Choice(NamedTuple):
    """One weight, which may have many names in many programs."""

    name: str
    tensor: Tensor
    stored: StoredWeight


class Rewrite:
    def __init__(self, programs: Programs, precision: Precision, keep: Collection[str]) -> None:
        self._precision = precision
        self._exchanges = {name: WeightExchange(checked) for name, checked in programs.items()}
        self._uses = {name: uses_of_weights(one.editor) for name, one in self._exchanges.items()}
        self._free = _free_weights(programs, keep)
        uses = defaultdict[object, list[Use]](list)
        for program, checked in programs.items():
            weights = dict(_float_weights(checked))
            for use in (use for use in self._uses[program] if use.weight in weights):
                uses[weights[use.weight].view].append(use)
        choices = [
            Choice(name, tensor, stored)
            for key, (name, tensor) in self._free.items()
            if (stored := _storing(tensor, uses[key], precision)) is not None
        ]
        self.choices: dict[object, Choice] = {
            choice.tensor.view: choice for choice in _sparing_the_smallest(choices)
        }

    def programs(self, encoder: Encoder) -> dict[str, Checked]:
        for key, (name, tensor) in self._free.items():
            if tensor.is_parameter and key not in self.choices:
                refuse_unless_finite(name, tensor)
        new = {key: encoder.parts(*choice) for key, choice in self.choices.items()}
        # What shares a storage with a chosen weight gets its own, or all of that would stay.
        left = {choice.tensor.storage for choice in self.choices.values()}
        for exchange in self._exchanges.values():
            for tensor in exchange.checked.model.weights().values():
                if isinstance(tensor, Tensor) and tensor.storage in left and tensor.view not in new:
                    new[tensor.view] = [_apart(tensor)]
        return {name: self._program(name, new) for name in self._exchanges}

    def _program(self, program: str, new: Mapping[object, list[Tensor]]) -> Checked:
        exchange = self._exchanges[program]
        model = exchange.checked.model
        weights = model.weights()
        chosen: dict[str, StoredWeight] = {}
        tied: dict[int, list[Tensor]] = {}
        for name, old in weights.items():
            if not isinstance(old, Tensor) or old.view not in new:
                continue
            if old.view not in self.choices:
                (model.state if name in model.state else model.constants)[name] = replace(
                    old, storage=new[old.view][0].storage, offset=0
                )
                continue
            stored = self.choices[old.view].stored
            if taken := next((n for n in stored.names(name) if n != name and n in weights), None):
                problem = f"{model.where}: has a weight {quote(taken)}, so {quote(name)} cannot."
                raise UnsupportedError(problem, Remedy("Pass {keep}.", keep=[name]))
            kind = {"device": old.device, "is_parameter": old.is_parameter}
            parts = tied.setdefault(id(old), [replace(part, **kind) for part in new[old.view]])
            inputs = exchange.exchange(name, dict(zip(stored.names(name), parts, strict=True)))
            chosen[name] = _read_from(exchange.editor, name, stored, inputs) if inputs else stored
        if self._precision == "int8-dynamic":
            products = (use for use in self._uses[program] if use.kind == "product")
            for use in {id(use.node): use for use in products if use.weight in chosen}.values():
                _round_input(use.editor, use.node)
        checked = exchange.finished()
        write_record(checked.model.program, PrecisionRecord(self._precision, chosen))
        return checked


def _float_weights(checked: Checked) -> Iterator[tuple[str, Tensor]]:
    for name, value in checked.model.weights().items():
        if isinstance(value, Tensor) and value.is_plain and value.dtype.name in FLOATS:
            yield name, value


def _free_weights(programs: Programs, keep: Collection[str]) -> dict[object, tuple[str, Tensor]]:
    """Find the float weights that no program writes to or returns, and that are not to be kept."""
    state = {weight for one in state_of(programs, {}) for weight in one.weights}
    found: dict[object, tuple[str, Tensor]] = {}
    bound = set()
    idle = set(keep)
    for program, checked in programs.items():
        editor = GraphEditor(checked)
        trained = {output.target for output in checked.outputs}
        for name, tensor in _float_weights(checked):
            found.setdefault(tensor.view, (name, tensor))
            patterns = {one for one in keep if _is_named(name, one)}
            idle -= patterns
            given = checked.weight_inputs.get(name)
            is_fixed = given is not None and not _can_be_made(editor, given.name)
            if patterns or is_fixed or name in trained or (program, name) in state:
                bound.add(tensor.view)
    if idle:
        some = next(iter(found.values()), ("",))[0]
        problem = f"No float weight or layer is named {quote(min(idle))}."
        raise Pt2Error(
            problem, Remedy("Check {keep}. The names are like {}.", quote(some), keep=None)
        )
    return {key: pair for key, pair in found.items() if key not in bound}


def _can_be_made(editor: GraphEditor, value: str) -> bool:
    """Tell whether a new tensor can stand in for an input, wherever the graph uses that."""
    ops = {aten_name(user.target) for user in editor.users(value)}
    if editor.is_result(value) or any("as_strided" in op for op in ops):
        return False
    return ops <= PRODUCTS.keys() or _layout_of(editor.graph.tensor_values[value]) is not None


def _layout_of(meta: TensorMeta) -> int | None:
    """Find the memory format that gives a tensor's strides."""
    name = format_of(replace(meta, storage_offset=SymInt(as_int=0)))
    if (
        name is not None
        and len(meta.sizes) == 4
        and meta.strides[-1] == meta.sizes[1] != SymInt(as_int=1)
    ):
        name = "channels_last" if meta.strides[1].as_int == 1 else name  # A 1x1 kernel is both.
    return None if name is None else memory_format(name)["as_memory_format"]


def _is_named(weight: str, pattern: str) -> bool:
    return weight == pattern or fnmatchcase(weight, pattern) or fnmatchcase(weight, f"{pattern}.*")


def _storing(tensor: Tensor, uses: list[Use], precision: Precision) -> StoredWeight | None:
    rank = len(tensor.sizes)
    kinds = {use.kind for use in uses}
    coding: Coding = "int8" if precision == "int8-dynamic" else precision
    is_wanted = bool(uses) or (coding == "bfloat16" and tensor.is_parameter)
    if rank < 2 or tensor.numel < _LEAST_ELEMENTS or not is_wanted:
        return None
    stored = StoredWeight(
        coding=coding,
        dtype=tensor.dtype.name,  # type: ignore[arg-type]
        sizes=tensor.sizes,
        channel_dims=1 if "convolution" in kinds else rank - 1,
        is_transposed=rank == 2 and bool(uses) and all(use.is_transposed for use in uses),
    )
    if coding == "bfloat16":
        return stored if tensor.dtype.itemsize > 2 else None
    # An embedding's error is not averaged over a sum, and a tied one also makes the logits.
    if coding == "int4" and ("lookup" in kinds or stored.width % GROUP):
        stored = replace(stored, coding="int8")
    return stored if stored.width >= _LEAST_WIDTH else None


def _sparing_the_smallest(choices: list[Choice]) -> Iterator[Choice]:
    """Give the smallest weights more bits, which costs little room.

    They lose most, since they are summed over least: ResNet-50's first stage has 1% of its numbers,
    and makes most of its error in int8.
    """
    counts = Counter(choice.tensor.numel for choice in choices)
    sizes = sorted(counts)
    totals = dict(zip(sizes, accumulate(size * counts[size] for size in sizes), strict=True))
    for choice in choices:
        share = totals[choice.tensor.numel] / totals[sizes[-1]]
        if share <= _SHARE_IN_FLOATS:
            continue
        if share <= _SHARE_IN_INT8 and choice.stored.coding == "int4":
            yield choice._replace(stored=replace(choice.stored, coding="int8"))
        else:
            yield choice


def _apart(tensor: Tensor) -> Tensor:
    """Return the tensor in a storage of only the bytes that it spans."""
    count = tensor.extent // tensor.dtype.itemsize - tensor.offset
    span = replace(tensor, sizes=(max(count, 0),), strides=(1,))
    return replace(tensor, storage=Storage(dense(span)), offset=0)


def _read_from(
    editor: GraphEditor, name: str, stored: StoredWeight, parts: list[Argument]
) -> StoredWeight:
    """Have each user of a weight make it from its parts. Return how that is done."""
    given = editor.checked.weight_inputs[name]
    meta = editor.graph.tensor_values[given.name]
    users = editor.users(given.name)
    has_same_strides = tuple(one.as_int for one in meta.strides) == stored.strides
    if not has_same_strides and not all(aten_name(user.target) in PRODUCTS for user in users):
        stored = replace(stored, memory_format=_layout_of(meta))
    made: dict[str | None, Argument] = {}
    for user in users:
        args = {named.name: named.arg for named in user.inputs}
        if aten_name(user.target) == "embedding" and args.get("weight") == given.arg:
            result = editor.graph.tensor_values[value_name(user.outputs[0]) or ""]
            stages = lookup_stages(stored, parts, args["indices"], result)
            insert_stages(editor, stages, user, "rows", replaces=True)
            continue
        # Once for each call of a module, so that the floats last no longer than that.
        call = user.metadata.get("nn_module_stack")
        if call not in made:
            made[call] = insert_stages(editor, weight_stages(stored, parts, meta), user, "weight")
        _substitute(editor, user, given.arg, made[call])
    return stored


def _round_input(editor: GraphEditor, node: Node) -> None:
    argument = PRODUCTS[aten_name(node.target)][0]
    x = next(named.arg for named in node.inputs if named.name == argument)
    meta = editor.description(value_name(x) or "")
    if not isinstance(meta, TensorMeta) or meta.dtype != _FLOAT32:
        return
    # A decomposed layer flattens its input first. Its rows are the same before that.
    view = editor.producer(value_name(x) or "")
    if view is not None and aten_name(view.target) == "view":
        whole = editor.graph.tensor_values[value_name(view.inputs[0].arg) or ""]
        if whole.sizes[-1:] == meta.sizes[-1:] and editor.only_user(value_name(x) or "") is node:
            node, x, meta = view, view.inputs[0].arg, whole
    _substitute(editor, node, x, insert_stages(editor, rounding_stages(x, meta), node, "rounded"))


def _substitute(editor: GraphEditor, node: Node, old: Argument, new: Argument) -> None:
    def exchanged(leaf: Argument) -> Argument:
        return new if leaf == old else leaf

    editor.change(node, [replace(one, arg=with_leaves(one.arg, exchanged)) for one in node.inputs])
