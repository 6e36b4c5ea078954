"""Loopback servers for tests of remote files. Import the fixtures that a test module needs."""

from __future__ import annotations

import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
        self.status = None  # If set, the answer to every request.
        self.address = None

    def url(self, name):
        return f"{self.address}/{name}"

    def put(self, name, data):
        self.files[name] = data
        return self.url(name)

    def get(self, name):
        return self.files[name]


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._begin()

    def do_GET(self):
        body = self._begin()
        self.server.state.downloads.append(len(body))
        with suppress(ConnectionError):  # A client may hang up once it has seen the headers.
            self.wfile.write(body)

    def do_PUT(self):
        state = self.server.state
        body = b"".join(self._upload())
        if not state.refuse_uploads:
            state.files[self.path[1:]] = body
        self._answer(403 if state.refuse_uploads else 201, {"Content-Length": 0})

    def _upload(self):
        if "Content-Length" in self.headers:
            yield self.rfile.read(int(self.headers["Content-Length"]))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _begin(self):
        state = self.server.state
        data = state.files.get(self.path[1:].partition("?")[0])
        if state.status or data is None:
            self._answer(state.status or 404, {"Content-Length": 0})
            return b""
        body, status, headers = memoryview(data), 200, {}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and state.ranges:
            start = int(wanted[1])
            body, status = body[start : int(wanted[2] or len(data)) + 1], 206
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(data)}"
        if state.lengths:
            headers["Content-Length"] = len(body)
        self._answer(status, headers)
        return body

    def _answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # Readers open many connections at once.


@pytest.fixture
def http_server():
    pytest.importorskip("aiohttp")
    server = _Server((HOST, 0), _Handler)
    server.state = HttpServer()
    with _serving(server) as server.state.address:
        yield server.state


class S3Server(Traffic):
    """One bucket on moto's server, which ``s3://`` URLs reach, in subprocesses too."""

    def __init__(self, app):
        super().__init__()
        self._app = app
        self.bucket = f"bucket-{os.urandom(4).hex()}"
        self.fs = None

    def url(self, name):
        return f"s3://{self.bucket}/{name}"

    def put(self, name, data):
        self.fs.pipe_file(self.url(name), data)
        return self.url(name)

    def get(self, name):
        return self.fs.cat_file(self.url(name))

    def __call__(self, environ, start_response):
        method = environ["REQUEST_METHOD"]
        if method == "PUT" and self.refuse_uploads:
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
