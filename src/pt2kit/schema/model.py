"""One program with all that it needs, whichever layout it came from or goes to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME
from pt2kit.schema.manifest import TABLES, Feature, Table
from pt2kit.schema.program import Device, DTypeCode, Program
from pt2kit.schema.values import Fake, Object, Tensor, Value, Wrapper, tensors_in

_META = Device("meta")


class Save(NamedTuple):
    """The call that saved a model. It is known what the models of one such call share."""

    #: Stands for the open archive.
    archive: object
    #: None if the archive does not record what the model shares, as when torch wrote it.
    number: int | None


class Model(msgspec.Struct):
    name: str
    program: Program
    state: dict[str, Value] = {}
    constants: dict[str, Value] = {}
    #: What nodes take inline, and attributes of the graph that are not subgraphs.
    objects: dict[str, Value] = {}
    #: ``(args, kwargs)``, or None.
    samples: Value = None
    #: Critical features that the program alone does not show.
    needs: list[Feature] = []
    #: Where its graph lies, for messages.
    where: str = ""
    #: The weights that it writes to, if its archive records them.
    writes: list[str] | None = None
    #: None for the models of a save that is under way, unless they were loaded.
    save: Save | None = None

    def table(self, table: Table) -> dict[str, Value]:
        return getattr(self, table)

    def entries(self) -> Iterator[tuple[Table, str, Value]]:
        for table in TABLES:
            for name, value in self.table(table).items():
                yield table, name, value

    def weights(self) -> dict[str, Value]:
        """The parameters, buffers and constants, by name."""
        return {**self.state, **self.constants}

    def forget_values(self) -> None:
        """Drop the records of values, which keep the archive's file and its bytes alive."""
        self.state = {}
        self.constants = {}
        self.objects = {}
        self.samples = None

    def module_paths(self) -> set[str]:
        """The modules that the program lists, and the owners of its weights."""
        paths = {entry.fqn for entry in self.program.graph_module.module_call_graph}
        for name in (*self.state, *self.constants):
            while "." in name and (name := name.rpartition(".")[0]) not in paths:
                paths.add(name)
        return paths


class Usage(msgspec.Struct):
    """What a program's graphs use. `checks` collects it; a writer compares it with its target."""

    #: Each to the first node or value that uses it.
    variants: dict[str, str] = {}
    targets: dict[str, str] = {}
    dtypes: dict[DTypeCode, str] = {}
    functions: dict[str, str] = {}  #: Size functions in the shapes of tensors.
    classes: dict[str, str] = {}  #: Those that the loading process must have.
    trust: dict[str, tuple[str, str]] = {}  #: What needs trust, with the reason and the place.
    layouts: set[int] = set()
    devices: set[Device] = set()
    #: Container types whose tree spec is in our form.
    our_trees: set[str] = set()


def strip(model: Model) -> None:
    """Change `model` in place.

    The samples keep their structure, as tensors on ``meta``: without samples, stock torch
    stops enforcing a program's guards.
    """
    for graph in graphs_in(model.program.graph_module.graph):
        for node in graph.nodes:
            node.metadata.pop("stack_trace", None)
        if graph.notes is not None:
            for metadata in (*graph.notes.metadata.values(), *graph.notes.values.values()):
                metadata.pop("stack_trace", None)
    model.samples = without_data(model.samples)


def without_data(value: Value) -> Value:
    if isinstance(value, (tuple, list)):
        return type(value)(map(without_data, value))
    if isinstance(value, dict):
        return {key: without_data(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        dtype = DTYPE_BY_NAME["uint8"] if value.quantizer else value.dtype
        return Tensor(None, dtype, value.sizes, value.strides, 0, _META, value.requires_grad)
    if isinstance(value, Wrapper | Fake):
        sizes = tuple(size.as_int or 0 for size in value.meta.sizes)
        return Tensor(None, DTYPE_BY_CODE[value.meta.dtype], sizes, (0,) * len(sizes), 0, _META)
    if not isinstance(value, Object):
        return value
    if "_rebuild" in value.factory.name and (parts := tensors_in(value)):
        return without_data(parts[-1])  # A sparse or nested tensor. Any leaf keeps its place.
    return replace(
        value,
        args=without_data(value.args),
        state=without_data(value.state),
        items=without_data(value.items),
        entries=[(key, without_data(item)) for key, item in value.entries],
    )
