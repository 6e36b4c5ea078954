"""Opening a zip file, a folder or a plain file, and saying what a wrong file is."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from pt2kit.container.files import File, access_error, is_url, label_of, path_of, position_of
from pt2kit.container.members import Container
from pt2kit.container.sources import Source, open_object, open_path
from pt2kit.errors import NotAnArchiveError, Pt2Error
from pt2kit.limits import DEFAULT_LIMITS, Limits


def open_container(f: File, *, limits: Limits = DEFAULT_LIMITS, verify: bool = True) -> Container:
    """Open a zip file, a pipe, an unpacked folder or a URL, reading only its index."""
    path = path_of(f, "read")
    if path is not None and os.path.isdir(path):
        container = Container(path, os.path.abspath(path), limits, verify)
        container._read_folder(path)
        return container
    position = (position_of(f) or 0) if path is None else 0
    source = open_source(f, path, magic=b"PK")
    local_path = os.path.abspath(path) if path is not None and os.path.isfile(path) else None
    container = Container(source.label, local_path, limits, verify)
    try:
        container._read_zip(source, position)
    except BaseException:
        source.close()
        raise
    return container


def open_source(f: File, path: str | None, *, magic: bytes) -> Source:
    """A long stream that does not begin with `magic` is cut short."""
    if path is not None and is_url(path):
        from pt2kit.container.remote import open_url

        return open_url(path, magic)
    try:
        return open_object(cast("IO[bytes]", f), magic) if path is None else open_path(path, magic)
    except Pt2Error:
        raise
    except Exception as error:
        raise access_error(label_of(f) if path is None else path, "read", error) from error


_HEAD = 512
# torch.save's old format starts with a pickle of this number.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_EXPORT = "export the model with torch.export.export and save it with pt2kit.save"
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
}


def not_an_archive(source: Source, start: int) -> NotAnArchiveError:
    head = source.read(start, min(_HEAD, source.size - start))
    return NotAnArchiveError(f"{source.label}: {_describe(head)}")


def _describe(head: bytes) -> str:
    if not head:
        return "the file is empty. Download or save it again."
    if b"PK\x03\x04".startswith(head[:4]):
        return (
            "the file starts as a zip file but has no index at its end, so it is truncated or "
            "damaged. Download or save it again."
        )
    return (
        _describe_model(head)
        or _describe_wrapping(head)
        or f"this is not a PT2 archive: it starts with {head[:16]!r}, not as a zip file does. "
        "Check the path."
    )


def _describe_wrapping(head: bytes) -> str | None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."
    if text.startswith(b"<") and any(tag in text for tag in (b"html", b"<head", b"<body")):
        return (
            "this is an HTML page, not a PT2 archive. Download the raw file (on Hugging Face, "
            "/resolve/ in place of /blob/), and check that you are logged in."
        )
    if head[257:262] == b"ustar":
        return "this is a tar file, not a PT2 archive. Unpack it, and open what it holds."
    for magic, kind in _COMPRESSORS.items():
        if head.startswith(magic):
            return f"this is a {kind} file, not a PT2 archive. Unpack it, and open what it holds."
    return None


def _describe_model(head: bytes) -> str | None:
    if head.startswith(b"GGUF"):
        kind, reader = "a GGUF file", "llama.cpp or the gguf package"
    elif head[4:6] == b"ET" and head[6:8].isdigit():
        kind, reader = "an ExecuTorch .pte program", "the ExecuTorch runtime"
    elif head[4:8] == bytes(4) and head[8:9] == b"{":
        kind, reader = "a safetensors file of weights", "safetensors.torch.load_file"
    elif head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        kind, reader = "a checkpoint in torch.save's legacy pickle format", "torch.load"
    elif head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        kind, reader = "a Python pickle", "pickle, if you trust it"
    elif _looks_like_onnx(head):
        kind, reader = "an ONNX model", "onnxruntime"
    else:
        return None
    return f"this is {kind}, not a PT2 archive. Open it with {reader}, or {_EXPORT}."


def _looks_like_onnx(head: bytes) -> bool:
    # ONNX has no magic. Its protobuf starts with a small ir_version, then another known field.
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 32 and head[2] in b'\x12\x1a"(2:B'


class Span:
    """A range of a file's bytes."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size

    def chunks(self) -> Iterator[bytes]:
        return self.chunks_between(0, self.size)

    def chunks_between(self, start: int, stop: int) -> Iterator[bytes]:
        return self.source.chunks(self.start + start, self.start + stop)


@contextmanager
def whole_file(f: File) -> Iterator[Span]:
    source = open_source(f, path_of(f, "read"), magic=b"")
    try:
        yield Span(source, 0, source.size)
    finally:
        source.close()
