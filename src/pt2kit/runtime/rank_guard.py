"""What a call with collectives checks, since a mismatch between ranks gives no error by itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pt2kit.compat.process_groups import group_named, has_process_group
from pt2kit.errors import RankError
from pt2kit.objects.preconditions import Preconditions


class _Use:
    """The use of one group by all the modules of the process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.has_clashed = False


_uses: weakref.WeakKeyDictionary[Any, _Use] = weakref.WeakKeyDictionary()


class Guard:
    """The `Preconditions`, and the sole use of the program's groups while the call lasts."""

    def __init__(self, check: Preconditions) -> None:
        self._check = check
        self._where = check.where

    @contextmanager
    def call(self, values: Callable[[], Iterable[Any]], *, is_alone: bool) -> Iterator[None]:
        """Check a call and, if it `is_alone`, claim its groups as they now are."""
        groups = self._check.rank.ranks.groups if is_alone and self._check.rank else {}
        with ExitStack() as stack:
            for name, members in groups.items():
                # The check says so if a group is missing.
                if len(members) > 1 and has_process_group() and (group := group_named(name)):
                    stack.enter_context(self._alone_on(group))
            self._check(values)
            yield

    @contextmanager
    def _alone_on(self, group: Any) -> Iterator[None]:
        """Refuse an overlap. If calls waited, each rank could let another of them go first."""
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
