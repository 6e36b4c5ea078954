"""Which operators and functions a program may name, and which of them need trust."""

from __future__ import annotations

import re
import string
from itertools import takewhile
from typing import Final

from pt2kit.checks.context import Context
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema.arguments import HIGHER_ORDER
from pt2kit.schema.program import POSITIONAL, Argument, NamedArgument, Node
from pt2kit.syntax.escaping import is_field, is_identifier


def _named(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


_MATH = "sqrt cos cosh sin sinh tan tanh asin acos atan log2"
#: The plain functions that torch's own passes put in a graph.
FUNCTIONS: Final = frozenset(
    [
        *_named("_operator.", "add sub mul truediv floordiv mod pow neg pos abs getitem"),
        *_named("_operator.", "eq ne lt le gt ge and_ or_ xor not_ invert lshift rshift"),
        *_named("math.", "ceil floor trunc"),
        *_named("builtins.", "round abs min max"),
        *_named("torch.sym_", "int float ite max min not sum sqrt"),
        *_named("torch._sym_", _MATH),
        *_named("torch.amp.autocast_mode.", "_enter_autocast _exit_autocast"),
        *_named("torch.", "_C._set_grad_enabled autograd.grad_mode.set_grad_enabled"),
        "torch.fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless",
        *_named(
            "torch._functorch.predispatch.",
            """_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting
            lazy_load_decompositions _make_dual _unpack_dual _jvp_increment_nesting
            _jvp_decrement_nesting _unwrap_for_grad _wrap_for_grad _enter_dual_level
            _exit_dual_level _grad_increment_nesting _grad_decrement_nesting""",
        ),
    ]
)
#: torch's higher-order operators that run only the subgraphs and operators they are given.
SAFE_HIGHER_ORDER: Final = frozenset(
    _named(
        HIGHER_ORDER,
        """associative_scan auto_functionalized auto_functionalized_v2 autograd_function_apply
        call_torchbind cond flat_apply flex_attention flex_attention_backward flex_gemm
        foreach_map hints_wrapper invoke_quant invoke_quant_packed invoke_quant_simple
        invoke_subgraph map_impl out_dtype print run_and_save_rng_state run_const_graph
        run_with_rng_state graphsafe_run_with_rng_state scan strict_mode switch
        tag_activation_checkpoint while_loop while_loop_stack_output with_effects wrap
        wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled""",
    )
)
#: Not in the dispatcher, where TorchScript's builtins (such as ``aten::save``) are not either.
SAFE_BUILTINS: Final = frozenset(
    [
        *_named("prim::", "device layout dtype"),
        *_named(
            "aten::", "size stride dim numel storage_offset is_contiguous is_strides_like_format"
        ),
        *_named("aten::", "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous"),
        "aten::is_non_overlapping_and_dense",
    ]
)

_FILES, _NETWORK, _NATIVE = "reads or writes files", "uses the network", "runs code given by name"
#: By operator, or by namespace with its colons.
NEEDS_TRUST: Final = {
    **dict.fromkeys(("aten::from_file", "aten::save", "debugprims::"), _FILES),
    **dict.fromkeys(_named("prim::rpc_", "async sync remote"), _NETWORK),
    **dict.fromkeys(
        _named("", "c10d:: _c10d_functional:: c10d_functional:: _c10d_functional_autograd::"),
        _NETWORK,
    ),
    **dict.fromkeys(("symm_mem::", "_dtensor::"), _NETWORK),
    **dict.fromkeys(
        _named(
            "higher_order::",
            """inline_asm_elementwise aoti_call_delegate
            triton_kernel_wrapper_functional triton_kernel_wrapper_mutation
            inductor_compiled_code invoke_leaf_function""",
        ),
        _NATIVE,
    ),
    "inductor::": "handles raw memory",
    **dict.fromkeys(("aten::manual_seed", "cuda::"), "changes the state of the process"),
    "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch": "imports a module",
}

#: The namespaces that libtorch's own C++ code defines.
_LIBTORCH: Final = frozenset(
    _named(
        "",
        """aten prim higher_order quantized _quantized quantization sparse onednn mkl mkldnn
        mkldnn_prepacked prepacked profiler static_runtime inductor symm_mem c10d _c10d_functional
        _c10d_functional_autograd _dtensor""",
    )
)

_OPERATOR: Final = re.compile(r"torch\.ops\.(?!__)(\w+)\.(\w+)(?:\.(?!__)(\w+))?", re.ASCII)
_EXTENSION: Final = re.compile(r"#[^:]+:[^:]+")
_WITH_EFFECTS, _PRINT, _TORCHBIND = _named(HIGHER_ORDER, "with_effects print call_torchbind")
_INNER_TENSOR: Final = "torch.ops.export.access_subclass_inner_tensor."
#: These look up attributes that a string argument names.
_READ_NAMES: Final = (_PRINT, _TORCHBIND, _INNER_TENSOR)
_TORCHBIND_DUNDERS: Final = ("__len__", "__getitem__", "__setitem__", "__contains__", "__call__")


def split_operator(target: str) -> tuple[str, str, str | None] | None:
    """The namespace, name and overload of a ``torch.ops`` target."""
    match = _OPERATOR.fullmatch(target)
    return None if match is None else (match[1], match[2], match[3])


def trust_name(target: str) -> str:
    """The name by which ``trust`` allows a target, such as ``aten::from_file``."""
    parts = split_operator(target)
    return target if parts is None else f"{parts[0]}::{parts[1]}"


def in_libtorch(target: str) -> bool:
    """Tell whether a target needs no operator from outside libtorch, as a plain function."""
    parts = split_operator(target)
    return parts is None or parts[0] in _LIBTORCH or trust_name(target) in SAFE_BUILTINS


def refuse_executorch(target: str, where: str) -> None:
    if target.startswith("executorch."):
        problem = "is an operator of ExecuTorch's Edge dialect"
    elif target == f"{HIGHER_ORDER}executorch_call_delegate":
        problem = "calls a module that ExecuTorch has lowered"
    else:
        return
    raise UnsupportedError(
        f"{where}: {problem}, which pt2kit does not support.",
        "Save and load such a program with executorch.exir. An archive can hold the program from "
        "before to_edge, and a .pte file among its executorch_files.",
    )


def check_target(context: Context, target: str, place: str) -> None:
    context.usage.targets[target] = place
    refuse_executorch(target, context.where(place))
    name, parts = trust_name(target), split_operator(target)
    reason = NEEDS_TRUST.get(name) or (parts and NEEDS_TRUST.get(f"{parts[0]}::"))
    if reason:
        context.require_trust(name, reason, place)
    elif parts is None and target not in FUNCTIONS and not _EXTENSION.fullmatch(target):
        if context.is_saving:
            raise UnsupportedError(
                f"{context.where(place)}: {quote(target)} is not an operator.",
                "Wrap it with torch.library.custom_op, or give its type to "
                "pt2kit.register_extension.",
            )
        if dialects := set(context.model.program.verifiers) - {"ATEN", "TRAINING"}:
            raise UnsupportedError(
                f"{context.where(place)}: {quote(target)} is no operator of torch's, and pt2kit "
                f"does not know those of the dialect {quote(min(dialects))}.",
                "Load the file with the package that wrote it.",
            )
        if not target.startswith(("torch.", "_operator.", "math.")):
            context.fail(place, f"{quote(target)} is not an operator")
        context.unknown(place, f"the function {quote(target)}")
    if parts is not None and (parts[0] == "higher_order") != (parts[2] is None):
        context.fail(place, f"{quote(target)} does not name one overload of an operator")


def check_call(context: Context, node: Node, place: str) -> None:
    """For a target with no schema to hold its keywords against, and for names inside strings."""
    for named in node.inputs:
        if named.name and named.kind != POSITIONAL and not node.target.startswith("#"):
            has_schema = node.target.count(".") == 4 and node.target.startswith("torch.ops.")
            if not (named.name.isidentifier() if has_schema else is_identifier(named.name)):
                context.fail(place, f"{quote(named.name)} cannot name an argument")
    target, inputs = node.target, node.inputs
    if target == _WITH_EFFECTS and (operator := _effectful_operator(node)) is not None:
        target, inputs = operator.get("as_operator", ""), inputs[2:]
    if not target.startswith(_READ_NAMES):
        return
    strings = [named.arg.get("as_string") for named in takewhile(_is_positional, inputs)]
    if target == _TORCHBIND:
        if len(strings) < 2 or not (is_field(strings[1]) or strings[1] in _TORCHBIND_DUNDERS):
            context.fail(place, "call_torchbind needs an object and the name of its method")
    elif target == _PRINT and not (strings and _is_plain_format(strings[0])):
        context.fail(place, "print takes a format whose fields are plain names or numbers")
    elif target.startswith(_INNER_TENSOR):
        given = {named.name: named.arg.get("as_string") for named in inputs}
        if not is_field(given.get("attr")):
            context.fail(place, "an inner tensor must be named by an identifier")


def check_operator_argument(context: Context, arg: Argument, user: Node | None, place: str) -> None:
    target = arg["as_operator"]
    check_target(context, target, place)
    is_followed = user and user.target == _WITH_EFFECTS and _effectful_operator(user) is arg
    if target.startswith(_READ_NAMES) and not is_followed:
        context.fail(place, f"{quote(target)} is passed on, so its strings cannot be checked")


def _effectful_operator(node: Node) -> Argument | None:
    """The second of ``with_effects(token, operator, *args)``."""
    first = list(takewhile(_is_positional, node.inputs[:2]))
    return first[1].arg if len(first) == 2 else None


def _is_positional(named: NamedArgument) -> bool:
    return not named.name or named.kind == POSITIONAL


def _is_plain_format(text: str | None) -> bool:
    """A field such as ``{0.attribute}`` would walk the objects that it is given."""
    if text is None:
        return False
    try:
        fields = [(name or "", spec or "") for _, name, spec, _ in string.Formatter().parse(text)]
    except ValueError:
        return False
    return all(re.fullmatch(r"\w*", name) and "{" not in spec for name, spec in fields)
