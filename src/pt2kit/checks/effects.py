"""What an operator reads, writes and aliases, and whether it is random or may refuse a call.

The tables in `versions.aten` have what torch declares. This adds what it leaves unsaid. Where an
effect cannot be ruled out, the answer is that the node has it.
"""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from pt2kit.checks.allowed_operators import NEEDS_TRUST, SAFE_BUILTINS, trust_name
from pt2kit.checks.subgraphs import FORMS, subgraph_call
from pt2kit.schema.arguments import (
    ATEN,
    HIGHER_ORDER,
    arguments_of,
    aten_name,
    leaves_in,
    names_made,
    subgraphs_of,
    tensors_among,
    value_name,
    value_names,
)
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.model import Usage
from pt2kit.schema.program import Argument, Graph, Node, TensorMeta
from pt2kit.versions.aten import Aliasing, aliasing_of, aliasing_of_schema, is_seeded

# Every load imports this module, so a pattern is compiled only once it is needed.
#: These read a tensor's sizes or layout, and none of its elements.
_MEASURES: Final = ("sym_size", "sym_numel", "sym_stride", "sym_storage_offset")
_BY_ADDRESS: Final = (
    r"as_strided\w*|_reshape_alias\w*|resize_\w*|set_?|(sym_)?(stride|storage_offset|is_contiguous)"
)
#: Views that fail unless the strides allow them.
STRICT_VIEWS: Final = ("view", "view_as", "_unsafe_view", "view_as_complex")
#: Kernels that a decomposition calls with a layout of its choice.
_KERNELS: Final = r"(native|mkldnn|cudnn|miopen)_\w+|_(?!_|assert|to_copy)\w+"
#: These may return an argument, or a view of one, though their schemas do not say so.
_UNDECLARED_VIEWS: Final = (
    r"(feature_)?(alpha_)?dropout|type_as|_cast_\w+|_to_cpu|dequantize|to_dense|to_sparse\w*"
    r"|atleast_\dd|broadcast_tensors|meshgrid|cartesian_prod|sum_to_size|conj_physical|data|lift"
    r"|_unsafe_view|unsafe_(chunk|split\w*)|_reshape_from_tensor|(un)?flatten_dense_tensors"
    r"|set_?|align_(as|tensors)|_(add|remove)_batch_dim|_?sparse_\w+_tensor\w*|einsum"
    r"|_saturate_weight_to_fp16|_foobar"
)
#: What these may write to, though their schemas do not say so. What a tensor is set to gets its
#: writes in later calls too, and ``cov`` zeroes a single observation.
_UNDECLARED_WRITES: Final = {
    "set_": ("source",),
    "set_data": ("new_data",),
    "cov": ("self",),
    "_saturate_weight_to_fp16": ("weight",),
}
_ASSERTIONS: Final = (
    "_assert",
    "sym_constrain_range",
    "_functional_assert",
    "_functional_sym_constrain_range",
)
#: These take places in their first argument, as the tensor ``index`` or the list ``indices``.
INDEXING: Final = (
    r"(_unsafe_)?index(_put)?|index_(select|add|copy|fill|reduce)|gather|scatter(_add|_reduce)?"
)
#: These refuse some elements, such as an index out of range or a singular matrix.
_CHECK_ELEMENTS: Final = (
    rf"{INDEXING}|_?embedding\w*|take\w*|put|one_hot|bincount|masked_scatter|repeat_interleave"
    r"|\w*_loss\w*|binary_cross_entropy|_?linalg_\w+|cholesky|inverse|div|floor_divide|remainder|fmod"
)
#: Python's functions of numbers, but for those that refuse a zero or a negative one.
_ARITHMETIC: Final = r"(_operator\.|builtins\.|torch\.sym_)(?!\w*div|mod|pow|sqrt)\w+"
#: torch's own operators for quantised weights, which are not in the table of ATen's.
_INNER_TENSOR: Final = "torch.ops.export.access_subclass_inner_tensor."
_QUANTISING: Final = (
    "torch.ops.quantized_decomposed.dequantize_",
    "torch.ops.quantized_decomposed.quantize_",
)
_FALSE: Final[Argument] = {"as_bool": False}


class Effects(msgspec.Struct):
    """What one node does, with all that its subgraphs do."""

    #: The arguments whose elements it may read.
    reads: list[Argument]
    writes: list[Argument]
    #: The arguments whose memory its results may share.
    returns: list[Argument]
    #: Whether it may draw from a random generator.
    is_random: bool
    #: Whether it may raise for inputs of the traced sizes and dtypes, as an assertion does.
    refuses: bool
    #: Whether it may do anything else, such as print, set a mode or run a custom operator.
    is_opaque: bool

    @property
    def is_pure(self) -> bool:
        """Tell whether its results are all that comes of it."""
        return not (self.writes or self.is_random or self.refuses or self.is_opaque)


