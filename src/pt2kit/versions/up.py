"""From the JSON of any release to the newest schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, NamedTuple

from pt2kit.errors import CorruptArchiveError, NotAnArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.versions import up_fields, up_first, up_literals, up_operators, up_scans, up_trees
from pt2kit.versions.features import NEVER
from pt2kit.versions.graphs import Json, graphs_by_depth
from pt2kit.versions.releases import Number, writer_of


class Upgraded(NamedTuple):
    program: Json
    #: The ``torch.save`` data of the constants that 2.1 kept inside the JSON, by name.
    literal_constants: dict[str, bytes]


class Step(NamedTuple):
    before: Number  #: The first schema that does not need the step.
    apply: Callable[[Json], None]


#: In the order in which they run. Each may rely on those above it.
STEPS: Final = (
    Step((5, 0), up_fields.one_key_unions),
    Step((5, 0), up_fields.refuse_inline_objects),
    Step((8, 14), up_fields.empty_fields),
    Step((2, 0), up_first.plain_values),
    Step((2, 0), up_first.signature_specs),
    Step((2, 0), up_first.equal_dimensions),
    Step((2, 0), up_first.module_stacks),
    Step((2, 0), up_trees.root_call_signature),
    Step((5, 0), up_fields.symbolic_offsets),
    Step((5, 0), up_fields.unbacked_prefix),
    Step((5, 0), up_fields.persistent_buffers),
    Step((5, 3), up_fields.named_optional_tensors),
    Step((5, 3), up_trees.dataclass_contexts),
    Step((7, 0), up_trees.namedtuple_names),
    Step((7, 3), up_fields.verifiers),
    Step((7, 3), up_operators.target_names),
    Step((5, 0), up_operators.cpu_attention),
    Step((5, 1), up_operators.map_operands),
    Step((5, 3), up_operators.loop_extras),
    Step((5, 3), up_operators.empty_operands),
    Step((8, 0), up_operators.tuple_results),
    Step((8, 2), up_fields.true_for_none),
    Step((8, 2), up_fields.open_ranges),
    Step((8, 7), up_fields.constant_inputs),
    Step(NEVER, up_fields.quoted_floats),  # An edited file may have them in any schema.
    Step((8, 14), up_operators.result_flags),
    Step((8, 7), up_scans.scan_axes),
    Step((8, 8), up_operators.subgraph_operands),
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
        literals = up_literals.lift_literals(document, limits) if schema < (2, 0) else {}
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
