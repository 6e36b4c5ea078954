"""Servers that fail, stall, redirect or get a new upload, and URLs that hold secrets."""

import io
import logging
import os
import signal
import socket
import sys
import tarfile
import threading
import time
import traceback

import pytest
from cli.shell import error_of
from container.zips import MIB, contents, entries, filled, noise, ours
from servers import HOST, http_server, s3_server, web_server  # noqa: F401

import pt2kit
from pt2kit.container import open_container, read_all, whole_file, write_zip
from pt2kit.container.files import label_of
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.remote import failures
from pt2kit.container.urls import bind_urls
from pt2kit.errors import FileAccessError, FilePermissionError, MissingFileError

fsspec = pytest.importorskip("fsspec")

FILES = {f"weight{i}": noise(3 * MIB, i) for i in range(7)}
DATA = ours(FILES)
SECRET = "hunter" + "2"


@pytest.fixture
def http(request):
    return request.getfixturevalue("http_server")


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 0.001)


def in_bulk(url):
    with open_container(url) as container:
        return dict(zip(container.members, filled(list(container.members.values())), strict=True))


def streamed(url):
    with open_container(url) as container, read_ahead(container.members.values()):
        return {name: read_all(member) for name, member in container.members.items()}


by_reader = pytest.mark.parametrize("read", [in_bulk, streamed, contents])


