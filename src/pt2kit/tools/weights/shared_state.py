"""The state that an archive's models share, which new weights for some of them must not part."""

from __future__ import annotations

from pt2kit.archive.lookalikes import Lookalikes, find_lookalikes, open_question
from pt2kit.archive.sharing import state_of
from pt2kit.schema.values import Storage, Tensor, tensors_in
from pt2kit.tools.rewrite.contents import Contents

_SAY_FIRST = (
    "New values for only some would part it. Say which first, with the option share_state of "
    "convert, or give all of them the values."
)


class StateKeeper:
    """Keeps shared state shared. Make it before the weights change, and `restore` after."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        #: For each storage that a model writes to, all the tensors that lie in it.
        self._holders: dict[Storage, list[Tensor]] = {}
        self._lookalikes: list[Lookalikes] = []
        programs = contents.programs
        builds = contents.builds
        if len({*programs, *builds}) < 2:
            return
        self._lookalikes = find_lookalikes(programs, builds)
        tables = {name: dict(build.weights) for name, build in builds.items()}
        tables |= {name: checked.model.weights() for name, checked in programs.items()}
        shared = [one for one in state_of(programs, builds) if len(one.models) > 1]
        for tensor in tensors_in([tables[model][n] for one in shared for model, n in one.weights]):
            if tensor.storage is not None:
                self._holders.setdefault(tensor.storage, []).append(tensor)
        for tensor in tensors_in([builds[name].weights for name in builds if name in programs]):
            if tensor.storage in self._holders:
                self._holders[tensor.storage].append(tensor)

    def restore(self, label: str) -> None:
        """Give state that has new values in one model the same in all that share it."""
        for old, tensors in self._holders.items():
            new = next((tensor.storage for tensor in tensors if tensor.storage is not old), old)
            for tensor in tensors:
                tensor.storage = new
        if not self._lookalikes:
            return
        # Unequal values would make a loader stop asking whether they are one state.
        now = find_lookalikes(self._contents.programs, self._contents.builds)
        kept = {_names(one) for one in now}
        if parted := [one for one in self._lookalikes if _names(one) not in kept]:
            raise open_question(label, parted, _SAY_FIRST)


def _names(lookalikes: Lookalikes) -> frozenset[tuple[str, str]]:
    return frozenset((weight.model, weight.name) for weight in lookalikes.weights)
