"""The program JSON: torch's newest schema, plus the fields and variants marked "ours".

Ours exist in memory and in our own members. `archive.stock_form` keeps them out of torch's JSON.

A union is an object with one key, its variant. Unions that are met once per node are typed
dicts, which cost least to build and to take apart. Those inside a `TensorMeta` are frozen
structs, so that equal descriptions hash alike and are handled once.

Annotations here are not text, which msgspec would have to compile in each process.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, TypedDict, cast

import msgspec

SCHEMA_VERSION: Final = (8, 20)

POSITIONAL: Final = 1
KEYWORD: Final = 2

JsonFloat = float | Literal["Infinity", "-Infinity", "NaN"]
#: torch's number for the dtype, or (ours) the name of one that has no number.
DTypeCode = int | str
#: Ours: a Python value in the tagged form of `schema.tagged`.
Tagged = Any


class Record(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Writes every field, as torch does."""


class Frozen(msgspec.Struct, forbid_unknown_fields=True, gc=False, frozen=True):
    """A hashable `Record`."""


class Sparse(msgspec.Struct, forbid_unknown_fields=True, gc=False, omit_defaults=True):
    """Writes only the fields that differ from their defaults."""


class Device(Frozen, frozen=True):
    type: str
    index: int | None = None


class Hint(Frozen, frozen=True, omit_defaults=True):
    as_int: int | None = None
    as_bool: bool | None = None
    as_float: JsonFloat | None = None


class SymExpr(Frozen, frozen=True):
    expr_str: str
    hint: Hint | None = None


class SymInt(Frozen, frozen=True, omit_defaults=True):
    as_expr: SymExpr | None = None
    as_int: int | None = None

    @property
    def traced(self) -> int | None:
        """Its value while the program was traced, unless that depends on data."""
        hint = self.as_expr.hint if self.as_expr else None
        return self.as_int if hint is None else hint.as_int


def traced_values(numbers: Iterable[SymInt]) -> list[int] | None:
    """List the `SymInt.traced` of each number, if all have one."""
    values = [number.traced for number in numbers]
    return None if None in values else cast("list[int]", values)


class SymFloat(Frozen, frozen=True, omit_defaults=True):
    as_expr: SymExpr | None = None
    as_float: JsonFloat | None = None


class SymBool(Frozen, frozen=True, omit_defaults=True):
    as_expr: SymExpr | None = None
    as_bool: bool | None = None


class TensorMeta(Frozen, frozen=True):
    dtype: DTypeCode
    sizes: tuple[SymInt, ...]
    requires_grad: bool
    device: Device
    strides: tuple[SymInt, ...]
    storage_offset: SymInt
    layout: int


Description = TensorMeta | SymInt | SymFloat | SymBool


class Name(Record):
    """A tensor or an effect token, by the name of its value."""

    name: str


class CustomObject(Record):
    name: str
    class_fqn: str


class Complex(Record):
    real: JsonFloat
    imag: JsonFloat


class Subgraph(Record):
    name: str
    graph: "Graph"


class NodeReference(Record):
    """Ours: an FX node that torch's JSON cannot name, and an argument that equals it."""

    name: str
    value: "Argument"


class ObjectReference(Sparse):
    """Ours: an entry of the model's `objects`, passed inline or as a module attribute."""

    key: str
    attribute: str | None = None


class NamedConstant(Record):
    """Ours: a result that is neither a tensor nor a number, such as a device."""

    name: str
    value: Tagged


class SymIntArgument(TypedDict, total=False):
    as_name: str
    as_int: int


class SymFloatArgument(TypedDict, total=False):
    as_name: str
    as_float: JsonFloat


class SymBoolArgument(TypedDict, total=False):
    as_name: str
    as_bool: bool


class OptionalTensor(TypedDict, total=False):
    as_tensor: Name
    as_none: bool


