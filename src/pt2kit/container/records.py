"""The fixed parts of a zip file, as in PKWARE's APPNOTE, section 4.3."""

from struct import Struct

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
MAX16 = 0xFFFF
MAX32 = 0xFFFFFFFF
