"""Which programs of a save are held to the eager model's answers."""

from __future__ import annotations

from collections.abc import Sequence

from pt2kit.archive.paths import DEFAULT_MODEL
from pt2kit.replay.examples import Example


def proved_models(examples: Sequence[object], models: Sequence[str]) -> set[str]:
    """The models that have an `Example` with `outputs`. Others get the program's own answers."""
    default = models[0] if len(models) == 1 else DEFAULT_MODEL
    given = (one for one in examples if isinstance(one, Example) and one.outputs is not None)
    return {one.model or default for one in given}
