"""Values that torch prints into generated source: inline arguments and the keys of inputs.

Python's own types escape the text in them. A class's ``__repr__`` need not, so an object that
is printed may hold only words and numbers.
"""

from __future__ import annotations

from typing import Final

from pt2kit.checks.context import Context
from pt2kit.checks.values import DATA_TYPES, check_tagged
from pt2kit.schema.program import Tagged
from pt2kit.schema.values import Object, ScriptObject, Tensor, Value, Wrapper, children, walk
from pt2kit.syntax.names import is_plain_text

PRINTED: Final = "would print quotes, brackets or operators from this file into generated code"


def check_inline_tagged(context: Context, tagged: Tagged, place: str) -> None:
    check_inline(context, check_tagged(context, tagged, place), place)


def check_inline(context: Context, value: Value, place: str) -> None:
    """For a node's argument, which FX prints with ``repr``."""
    for part in walk(value):
        if (name := _class_name(part)) and getattr(part, "factory", None) not in DATA_TYPES:
            _require_plain(context, name, children(part), place)


def check_keys(context: Context, keys: Value, place: str) -> None:
    """For the way to an input, which torch also repeats inside a quoted message.

    There even Python's escapes fail. The bridge can mend a ``str``, but nothing that holds one.
    """
    for part in walk(keys):
        if isinstance(part, bytes):
            _require_plain(context, "builtins.bytes", part, place)
        elif name := _class_name(part):
            _require_plain(context, name, children(part), place)


def _class_name(value: Value) -> str | None:
    if isinstance(value, Object):
        return str(value.factory)
    if isinstance(value, (Tensor, Wrapper)):
        return None if value.cls is None else str(value.cls)
    return value.class_name if isinstance(value, ScriptObject) else None


def _require_plain(context: Context, name: str, value: Value, place: str) -> None:
    for part in walk(value):
        text = part.decode("latin1") if isinstance(part, bytes) else part
        if isinstance(text, str) and not is_plain_text(text):
            context.trust.require(name, PRINTED, context.where(place))
