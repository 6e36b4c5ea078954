"""Loopback servers for tests of remote files. Import the fixtures that a test module needs."""

from __future__ import annotations

import os
import re
import select
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

HOST = "127.0.0.1"


class Traffic:
    """What a server has been asked for, and whether it takes uploads."""

    def __init__(self):
        self.downloads = []  # The size of each body sent.
        self.refuse_uploads = False

    @property
    def sent(self):
        return sum(self.downloads)


@contextmanager
def _serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield f"http://{HOST}:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class HttpServer(Traffic):
    """Serves `files`, a dict of bytes by name. Its attributes say how well."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.ranges = True
        self.lengths = True
        self.tags = True
        self.headers = {}  # Sent with every file.
        self._tagged = {}
        self.status = None  # If set, the answer to every request.
        self.address = None
        self.requests = []  # The method, target and headers of each.
        self.sent_to = Counter()  # Bytes, by target.
        #: Given a request's number and handler, it may return a status, that with a dict of
        #: headers and a body, "reset" for no answer, or a function that is to send the body.
        self.mishap = lambda number, handler: None
        self.delay, self.at_once, self.most_at_once = 0, 0, 0
        self.lock = threading.Lock()

    def url(self, name):
        return f"{self.address}/{name}"

    def put(self, name, data):
        self.files[name] = data
        return self.url(name)

    def get(self, name):
        return self.files[name]

    def tag_of(self, data):
        self._tagged[id(data)] = data  # So that no later content gets its id.
        return f'"{id(data):x}"'

    def forget(self):
        self.downloads, self.requests, self.most_at_once = [], [], 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._begin(self._mishap())

    def do_GET(self):
        state, mishap = self.server.state, self._mishap()
        body = self._begin(mishap)
        with state.lock:
            state.downloads.append(len(body))
            state.sent_to[self.path] += len(body)
        if callable(mishap):
            self.close_connection = True
            mishap(self.wfile, body)
        else:
            self.wfile.write(body)

    def do_PUT(self):
        state = self.server.state
        if "Content-Length" not in self.headers:  # As S3 does.
            self.close_connection = True
            return self._answer(411, {"Content-Length": 0})
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if len(body) < int(self.headers["Content-Length"]):
            self.close_connection = True
            return None
        status = self._mishap() or (403 if state.refuse_uploads else 201)
        if status == 201:
            state.files[self.path[1:].partition("?")[0]] = body
        self._refuse(*(status if isinstance(status, tuple) else (status,)))

    def _refuse(self, status, headers=(), body=b""):
        self._answer(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(body)

    def _mishap(self):
        state = self.server.state
        with state.lock:
            state.requests.append((self.command, self.path, dict(self.headers)))
            number, state.at_once = len(state.requests), state.at_once + 1
            state.most_at_once = max(state.most_at_once, state.at_once)
        time.sleep(state.delay)
        with state.lock:
            state.at_once -= 1
        return state.status or state.mishap(number, self)

    def _begin(self, mishap):
        state = self.server.state
        data = state.files.get(self.path[1:].partition("?")[0])
        if mishap == "reset":
            self.close_connection = True
            return b""
        if isinstance(mishap, int | tuple) or data is None:
            self._refuse(*(mishap if isinstance(mishap, tuple) else (mishap or 404,)))
            return b""
        body, status = memoryview(data), 200
        headers = {"ETag": state.tag_of(data)} if state.tags else {}
        headers |= state.headers
        if self.headers.get("If-None-Match", "") == headers.get("ETag"):
            self._answer(304, headers)
            return b""
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and state.ranges:
            start = int(wanted[1])
            body, status = body[start : int(wanted[2] or len(data)) + 1], 206
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
            if not body:
                status, headers["Content-Range"] = 416, f"bytes */{len(data)}"
        if state.lengths:
            headers["Content-Length"] = len(body)
        self.close_connection |= not state.lengths
        self._answer(status, headers)
        return body

    def _answer(self, status, headers):
        self.send_response(status)
        if self.close_connection:
            self.send_header("Connection", "close")
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # Readers open many connections at once.

    def handle_error(self, request, address):
        """A client may hang up once it has seen the headers."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)


@contextmanager
def web_server(tls=None):
    """With `tls`, a server's `SSLContext` for ``localhost``, it speaks HTTPS."""
    server = _Server((HOST, 0), _Handler)
    server.state = HttpServer()
    if tls is not None:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    with _serving(server) as address:
        server.state.address = (
            address.replace(f"http://{HOST}", "https://localhost") if tls else address
        )
        yield server.state


class _ProxyHandler(BaseHTTPRequestHandler):
    """Relays a connection to a port of this machine, whatever host it is asked for."""

    rbufsize = 0

    def relay(self):
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        if self.server.login not in (None, self.headers["Proxy-Authorization"]):
            return self.send_error(407)
        is_tunnel = self.command == "CONNECT"
        url = urlsplit(f"//{self.path}" if is_tunnel else self.path)
        with socket.create_connection((HOST, url.port)) as far:
            if is_tunnel:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                lines = [
                    f"{k}: {v}"
                    for k, v in self.headers.items()
                    if not k.lower().startswith("proxy")
                ]
                target = self.path.removeprefix(f"http://{url.netloc}")
                lines = [f"{self.command} {target} HTTP/1.1", *lines, "Connection: close", "", ""]
                far.sendall("\r\n".join(lines).encode())
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    do_GET = do_HEAD = do_PUT = do_CONNECT = relay

    def log_message(self, *args):
        pass


@contextmanager
def proxy_server():
    server = _Server((HOST, 0), _ProxyHandler)
    server.requests = []
    server.login = None
    with _serving(server) as server.address:
        yield server


@pytest.fixture
def http_server():
    with web_server() as server:
        yield server


class S3Server(Traffic):
    """One bucket on moto's server, which ``s3://`` URLs reach, in subprocesses too."""

    def __init__(self, app):
        super().__init__()
        self._app = app
        self.bucket = f"bucket-{os.urandom(4).hex()}"
        self.fs = None
        self.queries, self.refuse_signed = [], False
        self.on_request = lambda environ: None

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def put(self, name, data):
        self.fs.pipe_file(self.url(name), data)
        return self.url(name)

    def get(self, name):
        return self.fs.cat_file(self.url(name))

    def __call__(self, environ, start_response):
        method = environ["REQUEST_METHOD"]
        self.queries.append(environ["QUERY_STRING"])
        self.on_request(environ)
        is_signed = "X-Amz-Signature" in environ["QUERY_STRING"]
        if (method == "PUT" and self.refuse_uploads) or (is_signed and self.refuse_signed):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        body = b"".join(self._app(environ, start_response))
        if method == "GET":
            self.downloads.append(len(body))
        return [body]


@pytest.fixture
def s3_server(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server")
    import fsspec.config
    from werkzeug.serving import make_server

    state = S3Server(moto.DomainDispatcherApplication(moto.create_backend_app))
    with _serving(make_server(HOST, 0, state, threaded=True)) as endpoint:
        # With an endpoint and keys given, the client looks nowhere else for either.
        options = {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}
        # moto may take long to join a large upload's parts, and fails a second request for that.
        options["config_kwargs"] = {"read_timeout": 600}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in {
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }.items():
            monkeypatch.setenv(name, value)
        state.fs = s3fs.S3FileSystem(**options)
        state.fs.mkdir(state.bucket)
        yield state
        s3fs.S3FileSystem.clear_instance_cache()
