"""Member names: one spelling for each, and none that could leave a folder."""

from __future__ import annotations

from collections.abc import Iterable

from pt2kit.container.records import MAX16
from pt2kit.errors import Pt2Error, quote


class BadNameError(Pt2Error, ValueError):
    """A member cannot have this name."""


def decode(raw: bytes) -> str:
    # Many tools write UTF-8 without setting the flag for it; the format's default is CP437.
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp437")


def normalise(name: str) -> str | None:
    """The name as we spell it, or None for a directory entry or a desktop's litter."""
    path = name.replace("\\", "/")
    parts = path.split("/")
    if "\0" in path:
        raise BadNameError(f"the member name {quote(name)} has a NUL in it")
    if ".." in parts:
        raise BadNameError(f"the member name {quote(name)} points outside the archive")
    if "" in parts or "." in parts:
        if not parts[-1]:
            return None
        if not parts[0]:
            raise BadNameError(f"the member name {quote(name)} is an absolute path")
        parts = [part for part in parts if part not in ("", ".")]
        if not parts:
            return None
        path = "/".join(parts)
    if path[1:2] == ":" and path[0].isalpha():
        raise BadNameError(f"the member name {quote(name)} starts with a drive")
    if "__MACOSX" in parts or parts[-1] == ".DS_Store" or parts[-1].startswith("._"):
        return None
    return path


def refuse_duplicates(names: Iterable[str]) -> None:
    """Case is ignored, as torch's reader and many file systems ignore it."""
    seen: dict[str, str] = {}
    for name in names:
        key = name.casefold()
        if key in seen:
            raise BadNameError(
                f"two members share a name, ignoring case: {quote(seen[key])} and {quote(name)}"
            )
        seen[key] = name


def encode(name: str) -> bytes:
    """The bytes to write for `name`, which must read back unchanged."""
    if normalise(name) != name:
        raise BadNameError(
            f"the member name {quote(name)} would not read back as written. Use a relative path "
            "with no backslash, empty part or '.', and not .DS_Store, __MACOSX or ._*"
        )
    try:
        raw = name.encode()
    except UnicodeEncodeError:
        raise BadNameError(f"the member name {quote(name)} is not valid Unicode") from None
    if len(raw) > MAX16:
        raise BadNameError(f"the member name {quote(name)} is longer than {MAX16:,} bytes")
    return raw
