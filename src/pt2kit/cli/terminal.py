"""All that the command prints. Text from an archive is escaped here, and nowhere else."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import click
import msgspec

from pt2kit.limits import Progress
from pt2kit.tools.display import columns_of, printable

#: Work that ends sooner gets no progress bar, and does not pay for importing one.
BAR_DELAY = 0.5
_WIDEST_COLUMN = 72
#: Line ends, tabs, fixed and wide spaces, and the joiners of scripts and emoji.
_IN_PROSE = "\n\t\xa0\u202f\u3000\u200c\u200d"


class Styled(NamedTuple):
    text: str
    style: str = ""  #: A colour, "bold" or "dim".


Cell = str | Styled


def say(*parts: Cell, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    has_colour = _has_colour(stream)
    _write(stream, "".join(_rendered(part, has_colour) for part in parts) + "\n")


def say_pieces(pieces: Iterable[str]) -> None:
    """Print a text of several lines as it comes, and end its line even if it fails."""
    try:
        for piece in pieces:
            _write(sys.stdout, printable(piece, keep=_IN_PROSE))
            sys.stdout.flush()
    finally:
        say()


def _write(stream: Any, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))


def say_table(rows: Iterable[Sequence[Cell]], right: Iterable[int] = (), indent: str = "") -> None:
    """`right` has the numbers of the columns to align to the right."""
    table, numeric = list(rows), set(right)
    widths: dict[int, int] = {}
    for row in table:
        # A row's last cell may run on past the columns that it lacks.
        for column, cell in enumerate(row if len(row) - 1 in numeric else row[:-1]):
            widths[column] = min(max(widths.get(column, 0), _width(cell)), _WIDEST_COLUMN)
    for row in table:
        last = max((column for column, cell in enumerate(row) if _width(cell)), default=-1)
        parts: list[Cell] = [indent]
        for column, cell in enumerate(row[: last + 1]):
            padding, gap = " " * (widths.get(column, 0) - _width(cell)), "  " * bool(column)
            is_last = column == last
            parts += (
                [gap, padding, cell] if column in numeric else [gap, cell, padding * (not is_last)]
            )
        say(*parts)


def say_json(document: object) -> None:
    """Strict JSON in ASCII. Infinities and NaN are strings, as in an archive."""
    indent = 2 if sys.stdout.isatty() else None
    sys.stdout.write(json.dumps(_strict(msgspec.to_builtins(document)), indent=indent) + "\n")


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _has_colour(stream: Any) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or _is_terminal(stream)


def _is_terminal(stream: Any) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _rendered(cell: Cell, has_colour: bool) -> str:
    text, style = (cell, "") if isinstance(cell, str) else cell
    text = printable(text)
    if not (has_colour and style and text):
        return text
    colour = None if style in ("bold", "dim") else style
    return click.style(text, fg=colour, bold=style == "bold" or None, dim=style == "dim" or None)


def _width(cell: Cell) -> int:
    return columns_of(_rendered(cell, has_colour=False))


@contextmanager
def progress_bar(label: str, *, is_bytes: bool = True) -> Iterator[Progress | None]:
    """A ``progress`` callback that draws on standard error, if that is a terminal."""
    if not _is_terminal(sys.stderr):
        yield None
        return
    started, bars = time.monotonic(), list[Any]()
    with ExitStack() as stack:

        def progress(done: int, total: int) -> None:
            if not bars and time.monotonic() - started >= BAR_DELAY:
                bars.append(stack.enter_context(_new_bar(label, is_bytes)))
            for bar in bars:
                bar.update(bar.task_ids[0], completed=done, total=total)

        yield progress


def _new_bar(label: str, is_bytes: bool) -> Any:
    from rich import console, progress

    amounts = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(amounts if is_bytes else [progress.MofNCompleteColumn()]),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(printable(label))
    return bar
