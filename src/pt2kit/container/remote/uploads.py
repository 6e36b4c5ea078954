"""Writing to a URL, so that the object changes only once the new content is whole."""

from __future__ import annotations

import asyncio
import io
import os
import posixpath
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import IO, Any, Final, cast

from pt2kit.container.files import label_of
from pt2kit.container.remote.backends import HTTP, file_system, is_s3, protocols_of
from pt2kit.container.remote.failures import STALLED, attempt, explained
from pt2kit.container.remote.http import Body, HttpObject, web_object
from pt2kit.container.urls import schemes_of, without_caches
from pt2kit.errors import FileAccessError

#: On these, what is written to a file appears only when that is closed. Others need a rename.
_COMMIT_ON_CLOSE: Final = frozenset({"gs", "gcs", "abfs", "az", "oci"})
_PIECE: Final = 1 << 20
_PART: Final = 16 << 20
_PARTS_AT_ONCE: Final = 8


@contextmanager
def upload(url: str) -> Iterator[IO[bytes]]:
    """A file whose content becomes the object only if the block ends without an error."""
    out = _upload_to(without_caches(url))
    with _unwinding_on_sigterm():
        try:
            yield cast("IO[bytes]", out)
            with explained(url, "write"):
                out.commit()
        finally:
            with suppress(Exception):  # It would hide the first error.
                out.discard()


def _upload_to(url: str) -> _Upload:
    if schemes_of(url)[0] in HTTP:
        with explained(url, "write"):
            return _WebUpload(url, web_object(url))
    if url.endswith("/"):
        raise FileAccessError(f"{label_of(url)}: cannot write: it is a folder.", "Name a file.")
    fs, path = file_system(url)
    if is_s3(fs):
        return _S3Upload(url, fs, path)
    if protocols_of(fs) & _COMMIT_ON_CLOSE:
        return _StreamedUpload(url, fs, path)
    send = _send_to_hub if "hf" in protocols_of(fs) else _send_and_rename
    return _SpooledUpload(url, partial(send, fs, path))


class _Terminated(BaseException):
    """Raised on SIGTERM, to get to the handlers that abort an upload."""


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let a block clean up before SIGTERM ends the process, unless the caller handles that."""

    def unwind(*_: object) -> None:
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # A container's first process lives on.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Upload(io.BufferedIOBase):
    def __init__(self, url: str) -> None:
        self.name = label_of(url)
        self._url = url

    def writable(self) -> bool:
        return True

    def commit(self) -> None:
        """Replace the object."""
        raise NotImplementedError

    def discard(self) -> None:
        """Remove all that was not committed."""
        raise NotImplementedError


class _SpooledUpload(_Upload):
    """It waits in a file without a name, which the system frees however the process ends."""

    def __init__(self, url: str, send: Callable[[IO[bytes]], object]) -> None:
        super().__init__(url)
        self._send = send
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self._owner = file
        self._file: IO[bytes] = getattr(file, "file", file)  # Windows wraps it.

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def commit(self) -> None:
        attempt(self._url, "write", self._send, self._file)

    def discard(self) -> None:
        self._owner.close()


class _BodyError(BaseException):
    """Carries a failure of making the body past the handlers for failures of sending it."""


class _WebUpload(_SpooledUpload):
    """One PUT. A store wants its length first, so only content that is planned can stream."""

    def __init__(self, url: str, stored: HttpObject) -> None:
        super().__init__(url, self._put_file)
        self._stored = stored
        self._is_sent = False

    def write_whole(self, size: int, body: Body, sources: Collection[str]) -> None:
        """Send all of the content now. Each further attempt calls `body` again.

        `sources` are the labels of the remote files that `body` reads.
        """
        if self.name in sources:  # A simple server empties the file when the upload begins.
            self._file.writelines(body())
            return

        def guarded() -> Iterator[bytes | memoryview]:
            try:
                yield from body()
            except Exception as error:
                raise _BodyError(error) from None

        try:
            attempt(self._url, "write", self._stored.put, size, guarded)
        except _BodyError as carrier:
            raise carrier.args[0] from carrier.args[0].__cause__
        self._is_sent = True

    def discard(self) -> None:
        with closing(self._stored):
            super().discard()

    def _put_file(self, file: IO[bytes]) -> None:
        def body() -> Iterator[bytes]:
            file.seek(0)
            return iter(partial(file.read, _PIECE), b"")

        if not self._is_sent:
            self._stored.put(file.seek(0, os.SEEK_END), body)


def _send_to_hub(fs: Any, path: str, file: IO[bytes]) -> None:
    """Commit through the Hub's API, since a file of its backend commits whatever it has got."""
    from huggingface_hub import HfApi

    file.seek(0)
    hub = HfApi(endpoint=fs.endpoint, token=fs.token)
    found = fs.resolve_path(path)
    if hasattr(found, "repo_id"):
        hub.upload_file(
            path_or_fileobj=file,
            path_in_repo=found.path_in_repo,
            repo_id=found.repo_id,
            repo_type=found.repo_type,
            revision=found.revision,
        )
    else:  # A bucket takes only bytes or a path.
        hub.batch_bucket_files(found.bucket_id, add=[(file.read(), found.path)])
    fs.invalidate_cache()


