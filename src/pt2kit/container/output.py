"""Outputs that never harm the old file: write beside it, then rename."""

from __future__ import annotations

import errno
import io
import os
import signal
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import IO, Any

from pt2kit.container.drafts import is_replaceable, local_output
from pt2kit.container.files import File, access_error, is_url, label_of, path_of, position_of
from pt2kit.container.identity import is_same_file, refuse_overwriting_member
from pt2kit.container.threads import in_background, usable_cores
from pt2kit.errors import Pt2Error

Piece = bytes | memoryview

_WORTH_A_THREAD = 16 << 20
_PIECES_AHEAD = 2
# Other OSErrors in the caller's block are not about our file, and pass through untouched.
_WRITE_FAILURES = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO})


@contextmanager
def atomic_output(f: File, sources: Iterable[File] = (), size: int = 0) -> Iterator[IO[bytes]]:
    """A binary file whose content becomes `f` only if the block ends without an error.

    File objects, FIFOs and devices cannot be replaced, and are written directly. A file object
    stays open. If it can seek, it is cut after the new content and rewound to where it stood.

    `sources` are the archives that the block writes again. `f` may be one of them, and is then
    written only after the block, but it may not be a file inside an unpacked one.
    `size` is that of the content, if it is known.
    """
    path = path_of(f, "write")
    sources = list(sources)
    for source in sources:
        refuse_overwriting_member(f, source)
    if path is None:
        output = _borrow(f)
    elif is_url(path):
        from pt2kit.container.remote.uploads import upload

        output = upload(path)
    else:
        output = local_output(path, size)
    is_direct = path is None or not (is_url(path) or is_replaceable(path))
    if is_direct and any(is_same_file(f, source) for source in sources):
        output = _deferred(output)
    try:
        with output as out:
            yield out
    except OSError as error:
        if isinstance(error, Pt2Error) or error.errno not in _WRITE_FAILURES:
            raise
        raise access_error(label_of(f), "write", error) from error


def piece_writer(out: IO[bytes], size: int) -> AbstractContextManager[Callable[[Piece], object]]:
    """What writes `size` bytes to `out`, in pieces that nobody changes afterwards.

    A big file on disk is written by a second thread, while the caller prepares the next piece.
    """
    write = partial(write_fully, out)
    if size >= _WORTH_A_THREAD and usable_cores() > 1 and _is_on_disk(out):
        return in_background(write, _PIECES_AHEAD)
    return nullcontext(write)


def settle(out: IO[bytes]) -> None:
    """Bring an output to its disk, so that a lack of room shows now."""
    out.flush()
    if _is_on_disk(out):
        os.fsync(out.fileno())


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until a short block has ended."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if received:
        raise KeyboardInterrupt


def _is_on_disk(out: IO[bytes]) -> bool:
    """Tell whether `out` is a plain file on disk, which a second thread may write to.

    A pipe might block that thread for ever, and a caller's own class may not expect it.
    """
    is_plain = type(out) is io.BufferedWriter and type(out.raw) is io.FileIO
    return is_plain and stat.S_ISREG(os.fstat(out.fileno()).st_mode)


def write_fully(out: IO[bytes], data: bytes | memoryview) -> None:
    """Write all of `data`, though an unbuffered file may take only a part at a time."""
    while data:
        count: int | None = out.write(data)
        if count is None and not isinstance(out, io.RawIOBase):
            return  # Hand-written sinks often return nothing.
        if not count:
            cause = BlockingIOError(errno.EAGAIN, "it accepts no more data")
            raise access_error(label_of(out), "write", cause, "Pass a blocking stream.")
        data = memoryview(data)[count:]


@contextmanager
def _borrow(out: Any) -> Iterator[IO[bytes]]:
    start = position_of(out)
    yield out
    if hasattr(out, "flush"):
        out.flush()
    if start is not None:
        # A zip is read from its end, so the rest of a longer, older one would hide this one.
        with suppress(OSError, AttributeError):
            out.truncate()
        with suppress(OSError):  # A gzip file says that it can seek, but only goes forward.
            out.seek(start)


@contextmanager
def _deferred(output: AbstractContextManager[IO[bytes]]) -> Iterator[IO[bytes]]:
    import tempfile

    with tempfile.TemporaryFile() as scratch:
        yield scratch
        scratch.seek(0)
        with output as out:
            while chunk := scratch.read(1 << 20):
                write_fully(out, chunk)
