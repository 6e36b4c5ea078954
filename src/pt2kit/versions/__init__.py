"""The release table, and the steps between old schemas and the newest. All on plain JSON.

The steps are imported on first use, as recent files and default saves need none of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from pt2kit.limits import Limits
    from pt2kit.versions.up import Upgraded

__all__ = [
    "NEWEST",
    "OLDEST_TARGET",
    "RELEASES",
    "Release",
    "find_release",
    "gaps",
    "nearest_release",
    "upgrade",
    "writer_of",
]


def upgrade(document: dict[str, Any], limits: Limits) -> Upgraded:
    """Rewrite the parsed JSON of any release, in place, to follow the newest schema."""
    from pt2kit.versions import up

    return up.upgrade(document, limits)
