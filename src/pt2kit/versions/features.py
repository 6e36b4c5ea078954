"""The first release whose own loader reads each feature of a program."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, NamedTuple

from pt2kit.errors import Remedy, UnsupportedError
from pt2kit.schema.arguments import HIGHER_ORDER
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.manifest import Feature
from pt2kit.schema.model import Usage
from pt2kit.versions.releases import OLDEST_TARGET, Release, Version

ALWAYS: Final = OLDEST_TARGET.number
NEVER: Final = (999, 0)


def _by_name(prefix: str, rows: dict[Version, str]) -> dict[str, Version]:
    return {prefix + name: since for since, names in rows.items() for name in names.split()}


#: Variants that are not listed are read by every target.
_VARIANTS: Final = _by_name(
    "",
    {
        (2, 9): "as_complex parameter_mutation",
        (2, 10): "as_int_lists as_string_to_argument",
        (2, 11): "as_nested_tensors",
        (2, 12): "as_float_lists",
        NEVER: "as_list as_tuple as_dict as_slice as_value as_node as_object as_named_constant",
    },
)
_DTYPES: Final[dict[int | str, Version]] = {
    **dict.fromkeys((*range(1, 14), 28), ALWAYS),
    **dict.fromkeys((29, 30), (2, 7)),
    **dict.fromkeys((31, 32), (2, 9)),
    **dict.fromkeys((33, 34, 35), (2, 12)),
}
#: A Python function must both resolve in the deserializer and pass the verifier.
#: `downgrade` respells `and_`, `or_` and `trunc` for the oldest targets.
_FUNCTIONS: Final = {
    **_by_name(
        "_operator.",
        {
            ALWAYS: "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_",
            (2, 11): "lshift rshift",
            (2, 13): "abs not_ getitem",
        },
    ),
    **_by_name("math.", {ALWAYS: "trunc", (2, 13): "floor ceil"}),
    **_by_name(
        "torch.",
        {
            ALWAYS: "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sqrt _sym_sqrt",
            (2, 13): """
                sym_sum _C._set_grad_enabled autograd.grad_mode.set_grad_enabled
                amp.autocast_mode._enter_autocast amp.autocast_mode._exit_autocast
                fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless
                export.custom_ops._call_custom_autograd_function_in_pre_dispatch
            """,
        },
    ),
    **_by_name(
        "torch._functorch.predispatch.",
        {
            (2, 13): """
                _add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting
                lazy_load_decompositions _make_dual _unpack_dual _jvp_increment_nesting
                _jvp_decrement_nesting _unwrap_for_grad _enter_dual_level _exit_dual_level
            """
        },
    ),
}
#: Those that are not listed are in every target, or belong to the application.
#: 2.6 has `while_loop` and `associative_scan`, but cannot run one that it loaded.
_HIGHER_ORDER: Final = _by_name(
    HIGHER_ORDER,
    {
        (2, 7): """
            while_loop associative_scan aoti_call_delegate flat_apply foreach_map
            graphsafe_run_with_rng_state invoke_quant invoke_quant_packed
        """,
        (2, 8): "dynamo_bypassing_wrapper",
        (2, 9): "while_loop_stack_output",
        (2, 10): "inductor_compiled_code local_map_hop print",
        (2, 11): "invoke_leaf_function",
        (2, 12): "inline_asm_elementwise run_dtensor_rng_op",
        (2, 13): "register_hook",
        (2, 14): "flex_gemm switch",
    },
)
#: 2.6 knows these operators only once something has imported their module.
_DEFINED_IN: Final = {
    "wrap": "wrap wrap_with_autocast wrap_with_set_grad_enabled tag_activation_checkpoint",
    "map": "map_impl",
    "auto_functionalize": "auto_functionalized auto_functionalized_v2",
    "run_const_graph": "run_const_graph",
    "executorch_call_delegate": "executorch_call_delegate",
}
#: Every release writes these in a size, and none can evaluate what it reads back.
_UNREAD_IN_SIZES: Final = ("OpaqueUnaryFn_", "BitwiseFn_")


def _target_since(target: str) -> Version:
    if target.startswith(("torch.ops.", "#")):
        return _HIGHER_ORDER.get(target, ALWAYS)
    return _FUNCTIONS.get(target, NEVER)


def needed_imports(release: Release, targets: Iterable[str]) -> list[str]:
    """The modules that `release` must import before it can resolve these node targets."""
    used = set(targets) if release.number < (2, 7) else set()
    return [
        f"torch._higher_order_ops.{module}"
        for module, names in _DEFINED_IN.items()
        if any(HIGHER_ORDER + name in used for name in names.split())
    ]


def gaps(release: Release, usage: Usage) -> dict[Feature, Gap]:
    """What `release` cannot read even after a downgrade.

    ATen operators are not judged here: `downgrade` does that, from a larger table.
    """
    found: dict[Feature, Gap] = {}
    for key, place in sorted(usage.variants.items()):
        code = "argument_kind" if key.startswith("as_") else "output_kind"
        found[Feature(code, key.removeprefix("as_"))] = Gap(place, _VARIANTS.get(key, ALWAYS))
    for dtype, place in sorted(usage.dtypes.items(), key=str):
        found[Feature("dtype", DTYPE_BY_CODE[dtype].name)] = Gap(place, _DTYPES.get(dtype, NEVER))
    for target, place in sorted(usage.targets.items()):
        code = "operator" if target.startswith(HIGHER_ORDER) else "function"
        found[Feature(code, target.removeprefix("torch.ops."))] = Gap(place, _target_since(target))
    for function, place in sorted(usage.functions.items()):
        if function.startswith(_UNREAD_IN_SIZES):
            found[Feature("size_function", function)] = Gap(place)
    return {feature: gap for feature, gap in found.items() if gap.since > release.number}


def refusal(problem: str, *since: Version) -> UnsupportedError:
    """For a target that is too old. `since` has the first release for each thing that it lacks."""
    if max(since) == NEVER:
        return UnsupportedError(problem, "Change the model to avoid it, or save without a target.")
    template = "Pass {target} or later, or change the model to avoid it."
    return UnsupportedError(problem, Remedy(template, target="{}.{}".format(*max(since))))


class Gap(NamedTuple):
    """A use of something that a release cannot read."""

    place: str
    since: Version = NEVER  #: The first release that can.
