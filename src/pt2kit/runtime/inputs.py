"""The checks on a call's inputs: structure, sizes, dtypes, ranges, constants and guards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pt2kit.checks import Checked
from pt2kit.compat.pytrees import container_functions, container_type, tree_children
from pt2kit.errors import InputError, NotRegisteredError, quote
from pt2kit.objects.classes import module_weights, weight_names
from pt2kit.objects.decode.arguments import constant_input
from pt2kit.objects.decode.containers import decode_tree, guards_by_leaf
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.input_dtypes import DtypeChecker
from pt2kit.objects.input_sizes import check_sizes, refuse_input
from pt2kit.objects.same_inputs import require_same_inputs
from pt2kit.objects.stand_ins import saved_name
from pt2kit.plans.expectations import Expectations, lost_input
from pt2kit.syntax import guards
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.treespec import Tree

if TYPE_CHECKING:
    from pt2kit.archive.builds.generated_cpp import CompiledInput


class InputChecker:
    """Refuses a call that the graph was not traced for. It needs neither sympy nor dynamo.

    `compiled` says how a compiler has narrowed the sizes of each tensor.
    """

    def __init__(
        self, checked: Checked, decoder: ValueDecoder, compiled: Sequence[CompiledInput] = ()
    ) -> None:
        self.tree = checked.call.inputs
        self.spec = decode_tree(self.tree, decoder, checked.model)
        self.guards = guards_by_leaf(checked, self.spec)
        if (lost := lost_input(self.guards)) is not None:
            raise NotRegisteredError(
                f"{checked.model.where}: a guard is on {quote(lost)}, "
                "which only the class of its container can find.",
                "Import and register that class first.",
            )
        expected = Expectations(checked, compiled)
        self._expected = expected
        self.labels = expected.labels
        self._dtypes = DtypeChecker(checked)
        self._with_same_inputs = checked if checked.same_inputs else None
        self._constants = [
            (leaf, constant_input(arg, decoder, checked.model.where))
            for leaf, arg in expected.constants
        ]
        args, kwargs = self.tree.children
        #: Each parameter of ``forward``: those that were exported by position, then the others.
        self.names: list[Any] = [
            *checked.parameter_names[: len(args.children)],
            *(kwargs.keys or ()),
        ]
        #: The others are keyword-only: the order of a dict says nothing of the model's.
        self.positional_count = len(args.children)
        self._trees = [*args.children, *kwargs.children]
        self._specs = [spec for group in tree_children(self.spec) for spec in tree_children(group)]
        self._is_flat = all(tree.kind == "leaf" for tree in self._trees)

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """The flattened inputs. Raises `InputError` unless the program can take them."""
        return self.check_leaves(self.flatten(args, kwargs))

    def check_leaves(self, leaves: list[Any]) -> list[Any]:
        check_sizes(self._expected, leaves)
        self._dtypes.check_inputs(leaves)
        for leaf, constant in self._constants:
            if not _same_constant(leaves[leaf], constant):
                refuse_input(
                    f"{self.labels[leaf]} must be {quote(constant)}, not {quote(leaves[leaf])}"
                )
        for guard in self.guards:
            self._check_guard(guard, leaves)
        if self._with_same_inputs is not None:
            require_same_inputs(self._with_same_inputs, leaves)
        return leaves

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        values = list(args)
        if self.positional_count < len(args) <= len(self.names):
            keywords = self.names[self.positional_count :]
            raise InputError(
                f"The program was exported with {keywords} as keywords, so it does not know in "
                "which order the model takes them.",
                "Pass them by keyword.",
            )
        if kwargs or len(args) != len(self.names):
            rest = self.names[len(args) :]
            if len(args) > len(self.names) or set(kwargs) != set(rest):
                raise InputError(
                    f"The program takes {self.names}, but was given {len(args)} by position and "
                    f"{list(kwargs)} by keyword.",
                    "Pass each of them once, and nothing else.",
                )
            values += [kwargs[name] for name in rest]
        if self._is_flat:
            return values
        leaves: list[Any] = []
        for value, spec, tree, name in zip(
            values, self._specs, self._trees, self.names, strict=True
        ):
            _flatten(value, spec, tree, name, leaves)
        return leaves

    def _check_guard(self, guard: Expr, leaves: list[Any]) -> None:
        try:
            if guards.evaluate(guard, leaves):
                return
        except (ArithmeticError, ValueError, TypeError, IndexError, AttributeError):
            pass  # It cannot even be worked out for these inputs.
        text, subjects = self._expected.wording(guard)
        values: dict[str, object] = {}
        for name, (leaf, dim) in subjects.items():
            if dim is not None and dim < len(getattr(leaves[leaf], "shape", ())):
                values[name] = leaves[leaf].shape[dim]
            elif not isinstance(leaves[leaf], torch.Tensor):
                values[name] = leaves[leaf]
        found = ", ".join(f"{name} is {value}" for name, value in values.items())
        refuse_input(
            f"The program assumes {text}" + (f", but {found}" if found else ", which is false")
        )


def input_error_for(error: RuntimeError, checked: Checked, leaves: list[Any]) -> InputError | None:
    """Word a failed assertion of the graph's in terms of the inputs, if they are at fault."""
    where = checked.model.where
    if str(error).startswith("Tensor dtype mismatch"):
        remedy = "Export the model in the dtype that its weights and inputs are to have."
        if promoted := DtypeChecker(checked).promoted(leaves):
            remedy = f"Pass {' and '.join(promoted)}, or export the model for these dtypes."
        problem = f"{where}: a cast in the graph holds only for the exported dtypes. {error}."
        return InputError(problem, remedy)
    # The assumptions of a ShapesSpec are assertions on symbols.
    if failed := re.match(r"Runtime assertion failed for expression (.*) on node", str(error)):
        sizes = reversed(Expectations(checked).dynamic)
        labels = {s.line.symbol: s.label for s in sizes if s.line and s.line[1:] == (1, 0)}
        condition = re.sub(r"\bu\d+\b", lambda found: labels.get(found[0], found[0]), failed[1])
        if condition != failed[1]:
            problem = f"{where}: the inputs must satisfy {condition}."
            return InputError(problem, "Export the model for such sizes.")
    return None


