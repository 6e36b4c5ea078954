"""A scene as one HTML file. Its policy lets only our script run, and nothing be fetched."""

from __future__ import annotations

import base64
import hashlib
from html import escape
from string import Template

import msgspec

from pt2kit.tools.pictures.boxes import Scene
from pt2kit.tools.pictures.svg import asset

_SCRIPTS = ("model.js", "geometry.js", "drawing.js", "view.js", "details.js", "controls.js")


def to_page(scene: Scene, depth: int | None) -> str:
    """Without a `depth`, the page unfolds as much as is easy to take in."""
    script = "\n".join(['"use strict";', *map(asset, _SCRIPTS)])
    data = msgspec.json.encode({"scene": scene, "depth": depth}).decode()
    return Template(asset("page.html")).substitute(
        title=escape(scene.title),
        style=asset("style.css") + asset("page.css"),
        data=data.replace("<", "\\u003c"),  # So that no name can end the element.
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
