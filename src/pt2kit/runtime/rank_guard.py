"""What a call with collectives checks, since a mismatch between ranks gives no error by itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pt2kit.compat.process_groups import group_named
from pt2kit.errors import RankError
from pt2kit.objects.ranks import require_own_rank
from pt2kit.schema.program import Ranks


class _Use:
    """Of one group, by all the modules of the process."""

    def __init__(self) -> None:
        self.lock, self.has_clashed = threading.Lock(), False


_uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()


class RankGuard:
    def __init__(self, ranks: Ranks, where: str) -> None:
        self._ranks, self._where = ranks, where
        #: A digest of the archive's weights, until the other ranks have been seen to agree with it.
        self.unconfirmed: int | None = None

    @contextmanager
    def call(self, values: Callable[[], Iterable[Any]]) -> Iterator[None]:
        """The groups may have been made after the load, or made again.

        Only the first call asks for its `values`, to learn the device.
        """
        require_own_rank(self._ranks, self._where)
        groups = [group_named(n) for n, members in self._ranks.groups.items() if members[1:]]
        with ExitStack() as stack:
            for group in groups:
                stack.enter_context(self._alone_on(group))
            if self.unconfirmed is not None:
                self._confirm(self.unconfirmed, groups, values())
                self.unconfirmed = None
            yield

    @contextmanager
    def _alone_on(self, group: Any) -> Iterator[None]:
        """Waiting would not help: each rank could let another of the calls go first."""
        use = _uses.setdefault(group, _Use())
        if not use.has_clashed and use.lock.acquire(blocking=False):
            try:
                yield
            finally:
                use.lock.release()
            if not use.has_clashed:
                return
        use.has_clashed = True
        raise RankError(
            f"{self._where}: two calls have used one process group at once, so the ranks may no "
            "longer be working on the same one.",
            "Call from one thread at a time, in the same order on all ranks. Or load a module for "
            "each thread, each with a group of its own as mesh=.",
        )

    def _confirm(self, digest: int, groups: list[Any], values: Iterable[Any]) -> None:
        devices = [value.device for value in values if isinstance(value, torch.Tensor)]
        device = next((one for one in devices if one.type != "cpu"), torch.device("cpu"))
        # A folder has no digest, and is taken to agree with any.
        bounds = torch.tensor([digest, -digest if digest else -(1 << 62)], device=device)
        for group in groups if device.type != "meta" else ():
            torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group)
        if device.type != "meta" and (found := bounds.tolist())[0] > -found[1]:
            raise RankError(
                f"{self._where}: another rank has loaded an archive with other weights.",
                "Load one version on all ranks. Give each upload a name of its own.",
            )
