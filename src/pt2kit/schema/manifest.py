"""``pt2kit/manifest.json``: what torch's own members cannot say. docs/format.md explains it."""

from __future__ import annotations

from typing import Any, Final, Literal

from pt2kit.schema.program import Argument, Notes, Program, ProgramNotes, Record, Sparse, Tagged

FORMAT_VERSION: Final = 1

Table = Literal["state", "constants", "objects"]
TABLES: Final[tuple[Table, ...]] = ("state", "constants", "objects")


class Refinement(Record):
    """The exact form of an argument or a result that torch's JSON holds in an equivalent one."""

    node: int
    input: int | None  #: None for the result.
    exact: Argument


class GraphEntry(Sparse):
    notes: Notes | None = None
    refinements: list[Refinement] = []


class WholeProgram(Record):
    """``pt2kit/models/<name>.json``: a program that stock torch would misread."""

    program: Program
    tables: dict[Table, dict[str, Tagged]]
    samples: Tagged


class ProgramEntry(Sparse):
    digest: str
    #: Critical features. With any, torch's members are a stub and a `WholeProgram` is the truth.
    needs: list[str] = []
    notes: ProgramNotes | None = None
    #: By the graph's place in depth-first order.
    graphs: dict[int, GraphEntry] = {}
    #: Tensor subclasses by their inner tensors, to be read in place of torch's pickles.
    subclasses: dict[Table, dict[str, Tagged]] = {}
    #: Groups of names that are one object.
    tied: list[list[tuple[Table, str]]] = []
    #: A payload, to the program and payload with which it was one storage when saved.
    same_storage: dict[str, tuple[str, str]] = {}


class Manifest(Sparse):
    format_version: int
    programs: dict[str, ProgramEntry] = {}
    #: The extra files that are not text.
    extra_files: dict[str, Literal["bytes", "json"]] = {}
    #: By the name of the compiled model.
    builds: dict[str, Any] = {}
