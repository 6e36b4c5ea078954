"""The upgrade steps, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple

from pt2kit.errors import CorruptArchiveError, NotAnArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.versions.features import NEVER
from pt2kit.versions.json_graph import Json, graphs_by_depth
from pt2kit.versions.releases import Number, writer_of
from pt2kit.versions.upgrade import conventions, fields, torch_2_1


class Upgraded(NamedTuple):
    program: Json
    #: The ``torch.save`` data of the constants that 2.1 kept inside the JSON, by name.
    literal_constants: dict[str, bytes]


class Step(NamedTuple):
    before: Number  #: The first schema that does not need the step.
    apply: Callable[[Json], None]


#: In the order in which they run. Each may rely on those above it.
STEPS: Final = (
    Step((5, 0), fields.one_key_unions),
    Step((5, 0), fields.refuse_inline_objects),
    Step((8, 14), fields.empty_fields),
    Step((2, 0), torch_2_1.plain_values),
    Step((2, 0), torch_2_1.signature_specs),
    Step((2, 0), torch_2_1.equal_dimensions),
    Step((2, 0), torch_2_1.module_stacks),
    Step((2, 0), fields.root_call_signature),
    Step((5, 0), fields.symbolic_offsets),
    Step((5, 0), fields.unbacked_prefix),
    Step((5, 0), fields.persistent_buffers),
    Step((5, 3), fields.named_optional_tensors),
    Step((5, 3), fields.dataclass_contexts),
    Step((7, 0), fields.namedtuple_names),
    Step((7, 3), fields.verifiers),
    Step((7, 3), conventions.target_names),
    Step((5, 0), conventions.cpu_attention),
    Step((5, 1), conventions.map_operands),
    Step((5, 3), conventions.loop_extras),
    Step((5, 3), conventions.empty_operands),
    Step((8, 0), conventions.tuple_results),
    Step((8, 2), fields.true_for_none),
    Step((8, 2), fields.open_ranges),
    Step((8, 7), fields.constant_inputs),
    Step(NEVER, fields.quoted_floats),  # An edited file may have them in any schema.
    Step((8, 14), conventions.result_flags),
    Step((8, 7), conventions.scan_axes),
    Step((8, 8), conventions.subgraph_operands),
)
#: What plain indexing raises on a document of the wrong shape.
_MALFORMED: Final = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


def upgrade(document: Json, limits: Limits) -> Upgraded:
    """Rewrite a parsed program in place. Its `schema_version` still says who wrote it."""
    doing = "schema_version"
    try:
        schema = _schema_of(document)
        document["schema_version"] = {"major": schema[0], "minor": schema[1]}
        document.setdefault("torch_version", writer_of(None, schema).name)
        doing = "graphs"
        for depth, _ in graphs_by_depth(document):
            limits.enforce("nesting", depth, "subgraphs")
        for step in STEPS:
            if schema < step.before:
                doing = step.apply.__name__.replace("_", " ")
                step.apply(document)
        doing = "literal tensors"
        literals = torch_2_1.lift_literals(document, limits) if schema < (2, 0) else {}
    except (*_MALFORMED, NotAnArchiveError) as error:
        problem = "missing" if isinstance(error, KeyError) else "malformed:"
        detail = error.args[0] if isinstance(error, KeyError) else str(error)
        raise CorruptArchiveError(
            f"the program does not follow the schema that it declares "
            f"({doing}: {problem} {quote(detail)}). The file is damaged or was edited."
        ) from error
    return Upgraded(document, literals)


def _schema_of(document: Json) -> Number:
    match document["schema_version"]:
        case int(major):
            return major, 0
        case {"major": int(major), "minor": int(minor)}:
            return major, minor
    raise ValueError("not a version")
