"""What ``pt2kit run --profile`` prints, and its page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Final

from pt2kit.cli.terminal import Styled, say, say_table

if TYPE_CHECKING:
    from pt2kit.archive.reader import Reader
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
    _say_groups("Not fused", others, total, _kind_of)
    count = sum(len(step.fuses) for step in fused)
    gone = max(0, found.exported_nodes - count - len(others))
    say()
    say(f"Of {found.exported_nodes} nodes, {count} were fused, and {gone} dropped or kept.")


def page_of(found: Profile, origins: list[list[int]], reader: Reader, name: str) -> str:
    """Draw the exported graph, with the time of each step on the node that does its work."""
    from pt2kit.tools.diff.counterparts import nodes_in_order
    from pt2kit.tools.draw.overlay import Overlay, Reading
    from pt2kit.tools.draw.render import draw_overlays, file_name
    from pt2kit.tools.draw.scene import kind_of

    checked = reader.program(name, samples=False)
    kinds = [kind_of(node.target) for node in nodes_in_order(checked.graph)]
    total = sum(step.seconds for step in found.steps)
    nodes = defaultdict[int, list[Reading]](list)
    # What a pass has added stands for no node, and counts with the step after it.
    main = len(kinds) - 1
    for step, places in zip(found.steps[::-1], origins[::-1], strict=True):
        main = next((at for at in places if kinds[at] == "compute"), places[-1] if places else main)
        nodes[main].append(Reading(share=step.seconds / (total or 1)))
        for at in places if step.fuses else ():
            nodes[at].append(Reading(details=(("Fused as", _pattern_of(step)),)))
    facts = {"runtime": found.runtime, "threads": found.threads, "calls": found.calls}
    overlays = {name: Overlay(checked, nodes)}
    return draw_overlays(file_name(reader.label), overlays, profile=facts | {"seconds": total})


def _layer_of(step: StepTime) -> str:
    """Name the module so that those of repeated layers count together."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", step.module) or "(the model itself)"


def _pattern_of(step: StepTime) -> str:
    names = [name for name in dict.fromkeys(step.fuses) if name not in _VIEWS]
    return f"{step.operator.removeprefix('fused.')}: {' + '.join(names)}"


def _kind_of(step: StepTime) -> str:
    is_on_sizes = step.operator.startswith(("_operator.", "math.", "torch.", "sym_"))
    if is_on_sizes or step.operator in _VIEWS:
        return "(views and sizes)"
    return step.operator.removeprefix("fused.")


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