class Reliance(enum.IntEnum):
    """How much an operator or a graph takes for granted of a tensor's layout."""

    NONE = 0
    STRIDES = 1  #: It may fail with other strides.
    ADDRESSES = 2  #: It may read the wrong elements with other strides.
    OFFSET = 3  #: The same, and with another storage offset.


def is_assertion(target: str) -> bool:
    return aten_name(target).startswith(_ASSERTIONS)


def is_measure(target: str) -> bool:
    """Tell whether an operator only returns a size or a stride of its argument."""
    return aten_name(target) in _MEASURES


def is_in_place(target: str) -> bool:
    """Tell whether an operator returns what it wrote to. A custom one says so by its name."""
    known = aliasing_of(target)
    if known is None:
        return re.search(r"[^_]_\.\w+$", target) is not None
    return not set(known.writes).isdisjoint(known.returns)


def keeps_offset(target: str) -> bool:
    """Tell whether the storage offset of a result may follow from that of an argument."""
    known = aliasing_of(target)
    name = aten_name(target)
    # The results of these are copies that lie in their storage as the first argument does.
    return known is None or bool(known.returns) or name == "copy" or name.endswith("_scatter")


def reliance_of(node: Node) -> Reliance:
    """Find how much a node, or any node of its subgraphs, relies on its arguments' layouts."""
    if name := aten_name(node.target):
        if re.fullmatch(_BY_ADDRESS, name):
            return Reliance.OFFSET
        is_strict = name.removesuffix("_copy") in STRICT_VIEWS or re.fullmatch(_KERNELS, name)
        return Reliance.STRIDES if is_strict else Reliance.NONE
    if graphs := [subgraph.graph for subgraph in subgraphs_of(node)]:
        inner = (reliance_of(one) for graph in graphs for one in graph.nodes)
        return max(inner, default=Reliance.NONE)
    if any(named.name.endswith("_storage_offset") for named in node.inputs):
        return Reliance.OFFSET  # A functionalized operator that writes to a view.
    # A custom kernel may count on a contiguous() that tracing dropped.
    return Reliance.STRIDES if node.target.startswith("torch.ops.") else Reliance.NONE


class _Access(msgspec.Struct):
    """The part of `Effects` that concerns memory."""

    writes: list[Argument]
    returns: list[Argument]


class _Reach(msgspec.Struct):
    """The inputs of a subgraph, by position, that it may write to and that it may return."""

    written: set[int]
    returned: set[int]


