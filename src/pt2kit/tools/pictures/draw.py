"""From an archive to the text of a picture."""

from __future__ import annotations

import os
import sys

from pt2kit.archive.reader import Reader
from pt2kit.collector import paused_collector
from pt2kit.container import File
from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.tools.opening import read_only
from pt2kit.tools.pictures.dot import to_dot
from pt2kit.tools.pictures.page import to_page
from pt2kit.tools.pictures.scene import build_scene
from pt2kit.tools.pictures.svg import to_svg


def draw(
    f: File,
    format: str,
    *,
    model: str | None = None,
    depth: int | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> str:
    """`format` is html, svg or dot. Modules more than `depth` levels down are folded."""
    with Reader(f, limits=limits) as reader, paused_collector():
        names = [reader.choose(model)] if model or not reader.model_names else reader.model_names
        programs = {name: read_only(reader, name) for name in names}
        # Only the file's own name, since a picture is made to be passed on.
        scene = build_scene(os.path.basename(reader.label.rstrip("/")), programs)
    if format == "html":
        return to_page(scene, depth)
    return {"svg": to_svg, "dot": to_dot}[format](scene, sys.maxsize if depth is None else depth)
