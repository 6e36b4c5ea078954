"""Every private torch API that pt2kit uses, chosen by what the running torch has.

Importing this module adds nothing to ``import torch``. sympy and the compiler stack are
imported inside the functions that need them.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, Final

import torch

from pt2kit.errors import UnsupportedError

_VERSION: Final = tuple(int(part) for part in torch.__version__.split(".")[:2])
if _VERSION < (2, 9):
    raise UnsupportedError(
        f"This part of pt2kit needs torch 2.9 or later, and this is torch {torch.__version__}. "
        "Upgrade torch. pt2kit.open, verify, diff and convert work with any torch or none."
    )

from torch._ops import HigherOrderOperator, OpOverload  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode  # noqa: E402
from torch.fx import _pytree as fx_pytree  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import _disable_current_modes  # noqa: E402

__all__ = ["FakeTensor", "HigherOrderOperator", "OpOverload", "fx_pytree", "pytree"]

#: Whether ``module()`` finds the inputs of a guard that names them through ``*args``.
MATCHES_GUARDS_TO_VARARGS: Final = _VERSION >= (2, 10)
# torch's lazily imported packages have cycles, which two threads must not enter at once.
_IMPORT_LOCK: Final = threading.RLock()


def module(name: str) -> Any:
    with _IMPORT_LOCK:
        return importlib.import_module(name)


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Make and inspect real tensors, whatever modes the caller is in."""
    has_modes = (
        torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )
    with (
        _disable_current_modes() if has_modes else contextlib.nullcontext(),
        torch._C.DisableTorchFunction()
        if torch._C._is_torch_function_mode_enabled()
        else contextlib.nullcontext(),
        torch.inference_mode(False),
    ):
        yield


# Operators


def aten_opset_version() -> int:
    return torch._C._get_max_operator_version()


def find_overload(namespace: str, name: str, overload: str) -> Any:
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    is_packet = isinstance(packet, torch._ops.OpOverloadPacket)
    found = getattr(packet, overload, None) if is_packet else None
    return found if isinstance(found, OpOverload) else None


def find_higher_order(name: str) -> Any:
    for home in ("", "._higher_order_ops.wrap", "._higher_order_ops.effects", "._dynamo"):
        module(f"torch{home}")  # Some exist only once their module has been imported.
        if (found := torch._ops._higher_order_ops.get(name)) is not None:
            return found
    return None


def register_lazy_operators(namespace: str) -> None:
    """Import the part of torch that defines a namespace, if torch has one for it."""
    home = {
        "export": "torch.export.custom_ops",
        "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
        "prims": "torch._inductor.inductor_prims",
    }.get(namespace)
    if home is not None:
        with contextlib.suppress(ImportError):
            module(home)


def is_in_dispatcher(op: Any) -> bool:
    return torch._C._dispatch_has_kernel(op.name())


def schema_of(op: Any) -> Any:
    return op._schema


def fastest_call(op: Any) -> Callable[..., Any]:
    """The operator without its Python frame, where that frame only passes the call on."""
    return op._op if type(op) is OpOverload else op


def torch_extension_handlers() -> Mapping[type, Any]:
    """Those registered with torch's serializer, which has none unless someone imported it."""
    serializer = sys.modules.get("torch._export.serde.serialize")
    return getattr(serializer, "_serialization_registry", {})


# Tensors and objects


def storage_address(tensor: torch.Tensor) -> int:
    """Unlike ``data_ptr``, this leaves a copy-on-write storage shared."""
    return torch._C._data_address(tensor)


def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(tensor)


