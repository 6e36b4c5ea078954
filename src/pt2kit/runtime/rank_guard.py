"""What a call with collectives checks, since a mismatch between ranks gives no error by itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pt2kit.checks import Checked
from pt2kit.compat.process_groups import group_named, has_process_group
from pt2kit.errors import RankError
from pt2kit.objects.preconditions import Preconditions, preconditions_of


class _Use:
    """Of one group, by all the modules of the process."""

    def __init__(self) -> None:
        self.lock, self.has_clashed = threading.Lock(), False


_uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()


def guard_for(checked: Checked) -> Guard | None:
    check = preconditions_of(checked)
    return None if check is None else Guard(check)


class Guard:
    """The `Preconditions`, and the sole use of the program's groups while the call lasts."""

    def __init__(self, check: Preconditions) -> None:
        self._check = check
        self._where = check.where

    @contextmanager
    def call(self, values: Callable[[], Iterable[Any]]) -> Iterator[None]:
        """The groups may have been made after the load, or made again."""
        groups = {} if self._check.rank is None else self._check.rank.ranks.groups
        with ExitStack() as stack:
            for name, members in groups.items():
                # The check says so if a group is missing.
                if members[1:] and has_process_group() and (group := group_named(name)):
                    stack.enter_context(self._alone_on(group))
            self._check(values)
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
