"""Which operands of a higher-order operator reach its subgraphs, and how."""

from __future__ import annotations

import enum
from typing import Final

import msgspec

from pt2kit.schema.arguments import HIGHER_ORDER, items_of
from pt2kit.schema.program import POSITIONAL, Argument, NamedArgument, Node, Subgraph


class _Role(enum.Enum):
    """What a positional argument is. Each list is described in `SubgraphCall`."""

    SETTING = enum.auto()
    GRAPH = enum.auto()
    GRAPHS = enum.auto()
    CARRIED = enum.auto()
    SLICED = enum.auto()
    #: A list of tensors whose slices are combined two at a time.
    COMBINED = enum.auto()
    SHARED = enum.auto()
    #: A dict whose values are shared.
    SHARED_BY_NAME = enum.auto()


class _Form(msgspec.Struct, frozen=True):
    roles: tuple[_Role, ...]
    #: Whether any further positional arguments are shared operands.
    takes_rest: bool = False
    #: Those that it may be given, none of which changes what it computes.
    keywords: frozenset[str] = frozenset()


_LOOP: Final = _Form((_Role.GRAPH, _Role.GRAPH, _Role.CARRIED, _Role.SHARED))
_CHECKPOINT: Final = _Form(
    (_Role.GRAPH,),
    takes_rest=True,
    keywords=frozenset({"use_reentrant", "preserve_rng_state", "determinism_check"}),
)
FORMS: Final = {
    "cond": _Form((_Role.SETTING, _Role.GRAPH, _Role.GRAPH, _Role.SHARED)),
    "switch": _Form((_Role.SETTING, _Role.GRAPHS, _Role.SHARED)),
    "while_loop": _LOOP,
    "while_loop_stack_output": _LOOP,
    "map_impl": _Form((_Role.GRAPH, _Role.SLICED, _Role.SHARED)),
    "scan": _Form((_Role.GRAPH, _Role.CARRIED, _Role.SLICED, _Role.SHARED)),
    "associative_scan": _Form((_Role.GRAPH, _Role.COMBINED, _Role.SHARED)),
    "hints_wrapper": _Form(
        (_Role.GRAPH, _Role.SHARED, _Role.SHARED_BY_NAME), keywords=frozenset({"hints"})
    ),
    "invoke_subgraph": _Form((_Role.GRAPH, _Role.SETTING), takes_rest=True),
    "wrap": _Form((_Role.GRAPH,), takes_rest=True),
    "wrap_with_set_grad_enabled": _Form((_Role.SETTING, _Role.GRAPH), takes_rest=True),
    "wrap_with_autocast": _Form((*[_Role.SETTING] * 4, _Role.GRAPH), takes_rest=True),
    "tag_activation_checkpoint": _CHECKPOINT,
    "wrap_activation_checkpoint": _CHECKPOINT,
}
#: These run their subgraph once, and the rest is advice to a compiler.
PLAIN_CALLS: Final = frozenset(
    {
        "hints_wrapper",
        "invoke_subgraph",
        "wrap",
        "tag_activation_checkpoint",
        "wrap_activation_checkpoint",
    }
)


class SubgraphCall(msgspec.Struct):
    """The arguments of a node that runs subgraphs, by what becomes of them."""

    #: The operator's, without its namespace.
    name: str
    #: What the operator itself reads, such as a condition.
    settings: list[NamedArgument]
    graphs: list[Subgraph]
    #: The first round gets these, and each later one what the round before made of them.
    carried: list[Argument]
    #: Each round gets one slice of these.
    sliced: list[Argument]
    #: Every round and every branch gets these as they are.
    shared: list[Argument]

    @property
    def operands(self) -> list[Argument]:
        """Return what stands behind each input of any of the subgraphs."""
        return [*self.carried, *self.sliced, *self.shared]


def subgraph_call(node: Node) -> SubgraphCall | None:
    """Sort the arguments of `node`. Return None unless they have a form that is known here."""
    name = node.target.removeprefix(HIGHER_ORDER)
    form = FORMS.get(name)
    if form is None:
        return None
    keywords = {named.name for named in node.inputs if not _is_positional(named)}
    positional = list(filter(_is_positional, node.inputs))
    if name == "hints_wrapper" and not keywords:
        positional = positional[:3]  # The hints may also come by position.
    rest = [named.arg for named in positional[len(form.roles) :]]
    if len(positional) < len(form.roles) or keywords - form.keywords:
        return None
    if rest and not form.takes_rest:
        return None
    call = SubgraphCall(name, settings=[], graphs=[], carried=[], sliced=[], shared=[])
    for role, named in zip(form.roles, positional, strict=False):
        if not _take(call, role, named):
            return None
    # Older releases pass the operands of this one as a list.
    packed = _items(rest[0]) if name == "invoke_subgraph" and len(rest) == 1 else None
    call.shared.extend(rest if packed is None else packed)
    counts = {len(subgraph.graph.inputs) for subgraph in call.graphs}
    return call if counts == {len(call.operands)} else None


def _take(call: SubgraphCall, role: _Role, named: NamedArgument) -> bool:
    """Add one argument to `call`, and return whether it is of the kind that `role` asks for."""
    if role is _Role.SETTING:
        call.settings.append(named)
        return True
    items: list[Argument] | None
    if role is _Role.GRAPH:
        items = [named.arg]
    elif role is _Role.SHARED_BY_NAME:
        items = _dict_values(named.arg)
    else:
        items = _items(named.arg)
    if items is None:
        return False
    if role in (_Role.GRAPH, _Role.GRAPHS):
        call.graphs.extend(item["as_graph"] for item in items if "as_graph" in item)
        return all("as_graph" in item for item in items)
    if role in (_Role.CARRIED, _Role.COMBINED):
        call.carried.extend(items)
    if role in (_Role.SLICED, _Role.COMBINED):
        call.sliced.extend(items)
    if role in (_Role.SHARED, _Role.SHARED_BY_NAME):
        call.shared.extend(items)
    return True


def _is_positional(named: NamedArgument) -> bool:
    return not named.name or named.kind == POSITIONAL


def _items(arg: Argument) -> list[Argument] | None:
    return items_of(arg["as_node"].value if "as_node" in arg else arg)


def _dict_values(arg: Argument) -> list[Argument] | None:
    if "as_string_to_argument" in arg:
        return list(arg["as_string_to_argument"].values())
    return [value for _, value in arg["as_dict"]] if "as_dict" in arg else None
