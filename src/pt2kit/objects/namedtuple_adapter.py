"""`NamedTupleAdapter`, with which an unflattened program takes the caller's own namedtuples."""

from __future__ import annotations

from typing import Any

from torch.export import FlatArgsAdapter

from pt2kit.compat.pytrees import is_namedtuple_spec, tree_children
from pt2kit.errors import Pt2Error


class NamedTupleAdapter(FlatArgsAdapter):
    """Lets the namedtuples of a call differ from those of the export.

    Pass one to ``torch.export.unflatten(program, adapter)``. Fields are matched by name. One that
    the program does not know is dropped, and one that it lacks is named in a `Pt2Error`.
    """

    def adapt(
        self,
        target_spec: Any,
        input_spec: Any,
        input_args: list[Any],
        metadata: dict[str, Any] | None = None,
        obj: Any = None,
    ) -> list[Any]:
        """Order `input_args`, which are laid out as `input_spec`, as `target_spec` has them.

        torch calls this, and its `metadata` and `obj` are those of ``FlatArgsAdapter``.
        """
        return _select(target_spec, input_spec, list(input_args), "inputs")


def _labels(spec: Any) -> list[Any]:
    if is_namedtuple_spec(spec):
        return list(spec.context._fields)
    is_mapping = isinstance(spec.type, type) and issubclass(spec.type, dict)
    has_keys = is_mapping and len(spec.context) == spec.num_children
    return list(spec.context) if has_keys else list(range(spec.num_children))


def _select(wanted: Any, given: Any, leaves: list[Any], path: str) -> list[Any]:
    if wanted.is_leaf() and given.is_leaf():
        return leaves
    are_namedtuples = is_namedtuple_spec(wanted) and is_namedtuple_spec(given)
    if not are_namedtuples and (wanted.type, wanted.num_children) != (
        given.type,
        given.num_children,
    ):
        problem = f"{path}: the program takes {wanted}, but was given {given}."
        raise Pt2Error(problem, "Pass inputs of the same structure.")
    parts, start = {}, 0
    for label, child in zip(_labels(given), tree_children(given), strict=True):
        parts[label] = child, leaves[start : start + child.num_leaves]
        start += child.num_leaves
    selected = []
    for label, child in zip(_labels(wanted), tree_children(wanted), strict=True):
        if label not in parts:
            raise Pt2Error(
                f"{path}: the program needs the field {label!r}, but was given only {list(parts)}.",
                "Add it.",
            )
        step = f".{label}" if are_namedtuples else f"[{label!r}]"
        selected += _select(child, *parts[label], path + step)
    return selected
