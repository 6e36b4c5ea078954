"""A program's guards as the text that the running torch turns into checks."""

from __future__ import annotations

from collections.abc import Iterator

from pt2kit.bridge import compat
from pt2kit.checks import Checked
from pt2kit.syntax.guards import Path, guard_text, input_text
from pt2kit.syntax.parser import Expr
from pt2kit.syntax.treespec import Tree, has_fields


def guard_code(checked: Checked) -> list[str]:
    if compat.MATCHES_GUARDS_TO_VARARGS or not checked.guards:
        return [guard_text(guard) for guard in checked.guards]
    trees = dict(checked.parameters)
    paths = [path for name, tree in trees.items() for path in _paths(tree, (("index", name),))]

    def by_parameter(node: Expr) -> str | None:
        """``L['args'][0]`` and ``L['flat_args'][0]`` become ``L['args_0']``."""
        if node.op != "input" or node.args[1] is None or node.args[0][0][1] in trees:
            return None
        path = paths[node.args[1]]
        is_literal = all(type(key) in (int, str) for _, key in path)
        return input_text(Expr("input", (path,))) if is_literal else None

    return [guard_text(guard, by_parameter) for guard in checked.guards]


def _paths(tree: Tree, path: Path) -> Iterator[Path]:
    if tree.kind == "leaf":
        yield path
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from _paths(child, (*path, ("attr" if has_fields(tree) else "index", key)))
