"""Fake tensors and symbolic sizes.

sympy and the compiler stack are imported inside the functions that need them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from pt2kit.compat import IMPORT_LOCK, import_module
from pt2kit.compat.capabilities import needs_private, private_imports, shortcut_for

with private_imports():
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode


@needs_private
def sympy_functions() -> ModuleType:
    return import_module("torch.utils._sympy.functions")


@needs_private
def int_infinity() -> Any:
    return import_module("torch.utils._sympy.numbers").int_oo


@needs_private
def value_range(low: Any, high: Any) -> Any:
    return import_module("torch.utils._sympy.value_ranges").ValueRanges(low, high)


@needs_private
def symbolic_shapes() -> Any:
    return import_module("torch.fx.experimental.symbolic_shapes")


@needs_private
def new_fake_mode() -> Any:
    with IMPORT_LOCK():  # The first ShapeEnv imports the compiler stack.
        shape_env = symbolic_shapes().ShapeEnv(assume_static_by_default=True)
        return FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=shape_env
        )


@needs_private
def new_fake(mode: Any, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return FakeTensor(mode, tensor, device)


@shortcut_for(lambda tensor: tensor.device)
def device_of(tensor: torch.Tensor) -> torch.device:
    """A fake tensor's ``device`` goes through its mode, which is slow."""
    return tensor.fake_device if type(tensor) is FakeTensor else tensor.device


def _no_description(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    return None


@shortcut_for(_no_description)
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


@needs_private
def without_guards(mode: Any) -> Any:
    return mode.shape_env.suppress_guards()


@needs_private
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


@needs_private
def oblivious_sizes(shape_env: Any) -> list[str]:
    """The sizes with example values that tracing did not assume to be 2 or more."""
    hints = getattr(shape_env, "backed_var_to_val", None)
    backed = shape_env.var_to_val if hints is None else hints
    if hasattr(shape_env, "size_like"):
        return sorted(size.name for size in shape_env.size_like if size in backed)
    ranges = shape_env.var_to_range  # Newer releases keep no list, so only the range tells.
    sizes = (size for size in backed if size in ranges and size.is_positive and size.is_integer)
    return sorted(size.name for size in sizes if ranges[size].lower < min(int(backed[size]), 2))


@needs_private
def reserve_symbol_numbers(shape_env: Any, backed: set[int], ints: int, floats: int) -> None:
    """Keep later tracing from giving out a name that the program already uses."""
    shape_env.unique_ids.update(backed)
    for name, start in (("unbacked_symint_counter", ints), ("unbacked_symfloat_counter", floats)):
        is_number = isinstance(getattr(shape_env, name), int)
        setattr(shape_env, name, start if is_number else itertools.count(start))


@needs_private
def symbolic_number(shape_env: Any, expr: Any, kind: type, hint: Any) -> Any:
    node = import_module("torch.fx.experimental.sym_node").SymNode(expr, shape_env, kind, hint)
    return {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind](node)


def traced_exprs(numbers: Sequence[Any]) -> tuple[Any, ...]:
    """Hashable, and taken before replacements, which treat equal ones alike and are slow."""
    try:
        return tuple([n if type(n) is int else n.node._expr for n in numbers])
    except AttributeError:  # A ragged size has no expression.
        return tuple(map(str, numbers))


@needs_private
def assume_true(shape_env: Any, condition: torch.SymBool) -> None:
    """Let the shape environment know a data-dependent condition, as it did while tracing."""
    if not condition.node.has_hint():
        shape_env.guard_or_defer_runtime_assert(condition.node.expr, "")


@needs_private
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


@needs_private
def bind_unbacked(shape_env: Any, value: Any, pending: set[Any]) -> dict[Any, Any]:
    """Where in `value` each of the `pending` symbols is found. Those found leave the set."""
    find = symbolic_shapes()._free_unbacked_symbols_with_path
    return find(value, (), shape_env=shape_env, pending=pending)


@needs_private
def named_dimensions(shape_env: Any) -> list[tuple[Any, str]]:
    """List the size that each ``Dim``, ``ShapeVar`` or ``IntVar`` became, with its name."""
    found = []
    for variable, size in getattr(shape_env, "_spec_symbol_to_compile_symbol", {}).items():
        name = variable.name.rpartition("#")[0]  # A serial number follows it.
        if name != "anon":
            found.append((shape_env.replace(size), name))
    names = shape_env.source_name_to_debug_name
    if not names:
        return found
    for symbol, sources in shape_env.var_to_sources.items():
        for source in sources:
            text = source.name() if callable(source.name) else source.name
            if text in names:
                found.append((shape_env.replace(symbol), names[text]))
            elif type(source).__name__ == "ConstantSource" and text.isidentifier():
                found.append((shape_env.replace(symbol), text))
    return found


def example_of(value: Any) -> Any:
    """The number that a symbol was traced with, without the guard that ``int`` would add."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.hint if is_symbolic else value
