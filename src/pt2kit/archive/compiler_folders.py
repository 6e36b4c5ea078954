"""A build's files without the folders of the machine that compiled it.

The generated source ends with the compiler's commands, which name those folders. The library has
them in its error messages and its line tables.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Final

from pt2kit.container import Buffer, Payload, read_all
from pt2kit.container.payloads import Span, peek, spans_of, split

_COMMANDS: Final = re.compile(rb"^// (?:Compile|Link) cmd\r?\n(.*)", re.MULTILINE)
_WORD: Final = re.compile(rb"""(?:"[^"]*"|'[^']*'|[^\s"'])+""")
_PATH: Final = re.compile(
    rb"(?:(?P<search>-[IL]|/I|/LIBPATH:)|/F[eop])?(?P<path>(?:/|[A-Za-z]:[/\\]).+)"
)
#: A GPU kernel, whose folder the loader replaces with its own, or its source.
_KERNEL: Final = re.compile(rb'(?:"|kernel path: )(/[^"\n]+)/[^"/\n]+\.(?:cubin|hsaco|spv|py)\b')
_SOURCES: Final = (".cpp", ".h")
_ELF: Final = b"\x7fELF"
#: A shorter name could stand among the weights by chance.
_SHORTEST: Final = 8
_LONGEST: Final = 4096
_STEP: Final = 1 << 20


def without_folders(files: Mapping[str, Payload], library: str | None) -> dict[str, Payload]:
    """Blank those folders in `files`. Sources without a library keep them, to be compiled."""
    result = dict(files)
    if library is None:
        return result
    sources = {name: read_all(file) for name, file in files.items() if name.endswith(_SOURCES)}
    folders, linked = _named_in(b"\n".join(sources.values()))
    if not folders:
        return result
    choices = map(re.escape, sorted(folders, key=len, reverse=True))
    in_source = re.compile(rb"(?:%s)(?![\w.-])" % b"|".join(choices))
    for name, text in sources.items():
        result[name] = Buffer(in_source.sub(b".", text))
    # An edit would break the signature of another system's library.
    if peek(files[library], 0, len(_ELF)) == _ELF:
        result[library] = _Blanked(files[library], _places_in(files[library], folders, linked))
    return result


def _named_in(source: bytes) -> tuple[set[bytes], bytes]:
    """The folders, and the arguments with which the library finds others when it is loaded."""
    folders = set(_KERNEL.findall(source))
    linked = []
    for command in _COMMANDS.findall(source):
        words = [re.sub(rb"[\"']", b"", word) for word in _WORD.findall(command)]
        for before, word in pairwise(words):
            is_library = re.search(rb"\.so(\.\d+)*$", word) and before != b"-o"
            if is_library or b"rpath" in before + word:
                linked.append(word)
            found = _PATH.fullmatch(word)
            if found is None:
                continue
            is_folder = found["search"] or before == b"/I"
            folder = found["path"] if is_folder else re.sub(rb"[^/\\]*$", b"", found["path"])
            folders.add(folder.rstrip(b"/\\"))
    return folders - {b""}, b" ".join(linked)


def _places_in(library: Payload, folders: set[bytes], linked: bytes) -> list[tuple[int, int]]:
    """Where each folder starts and stops. The compiler's own headers are in none of `folders`."""
    known = {folder for folder in folders if len(folder) >= _SHORTEST and folder not in linked}
    choices = [re.escape(folder[1:]) for folder in sorted(known, key=len, reverse=True)]
    choices.append(rb"[ -~]{1,%d}?(?=/include[/\0])" % (_LONGEST // 2))
    # A pattern that starts with a plain character is searched for many times faster.
    pattern = re.compile(rb"/(?<![\w./-]/)(?:%s)(?=[/\0])" % b"|".join(choices))
    places: set[tuple[int, int]] = set()
    held = b""
    start = 0
    for chunk in split(library.chunks(), _STEP):
        held += chunk
        for found in pattern.finditer(held):
            places.add((start + found.start(), start + found.end()))
        start += max(len(held) - _LONGEST, 0)
        held = held[-_LONGEST:]
    return sorted(places)


class _Blanked:
    """A payload with underscores in some places, so that nothing in it moves."""

    def __init__(self, payload: Payload, places: list[tuple[int, int]]) -> None:
        self._payload = payload
        self._places = places
        self.size = payload.size

    def chunks(self) -> Iterator[bytes | memoryview]:
        position = 0
        for chunk in split(self._payload.chunks(), _STEP):
            piece = bytearray(chunk)
            for start, stop in self._places:
                first = max(start - position, 0)
                last = min(stop - position, len(piece))
                if first < last:
                    piece[first:last] = b"_" * (last - first)
            position += len(piece)
            yield bytes(piece)

    def spans(self, start: int, stop: int, is_peek: bool) -> list[Span]:
        return spans_of(self._payload, start, stop, is_peek)
