"""What ``pt2kit run --profile`` prints."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from pt2kit.cli.terminal import Styled, say, say_table

if TYPE_CHECKING:
    from pt2kit.runtime.profiling import Profile, StepTime

_MOST_ROWS: Final = 12
#: These only arrange the operands and results of what is fused.
_VIEWS: Final = "view reshape expand unsqueeze permute transpose t slice".split()  # noqa: SIM905


def say_profile(found: Profile) -> None:
    total = sum(step.seconds for step in found.steps)
    threads = f"{found.threads} thread{'s' * (found.threads != 1)}"
    say()
    say(
        Styled(f"{total * 1000:.3f} ms", "bold"),
        f" in {len(found.steps)} steps on the {found.runtime} runtime, with {threads}. ",
        f"Each step counts with its least time in {found.calls} calls.",
    )
    _say_groups("Module", found.steps, total, _layer_of)
    if found.runtime != "fast":
        _say_groups("Operator", found.steps, total, lambda step: step.operator)
        return
    fused = [step for step in found.steps if step.fuses]
    others = [step for step in found.steps if not step.fuses]
    _say_groups("Fused", fused, total, _pattern_of)
    _say_groups("Not fused", others, total, lambda step: step.operator)
    count = sum(len(step.fuses) for step in fused)
    gone = max(0, found.exported_nodes - count - len(others))
    say()
    say(f"Of {found.exported_nodes} nodes, {count} were fused, and {gone} dropped or kept.")


def _layer_of(step: StepTime) -> str:
    """Name the module so that those of repeated layers count together."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", step.module) or "(the model itself)"


def _pattern_of(step: StepTime) -> str:
    names = [name for name in dict.fromkeys(step.fuses) if name not in _VIEWS]
    return f"{step.operator.removeprefix('fused.')}: {' + '.join(names)}"


def _say_groups(
    heading: str, steps: Sequence[StepTime], total: float, key: Callable[[StepTime], str]
) -> None:
    groups = defaultdict[str, list[float]](list)
    for step in steps:
        groups[key(step)].append(step.seconds)
    ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
    if rest := ranked[_MOST_ROWS + 1 :] and ranked[_MOST_ROWS:]:
        ranked[_MOST_ROWS:] = [(f"{len(rest)} more", [one for _, times in rest for one in times])]
    rows = [
        [f"{sum(times) * 1000:.3f}", f"{sum(times) / total:.1%}", str(len(times)), name]
        for name, times in ranked
    ]
    if rows:
        say()
        titles = [Styled(title, "bold") for title in ("ms", "Share", "Steps", heading)]
        say_table([titles, *rows], right=(0, 1, 2))
