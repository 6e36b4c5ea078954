"""Hooks for the calls to which torch's own module would give a wrong answer without a word."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch
from torch import fx

from pt2kit.checks import Checked, Input
from pt2kit.compat.capabilities import TorchChangedError
from pt2kit.compat.pytrees import flat_inputs, input_tree, pytree
from pt2kit.compat.tracing_state import is_traced
from pt2kit.compat.unlifting import ModuleHook, spare_hooks, wrap_conversions
from pt2kit.errors import InputError, UnsupportedError
from pt2kit.objects.blank_weights import BlankWeights, marking_unset
from pt2kit.objects.devices import torch_dtype
from pt2kit.objects.input_dtypes import DtypeChecker, weight_of_each_dtype
from pt2kit.objects.input_layouts import InputLayouts
from pt2kit.objects.preconditions import preconditions_of
from pt2kit.objects.same_inputs import require_same_inputs
from pt2kit.plans.default_dtype import DefaultUse
from pt2kit.schema.arguments import label_of_node
from pt2kit.schema.dtypes import DTYPE_BY_CODE
from pt2kit.schema.program import TensorMeta
from pt2kit.syntax.escaping import safe_path

#: The attribute by which a copy of an input leads to the call that it was made for.
_CALL: Final = "_pt2kit_call"


class CallGuard(ModuleHook):
    """Does for ``module()`` what a `ProgramModule` does about a call's tensors and ranks."""

    def __init__(
        self,
        checked: Checked,
        operators: Mapping[str, Any],
        blanks: BlankWeights | None,
        default_use: DefaultUse | None,
    ) -> None:
        """`default_use` is a node that takes the default dtype, if the graph has one."""
        self._checked = checked
        self._blanks = blanks
        self._preconditions = preconditions_of(checked)
        self._default_use = default_use
        self._dtypes = DtypeChecker(checked)
        self._layouts = InputLayouts(checked, operators)
        #: ``to(dtype)`` casts all the weights of a dtype, so one stands for the others.
        self._cast_weights = weight_of_each_dtype(checked)
        #: torch then checks ranks, but not once `decode_samples` has made placeholders.
        self._checks_ranks = checked.model.samples is None

    def install(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        """Add the hooks. `examples` are the inputs' values, or None where they are unread."""
        with contextlib.suppress(TorchChangedError):  # `unlift` has warned of it.
            spare_hooks(self._require_preconditions, self._before, self._after)
            spare_hooks(_BlankWatch._before, _BlankWatch._after)
        if self._preconditions is not None:  # The groups may be made later, or in another process.
            module.register_forward_pre_hook(self._require_preconditions, with_kwargs=True)
        if self._blanks is not None:
            _BlankWatch(self._blanks).install(module)
        stored = self._checked.user_inputs
        if len(examples) == len(stored) and all(map(_is_as_stored, examples, stored)):
            module.register_forward_pre_hook(self._before, with_kwargs=True)
            module.register_forward_hook(self._after, with_kwargs=True)

    def _require_preconditions(self, module: Any, args: Any, kwargs: Any) -> None:
        if self._preconditions is not None and not is_traced():
            inputs = pytree.tree_leaves((args, kwargs))
            self._preconditions(lambda: [*module.parameters(), *module.buffers(), *inputs])

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_traced() or not module.validate_inputs:
            return None
        self._check_default_dtype()
        for dtype, name in self._cast_weights.items():
            self._dtypes.check_weight(name, getattr(_weight(module, name), "dtype", dtype))
        leaves = flat_inputs(module, args, kwargs)
        if not self._dtypes.has_tensors(leaves):
            return None  # The module's own guards say what is wrong.
        if self._checks_ranks:
            _check_ranks(self._checked, leaves)
        self._dtypes.check_inputs(leaves)
        require_same_inputs(self._checked, leaves)
        conformed = self._layouts.conformed(leaves)
        if conformed is leaves:
            return None
        copy = next(new for new, old in zip(conformed, leaves, strict=True) if new is not old)
        setattr(copy, _CALL, leaves)
        return input_tree(module).unflatten(conformed)

    def _after(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Any:
        if not self._layouts.has_writes_to_pass_on or is_traced():
            return None
        conformed = flat_inputs(module, args, kwargs)
        for copy in conformed:
            if isinstance(copy, torch.Tensor) and _CALL in vars(copy):
                results, spec = pytree.tree_flatten(result)
                leaves = vars(copy).pop(_CALL)
                return spec.unflatten(self._layouts.write_back(leaves, conformed, results))
        return None

    def _check_default_dtype(self) -> None:
        use = self._default_use
        if use is not None and torch.get_default_dtype() != torch_dtype(use.default):
            raise UnsupportedError(
                f"{self._checked.model.where}: {label_of_node(use.node)} was exported under the "
                f"default dtype {use.default.name}, which has changed since it was loaded.",
                "Load it again, or use pt2kit.load_module, which does not depend on the default.",
            )


class _BlankWatch(ModuleHook):
    """Watches one module's blank weights until a call has seen them all with values."""

    def __init__(self, blanks: BlankWeights) -> None:
        self._blanks = blanks
        self._names = blanks.names

    def install(self, module: fx.GraphModule) -> None:
        wrap_conversions(module, marking_unset)
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after)

    def _before(self, module: fx.GraphModule, args: Any) -> None:
        if self._names and not is_traced():
            self._names = self._blanks.still_blank(self._weights(module))

    def _after(self, module: fx.GraphModule, args: Any, result: Any) -> None:
        if self._names and not is_traced():
            self._blanks.check(self._weights(module), pytree.tree_leaves(result))

    def _weights(self, module: fx.GraphModule) -> dict[str, Any]:
        return {name: _weight(module, name) for name in self._names}


def _check_ranks(checked: Checked, leaves: Sequence[Any]) -> None:
    for given, leaf in zip(checked.user_inputs, leaves, strict=True):
        meta = given.description
        if isinstance(meta, TensorMeta) and leaf.dim() != len(meta.sizes):
            raise InputError(
                f"{given.label} must have {len(meta.sizes)} dimensions, not {leaf.dim()}.",
                "Reshape it, or export the model for such inputs.",
            )


def _weight(module: fx.GraphModule, name: str) -> Any:
    """Get a weight, or None if a pass has taken it out."""
    try:
        return operator.attrgetter(safe_path(name))(module)
    except AttributeError:
        return None


def _is_as_stored(example: Any, given: Input) -> bool:
    """Whether an input is still the one that the archive describes, which a pass may change."""
    meta = given.description
    if not isinstance(example, torch.Tensor) or not isinstance(meta, TensorMeta):
        return True
    is_same_dtype = example.dtype == torch_dtype(DTYPE_BY_CODE[meta.dtype])
    return is_same_dtype and example.dim() == len(meta.sizes)
