"""The way to one web URL: its proxy, the certificates that are trusted, and its connections."""

from __future__ import annotations

import ipaddress
import os
import re
import ssl
import string
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Final
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from pt2kit.container.remote import failures

_CONNECTIONS: Final = 64
_PORTS: Final = {"http": 80, "https": 443}
#: OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR.
_BUNDLE_VARIABLES: Final = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT")
#: They tune fsspec's own client, and mean nothing to ours.
_IGNORED: Final = frozenset(
    {"block_size", "cache_type", "cache_options", "encoded", "simple_links", "same_scheme"}
    | {"skip_instance_cache", "use_listings_cache", "timeout"}
)


class WebOptions:
    """The ``storage_options`` of a web URL, under the names that fsspec gives them."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        given = dict(options)
        client = given.pop("client_kwargs", {})
        given = {**client, **given}
        self.headers = {**client.get("headers", {}), **(given.pop("headers", None) or {})}
        if auth := given.pop("auth", None):
            self.headers |= urllib3.make_headers(basic_auth=f"{auth[0]}:{auth[1]}")
        self._ssl = given.pop("ssl", True)
        self._proxy = given.pop("proxy", None)
        self._trusts_environment = given.pop("trust_env", True)
        if unknown := given.keys() - _IGNORED:
            raise ValueError(
                f"a web URL has no option {min(unknown)!r}. "
                "It takes headers, auth, proxy, trust_env and ssl"
            )

    @cached_property
    def tls(self) -> ssl.SSLContext:
        if isinstance(self._ssl, ssl.SSLContext):
            return self._ssl
        if self._ssl is False:
            return urllib3.util.create_urllib3_context(cert_reqs=ssl.CERT_NONE)
        context = urllib3.util.create_urllib3_context()
        if isinstance(self._ssl, str | os.PathLike):
            bundles = {os.fspath(self._ssl): "the bundle of certificates"}
        else:
            context.load_default_certs()
            bundles = {os.environ.get(name, ""): name for name in _BUNDLE_VARIABLES}
        for path, name in bundles.items():
            try:
                if os.path.isdir(path):
                    context.load_verify_locations(capath=path)
                elif path:
                    context.load_verify_locations(path)
            except OSError as error:
                raise ValueError(f"{name}, {path}, cannot be read ({error.strerror})") from None
        return context

    def proxy_for(self, url: SplitResult) -> SplitResult | None:
        proxy = self._proxy
        if proxy is None and self._trusts_environment:
            proxies = getproxies()
            proxy = proxies.get(url.scheme) or proxies.get("all")
            if proxy and _is_exempt(url, proxies.get("no", "")):
                return None
        if not proxy:
            return None
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme not in _PORTS:
            raise ValueError(f"its proxy is of the kind {parts.scheme}, and must be http or https")
        return parts


def _is_exempt(url: SplitResult, no_proxy: str) -> bool:
    """Tell whether ``NO_PROXY`` has the host. Python's own test knows no networks."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(url.hostname or "") in network:
                return True
    return bool(proxy_bypass(_host_of(url)))


class Route:
    """The connections for one URL, and the headers that it may get."""

    def __init__(self, url: str, headers: Mapping[str, str], options: WebOptions) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("it does not lead to a web server")
        for name in (name for name, value in headers.items() if re.search(r"[\r\n]", str(value))):
            raise ValueError(f"the header {name} has a line break")  # Python's would quote it.
        self.url = url
        self.headers = urllib3.HTTPHeaderDict(headers)
        self.headers.update(_login(parts, "basic_auth"))
        site = f"{parts.scheme}://{_host_of(parts)}"
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        settings: dict[str, Any] = {"maxsize": _CONNECTIONS, "timeout": failures.STALLED}
        if parts.scheme == "https":
            settings["ssl_context"] = options.tls
            settings["cert_reqs"] = options.tls.verify_mode
        if (proxy := options.proxy_for(parts)) is None:
            manager = urllib3.PoolManager(**settings)
        else:
            manager = urllib3.ProxyManager(
                f"{proxy.scheme}://{_host_of(proxy)}",
                proxy_headers=_login(proxy, "proxy_basic_auth"),
                proxy_ssl_context=options.tls if proxy.scheme == "https" else None,
                **settings,
            )
            if parts.scheme == "http":  # There is no tunnel, so the proxy gets the whole URL.
                target = site + target
        self.pool = manager.connection_from_url(site)
        self.pool.ConnectionCls = _asking_for(self.pool.ConnectionCls, target)
        self._site = site

    def request(self, method: str, headers: Mapping[str, str], body: Any = None) -> Any:
        return self.pool.urlopen(
            method,
            f"{self._site}/",
            body,
            {**self.headers, "Accept-Encoding": "identity", **headers},
            retries=False,
            redirect=False,
            assert_same_host=False,
            preload_content=False,
            decode_content=False,
        )


def origin_of(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    _host_of(parts)  # Python's refusal of a port would quote a part of the password.
    return parts.scheme, parts.hostname, parts.port or _PORTS.get(parts.scheme)


def _host_of(url: SplitResult) -> str:
    host = url.netloc.rpartition("@")[2]
    if not re.fullmatch(r"(.*\]|[^:]*)(:\d*)?", host):
        raise ValueError("its port, or its proxy's, is no number. In a password, write / as %2F")
    return host


def _login(url: SplitResult, kind: str) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    arguments: dict[str, Any] = {kind: login, f"{kind}_encoding": "utf-8"}
    return urllib3.make_headers(**arguments)


def _asking_for(base: Any, target: str) -> Any:
    """Make a connection class that sends `target` as it is, and keeps it out of the log."""
    target = quote(target, safe=string.punctuation)

    class Connection(base):
        def putrequest(self, method: str, url: str, *args: Any, **options: Any) -> None:
            super().putrequest(method, target, *args, **options)

        def connect(self) -> None:
            # urllib3's own limit on connecting would hold for sending a body too.
            self.timeout = failures.CONNECTING
            super().connect()
            self.timeout = failures.STALLED
            self.sock.settimeout(self.timeout)

    return Connection