class Flow:
    """Finds the effects of nodes, and follows memory back through a graph's views to its inputs.

    `schemas` has torch's own, by target, where they are known. With `is_wary`, a custom operator
    may return its first tensor without saying so, and a torchbind method may write to any argument.
    """

    def __init__(self, schemas: Mapping[str, Any], *, is_wary: bool = False) -> None:
        self._schemas = schemas
        self._is_wary = is_wary
        self._declarations: dict[str, Aliasing | None] = {}
        #: By the ``id`` of each subgraph.
        self._reaches: dict[int, _Reach] = {}
        #: Whether it has met anything of which it could be wary.
        self.has_foreign_code = False

    def effects(self, node: Node, graph: Graph) -> Effects:
        """Find what one node of `graph` does."""
        access = self._access(node, graph)
        name = aten_name(node.target)
        graphs = [] if name else [subgraph.graph for subgraph in subgraphs_of(node)]
        inner = [self.effects(one, subgraph) for subgraph in graphs for one in subgraph.nodes]
        refuses = _may_refuse(node.target)
        return Effects(
            reads=[] if is_measure(node.target) else arguments_of(node),
            writes=access.writes,
            returns=access.returns,
            is_random=_is_random(node) or any(one.is_random for one in inner),
            refuses=refuses or any(one.refuses for one in inner),
            is_opaque=self._is_opaque(node) or any(one.is_opaque for one in inner),
        )

    def only_reads(self, usage: Usage) -> bool:
        """Tell, without a look at its nodes, that a program can write to none of its inputs."""
        has_objects = "as_custom_obj" in usage.variants
        return not has_objects and not any(map(self._can_write, usage.targets))

    def written(self, graph: Graph) -> set[int]:
        """Find the positions of the inputs that `graph` may write to."""
        return self._origins(graph, set(), adds_writes=True)

    def _is_opaque(self, node: Node) -> bool:
        if node.target.startswith(HIGHER_ORDER):
            return subgraph_call(node) is None
        if not node.target.startswith((ATEN, *_QUANTISING)):
            return re.fullmatch(_ARITHMETIC, node.target) is None
        if self._declared(node.target) is None or trust_name(node.target) in NEEDS_TRUST:
            return True
        return not names_made(node)  # It is there for some other reason than its results.

    def _origins(self, graph: Graph, wanted: set[str], *, adds_writes: bool) -> set[int]:
        """Find the inputs whose memory the `wanted` values, or the written ones, may share."""
        has_objects = any("as_custom_obj" in arg for arg in graph.inputs)
        targets = {node.target for node in graph.nodes}
        self.has_foreign_code |= any(map(_is_custom, targets))
        writers = {one for one in targets if one.startswith(HIGHER_ORDER) or self._can_write(one)}
        for node in reversed(graph.nodes):
            # Most nodes are passed without a look at their arguments.
            is_wanted = bool(wanted) and not wanted.isdisjoint(names_made(node))
            if is_wanted or (adds_writes and node.target in writers):
                access = self._access(node, graph)
                if adds_writes:
                    wanted.update(value_names(access.writes))
                if is_wanted:
                    wanted.update(value_names(access.returns))
            if adds_writes and has_objects and not next(subgraphs_of(node), None):
                # Any call may change a torchbind object.
                leaves = leaves_in(arguments_of(node))
                wanted.update(value_names(leaf for leaf in leaves if "as_custom_obj" in leaf))
        if not wanted:
            return set()
        return {at for at, arg in enumerate(graph.inputs) if value_name(arg) in wanted}

    def _access(self, node: Node, graph: Graph) -> _Access:
        if node.target.startswith(HIGHER_ORDER):
            has_subgraphs = next(subgraphs_of(node), None) is not None
            return self._access_by_subgraphs(node) if has_subgraphs else self._access_by_call(node)
        known = self._declared(node.target)
        if known is None:
            given = arguments_of(node)
            return _Access(writes=[] if _is_read_only(node.target) else given, returns=given)
        args = {named.name: named.arg for named in node.inputs}
        if node.target.startswith(ATEN):
            known = _corrected(known, node, args, graph)
        writes = [args[name] for name in known.writes if name in args]
        returns = [args[name] for name in known.returns if name in args]
        if self._is_wary and _is_custom(node.target):
            returns += _passed_through(node, graph)
        return _Access(writes, returns)

    def _access_by_subgraphs(self, node: Node) -> _Access:
        reaches = [self._reach(subgraph.graph) for subgraph in subgraphs_of(node)]
        written = set[int]().union(*(reach.written for reach in reaches))
        returned = set[int]().union(*(reach.returned for reach in reaches))
        call = subgraph_call(node)
        if call is None:  # Any argument may be any input, and one of the table may be a loop.
            args = arguments_of(node)
            may_return = returned or node.target.removeprefix(HIGHER_ORDER) in FORMS
            return _Access(writes=args if written else [], returns=args if may_return else [])
        operands = call.operands
        writes = [operands[position] for position in sorted(written)]
        returns = [operands[position] for position in sorted(returned)]
        if call.carried and writes:  # What one round returns, the next may write to.
            writes += returns
        return _Access(writes, returns + call.carried)  # A loop may not run at all.

    def _access_by_call(self, node: Node) -> _Access:
        """Find what a higher-order operator touches by the operator or the method that it calls."""
        name = node.target.removeprefix(HIGHER_ORDER)
        if name == "print" or "_functional" in name:  # These return what they would have written.
            return _Access(writes=[], returns=[])
        args = arguments_of(node)
        called = [arg["as_operator"] for arg in args if "as_operator" in arg]
        if name == "call_torchbind":
            called = [node.target]
        is_writing = not called or any(map(self._callee_writes, called))
        return _Access(writes=args if is_writing else [], returns=args)

    def _callee_writes(self, target: str) -> bool:
        if target == f"{HIGHER_ORDER}call_torchbind":
            self.has_foreign_code = True
            return self._is_wary
        known = self._declared(target)
        # A custom operator that writes is wrapped in auto_functionalized instead.
        return known is not None and bool(known.writes)

    def _reach(self, graph: Graph) -> _Reach:
        if id(graph) not in self._reaches:
            returned = self._origins(graph, set(value_names(graph.outputs)), adds_writes=False)
            self._reaches[id(graph)] = _Reach(self.written(graph), returned)
        return self._reaches[id(graph)]

    def _can_write(self, target: str) -> bool:
        """Tell whether some call of an operator could write, leaving aside its subgraphs."""
        if target.startswith(HIGHER_ORDER):
            return target.removeprefix(HIGHER_ORDER) not in FORMS
        name = aten_name(target)
        if name in _UNDECLARED_WRITES or "batch_norm" in name or "instance_norm" in name:
            return True
        known = self._declared(target)
        return not _is_read_only(target) if known is None else bool(known.writes)

    def _declared(self, target: str) -> Aliasing | None:
        """Find what the schema of an operator says, if that is known."""
        if target not in self._declarations:
            self._declarations[target] = _declaration(target, self._schemas.get(target))
        return self._declarations[target]


