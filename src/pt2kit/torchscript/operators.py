"""The steps of a script that have no blocks: which function each one stands for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Final

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import fail_unless_same_dtype, memory_of, schema_of, version_of
from pt2kit.compat.tracing import symbolic_shapes
from pt2kit.errors import quote
from pt2kit.torchscript import builtins
from pt2kit.torchscript.aliases import by_memory
from pt2kit.torchscript.graphs import ScriptStep
from pt2kit.torchscript.short_sizes import require_traced_sizes
from pt2kit.torchscript.slots import Rows
from pt2kit.torchscript.stand_ins import stand_ins
from pt2kit.torchscript.tracer import (
    SYMBOLIC,
    Tracer,
    Untraceable,
    both,
    boxed,
    decided,
    either,
    unboxed,
)

#: A traced file computes sizes with these, on tensors that have no dimensions.
_OF_SIZES: Final[dict[str, Any]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, mode=None: (
        a // b if mode == "floor" else torch.sym_int(a / b) if mode == "trunc" else None
    ),
}
_TESTS: Final = {"eq", "ne", "lt", "le", "gt", "ge", "Bool", "__contains__"}
_OF_NESTED: Final = {
    "_nested_tensor_from_mask_left_aligned",
    "_nested_tensor_from_mask",
    "_transformer_encoder_layer_fwd",
    "to_padded_tensor",
}
#: The ``mask_type`` of a mask of keys.
_PADDING_MASK: Final = 1
#: The strides of the argument decide which these give.
_VIEW_OR_COPY: Final = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_UNBOXING: Final = {"Int", "IntImplicit", "ScalarImplicit", "item"}


class ScriptOperators:
    """Calls them for one trace. `is_trainable` tells whether any weight needs a gradient."""

    def __init__(self, tracer: Tracer, is_trainable: bool) -> None:
        self._is_trainable = is_trainable
        self._padding: torch.Tensor | None = None
        self._tracer = tracer
        #: By ``id``, each tensor that is known to hold one integer, its version and the integer.
        self._integers: dict[int, tuple[torch.Tensor, int, Any]] = {}
        self.is_grad_enabled = True

    def know_integer(self, tensor: torch.Tensor, number: Any) -> torch.Tensor:
        if tensor.dtype == torch.int64:
            self._integers[id(tensor)] = tensor, version_of(tensor), number
        return tensor

    def _integer_in(self, value: Any) -> Any:
        tensor, version, number = self._integers.get(id(value), (None, 0, value))
        return number if tensor is None or version_of(tensor) == version else value

    def call(self, step: ScriptStep, args: list[Any]) -> Any:
        """Use our own function for a step if it has one for these arguments, or else torch's."""
        name = step.kind.partition("::")[2]
        apply = self._tracer.apply
        first = args[0] if args else None
        leaves = pytree.tree_leaves(args)
        has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
        is_symbolic = not has_tensors and any(isinstance(leaf, SYMBOLIC) for leaf in leaves)
        if name in builtins.OF_ANYTHING:
            return builtins.OF_ANYTHING[name](*args)
        if name == "len":
            return apply(builtins.length, first)
        if name in ("tensor", "as_tensor") and not has_tensors:
            return apply(builtins.tensor_of, first, builtins.DTYPES.get(args[1]), args[2])
        if name == "NumToTensor":
            return self.know_integer(apply(builtins.tensor_of, first, None, exact=True), first)
        if name in _TESTS and is_symbolic and not isinstance(first, dict):
            return self._test(name, *args)
        if name in builtins.OF_ROWS and isinstance(first, list):  # noqa: SIM102
            if isinstance(args[1], torch.SymInt) or any(isinstance(one, Rows) for one in first):
                result = apply(builtins.OF_ROWS[name], *args)
                if name == "__getitem__" and has_tensors and not any(result is o for o in first):
                    result = apply(torch.clone, result)
                    self._tracer.aliases.note_copies([result], [first])
                return result
        if name in builtins.OF_CONTAINERS and isinstance(first, list | dict):
            if name in builtins.CHANGING and id(first) in self._tracer.aliases.containers:
                raise Untraceable("it changes a list or dict that is also another on some paths")
            return builtins.OF_CONTAINERS[name](*args)
        if name in ("min", "max") and is_symbolic:
            return functools.reduce(functools.partial(self._extreme, name), leaves)
        if name in builtins.OF_NUMBERS and is_symbolic:
            return apply(builtins.OF_NUMBERS[name], *args)
        numbers = list(map(self._integer_in, args))
        if name in _UNBOXING and numbers[0] is not first:
            return numbers[0]
        if name in ("dtype", "element_size") and has_tensors:
            apply(fail_unless_same_dtype, first)  # The trace keeps only the answer.
        if name in builtins.OF_TENSORS and isinstance(first, torch.Tensor):
            return apply(builtins.OF_TENSORS[name], *args)
        if name in _OF_NESTED:
            return self._nested(name, step, args)
        if name == "slice" and has_tensors:
            args[2:4] = apply(builtins.clamped, *args[:4])
        if name == "_convolution":  # Traces have it, with settings for cuDNN at its end.
            step = step._replace(kind="aten::convolution", detail="default")
            del args[9:]
        result = self._operator(step, args)
        if name in _VIEW_OR_COPY and self._may_have_other_strides(first):
            self._tracer.aliases.join(args[0], result)
        of_sizes = _OF_SIZES.get(name.removesuffix("_")) if has_tensors else None
        if of_sizes and not any(isinstance(number, torch.Tensor) for number in numbers):
            return self.know_integer(result, apply(of_sizes, *numbers))
        return result

    def _may_have_other_strides(self, tensor: torch.Tensor) -> bool:
        return self._tracer.has_new_strides or memory_of(tensor) in self._tracer.given

    def _test(self, name: str, a: Any, b: Any = 0) -> Any:
        tracer = self._tracer
        if name == "__contains__":
            return self._joined(either, [self._test("eq", item, b) for item in a], False)
        if not isinstance(a, list):
            return tracer.compare(getattr(operator, "ne" if name == "Bool" else name), a, b)
        pairs = zip(a, b, strict=False)
        is_equal = self._joined(both, [self._test("eq", *pair) for pair in pairs], len(a) == len(b))
        return is_equal if name == "eq" else tracer.apply(torch.sym_not, is_equal)

    def _extreme(self, name: str, a: Any, b: Any) -> Any:
        """``min`` or ``max``. torch would simplify it as if no size could be 0 or 1."""
        tracer = self._tracer
        for relation in operator.le, operator.ge:
            is_known = decided(tracer.apply(relation, a, b)) is not None
            if is_known and decided(tracer.compare(relation, a, b)) is None:
                return tracer.apply(
                    lambda *two: getattr(torch, name)(*map(boxed, two)).item(), a, b
                )
        return tracer.apply(getattr(torch, f"sym_{name}"), a, b)

    def _joined(self, function: Any, conditions: list[Any], first: bool) -> Any:
        return self._tracer.apply(functools.reduce, function, conditions, first)

    def _nested(self, name: str, step: ScriptStep, args: list[Any]) -> Any:
        """The fast path of ``nn.TransformerEncoder``, with a padded tensor for its nested one."""
        apply = self._tracer.apply
        if name == "_nested_tensor_from_mask_left_aligned":
            if self._is_trainable and self.is_grad_enabled:
                return False  # It takes the usual path either way.
            is_aligned = apply(lambda mask: unboxed((mask[:, 1:] <= mask[:, :-1]).all()), args[1])
            self._tracer.require(is_aligned, "the padding of a sequence must be at its end")
            return True
        if name == "_nested_tensor_from_mask":
            self._padding = apply(torch.logical_not, args[1])
            return args[0]
        if self._padding is None:
            return self._operator(step, args)
        if name == "_transformer_encoder_layer_fwd":
            return self._operator(step, [*args[:-2], self._padding, _PADDING_MASK])
        padding = apply(torch.unsqueeze, self._padding, -1)
        self._padding = None
        return apply(torch.masked_fill, args[0], padding, args[1])

    def _operator(self, step: ScriptStep, args: list[Any]) -> Any:
        namespace, _, name = step.kind.partition("::")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        if (target := getattr(packet, step.detail.removesuffix("_hacked_twin"), None)) is None:
            raise Untraceable(f"{quote(step.kind)} has no counterpart in a program")
        if not self.is_grad_enabled:
            args = pytree.tree_map_only(torch.Tensor, self._detached, args)
        positional = []
        keywords = {}
        for parameter, value in zip(schema_of(target).arguments, args, strict=True):
            builtins.whole(value)
            if parameter.alias_info and parameter.alias_info.is_write:
                self._tracer.written |= by_memory(value)
            kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
            if kind in builtins.ENUMS and value is not None:
                value = builtins.ENUMS[kind][value]
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
        run = functools.partial(
            self._tracer.apply, stand_ins().get(target, target), *positional, **keywords
        )
        result = self._minding_rank(name, target, args, run)
        if not name.startswith("squeeze") and target not in stand_ins():
            require_traced_sizes(self._tracer, target, positional, keywords, result)
        return result

    def _minding_rank(self, name: str, target: Any, args: list[Any], run: Callable[[], Any]) -> Any:
        """Run an operator. A rank that each call decides may last only up to the outputs."""
        tracer = self._tracer
        if name.startswith("squeeze") and (sizes := tracer.apply(_may_be_one, *args)):
            if not tracer.depth and name == "squeeze":
                result = run()
                tracer.squeezed[id(result)] = result, sizes, tracer.line
                return result
            tracer.require_not_one(sizes, tracer.line)
        elif args and id(args[0]) in tracer.squeezed and not tracer.depth:
            is_pointwise = torch.Tag.pointwise in target.tags and len(by_memory(args)) == 1
            if is_pointwise or name in ("linear", "dropout"):
                noted = tracer.squeezed.pop(id(args[0]))
                result = run()
                tracer.squeezed |= {id(args[0]): noted, id(result): (result, *noted[1:])}
                return result
        return run()

    def _detached(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._tracer.apply(torch.detach, tensor) if tensor.is_floating_point() else tensor


def _may_be_one(tensor: torch.Tensor, dims: Any = None) -> list[Any]:
    """The dynamic sizes that a ``squeeze`` keeps in the trace, and drops in a call that has 1."""
    listed = range(tensor.dim()) if dims is None else pytree.tree_leaves(dims)
    sizes = [tensor.size(dim) for dim in listed if tensor.dim()]
    is_one = symbolic_shapes().guard_or_false
    return [size for size in sizes if isinstance(size, torch.SymInt) and not is_one(size == 1)]
