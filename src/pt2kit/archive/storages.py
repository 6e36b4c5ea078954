"""Members to `Storage` records, so that what was one storage when saved is one again."""

from __future__ import annotations

from bisect import bisect_left

from pt2kit.archive import paths
from pt2kit.archive.directory import Directory
from pt2kit.archive.layouts.torch_save import read_saved, split_saved
from pt2kit.container import Member
from pt2kit.errors import CorruptArchiveError
from pt2kit.schema.values import Storage, Value

#: For a whole archive: a program and a location, to the storage and the member that holds it.
Known = dict[tuple[str, str], tuple[Storage, Member]]


class Storages:
    """One program's view of the payloads."""

    def __init__(
        self,
        directory: Directory,
        model: str,
        same_storage: dict[str, tuple[str, str]],
        known: Known,
    ) -> None:
        self.directory, self.model, self.same_storage, self.known = (
            directory,
            model,
            same_storage,
            known,
        )
        self._nested: dict[str, dict[str, Member]] = {}
        self._spans: dict[str, list[tuple[int, int]]] = {}

    def at(self, location: str) -> Storage:
        """The storage in a member, in a range of one, or under a key of a ``torch.save`` one."""
        if location not in self.directory.members:
            if (part := paths.split_part(location)) is not None:
                return self._record(location, self._part(*part))
            name, is_nested, key = location.rpartition("#")
            if is_nested and (member := self._inside(name).get(f"data/{key}")) is not None:
                return self._record(location, member)
        return self._record(location, self.directory.member(location))

    def saved(self, name: str) -> Value:
        """The value in a ``torch.save`` member. An empty member stands for None."""
        if not self.directory.member(name).size:
            return None
        return read_saved(
            self._inside(name),
            lambda key, member: self._record(paths.nested(name, key), member),
            self.directory.limits,
            self.directory.where(name),
        )

    def _part(self, name: str, start: int, size: int) -> Member:
        part, span = self.directory.member(name).part(start, size), (start, start + size)
        spans = self._spans.setdefault(name, [])
        place = bisect_left(spans, span)
        if size and spans[place : place + 1] != [span]:
            # Each range becomes its own copy, so overlaps would also multiply the memory.
            if any(a < span[1] and start < b for a, b in spans[max(place - 1, 0) : place + 1]):
                raise CorruptArchiveError(
                    f"{self.directory.where(name)}: two storages overlap in the {size:,} bytes "
                    f"from {start:,} on.",
                    "Package the model again.",
                )
            spans.insert(place, span)
        return part

    def _inside(self, name: str) -> dict[str, Member]:
        if name not in self._nested:
            members = self.directory.member(name).nested()
            self._nested[name] = split_saved(members, self.directory.where(name))
        return self._nested[name]

    def _record(self, location: str, member: Member) -> Storage:
        own = (self.model, location)
        storage, first = self.known.setdefault(
            self.same_storage.get(location, own), (Storage(member), member)
        )
        if (first.size, first.crc) == (member.size, member.crc):
            return storage
        # One of the copies was replaced since the save, so they are no longer one.
        return self.known.setdefault((self.model, f"{location}#own"), (Storage(member), member))[0]
