"""``nn_module_stack`` as text: ``key,path,class`` entries joined by ``;``, with no escaping."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Final

StackEntry = tuple[str, str, str]

#: The paths of the model itself, and of nodes that a pass of torch's has added.
NO_MODULE: Final = ("", "_empty_nn_module_stack_from_metadata_hook")

_SEPARATORS: Final = re.compile(r"[,;()\[\]]")
_NO_SEPARATORS: Final = bytes(set(range(256)) - set(b",;()[]"))
_CLASS_AT_END: Final = re.compile(r",([^\W\d][\w.<>\[\]]*|)(?:;|\Z)")


def read_as_stock(text: str) -> list[StackEntry] | None:
    """The entries that stock torch would find, or None where it would fail."""
    items = [item.split(",") for item in text.split(";")] if text else []
    if _has_brackets(text):
        items = list(map(_join_brackets, items))
    return list(map(tuple, items)) if set(map(len, items)) <= {3} else None  # type: ignore[arg-type]


def is_read_by_stock(text: str) -> bool:
    return _plain_entries(text) > 0 or read_as_stock(text) is not None


def _plain_entries(text: str) -> int:
    """How many entries there are, if no field has a separator or a bracket. Otherwise 0."""
    marks = text.encode(errors="replace").translate(None, _NO_SEPARATORS) + b";"
    count = len(marks) // 3
    return count if marks == b",,;" * count else 0


def write_stack(entries: Sequence[StackEntry]) -> tuple[str, bool]:
    """Text that stock torch can read, and whether it says exactly `entries`."""
    text = ";".join(map(",".join, entries))
    if _plain_entries(text) == len(entries) or read_as_stock(text) == list(entries):
        return text, True
    return ";".join(",".join(_SEPARATORS.sub("_", f) for f in entry) for entry in entries), False


def _has_brackets(text: str) -> bool:
    return "(" in text or ")" in text or "[" in text or "]" in text


def awkward_paths(paths: Collection[str]) -> list[str]:
    """Of the modules and weights' owners, those that confuse the text form. Longest first."""
    return sorted((path for path in paths if _SEPARATORS.search(path)), key=lambda p: (-len(p), p))


def read_stack(text: str, awkward: Sequence[str]) -> list[StackEntry]:
    """The entries of any such text. The known `awkward` paths settle where fields end."""
    entries = read_as_stock(text)
    suspects = [path for path in awkward if f",{path}," in text]
    if entries is not None and {path for _, path, _ in entries} >= set(suspects[:1]):
        return entries
    entries, start = [], 0
    for end in _CLASS_AT_END.finditer(text):
        if fields := _key_and_path(text, start, end.start(), suspects):
            entries.append((*fields, end[1]))
            start = end.end()
    return entries


def _key_and_path(
    text: str, start: int, end: int, suspects: Sequence[str]
) -> tuple[str, str] | None:
    for path in suspects:
        if text.endswith(f",{path}", start, end):
            return text[start : end - len(path) - 1], path
    for path in suspects:
        found = text.find(path, max(start, end - len(path) + 1), end + len(path))
        if 0 <= found <= end:
            return None  # What looked like the end of an entry lies inside a name.
    fields = text[start:end].split(",")
    if len(fields) < 2:
        return None
    half = len(fields) // 2  # Non-strict export repeats the path inside the key.
    return ",".join(fields[:half]), ",".join(fields[half:])


def _join_brackets(fields: list[str]) -> list[str]:
    groups: list[list[str]] = []
    depth = 0
    for field in fields:
        if depth:
            groups[-1].append(field)
        else:
            groups.append([field])
        depth += sum(map(field.count, "([")) - sum(map(field.count, ")]"))
    return [",".join(group) for group in groups]
