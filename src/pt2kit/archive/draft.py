"""Which member each storage goes to.

Within a program one member is one storage, so that aliasing survives and two zeroed buffers
stay two. Across programs, equal bytes share a member.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from pt2kit.archive import paths
from pt2kit.container import Buffer, Entry, Payload, Window, read_all, same_bytes
from pt2kit.schema.dtypes import DType
from pt2kit.schema.values import Storage, Tensor, Value

_HEAD_BYTES = 256


class Payloads:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._counts: Counter[str] = Counter()
        self._first_seen: dict[Storage, tuple[str, str]] = {}
        #: Members of earlier programs, by stem, size and first bytes.
        self._earlier: dict[tuple[str, int, bytes], list[Entry]] = {}
        self._fresh: list[tuple[str, Entry]] = []
        self.begin("")

    def begin(self, model: str) -> None:
        """What follows belongs to another program."""
        for stem, entry in self._fresh:
            self._earlier.setdefault(_likeness(stem, entry.payload), []).append(entry)
        self._model, self._fresh = model, []
        self._taken: set[str] = set()
        self._raw: dict[tuple[Storage, str, DType | None], str] = {}
        self._locations: dict[Storage, str] = {}
        #: For this program's entry in the manifest.
        self.same_storage: dict[str, tuple[str, str]] = {}

    def place(self, payload: Payload, stem: str) -> str:
        """The member for `payload`: `stem` and a number, unless another program has these bytes."""
        for entry in self._earlier.get(_likeness(stem, payload), ()) if self._earlier else ():
            is_free = entry.name not in self._taken
            if is_free and (entry.payload is payload or same_bytes(entry.payload, payload)):
                self._taken.add(entry.name)
                return entry.name
        entry = Entry(f"{stem}{self._counts[stem]}", payload)
        self._counts[stem] += 1
        self.entries.append(entry)
        self._fresh.append((stem, entry))
        return entry.name

    def raw(self, storage: Storage | None, stem: str, dtype: DType | None = None) -> str:
        """The member that holds a storage's bytes.

        Stock torch reads a member as one dtype, from one folder. Given a `dtype`, a storage
        therefore gets a member for each dtype and stem that views it.
        """
        if storage is None:
            return self.place(Buffer(b""), stem)
        key = (storage, stem, dtype)
        if key not in self._raw:
            self._raw[key] = self.place(storage.data, stem)
            self._note(storage, self._raw[key])
        return self._raw[key]

    def note_nested(self, member: str, storages: Sequence[Storage]) -> None:
        """Record the storages inside a ``torch.save`` member."""
        for key, storage in enumerate(storages):
            self._note(storage, paths.nested(member, key))

    def location(self, storage: Storage) -> str:
        """Where this program keeps a storage that was placed or noted."""
        return self._locations[storage]

    def _note(self, storage: Storage, location: str) -> None:
        self._locations.setdefault(storage, location)
        first = self._first_seen.setdefault(storage, (self._model, location))
        if first != (self._model, location):
            self.same_storage[location] = first


def pad_to_whole_elements(values: Iterable[Value]) -> None:
    """Stock torch reads whole elements. Every copy of a storage is padded, so they stay equal."""
    for value in values:
        is_stored = type(value) is Tensor and value.storage is not None
        if is_stored and (missing := -value.storage.data.size % value.dtype.itemsize):
            value.storage.data = _Padded(value.storage.data, missing)


def _likeness(stem: str, payload: Payload) -> tuple[str, int, bytes]:
    return stem, payload.size, read_all(Window(payload, 0, min(payload.size, _HEAD_BYTES)))


class _Padded:
    def __init__(self, payload: Payload, padding: int) -> None:
        self.payload, self.padding, self.size = payload, padding, payload.size + padding

    def chunks(self) -> Iterator[bytes | memoryview]:
        yield from self.payload.chunks()
        yield bytes(self.padding)
