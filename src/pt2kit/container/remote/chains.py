"""Our web client as a file system, for fsspec's caches and archives to stand on."""

from __future__ import annotations

import io
import uuid
from collections.abc import Mapping
from contextlib import closing
from typing import IO, Any, Final

import fsspec

from pt2kit.container.drafts import local_output
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.remote.failures import attempt
from pt2kit.container.remote.http import web_object
from pt2kit.container.remote.source import open_on_web
from pt2kit.container.sources import Source
from pt2kit.container.urls import bind_urls

#: It stands before a web URL's own scheme in a chain.
PREFIX: Final = "pt2kit+"


class WebFileSystem(fsspec.AbstractFileSystem):
    """Its paths are plain web URLs, so a cache has the same entries as with fsspec alone."""

    protocol = (f"{PREFIX}http", f"{PREFIX}https")
    cachable = False

    def __init__(self, web_options: Mapping[str, Any]) -> None:
        super().__init__()
        self._web_options = web_options

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.removeprefix(PREFIX)

    def exists(self, path: str, **_: Any) -> bool:
        return True  # The read that follows tells why if it does not.

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Describe a file for ``filecache``, which compares this to notice a new version."""
        with closing(web_object(self._url(path))) as stored:
            attempt(path, "read", stored.start, 1).body.close()
        return {"name": path, "type": "file", "version": str(stored.version or uuid.uuid4())}

    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        source = self._source(rpath)
        with closing(source), local_output(lpath, source.size) as out, read_ahead([source]):
            out.writelines(source.chunks())

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode != "rb":
            raise ValueError("a file inside an archive on a web server can only be read")
        return io.BufferedReader(_SourceFile(self._source(path)))

    def _url(self, path: str) -> str:
        options = dict.fromkeys(("http", "https"), self._web_options)
        return bind_urls(self._strip_protocol(path), storage_options=options)[0]

    def _source(self, path: str) -> Source:
        return attempt(path, "read", lambda: open_on_web(path, web_object(self._url(path))))


class _SourceFile(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._source.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._source.size - self._position, 0)]
        if view:
            self._source.read_into(self._position, view)
        self._position += len(view)
        return len(view)


for _scheme in WebFileSystem.protocol:
    fsspec.register_implementation(_scheme, WebFileSystem, clobber=True)