def half(out, body):
    out.write(body[: len(body) // 2])


@by_reader
@pytest.mark.parametrize("mishap", [429, 500, 503, "reset", half])
def test_a_failure_of_any_request_is_tried_again(http, read, mishap):
    url = http.put("a.pt2", DATA)
    http.mishap = lambda number, _: mishap if number % 7 == 1 else None
    assert read(url) == FILES


def test_a_transfer_that_keeps_breaking_goes_on_from_where_it_was(http):
    url = http.put("a.pt2", DATA)
    http.mishap = lambda number, _: lambda out, body: out.write(body[: 300 << 10])
    assert in_bulk(url) == FILES
    assert len(http.requests) > 2 * failures.ATTEMPTS


def test_a_server_that_stays_down_is_given_up(http):
    url, http.status = http.put("a.pt2", DATA), 503
    with pytest.raises(FileAccessError, match="a.pt2: cannot read: the server answered 503"):
        open_container(url)
    assert len(http.requests) == failures.ATTEMPTS


@pytest.mark.parametrize(("status", "error"), [(403, FilePermissionError), (404, MissingFileError)])
def test_a_refusal_is_not_tried_again(http, status, error):
    url, http.status = http.put("a.pt2", DATA), status
    with pytest.raises(error):
        open_container(url)
    assert len(http.requests) == 1


def test_a_closed_port_is_not_tried_again(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 1e6)
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        with pytest.raises(FileAccessError, match="refused"):
            open_container(f"http://{HOST}:{unused.getsockname()[1]}/a.pt2")


def test_the_waits_grow_and_follow_retry_after(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_WAIT", 1)
    asked = iter([None, 9.0, 1e9, None, None, None, None])

    def fail():
        raise failures.StatusError(429, next(asked))

    with pytest.raises(failures.StatusError):
        failures.retrying(is_known_host=True, sleep=(waits := []).append)(fail)
    assert waits[1:3] == [9, 60]
    assert all(0.25 <= waits[at] <= 2**at for at in (0, 3, 4, 5))


def test_only_silence_ends_a_transfer(http, monkeypatch):
    monkeypatch.setattr(failures, "STALLED", 1.0)
    small = {"a": noise(300_000)}

    def trickle(out, body):
        for start in range(0, len(body), 10_000):
            out.write(body[start : start + 10_000])
            time.sleep(0.1)

    url, http.mishap = http.put("a.pt2", ours(small)), lambda n, _: trickle if n == 3 else None
    assert in_bulk(url) == small and len(http.requests) == 3
    http.forget()
    http.mishap = lambda n, _: (lambda *_: time.sleep(3)) if n == 3 else None
    assert in_bulk(url) == small and len(http.requests) == 4


@by_reader
@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_ctrl_c_does_not_wait_for_the_server(http, read):
    url, released, pressed = http.put("a.pt2", DATA), threading.Event(), threading.Lock()

    def stall(out, body):
        if len(body) > MIB:
            if pressed.acquire(blocking=False):
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait(30)
            released.set()
        out.write(body)

    http.mishap, before = lambda *_: stall, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            read(url)
        assert not released.is_set()
    finally:
        signal.signal(signal.SIGINT, before)
        released.set()


def assert_notices_an_upload(put):
    old, new = noise(MIB, 1), noise(MIB, 2)
    with whole_file(put(old)) as file:
        assert file.read(200_000, 10) == old[200_000:200_010]
        put(new)
        with pytest.raises(FileAccessError, match="changed on the server"):
            file.read(500_000, 10)


def test_an_upload_to_a_web_server_is_noticed(http):
    http.tags = True
    assert_notices_an_upload(lambda data: http.put("w", data))


@pytest.mark.parametrize("client_options", [{}, {"proxies": {}}], ids=["signed", "s3fs"])
def test_an_upload_to_s3_is_noticed(request, client_options):
    s3 = request.getfixturevalue("s3_server")
    fsspec.config.conf["s3"]["config_kwargs"] = client_options
    assert_notices_an_upload(lambda data: s3.put("w", data))
    assert any("X-Amz-Signature" in query for query in s3.queries) != bool(client_options)


def test_an_upload_to_another_file_system_is_noticed(tmp_path):
    fs, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    assert_notices_an_upload(lambda data: (time.sleep(0.02), fs.pipe_file(url, data), url)[-1])
    fs.rm(url)


def test_what_a_signed_url_cannot_do_is_left_to_the_backend(request):
    s3 = request.getfixturevalue("s3_server")
    s3.refuse_signed = True
    assert in_bulk(s3.put("a.pt2", DATA)) == FILES


@pytest.mark.parametrize("name", ["a b+c%2f.pt2", "ü/../x.pt2"])
def test_keys_are_taken_as_they_are(request, name):
    s3 = request.getfixturevalue("s3_server")
    assert in_bulk(s3.put(name, DATA)) == FILES


@by_reader
def test_a_backend_with_one_handle_is_read_by_one_thread(read, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        info = tarfile.TarInfo("a.pt2")
        info.size = len(DATA)
        tar.addfile(info, io.BytesIO(DATA))
    assert read(f"tar://a.pt2::{(tmp_path / 'a.tar').as_uri()}") == FILES


def test_a_signed_url_is_sent_as_it_is(http):
    target = "/a%2db.pt2?sig=a%2fb%2Bc%7e=&list=[1]|2&x=%3A"
    http.put("a%2db.pt2", DATA)
    assert in_bulk(http.address + target) == FILES
    write_zip(http.address + target, entries({"a": b"new"}))
    assert {sent for _, sent, _ in http.requests} == {target}


def test_what_cannot_be_sent_is_escaped(http):
    http.put("a%20%C3%BC.pt2", DATA)
    assert in_bulk(http.url("a ü.pt2")) == FILES


@pytest.mark.parametrize(
    "mishap", [403, 404, 503, "reset", (302, {"Location": "ftp://x/?s=hunter2"})]
)
@pytest.mark.parametrize(
    "form", ["http://{}/a.pt2?sig={}", "http://{1}@{0}/a.pt2", "http://me:{1}@{0}/a"]
)
def test_no_secret_is_in_a_traceback_or_a_log(http, mishap, form, caplog):
    url, http.mishap = form.format(http.address[7:], SECRET), lambda *_: mishap
    caplog.set_level(logging.DEBUG, "urllib3")
    with pytest.raises(pt2kit.Pt2Error) as caught:
        pt2kit.verify(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
    assert http.address in str(caught.value)


def test_a_login_in_the_url_is_sent(http):
    http.put("a.pt2", DATA)
    in_bulk(http.url("a.pt2").replace("://", "://me:p%40ss@"))
    assert {headers["authorization"] for *_, headers in http.requests} == {"Basic bWU6cEBzcw=="}


def test_a_redirect_is_followed_once_until_it_expires_and_gets_no_credentials(http):
    with web_server() as store:
        store.put("blob", DATA)
        http.mishap = lambda number, _: (302, {"Location": store.url(f"blob?key={number}")})
        store.mishap = lambda number, asked: 403 if number > 2 and "key=1" in asked.path else None
        options = {"headers": {"Authorization": SECRET}}
        assert contents(*bind_urls(http.url("a.pt2"), storage_options=options)) == FILES
    assert [headers["Authorization"] for *_, headers in http.requests] == [SECRET] * 2
    assert len(store.requests) > 4 and SECRET not in repr(store.requests)


def test_an_upload_has_a_length_and_is_tried_again(http):
    http.mishap = lambda number, _: 503 if number < 3 else None
    write_zip(http.url("a.pt2"), entries(FILES))
    assert http.get("a.pt2") == DATA
    assert [headers["Content-Length"] for *_, headers in http.requests] == [str(len(DATA))] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_of_an_open_file_do_not_disturb_each_other(http):
    with open_container(http.put("a.pt2", DATA)) as container:
        members = list(container.members.values())
        assert [member.read() for member in members[:4]] == list(FILES.values())[:4]

        def reads_all():
            return all(member.read() == FILES[member.name] for member in members[::-1] * 3)

        if (child := os.fork()) == 0:
            try:
                os._exit(not reads_all())
            finally:
                os._exit(2)
        assert reads_all() and os.waitpid(child, 0)[1] == 0


def test_an_upload_that_is_sent_to_a_login_page_fails(http):
    http.mishap = lambda _, asked: None if "login" in asked.path else (302, {"Location": "/login"})
    with pytest.raises(FileAccessError, match="cannot write: the server answered 302"):
        write_zip(http.url("a.pt2"), entries({"a": b"new"}))
    assert http.files == {}


def test_slips_are_named_without_their_secrets(http):
    url = http.put("a.pt2", DATA)
    for f, options, problem in [
        (url, {"headers": {"Authorization": f"{SECRET}\n"}}, "Authorization has a line break"),
        (url.replace("://", f"://me:{SECRET}/{SECRET}@"), None, "write / as %2F"),
        (url, {"header": {}}, "has no option 'header'"),
    ]:
        with pytest.raises(FileAccessError, match=problem) as caught:
            pt2kit.verify(f, storage_options=options)
        assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert SECRET not in error_of("inspect", "a.pt2", f"{url}?signature={SECRET}")
    assert http.requests == []


@pytest.mark.parametrize("url", ["hf://gpt2@main/a", "abfs://box@account/a", "http://h:80/a@b"])
def test_an_address_keeps_its_at_sign(url):
    assert label_of(url) == url
