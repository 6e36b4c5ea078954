"""The one planner of remote reads: neighbouring ranges are joined, and requests run in parallel.

A caller says which payloads it is about to read. For local files that costs nothing.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Final

from pt2kit.container.payloads import Payload, Span, spans_of
from pt2kit.container.threads import Lookahead, run_tasks

#: The most that one request asks for.
PART: Final = 8 << 20
#: Unwanted bytes that cost less than another request.
GAP: Final = 64 << 10
#: Requests at a time.
PARALLEL: Final = 16
_WASTE: Final = 16
_HEADERS: Final = 256


def requests_for(spans: Iterable[Span]) -> list[Span]:
    """In the order of their use, and without what is at hand. What is used twice is kept."""
    spans = list(spans)
    uses = Counter(span[:3] for span in spans)
    kept = {span[:3] for span in spans if span.is_kept or uses[span[:3]] > 1}
    requests: list[Span] = []
    for source, first, last in uses:
        is_kept = (source, first, last) in kept
        for start, stop in source.missing(first, last):
            if requests and _can_join(requests[-1], Span(source, start, stop, is_kept)):
                joined = requests.pop()
                start, stop = joined.start, max(joined.stop, stop)
            parts = range(start, stop, PART)
            requests += [Span(source, at, min(at + PART, stop), is_kept) for at in parts]
    return requests


def _can_join(first: Span, second: Span) -> bool:
    if first.source is not second.source or first.is_kept != second.is_kept:
        return False
    return first.start <= second.start <= first.stop + allowed_gap(second.stop - second.start)


def allowed_gap(size: int) -> int:
    """The unwanted bytes that are worth fetching to save the request for `size` wanted ones."""
    return min(GAP, max(_HEADERS, size // _WASTE))


def workers_for(requests: Iterable[Span]) -> int:
    return PARALLEL if all(request.source.concurrent for request in requests) else 1


def fetch_spans(spans: Iterable[Span]) -> None:
    """Fetch them now, and keep them until their files are closed."""
    ordered = sorted(spans, key=lambda span: (id(span.source), span.start))
    requests = requests_for(span._replace(is_kept=True) for span in ordered)
    tasks = [partial(_keep, request) for request in requests]
    run_tasks(tasks, workers_for(requests), can_abandon=True)


def _keep(request: Span) -> int:
    return len(request.source.download(*request[1:]))


def fetch(payloads: Iterable[Payload], first: int | None = None) -> None:
    """For what will be read in any order or more than once. With `first`, enough to `peek` at."""
    is_peek = first is not None
    stops = ((one, one.size if first is None else min(first, one.size)) for one in payloads)
    if spans := [span for one, stop in stops for span in spans_of(one, 0, stop, is_peek)]:
        fetch_spans(spans)


@contextmanager
def read_ahead(payloads: Iterable[Payload], kept: Collection[Payload] = ()) -> Iterator[None]:
    """For a block that reads these once, in this order. The `kept` among them it may read again."""
    spans = [
        span._replace(is_kept=True) if payload in kept else span
        for payload in payloads
        for span in spans_of(payload, 0, payload.size)
    ]
    if not spans:
        yield
        return
    with closing(ReadAhead(requests_for(spans))):
        yield


class ReadAhead:
    """Requests that run before their bytes are read, in memory for `PARALLEL` parts."""

    def __init__(self, requests: list[Span]) -> None:
        self._requests = requests
        self._starts: dict[Any, list[tuple[int, int]]] = {}
        for number, request in enumerate(requests):
            self._starts.setdefault(request.source, []).append((request.start, number))
        tasks = [partial(request.source.download, *request[1:]) for request in requests]
        sizes = [max(request.stop - request.start, GAP) for request in requests]
        workers = workers_for(requests)
        self._ahead = Lookahead(tasks, sizes, PARALLEL * PART, workers if workers > 1 else 0)
        for source, starts in self._starts.items():
            starts.sort()
            source.plans = [*source.plans, self]

    def read(self, source: Any, offset: int, size: int) -> bytes:
        """Up to `size` bytes, and none if the plan lacks that offset or is past it."""
        starts = self._starts[source]
        at = bisect_right(starts, (offset, len(self._requests))) - 1
        if at < 0 or offset >= self._requests[starts[at][1]].stop:
            return b""
        start, number = starts[at]
        data = self._ahead.result(number)
        return b"" if data is None else bytes(memoryview(data)[offset - start :][:size])

    def close(self) -> None:
        for source in self._starts:
            source.plans = [plan for plan in source.plans if plan is not self]
        self._ahead.close()
