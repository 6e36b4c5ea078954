"""Extra files: text, bytes or a JSON value, each of which comes back as it went in."""

from __future__ import annotations

import json
from typing import Any, Literal

from pt2kit.archive import paths
from pt2kit.errors import quote
from pt2kit.schema.json_io import is_json, plain_json

ExtraKind = Literal["bytes", "json"] | None


def encode_extra(name: object, value: object, folder: str) -> tuple[str, bytes, ExtraKind]:
    """The member, its content, and the kind for the manifest (None for text)."""
    if not isinstance(name, str):
        raise TypeError(f"extra_files must be keyed by str, not by {quote(name)}")
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
        try:
            data.decode()
        except UnicodeDecodeError:
            folder = paths.BINARY_EXTRA
        return folder + name, data, "bytes"
    if isinstance(value, str):
        try:
            return folder + name, value.encode(), None
        except UnicodeEncodeError as error:
            raise ValueError(f"extra_files[{name!r}] is not valid text. Pass bytes.") from error
    if not is_json(value):
        raise TypeError(
            f"extra_files[{name!r}] must be text, bytes or a JSON value (None, bool, finite "
            f"numbers, str, list, dict with str keys), so that it comes back unchanged; "
            f"got {quote(value)}"
        )
    return folder + name, json.dumps(value).encode(), "json"


def decode_extra(data: bytes, kind: ExtraKind, where: str) -> Any:
    if kind == "json":
        return plain_json(data, where)
    try:
        return data if kind == "bytes" else data.decode()
    except UnicodeDecodeError:
        return data  # Someone added a binary file with a zip tool.
