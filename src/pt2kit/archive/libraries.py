"""The operator libraries that an archive carries, each as ``PLATFORM/NAMESPACE/NAME``."""

from __future__ import annotations

from typing import NamedTuple

from pt2kit.archive import paths
from pt2kit.archive.directory import Directory
from pt2kit.container import Member


class PackedLibrary(NamedTuple):
    #: The system, the processor and torch's release, such as ``linux-x86_64-torch2.13``.
    platform: str
    #: Of the operators that a program takes from it.
    namespace: str
    name: str
    member: Member

    @property
    def trust_name(self) -> str:
        """No operator, class or module has a slash, so trust in one never reaches a library."""
        return f"libraries/{self.name}"


def libraries_in(directory: Directory) -> list[PackedLibrary]:
    found = {tuple(path.split("/", 2)): m for path, m in directory.under(paths.LIBRARIES).items()}
    return [
        PackedLibrary(way[0], way[1], way[2], member) for way, member in found.items() if way[2:]
    ]
