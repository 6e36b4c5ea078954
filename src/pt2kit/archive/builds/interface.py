"""A build's inputs and outputs as a program with no nodes, which the usual checks can take.

It comes from the program that was compiled or, without one, from the generated C++.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from pt2kit.archive.builds.build import SIZE_CONDITIONS, Interface
from pt2kit.archive.builds.generated_cpp import CompiledInput, GeneratedCode, Size
from pt2kit.checks.modes import mode_conflicts
from pt2kit.checks.program import Checked
from pt2kit.errors import Pt2Error
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import NONE, names_used, value_tables, variant
from pt2kit.schema.dtypes import DTYPE_BY_CODE, STRIDED
from pt2kit.schema.values import Tensor, identity_of, plain_parts
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import normal_form, parse_size, to_srepr

_NUMBERS = ("as_int", "as_float", "as_bool", "as_sym_int", "as_sym_float", "as_sym_bool")
_FIRST_OWN_SYMBOL = 1_000_000


def may_be_compiled_from(checked: Checked, code: GeneratedCode) -> bool:
    """Tell whether the code has the inputs and the outputs of the program."""
    if sum(output.kind == "user_output" for output in checked.outputs) != code.output_count:
        return False
    described = (given.description for given in checked.user_inputs)
    tensors = [meta for meta in described if isinstance(meta, schema.TensorMeta)]
    if code.inputs is None:
        return len(tensors) == code.input_count
    return len(tensors) == len(code.inputs) and all(map(_agrees, tensors, code.inputs))


def interface_of(checked: Checked, code: GeneratedCode) -> Interface:
    """Work out the interface of code that `may_be_compiled_from` the program."""
    outputs = [output.arg for output in checked.outputs if output.kind == "user_output"]
    interface = Interface(_signature(checked, len(outputs)))
    interface.numbers = [at for at, arg in enumerate(outputs) if variant(arg)[0] in _NUMBERS]
    interface.modes = mode_conflicts(checked.graph)
    _relate_weights(interface, checked, {constant.fqn for constant in code.constants})
    return interface


def record_conditions(interface: Interface, conditions: Sequence[Expr]) -> None:
    interface.signature.graph_module.metadata[SIZE_CONDITIONS] = ";".join(map(to_srepr, conditions))


def recorded_conditions(signature: Checked) -> list[Expr] | None:
    """What `size_conditions` found when the build was packaged with its program."""
    model = signature.model
    if (text := model.program.graph_module.metadata.get(SIZE_CONDITIONS)) is None:
        return None
    parts = filter(None, text.split(";"))
    return [normal_form(parse_size(part, signature.limits, model.where)) for part in parts]


def _bare_signature(
    graph: schema.Graph, specs: list[schema.InputSpec], output_count: int
) -> schema.Signature:
    """Give `graph` that many outputs, which stand for the code's, and return its signature."""
    graph.outputs.extend([NONE] * output_count)
    return schema.Signature(specs, [{"user_output": schema.UserValue(a)} for a in graph.outputs])


def _agrees(meta: schema.TensorMeta, compiled: CompiledInput) -> bool:
    if DTYPE_BY_CODE[meta.dtype] != compiled.dtype or len(meta.sizes) != compiled.rank:
        return False
    if compiled.device not in ("", meta.device.type):
        return False
    for dim, (size, stride) in enumerate(zip(meta.sizes, meta.strides, strict=False)):
        # The compiler may fix what the program leaves open, but not the reverse.
        if size.as_int not in (None, compiled.sizes.get(dim)):
            return False
        if size.as_int not in (0, 1) and stride.as_int not in (None, compiled.strides.get(dim)):
            return False
    return True


def _signature(checked: Checked, output_count: int) -> schema.Program:
    program = checked.model.program
    graph = schema.Graph([], [], [], {}, {}, {}, False, {}, {})
    for given in checked.user_inputs:
        graph.inputs.append(given.arg)
        if given.description is not None:
            value_tables(graph)[variant(given.arg)[0]][given.name] = given.description
    specs = [given.user_spec for given in checked.user_inputs]
    module = program.graph_module
    signature = _bare_signature(graph, specs, output_count)
    call = module.module_call_graph[0].signature
    assert call is not None  # The model has passed the checks.
    calls = [schema.CallEntry("", replace(call, inputs=[], outputs=[]))]
    bare = schema.GraphModule(graph, signature, calls, {}, module.treespec_namedtuple_fields)
    values = {schema.SAME_INPUTS: checked.same_inputs} if checked.same_inputs else {}
    notes = program.notes and replace(program.notes, values=values, forms=[])
    return replace(program, graph_module=bare, notes=notes)


def _relate_weights(interface: Interface, checked: Checked, known: set[str]) -> None:
    model = checked.model
    # The compiler takes tied weights for one.
    parts = {name: dict(plain_parts(name, value)) for name, value in model.weights().items()}
    ties = {name: identity_of(part) for whole in parts.values() for name, part in whole.items()}
    state = {name for whole in model.state for name in parts[whole]}
    compiled = {tie: name for name, tie in ties.items() if name in known}
    read = names_used(checked.graph)
    inputs = (whole for whole, given in checked.weight_inputs.items() if given.name in read)
    used = {ties[name] for whole in inputs for name in parts[whole]}
    for name, tie in ties.items():
        if name in known:
            continue
        if tie in compiled:
            interface.aliases[name] = compiled[tie]
        elif tie not in used:
            interface.unused.append(name)
        elif name in state:
            interface.inside.append(name)
    interface.optional = sorted(known - {interface.aliases.get(name, name) for name in state})
    changed = (item for whole in checked.written & parts.keys() for item in parts[whole].items())
    written = {interface.aliases.get(n, n) for n, part in changed if isinstance(part, Tensor)}
    # The compiler numbers a plain attribute, so a write to one may be a write to any such.
    is_lost = not written <= {*known, *interface.unused}
    interface.writes = sorted((written & known) | (known - ties.keys() if is_lost else set()))


