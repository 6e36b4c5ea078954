"""An archive that is being planned."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pt2kit.archive import paths
from pt2kit.archive.finder import Finder
from pt2kit.container import Buffer, Entry, Payload
from pt2kit.container.payloads import resized
from pt2kit.container.zip_writer import Shared
from pt2kit.schema.dtypes import DType
from pt2kit.schema.manifest import FORMAT_VERSIONS, Manifest
from pt2kit.schema.values import Storage, Tensor, Value
from pt2kit.versions.releases import Release


class Draft:
    """The members of an archive for one release, planned in memory and without tensor data.

    With `is_explicit` the release must read the result, so a critical feature is an error.
    """

    def __init__(self, release: Release, *, is_explicit: bool, protocol: int = 2) -> None:
        self.release, self.is_explicit, self.protocol = release, is_explicit, protocol
        self.is_flat = release.layout == "flat"
        self.manifest, self.payloads = Manifest(FORMAT_VERSIONS[0]), Payloads()
        self.entries: list[Entry] = []
        #: The file in which builds have each storage, as each dtype on each kind of device.
        self.pickled_weights: dict[tuple[Storage, DType, str], str] = {}

    def add_file(self, name: str, data: Payload | bytes) -> None:
        self.entries.append(Entry(name, Buffer(data) if isinstance(data, bytes) else data))


class Payloads:
    """Which member each storage goes to.

    Within a program one member is one storage, so that aliasing survives and two zeroed buffers
    stay two. Across programs, equal bytes share a member.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._counts: Counter[str] = Counter()
        self._first_seen: dict[Storage, tuple[str, str]] = {}
        #: By stem, the members of earlier programs that this one has not taken.
        self._earlier: defaultdict[str, Finder] = defaultdict(Finder)
        self._used: list[tuple[str, Entry]] = []
        #: By member, the payloads that were found there instead of being placed.
        self._equals: defaultdict[str, list[Payload]] = defaultdict(list)
        self.begin("")

    def begin(self, model: str) -> None:
        """What follows belongs to another program."""
        for stem, entry in self._used:
            self._earlier[stem].add([entry])
        self._model, self._used = model, []
        self._raw: dict[tuple[Storage, str, DType | None], str] = {}
        self._locations: dict[Storage, str] = {}
        #: For this program's entry in the manifest.
        self.same_storage: dict[str, tuple[str, str]] = {}

    def place(self, payload: Payload, stem: str, is_private: bool = False) -> str:
        """The member for `payload`: `stem` and a number, unless another program has these bytes."""
        if (name := None if is_private else self._earlier[stem].claim(payload)) is None:
            name = f"{stem}{self._counts[stem]}"
            self._counts[stem] += 1
            self.entries.append(Entry(name, payload))
        else:
            self._equals[name].append(payload)
        self._used += [] if is_private else [(stem, Entry(name, payload))]
        return name

    def members(self) -> Iterator[Entry]:
        """The entries, with what the writer needs to notice that equal weights have parted."""
        for name, payload in self.entries:
            equals = [other for other in self._equals.get(name, ()) if other is not payload]
            yield Entry(name, Shared(payload, equals) if equals else payload)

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
            value.storage.data = resized(value.storage.data, value.storage.data.size + missing)
