"""The fixed records of a zip file (PKWARE's APPNOTE, section 4.3), and its member names."""

from __future__ import annotations

from collections.abc import Iterable
from struct import Struct

from pt2kit.errors import BadNameError, quote

# signature, version needed, flags, method, time, date, CRC, stored size, size,
# name length, extra length
LOCAL = Struct("<4s5H3L2H")
LOCAL_SIGNATURE = b"PK\x03\x04"

# signature, CRC, stored size, size
DESCRIPTOR = Struct("<4s3L")
DESCRIPTOR64 = Struct("<4sL2Q")
DESCRIPTOR_SIGNATURE = b"PK\x07\x08"

# signature, version made by, version needed, flags, method, time, date, CRC, stored size, size,
# name length, extra length, comment length, disk, internal and external attributes, offset
CENTRAL = Struct("<4s6H3L5H2L")
CENTRAL_SIGNATURE = b"PK\x01\x02"

# signature, length of the rest, version made by, version needed, disk, disk of the index,
# entries on this disk, entries, size of the index, offset of the index
END64 = Struct("<4sQ2H2L4Q")
END64_SIGNATURE = b"PK\x06\x06"

# signature, disk of END64, offset of END64, disks
LOCATOR = Struct("<4sLQL")
LOCATOR_SIGNATURE = b"PK\x06\x07"

# signature, disk, disk of the index, entries on this disk, entries, size of the index,
# offset of the index, comment length
END = Struct("<4s4H2LH")
END_SIGNATURE = b"PK\x05\x06"

# kind, length
EXTRA = Struct("<2H")
EXTRA_ZIP64 = 1

STORED = 0
DEFLATED = 8

FLAG_ENCRYPTED = 1 << 0 | 1 << 6
FLAG_DESCRIPTOR = 1 << 3
FLAG_UTF8 = 1 << 11

# A field that holds its maximum defers to a zip64 record.
#: A zip comment of this mark and a SHA-256 in hexadecimal, which is that of all bytes before it.
DIGEST_MARK = b"pt2kit sha256:"
DIGEST_DIGITS = 64
MAX16 = 0xFFFF
MAX32 = 0xFFFFFFFF


def decode_name(raw: bytes) -> str:
    # Many tools write UTF-8 without setting the flag for it; the format's default is CP437.
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp437")


def normalise_name(name: str) -> str | None:
    """The name as we spell it, or None for a directory entry or a desktop's litter."""
    path = name.replace("\\", "/")
    parts = path.split("/")
    if "\0" in path:
        raise BadNameError(f"the member name {quote(name)} has a NUL in it.")
    if ".." in parts:
        raise BadNameError(f"the member name {quote(name)} points outside the archive.")
    if "" in parts or "." in parts:
        if not parts[-1]:
            return None
        if not parts[0]:
            raise BadNameError(f"the member name {quote(name)} is an absolute path.")
        parts = [part for part in parts if part not in ("", ".")]
        if not parts:
            return None
        path = "/".join(parts)
    if path[1:2] == ":" and path[0].isalpha():
        raise BadNameError(f"the member name {quote(name)} starts with a drive.")
    if "__MACOSX" in parts or parts[-1] == ".DS_Store" or parts[-1].startswith("._"):
        return None
    return path


def refuse_duplicates(names: Iterable[str]) -> None:
    """Case is ignored, as torch's reader and many file systems ignore it."""
    seen: dict[str, str] = {}
    for name in names:
        key = name.casefold()
        if key in seen:
            raise BadNameError(
                f"two members share a name, ignoring case: {quote(seen[key])} and {quote(name)}."
            )
        seen[key] = name


def encode_name(name: str) -> bytes:
    """The bytes to write for `name`, which must read back unchanged."""
    if normalise_name(name) != name:
        raise BadNameError(
            f"the member name {quote(name)} would not read back as written.",
            "Use a relative path with no backslash, empty part or '.', and not .DS_Store, "
            "__MACOSX or ._*",
        )
    try:
        raw = name.encode()
    except UnicodeEncodeError:
        raise BadNameError(f"the member name {quote(name)} is not valid Unicode.") from None
    if len(raw) > MAX16:
        raise BadNameError(f"the member name {quote(name)} is longer than {MAX16:,} bytes.")
    return raw
