"""Names from an archive, and numbers, as text that is safe to show."""

from __future__ import annotations

import unicodedata


def printable(text: str, keep: str = "") -> str:
    """With escapes for whatever could steer a terminal or reorder what is shown."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def columns_of(text: str) -> int:
    """The width in a monospaced font."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def bytes_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def range_text(low: int | None, high: int | None) -> str:
    return f"{'-inf' if low is None else low} to {'inf' if high is None else high}"
