"""The release table, and the steps between old schemas and the newest. All on plain JSON.

The steps are imported on first use, as recent files and default saves need none of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pt2kit.limits import DEFAULT_LIMITS, Limits
from pt2kit.versions.features import gaps, needed_imports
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
    from pt2kit.versions.upgrade.steps import Upgraded

__all__ = [
    "NEWEST",
    "OLDEST_TARGET",
    "RELEASES",
    "Release",
    "downgrade",
    "find_release",
    "gaps",
    "nearest_release",
    "needed_imports",
    "prepare",
    "upgrade",
    "writer_of",
]


def upgrade(document: dict[str, Any], limits: Limits) -> Upgraded:
    """Rewrite the parsed JSON of any release, in place, to follow the newest schema."""
    from pt2kit.versions.upgrade import steps

    return steps.upgrade(document, limits)


def prepare(
    program: dict[str, Any], release: Release, limits: Limits = DEFAULT_LIMITS
) -> dict[str, Any]:
    """Add, in place, the nodes that `release` needs. Our own keys and arms may be present."""
    if release.number < (2, 9):
        from pt2kit.archive import guard_nodes

        guard_nodes.assert_guards(program, release, limits)
    return program


def downgrade(program: dict[str, Any], release: Release) -> dict[str, Any]:
    """Rewrite a prepared program in place for `release`, or raise `UnsupportedError`.

    Every node keeps its index. For 2.6, infinities and NaN become Python floats.
    """
    from pt2kit.versions.downgrade import steps

    return steps.downgrade(program, release)
