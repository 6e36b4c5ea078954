"""The ``f`` argument: what it may be, what messages call it, and how I/O failures are told."""

from __future__ import annotations

import errno
import io
import os
import re
from typing import IO, Any, TypeAlias

from pt2kit.errors import (
    FileAccessError,
    FilePermissionError,
    MissingFileError,
    Pt2Error,
    Remedy,
    WrongFileError,
)

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

# A scheme has two letters or more, so that a Windows drive is never taken for one.
_URL = r"(?:\w+::)*[A-Za-z][\w+.-]+://"
_FILE_URL = r"(?i)file:(?://(?:localhost(?=/))?|(?=/))"
# Elsewhere a name alone before the @ is part of the address, as a container or a repository is.
_LOGIN = r"(?i)((?<=http)s?://|://(?=[^/@]*:))(?:[^/]*@|[^/@:\[]*:(?!\d*/).*@)"
_URL_IN_TEXT = r"(?i)\b[a-z][\w+.-]+://[^\s'\"<>)]+"
_REMEDIES = {
    errno.ENOSPC: "Free some space, or choose another disk.",
    errno.EDQUOT: "Free some of your quota, or choose another disk.",
    errno.EFBIG: "Raise the limit on file size, or choose another disk.",
    errno.EROFS: "Choose a writable folder.",
    errno.EISDIR: "Give the path of a file.",
    errno.EACCES: "Check the permissions of the file and of its folder.",
    errno.EPERM: "Check the permissions of the file and of its folder.",
}


def access_error(
    label: str, action: str, cause: BaseException, remedy: str | Remedy = ""
) -> Pt2Error:
    """Turn `cause` into an error that is both a `Pt2Error` and an `OSError`."""
    kind: type[FileAccessError | MissingFileError] = FileAccessError
    code = getattr(cause, "errno", None)
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    if isinstance(cause, FileNotFoundError | NotADirectoryError):
        kind = MissingFileError
        code = errno.ENOENT
        reason = "no such file or folder"
        remedy = remedy or "Check the path."
    elif isinstance(cause, PermissionError):
        kind = FilePermissionError
    remedy = remedy or _REMEDIES.get(code or 0, "")
    error = kind(f"{label}: cannot {action}: {reason.rstrip('.')}.", remedy)
    error.errno = code
    return error


def wrong_digest(label: str, found: str, expected: str) -> Pt2Error:
    return WrongFileError(f"{label}: its SHA-256 is {found}, not {expected}.")


def is_url(path: str) -> bool:
    return "://" in path and re.match(_URL, path) is not None


def without_file_scheme(text: str) -> str:
    """The path in a ``file:`` URL. Any other text comes back as it is."""
    if ":" not in text or (start := re.match(_FILE_URL, text)) is None:
        return text
    from urllib.parse import unquote_to_bytes

    path = os.fsdecode(unquote_to_bytes(os.fsencode(text[start.end() :])))
    if os.name != "nt":
        return path
    if re.match(r"/?[A-Za-z]:", path):
        path = path.removeprefix("/")
    elif not path.startswith(("/", "\\")):  # A server and its share.
        path = f"//{path}"
    return path.replace("/", "\\")


class NotAFile:
    """Marks a class of ours that has a ``read`` method and would otherwise pass for a file."""


def path_in(f: object) -> str | None:
    """Return the path or URL that `f` names, or None if it is anything else."""
    return without_file_scheme(os.fsdecode(f)) if isinstance(f, str | os.PathLike) else None


def path_of(f: object, method: str) -> str | None:
    """The path or URL in `f`, or None if it is a binary file object that has `method`."""
    if (path := path_in(f)) is not None:
        return path
    if isinstance(f, bytes | bytearray | memoryview):
        raise TypeError("A file must be a path or a binary file, not bytes. Wrap it in io.BytesIO.")
    if isinstance(f, NotAFile) or not callable(getattr(f, method, None)):
        raise TypeError(f"A file must be a path, a URL or a binary file, not {type(f).__name__}.")
    # Temporary files wrap their stream, so the class alone does not tell.
    if isinstance(f, io.TextIOBase) or isinstance(getattr(f, "encoding", None), str):
        raise TypeError(f"f is open in text mode. Open it with mode '{method[0]}b'.")
    if getattr(f, "closed", False) is True:
        raise FileAccessError(f"{label_of(f)}: the file object is closed.", "Pass an open one.")
    if not can(f, "readable" if method == "read" else "writable", default=True):
        raise TypeError(f"f is not open to {method}. Open it with mode '{method[0]}b'.")
    return None


def can(f: Any, ability: str, *, default: bool) -> bool:
    """The answer of ``f.seekable()`` or the like, which duck-typed files may lack."""
    ask = getattr(f, ability, None)
    return bool(ask()) if callable(ask) else default


def position_of(f: Any) -> int | None:
    """Where a file object stands, or None if it cannot come back there."""
    try:
        return int(f.tell()) if can(f, "seekable", default=hasattr(f, "seek")) else None
    except (OSError, AttributeError):
        return None


def label_of(f: object) -> str:
    """What messages call a file. A URL loses its login and its query, which may be secret."""
    if (path := path_in(f)) is not None:
        return re.sub(_LOGIN, r"\1", path.partition("?")[0]) if is_url(path) else path
    name = getattr(f, "name", None)
    return name if isinstance(name, str) and name else f"<{type(f).__name__}>"


def without_secrets(text: str) -> str:
    """Remove the logins and queries of URLs from a message that another library has worded."""
    return re.sub(_URL_IN_TEXT, lambda found: label_of(found[0]), text)
