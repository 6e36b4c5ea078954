"""Which failures of a server are tried again, and how the others are told without secrets."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import IncompleteRead
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import tenacity
import urllib3.exceptions

from pt2kit.container.files import access_error, label_of, without_secrets
from pt2kit.errors import FileAccessError, Pt2Error, quote

T = TypeVar("T")

ATTEMPTS = 7
#: The most that the first wait takes, in seconds. It doubles with each further one.
FIRST_WAIT = 0.25
#: Seconds without a byte. A transfer that progresses has no limit.
STALLED = 60.0
#: Seconds for a host to take a connection.
CONNECTING = 10.0
_LONGEST_WAIT = 60.0
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529})
_BROKEN = (
    ConnectionError,
    TimeoutError,
    IncompleteRead,
    urllib3.exceptions.ProtocolError,
    urllib3.exceptions.TimeoutError,
)
#: By name, since aiohttp and httpx, which the backends use, need not be installed.
_BROKEN_IN_BACKENDS = frozenset(
    {"ClientPayloadError", "ServerConnectionError", "ClientOSError"}
    | {"NetworkError", "RemoteProtocolError", "TimeoutException"}
)
_NO_ANSWER = frozenset(
    {"ConnectTimeoutError", "ReadTimeoutError", "ProxyError", "ClientConnectorError"}
    | {"ConnectError", "TimeoutException"}
)
_REASON_IN_BODY = r'(?i)(?:<(?:code|message)>|"(?:code|error|message|detail)"\s*:\s*")([^<"]+)'
_SHORTEST_SECRET = 6


class StatusError(OSError):
    """An HTTP answer that is no success."""

    def __init__(self, status: int, wait: float | None = None, server_message: str = "") -> None:
        super().__init__(f"the server answered {status}")
        self.status = status
        self.wait = wait
        self.server_message = server_message


def refusal(answer: Any, url: str, headers: Mapping[str, str]) -> StatusError:
    """Make the error for an answer, with the store's own reason but no secret that it repeats."""
    text = ""
    with suppress(OSError, urllib3.exceptions.HTTPError):
        text = answer.read(4096, decode_content=True).decode(errors="replace")
    reason = ": ".join(re.findall(_REASON_IN_BODY, text))
    if not reason and answer.headers.get("Content-Type", "").startswith("text/plain"):
        reason = text
    reason = reason or answer.headers.get("X-Error-Message", "")
    values = [field.partition("=")[2] for field in urlsplit(url).query.split("&")]
    values += [word for value in headers.values() for word in value.split()]
    for secret in (*values, *map(unquote, values)):
        if len(secret) >= _SHORTEST_SECRET:
            reason = reason.replace(secret, "...")
    return StatusError(answer.status, _wait_asked_for(answer), reason)


def _wait_asked_for(answer: Any) -> float | None:
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().get_retry_after(answer)
    return None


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
        error = state.outcome and state.outcome.exception()
        asked = getattr(error, "wait", None)
        if hasattr(response := getattr(error, "response", None), "headers"):
            asked = _wait_asked_for(response)
        return max(backoff(state), min(asked or 0, _LONGEST_WAIT))

    retry = tenacity.retry_if_exception(lambda error: _may_pass(error, is_known_host))
    stop = tenacity.stop_after_attempt(ATTEMPTS)
    return tenacity.Retrying(sleep, stop, wait, retry, reraise=True)  # type: ignore[arg-type]


def attempt(url: str, action: str, call: Callable[..., T], *args: Any) -> T:
    """Make a first call to the store of `url`, with retries, and explain its failure."""
    with explained(url, action):
        return retrying(is_known_host=False)(call, *args)


def is_unanswered(error: BaseException) -> bool:
    """Tell whether the host, or its proxy, took no connection or stayed silent."""
    return bool(_kinds_of(error) & _NO_ANSWER)


def _may_pass(error: BaseException, is_known_host: bool) -> bool:
    if isinstance(error, Pt2Error) or not isinstance(error, Exception):
        return False
    # An error of TLS is a cut, once the certificate has passed.
    if is_unanswered(error) or isinstance(error, urllib3.exceptions.SSLError):
        return is_known_host
    if (status := _status_of(error)) is not None:
        return status in _PASSING_STATUSES
    is_broken = any(isinstance(cause, _BROKEN) for cause in _causes(error))
    return is_broken or bool(_kinds_of(error) & _BROKEN_IN_BACKENDS)


def _kinds_of(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _status_of(error: BaseException) -> int | None:
    """Find the HTTP status among the causes, where a backend may have hidden it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return status
    return None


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
        cause = _harmless(error, url)
        remedy = _remedy(error, url)
        if isinstance(cause, FileNotFoundError) and getattr(error, "server_message", None):
            remedy = f"Check the URL: {cause.strerror}."  # It may be the bucket that is absent.
        failure = access_error(label_of(url), action, cause, remedy)
    else:
        return
    try:
        raise failure from None
    finally:
        del failure  # Or it and this frame would keep each other, and the caller's buffers.


def _remedy(error: BaseException, url: str) -> str:
    status = _status_of(error)
    if "ProxyError" in _kinds_of(error) or status == 407:
        return (
            "It was asked for through a proxy. Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY, or the "
            "option proxy if you gave it."
        )
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "To trust an authority of your own, name its certificate in SSL_CERT_FILE."
    has_reason = bool(getattr(error, "server_message", None))
    if "?" in url and (status in (401, 403) or (status == 400 and not has_reason)):
        return "If the URL is signed, it may have expired, or be for another request."
    return "Check the URL, the connection and your credentials."


def _harmless(error: BaseException, url: str) -> OSError:
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError()
    if type(error).__module__.startswith("urllib3"):
        *_, error = _causes(error.args[-1] if isinstance(error.args[-1], Exception) else error)
    text = without_secrets(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    code = errno.EACCES if isinstance(error, PermissionError) else getattr(error, "errno", None)
    if (status := _status_of(error)) is not None:
        codes = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
        codes |= {405: errno.EOPNOTSUPP, 501: errno.EOPNOTSUPP}
        code = codes.get(status)
        reason = without_secrets(getattr(error, "server_message", text) or "")
        text = f"the server answered {status}"
        if reason:
            text += f", {quote(' '.join(reason.split()), 300)}"
    query = url.partition("?")[2]
    login = re.search(r"://([^/]*)@", url)
    hidden = [query, login[1] if login and login[0] not in label_of(url) else ""]
    for secret in filter(None, (*hidden, *map(unquote, hidden))):
        text = text.replace(secret, "...")
    return OSError(code, text)