def require_dtype(label: str, value: Any, dtype: torch.dtype) -> None:
    """Refuse any other dtype, for compiled code and files, which promote none."""
    if not isinstance(value, torch.Tensor) or value.dtype != dtype:
        refuse_input(f"{label} must be {dtype}, not {getattr(value, 'dtype', quote(value))}")


def _same_constant(given: Any, constant: Any) -> bool:
    if isinstance(given, torch.Tensor):
        return False
    if isinstance(given, float) and isinstance(constant, int):
        return False  # The eager model would promote its integer tensors.
    return bool(given == constant) or (given != given and constant != constant)


def _flatten(value: Any, spec: Any, tree: Tree, label: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(value)
        return
    children = _children(value, spec, tree)
    if children is None or len(children) != len(tree.children):
        name = tree.context if tree.kind == "namedtuple" and tree.context else tree.type
        has_keys = tree.keys and tree.kind != "sequence"
        parts = f"with {list(tree.keys or ())}" if has_keys else f"of {len(tree.children)} items"
        refuse_input(
            f"{label} must be a {name.removeprefix('builtins.')} {parts}, "
            f"and this {type(value).__name__} is not"
        )
    keys = tree.keys or range(len(children))
    for key, child, child_spec, child_tree in zip(
        keys, children, tree_children(spec), tree.children, strict=True
    ):
        _flatten(child, child_spec, child_tree, f"{label}[{key!r}]", leaves)


def _children(value: Any, spec: Any, tree: Tree) -> list[Any] | None:
    if spec.type is dict:
        fits = container_type(value) is dict and value.keys() == set(spec.context)
        return [value[key] for key in spec.context] if fits else None
    if isinstance(value, torch.nn.Module) and (names := weight_names(tree)) is not None:
        weights = module_weights(value)
        is_same_class = type(value) is spec.type or saved_name(spec.type)
        return list(weights.values()) if is_same_class and list(weights) == names else None
    is_stand_in = saved_name(spec.type) and tree.kind in ("dataclass", "mapping")
    if is_stand_in and type(value) is not spec.type:
        # This process lacks the class, so any object with the same parts will do.
        keys = tree.keys or ()
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        present = {key for key, item in parts.items() if item is not None or key in keys}
        return [parts[key] for key in keys] if present == set(keys) else None
    if container_type(value) is not spec.type:
        return None
    children, context = container_functions(spec.type).flatten_fn(value)
    return list(children) if spec.context == context else None
