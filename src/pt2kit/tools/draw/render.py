"""`draw`: a scene as a page, as SVG or as DOT."""

from __future__ import annotations

import base64
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from html import escape
from importlib import resources
from string import Template
from typing import Any, Final, Literal

import msgspec

from pt2kit.archive.reader import Reader
from pt2kit.container import File
from pt2kit.container.opening import head_of
from pt2kit.container.replacing import refuse_replacing
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import quote
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits
from pt2kit.syntax.stack_traces import shorten_paths
from pt2kit.tools.display import printable
from pt2kit.tools.draw.boxes import LINE, Box, Scene
from pt2kit.tools.draw.geometry import Frame
from pt2kit.tools.draw.overlay import Overlay
from pt2kit.tools.draw.scene import build_scene

_SCRIPTS: Final = (
    *("model.js", "geometry.js", "drawing.js", "view.js", "overview.js"),
    *("query.js", "search.js", "details.js", "comparison.js", "profile.js"),
    *("place.js", "pointer.js", "controls.js"),
)
_COLOURS: Final = {
    "input": "#d9f2e0",
    "output": "#d9f2e0",
    "compute": "#dbe9fd",
    "norm": "#e9e0fb",
    "activation": "#fde6d5",
    "group": "#e4e9f0",
}
#: How each of the three formats starts.
_PICTURE: Final = re.compile(
    rb"<!doctype html>.*default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src"
    rb'|<svg xmlns="[^"]*" width="[\d.]+" height="[\d.]+" viewBox="0 0 [\d. ]+">\s+<title>'
    rb'[^<]*(?:</title>\s+<style>|$)|digraph program \{\s+graph \[fontname="monospace", labeljust',
    re.DOTALL,
)


def draw(
    f: File,
    format: Literal["html", "svg", "dot"] = "html",
    *,
    model: str | None = None,
    depth: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> str:
    """Return [a picture](graph-page.md) of an archive's graphs as text. It needs no torch.

    Args:
        format: ``html`` for a page with folding and search that works offline, ``svg`` or ``dot``.
        depth: Fold the modules that lie more than this many levels down.
    """
    if format not in ("html", "svg", "dot"):
        raise ValueError(f'format must be "html", "svg" or "dot", not {quote(format)}')
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth must be 0 or more, not {quote(depth)}")
    (f,) = bind_urls(f, storage_options=storage_options, cache_dir=cache_dir)
    with Reader(f, limits, TRUST_ALL) as reader:
        names = reader.select(model, "program") or [reader.select_one(None)]
        programs = {name: reader.program(name, samples=False) for name in names}
        # A picture is made to be passed on, so it names no folder.
        for checked in programs.values():
            shorten_paths(checked.graph)
        title = file_name(reader.label)
        with paused_gc():
            scene = build_scene(title, programs, is_outlined=format == "html" and depth is None)
            if format == "html":
                return _to_page(scene, depth)
            levels = sys.maxsize if depth is None else depth
            return (_to_svg if format == "svg" else _to_dot)(scene, levels)


def draw_overlays(title: str, overlays: Mapping[str, Overlay], **report: Any) -> str:
    """The page of some programs, coloured by a `comparison` or a `profile`, which it also shows."""
    programs = {name: overlay.checked for name, overlay in overlays.items()}
    for checked in programs.values():
        shorten_paths(checked.graph)
    with paused_gc():
        scene = build_scene(title, programs, is_outlined=True, overlays=overlays)
        return _to_page(scene, None, **_printable(msgspec.to_builtins(report)))


def file_name(label: str) -> str:
    return os.path.basename(label.rstrip("/"))


def _printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _printable(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data


def refuse_replacing_with_picture(f: File) -> None:
    """Raise if `f` is a file that pt2kit did not draw."""
    refuse_replacing(
        f, lambda file: bool(_PICTURE.match(head_of(file))), "a picture that pt2kit drew"
    )


def _to_page(scene: Scene, depth: int | None, **report: Any) -> str:
    """One file, whose policy lets only our script run and nothing be fetched.

    Without a `depth`, it opens on an overview that fits the window.
    """
    script = "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    data = msgspec.json.encode({"scene": scene, "depth": depth, **report}).decode()
    return Template(_asset("page.html")).substitute(
        title=escape(scene.title),
        style=_asset("style.css") + _asset("page.css"),
        data=data.replace("<", "\\u003c"),  # So that no name can end the element.
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return (
        resources.files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")
    )


def _to_svg(scene: Scene, depth: int) -> str:
    root = Frame(scene.root, depth)
    frames = root.place(root.left, 0, [])
    width = root.left + root.right
    height = root.height
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">',
        f"<title>{escape(scene.title)}</title>",
        f"<style>{_asset('style.css')}</style>",
        '<rect class="paper" width="100%" height="100%"/>',
        *(_border(frame) for frame in frames[1:] if frame.is_open),
        *(
            f'<path class="wire" data-value="{wire.value}" d="{frame.path(wire)}"/>'
            for frame in frames
            if frame.is_open
            for wire in frame.box.wires
        ),
        *(part for frame in frames[1:] for part in _box(frame)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _border(frame: Frame) -> str:
    return _rect("border", frame.x - frame.left, frame.y, frame.left + frame.right, frame.height)


def _box(frame: Frame) -> Iterator[str]:
    box = frame.box
    x = frame.x
    y = frame.y
    if frame.is_open:
        yield _text("heading", x - frame.left + 9, y + 17, box.title)
        return
    tip = " ".join(filter(None, (box.name, box.target or box.cls, box.module)))
    yield f'<g class="box {box.kind}"><title>{escape(tip)}</title>'
    yield _rect("shape", x - box.width / 2, y, box.width, box.height)
    yield _text("title", x, y + 18, box.title)
    for number, line in enumerate(box.lines):
        yield _text("line", x, y + 34 + LINE * number, line)
    for number, line in enumerate(box.captions):
        yield _text("caption", x + box.captions_start, y + box.height + 14 + LINE * number, line)
    yield "</g>"


def _rect(kind: str, x: float, y: float, width: float, height: float) -> str:
    return f'<rect class="{kind}" x="{x}" y="{y}" width="{width}" height="{height}" rx="7"/>'


def _text(kind: str, x: float, y: float, text: str) -> str:
    return f'<text class="{kind}" x="{x}" y="{y}">{escape(text)}</text>'


def _to_dot(scene: Scene, depth: int) -> str:
    """Write the scene as DOT. The archive's names appear only inside quoted labels."""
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
            yield f"{indent}  label={_quoted(f'{box.title} ({box.cls})')};"
            yield from _statements(box, depth - 1, shown, f"{indent}  ")
            yield f"{indent}}}"
        else:
            label = _quoted(box.title, *box.lines)
            colour = _COLOURS.get(box.kind, "#ffffff")
            yield f'{indent}n{len(shown)} [label={label}, fillcolor="{colour}"];'
            shown.append(box)


def _quoted(*lines: str) -> str:
    """Quote a label, in which Graphviz would expand backslashes and character entities."""
    escaped = (s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in lines)
    return '"' + "\\n".join(escaped) + '"'
