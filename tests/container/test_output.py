import errno
import io
import os
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from container.zips import contents, entries, noise, ours
from platforms import needs_symlinks

from pt2kit.container import atomic_output, drafts, open_container, system, write_zip
from pt2kit.container.mapping import map_file
from pt2kit.errors import FileAccessError, MissingFileError

posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no modes, FIFOs or rlimits")


@pytest.fixture(params=["nameless", "named"])
def path(request, tmp_path, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return tmp_path / "model.pt2"


def save(path, data):
    with atomic_output(path) as out:
        out.write(data)


def files_beside(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def test_the_old_file_stays_until_the_block_ends(path):
    save(path, b"old")
    with atomic_output(path) as out:
        out.write(b"new")
        out.flush()
        assert path.read_bytes() == b"old"
    assert files_beside(path) == {path.name: b"new"}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), FileNotFoundError(errno.ENOENT, "other")])
@pytest.mark.parametrize("before", [{}, {"model.pt2": b"old"}])
def test_an_error_passes_through_and_leaves_no_trace(path, error, before):
    if before:
        save(path, b"old")
    with pytest.raises(type(error)) as caught, atomic_output(path) as out:
        out.write(b"half")
        raise error
    assert caught.value is error
    assert files_beside(path) == before


def test_only_a_replacement_is_synced(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    save(path, b"first")
    save(path, b"second")
    assert synced == [6]


@posix
def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode(path):
    previous = os.umask(0o027)
    try:
        save(path, b"a")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o606)
        save(path, b"b")
        assert stat.S_IMODE(path.stat().st_mode) == 0o606
    finally:
        os.umask(previous)


@needs_symlinks
def test_a_symlink_is_written_through(path):
    link = path.with_name("link")
    link.symlink_to(path.name)
    for data in (b"while dangling", b"again"):
        save(link, data)
        assert link.is_symlink() and path.read_bytes() == data


def test_the_longest_file_name(path):
    path = path.with_name("n" * 255)
    save(path, b"a")
    save(path, b"b")
    assert files_beside(Path(system.system_path(str(path)))) == {path.name: b"b"}


@posix
def test_a_fifo_works_in_both_directions(tmp_path):
    fifo, files = tmp_path / "fifo", {"a": noise(200_000)}
    os.mkfifo(fifo)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(contents, fifo)
        write_zip(fifo, entries(files))
        assert read.result() == files
    assert fifo.is_fifo()


@pytest.mark.skipif(os.name != "posix", reason="Windows has no /dev/fd")
def test_a_descriptor_path_reaches_whoever_holds_it(tmp_path):
    with open(tmp_path / "held", "w+b") as held:
        save(f"/dev/fd/{held.fileno()}", b"data")
        held.seek(0)
        assert held.read() == b"data"


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot replace a mapped file")
def test_saving_over_a_mapped_file_leaves_the_mapping_whole(path):
    write_zip(path, entries({"a": b"old" * 5000}))
    with open_container(path) as container:
        view = map_file(container).view(container.members["a"])
        write_zip(path, entries({"b": b"new"}))
        assert view == container.members["a"].read() == b"old" * 5000


@pytest.mark.skipif(os.name == "posix", reason="only Windows refuses")
def test_a_mapped_file_is_replaced_only_once_it_is_dropped(path, monkeypatch):
    monkeypatch.setattr(system, "PATIENCE", 0.01)
    write_zip(path, entries(old := {"a": b"old" * 5000}))
    with open_container(path) as container:
        view = map_file(container).view(container.members["a"])
    with pytest.raises(PermissionError, match="open or mapped"):
        save(path, b"new")
    assert view == old["a"] and files_beside(path) == {path.name: ours(old)}
    del view
    save(path, b"new")
    assert files_beside(path) == {path.name: b"new"}


def test_racing_writers_leave_one_whole_archive(path):
    versions = [{"a": noise(300_000, seed)} for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda files: write_zip(path, entries(files)), versions))
    assert files_beside(path) in [{path.name: ours(files)} for files in versions]