def _send_and_rename(fs: Any, path: str, file: IO[bytes]) -> None:
    file.seek(0)
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        with suppress(OSError, NotImplementedError):  # If it matters, the next call says why.
            fs.mkdirs(posixpath.dirname(path), exist_ok=True)
        with fs.open(draft, "wb") as out:
            shutil.copyfileobj(file, out, _PIECE)
        fs.mv(draft, path)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(draft)
        raise


class _StreamedUpload(_Upload):
    def __init__(self, url: str, fs: Any, path: str) -> None:
        super().__init__(url)
        self._file = attempt(url, "write", fs.open, path, "wb")

    def write(self, data: Any) -> int:
        with explained(self._url, "write"):
            return self._file.write(data)

    def commit(self) -> None:
        self._file.close()

    def discard(self) -> None:
        if not self._file.closed:
            self._file.closed = True  # Or collecting it would commit it.
            self._file.discard()


class _S3Upload(_Upload):
    """Parts that are sent while the next ones are written. s3fs's own upload cannot be stopped."""

    def __init__(self, url: str, fs: Any, path: str) -> None:
        super().__init__(url)
        self._fs = fs
        self._bucket, self._key, _ = fs.split_path(path)
        self._buffer = bytearray()
        self._begun: Future[Any] | None = None
        self._requests: list[Future[Any]] = []
        self._is_committed = False

    def write(self, data: Any) -> int:
        self._buffer += data
        # An upload has at most 10,000 parts, so those of a huge one grow.
        while len(self._buffer) >= (size := _PART << max(len(self._requests) // 1000 - 3, 0)):
            with explained(self._url, "write"):
                self._send_part(size)
        return len(data)

    def commit(self) -> None:
        if self._begun is None:
            last = self._call("put_object", Body=bytes(self._buffer))
        else:
            if self._buffer:
                self._send_part(len(self._buffer))
            answers = enumerate((request.result() for request in self._requests), 1)
            parts = [
                {
                    "PartNumber": number,
                    **{k: one[k] for k in ("ETag", "ChecksumSHA256") if k in one},
                }
                for number, one in answers
            ]
            last = self._call(
                "complete_multipart_upload", UploadId=self._id(), MultipartUpload={"Parts": parts}
            )
        self._requests.append(last)
        last.result()
        self._is_committed = True
        self._fs.invalidate_cache()

    def discard(self) -> None:
        for request in self._requests:
            request.cancel()
        if self._begun is not None and not self._is_committed:
            self._call("abort_multipart_upload", UploadId=self._id(STALLED)).result(STALLED)

    def _send_part(self, size: int) -> None:
        if self._begun is None:
            self._begun = self._call("create_multipart_upload")
        if len(self._requests) >= _PARTS_AT_ONCE:
            self._requests[-_PARTS_AT_ONCE].result()
        number = len(self._requests) + 1
        body = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        part = self._call("upload_part", UploadId=self._id(), PartNumber=number, Body=body)
        self._requests.append(part)

    def _id(self, patience: float | None = None) -> str:
        assert self._begun is not None
        return self._begun.result(patience)["UploadId"]

    def _call(self, method: str, **arguments: Any) -> Future[Any]:
        call = self._fs._call_s3(method, Bucket=self._bucket, Key=self._key, **arguments)
        return asyncio.run_coroutine_threadsafe(call, self._fs.loop)
