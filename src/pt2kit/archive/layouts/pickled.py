"""The layouts up to torch 2.8, in which each table is one ``torch.save`` member."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pt2kit.archive import paths
from pt2kit.archive.directory import Directory
from pt2kit.archive.layouts.torch_save import read_in_memory, write_saved
from pt2kit.archive.storages import Storages
from pt2kit.errors import CorruptArchiveError
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.manifest import Table
from pt2kit.schema.model import Model
from pt2kit.schema.values import (
    ORDERED_DICT,
    Global,
    Object,
    Tensor,
    Value,
    entries_of,
)
from pt2kit.versions.features import needed_imports
from pt2kit.versions.releases import Release

if TYPE_CHECKING:
    from pt2kit.archive.draft import Draft

FLAT_SAMPLES = "serialized_example_inputs.pt"
FLAT_TABLES = {"state": "serialized_state_dict", "constants": "serialized_constants"}


def table_member(directory: Directory, table: Table, model: str, release: Release) -> str | None:
    """The member that holds a table, or None if the release had no such member."""
    if not directory.is_flat:
        return paths.pickled_table(table, model)
    if table == "constants" and not release.has("table of constants"):
        return None
    # The earliest releases called these members .json.
    name = FLAT_TABLES[table]
    return f"{name}.json" if f"{name}.json" in directory.members else f"{name}.pt"


def read_table(member: str, storages: Storages) -> dict[str, Value]:
    entries = entries_of(storages.saved(member) or {})
    if entries is None or not all(isinstance(name, str) for name, _ in entries):
        raise CorruptArchiveError(
            f"{storages.directory.where(member)}: does not map names to tensors."
        )
    for _, value in entries:
        if isinstance(value, Tensor) and isinstance(value.attributes, dict):
            # Tracing left these. They would keep a tensor from sharing a raw payload.
            value.attributes.pop("_dynamo_static_input_type", None)
            value.attributes = value.attributes or None
    return dict(entries)


def read_literals(literals: dict[str, bytes], directory: Directory) -> dict[str, Value]:
    """The tensors that torch 2.1 kept inside the program's JSON."""
    where = directory.where(paths.FLAT_PROGRAM)
    return {name: read_in_memory(data, directory.limits, where) for name, data in literals.items()}


def write_table(table: Table, model: Model, draft: Draft) -> None:
    flat = f"{FLAT_TABLES[table]}.pt"
    member = flat if draft.is_flat else paths.pickled_table(table, model.name)
    file, storages = write_saved(_with_imports(model, table, draft.release), draft.protocol)
    draft.payloads.note_nested(member, storages)
    draft.add_file(member, file)


def _with_imports(model: Model, table: Table, release: Release) -> Value:
    """The table, with an attribute that makes torch 2.6 import the operators of the program.

    A fresh 2.6 process does not know them, and it unpickles the constants before the graph.
    """
    graphs = graphs_in(model.program.graph_module.graph)
    modules = needed_imports(release, (n.target for graph in graphs for n in graph.nodes))
    if table != "constants" or not modules:
        return model.table(table)
    state = {"imports": [Global(module, "__name__") for module in modules]}
    return Object(ORDERED_DICT, state=state, entries=list(model.constants.items()))