class Argument(TypedDict, total=False):
    as_none: bool
    as_tensor: Name
    as_tensors: list[Name]
    as_int: int
    as_ints: list[int]
    as_float: JsonFloat
    as_floats: list[JsonFloat]
    as_string: str
    as_strings: list[str]
    as_bool: bool
    as_bools: list[bool]
    as_complex: Complex
    as_sym_int: SymIntArgument
    as_sym_ints: list[SymIntArgument]
    as_sym_float: SymFloatArgument
    as_sym_floats: list[SymFloatArgument]
    as_sym_bool: SymBoolArgument
    as_sym_bools: list[SymBoolArgument]
    as_scalar_type: DTypeCode
    as_memory_format: int
    as_layout: int
    as_device: Device
    as_graph: Subgraph
    as_optional_tensor: OptionalTensor
    as_optional_tensors: list[OptionalTensor]
    as_custom_obj: CustomObject
    as_operator: str
    as_nested_tensors: list[list[Name]]
    as_int_lists: list[list[int]]
    as_float_lists: list[list[JsonFloat]]
    as_string_to_argument: dict[str, "_Nested"]
    # Ours.
    as_list: list["_Nested"]
    as_tuple: list["_Nested"]
    as_dict: list[tuple["_Nested", "_Nested"]]
    as_slice: tuple["_Nested", "_Nested", "_Nested"]
    as_value: Tagged
    as_node: NodeReference
    as_object: ObjectReference
    as_named_constant: NamedConstant


if TYPE_CHECKING:
    _Nested = Any  # mypy overflows its stack when it joins recursive typed dicts.
else:
    _Nested = Argument


class NamedArgument(Record):
    name: str
    arg: Argument
    kind: int | None = None


class Node(Record):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Argument]
    metadata: dict[str, str]
    is_hop_single_tensor_return: bool | None = None
    name: str | None = None


class Pick(Record):
    """Ours: a ``getitem`` node whose value has no name among its producer's outputs."""

    name: str
    path: list[int | str]


class Notes(Sparse):
    """Ours: what makes a graph exact without changing what it computes. Keyed by FX name."""

    #: Of inputs, the output, attributes, and `getitem` nodes that differ from their producer.
    metadata: dict[str, dict[str, str]] = {}
    #: Entries of ``node.meta`` that their text form cannot hold.
    values: dict[str, dict[str, Tagged]] = {}
    picks: dict[str, list[Pick]] = {}
    #: Every node between the inputs and the output, if not in the order a reader assumes.
    order: list[str] | None = None
    #: The names of the ``get_attr`` nodes, one for each use, if not those of the attributes.
    attribute_names: list[str] = []
    #: The names of a subgraph's constant inputs, by position.
    input_names: dict[int, str] = {}
    output_name: str = "output"
    returns_list: bool = False


class Graph(Sparse):
    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, SymInt]
    sym_bool_values: dict[str, SymBool]
    is_single_tensor_return: bool
    custom_obj_values: dict[str, CustomObject]
    sym_float_values: dict[str, SymFloat]
    notes: Notes | None = None  # Ours.


class UserValue(Record):
    arg: Argument


class TensorValue(Record):
    arg: Name


class ParameterValue(Record):
    arg: Name
    parameter_name: str


class BufferInput(Record):
    arg: Name
    buffer_name: str
    persistent: bool


class BufferOutput(Record):
    arg: Name
    buffer_name: str


class ConstantTensorInput(Record):
    arg: Name
    tensor_constant_name: str


class CustomObjectInput(Record):
    arg: CustomObject
    custom_obj_name: str


class ConstantInput(Record):
    name: str
    value: Argument


class UserInputOutput(Record):
    arg: Name
    user_input_name: str


class InputSpec(TypedDict, total=False):
    user_input: UserValue
    parameter: ParameterValue
    buffer: BufferInput
    tensor_constant: ConstantTensorInput
    custom_obj: CustomObjectInput
    token: TensorValue
    constant_input: ConstantInput


class OutputSpec(TypedDict, total=False):
    user_output: UserValue
    loss_output: TensorValue
    buffer_mutation: BufferOutput
    parameter_mutation: ParameterValue
    user_input_mutation: UserInputOutput
    gradient_to_parameter: ParameterValue
    gradient_to_user_input: UserInputOutput
    token: TensorValue


class Signature(Record):
    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]


class CallSignature(Record):
    inputs: list[Argument]
    outputs: list[Argument]
    in_spec: str
    out_spec: str
    forward_arg_names: list[str] | None = None


class CallEntry(Record):
    fqn: str
    signature: CallSignature | None = None


class NamedTupleFields(Record):
    field_names: list[str]


