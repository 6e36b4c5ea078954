"""Threads that live for one call.

concurrent.futures is slow to import and refuses work in exit handlers, where people do save.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")
OnBytes = Callable[[int], object]
Task = Callable[[], int]
"""Does some work and returns the number of bytes it covered."""
_AWAKE = 0.1  # On Windows, Ctrl-C does not end a wait without a limit.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _start(work: Callable[[], None]) -> threading.Thread | None:
    thread = threading.Thread(target=work, name="pt2kit", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Out of threads, or the interpreter is exiting.
        return None
    return thread


def run_tasks(
    tasks: Sequence[Task],
    workers: int,
    on_bytes: OnBytes | None = None,
    *,
    can_abandon: bool = False,
) -> None:
    """Run every task on up to `workers` threads, of which the caller's is one.

    Only the caller runs `on_bytes`. No task is still running when this returns or raises, unless
    `can_abandon`: a task that waits for a server must not hold up an error or Ctrl-C.
    """
    waiting = deque(tasks)
    finished: deque[int] = deque()
    errors: list[BaseException] = []

    def step() -> bool:
        try:
            task = waiting.popleft()
        except IndexError:
            return False
        finished.append(task())
        return True

    def assist() -> None:
        try:
            while step():
                pass
        except BaseException as error:
            errors.append(error)
            waiting.clear()

    def report() -> None:
        while on_bytes is not None and finished:
            on_bytes(finished.popleft())

    threads: list[threading.Thread | None] = []
    try:
        threads.extend(_start(assist) for _ in range(min(workers, len(tasks)) - 1))
        while step():
            report()
        for thread in filter(None, threads):
            while can_abandon and thread.is_alive() and not errors:
                thread.join(_AWAKE)
                report()
    finally:
        waiting.clear()
        for thread in filter(None, () if can_abandon else threads):
            thread.join()
    if errors:
        raise errors[0]
    report()


@contextmanager
def in_background(consume: Callable[[T], object], depth: int) -> Iterator[Callable[[T], object]]:
    """A function that hands an item to `consume` on another thread, at most `depth` items ahead.

    An error there is raised by a later call or by the block's end, when that thread has ended too.
    """
    items: SimpleQueue[T | None] = SimpleQueue()
    room: SimpleQueue[None] = SimpleQueue()
    errors: list[BaseException] = []

    def work() -> None:
        while (item := items.get()) is not None:
            try:
                if not errors:
                    consume(item)
            except BaseException as error:
                errors.append(error)
            room.put(None)

    def hand_over(item: T) -> None:
        items.put(item)
        room.get()
        if errors:
            raise errors[0]

    for _ in range(depth):
        room.put(None)
    thread = None
    try:
        thread = _start(work)
        yield consume if thread is None else hand_over
    finally:
        items.put(None)
        if thread is not None:
            thread.join()
    if errors:
        raise errors[0]


class Lookahead(Generic[T]):
    """The results of tasks, which helpers work out in order while `budget` covers their sizes."""

    def __init__(
        self, tasks: Sequence[Callable[[], T]], sizes: Sequence[int], budget: int, workers: int
    ) -> None:
        self._tasks, self._budget = tasks, budget
        self._ends = list(accumulate(sizes, initial=0))
        self._done: dict[int, T | BaseException] = {}
        #: The first task whose result is still wanted, and the first that has not begun.
        self._first = self._next = 0
        self._change = threading.Condition()
        for _ in range(min(workers, len(tasks))):
            _start(self._assist)

    def result(self, number: int) -> T | None:
        """None if a later one has been asked for. Those before it are dropped, but for the last."""
        with self._change:
            if number < self._first:
                return None
            if number - 1 > self._first:
                self._first = number - 1
                self._done = {n: result for n, result in self._done.items() if n >= self._first}
                self._change.notify_all()
            is_mine = number >= self._next
            if number > self._next:  # The one before it was passed over, and will never be done.
                self._first = number
            self._next = max(self._next, number + 1)
        if is_mine:
            self._run(number)
        with self._change:
            while number >= self._first and number not in self._done:
                self._change.wait(_AWAKE)
            result = self._done.get(number)
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        """It waits for no task."""
        with self._change:
            self._first = self._next = len(self._tasks)
            self._done = {}
            self._change.notify_all()

    def _assist(self) -> None:
        while True:
            with self._change:
                self._change.wait_for(self._may_go_on)
                if (number := self._next) == len(self._tasks):
                    return
                self._next += 1
            self._run(number)

    def _may_go_on(self) -> bool:
        is_over = self._next == len(self._tasks)
        return is_over or self._ends[self._next] - self._ends[self._first] < self._budget

    def _run(self, number: int) -> None:
        result: T | BaseException
        try:
            result = self._tasks[number]()
        except BaseException as error:
            result = error
        with self._change:
            if number >= self._first:
                self._done[number] = result
                self._change.notify_all()
