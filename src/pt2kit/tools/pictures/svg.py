"""A scene as a still picture."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from importlib import resources

from pt2kit.tools.pictures.boxes import LINE, Scene
from pt2kit.tools.pictures.geometry import Frame

_ARROW = "m-3.5 -6l3.5 6l3.5 -6"


def asset(name: str) -> str:
    return (
        resources.files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")
    )


def to_svg(scene: Scene, depth: int) -> str:
    root = Frame(scene.root, depth)
    frames = list(root.place(root.left, 0))
    width, height = root.left + root.right, root.height
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">',
        f"<title>{escape(scene.title)}</title>",
        f"<style>{asset('style.css')}</style>",
        '<rect class="paper" width="100%" height="100%"/>',
        *(_border(frame) for frame in frames[1:] if frame.is_open),
        *(
            f'<path class="wire" d="{path}{_ARROW * ends}"/>'
            for frame in frames
            if frame.is_open
            for wire in frame.box.wires
            for path, ends in frame.paths(wire)
        ),
        *(part for frame in frames[1:] for part in _box(frame)),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _border(frame: Frame) -> str:
    return _rect("border", frame.x - frame.left, frame.y, frame.left + frame.right, frame.height)


def _box(frame: Frame) -> Iterator[str]:
    box, x, y = frame.box, frame.x, frame.y
    if frame.is_open:
        yield _text("heading", x - frame.left + 9, y + 17, box.title)
        return
    tip = " ".join(filter(None, (box.name, box.target, box.module)))
    yield f'<g class="box {box.kind}"><title>{escape(tip)}</title>'
    yield _rect("shape", x - box.width / 2, y, box.width, box.height)
    yield _text("title", x, y + 18, box.title)
    for number, line in enumerate(box.lines):
        yield _text("line", x, y + 34 + LINE * number, line)
    for number, line in enumerate(box.captions):
        yield _text("caption", x, y + box.height + 14 + LINE * number, line)
    yield "</g>"


def _rect(kind: str, x: float, y: float, width: float, height: float) -> str:
    return f'<rect class="{kind}" x="{x}" y="{y}" width="{width}" height="{height}" rx="7"/>'


def _text(kind: str, x: float, y: float, text: str) -> str:
    return f'<text class="{kind}" x="{x}" y="{y}">{escape(text)}</text>'
