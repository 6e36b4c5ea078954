"""JSON text to typed documents, with errors that name the member and the path."""

from __future__ import annotations

import json
import math
from typing import Any, TypeVar

import msgspec

from pt2kit.errors import CorruptArchiveError, LimitError, quote

T = TypeVar("T")


def plain_json(text: bytes | str, where: str) -> Any:
    """Parse JSON as old releases and text editors write it: bare Infinity, a BOM, UTF-16."""
    try:
        return json.loads(text)
    except RecursionError:
        raise LimitError(
            f"{where}: the JSON is past the limit on nesting.", "Save the program again."
        ) from None
    except ValueError as error:
        raise CorruptArchiveError(f"{where}: not valid JSON ({error}).") from error


def try_decode(text: bytes, kind: type[T]) -> T | None:
    """The fast path: None unless `text` is strict JSON of exactly this type."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def convert(document: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(document, kind, str_keys=True)
    except RecursionError:
        raise LimitError(
            f"{where}: the JSON is past the limit on nesting.", "Save the program again."
        ) from None
    except (msgspec.ValidationError, UnicodeError) as error:
        raise CorruptArchiveError(f"{where}: {quote(str(error), 400)}.") from error


def decode(text: bytes, kind: type[T], where: str) -> T:
    document = try_decode(text, kind)
    return convert(plain_json(text, where), kind, where) if document is None else document


def to_plain(document: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(document))


def drop_unknown(document: Any, kind: type) -> list[str]:
    """Remove the keys that `kind` lacks. Return the paths of those that held something.

    A newer writer spells out each new field, so an empty one means that the feature is unused.
    """
    import msgspec.inspect as types

    found: list[str] = []
    stack: list[tuple[Any, types.Type, str]] = [(document, types.type_info(kind), "$")]
    while stack:
        value, info, path = stack.pop()
        if not isinstance(value, (dict, list)):
            continue
        if isinstance(info, types.UnionType):
            stack.extend((value, option, path) for option in info.types)
        elif isinstance(info, (types.ListType, types.VarTupleType)) and isinstance(value, list):
            stack.extend((item, info.item_type, f"{path}[{i}]") for i, item in enumerate(value))
        elif isinstance(info, types.DictType) and isinstance(value, dict):
            stack.extend((item, info.value_type, f"{path}.{key}") for key, item in value.items())
        elif isinstance(info, (types.StructType, types.TypedDictType)) and isinstance(value, dict):
            fields = {field.encode_name: field.type for field in info.fields}
            is_union = isinstance(info, types.TypedDictType)
            for key in list(value):
                if key in fields:
                    stack.append((value[key], fields[key], f"{path}.{key}"))
                elif value.pop(key) not in (None, [], {}, "") or (is_union and not value):
                    found.append(f"{path}.{key}")
    return found


def is_json(value: object) -> bool:
    """Whether strict JSON gives back a value that is equal and of the same types."""
    if isinstance(value, list):
        return all(map(is_json, value))
    if isinstance(value, dict):
        return all(type(key) is str and is_json(item) for key, item in value.items())
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)
