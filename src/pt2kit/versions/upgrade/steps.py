"""The upgrade steps, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple

from pt2kit.errors import CorruptArchiveError, NotAnArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.versions.features import NEVER
from pt2kit.versions.json_graph import Json, graphs_by_depth
from pt2kit.versions.releases import Version, writer_of
from pt2kit.versions.upgrade import conventions, fields, torch_2_1


class _Upgrade(NamedTuple):
    before: Version  #: The first schema that does not need the step.
    apply: Callable[[Json], None]


#: In the order in which they run. Each may rely on those above it.
STEPS: Final = (
    _Upgrade((5, 0), fields.one_key_unions),
    _Upgrade((5, 0), fields.refuse_inline_objects),
    _Upgrade((8, 14), fields.empty_fields),
    _Upgrade((2, 0), torch_2_1.plain_values),
    _Upgrade((2, 0), torch_2_1.signature_specs),
    _Upgrade((2, 0), torch_2_1.equal_dimensions),
    _Upgrade((2, 0), torch_2_1.module_stacks),
    _Upgrade((2, 0), fields.root_call_signature),
    _Upgrade((5, 0), fields.symbolic_offsets),
    _Upgrade((5, 0), fields.persistent_buffers),
    _Upgrade((5, 3), fields.named_optional_tensors),
    _Upgrade((5, 3), fields.dataclass_contexts),
    _Upgrade((7, 0), fields.namedtuple_names),
    _Upgrade((7, 3), fields.verifiers),
    _Upgrade((7, 3), conventions.target_names),
    _Upgrade((5, 0), conventions.cpu_attention),
    _Upgrade((5, 1), conventions.map_operands),
    _Upgrade((5, 3), conventions.loop_extras),
    _Upgrade((5, 3), conventions.empty_operands),
    _Upgrade((8, 0), conventions.tuple_results),
    _Upgrade((8, 2), fields.true_for_none),
    _Upgrade((8, 2), fields.open_ranges),
    _Upgrade((8, 7), fields.constant_inputs),
    _Upgrade(NEVER, fields.quoted_floats),  # An edited file may have them in any schema.
    _Upgrade((8, 14), conventions.result_flags),
    _Upgrade((8, 7), conventions.scan_axes),
    _Upgrade((8, 8), conventions.subgraph_operands),
)
#: What plain indexing raises on a document of the wrong shape.
_MALFORMED: Final = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


def upgrade(document: Json, limits: Limits, where: str) -> tuple[Version, dict[str, bytes]]:
    """Rewrite a parsed program in place.

    Returns the schema that it was written in, and the ``torch.save`` data of the constants that
    2.1 kept inside the JSON.
    """
    doing = "schema_version"
    try:
        schema = _schema_of(document)
        document["schema_version"] = {"major": schema[0], "minor": schema[1]}
        document.setdefault("torch_version", writer_of(None, schema).name)
        doing = "graphs"
        for depth, _ in graphs_by_depth(document):
            limits.enforce("nesting", depth, f"{where}: subgraphs")
        for step in STEPS:
            if schema < step.before:
                doing = step.apply.__name__.replace("_", " ")
                step.apply(document)
        doing = "sizes"
        if schema < (8, 0):
            fields.srepr_sizes(document, limits, where)
        doing = "literal tensors"
        return schema, torch_2_1.lift_literals(document, limits, where) if schema < (2, 0) else {}
    except (*_MALFORMED, NotAnArchiveError) as error:
        problem = "missing" if isinstance(error, KeyError) else "malformed:"
        detail = error.args[0] if isinstance(error, KeyError) else str(error)
        raise CorruptArchiveError(
            f"{where}: the program does not follow the schema that it declares "
            f"({doing}: {problem} {quote(detail)}). The file is damaged or was edited."
        ) from error


def _schema_of(document: Json) -> Version:
    match document["schema_version"]:
        case int(major):
            return major, 0
        case {"major": int(major), "minor": int(minor)}:
            return major, minor
    raise ValueError("not a version")
