"""Finding a build's weights among bytes that are stored already, and joining them in a blob."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pt2kit.container import Buffer, Payload, Window, read_all, same_bytes

#: torch pads each storage in a blob to a multiple of this, with zeros.
_ALIGNMENT = 64


class Joined:
    """Payloads end to end."""

    def __init__(self, parts: Iterable[Payload]) -> None:
        self.parts = list(parts)
        self.size = sum(part.size for part in self.parts)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for part in self.parts:
            yield from part.chunks()


def resized(payload: Payload, size: int) -> Payload:
    """Cut, or padded with zeros."""
    if size > payload.size:
        return Joined([payload, Buffer(bytes(size - payload.size))])
    return payload if size == payload.size else Window(payload, 0, size)


class Finder:
    """Stored payloads by their content. Each is found once, so two storages stay two."""

    def __init__(self, stored: Iterable[tuple[str, Payload]]) -> None:
        self._unclaimed: dict[tuple[int, bytes], dict[str, Payload]] = {}
        for location, payload in stored:
            self._unclaimed.setdefault(_likeness(payload), {})[location] = payload

    def claim(self, payload: Payload, needed: int) -> str | None:
        """Where the first `needed` bytes of `payload` are stored, if they are."""
        candidates = self._unclaimed.get(_likeness(payload), {})
        for location, other in candidates.items():
            if other is payload or (
                other.size >= needed
                and same_bytes(resized(other, needed), resized(payload, needed))
            ):
                del candidates[location]
                return location
        return None


def _likeness(payload: Payload) -> tuple[int, bytes]:
    """What a payload has in common with its padded copy."""
    return -(-payload.size // _ALIGNMENT), read_all(resized(payload, _ALIGNMENT))
