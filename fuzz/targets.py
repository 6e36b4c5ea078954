"""One function of bytes for each parser. It may return or raise a `Pt2Error`, and nothing else.

What a parser accepts goes on to the code that relies on it, and must read back once printed.
"""

from __future__ import annotations

import ast
import io
import json
from collections.abc import Callable
from contextlib import suppress

from pt2kit.archive.reader import Reader
from pt2kit.checks import check_model
from pt2kit.checks.allowed_values import check_value
from pt2kit.checks.context import Context
from pt2kit.container import Buffer, open_container
from pt2kit.errors import LimitError, Pt2Error
from pt2kit.limits import Limits, Trust
from pt2kit.schema.model import Model
from pt2kit.schema.program import NamedTupleFields
from pt2kit.schema.values import Object, Storage, Tensor, walk
from pt2kit.syntax import guards, sizes, treespec
from pt2kit.syntax.pickle_calls import rebuilder
from pt2kit.syntax.pickle_reader import read_pickle
from pt2kit.syntax.pickle_writer import write_pickle
from pt2kit.versions.documents import read_program

LIMITS, WHERE = Limits(), "fuzz"
_NAMEDTUPLES = {"Pair": NamedTupleFields(["left", "right"])}
_GUARD_NAMES = {"L", "chr", "inf", *(name.partition(".")[0] for name in guards.FUNCTIONS)}


def _branch(name: str, context: object, *children: object) -> dict[str, object]:
    return {"type": name, "context": json.dumps(context), "children_spec": children}


_LEAF = {"type": None, "context": None, "children_spec": []}
_ARGS = _branch(
    "builtins.tuple",
    None,
    _LEAF,
    _branch("builtins.dict", ["a", "it's", 1], _LEAF, _LEAF, _LEAF),
    _branch("mine.Batch", [["ids"], []], _LEAF),
    _branch("mine.Opaque", 0, _LEAF),
)
CALL_TREE = json.dumps([1, _branch("builtins.tuple", None, _ARGS, _branch("builtins.dict", []))])
PARAMETERS = treespec.parameters_of(
    treespec.parse_tree(CALL_TREE, {}, LIMITS, WHERE), ["x", "d", "batch", "opaque"]
)


def zip_file(data: bytes) -> None:
    # Without CRCs, so that changed bytes reach what lies behind them.
    with open_container(io.BytesIO(data), verify=False) as container:
        for member in container.members.values():
            with suppress(Pt2Error):
                content = member.read()
                assert len(content) == member.size
                if content.startswith(b"PK"):
                    for inner in member.nested().values():
                        assert len(inner.read()) == inner.size
    with Reader(io.BytesIO(data), verify=False) as reader:
        reader.extra_files()
        for name in reader.program_names:
            reader.program(name)


def pickle_stream(data: bytes) -> None:
    def read(stream: bytes) -> object:
        storages: dict[str, Storage] = {}
        return read_pickle(
            stream, lambda key: storages.setdefault(key, Storage(Buffer(bytes(256)))), LIMITS, WHERE
        )

    value = read(data)
    check_value(Context(Model("", None), LIMITS, False), value, WHERE)  # type: ignore[arg-type]
    written, _ = write_pickle(value)
    with suppress(Pt2Error):
        assert _named(read(written)) <= _named(value), "writing made up a call"


def _named(value: object) -> set[str]:
    """The calls in a value, beyond those by which the writer describes tensors and names."""
    calls = (part.factory for part in walk(value) if isinstance(part, Object))
    has_tensors = any(isinstance(part, Tensor) for part in walk(value))
    return {str(call) for call in calls if not (has_tensors and call.module.startswith("torch"))}


def size_expression(data: bytes) -> None:
    tree = sizes.parse_size(data.decode(errors="replace"), LIMITS, WHERE)
    sizes.to_infix(sizes.normal_form(tree))
    sizes.linear_form(tree)
    try:
        again = sizes.parse_size(sizes.to_srepr(tree), LIMITS, WHERE)
    except LimitError:
        return  # Calls are longer and deeper than operators.
    except Pt2Error as error:
        raise AssertionError("its own text is refused") from error
    assert again == tree


def guard(data: bytes) -> None:
    (tree,) = guards.parse_guards([data.decode(errors="replace")], PARAMETERS, LIMITS, WHERE)
    text = guards.guard_text(tree)
    # torch repeats the text inside a double-quoted message.
    assert text.isprintable() and '"' not in text and "\\" not in text
    for node in ast.walk(ast.parse(text, mode="eval")):
        assert not isinstance(node, ast.Name) or node.id in _GUARD_NAMES
        assert not isinstance(node, ast.Attribute) or not node.attr.startswith("__")
    try:
        (again,) = guards.parse_guards([text], PARAMETERS, LIMITS, WHERE)
    except LimitError:
        return
    except Pt2Error as error:
        raise AssertionError("its own text is refused") from error
    assert again == tree


def tree_spec(data: bytes) -> None:
    tree = treespec.parse_tree(data.decode(errors="replace"), _NAMEDTUPLES, LIMITS, WHERE)
    leaves = [part for part in treespec.trees_in(tree) if part.kind == "leaf"]
    assert len(leaves) == tree.leaf_count == len(treespec.leaf_labels(tree, "x"))
    if treespec.is_call_tree(tree):
        treespec.parameters_of(tree, None)


def upgrade(data: bytes) -> None:
    program, _ = read_program(data, LIMITS, WHERE)
    model = Model("model", program, where=WHERE)
    for spec in program.graph_module.signature.input_specs:
        for kind, body in spec.items():
            if (target := getattr(body, f"{kind}_name", None)) is not None:
                # A weight of no known shape, which fits any graph.
                model.state[target] = model.constants[target] = Object(rebuilder("parameter"))
    check_model(model, LIMITS, Trust())


TARGETS: dict[str, Callable[[bytes], None]] = {
    "zip": zip_file,
    "pickle": pickle_stream,
    "size": size_expression,
    "guard": guard,
    "tree": tree_spec,
    "upgrade": upgrade,
}


def run(name: str, data: bytes) -> None:
    with suppress(Pt2Error):
        TARGETS[name](data)
