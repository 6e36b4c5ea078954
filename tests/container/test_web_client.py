"""Proxies, certificates, redirects, odd answers and fsspec's chains, on the one web client."""

import io
import json
import os
import socket
import ssl
import subprocess
import sys
import tarfile

import pytest
from container.zips import MIB, contents, entries, noise, ours
from servers import HOST, http_server, proxy_server, s3_server, web_server  # noqa: F401
from support import mlp, saved

import pt2kit
from pt2kit.container import open_container, write_zip
from pt2kit.container.remote import failures
from pt2kit.container.urls import bind_urls
from pt2kit.errors import FileAccessError, FilePermissionError

fsspec = pytest.importorskip("fsspec")

pytestmark = pytest.mark.filterwarnings("ignore:Unverified HTTPS")

FILES = {f"weight{i}": noise(MIB // 4, i) for i in range(4)}
NEWER = {f"weight{i}": noise(MIB // 3, i + 9) for i in range(4)}
DATA = ours(FILES)
KEY = {"X-Api-Key": "made-up-key"}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 0.001)
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle", "pip_cert")):
            monkeypatch.delenv(name)


@pytest.fixture
def http(request):
    return request.getfixturevalue("http_server")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    serving = pytest.importorskip("werkzeug.serving")
    return serving.make_ssl_devcert(str(tmp_path_factory.mktemp("tls") / "own"), "localhost")


@pytest.fixture
def https(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with web_server(context) as server:
        yield server


@pytest.fixture
def proxy():
    with proxy_server() as server:
        yield server


def read(url, **options):
    return contents(*bind_urls(url, storage_options=options))


@pytest.mark.parametrize("name", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_an_authority_of_ones_own_is_trusted_once_it_is_named(
    https, certificate, name, monkeypatch
):
    url = https.put("a.pt2", DATA)
    with pytest.raises(FileAccessError, match="certificate verify failed.*SSL_CERT_FILE"):
        read(url)
    monkeypatch.setenv(name, certificate[0])
    assert read(url) == FILES
    with pytest.raises(FileAccessError, match="mismatch"):
        read(url.replace("localhost", HOST))


def test_the_ssl_option_and_a_bundle_that_is_missing(https, certificate, monkeypatch):
    url = https.put("a.pt2", DATA)
    for given in (False, ssl.create_default_context(cafile=certificate[0])):
        assert read(url, ssl=given) == FILES
    monkeypatch.setenv("CURL_CA_BUNDLE", "absent.pem")
    with pytest.raises(FileAccessError, match="CURL_CA_BUNDLE, absent.pem, cannot be read"):
        read(url)


@pytest.mark.parametrize("variable", ["{}_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_reads_and_uploads_go_through_the_proxy(
    request, proxy, certificate, scheme, variable, monkeypatch
):
    server = request.getfixturevalue(scheme)
    proxy.login = "Basic bWU6cEBzcw=="
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
    monkeypatch.setenv(variable.format(scheme), proxy.address.replace("http://", "me:p%40ss@"))
    write_zip(server.url("a.pt2?sig=a%2fb"), entries(FILES))
    assert read(server.url("a.pt2?sig=a%2fb"), headers=KEY) == FILES
    assert {target for _, target, _ in server.requests} == {"/a.pt2?sig=a%2fb"}
    assert {headers["Host"] for *_, headers in server.requests} == {server.address.split("/")[2]}
    assert "bWU6" not in repr(server.requests)
    methods = {method for method, *_ in proxy.requests}
    assert methods == ({"CONNECT"} if scheme == "https" else {"GET", "PUT"})
    assert ("made-up" in repr(proxy.requests)) == (scheme == "http")

    monkeypatch.setenv(variable.format(scheme), proxy.address.replace("://", "://me:wrong@"))
    with pytest.raises(FileAccessError, match="407.*through a proxy") as caught:
        read(server.url("a.pt2"))
    assert "wrong" not in str(caught.value)


@pytest.mark.parametrize(
    ("no_proxy", "is_direct"),
    [("*", True), (f"a.invalid, {HOST}", True), ("127.0.0.0/8", True), ("10.0.0.0/8", False)],
)
def test_no_proxy(http, proxy, no_proxy, is_direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.address)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert read(http.put("a.pt2", DATA)) == FILES
    assert bool(proxy.requests) != is_direct


def test_a_host_that_never_answers_is_asked_once(monkeypatch):
    monkeypatch.setattr(failures, "STALLED", 0.2)
    with socket.create_server((HOST, 0)) as silent:
        with pytest.raises(FileAccessError, match="timed out"):
            read(f"http://{HOST}:{silent.getsockname()[1]}/a.pt2")
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_host_that_takes_no_connection_is_tried_once(http, monkeypatch):
    patience = []

    def connect(self, address):
        patience.append(self.gettimeout())
        raise TimeoutError

    monkeypatch.setattr(socket.socket, "connect", connect)
    with pytest.raises(FileAccessError):
        read(http.url("a.pt2"))
    assert patience == [failures.CONNECTING]


def in_tar(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        info = tarfile.TarInfo("a.pt2")
        info.size = len(data)
        tar.addfile(info, io.BytesIO(data))
    return out.getvalue()


@pytest.mark.parametrize(
    "chain", ["", "simplecache::", "filecache::", "blockcache::", "tar://a.pt2::"]
)
@pytest.mark.parametrize(
    "options", [{"headers": KEY}, {"client_kwargs": {"headers": KEY}, "block_size": 9}]
)
def test_headers_stay_with_their_origin(http, chain, options):
    with web_server() as store:
        blob = store.put("blob", in_tar(DATA) if "tar" in chain else DATA)
        http.mishap = lambda _, asked: (302, {"Location": blob if "b" in asked.path else "/b"})
        assert read(chain + http.url("a.pt2"), http=options) == FILES
    assert {headers["X-Api-Key"] for *_, headers in http.requests} == {"made-up-key"}
    assert "made-up" not in repr(store.requests)


def test_an_archive_inside_a_zip_file_behind_a_signed_url(http):
    assert read(f"zip://a.pt2::{http.put('all.zip', ours({'a.pt2': DATA}))}?sig=1") == FILES
    assert {target for _, target, _ in http.requests} == {"/all.zip?sig=1"}


def test_headers_do_not_go_from_https_to_http(http, https):
    target = http.put("a.pt2", DATA).replace(HOST, "localhost")
    https.mishap = lambda *_: (307, {"Location": target})
    assert read(https.url("a.pt2"), headers=KEY, ssl=False) == FILES
    assert "made-up" in repr(https.requests) and "made-up" not in repr(http.requests)


@pytest.mark.parametrize("failure", [404, 503, "reset"])
@pytest.mark.parametrize("after", [0, 2])
def test_the_first_url_is_asked_again_when_its_target_fails(http, failure, after):
    with web_server() as mirrors:
        mirrors.files = {"1": DATA, "2": DATA}
        http.mishap = lambda number, _: (302, {"Location": mirrors.url(min(number, 2))})
        mirrors.mishap = lambda n, asked: failure if n > after and asked.path == "/1" else None
        assert read(http.url("a.pt2")) == FILES
    assert len(http.requests) == 2


def test_a_range_that_is_answered_with_the_whole_file(http, caplog):
    def only_the_first_range(number, asked):
        if number > 1:
            del asked.headers["Range"]

    http.mishap = only_the_first_range
    assert read(http.put("a.pt2", DATA)) == FILES
    assert len(http.requests) == 2 and "ignored a range" in caplog.text


def test_short_answers_to_ranges(http, monkeypatch):
    def at_most_30_kb(_, asked):
        first, last = map(int, asked.headers["Range"][6:].split("-"))
        asked.headers.replace_header("Range", f"bytes={first}-{min(last, first + 30_000)}")

    monkeypatch.setattr(failures, "ATTEMPTS", 1)
    http.mishap = at_most_30_kb
    assert read(http.put("a.pt2", DATA)) == FILES and http.sent < 1.1 * len(DATA)


def test_an_archive_without_a_version_comes_in_one_request(http, caplog):
    http.tags = False
    with open_container(http.put("a.pt2", DATA)) as container:
        http.put("a.pt2", ours(NEWER))
        assert {name: member.read() for name, member in container.members.items()} == FILES
    assert http.downloads[1:] == [len(DATA)] and "no ETag or date" in caplog.text


@pytest.mark.parametrize("kind", ["simplecache", "filecache", "blockcache"])
@pytest.mark.parametrize("store", ["http_server", "s3_server"])
def test_fsspecs_caches_give_one_whole_version(request, store, kind, tmp_path):
    server = request.getfixturevalue(store)
    url = f"{kind}::{server.put('a.pt2', DATA)}"
    options = {kind: {"cache_storage": str(tmp_path)}}
    assert read(url, **options) == FILES
    server.put("a.pt2", ours(NEWER))
    server.status = None if kind == "blockcache" else 503
    assert read(url, **options) == (NEWER if kind == "blockcache" else FILES)


def test_filecache_can_check_for_a_new_version(http, tmp_path):
    url = f"filecache::{http.put('a.pt2', DATA)}"
    options = {"filecache": {"cache_storage": str(tmp_path), "check_files": True}}
    assert read(url, **options) == read(url, **options) == FILES and http.sent < 1.1 * len(DATA)
    http.put("a.pt2", ours(NEWER))
    assert read(url, **options) == NEWER


def test_a_remembered_listing_hides_no_new_version(request, monkeypatch, caplog):
    s3 = request.getfixturevalue("s3_server")
    s3.refuse_signed = True
    url = s3.put("v1/a.pt2", DATA)
    fs, path = fsspec.core.url_to_fs(url)
    # As in adlfs, forgetting a file does not forget the listing of its folder.
    monkeypatch.setattr(type(fs), "invalidate_cache", lambda self, path: self.dircache.pop(path, 0))
    assert fs.ls(s3.url("v1")) == [path]
    s3.fs.call_s3("put_object", Bucket=s3.bucket, Key="v1/a.pt2", Body=ours(NEWER))
    assert read(url) == NEWER and "s3fs reads it" in caplog.text


@pytest.mark.parametrize("shard_bytes", [None, 1])
def test_a_folder_in_a_bucket_that_denies_absent_keys(http, shard_bytes, tmp_path):
    pt2kit.export_weights(io.BytesIO(saved(mlp(1))), tmp_path, shard_bytes=shard_bytes)
    http.files = {f"w/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    http.mishap = lambda _, asked: None if asked.path[1:] in http.files else 403
    data = saved(mlp(0), weights=http.url("w/"))
    assert pt2kit.diff(io.BytesIO(data), io.BytesIO(saved(mlp(1)))) == []
    with pytest.raises(FilePermissionError):
        saved(mlp(0), weights=http.url("absent/"))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/xml", "<Error><Code>TooLarge</Code><Message>{}</Message></Error>"),
        ("application/json", '{{"error": "TooLarge {}"}}'),
        ("text/plain", "TooLarge\x1b[2J {}"),
    ],
)
@pytest.mark.parametrize("status", [400, 404])
def test_a_stores_reason_is_passed_on_without_secrets(http, kind, body, status):
    body = body.format("signed-with-this made-up-key").encode()
    http.mishap = lambda *_: (status, {"Content-Type": kind}, body)
    (url,) = bind_urls(http.url("a?sig=signed-with-this"), storage_options={"headers": KEY})
    for call in (open_container, lambda url: write_zip(url, [])):
        with pytest.raises(pt2kit.Pt2Error, match=f"{status}.*TooLarge") as caught:
            call(url)
        assert not [
            w for w in ("signed-with", "made-up", "expired", "\x1b") if w in str(caught.value)
        ]


def test_the_hubs_api_is_tried_again(http, tmp_path):
    pytest.importorskip("huggingface_hub")
    commit = "a" * 40
    listing = [{"type": "file", "path": "m.pt2", "size": len(DATA), "oid": commit}]
    http.put(f"org/repo/resolve/{commit}/m.pt2", DATA)

    def api(number, asked):
        if "/api/" not in asked.path:
            return None
        answer = listing if "/tree/" in asked.path else {"id": "org/repo", "sha": commit}
        is_first = [path for _, path, _ in http.requests].count(asked.path) == 1
        return (429, 503)[number % 2] if is_first else (200, {}, json.dumps(answer).encode())

    http.mishap = api
    code = "import pt2kit.container as c; print(*c.open_container('hf://org/repo/m.pt2').members)"
    env = {
        **os.environ,
        "HF_ENDPOINT": http.address,
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    found = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert found.split() == list(FILES)
