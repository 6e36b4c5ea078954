"""The one web client: an object on a web server or behind a signed URL.

fsspec's backends receive on one event loop and hand over whole bodies, at half of this rate.
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import IO, Any, Final, NamedTuple, cast
from urllib.parse import parse_qs, urljoin, urlsplit

import urllib3

from pt2kit.container.files import label_of
from pt2kit.container.log import log
from pt2kit.container.remote.failures import changed, refusal
from pt2kit.container.remote.routes import Route, WebOptions, origin_of
from pt2kit.container.sources import Source, spool
from pt2kit.container.urls import Version, options_of, schemes_of, without_signature

#: Gives the pieces of an upload, afresh at each call.
Body = Callable[[], Iterable[bytes | memoryview]]

_MOST_REDIRECTS: Final = 10
_RANGE: Final = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_EXPIRED: Final = (400, 401, 403, 410)
_PAST_THE_END: Final = 416
_LOGINS: Final = ("authorization", "cookie")
_HEX_DIGESTS: Final = ("X-Linked-ETag", "X-Checksum-Sha256", "X-Amz-Meta-Sha256")


class Head(NamedTuple):
    """The start of an object, or the whole as a stream if the server does not do ranges."""

    body: IO[bytes]
    is_ranged: bool


class HttpObject:
    """An object on the web. `locate` gives its URL, and again when that has expired."""

    concurrent = True

    def __init__(self, label: str, locate: Callable[[], str], options: WebOptions) -> None:
        self.size = 0
        #: None if a change might go unnoticed.
        self.version: Version | None = None
        #: What the server says that the digest is.
        self.sha256: str | None = None
        self._label = label
        self._locate = locate
        self._options = options
        self._marks: tuple[str | None, str | None] = (None, None)
        self._is_dated_now = False
        self._is_dated_long_ago = False
        self._trusts_dates = True
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._first: Route | None = None
        self._last: Route | None = None
        self._routes: list[Route] = []
        self._answers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._copying = threading.Lock()
        self._copy: Source | None = None

    def start(self, size: int) -> Head:
        """The first request, which also learns the size and the version."""
        answer = self._ask("GET", {"Range": f"bytes=0-{size - 1}"})
        if answer.status == _PAST_THE_END:  # It is empty.
            answer.close()
            return Head(io.BytesIO(), False)
        found = _RANGE.fullmatch(answer.headers.get("Content-Range", ""))
        if answer.status == 206 and (found is None or found[1] != "0"):
            answer.close()
            return self.whole()
        self._learn(answer)
        answer.decode_content = answer.status != 206
        return Head(answer, answer.status == 206)

    def start_for_keeping(self, size: int) -> Head:
        """Like `start`, but it leaves a version only if no later file can have the same.

        Many servers make a version of the size and a date in whole seconds. The next upload may
        come within that second, and reproducible builds give all files one date long ago.
        """
        head = self.start(size)
        if self._is_dated_now:
            head.body.close()
            time.sleep(1)
            head = self.start(size)
        if self._is_dated_now or self._is_dated_long_ago:
            self._trusts_dates = False
            self.version = None
        return head

    def whole(self) -> Head:
        answer = self._ask("GET", {})
        self._learn(answer)
        answer.decode_content = True
        return Head(answer, False)

    def is_at(self, version: Version) -> bool:
        """Ask, in one request, whether the object is still of this version."""
        if version.tag is None:  # If-Modified-Since would miss the return to an older file.
            answer = self._ask("HEAD", {})
        else:
            answer = self._ask("GET", {"If-None-Match": version.tag, "Range": "bytes=0-0"})
        with closing(answer):
            self._learn(answer)
        if answer.status == 304:
            return self._place(version.tag) == version.place
        return self.version == version

    def open(self, start: int, stop: int) -> IO[bytes]:
        """Ask for a range. The answer may end before `stop`."""
        if self._copy is None:
            answer = self._ask("GET", {"Range": f"bytes={start}-{stop - 1}"})
            found = _RANGE.fullmatch(answer.headers.get("Content-Range", ""))
            is_same = _marks_of(answer) == self._marks
            if is_same and found and int(found[1]) <= start and int(found[3]) == self.size:
                answer.read(start - int(found[1]))  # A cache may widen it to its blocks.
                return cast("IO[bytes]", answer)
            with closing(answer):
                if is_same and answer.status == 200:
                    self._keep_whole(answer)
        if self._copy is None or self._copy.size != self.size:
            raise changed(self._label)
        return io.BytesIO(self._copy.read(start, stop - start))

    def put(self, size: int, body: Body) -> None:
        headers = {"Content-Length": str(size)}
        if {"sv", "sig"} <= parse_qs(urlsplit(self._locate()).query).keys():  # Azure signed it.
            headers["x-ms-blob-type"] = "BlockBlob"
        self._ask("PUT", headers, body).close()

    def close(self) -> None:
        """Close the connections, and wake any thread that is waiting for a body."""
        with self._lock:
            # A fork must not shut its parent's connections down.
            answers = list(self._answers) if self._process == os.getpid() else []
            routes = self._routes
            self._last = None
            self._routes = []
            self._copy = None
        for answer in answers:
            with suppress(ValueError, RuntimeError, OSError):  # It has ended by itself.
                answer.shutdown()
        for route in routes:
            route.pool.close()

    def _learn(self, answer: Any) -> None:
        headers = answer.headers
        found = _RANGE.fullmatch(headers.get("Content-Range", ""))
        self.size = int(found[3] if found else headers.get("Content-Length", 0))
        self._marks = _marks_of(answer)
        tag = headers.get("ETag")
        date = headers.get("Last-Modified")
        is_dated = date and (not tag or re.fullmatch(rf'(W/)?"[0-9a-f]+-{self.size:x}"', tag))
        self._is_dated_now = bool(is_dated and date == headers.get("Date"))
        self._is_dated_long_ago = bool(is_dated and re.search(r" 19\d\d ", date))
        self.version = None
        if self._trusts_dates and (tag or (date and not self._is_dated_now)):
            self.version = Version(tag, self._marks[1], self.size, self._place(tag))

    def _place(self, tag: str | None) -> str:
        """Sum up the last request. Where the tag is a digest, hosts and tokens may change."""
        if (route := self._last) is None:
            return ""
        if re.search(r"(?i)[0-9a-f]{32}", tag or ""):
            return urlsplit(route.url).path
        headers = route.headers.items()
        choosing = sorted(one for one in headers if one[0].lower() not in _LOGINS)
        request = without_signature(route.url), choosing
        return hashlib.sha256(ascii(request).encode()).hexdigest()

    def _keep_whole(self, answer: Any) -> None:
        """Take the whole file in place of a range, once, rather than again for each range."""
        with self._copying:
            if self._copy is None:
                log.warning("%s: the server ignored a range, so it is read whole.", self._label)
                answer.decode_content = True
                self._copy = spool(self._label, answer, b"")

    def _ask(self, method: str, headers: Mapping[str, str], body: Body | None = None) -> Any:
        if self._process != os.getpid():  # A fork must not talk on its parent's connections.
            self._process = os.getpid()
            self._last = None
            self._answers = weakref.WeakSet()
        for may_ask_again in (True, False):
            known = self._last
            route = known
            if route is None:
                route = self._new_route(self._locate(), self._options.headers)
                self._first = route
            visited = [route]
            try:
                return self._follow(visited, method, headers, body)
            except (OSError, urllib3.exceptions.HTTPError) as error:
                # The first URL may know another target by now, or can be signed again.
                has_expired = known is not None and getattr(error, "status", None) in _EXPIRED
                if not (has_expired or visited[-1] is not self._first):
                    raise
                self._last = None
                if not may_ask_again or body is not None:
                    raise

    def _follow(
        self, visited: list[Route], method: str, headers: Mapping[str, str], body: Body | None
    ) -> Any:
        """Send a request and follow its redirects. Later ones go straight to where they ended."""
        for _ in range(_MOST_REDIRECTS):
            route = visited[-1]
            answer = route.request(method, headers, body and body())
            self.sha256 = _digest_in(answer.headers) or self.sha256
            location = answer.get_redirect_location()
            # Any other redirect of an upload leads to a page, such as that of a login.
            if not location or (body is not None and answer.status not in (307, 308)):
                break
            answer.close()
            url = urljoin(route.url, location)
            is_same_origin = origin_of(url) == origin_of(route.url)
            visited.append(self._new_route(url, route.headers if is_same_origin else {}))
        else:
            raise ValueError("it redirects without end")
        is_unchanged = answer.status == 304 and "If-None-Match" in headers
        is_empty = answer.status == _PAST_THE_END and "Range" in headers
        if answer.status >= 300 and not (is_unchanged or is_empty):
            with closing(answer):
                raise refusal(answer, route.url, route.headers)
        with self._lock:
            self._last = route
            self._answers.add(answer)
        return answer

    def _new_route(self, url: str, headers: Mapping[str, str]) -> Route:
        route = Route(url, headers, self._options)
        with self._lock:
            self._routes.append(route)
        return route


def web_object(url: str) -> HttpObject:
    """Make the client for a web URL. Its options override those of fsspec's configuration."""
    try:
        from fsspec.config import conf
    except ImportError:
        conf = {}
    given = options_of(url, schemes_of(url)[0])
    options = WebOptions({**conf.get("http", {}), **conf.get("https", {}), **given})
    return HttpObject(label_of(url), lambda: str(url), options)


def _marks_of(answer: Any) -> tuple[str | None, str | None]:
    """Return the tag or else the date, which every answer for one version has in common."""
    tag = answer.headers.get("ETag")
    return (tag.removeprefix("W/"), None) if tag else (None, answer.headers.get("Last-Modified"))


def _digest_in(headers: Mapping[str, str]) -> str | None:
    standard = headers.get("Repr-Digest") or headers.get("Digest") or ""
    if found := re.search(r"(?i)sha-256=:?([a-z0-9+/]{43}=)", standard):
        return base64.b64decode(found[1]).hex()
    values = (headers.get(name, "").strip('"').lower() for name in _HEX_DIGESTS)
    return next((value for value in values if re.fullmatch(r"[0-9a-f]{64}", value)), None)
