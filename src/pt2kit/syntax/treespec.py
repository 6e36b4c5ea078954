"""Tree specs: the containers around a program's inputs and outputs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, Literal, NamedTuple, NoReturn

from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.schema.json_io import plain_json
from pt2kit.schema.program import NamedTupleFields
from pt2kit.schema.tagged import from_tagged
from pt2kit.schema.values import Global, Value
from pt2kit.syntax.escaping import is_field

PROTOCOL: Final = 1
#: Holds a node's tagged context. Such a node's type may be a class's dotted name.
OUR_KEY: Final = "pt2kit"
NAMEDTUPLE: Final = "collections.namedtuple"
DEFAULTDICT: Final = "collections.defaultdict"
_SEQUENCES: Final = ("builtins.tuple", "builtins.list", "collections.deque")
_MAPPINGS: Final = ("builtins.dict", "collections.OrderedDict")

TreeKind = Literal["leaf", "sequence", "mapping", "namedtuple", "dataclass", "other"]


class Tree(NamedTuple):
    kind: TreeKind
    type: str = ""  #: The name under which the type is registered.
    children: tuple[Tree, ...] = ()
    keys: tuple[Value, ...] | None = None  #: Each child's index, key or field, where known.
    context: Value = None  #: As a value, if the text was JSON. A namedtuple's name.
    dumped: Any = None  #: The context as written, for a type that decodes its own.
    is_ours: bool = False
    leaf_count: int = 1


LEAF: Final = Tree("leaf")
LEAF_JSON: Final[dict[str, Any]] = {"type": None, "context": None, "children_spec": []}


def parse_tree(
    text: str, namedtuples: Mapping[str, NamedTupleFields], limits: Limits, where: str
) -> Tree:
    reader = _Reader(namedtuples, limits, where)
    match plain_json(text, where):
        case [1, root]:
            return reader.node(root, 1)
    reader.fail("it is not of protocol 1")


def trees_in(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in tree.children:
        yield from trees_in(child)


def is_call_tree(tree: Tree) -> bool:
    """Whether the tree is ``(args, kwargs)``."""
    kinds = [child.type for child in tree.children]
    return tree.type == "builtins.tuple" and kinds == ["builtins.tuple", "builtins.dict"]


def parameters_of(tree: Tree, forward_arg_names: list[str] | None) -> list[tuple[str, Tree]]:
    """The parameters of ``forward`` for an ``(args, kwargs)`` tree, named as torch names them."""
    args, kwargs = tree.children
    default = [*(f"arg_{index}" for index in range(len(args.children))), *(kwargs.keys or ())]
    names = (
        forward_arg_names
        if forward_arg_names and len(forward_arg_names) == len(default)
        else default
    )
    return list(zip(names, (*args.children, *kwargs.children), strict=True))


def leaf_labels(tree: Tree, label: str) -> list[str]:
    """How a person would write each leaf: ``batch.mask``, ``x['a'][0]``."""
    if tree.kind == "leaf":
        return [label]
    labels = []
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        step = f"[{key if isinstance(key, Global) else repr(key)}]"
        labels += leaf_labels(child, label + (f".{key}" if has_fields(tree) else step))
    return labels


def has_fields(tree: Tree) -> bool:
    return tree.kind in ("namedtuple", "dataclass") and tree.keys is not None


class _Reader:
    def __init__(
        self, namedtuples: Mapping[str, NamedTupleFields], limits: Limits, where: str
    ) -> None:
        self.namedtuples, self.limits, self.where = namedtuples, limits, where

    def fail(self, problem: str) -> NoReturn:
        raise CorruptArchiveError(f"{self.where}: cannot accept this tree spec: {problem}.")

    def node(self, node: Any, depth: int) -> Tree:
        self.limits.enforce("nesting", depth, self.where)
        match node:
            case {"type": None, "context": None, "children_spec": []}:
                return LEAF
            case {"type": str(name), "context": dumped, "children_spec": list(specs)}:
                children = tuple(self.node(spec, depth + 1) for spec in specs)
            case _:
                self.fail(f"{quote(node)} is not a node")
        if OUR_KEY in node:
            context = from_tagged(node[OUR_KEY], self.limits, self.where)
        else:
            context = self.stock_context(name, dumped)
        kind, keys = self.classify(name, context, len(children))
        if keys is not None and (len(keys) != len(children) or not _are_distinct(keys)):
            self.fail(
                f"the keys {quote(keys)} do not fit the {len(children)} items of {quote(name)}"
            )
        count = sum(child.leaf_count for child in children)
        return Tree(kind, name, children, keys, context, dumped, OUR_KEY in node, count)

    def stock_context(self, name: str, dumped: Any) -> Value:
        if name == NAMEDTUPLE:
            return dumped
        if name == DEFAULTDICT:
            match dumped:
                case {"default_factory_module": str(module), "default_factory_name": str(factory)}:
                    return [Global(module, factory), self.value(dumped.get("dict_context"), 1)]
            self.fail("a defaultdict has no factory")
        try:
            return self.value(json.loads(dumped), 1)
        except (ValueError, TypeError, RecursionError):
            return None  # The type has its own text form.

    def value(self, plain: Any, depth: int) -> Value:
        self.limits.enforce("nesting", depth, self.where)
        match plain:
            case {"__enum__": _, "fqn": str(fqn), "name": str(member)}:
                module, _, cls = fqn.partition(":")
                return Global(module, f"{cls}.{member}")
            case dict():
                return {key: self.value(item, depth + 1) for key, item in plain.items()}
            case list():
                return [self.value(item, depth + 1) for item in plain]
        return plain

    def classify(
        self, name: str, context: Value, count: int
    ) -> tuple[TreeKind, tuple[Value, ...] | None]:
        if name in _SEQUENCES:
            return "sequence", tuple(range(count))
        if name == NAMEDTUPLE:
            if not isinstance(context, str):
                self.fail("a namedtuple has no name")
            known = self.namedtuples.get(context)
            if known is not None and not all(map(is_field, known.field_names)):
                self.fail(f"{quote(known.field_names)} are not valid field names")
            return "namedtuple", None if known is None else tuple(known.field_names)
        if name in _MAPPINGS or name == DEFAULTDICT:
            match [None, context] if name in _MAPPINGS else context:
                case [_, list(keys)]:
                    return "mapping", tuple(map(_hashable, keys))
            self.fail(f"{quote(name)} has no keys")
        if context is None and name in self.namedtuples:
            return self.classify(NAMEDTUPLE, name, count)
        match context:
            case [list(fields), list(absent)] if len(fields) == count:
                if all(map(is_field, [*fields, *absent])) and _are_distinct((*fields, *absent)):
                    return "dataclass", tuple(fields)
            case list(keys) if len(keys) == count and all(type(key) is str for key in keys):
                if _are_distinct(tuple(keys)):
                    return "mapping", tuple(keys)
        return "other", None


def _hashable(key: Value) -> Value:
    """Stock torch writes a tuple key as a list, which can mean nothing else."""
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _are_distinct(keys: tuple[Value, ...]) -> bool:
    try:
        return len(set(keys)) == len(keys)
    except TypeError:
        return False


def container_json(kind: str, children: Iterable[Any] = ()) -> dict[str, Any]:
    """A tuple, a list or an empty dict, as a node of a tree spec."""
    context = "[]" if kind == "dict" else "null"
    return {"type": f"builtins.{kind}", "context": context, "children_spec": list(children)}


def flat_specs(input_count: int, output_count: int) -> tuple[str, str]:
    """The trees of a function that takes its inputs by position and returns a list."""
    args = container_json("tuple", [LEAF_JSON] * input_count)
    call = container_json("tuple", [args, container_json("dict")])
    results = container_json("list", [LEAF_JSON] * output_count)
    return json.dumps([PROTOCOL, call]), json.dumps([PROTOCOL, results])
