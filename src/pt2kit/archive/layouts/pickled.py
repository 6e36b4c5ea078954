"""The layouts up to torch 2.8, in which each table is one ``torch.save`` member."""

from __future__ import annotations

import re

from pt2kit.archive import paths
from pt2kit.archive.directory import Directory
from pt2kit.archive.draft import Payloads
from pt2kit.archive.layouts.torch_save import read_in_memory, write_saved
from pt2kit.archive.storages import Storages
from pt2kit.container import Entry
from pt2kit.errors import CorruptArchiveError
from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.manifest import Table
from pt2kit.schema.model import Model
from pt2kit.schema.values import (
    ORDERED_DICT,
    Global,
    Object,
    Storage,
    Tensor,
    Value,
    entries_of,
    tensors_in,
)
from pt2kit.versions.features import needed_imports
from pt2kit.versions.newer import schema_of
from pt2kit.versions.releases import nearest_release, writer_of

FLAT_SAMPLES = "serialized_example_inputs.pt"
_FLAT_TABLES = {"state": "serialized_state_dict", "constants": "serialized_constants"}
#: In-place and ``out`` overloads, running statistics, and the application's own operators.
_MAY_WRITE = re.compile(r"_\.\w+$|out$|(batch|instance)_norm|^torch\.ops\.(?!aten|higher_order)")


def table_member(
    directory: Directory, table: Table, model: str, schema: tuple[int, int]
) -> str | None:
    """The member that holds a table, or None if the release had no such member."""
    if not directory.is_flat:
        return paths.pickled_table(table, model)
    if table == "constants" and schema < (2, 0):
        return None
    # The earliest releases called these members .json.
    name = _FLAT_TABLES[table]
    return f"{name}.json" if f"{name}.json" in directory.members else f"{name}.pt"


def read_table(member: str, storages: Storages) -> dict[str, Value]:
    entries = entries_of(storages.saved(member) or {})
    if entries is None or not all(isinstance(name, str) for name, _ in entries):
        raise CorruptArchiveError(
            f"{storages.directory.where(member)}: does not map names to tensors. "
            "Restore the file from a good copy, or save the program again."
        )
    for _, value in entries:
        if isinstance(value, Tensor) and isinstance(value.attributes, dict):
            # Tracing left these. They would keep a tensor from sharing a raw payload.
            value.attributes.pop("_dynamo_static_input_type", None)
            value.attributes = value.attributes or None
    return dict(entries)


def may_update_split_storage(model: Model) -> bool:
    """Whether stock torch could miss an update once this model is in the raw layout.

    There, a tensor that is not plain gets a pickle and so a storage of its own. The encoder
    judges the programs that it saves; this judges those that only a conversion has seen.
    """
    if nearest_release(model.program.torch_version).layout == "raw":
        return False
    views: dict[Storage, list[Value]] = {}
    for _, _, value in model.entries():
        for storage in {tensor.storage for tensor in tensors_in(value) if tensor.storage}:
            views.setdefault(storage, []).append(value)
    shared = (value for values in views.values() if len(values) > 1 for value in values)
    if all(type(value) is Tensor and value.is_plain for value in shared):
        return False
    module = model.program.graph_module
    targets = (node.target for graph in graphs_in(module.graph) for node in graph.nodes)
    return any(map(_MAY_WRITE.search, targets)) or any(
        "mutation" in kind for spec in module.signature.output_specs for kind in spec
    )


def read_literals(literals: dict[str, bytes], directory: Directory) -> dict[str, Value]:
    """The tensors that torch 2.1 kept inside the program's JSON."""
    where = directory.where(paths.FLAT_PROGRAM)
    return {name: read_in_memory(data, directory.limits, where) for name, data in literals.items()}


def write_table(
    table: Table, model: Model, payloads: Payloads, protocol: int, is_flat: bool
) -> Entry:
    member = f"{_FLAT_TABLES[table]}.pt" if is_flat else paths.pickled_table(table, model.name)
    file, storages = write_saved(_with_imports(model, table), protocol)
    payloads.note_nested(member, storages)
    return Entry(member, file)


def _with_imports(model: Model, table: Table) -> Value:
    """The table, with an attribute that makes torch 2.6 import the operators of the program.

    A fresh 2.6 process does not know them, and it unpickles the constants before the graph.
    """
    release = writer_of(None, schema_of(model.program))
    graphs = graphs_in(model.program.graph_module.graph)
    modules = needed_imports(release, (n.target for graph in graphs for n in graph.nodes))
    if table != "constants" or not modules:
        return model.table(table)
    state = {"imports": [Global(module, "__name__") for module in modules]}
    return Object(ORDERED_DICT, state=state, entries=list(model.constants.items()))
