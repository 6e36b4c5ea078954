"""Threads that live for one call.

concurrent.futures is slow to import and refuses work in exit handlers, where people do save.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
OnBytes = Callable[[int], object]
Task = Callable[[], int]
"""Does some work and returns the number of bytes it covered."""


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


def run_tasks(tasks: Sequence[Task], workers: int, on_bytes: OnBytes | None = None) -> None:
    """Run every task on up to `workers` threads, of which the caller's is one.

    No task is still running when this returns or raises. Only the caller runs `on_bytes`.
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
    finally:
        waiting.clear()
        for thread in filter(None, threads):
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
