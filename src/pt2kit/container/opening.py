"""Opening a zip file, a folder or a plain file, and saying what a wrong file is."""

from __future__ import annotations

import codecs
import re
from contextlib import closing
from typing import IO, Protocol, cast

from pt2kit.container.files import File, access_error, is_url, label_of, path_of, position_of
from pt2kit.container.folders import is_folder, list_folder
from pt2kit.container.members import Container, Member
from pt2kit.container.payloads import Payload, peek
from pt2kit.container.sources import Source, WatchedFile, open_object, open_path
from pt2kit.container.stamps import wait_for_next_tick
from pt2kit.container.urls import Url, cache_folder
from pt2kit.container.zip_index import find_index, read_index
from pt2kit.errors import NotAnArchiveError, Pt2Error, WrongFileError
from pt2kit.limits import DEFAULT_LIMITS, Limits, Progress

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
ARCHIVE = "an archive"
NUMPY_FILE = "a NumPy file"
#: The name that comes first in each kind of zip file.
_FIRST_MEMBERS = {
    ARCHIVE: rb"^([^/]*/)?(archive_format$|data/(weights|constants)/|serialized_exported_program)",
    NUMPY_FILE: rb"\.npy$",
    "a torch.save checkpoint": rb"/data\.pkl$",
}


class _Pin(Protocol):
    sha256: str | None
    progress: Progress | None

    def __call__(self, source: Source) -> Source: ...


def open_container(
    f: File | Source,
    *,
    limits: Limits = DEFAULT_LIMITS,
    verify: bool = True,
    pin: _Pin | None = None,
) -> Container:
    """Open a zip file, a pipe, an unpacked folder or a URL, reading only its index.

    `pin` gets the file before any of it is parsed, and returns what is to be read in its place.
    """
    if isinstance(f, Source):
        return _open_zip(f, 0, limits, verify)
    path = path_of(f, "read")
    if path is not None and is_folder(path):
        if pin is not None:
            raise WrongFileError(
                f"{path}: is a folder, and a digest or a signature is that of one file.",
                "Pass the .pt2 file that it was unpacked from.",
            )
        container = Container(path, limits, verify)
        for name, source in list_folder(path, limits).items():
            container.members[name] = Member(container, None, name, source, None)
            container.size += source.size
        return container
    position = (position_of(f) or 0) if path is None else 0
    source = _open_source(f, path, magic=b"PK", limits=limits, pin=pin)
    return _open_zip(source if pin is None else pin(source), position, limits, verify)


def _open_zip(source: Source, position: int, limits: Limits, verify: bool) -> Container:
    container = Container(source.label, limits, verify)
    container.source = source
    container.size = source.size
    try:
        # Like zipfile, also find an archive whose file object was never rewound.
        if (index := find_index(source, (0, position), source.size)) is None:
            start = position if position < source.size else 0
            problem, remedy = _describe(source.read(start, min(_HEAD, source.size - start)))
            raise NotAnArchiveError(f"{source.label}: {problem}.", remedy)
        records = read_index(source, index, limits, source.label)
        container.members = container.adopt(records, source, None)
    except BaseException:
        source.close()
        raise
    return container


def _open_source(
    f: File,
    path: str | None,
    *,
    magic: bytes,
    is_peek: bool = False,
    limits: Limits = DEFAULT_LIMITS,
    pin: _Pin | None = None,
) -> Source:
    """Open a path, a URL or a file object. A long stream without `magic` is cut short."""
    if path is not None and is_url(path):
        url = path if isinstance(path, Url) else Url(path)
        if not is_peek and (folder := cache_folder(url.cache_dir)) is not None:
            from pt2kit.container.cache.fetching import Fetching

            sha256 = None if pin is None else pin.sha256
            progress = url.progress if pin is None else pin.progress
            return Fetching(
                url, folder, magic=magic, limits=limits, sha256=sha256, progress=progress
            ).open()
        from pt2kit.container.remote import Opening, open_url

        return open_url(path, Opening(magic, is_peek))
    try:
        return open_object(cast("IO[bytes]", f), magic) if path is None else open_path(path, magic)
    except Pt2Error:
        raise
    except Exception as error:
        raise access_error(label_of(f), "read", error) from error


def _describe(head: bytes) -> tuple[str, str]:
    """What is wrong with a file that begins like this and is no zip file, and the remedy."""
    again = "Download or save it again."
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty", again
    if b"PK\x03\x04".startswith(head[:4]):
        problem = "starts as a zip file but has no index at its end, so it is truncated or damaged"
        return f"the file {problem}", again
    if model := _other_model_format(head):
        return f"this is {model[0]}, not a PT2 archive", f"Open it with {model[1]}, or {_EXPORT}."
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the file itself", "Fetch that with `git lfs pull`."
    if text.startswith(b"<") and any(tag in text for tag in (b"html", b"<head", b"<body")):
        return "this is an HTML page, not a PT2 archive", (
            "Download the raw file (on Hugging Face, /resolve/ in place of /blob/), and check "
            "that you are logged in."
        )
    if kind := _packer(head):
        return f"this is a {kind} file, not a PT2 archive", "Unpack it, and open what it holds."
    problem = f"this is not a PT2 archive: it starts with {head[:16]!r}, not as a zip file does"
    return problem, "Check the path."


def head_of(file: Payload) -> bytes:
    """Enough of a file's start to tell its format."""
    return peek(file, 0, _HEAD)


def format_of(file: Payload) -> str:
    """What kind of file this seems to be, such as ``"a zip file"``."""
    head = head_of(file)
    if head.startswith(b"PK\x03\x04"):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        kinds = (kind for kind, name in _FIRST_MEMBERS.items() if re.search(name, first_name))
        return next(kinds, "a zip file")
    if head.startswith(b"\x93NUMPY"):
        return NUMPY_FILE
    if _is_text(head):
        return "a text file"
    if model := _other_model_format(head):
        return model[0]
    kind = _packer(head)
    return "a binary file" if kind is None else f"a {kind} file"


def _is_text(head: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False


def _packer(head: bytes) -> str | None:
    if head[257:262] == b"ustar":
        return "tar"
    return next((kind for magic, kind in _COMPRESSORS.items() if head.startswith(magic)), None)


def _other_model_format(head: bytes) -> tuple[str, str] | None:
    """The format, and what reads it."""
    if head.startswith(b"GGUF"):
        return "a GGUF file", "llama.cpp or the gguf package"
    if head[4:6] == b"ET" and head[6:8].isdigit():
        return "an ExecuTorch .pte program", "the ExecuTorch runtime"
    if head[4:8] == bytes(4) and head[8:9] == b"{":
        return "a safetensors file of weights", "safetensors.torch.load_file"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "a checkpoint in torch.save's legacy pickle format", "torch.load"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "a Python pickle", "pickle, if you trust it"
    # ONNX has no magic. Its protobuf starts with a small ir_version, then another known field.
    if len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 32 and head[2] in b'\x12\x1a"(2:B':
        return "an ONNX model", "onnxruntime"
    return None


def whole_file(f: File, *, one_version: bool = True) -> closing[Source]:
    """A plain file, local or remote, as a payload.

    It has no CRC to notice a change. So with `one_version` it is fetched whole, in one request,
    from a server that does not tell its versions apart.
    """
    source = _open_source(f, path_of(f, "read"), magic=b"", is_peek=not one_version)
    if one_version and isinstance(source, WatchedFile):
        wait_for_next_tick(source.status)
    return closing(source)
