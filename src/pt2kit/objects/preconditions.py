"""What the few programs that record a rank, or were traced on ``meta``, ask before a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from pt2kit.checks import Checked
from pt2kit.objects.ranks import RankCheck


class Preconditions:
    """Checks the calls of every kind of module. It keeps nothing that cannot be pickled."""

    def __init__(self, checked: Checked) -> None:
        from pt2kit.checks.meta_doubts import find_doubt, sound_devices

        self.where = checked.model.where
        self.rank = None if checked.ranks is None else RankCheck(checked)
        self._doubt = find_doubt(checked)
        self._sound_on = {"meta", *sound_devices(checked)}

    def __call__(self, values: Callable[[], Iterable[Any]]) -> None:
        """Check a call. `values` gives its weights and inputs, and is seldom asked."""
        if self._doubt is not None:  # A blank gets its weights in many ways, and a call sees all.
            tensors = (value for value in values() if isinstance(value, torch.Tensor))
            self.require_sound_on({tensor.device.type for tensor in tensors})
        if self.rank is not None:
            self.rank.require_own_rank()
            self.rank.require_one_version(values)

    def require_sound_on(self, device_types: set[str]) -> None:
        """Refuse these kinds of device, if the trace on ``meta`` may be wrong for any of them."""
        from pt2kit.checks.meta_doubts import doubt_error

        if self._doubt is not None and not device_types <= self._sound_on:
            raise doubt_error(self.where, self._doubt)


def preconditions_of(checked: Checked) -> Preconditions | None:
    """The program's preconditions. Most have none, and their calls then pay nothing."""
    if checked.ranks is None and not checked.is_traced_on_meta:
        return None
    check = Preconditions(checked)
    return None if check.rank is None and check._doubt is None else check
