"""Names and text that torch pastes, unescaped, into the Python source that it generates."""

from __future__ import annotations

import keyword
import re
import unicodedata
from typing import Final

#: Generated functions refer to these, so a parameter must not hide them.
_GENERATED_NAMES: Final = frozenset({"self", "torch", "pytree", "fx_pytree"})
_NOT_VARIABLES: Final = _GENERATED_NAMES.union(keyword.kwlist, ["__debug__"])
#: A submodule or weight by such a name would replace part of its module, or the graph would be
#: handed that part in its place. The first set is what a ``GraphModule`` adds to a ``Module``.
_ROOT_INTERNALS: Final = frozenset(
    """graph code meta recompile range_constraints validate_inputs add_submodule delete_submodule
    delete_all_unused_submodules force_recompile from_graphmodule print_readable real_recompile
    to_folder _boxed_call _deepcopy_init _lazy_forward _lineno_map _needs_recompile
    _prologue_start _real_recompile _recompile_submodules _register_create_node_hook
    _register_deepcopy_hook _register_erase_node_hook _register_replace_node_hook
    _set_replace_hook _unregister_create_node_hook _unregister_deepcopy_hook
    _unregister_erase_node_hook _unregister_replace_node_hook
    """.split()  # noqa: SIM905
)
#: Without the casts (``half``, ``type`` and so on): they are harmless, and constants bear them.
_MODULE_INTERNALS: Final = frozenset(
    """T_destination add_module apply buffers call_super_init children compile dump_patches eval
    extra_repr forward get_buffer get_extra_state get_parameter get_submodule load_state_dict
    modules named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training zero_grad
    cpu cuda ipu mtia xpu _apply _backward_hooks _backward_pre_hooks _buffers _call_impl
    _compiled_call_impl _forward_hooks _forward_hooks_always_called _forward_hooks_with_kwargs
    _forward_pre_hooks _forward_pre_hooks_with_kwargs _get_backward_hooks
    _get_backward_pre_hooks _get_name _is_full_backward_hook _load_from_state_dict
    _load_state_dict_post_hooks _load_state_dict_pre_hooks _maybe_warn_non_full_backward_hook
    _modules _named_members _non_persistent_buffers_set _parameters
    _register_load_state_dict_pre_hook _register_state_dict_hook _replicate_for_data_parallel
    _save_to_state_dict _slow_forward _state_dict_hooks _state_dict_pre_hooks _version
    _wrapped_call_impl _graph _code _guards_fn _in_spec _out_spec _wrapped_call _replace_hooks
    _create_node_hooks _erase_node_hooks _deepcopy_hooks _tracer_cls _tracer_extras
    """.split()  # noqa: SIM905
)
_TAKEN: Final = _MODULE_INTERNALS.union(keyword.kwlist)
_PLAIN_TEXT: Final = re.compile(r"[\w .,:/-]*")
_ORDINARY_PATH: Final = re.compile(r"(?!__)[A-Za-z0-9_]+(\.(?!__)[A-Za-z0-9_]+)*")
#: torch names the second call of a module ``name@1``, which must follow a change of ``name``.
_LATER_CALL: Final = r"([^@]+)(@[0-9]+)"
_GUARDS_MODULE: Final = re.compile(r"_guards_fn(@[0-9]+)?")
_BREAKS_OUT_OF_PATH: Final = r'["\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]'


def is_identifier(name: str) -> bool:
    """Whether Python reads `name` as a variable of exactly that name."""
    return (
        name.isidentifier()
        and not keyword.iskeyword(name)
        and name != "__debug__"
        and (name.isascii() or unicodedata.is_normalized("NFKC", name))
    )


def is_variable(name: str) -> bool:
    """Whether `name` can be a parameter of a generated function."""
    if name.isascii():  # Once for every node, so the common case is spelled out.
        return name.isidentifier() and name not in _NOT_VARIABLES
    return is_identifier(name)


def is_field(name: object) -> bool:
    """Whether `name` can be a field of a container type."""
    return isinstance(name, str) and is_identifier(name) and not name.startswith("__")


def safe_path(path: str) -> str:
    """`path`, a dotted module or weight name, changed only where it could act as code.

    Spaces, dashes, apostrophes and accents stay. A double quote, a backslash or a control
    character becomes ``_x22_`` and so on; a keyword or a reserved name gains a final ``_``.
    """
    segments = path.split(".")
    is_ordinary = (
        _ORDINARY_PATH.fullmatch(path)
        and segments[0] not in _ROOT_INTERNALS
        and _TAKEN.isdisjoint(segments)
    )
    if is_ordinary or not path:
        return path
    return ".".join(_safe_segment(part, is_root=not index) for index, part in enumerate(segments))


def safe_module_path(path: str) -> str:
    """`safe_path`, but for the module that torch itself adds to a program that it exports again."""
    owner, dot, name = path.rpartition(".")
    return f"{safe_path(owner)}{dot}{name}" if _GUARDS_MODULE.fullmatch(name) else safe_path(path)


def _safe_segment(segment: str, is_root: bool) -> str:
    if call := re.fullmatch(_LATER_CALL, segment):
        return _safe_segment(call[1], is_root) + call[2]
    text = re.sub(_BREAKS_OUT_OF_PATH, lambda match: f"_x{ord(match[0]):02x}_", segment)
    if text.isidentifier():
        text = unicodedata.normalize("NFKC", text)
    if text.startswith("__") and text.endswith("__"):
        return f"x{text}"
    is_taken = not text or text in _TAKEN or (is_root and text in _ROOT_INTERNALS)
    return f"{text}_" if is_taken else text


def is_plain_text(text: str) -> bool:
    """Whether `text` could neither leave quotes nor, outside them, call anything."""
    return _PLAIN_TEXT.fullmatch(text) is not None


def needs_escape(text: str) -> bool:
    return not text.isprintable() or any(character in text for character in "'\"\\")


def _inside_quotes(text: str) -> str:
    # torch prints a guard again inside a double-quoted message, so even an escaped quote
    # would break out. A call of chr() survives both.
    return "".join(f"' + chr({ord(c)}) + '" if needs_escape(c) else c for c in text)


class InertText(str):
    """A string that stays one value where torch pastes it into a guard, quotes and all."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"'{_inside_quotes(self)}'"

    def __format__(self, spec: str) -> str:
        return format(_inside_quotes(self), spec)


def inert(value: object) -> object:
    """A constant input or a dict key, with each string in it safe to paste."""
    if type(value) is tuple:
        return tuple(map(inert, value))
    return InertText(value) if type(value) is str and needs_escape(value) else value
