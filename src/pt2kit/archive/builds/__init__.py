"""AOTInductor builds as inert records. Nothing here loads code or reads tensor data."""

from pt2kit.archive.builds.reading import read_builds
from pt2kit.archive.builds.records import Blob, Build, Interface, Origin
from pt2kit.archive.builds.writing import add_builds

__all__ = ["Blob", "Build", "Interface", "Origin", "add_builds", "read_builds"]
