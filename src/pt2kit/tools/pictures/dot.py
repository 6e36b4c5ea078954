"""A scene in Graphviz's language. The archive's names appear only inside quoted labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from pt2kit.tools.pictures.boxes import Box, Scene

_COLOURS: Final = {
    "input": "#d9f2e0",
    "output": "#d9f2e0",
    "compute": "#dbe9fd",
    "norm": "#e9e0fb",
    "activation": "#fde6d5",
    "group": "#e4e9f0",
}


def to_dot(scene: Scene, depth: int) -> str:
    shown: list[Box] = []
    lines = [
        "digraph program {",
        '  graph [fontname="monospace", labeljust=l, style=rounded, color="#aab4c2"];',
        '  node [fontname="monospace", fontsize=11, shape=box, style="rounded,filled"];',
        '  edge [fontname="monospace", fontsize=9];',
        *_statements(scene.root, depth, shown, "  "),
    ]
    sources = {value: number for number, box in enumerate(shown) for value in box.outputs}
    for number, box in enumerate(shown):
        for value in box.inputs:
            label = _quoted(scene.values[value].type)
            lines.append(f"  n{sources[value]} -> n{number} [label={label}];")
    return "\n".join([*lines, "}\n"])


def _statements(group: Box, depth: int, shown: list[Box], indent: str) -> Iterator[str]:
    for box in group.children:
        if box.children and depth > 0 and box.kind != "checks":
            yield f"{indent}subgraph cluster_{len(shown)}_{len(indent)} {{"
            yield f"{indent}  label={_quoted(f'{box.title} ({box.target})')};"
            yield from _statements(box, depth - 1, shown, f"{indent}  ")
            yield f"{indent}}}"
        else:
            label, colour = _quoted(box.title, *box.lines), _COLOURS.get(box.kind, "#ffffff")
            yield f'{indent}n{len(shown)} [label={label}, fillcolor="{colour}"];'
            shown.append(box)


def _quoted(*lines: str) -> str:
    """Graphviz expands backslash escapes and character entities in a label."""
    escaped = (s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in lines)
    return '"' + "\\n".join(escaped) + '"'
