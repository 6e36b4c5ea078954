"""FX graphs, exported programs, fake tensors and symbolic sizes.

sympy and the compiler stack are imported inside the functions that need them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

from pt2kit.compat import IMPORT_LOCK, import_module
from pt2kit.errors import UnsupportedError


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
    graph_module = import_module("torch.fx._lazy_graph_module")._LazyGraphModule(
        {}, torch.fx.Graph()
    )
    for name, value in attributes.items():
        setattr(graph_module, name, value)
    graph_module.graph = graph
    type(graph_module).__deepcopy__ = _deepcopy_with_code  # Each has a class of its own.
    return graph_module


def _deepcopy_with_code(graph_module: Any, memo: dict[int, Any]) -> Any:
    """Copying fills the metadata, which would add the code to the dict that is being copied."""
    generate_code(graph_module)
    return torch.fx.GraphModule.__deepcopy__(graph_module, memo)


def generate_code(graph_module: Any) -> None:
    if hasattr(graph_module, "real_recompile"):  # Any other kind has its code already.
        graph_module.real_recompile()


def find_verifier(dialect: str) -> Any:
    try:
        return import_module("torch._export.verifier").load_verifier(dialect)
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
                "expect it.",
                "Upgrade pt2kit.",
            )
        setattr(program, f"_{name}", value)
    return program


def guards_of(program: Any) -> list[str]:
    return list(program._guards_code)


def node_source(plain: dict[str, Any]) -> Any:
    return torch.fx.traceback.NodeSource._from_dict(plain)


def sympy_functions() -> ModuleType:
    return import_module("torch.utils._sympy.functions")


def int_infinity() -> Any:
    return import_module("torch.utils._sympy.numbers").int_oo


def value_range(low: Any, high: Any) -> Any:
    return import_module("torch.utils._sympy.value_ranges").ValueRanges(low, high)


def symbolic_shapes() -> Any:
    return import_module("torch.fx.experimental.symbolic_shapes")


def new_fake_mode() -> Any:
    with IMPORT_LOCK():  # The first ShapeEnv imports the compiler stack.
        shape_env = symbolic_shapes().ShapeEnv(assume_static_by_default=True)
        return FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env
        )


def new_fake(mode: Any, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return FakeTensor(mode, tensor, device)


def device_of(tensor: torch.Tensor) -> torch.device:
    """A fake tensor's ``device`` goes through its mode, which is slow."""
    return tensor.fake_device if type(tensor) is FakeTensor else tensor.device


def static_description(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """A key that is quick to make and to hash, for a dense fake tensor with no symbolic size."""
    is_plain = type(tensor) is FakeTensor and not tensor._has_symbolic_sizes_strides
    if not is_plain or tensor.layout is not torch.strided:
        return None
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return geometry, tensor.dtype, tensor.fake_device, tensor.requires_grad


def symbolic_parts(number: Any) -> tuple[Any, Any, Any]:
    """The expression, example value and shape environment of a symbolic number."""
    if not hasattr(number.node, "expr"):
        raise TypeError(f"the ragged size {number} belongs to one tensor in this process")
    return number.node.expr, number.node.hint, number.node.shape_env


def without_guards(mode: Any) -> Any:
    return mode.shape_env.suppress_guards()


def declare_symbol(shape_env: Any, symbol: Any, bounds: Any, hint: Any, is_size: bool) -> None:
    shape_env.var_to_range[symbol] = bounds
    place = shape_env._get_sloc() if not shape_env.var_to_range_sloc else None
    shape_env.var_to_range_sloc[symbol] = (
        symbolic_shapes().ValueRangesSLoc(place, place)
        if place
        else next(iter(shape_env.var_to_range_sloc.values()))
    )
    shape_env.var_to_stack[symbol] = import_module("torch.utils._traceback").CapturedTraceback([])
    if hint is not None:
        hints = getattr(shape_env, "backed_var_to_val", None)
        (shape_env.var_to_val if hints is None else hints)[symbol] = hint
    if is_size and hasattr(shape_env, "size_like"):
        shape_env.size_like.add(symbol)


def oblivious_sizes(shape_env: Any) -> list[str]:
    """The sizes with example values that tracing did not assume to be 2 or more."""
    hints = getattr(shape_env, "backed_var_to_val", None)
    backed = shape_env.var_to_val if hints is None else hints
    if hasattr(shape_env, "size_like"):
        return sorted(size.name for size in shape_env.size_like if size in backed)
    ranges = shape_env.var_to_range  # Newer releases keep no list, so only the range tells.
    sizes = (size for size in backed if size in ranges and size.is_positive and size.is_integer)
    return sorted(size.name for size in sizes if ranges[size].lower < min(int(backed[size]), 2))


def reserve_symbol_numbers(shape_env: Any, backed: set[int], ints: int, floats: int) -> None:
    """Keep later tracing from giving out a name that the program already uses."""
    shape_env.unique_ids.update(backed)
    for name, start in (("unbacked_symint_counter", ints), ("unbacked_symfloat_counter", floats)):
        is_number = isinstance(getattr(shape_env, name), int)
        setattr(shape_env, name, start if is_number else itertools.count(start))


def symbolic_number(shape_env: Any, expr: Any, kind: type, hint: Any) -> Any:
    node = import_module("torch.fx.experimental.sym_node").SymNode(expr, shape_env, kind, hint)
    return {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind](node)


def traced_exprs(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """Hashable, and taken before replacements, which treat equal ones alike and are slow."""
    try:
        return tuple([n if type(n) is int else n.node._expr for n in numbers])
    except AttributeError:  # A ragged size has no expression.
        return tuple(map(str, numbers))


def assume_true(shape_env: Any, condition: torch.SymBool) -> None:
    """Let the shape environment know a data-dependent condition, as it did while tracing."""
    if not condition.node.has_hint():
        shape_env.guard_or_defer_runtime_assert(condition.node.expr, "")


def keep_guard(shape_env: Any, symbol: Any, text: str) -> None:
    """Have `text` among the guards of any program that torch derives from this one.

    torch prints those from the shape environment, so the text poses as a symbol's source.
    """
    is_method = callable(import_module("torch._dynamo.source").ConstantSource("").name)
    name = f"({text})"
    source = SimpleNamespace(name=(lambda: name) if is_method else name, is_ephemeral=lambda: False)
    shape_env.var_to_sources[symbol] = [source]
    condition = import_module("sympy").Eq(symbol, 1, evaluate=False)
    shape_env.guards.append(
        import_module("torch._guards").ShapeGuard(condition, shape_env._get_sloc(), False)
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


def example_of(value: Any) -> Any:
    """The number that a symbol was traced with, without the guard that ``int`` would add."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.hint if is_symbolic else value
