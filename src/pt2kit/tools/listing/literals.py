"""Values and containers as text. Fingerprints hash it, so none of it may change."""

from __future__ import annotations

import hashlib
import json

from pt2kit.container import Payload
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.values import Fake, Object, ScriptObject, Tensor, Value, Wrapper
from pt2kit.syntax.subclass_pickles import stock_pickle, subclass_view
from pt2kit.syntax.treespec import Tree, has_fields
from pt2kit.tools.dense import dense


def sha256_of(payload: Payload) -> str:
    hasher = hashlib.sha256()
    for chunk in payload.chunks():
        hasher.update(chunk)
    return hasher.hexdigest()


def value_text(value: Value, with_data: bool = False) -> str:
    """`with_data` adds a digest of each tensor's elements, and the state of other objects."""

    def text(value: Value) -> str:
        return value_text(value, with_data)

    if isinstance(value, str):
        return json.dumps(value)  # What repr() escapes depends on Python's Unicode tables.
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{text(key)}: {text(item)}' for key, item in value.items())}}}"
    if isinstance(value, Tensor):
        return _tensor_text(value, with_data)
    if isinstance(value, Wrapper) and value.attributes is not None:
        return text(stock_pickle(value))  # All that a file of stock torch has.
    if isinstance(value, (Fake, Wrapper)):
        sizes = ["?" if size.as_int is None else str(size.as_int) for size in value.meta.sizes]
        shape = f"{DTYPE_BY_CODE[value.meta.dtype].name}[{', '.join(sizes)}]"
        if isinstance(value, Fake):
            return shape
        return f"{shape} as {value.cls}({text(value.parts)}, {text(value.context)})"
    if isinstance(value, ScriptObject):
        return f"{value.class_name}({text(value.state) if with_data else ''})"
    if isinstance(value, Object):
        filling = [part for part in (value.state, value.items, value.entries) if part]
        return f"{value.factory}({', '.join(map(text, (*value.args, *filling)))})"
    return repr(value) if isinstance(value, bytes) else str(value)


def named_parts(name: str, value: Value) -> dict[str, Value]:
    """What a tensor subclass holds, at any depth, as ``name.part``. Empty for other values."""
    found: dict[str, Value] = {}
    for key, part in view.parts.items() if (view := subclass_view(value)) else ():
        found |= named_parts(f"{name}.{key}", part) or {f"{name}.{key}": part}
    return found


def _tensor_text(tensor: Tensor, with_data: bool) -> str:
    text = f"{tensor.dtype.name}{list(tensor.sizes)}"
    if tensor.cls is not None:
        text += f" as {tensor.cls}"
    if with_data:
        text += " conj" * tensor.conj + " neg" * tensor.neg
        if tensor.quantizer:
            text += f" quantized {value_text(tensor.quantizer, True)}"
        text += f" sha256:{sha256_of(dense(tensor))}"
    return text


def tree_text(tree: Tree) -> str:
    """The containers around inputs or outputs, with ``*`` for each leaf."""
    if tree.kind == "leaf":
        return "*"
    items = [tree_text(child) for child in tree.children]
    name = tree.context if tree.kind == "namedtuple" else tree.type.removeprefix("builtins.")
    if has_fields(tree):
        items = [f"{key}={item}" for key, item in zip(tree.keys or (), items, strict=True)]
    elif tree.kind == "mapping":
        keys = map(value_text, tree.keys or ())
        items = [f"{key}: {item}" for key, item in zip(keys, items, strict=True)]
    elif tree.kind == "other":
        name += f"<{value_text(tree.dumped if tree.context is None else tree.context)}>"
    return f"{name}({', '.join(items)})"
