"""The weights that lie inside a build's library, found without loading it."""

from __future__ import annotations

import struct
from typing import Final, NamedTuple

from pt2kit.container import Payload, Window, read_all

_MAGIC: Final = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_SECTION_TABLE = struct.Struct("<40xQ12xH2x")
_SECTION = struct.Struct("<4xI8xQQQI20x")
_SYMBOL = struct.Struct("<I2xHQ8x")
_DYNAMIC_SYMBOLS: Final = 11
_START: Final = b"_binary_constants_bin_start\0"
_END: Final = b"_binary_constants_bin_end\0"
#: Large weights follow the library. In their place it has their size, and a mark that ends them.
_APPENDED = struct.Struct("<Q8s")


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


def weight_bytes(library: Payload) -> Payload | None:
    """Find the weights, laid out as in a blob, if this is an ELF file that says where they are."""
    try:
        start, end = _symbol_offsets(library)
        inside = Window(library, start, end - start)
        if inside.size == _APPENDED.size:
            size, mark = _APPENDED.unpack(read_all(inside))
            if _read(library, library.size - len(mark), len(mark)) == mark:
                return Window(library, library.size - size, size)
    except (ValueError, LookupError, struct.error):
        return None
    return inside


def _symbol_offsets(library: Payload) -> tuple[int, int]:
    header = _read(library, 0, _SECTION_TABLE.size)
    if not header.startswith(_MAGIC):
        raise ValueError("not an ELF file")
    offset, count = _SECTION_TABLE.unpack(header)
    table = _read(library, offset, count * _SECTION.size)
    sections = [_Section(*fields) for fields in _SECTION.iter_unpack(table)]
    (symbols,) = (section for section in sections if section.kind == _DYNAMIC_SYMBOLS)
    names = _read(library, sections[symbols.link].offset, sections[symbols.link].size)
    found = {}
    for name, number, address in _SYMBOL.iter_unpack(_read(library, symbols.offset, symbols.size)):
        if names.startswith((_START, _END), name):
            section = sections[number]
            found[names.startswith(_START, name)] = address - section.address + section.offset
    return found[True], found[False]


def _read(payload: Payload, start: int, size: int) -> bytes:
    return read_all(Window(payload, start, size))
