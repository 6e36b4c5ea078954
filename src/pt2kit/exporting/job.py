"""What is to be exported, and the writing of its archive."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from torch.export import ExportedProgram

from pt2kit.compat.exporting import line_that_fixed_a_size
from pt2kit.errors import (
    CallError,
    InputError,
    MismatchError,
    Pt2Error,
    UnsupportedError,
    quote,
    warn,
)
from pt2kit.replay.examples import Example
from pt2kit.tasks.card import CARD, Card
from pt2kit.tools.display import printable, shortened

#: Packages whose frames lie around the model's own in a traceback.
_MACHINERY = ("torch.", "pt2kit.", "sympy.", "transformers.exporters.", "contextlib.", "importlib.")


@dataclasses.dataclass(kw_only=True)
class ExportJob:
    card: Card
    #: Calls with the eager model's answers, in order.
    examples: list[Example]
    #: Exports the programs, by name.
    trace: Callable[[], dict[str, ExportedProgram]]
    files: dict[str, Any] = dataclasses.field(default_factory=dict)

    def programs(self) -> dict[str, ExportedProgram]:
        # torch prints the whole graph so far when it fails.
        with explained(self.card.source, "exported"), contextlib.redirect_stderr(io.StringIO()):
            return self.trace()

    def write(self, programs: dict[str, ExportedProgram], save: Callable[..., object]) -> None:
        """Call `save`, which replays the examples, and ask for a plan if one can be made."""
        files = {**self.files, CARD: msgspec.json.decode(msgspec.json.encode(self.card))}
        options = {"exported_programs": programs, "extra_files": files, "examples": self.examples}
        try:
            try:
                save(**options, cpp=True)
            except UnsupportedError as error:
                save(**options)
                warn(f"The archive has no plan for C++. {error.problem}")
        except (CallError, InputError, MismatchError) as error:
            raise MismatchError(
                f"{quote(self.card.source)} answers otherwise once exported. {error.problem}",
                "Look in its code for what a trace cannot follow, such as a test of a size or a "
                "count that is no buffer.",
            ) from error


@contextlib.contextmanager
def explained(source: str, done: str) -> Iterator[None]:
    """Turn any failure of others' code into its reason and the line of the model's source."""
    try:
        yield
    except Pt2Error:
        raise
    except Exception as error:
        paragraph = str(error).strip().partition("\n\n")[0]
        reason = shortened(printable(" ".join(paragraph.split())), 400).rstrip(".")
        line = line_that_fixed_a_size(error) or _last_own_line(error)
        place = ""
        if line is not None and done != "loaded":
            place = f" That was at {line.filename}:{line.lineno}: {line.line}"
        raise UnsupportedError(
            f"{quote(source)} cannot be {done}. {type(error).__name__}: {reason}.{place}"
        ) from error


def _last_own_line(error: Exception) -> traceback.FrameSummary | None:
    frames = traceback.walk_tb(error.__traceback__)
    own = [
        (frame, number)
        for frame, number in frames
        if not f"{frame.f_globals.get('__name__')}.".startswith(_MACHINERY)
        and os.path.isfile(frame.f_code.co_filename)
    ]
    return traceback.StackSummary.extract(iter(own))[-1] if own else None
