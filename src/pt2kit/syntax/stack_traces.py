"""Stack traces that name each file from its package root, and so no folder of their machine."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Final

from pt2kit.schema.arguments import graphs_in
from pt2kit.schema.program import Graph

_BEFORE_FILE: Final = 'File "'
_AFTER_FILE: Final = '", line '
#: FX names a generated file after the place that made it: ``<eval_with_key>.1 from FILE:12 in f``.
_MADE_IN: Final = " from "
_ON_A_MACHINE: Final = re.compile(r"^(?:[/~]|\.\.?/|\w+:/)|\\|-packages/")
_INSTALLED: Final = re.compile(r"/(?:site|dist)-packages/")
_DEEPEST_PACKAGE: Final = 16


class PathShortener:
    """Shortens the paths in the traces of one program. It never looks at the file system.

    `file_of` gives the file of a module that is imported. A script or a lone module, and any file
    whose package is not known, keeps only its name.
    """

    def __init__(self, file_of: Callable[[str], object] = lambda module: None) -> None:
        self._file_of = file_of
        self._traces: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        #: The folders of the top-level packages that have been found.
        self._packages: set[tuple[str, ...]] = set()

    def __call__(self, trace: str, module_stack: str) -> str:
        """Shorten the paths of a node's trace. Its `module_stack` tells which are of packages."""
        if trace not in self._traces:
            start, *frames = trace.split(_BEFORE_FILE)
            frames = [self._frame(frame, module_stack) for frame in frames]
            self._traces[trace] = _BEFORE_FILE.join([start, *frames])
        return self._traces[trace]

    def _frame(self, frame: str, module_stack: str) -> str:
        file, after, rest = frame.partition(_AFTER_FILE)
        if not after:
            return frame
        if file not in self._paths:
            self._paths[file] = self._file(file, module_stack)
        return self._paths[file] + after + rest

    def _file(self, file: str, module_stack: str) -> str:
        if not file.startswith("<"):
            return self._path(file, module_stack)
        name, made_in, place = file.partition(_MADE_IN)
        path, colon, line = place.rpartition(":")
        return name + made_in + self._path(path, module_stack) + colon + line

    def _path(self, path: str, module_stack: str) -> str:
        if not _ON_A_MACHINE.search(path):
            return path
        *outside, inside = _INSTALLED.split("/" + path.replace("\\", "/"))
        if outside:
            return inside
        parts = tuple(inside.split("/"))
        for root in range(max(len(parts) - _DEEPEST_PACKAGE, 0), len(parts) - 1):
            package = parts[: root + 1]
            module = ".".join(parts[root:]).rpartition(".")[0].removesuffix(".__init__")
            is_imported = self._file_of(module) == path
            if is_imported or package in self._packages or _has_class_of(module, module_stack):
                self._packages.add(package)
                return "/".join(parts[root:])
        return parts[-1]


def _has_class_of(module: str, module_stack: str) -> bool:
    """The class is the last field of an entry."""
    start = f",{module}."
    if start not in module_stack:
        return False
    return re.search(re.escape(start) + r"[^,;]*(?:;|$)", module_stack) is not None


def shorten_paths(root: Graph) -> None:
    """Shorten the paths of a program that may be from another machine, in place."""
    shorten = PathShortener()
    for graph in graphs_in(root):
        noted = graph.notes.metadata.values() if graph.notes else ()
        for metadata in (*(node.metadata for node in graph.nodes), *noted):
            if trace := metadata.get("stack_trace"):
                metadata["stack_trace"] = shorten(trace, metadata.get("nn_module_stack", ""))