@functools.lru_cache(maxsize=1024)
def _may_refuse(target: str) -> bool:
    name = aten_name(target).removesuffix("_")
    return is_assertion(target) or re.fullmatch(_CHECK_ELEMENTS, name) is not None


def _declaration(target: str, schema: Any) -> Aliasing | None:
    if target.startswith(_INNER_TENSOR):
        return None
    if target.startswith(_QUANTISING):
        return Aliasing()
    known = aliasing_of(target) if schema is None else aliasing_of_schema(schema)
    return Aliasing() if known is None and trust_name(target) in SAFE_BUILTINS else known


def _is_read_only(target: str) -> bool:
    """Tell whether a target without a schema writes to nothing, as ``getitem`` does."""
    return not target.startswith(("torch.ops.", "#")) or target.startswith(_INNER_TENSOR)


def _is_custom(target: str) -> bool:
    is_torchs = target.startswith((ATEN, HIGHER_ORDER, _INNER_TENSOR, *_QUANTISING))
    return target.startswith(("torch.ops.", "#")) and not is_torchs


def _is_random(node: Node) -> bool:
    """Tell whether torch calls the operator random, and this call has not turned that off."""
    if not is_seeded(node.target):
        return False
    args = {named.name: named.arg for named in node.inputs}
    if _FALSE in (args.get("train"), args.get("training")):
        return False
    if aten_name(node.target) == "scaled_dot_product_attention":
        return args.get("dropout_p", {"as_float": 0.0}) != {"as_float": 0.0}
    return True


def _passed_through(node: Node, graph: Graph) -> list[Argument]:
    """Find the first tensor that a node takes, if one of its results could be a view of that."""
    for leaf in leaves_in(arguments_of(node)):
        if (first := graph.tensor_values.get(value_name(leaf) or "")) is not None:
            results = tensors_among(node.outputs, graph)
            return [leaf] if any(_could_view(result, first) for result in results) else []
    return []


def _could_view(result: TensorMeta, base: TensorMeta) -> bool:
    def fewest_elements(meta: TensorMeta) -> int:
        return math.prod(1 if size.as_int is None else size.as_int for size in meta.sizes)

    return result.dtype == base.dtype and fewest_elements(result) <= fewest_elements(base)


def _corrected(
    declared: Aliasing, node: Node, args: Mapping[str, Argument], graph: Graph
) -> Aliasing:
    """Find what an ATen operator does, where its schema says less or more."""
    name = aten_name(node.target)
    writes = declared.writes + _UNDECLARED_WRITES.get(name, ())
    returns = declared.returns
    if "running_mean" in args and not name.endswith(("functional", "backward")):
        is_training = args.get("training", args.get("use_input_stats"))
        if is_training is not None or "_stats" in name:
            writes = tuple(written for written in writes if "running" not in written)
            writes += () if is_training == _FALSE else ("running_mean", "running_var")
    has_operands = name == "einsum" and len(args.get("tensors", {}).get("as_tensors", ())) > 1
    if re.fullmatch(_UNDECLARED_VIEWS, name) and not has_operands:
        returns = tuple(key for key in args if key != "other")
    if name in ("to", "type_as") and _converts_integers(node, graph):
        returns = ()
    return Aliasing(writes, returns)


def _converts_integers(node: Node, graph: Graph) -> bool:
    """Tell whether a cast always copies, whatever dtype the module is given later."""
    tensors = tensors_among([node.inputs[0].arg, *node.outputs] if node.inputs else [], graph)
    dtypes = [meta.dtype for meta in tensors]
    return len(set(dtypes)) > 1 and not DTYPE_BY_CODE[dtypes[0]].is_differentiable
