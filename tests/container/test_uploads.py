"""Uploads that stream, and those that are interrupted or killed."""

import base64
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading

import pytest
import servers
from container.zips import MIB, entries, noise, ours
from servers import http_server, s3_server  # noqa: F401

from pt2kit.container import Entry, atomic_output, open_container, write_zip
from pt2kit.container.remote import uploads
from pt2kit.errors import FileAccessError

fsspec = pytest.importorskip("fsspec")

FILES = {"weight": noise(11 * MIB)}
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
#: It writes the given number of MiB to a URL.
WRITER = """
import signal, sys
from pt2kit.container import atomic_output
signal.signal(signal.SIGINT, signal.default_int_handler)
with atomic_output(sys.argv[1]) as out:
    out.write(bytes(int(sys.argv[2]) << 20))
    if sys.argv[3:]:
        raise KeyboardInterrupt
"""


@pytest.fixture
def http(request):
    return request.getfixturevalue("http_server")


@pytest.fixture
def s3(request, monkeypatch):
    monkeypatch.setattr(uploads, "_PART", 5 * MIB)
    return request.getfixturevalue("s3_server")


def open_uploads(s3):
    return s3.fs.call_s3("list_multipart_uploads", Bucket=s3.bucket).get("Uploads", [])


@pytest.mark.parametrize("store", ["http", "s3"])
def test_an_archive_streams_without_scratch_space(request, store, monkeypatch):
    server = request.getfixturevalue(store)
    monkeypatch.setattr(uploads._SpooledUpload, "write", None)
    write_zip(server.url("a.pt2"), entries(FILES))
    assert server.get("a.pt2") == ours(FILES)


@pytest.mark.parametrize("store", ["http", "s3"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), ConnectionResetError("of the source")])
def test_a_failure_of_the_content_leaves_the_old_object(request, store, error):
    class Failing:
        size = 7 * MIB

        def chunks(self):
            yield bytes(6 * MIB)
            raise error

    server = request.getfixturevalue(store)
    with pytest.raises(type(error)) as caught:
        write_zip(server.put("a.pt2", b"old"), [Entry("weight", Failing())])
    assert caught.value is error and server.get("a.pt2") == b"old"
    assert store == "http" or open_uploads(server) == []


def test_an_archive_is_read_in_full_before_an_upload_replaces_it(http, monkeypatch):
    def put(self, put=servers._Handler.do_PUT):
        http.put("a.pt2", b"")
        put(self)

    monkeypatch.setattr(servers._Handler, "do_PUT", put)
    monkeypatch.setattr("pt2kit.container.read_plan.PARALLEL", 1)
    with open_container(url := http.put("a.pt2", ours(FILES))) as old:
        write_zip(url, [Entry(*item) for item in old.members.items()])
    assert http.get("a.pt2") == ours(FILES)


def test_a_refused_part_leaves_no_open_upload(s3):
    url = s3.put("a.pt2", b"old")
    s3.refuse_uploads = True
    with pytest.raises(FileAccessError, match="Access Denied"):
        write_zip(url, entries(FILES))
    assert s3.get("a.pt2") == b"old" and open_uploads(s3) == []


@needs_signals
@pytest.mark.parametrize(("name", "moment"), [("SIGINT", "uploads"), ("SIGTERM", "partNumber=1")])
def test_a_signal_aborts_an_upload_to_s3(s3, name, moment):
    url = s3.put("a.pt2", b"old")
    pressed = threading.Lock()

    def press(environ):
        if moment in environ["QUERY_STRING"] and pressed.acquire(blocking=False):
            child.send_signal(getattr(signal, name))

    s3.on_request = press
    child = subprocess.Popen([sys.executable, "-c", WRITER, url, "17"], stderr=subprocess.DEVNULL)
    assert child.wait() == -getattr(signal, name)
    assert s3.get("a.pt2") == b"old" and open_uploads(s3) == []


@needs_signals
def test_a_killed_upload_leaves_no_copy(http, tmp_path):
    http.mishap = lambda *_: (child.kill(), child.wait(), 503)[-1]
    command = [sys.executable, "-c", WRITER, http.url("a.pt2"), "1"]
    child = subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert child.wait() == -signal.SIGKILL and list(tmp_path.iterdir()) == []


def test_a_url_that_azure_signed_gets_the_kind_of_blob(http):
    write_zip(http.url("a.pt2?sv=2022-11-02&sr=b&sig=1"), [])
    assert [headers["x-ms-blob-type"] for *_, headers in http.requests] == ["BlockBlob"]


def test_a_backend_that_commits_on_close_is_not_closed_after_a_failure(monkeypatch):
    committed = []

    class File(fsspec.spec.AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            if final:
                committed.append(self.loc)

    class Store(fsspec.AbstractFileSystem):
        protocol = "gs"

        def _open(self, path, mode, **options):
            return File(self, path, mode)

    monkeypatch.setattr(uploads, "file_system", lambda url: (Store(), "bucket/a"))
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    with pytest.raises(KeyboardInterrupt), atomic_output("gs://bucket/a") as out:
        out.write(b"half")
        raise KeyboardInterrupt
    out._file.close()
    with atomic_output("gs://bucket/a") as out:
        out.write(b"all of it")
    assert committed == [9]


def test_the_hub_gets_a_whole_file_or_none(http, tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    commits = []

    def post(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        answer = {"files": [{"path": "a", "uploadMode": "regular", "shouldIgnore": False}]}
        if "/commit/" in self.path:
            commits.append(base64.b64decode(json.loads(body.splitlines()[-1])["value"]["content"]))
            answer = {"commitUrl": f"{http.url('org/repo/commit/')}{'b' * 40}", "commitOid": "b"}
        self._refuse(200, {}, json.dumps(answer).encode())

    monkeypatch.setattr(servers._Handler, "do_POST", post, raising=False)
    http.put("api/models/org/repo", json.dumps({"id": "org/repo", "sha": "a" * 40}).encode())
    (scratch := tmp_path / "scratch").mkdir()
    env = {**os.environ, "HF_ENDPOINT": http.address, "HF_HOME": str(tmp_path), "HF_TOKEN": "a"}
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TMPDIR": str(scratch)}
    command = [sys.executable, "-c", WRITER, "hf://org/repo/a"]
    assert subprocess.run([*command, "9", "interrupt"], env=env, check=False).returncode
    subprocess.run([*command, "1"], env=env, check=True)
    assert commits == [bytes(MIB)] and list(scratch.iterdir()) == []