def set_view_flags(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def as_subclass(cls: type, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def empty_wrapper(cls: type, sizes: Sequence[int], **options: Any) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(cls, sizes, **options)


def empty_quantized(
    dtype: torch.dtype, sizes: Sequence[int], quantizer: Sequence[Any]
) -> torch.Tensor:
    if quantizer[0] == torch.per_tensor_affine:
        _, scale, zero_point = quantizer
        return torch._empty_affine_quantized([0], scale=scale, zero_point=zero_point, dtype=dtype)
    _, scales, zero_points, axis = quantizer
    if not len(scales) == len(zero_points) == sizes[axis]:
        raise ValueError("there is not one scale for each channel")
    return torch._empty_per_channel_affine_quantized(
        [0] * len(sizes), scales=scales, zero_points=zero_points, axis=axis, dtype=dtype
    )


def sparse_coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def nested_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (
        tensor.values(),
        tensor._nested_tensor_size(),
        tensor._nested_tensor_strides(),
        tensor._nested_tensor_storage_offsets(),
    )


def nested_from_parts(*parts: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(*parts)


def script_class_name(obj: torch.ScriptObject) -> str:
    return obj._type().qualified_name()


def real_object(obj: Any) -> Any:
    """The object behind the fake that tracing leaves in its place."""
    return obj.real_obj if type(obj).__name__ == "FakeScriptObject" else obj


def has_script_class(name: str) -> bool:
    try:
        torch._C._get_custom_class_python_wrapper(*name.split(".")[-2:])
    except RuntimeError:
        return False
    return True


def is_opaque_type(cls: type) -> bool:
    registry = sys.modules.get("torch._library.opaque_object")
    return bool(getattr(registry, "is_opaque_type", lambda _: False)(cls))


def opaque_types() -> list[type]:
    return list(getattr(sys.modules.get("torch._library.opaque_object"), "_OPAQUE_TYPES", ()))


# Tree specs


def tree_children(spec: Any) -> list[Any]:
    return spec.children() if hasattr(spec, "children") else spec.children_specs


def leaf_spec() -> Any:
    return pytree.tree_structure(0)


def serialized_type(cls: Any) -> Any:
    """How a container type is saved, or None if it has no name to be saved under."""
    found = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    is_named = found and found.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    return found if is_named else None


def container_type(value: Any) -> Any:
    """The type under which torch flattens `value`. FX's frozen lists and dicts count as plain."""
    kind = pytree._get_node_type(value)
    frozen = torch.fx.immutable_collections
    return {frozen.immutable_list: list, frozen.immutable_dict: dict}.get(kind, kind)


def is_namedtuple_spec(spec: Any) -> bool:
    return spec.type is collections.namedtuple or pytree.is_namedtuple_class(spec.type)


def register_container(
    cls: type, flatten_with_keys: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    def flatten(value: Any) -> tuple[list[Any], Any]:
        pairs, context = flatten_with_keys(value)
        return [item for _, item in pairs], context

    pytree._private_register_pytree_node(
        cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys
    )
    fx_pytree.register_pytree_flatten_spec(cls, lambda value, _: flatten(value)[0])


class ModulePrototype:
    """In the tree spec of a module input, what torch compares classes by and copies from."""

    def __init__(self, cls: type, sample: torch.nn.Module | None = None) -> None:
        self._proto_cls, self.sample = cls, sample

    def __call__(self) -> torch.nn.Module | None:
        return self.sample

    def __eq__(self, other: object) -> bool:
        return getattr(other, "_proto_cls", None) is self._proto_cls

    def __hash__(self) -> int:
        return hash(self._proto_cls)


# Graphs and programs


def node_adder(graph: torch.fx.Graph) -> Callable[..., torch.fx.Node]:
    """``Graph.create_node`` for names that are known to be unique, at a third of its cost."""
    namespace, append, index = (
        graph._graph_namespace,
        graph._root.prepend,
        graph._find_nodes_lookup_table,
    )
    names, used = namespace._obj_to_name, namespace._used_names
    make, assign = torch.fx.Node, object.__setattr__

    def add(
        op: str, target: Any, name: str, args: Any, kwargs: Any, meta: dict[str, Any]
    ) -> torch.fx.Node:
        node = make(graph, name, op, target, args, kwargs)
        assign(node, "meta", meta)
        names[node] = name
        used.add(name)
        append(node)
        index.insert(node)
        graph._len += 1
        return node

    return add


def lazy_graph_module(attributes: dict[str, Any], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """A graph module that generates its code when that is first needed."""
    graph_module = module("torch.fx._lazy_graph_module")._LazyGraphModule({}, torch.fx.Graph())
    for name, value in attributes.items():
        setattr(graph_module, name, value)
    graph_module.graph = graph
    return graph_module


def generate_code(graph_module: Any) -> None:
    graph_module.real_recompile()


def find_verifier(dialect: str) -> Any:
    try:
        return module("torch._export.verifier").load_verifier(dialect)
    except KeyError:
        return None


def assemble_program(graph_module: torch.fx.GraphModule, guards: list[str], **parts: Any) -> Any:
    """An ``ExportedProgram`` of parts that our checks have passed.

    The constructor would generate code and read every example value, so it gets an empty graph.
    """
    empty = torch.fx.Graph()
    empty.output(())
    signature = torch.export.ExportGraphSignature([], [])
    program = torch.export.ExportedProgram({}, empty, signature, {}, {}, [])
    for name, value in {"graph_module": graph_module, "guards_code": guards, **parts}.items():
        if f"_{name}" not in vars(program):
            raise UnsupportedError(
                f"torch {torch.__version__} keeps a program's {name} where this pt2kit does not "
                "expect it. Upgrade pt2kit."
            )
        setattr(program, f"_{name}", value)
    return program


def guards_of(program: Any) -> list[str]:
    return list(program._guards_code)


def node_source(plain: dict[str, Any]) -> Any:
    return torch.fx.traceback.NodeSource._from_dict(plain)


# Symbolic sizes


def sympy_functions() -> ModuleType:
    return module("torch.utils._sympy.functions")


def int_infinity() -> Any:
    return module("torch.utils._sympy.numbers").int_oo


def value_range(low: Any, high: Any) -> Any:
    return module("torch.utils._sympy.value_ranges").ValueRanges(low, high)


def symbolic_shapes() -> Any:
    return module("torch.fx.experimental.symbolic_shapes")


def new_fake_mode() -> Any:
    with _IMPORT_LOCK:  # The first ShapeEnv imports the compiler stack.
        shape_env = symbolic_shapes().ShapeEnv(assume_static_by_default=True)
        return FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env
        )


def declare_symbol(shape_env: Any, symbol: Any, bounds: Any, hint: Any, is_size: bool) -> None:
    shape_env.var_to_range[symbol] = bounds
    place = shape_env._get_sloc() if not shape_env.var_to_range_sloc else None
    shape_env.var_to_range_sloc[symbol] = (
        symbolic_shapes().ValueRangesSLoc(place, place)
        if place
        else next(iter(shape_env.var_to_range_sloc.values()))
    )
    shape_env.var_to_stack[symbol] = module("torch.utils._traceback").CapturedTraceback([])
    if hint is not None:
        hints = getattr(shape_env, "backed_var_to_val", None)
        (shape_env.var_to_val if hints is None else hints)[symbol] = hint
    elif is_size and hasattr(shape_env, "size_like"):
        shape_env.size_like.add(symbol)


def reserve_symbol_numbers(shape_env: Any, backed: set[int], ints: int, floats: int) -> None:
    """Keep later tracing from giving out a name that the program already uses."""
    shape_env.unique_ids.update(backed)
    for name, start in (("unbacked_symint_counter", ints), ("unbacked_symfloat_counter", floats)):
        is_number = isinstance(getattr(shape_env, name), int)
        setattr(shape_env, name, start if is_number else itertools.count(start))


def symbolic_number(shape_env: Any, expr: Any, kind: type, hint: Any) -> Any:
    node = module("torch.fx.experimental.sym_node").SymNode(expr, shape_env, kind, hint)
    return {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind](node)


def traced_exprs(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """Hashable, and taken before replacements, which treat equal ones alike and are slow."""
    try:
        return tuple([n if type(n) is int else n.node._expr for n in numbers])
    except AttributeError:  # A ragged size has no expression.
        return tuple(map(str, numbers))


def assume(shape_env: Any, condition: torch.SymBool) -> None:
    shape_env.guard_or_defer_runtime_assert(condition.node.expr, "")


def keep_guard(shape_env: Any, symbol: Any, text: str) -> None:
    """Have `text` among the guards of any program that torch derives from this one.

    torch prints those from the shape environment, so the text poses as a symbol's source.
    """
    is_method = callable(module("torch._dynamo.source").ConstantSource("").name)
    name = f"({text})"
    source = SimpleNamespace(name=(lambda: name) if is_method else name, is_ephemeral=lambda: False)
    shape_env.var_to_sources[symbol] = [source]
    condition = module("sympy").Eq(symbol, 1, evaluate=False)
    shape_env.guards.append(
        module("torch._guards").ShapeGuard(condition, shape_env._get_sloc(), False)
    )


def bind_unbacked(shape_env: Any, value: Any, pending: set[Any]) -> dict[Any, Any]:
    """Where in `value` each of the `pending` symbols is found. Those found leave the set."""
    find = symbolic_shapes()._free_unbacked_symbols_with_path
    return find(value, (), shape_env=shape_env, pending=pending)


def named_dimensions(shape_env: Any) -> Iterator[tuple[Any, str]]:
    """The size that each ``Dim`` became, and its name."""
    names = shape_env.source_name_to_debug_name
    for symbol, sources in shape_env.var_to_sources.items() if names else ():
        for source in sources:
            text = source.name() if callable(source.name) else source.name
            if text in names:
                yield shape_env.replace(symbol), names[text]
            elif type(source).__name__ == "ConstantSource" and text.isidentifier():
                yield shape_env.replace(symbol), text
