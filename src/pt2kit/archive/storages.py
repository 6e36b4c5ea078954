"""Members to `Storage` records, so that what was one storage when saved is one again."""

from __future__ import annotations

from pt2kit.archive import paths
from pt2kit.archive.index import Index
from pt2kit.archive.torch_files import read_saved, split_saved
from pt2kit.container import Member
from pt2kit.schema.values import Storage, Value

#: For a whole archive: a program and a location, to the storage and the member that holds it.
Known = dict[tuple[str, str], tuple[Storage, Member]]


class Storages:
    """One program's view of the payloads."""

    def __init__(
        self, index: Index, model: str, same_storage: dict[str, tuple[str, str]], known: Known
    ) -> None:
        self.index, self.model, self.same_storage, self.known = index, model, same_storage, known
        self._nested: dict[str, dict[str, Member]] = {}

    def at(self, location: str) -> Storage:
        """The storage in a member, or under a key of a ``torch.save`` member."""
        if location in self.index.members or "#" not in location:
            return self._record(location, self.index.member(location))
        name, _, key = location.rpartition("#")
        return self._record(location, self._inside(name)[f"data/{key}"])

    def saved(self, name: str) -> Value:
        """The value in a ``torch.save`` member. An empty member stands for None."""
        if not self.index.member(name).size:
            return None
        return read_saved(
            self._inside(name),
            lambda key, member: self._record(paths.nested(name, key), member),
            self.index.limits,
            self.index.where(name),
        )

    def _inside(self, name: str) -> dict[str, Member]:
        if name not in self._nested:
            members = self.index.member(name).nested()
            self._nested[name] = split_saved(members, self.index.where(name))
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
