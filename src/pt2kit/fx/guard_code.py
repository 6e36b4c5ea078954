"""A program's guards as the text that torch pastes into generated code."""

from __future__ import annotations

from typing import Any

from pt2kit.checks import Checked
from pt2kit.compat.pytrees import tree_children
from pt2kit.compat.unlifting import guards_see_through_stars
from pt2kit.errors import quote, warn
from pt2kit.objects.decode.containers import guards_by_leaf, leaf_paths
from pt2kit.objects.stand_ins import saved_name
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.guards import (
    InputPath,
    below_parameter,
    guard_text,
    input_text,
    is_literal_step,
    paths_in,
    regrouped,
)
from pt2kit.syntax.treespec import trees_in

_BUILT_IN = ("builtins.", "collections.")


def guard_code(checked: Checked, in_spec: Any) -> list[str]:
    """A program's guards as the text that the running torch turns into checks.

    torch finds an input by matching the way to it as text, so that must be spelled as the
    containers of this process spell it. A stand-in may do so otherwise than the real class.
    """
    if not checked.guards:
        return []
    specs = [spec for group in tree_children(in_spec) for spec in tree_children(group)]
    paths: list[tuple[str, InputPath | None]] = []
    for (name, tree), spec in zip(checked.parameters, specs, strict=True):
        is_plain = all(t.kind == "leaf" or t.type.startswith(_BUILT_IN) for t in trees_in(tree))
        own = paths_in(tree) if is_plain else leaf_paths(tree, spec)
        paths += [(name, path) for path in own]

    def respelled(node: Expr) -> str | None:
        """Spell an input anew. Where torch needs it, ``L['args'][0]`` becomes ``L['args_0']``."""
        if node.op == "input" and node.args[1] is None and _has_stand_in(in_spec):
            problem = f"module() will fail at the guard on {quote(input_text(node))}"
            warn(f"{checked.model.where}: {problem}.", "Import and register its class first.")
        if node.op != "input" or node.args[1] is None:
            return None
        name, path = paths[node.args[1]]
        written = node.args[0]
        rest = below_parameter(written, name)
        if path is None or not all(map(is_literal_step, path)):
            return None
        if rest in (None, path) and (written[0][1] == name or guards_see_through_stars()):
            return None
        return input_text(Expr("input", ((("index", name), *path),)))

    return [guard_text(regrouped(guard), respelled) for guard in guards_by_leaf(checked, in_spec)]


def _has_stand_in(spec: Any) -> bool:
    return bool(saved_name(spec.type)) or any(map(_has_stand_in, tree_children(spec)))
