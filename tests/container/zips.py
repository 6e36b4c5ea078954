"""Small builders of zip files, sound and otherwise."""

import io
import random
import zipfile

from pt2kit.container import Buffer, Entry, Zip, open_container, read_all
from pt2kit.container.bulk import read_into

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def entries(files):
    return [Entry(name, Buffer(data)) for name, data in files.items()]


def ours(files):
    return read_all(Zip(entries(files)))


def theirs(files, method=zipfile.ZIP_STORED, *, comment=b"", zip64=False):
    """A zip made by zipfile, with the names exactly as given."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = comment
        for name, data in files.items():
            info = zipfile.ZipInfo()
            info.filename, info.compress_type = name, method
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(data)
    return out.getvalue()


def opened(data, **options):
    return open_container(io.BytesIO(data), **options)


def contents(f, **options):
    with open_container(f, **options) as container:
        return {name: member.read() for name, member in container.members.items()}


def filled(members, on_bytes=None):
    """The members' bytes by way of read_into."""
    buffers = [bytearray(member.size) for member in members]
    read_into(list(zip(members, map(memoryview, buffers), strict=True)), on_bytes)
    return buffers


def patched(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def flipped(data, offset, bit=0):
    return patched(data, offset, bytes([data[offset] ^ 1 << bit]))


class Pipe:
    """A stream that cannot seek, and moves only a little at a time."""

    def __init__(self, data=b""):
        self.buffer = io.BytesIO(data)

    def read(self, size):
        return self.buffer.read(min(size, 50_000))

    def write(self, data):
        return self.buffer.write(data[:50_000])
