"""``pt2kit/manifest.json``: what torch's own members cannot say. docs/format.md explains it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, Literal

import msgspec

from pt2kit.container.crc import crc32
from pt2kit.schema import json_io
from pt2kit.schema.program import (
    Argument,
    Frozen,
    Notes,
    Program,
    ProgramNotes,
    Record,
    Sparse,
    Tagged,
)

#: Version 2 has codes for critical features, builds that share state, and ranks. Version 3 has
#: `Manifest.saves`, and the versions and strided shards of ranks. Version 4 has
#: `ProgramNotes.forms`. An archive has the lowest it can.
FORMAT_VERSIONS: Final = (1, 2, 3, 4)

Table = Literal["state", "constants", "objects"]
#: A weight: what has it, the name of that model, and its own name.
Holder = tuple[Literal["program", "build"], str, str]
TABLES: Final[tuple[Table, ...]] = ("state", "constants", "objects")


class Feature(Frozen, frozen=True, omit_defaults=True):
    """A critical feature: what stock torch would misread. `archive.critical` has the codes."""

    code: str
    detail: str = ""


class Refinement(Record):
    """The exact form of an argument or a result that torch's JSON holds in an equivalent one."""

    node: int
    input: int | None  #: None for the result.
    exact: Argument


class GraphEntry(Sparse):
    notes: Notes | None = None
    refinements: list[Refinement] = []


class WholeProgram(Record):
    """A program that stock torch would misread, stored as ``pt2kit/models/<name>.json``."""

    program: Program
    tables: dict[Table, dict[str, Tagged]]
    samples: Tagged


class ProgramEntry(Sparse):
    digest: str
    #: Critical features. With any, torch's members are a stub and a `WholeProgram` is the truth.
    needs: list[Feature] = []
    notes: ProgramNotes | None = None
    #: By the graph's place in depth-first order.
    graphs: dict[int, GraphEntry] = {}
    #: Tensor subclasses by their inner tensors, to be read in place of torch's pickles.
    subclasses: dict[Table, dict[str, Tagged]] = {}
    #: Groups of names that are one object.
    tied: list[list[tuple[Table, str]]] = []
    #: A payload, to the program and payload with which it was one storage when saved.
    same_storage: dict[str, tuple[str, str]] = {}
    #: The weights that it writes to, if only the schemas of its custom operators can tell.
    writes: list[str] | None = None


class Manifest(Sparse):
    format_version: int
    programs: dict[str, ProgramEntry] = {}
    #: The extra files that are not text.
    extra_files: dict[str, Literal["bytes", "json"]] = {}
    #: By the name of the compiled model.
    builds: dict[str, Any] = {}
    #: Groups of weights that were one storage or object, beyond what `same_storage` says.
    same_weights: list[list[Holder]] = []
    #: Groups of models that share state. Loading one model reads no other to learn this.
    sharing: list[list[str]] | None = None
    #: A number for each model, if some look as if they share state and were not saved in one call.
    #: The fields above say all that there is to say only among models of one number.
    saves: dict[str, int] = {}


def digest(texts: Sequence[bytes]) -> str:
    """Sum up texts so that an edit shows. Whoever forges the graph can forge this too."""
    crc = 0
    for text in texts:
        crc = crc32(text, crc)
    return f"crc32:{crc:08x}:{sum(map(len, texts))}"


def matches_digest(expected: str, texts: Sequence[bytes], where: str) -> bool:
    """Whether these are the documents that were written, white space and encoding aside."""
    if digest(texts) == expected:
        return True
    try:
        compact = [msgspec.json.encode(json_io.plain_json(text, where)) for text in texts]
    except (UnicodeError, RecursionError):
        return False
    return digest(compact) == expected
