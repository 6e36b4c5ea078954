"""What the passes edit: a graph of calls with plain arguments, and what is known of its memory.

Three facts keep every pass sound. Values that may share memory form a group, which is *written* or
*returned* if any of them is. A *segment* is a run of nodes between two that write, so a read may
move within it. A *pinned* value must keep its very layout, and no pass gets to see its node.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from msgspec.structs import replace

from pt2kit.checks.editing import GraphEditor
from pt2kit.checks.effects import Effects, Flow, is_assertion
from pt2kit.schema.arguments import (
    ATEN,
    NONE,
    SYMBOLIC_VARIANTS,
    argument,
    aten_name,
    items_of,
    json_float,
    names_made,
    pack_list,
    value_name,
    value_names,
    value_tables,
)
from pt2kit.schema.dtypes import DTYPE_BY_NAME
from pt2kit.schema.program import (
    KEYWORD,
    POSITIONAL,
    Argument,
    Device,
    Name,
    NamedArgument,
    Node,
    SymInt,
    TensorMeta,
)

#: It starts the target of a step that only the fast runtime has.
FUSED: Final = "fused."
FLOAT32: Final = DTYPE_BY_NAME["float32"].code
RESHAPES: Final = ("reshape", "view", "_unsafe_view", "flatten", "unflatten")
PERMUTES: Final = ("permute", "transpose", "t", "mT", "numpy_T")
#: The commonest operators whose effects do not depend on their arguments.
_ALWAYS_PURE: Final = ("add", "mul", "neg", "pow", "rsqrt", "mean", "cat", "linear", "mm", "addmm")
_NO_EFFECTS: Final = Effects([], [], [], is_random=False, refuses=False, is_opaque=False)
#: A number, or the text of an expression.
Size = int | str


class Value(str):
    """Among the plain arguments of a call, the name of a value."""

    __slots__ = ()


class Call:
    """A node. Arguments that are None are left out, and rare kinds stay as they are stored."""

    def __init__(self, node: Node, effects: Effects, segment: int, sources: list[Node]) -> None:
        self.node = node
        self.effects = effects
        self.segment = segment
        #: The nodes of the program that it stands for. It makes the first result of the last.
        self.sources = sources
        self.results = [Value(name) for name in names_made(node)]
        self.args = _plain_arguments(node)
        self.op = node.target if node.target.startswith(FUSED) else aten_name(node.target)
        if self.op in ("add", "sub", "div", "view", "addmm") and self._has_rare_argument():
            self.op = ""

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_foreign(self) -> bool:
        """Whether it is an operator that may do anything, as a custom one may."""
        target = self.node.target
        return (
            self.effects.is_opaque and target.startswith("torch.ops.") and not is_assertion(target)
        )

    def either_way(self) -> list[tuple[Any, Any]]:
        """List the operands of a sum or a product in both orders."""
        left = self.args["self"]
        right = self.args["other"]
        return [(left, right), (right, left)]

    def _has_rare_argument(self) -> bool:
        is_scaled = self.args.get("alpha", 1) != 1 or self.args.get("beta", 1) != 1
        return is_scaled or "rounding_mode" in self.args or "dtype" in self.args


class Rewriter:
    """Edits one graph. A node without effects goes as soon as nothing needs its results."""

    def __init__(self, editor: GraphEditor, has_kernels: Callable[[Device], bool]) -> None:
        self.editor = editor
        self.pinned: set[str] = set()
        self.has_kernels = has_kernels
        self._flow = Flow({})
        self._pure: set[str] = set()
        self._calls = {
            id(node): self._call(node, 0, [original])
            for node, original in zip(editor.nodes(), editor.original.nodes, strict=True)
        }
        self._segment = 0
        self.analyse()
        self.sweep()

    def analyse(self) -> None:
        """Find the groups and the segments, as is needed after writes were added or taken away."""
        graph = self.editor.graph
        # The caller may pass one tensor twice, and weights may be views of one another.
        self._parents: dict[str, str] = dict.fromkeys(value_names(graph.inputs), "")
        written: list[str] = []
        segment = 0
        for call in self.all_calls():
            self._join(call)
            is_boundary = bool(call.effects.writes) or call.is_foreign
            call.segment = segment + is_boundary
            segment += 2 * is_boundary
            written += value_names(call.effects.writes)
        self._last_segment = segment
        self._written = set(map(self.group, written))
        self._returned = set(map(self.group, value_names(graph.outputs)))

    def group(self, value: str) -> str:
        """Name the group of a value. That of the graph's inputs has the empty name."""
        while (parent := self._parents.get(value)) is not None:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value

    def is_written(self, value: str) -> bool:
        return bool(self._written) and self.group(value) in self._written

    def is_exposed(self, value: str) -> bool:
        """Tell whether it matters which memory the value has, since that is written or returned."""
        return self.is_written(value) or self.group(value) in self._returned

    def all_calls(self) -> list[Call]:
        return [self._calls[id(node)] for node in self.editor.nodes()]

    def calls(self, *ops: str, even_pinned: bool = False) -> Iterator[Call]:
        """Yield the calls of these operators. `source` then stays in the segment of each."""
        found = [call.node for call in self._calls.values() if call.op in ops]
        for node in self.editor.in_order(found):
            call = self._calls.get(id(node))
            if call is not None and call.op in ops and (even_pinned or self._is_free(call)):
                self._segment = call.segment
                yield call

    def has(self, call: Call) -> bool:
        """Tell whether a call is still in the graph as it was."""
        return self._calls.get(id(call.node)) is call

    def call_of(self, node: Node) -> Call:
        return self._calls[id(node)]

    def producer(self, value: str) -> Call | None:
        node = self.editor.producer(value)
        return None if node is None else self._calls[id(node)]

    def source(self, value: object, *ops: str) -> Call | None:
        """Find the call of one of these operators whose first result is `value`."""
        call = self.producer(value) if isinstance(value, Value) else None
        if call is None or call.op not in ops or call.segment != self._segment:
            return None
        return call if call.result == value else None

    def only_user(self, call: Call) -> Call | None:
        """Find the call that alone takes the result, if the two could become one."""
        node = self.editor.only_user(call.result)
        user = None if node is None else self._calls[id(node)]
        if user is None or user.segment != call.segment or not self._is_free(user):
            return None
        return user

    def meta(self, value: object) -> TensorMeta | None:
        return self.editor.graph.tensor_values.get(value) if isinstance(value, Value) else None

    def tensor(self, value: str) -> TensorMeta:
        return self.editor.graph.tensor_values[value]

    def sizes(self, value: str) -> tuple[Size, ...]:
        sizes = self.tensor(value).sizes
        return tuple([one.as_expr.expr_str if one.as_expr else one.as_int or 0 for one in sizes])

    def suits_kernels(self, *values: object) -> bool:
        """Tell whether all are float32 tensors on a device that has the fused steps."""
        metas = map(self.meta, values)
        return all(one and one.dtype == FLOAT32 and self.has_kernels(one.device) for one in metas)

    def emit(
        self, before: Call | None, target: str, meta: TensorMeta | SymInt, /, **args: Any
    ) -> Value:
        """Add a call of an ATen operator before another or at the end, and return its result."""
        result = self.editor.new_value(target.partition(".")[0], meta)
        node = Node(ATEN + target, self._inputs(args, KEYWORD), [result], {})
        node.name = value_name(result)
        node.metadata = {} if before is None else before.node.metadata
        return self.insert(node, before, sources=[]).result

    def insert(self, node: Node, before: Call | None, sources: list[Node]) -> Call:
        self.editor.insert(node, before=None if before is None else before.node)
        call = self._call(node, self._last_segment if before is None else before.segment, sources)
        self._calls[id(node)] = call
        self._join(call)
        return call

    def rewrite(self, call: Call, target: str, /, **args: Any) -> Call:
        """Have a node make its first result with another ATen operator, or with a fused step."""
        node = call.node
        taken = self.editor.taken_by(node)
        is_fused = target.startswith(FUSED)
        inputs = self._inputs(args, POSITIONAL if is_fused else KEYWORD)
        self.editor.change(node, inputs, target if is_fused else ATEN + target)
        if len(call.results) > 1:
            self.editor.keep_first_result(node)
        sources = [source for gone in self.release(taken) for source in gone.sources]
        self._calls[id(node)] = self._call(node, call.segment, sources + call.sources)
        return self._calls[id(node)]

    def replace(self, old: Value, new: Value) -> None:
        """Have all that takes or returns `old` take `new`, but for the node that makes `new`."""
        users = [self._calls[id(node)] for node in self.editor.users(old)]
        self.editor.replace_uses(old, str(new))
        self.editor.replace_result(old, str(new))
        for call in users:
            call.args = _plain_arguments(call.node)
            if call.effects.returns or call.effects.writes:
                call.effects = self._effects(call.node)
        self.release([old])

    def release(self, values: Sequence[str]) -> list[Call]:
        """Remove what made these values, unless it is needed. Return the calls that went."""
        waiting = list(values)
        gone = []
        while waiting:
            call = self.producer(waiting.pop())
            if call and call.effects.is_pure and not any(map(self.editor.is_used, call.results)):
                waiting += self.editor.taken_by(call.node)
                self._forget(call)
                gone.append(call)
        return gone[::-1]

    def sweep(self) -> None:
        """Remove every node that has neither an effect nor a use."""
        self.release([name for call in self._calls.values() for name in call.results])

    def remove(self, call: Call) -> None:
        """Remove a call whose effects the caller has accounted for."""
        taken = self.editor.taken_by(call.node)
        self._forget(call)
        self.release(taken)

    def order_of(self, call: Call) -> list[int]:
        """List the dimensions of its operand that one of the `PERMUTES` gives in turn."""
        rank = len(self.sizes(call.result))
        if call.op == "permute":
            return [dim % rank for dim in call.args["dims"]]
        order = list(range(rank))
        if call.op == "numpy_T":
            return order[::-1]
        if rank > 1:
            first = call.args.get("dim0", -2)
            second = call.args.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return order

    def transposed(self, before: Call, value: Value) -> Value:
        """Return `value` with its last two dimensions swapped."""
        meta = self.tensor(value)
        rank = len(meta.sizes)
        pick = operator.itemgetter(*range(rank - 2), -1, -2)
        order = pick(range(rank))
        if (permute := self.source(value, *PERMUTES)) is not None:
            order = pick(self.order_of(permute))
            value = permute.args["self"]
        if order == tuple(range(rank)):
            return value
        meta = replace(meta, sizes=pick(meta.sizes), strides=pick(meta.strides))
        return self.emit(before, "permute.default", meta, self=value, dims=list(order))

    def argument(self, value: Any) -> Argument:
        """Turn a plain argument into a stored one."""
        if isinstance(value, Value):
            if value in self.editor.graph.tensor_values:
                return {"as_tensor": Name(str(value))}
            tables = value_tables(self.editor.graph)
            key = next(key for key, table in tables.items() if value in table)
            return argument(key, {"as_name": str(value)})
        if isinstance(value, list):
            return pack_list([self.argument(item) for item in value])
        if isinstance(value, float):
            return {"as_float": json_float(value)}
        if isinstance(value, dict):
            return argument(*next(iter(value.items())))
        return NONE if value is None else argument(_CONSTANTS[type(value)], value)

    def _inputs(self, args: dict[str, Any], kind: int) -> list[NamedArgument]:
        return [NamedArgument(name, self.argument(value), kind) for name, value in args.items()]

    def _call(self, node: Node, segment: int, sources: list[Node]) -> Call:
        return Call(node, self._effects(node), segment, sources)

    def _effects(self, node: Node) -> Effects:
        if node.target in self._pure or node.target.startswith(FUSED):
            return _NO_EFFECTS
        effects = self._flow.effects(node, self.editor.graph)
        if effects.refuses and aten_name(node.target) == "div":  # Only integers refuse a zero.
            effects.refuses = self.tensor(names_made(node)[0]).dtype != FLOAT32
        if effects.is_pure and not effects.returns and aten_name(node.target) in _ALWAYS_PURE:
            self._pure.add(node.target)
        return effects

    def _join(self, call: Call) -> None:
        if not call.effects.returns:
            return
        shared = value_names(call.effects.returns)
        tensors = (
            name for name in shared + call.results if name in self.editor.graph.tensor_values
        )
        groups = list(dict.fromkeys(map(self.group, tensors)))
        for group in groups:
            if group != (root := "" if "" in groups else groups[0]):
                self._parents[group] = root

    def _is_free(self, call: Call) -> bool:
        """Tell whether a pass may make its first result in another way, which is its only one."""
        if not call.results:
            return True
        return call.result not in self.pinned and not any(
            map(self.editor.is_used, call.results[1:])
        )

    def _forget(self, call: Call) -> None:
        self.editor.remove(call.node)
        del self._calls[id(call.node)]


_CONSTANTS: Final = {bool: "as_bool", int: "as_int", str: "as_string"}


def _plain_arguments(node: Node) -> dict[str, Any]:
    return {named.name: _plain(named.arg) for named in node.inputs if "as_none" not in named.arg}


def _plain(arg: Any) -> Any:
    ((key, value),) = arg.items()
    if key == "as_tensor":
        return Value(value.name)
    if key in ("as_int", "as_ints", "as_bool", "as_string"):
        return value
    if key == "as_float":
        return float(value)
    if key in SYMBOLIC_VARIANTS:
        return Value(value["as_name"]) if "as_name" in value else _plain(value)
    items = items_of(arg)
    return arg if items is None else [_plain(item) for item in items]


def is_number(value: object) -> bool:
    return type(value) in (int, float)
