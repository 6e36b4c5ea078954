"""The release table, and the steps between old schemas and the newest. All on plain JSON.

The steps are imported on first use, as recent files and default saves need none of them.
"""

from __future__ import annotations

from pt2kit.versions.features import gaps
from pt2kit.versions.releases import (
    NEWEST,
    OLDEST_TARGET,
    RELEASES,
    Release,
    find_release,
    nearest_release,
    writer_of,
)

__all__ = [
    "NEWEST",
    "OLDEST_TARGET",
    "RELEASES",
    "Release",
    "find_release",
    "gaps",
    "nearest_release",
    "writer_of",
]
