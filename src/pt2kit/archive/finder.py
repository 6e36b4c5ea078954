"""The search for equal weights, so that each is stored once."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable

from pt2kit.container import Payload, same_bytes
from pt2kit.container.payloads import crc_of, peek, resized, spans_of
from pt2kit.container.read_plan import fetch

#: torch pads each storage in a blob to a multiple of this, with zeros.
_ALIGNMENT = 64
#: Up to this many candidates are compared directly, which stops at the first difference.
_FEW = 4

_Stored = tuple[str, Payload]


class Finder:
    """Stored payloads by their content. Each is found once, so two storages stay two."""

    def __init__(self, stored: Iterable[_Stored] = ()) -> None:
        self._alike: defaultdict[tuple[int, bytes], _Candidates] = defaultdict(_Candidates)
        self._likenesses: dict[Payload, tuple[int, bytes]] = {}
        self.add(stored)

    def add(self, stored: Iterable[_Stored]) -> None:
        for location, payload in stored:
            self._alike[self._likeness(payload)].add(location, payload)

    def claim(self, payload: Payload, needed: int | None = None) -> str | None:
        """Where `payload` is stored, or else its first `needed` bytes, whatever follows them."""
        candidates = self._alike.get(self._likeness(payload)) if self._alike else None
        return None if candidates is None else candidates.claim(payload, needed)

    def _likeness(self, payload: Payload) -> tuple[int, bytes]:
        # Kept, so that a weight which another thread is updating still finds itself.
        if payload not in self._likenesses:
            self._likenesses[payload] = likeness(payload)
        return self._likenesses[payload]


def likeness(payload: Payload) -> tuple[int, bytes]:
    """What a payload has in common with its equals, and with its padded copy."""
    return -(-payload.size // _ALIGNMENT), peek(payload, 0, _ALIGNMENT).ljust(_ALIGNMENT, b"\0")


def fetch_alike(groups: Iterable[Iterable[Payload]]) -> None:
    """From servers, get in two rounds what comparing the payloads of each group would read."""
    lists = [list(dict.fromkeys(group)) for group in groups]
    lists = [one for one in lists if one[1:] and any(spans_of(p, 0, p.size) for p in one)]
    fetch((payload for group in lists for payload in group), first=_ALIGNMENT)
    alike: defaultdict[object, list[Payload]] = defaultdict(list)
    for number, group in enumerate(lists):
        for payload in group:
            alike[number, likeness(payload)].append(payload)
    fetch(payload for group in alike.values() if group[1:] for payload in group)


class _Candidates:
    """Payloads of one size that start alike, as many fine-tunes of one embedding do."""

    def __init__(self) -> None:
        self._free: dict[str, Payload] = {}
        self._added: list[_Stored] = []
        #: For each `needed`: how many of `_added` are listed, and their locations by digest.
        self._listed: dict[int | None, int] = {}
        self._by_digest: defaultdict[object, deque[str]] = defaultdict(deque)
        self._digests: dict[tuple[Payload, int | None], object] = {}

    def add(self, location: str, payload: Payload) -> None:
        self._free[location] = payload
        self._added.append((location, payload))

    def claim(self, payload: Payload, needed: int | None) -> str | None:
        is_crowded = len(self._free) > _FEW
        for location in self._with_digest_of(payload, needed) if is_crowded else self._free:
            other = self._free.get(location)
            if other is not None and _matches(other, payload, needed):
                del self._free[location]
                return location
        return None

    def _with_digest_of(self, payload: Payload, needed: int | None) -> deque[str]:
        for location, other in self._added[self._listed.get(needed, 0) :]:
            if location in self._free:
                self._by_digest[self._digest(other, needed)].append(location)
        self._listed[needed] = len(self._added)
        locations = self._by_digest[self._digest(payload, needed)]
        while locations and locations[0] not in self._free:
            locations.popleft()
        return locations

    def _digest(self, payload: Payload, needed: int | None) -> object:
        if (payload, needed) not in self._digests:
            part = payload if needed is None else resized(payload, needed)
            self._digests[payload, needed] = needed, crc_of(part)
        return self._digests[payload, needed]


def _matches(stored: Payload, payload: Payload, needed: int | None) -> bool:
    if stored is payload or needed is None:
        return stored is payload or same_bytes(stored, payload)
    return stored.size >= needed and same_bytes(resized(stored, needed), resized(payload, needed))
