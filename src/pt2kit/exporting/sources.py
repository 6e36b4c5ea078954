"""What the source of an export stands for."""

from __future__ import annotations

import os
import re
from typing import Any, Literal

from pt2kit.errors import InputError, MissingFileError, quote


def kind_of_source(source: Any) -> Literal["function", "folder", "name"]:
    if hasattr(source, "forward"):
        raise TypeError("For a module, pass a function: lambda: (module, [(x,), (y,)])")
    if callable(source):
        return "function"
    text = os.fspath(source)
    if os.path.isdir(text):
        return "folder"
    if os.path.isfile(text):
        raise InputError(
            f"{quote(text)} is a file.",
            "Name the model's folder, or a function as file.py:function. A TorchScript file goes "
            "to pt2kit convert.",
        )
    if re.fullmatch(r"[\w.-]+:[\w.]+", text):
        return "function"
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text)):
        raise MissingFileError(f"{quote(text)} is neither a folder nor a name on the Hub.")
    return "name"
