"""AOTInductor builds as inert records. Nothing here loads code or reads tensor data."""

from pt2kit.archive.builds.build import Blob, Build, Interface, Origin
from pt2kit.archive.builds.read import build_from_files, read_build, read_builds
from pt2kit.archive.builds.write import add_models

__all__ = [
    "Blob",
    "Build",
    "Interface",
    "Origin",
    "add_models",
    "build_from_files",
    "read_build",
    "read_builds",
]