class GraphModule(Record):
    graph: Graph
    signature: Signature
    module_call_graph: list[CallEntry]
    metadata: dict[str, str] = {}
    treespec_namedtuple_fields: dict[str, NamedTupleFields] = {}


class Range(Record):
    min_val: int | None = None
    max_val: int | None = None


class SchemaVersion(Record):
    major: int
    minor: int


class Mesh(Sparse):
    """Ours: a device mesh, with its ranks in row-major order."""

    shape: list[int]
    ranks: list[int]
    names: list[str] = []


class Run(NamedTuple):
    """Ours: neighbouring indices along one dimension."""

    start: int
    size: int


class Shard(Sparse):
    """Ours: the place of a rank's weight in the DTensor that it was."""

    shape: list[int]  #: Of the whole.
    mesh: int
    placements: list[str]
    offsets: list[int] | None = None  #: None if it is no block of the whole.
    #: If it is strided: for each dimension, the runs of the whole that it has, in its own order.
    runs: list[list[Run]] | None = None


class RankVersion(Sparse):
    """Ours: the digests by which the ranks of one model know one another."""

    #: The same on all ranks of one model.
    model: str
    #: Of this rank's own. They are empty if `model` was only worked out for a load.
    graph: str = ""
    weights: str = ""


class Ranks(Sparse):
    """Ours: the process that a program with collectives or DTensor weights was exported in."""

    world_size: int
    rank: int
    #: The ranks of each group that it uses, by the group's name.
    groups: dict[str, list[int]] = {}
    meshes: list[Mesh] = []
    shards: dict[str, Shard] = {}
    #: Its DTensors were taken apart, and with them went the rules for their gradients.
    is_lowered: bool = False
    version: RankVersion | None = None


class Form(Record):
    """Ours: what a call of an operator that is written in Python computes, in ATen's operators."""

    #: The call alone, with its operands as inputs. The form serves each call that is like it.
    call: Graph
    #: It takes and returns what `call` does.
    body: Graph


class ProgramNotes(Sparse):
    """Ours: what a program knows beyond its graphs."""

    #: Size expression, in the form of a range key, to the name of its ``Dim``.
    dim_names: dict[str, str] = {}
    #: Entries of ``graph_module.meta`` that their text form cannot hold, and the keys below.
    values: dict[str, Tagged] = {}
    #: A tree spec as torch's JSON has it, to the same tree with its exact contexts.
    trees: dict[str, str] = {}
    #: All the fields of each container type that leaves out the unset ones, as `ModelOutput` does.
    fields: dict[str, list[str]] = {}
    #: For each leaf of the sample inputs, its place among their tensors in pickled order, or -1.
    sample_order: list[int] = []
    ranks: Ranks | None = None
    forms: list[Form] = []


class Program(Sparse):
    graph_module: GraphModule
    opset_version: dict[str, int]
    range_constraints: dict[str, Range]
    schema_version: SchemaVersion
    verifiers: list[str]
    torch_version: str
    guards_code: list[str]
    notes: ProgramNotes | None = None  # Ours.


def notes_of(program: Program) -> ProgramNotes:
    """Return the notes of `program`, which are added if it has none."""
    if program.notes is None:
        program.notes = ProgramNotes()
    return program.notes


class PayloadEntry(Record):
    path_name: str
    is_param: bool
    use_pickle: bool
    tensor_meta: TensorMeta | None


class PayloadConfig(Record):
    config: dict[str, PayloadEntry]


#: The key in ``graph_module.meta`` under which a loaded program keeps its ``Dim`` names.
DIM_NAMES = "dim_names"
#: The same for its `Ranks`, as plain data.
RANKS = "pt2kit_ranks"
#: The key in `ProgramNotes.values` of the symbols that were traced with ``backed_size_oblivious``.
OBLIVIOUS_SIZES = "oblivious_sizes"
#: The key there of the kind of device on which a doubtful trace on ``meta`` was found sound.
SOUND_ON = "sound_on"
#: The key there, and in ``graph_module.meta``, of a state without data that shared its memory.
SHARED_BLANK = "pt2kit_shared_blank"
#: The key there of the pairs of leaves that were one tensor, of which the graph reads the second.
SAME_INPUTS = "same_inputs"
#: The key in the metadata of a node that runs a `Form`, of the name of the operator.
FORM_OF = "form_of"
