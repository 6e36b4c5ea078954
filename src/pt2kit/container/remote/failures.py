"""Which failures of a server are tried again, and how the others are told without secrets."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import IncompleteRead
from urllib.parse import unquote

import tenacity
import urllib3.exceptions

from pt2kit.container.files import access_error, label_of, without_secrets
from pt2kit.errors import FileAccessError, Pt2Error

ATTEMPTS = 7
#: The most that the first wait takes, in seconds. It doubles with each further one.
FIRST_WAIT = 0.25
#: Seconds without a byte. A transfer that progresses has no limit.
STALLED = 60.0
_LONGEST_WAIT = 60.0
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
_BROKEN = (
    ConnectionError,
    TimeoutError,
    IncompleteRead,
    urllib3.exceptions.ProtocolError,
    urllib3.exceptions.TimeoutError,
)
#: By name, since aiohttp need not be installed.
_BROKEN_IN_AIOHTTP = frozenset({"ClientPayloadError", "ServerConnectionError", "ClientOSError"})
_NO_CONNECTION = frozenset({"NewConnectionError", "ClientConnectorError"})


class StatusError(OSError):
    """An HTTP answer that is no success."""

    def __init__(self, status: int, wait: float | None = None) -> None:
        super().__init__(f"the server answered {status}")
        self.status = status
        self.wait = wait


def changed(label: str) -> Pt2Error:
    return FileAccessError(
        f"{label}: it changed on the server while it was being read.",
        "Try again. Give each upload a name of its own, so that readers keep their version.",
    )


def retrying(
    *, is_known_host: bool, sleep: Callable[[float], object] = time.sleep
) -> tenacity.Retrying:
    """Make the policy for retries. A host that has never answered fails at once."""
    backoff = tenacity.wait_random_exponential(FIRST_WAIT, _LONGEST_WAIT, min=FIRST_WAIT / 4)

    def wait(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "wait", None)
        return max(backoff(state), min(asked or 0, _LONGEST_WAIT))

    retry = tenacity.retry_if_exception(lambda error: _may_pass(error, is_known_host))
    stop = tenacity.stop_after_attempt(ATTEMPTS)
    return tenacity.Retrying(sleep, stop, wait, retry, reraise=True)  # type: ignore[arg-type]


def _may_pass(error: BaseException, is_known_host: bool) -> bool:
    if isinstance(error, Pt2Error) or not isinstance(error, Exception):
        return False
    causes = list(_causes(error))
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if kinds & _NO_CONNECTION:
        return is_known_host
    if isinstance(error, urllib3.exceptions.SSLError):  # A cut, once the certificate has passed.
        return is_known_host
    if (status := _status_of(error)) is not None:
        return status in _PASSING_STATUSES
    return bool(kinds & _BROKEN_IN_AIOHTTP) or any(isinstance(cause, _BROKEN) for cause in causes)


def _status_of(error: BaseException) -> int | None:
    """Find the HTTP status among the causes, where fsspec's HTTP backend hides it."""
    statuses = (getattr(cause, "status", None) for cause in _causes(error))
    return next((status for status in statuses if isinstance(status, int) and status), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


@contextmanager
def explained(url: str, action: str) -> Iterator[None]:
    """Turn whatever a backend raises into a `Pt2Error`.

    Their exceptions quote URLs whole, so none of them is kept as the cause.
    """
    try:
        yield
    except Pt2Error:
        raise
    except Exception as error:
        remedy = "Check the URL, the connection and your credentials."
        if "?" in url and _status_of(error) in (400, 401, 403):
            remedy = "If the URL is signed, it may have expired, or be for another request."
        failure = access_error(label_of(url), action, _harmless(error, url), remedy)
    else:
        return
    try:
        raise failure from None
    finally:
        del failure  # Or it and this frame would keep each other, and the caller's buffers.


def _harmless(error: BaseException, url: str) -> OSError:
    if (status := _status_of(error)) is not None:
        codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
        codes |= {405: errno.EOPNOTSUPP, 501: errno.EOPNOTSUPP}
        return OSError(codes.get(status), f"the server answered {status}")
    if isinstance(error, FileNotFoundError):
        is_hidden = type(error.__cause__).__module__.startswith("aiohttp")
        if not (is_hidden or isinstance(error.__cause__, TypeError)):  # Of an unknown option.
            return FileNotFoundError()
        error = error.__cause__ or error
    if type(error).__module__.startswith("urllib3"):
        *_, error = _causes(error.args[-1] if isinstance(error.args[-1], Exception) else error)
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    text = without_secrets(text)
    query = url.partition("?")[2]
    login = re.search(r"://([^/]*)@", url)
    hidden = [query, login[1] if login and login[0] not in label_of(url) else ""]
    for secret in filter(None, (*hidden, *map(unquote, hidden))):
        text = text.replace(secret, "...")
    code = errno.EACCES if isinstance(error, PermissionError) else getattr(error, "errno", None)
    return OSError(code, text)