class Inferred:
    """The tensors that the code takes. Before torch 2.13, the source leaves some facts out."""

    def __init__(self, inputs: Sequence[CompiledInput], device: str) -> None:
        #: False if some size or stride could not be tied to the others.
        self.is_exact = True
        self._fresh = (f"s{number}" for number in itertools.count(_FIRST_OWN_SYMBOL))
        inputs = [
            replace(i, sizes=_readable(i.sizes), strides=_readable(i.strides)) for i in inputs
        ]
        self._by_range: dict[object, set[Size]] = {}
        for of in inputs:
            for dim, size in of.sizes.items():
                if not isinstance(size, int):
                    self._by_range.setdefault(_range(of, dim), set()).add(size)
                    self._by_range.setdefault((_range(of, dim), dim), set()).add(size)
        #: Of each tensor, with None for a size that could not be tied to the others.
        self.known_sizes = [[self._size(of, dim) for dim in range(of.rank)] for of in inputs]
        self.metas = [
            self._meta(of, sizes, device)
            for of, sizes in zip(inputs, self.known_sizes, strict=True)
        ]

    def _meta(self, of: CompiledInput, known: list[Size], device: str) -> schema.TensorMeta:
        assert of.dtype is not None  # `read_source` gives no inputs otherwise.
        sizes = [next(self._fresh) if size is None else size for size in known]
        return schema.TensorMeta(
            of.dtype.code,
            tuple(map(_stored, sizes)),
            False,
            schema.Device(of.device or device),
            tuple(map(_stored, self._strides(sizes, of))),
            _stored(0),
            STRIDED,
        )

    def _size(self, of: CompiledInput, dim: int) -> Size:
        if dim in of.sizes:
            size = of.sizes[dim]
        else:
            # The code reads each symbol once. Any other size repeats one, and has its range.
            # Of several, it is taken to be the one that is read from the same dimension.
            alike = self._by_range.get(_range(of, dim), set())
            if len(alike) > 1:
                alike = self._by_range.get((_range(of, dim), dim), set())
            size = next(iter(alike)) if len(alike) == 1 and of.is_read else None
            self.is_exact &= size is not None or not of.is_read
        return size

    def _strides(self, sizes: list[int | str], of: CompiledInput) -> list[int | str]:
        """List the strides. Those not given are taken as dense, and falling from first to last."""
        known = {dim: stride for dim, stride in of.strides.items() if stride is not None}
        span: int | str = 1
        waiting = [dim for dim in reversed(range(len(sizes))) if sizes[dim] != 1]
        while waiting and len(known) < len(sizes):
            dim = next((dim for dim in waiting if known.get(dim) == span), None)
            if dim is None and isinstance(span, str):
                dim = next((dim for dim in waiting if dim not in known), None)
            if dim is None:
                self.is_exact &= not of.is_read or all(dim in known for dim in waiting)
                break
            known.setdefault(dim, span)
            waiting.remove(dim)
            size = sizes[dim]
            is_fixed = isinstance(span, int) and isinstance(size, int)
            span = int(span) * int(size) if is_fixed else f"({span})*({size})"
        return [known[dim] if dim in known else next(self._fresh) for dim in range(len(sizes))]


def signature_of(
    leaves: Sequence[schema.TensorMeta | None], in_spec: str, out_spec: str, output_count: int
) -> schema.Program:
    """A program that takes a tensor for each description, and anything at all for each None."""
    graph = schema.Graph([], [], [], {}, {}, {}, False, {}, {})
    for place, meta in enumerate(leaves):
        name = f"input_{place}"
        if meta is None:
            graph.inputs.append({"as_sym_float": {"as_name": name}})
            graph.sym_float_values[name] = schema.SymFloat(schema.SymExpr(f"zf{place}"))
        else:
            graph.inputs.append({"as_tensor": schema.Name(name)})
            graph.tensor_values[name] = meta
    specs: list[schema.InputSpec] = [{"user_input": schema.UserValue(a)} for a in graph.inputs]
    calls = [schema.CallEntry("", schema.CallSignature([], [], in_spec, out_spec))]
    module = schema.GraphModule(graph, _bare_signature(graph, specs, output_count), calls)
    return schema.Program(module, {}, {}, schema.SchemaVersion(*schema.SCHEMA_VERSION), [], "", [])


def _range(of: CompiledInput, dim: int) -> object:
    return of.lows.get(dim), of.highs.get(dim)


def _readable(sizes: dict[int, Size]) -> dict[int, Size]:
    return {dim: size if _parses(size) else None for dim, size in sizes.items()}


def _parses(size: Size) -> bool:
    try:
        return not isinstance(size, str) or bool(parse_size(size, DEFAULT_LIMITS, ""))
    except Pt2Error:
        return False


def _stored(size: int | str) -> schema.SymInt:
    return (
        schema.SymInt(None, size) if isinstance(size, int) else schema.SymInt(schema.SymExpr(size))
    )
