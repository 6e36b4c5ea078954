"""An object on a web server or behind a signed URL, with a connection for each thread.

fsspec's backends receive on one event loop and hand over whole bodies, at half of this rate.
"""

from __future__ import annotations

import io
import os
import re
import string
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple, cast
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3

from pt2kit.container.remote import failures
from pt2kit.container.remote.failures import StatusError, changed

_CONNECTIONS = 64
_MOST_REDIRECTS = 10
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_EXPIRED = (400, 401, 403, 410)


class Head(NamedTuple):
    """The start of an object, or the whole as a stream if the server does not do ranges."""

    body: IO[bytes]
    is_ranged: bool


class _Place:
    """The connections for one URL."""

    def __init__(self, url: str, headers: Mapping[str, str], authorities: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it does not lead to a web server")
        if not re.fullmatch(r"(.*\]|[^:]*)(:\d*)?", host := parts.netloc.rpartition("@")[2]):
            raise ValueError("its port is no number. In a password, write / as %2F")
        for name in (name for name, value in headers.items() if re.search(r"[\r\n]", str(value))):
            raise ValueError(f"the header {name} has a line break")  # Python's would quote it.
        self.url = url
        self.origin = (parts.scheme, parts.hostname, parts.port)
        self.headers = urllib3.HTTPHeaderDict(headers)
        if parts.username is not None:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self.headers.update(urllib3.make_headers(basic_auth=login, basic_auth_encoding="utf-8"))
        timeout = urllib3.Timeout(connect=failures.STALLED, read=failures.STALLED)
        options: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": timeout, "retries": False}
        if parts.scheme == "https":
            options["ssl_context"] = context = urllib3.util.create_urllib3_context()
            if authorities:
                context.load_verify_locations(authorities)
            else:
                context.load_default_certs()
        self.pool = urllib3.connection_from_url(f"{parts.scheme}://{host}", **options)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self.pool.ConnectionCls = _asking_for(self.pool.ConnectionCls, target)

    def request(self, method: str, headers: Mapping[str, str], body: Any = None) -> Any:
        headers = {**self.headers, "Accept-Encoding": "identity", **headers}
        options = {"redirect": False, "preload_content": False, "decode_content": False}
        return self.pool.urlopen(method, "/", body, headers, **options)


def _asking_for(base: Any, target: str) -> Any:
    """Make a connection class that sends `target` as it is, and keeps it out of the log."""
    target = quote(target, safe=string.punctuation)

    class Connection(base):
        def putrequest(self, method: str, url: str, *args: Any, **options: Any) -> None:
            super().putrequest(method, target, *args, **options)

    return Connection


class HttpObject:
    """An object on the web. `locate` gives its URL, and again when that has expired."""

    concurrent = True

    def __init__(
        self,
        label: str,
        locate: Callable[[], str],
        headers: Mapping[str, str],
        authorities: str | None = None,
    ) -> None:
        self.size = 0
        #: Whether a change would be noticed.
        self.has_version = False
        self._label = label
        self._locate = locate
        self._headers = headers
        self._authorities = authorities
        self._version: tuple[object, ...] = ()
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._place: _Place | None = None
        self._places: list[_Place] = []
        self._answers: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(self, size: int) -> Head:
        """The first request, which also learns the size and the version."""
        answer = self._ask("GET", {"Range": f"bytes=0-{size - 1}"}, also=416)
        if answer.status == 416:  # It is empty.
            answer.close()
            return Head(io.BytesIO(), False)
        found = _RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if answer.status == 206 and (found is None or found[1] != "0"):
            answer.close()
            return self.whole()
        if answer.status != 206 or found is None:
            answer.decode_content = True
            return Head(answer, False)
        self.size = int(found[3])
        self._version = _version_of(answer)
        # A date counts whole seconds, so one that is not yet past may fit the next version too.
        is_dated = answer.headers.get("Last-Modified") not in (None, answer.headers.get("Date"))
        self.has_version = bool(answer.headers.get("ETag")) or is_dated
        return Head(answer, True)

    def whole(self) -> Head:
        answer = self._ask("GET", {})
        answer.decode_content = True
        return Head(answer, False)

    def open(self, start: int, stop: int) -> IO[bytes]:
        answer = self._ask("GET", {"Range": f"bytes={start}-{stop - 1}"}, also=416)
        found = _RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if found and (int(found[1]), int(found[3])) == (start, self.size):
            if _version_of(answer) == self._version:
                return cast("IO[bytes]", answer)
        elif answer.status == 200 and _version_of(answer) == self._version:
            answer.close()
            raise ConnectionError("the server sent the whole file where a range was asked for")
        answer.close()
        raise changed(self._label)

    def put(self, path: str) -> None:
        with open(path, "rb") as file:
            length = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
            self._ask("PUT", length, file).close()

    def close(self) -> None:
        """Close the connections, and wake any thread that is waiting for a body."""
        with self._lock:
            # A fork must not shut its parent's connections down.
            answers = list(self._answers) if self._process == os.getpid() else []
            places = self._places
            self._place = None
            self._places = []
        for answer in answers:
            with suppress(ValueError, RuntimeError, OSError):  # It has ended by itself.
                answer.shutdown()
        for place in places:
            place.pool.close()

    def _ask(
        self, method: str, headers: Mapping[str, str], body: IO[bytes] | None = None, also: int = 0
    ) -> Any:
        if self._process != os.getpid():  # A fork must not talk on its parent's connections.
            self._process = os.getpid()
            self._place = None
            self._answers = weakref.WeakSet()
        known = self._place
        answer = None if known is None else self._follow(known, method, headers, body)
        if answer is None or answer.status in _EXPIRED:
            if answer is not None:
                answer.close()
            first = self._new_place(self._locate(), self._headers)
            answer = self._follow(first, method, headers, body)
        if answer.status >= 300 and answer.status != also:
            answer.close()
            raise StatusError(answer.status, _wait_asked_for(answer))
        with self._lock:
            self._answers.add(answer)
        return answer

    def _follow(
        self, place: _Place, method: str, headers: Mapping[str, str], body: IO[bytes] | None
    ) -> Any:
        """Send a request and follow its redirects. Later ones go straight to where they ended."""
        for _ in range(_MOST_REDIRECTS):
            if body is not None:
                body.seek(0)
            answer = place.request(method, headers, body)
            location = answer.get_redirect_location()
            # Any other redirect of an upload leads to a page, such as that of a login.
            if not location or (body is not None and answer.status not in (307, 308)):
                self._place = place if answer.status < 300 else self._place
                return answer
            answer.close()
            url = urljoin(place.url, location)
            parts = urlsplit(url)
            is_same_site = (parts.scheme, parts.hostname, parts.port) == place.origin
            place = self._new_place(url, place.headers if is_same_site else {})
        raise ValueError("it redirects without end")

    def _new_place(self, url: str, headers: Mapping[str, str]) -> _Place:
        place = _Place(url, headers, self._authorities)
        with self._lock:
            self._places.append(place)
        return place


def _version_of(answer: Any) -> tuple[object, ...]:
    tag = answer.headers.get("ETag")
    return (tag.removeprefix("W/"),) if tag else (None, answer.headers.get("Last-Modified"))


def _wait_asked_for(answer: Any) -> float | None:
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().get_retry_after(answer)
    return None