def test_an_empty_file_is_filled_for_whoever_holds_it(path):
    with open(path, "w+b") as held:
        with pytest.raises(KeyboardInterrupt), atomic_output(path) as out:
            out.write(noise(100_000))
            raise KeyboardInterrupt
        assert files_beside(path) == {path.name: b""}
        save(path, b"data")
        assert held.read() == b"data"


def test_two_writers_do_not_mix_in_an_empty_file(path):
    path.touch()
    with ExitStack() as second:
        with atomic_output(path) as first:
            second.enter_context(atomic_output(path)).write(b"b" * 20_000)
            first.write(b"a" * 30_000)
        assert path.read_bytes() == b"a" * 30_000
    assert files_beside(path) == {path.name: b"b" * 20_000}


def test_reserved_room_does_not_lengthen_the_file(path):
    with atomic_output(path, size=8 << 20) as out:
        out.write(b"less")
    assert path.read_bytes() == b"less"


def test_a_missing_folder(tmp_path):
    with pytest.raises(MissingFileError, match="Create its folder") as caught:
        save(tmp_path / "absent" / "a", b"")
    assert caught.value.errno == errno.ENOENT


@pytest.mark.parametrize("suffix", ["", "/absent/"])
def test_a_folder_is_no_file(tmp_path, suffix):
    with pytest.raises(FileAccessError, match="path of a file"):
        save(f"{tmp_path}{suffix}", b"")
    assert list(tmp_path.iterdir()) == []


def test_a_read_only_file_is_not_replaced(path, monkeypatch):
    save(path, b"old")
    monkeypatch.setattr(os, "access", lambda *args: False)  # No mode would stop root.
    with pytest.raises(PermissionError, match="read-only"):
        save(path, b"new")
    assert files_beside(path) == {path.name: b"old"}


def test_a_full_disk():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(FileAccessError, match="No space left on device. Free some") as caught:
        write_zip(Full(), [])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert caught.value.errno == errno.ENOSPC and str(copy) == str(caught.value)


def test_windows_refusing_to_replace_is_explained(path, monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EACCES, "Access is denied")

    save(path, b"old")
    monkeypatch.setattr(system, "WINDOWS", True)
    monkeypatch.setattr(system, "PATIENCE", 0)
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(PermissionError, match="open or mapped"):
        save(path, b"new")
    assert files_beside(path) == {path.name: b"old"}


def in_a_process(path, code):
    prelude = "import os, sys; from pt2kit.container import *; path = sys.argv[1]\n"
    command = [sys.executable, "-c", prelude + code, path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@posix
def test_a_limit_on_file_size_leaves_the_old_file(tmp_path):
    path = tmp_path / "a"
    save(path, b"old")
    result = in_a_process(
        path,
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "write_zip(path, [Entry('a', Buffer(bytes(2000)))])",
    )
    assert "FileAccessError" in result.stderr and "limit on file size" in result.stderr
    assert files_beside(path) == {"a": b"old"}


def test_sudden_death_leaves_the_old_file(tmp_path):
    path = tmp_path / "a"
    save(path, b"old")
    code = "write_zip(path, [Entry('a', Buffer(bytes(9 << 20)))], lambda *_: os._exit(9))"
    assert in_a_process(path, code).returncode == 9
    assert path.read_bytes() == b"old"
    if (fd := drafts._open_nameless(str(tmp_path), 0o600)) is not None:
        os.close(fd)
        assert files_beside(path) == {"a": b"old"}


def test_without_isal_and_without_slow_imports(tmp_path):
    write_zip(tmp_path / "a", entries({"a": b"data"}))
    result = in_a_process(
        tmp_path / "a",
        "print(sorted({'torch', 'fsspec', 'tempfile', 'concurrent'} & set(sys.modules)))\n"
        "sys.modules['isal'] = None\n"
        "for name in [n for n in sys.modules if n.startswith('pt2kit')]: del sys.modules[name]\n"
        "from pt2kit.container import crc, open_container\n"
        "print(crc._engine.__name__, open_container(path).members['a'].read())",
    )
    assert result.stdout.splitlines() == ["[]", "zlib b'data'"], result.stderr


@pytest.mark.parametrize("f", [None, 3, b"path", io.StringIO(), io.BufferedReader(io.BytesIO())])
def test_the_wrong_type(f):
    with pytest.raises(TypeError):
        write_zip(f, [])
