"""Whatever happens during a save, the path holds the old archive or the new one, whole."""

import collections
import errno
import io
import os
import random
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safety import specimens as s
from safety.isolation import fork, in_child, needs_fork

import pt2kit

WIDTH = 50_000  # A megabyte of weights.
WRITERS = {
    "save": lambda path, **options: pt2kit.save(s.small(1, WIDTH), path, **options),
    "convert": lambda path, **options: pt2kit.convert(path, path, target="2.7", **options),
}


@pytest.fixture
def path(tmp_path):
    pt2kit.save(s.small(0, WIDTH), tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


@pytest.fixture(params=["nameless", "named"])
def drafts(request, monkeypatch):
    """Linux writes to a file with no name. Other systems need one."""
    if request.param == "named":
        monkeypatch.setattr("pt2kit.container.drafts._open_nameless", lambda *_: None)
    return request.param


def _killed_save(program, path, delay):
    """Start a save in a child, and kill that after `delay` or, with None, time it."""
    source, sink = os.pipe()
    if not (pid := fork()):
        try:
            torch.set_num_threads(1)
            # From the first byte on: before it, there is no file to harm.
            pt2kit.save(program, path, progress=lambda *_: os.write(sink, b"."))
        finally:
            os._exit(0)
    os.close(sink)
    with open(source, "rb", buffering=0) as pipe:
        assert pipe.read(1)
        start = time.monotonic()
        if delay is None:
            pipe.read()
        else:
            time.sleep(delay)
            os.kill(pid, signal.SIGKILL)
        elapsed = time.monotonic() - start
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1]), elapsed


@needs_fork
@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_loses_nothing(path, drafts, kills):
    program, rng, outcomes = s.small(1, WIDTH), random.Random(0), collections.Counter()
    states = {path.read_bytes(): "old", s.saved(program): "new"}
    old = path.read_bytes()
    span = sorted(_killed_save(program, path, None)[1] for _ in range(3))[1]
    while outcomes["old"] + outcomes["new"] < kills:
        path.write_bytes(old)
        was_killed, _ = _killed_save(program, path, rng.random() ** 2 * span)
        state = states.get(path.read_bytes())
        assert state == "new" or (was_killed and state == "old")
        outcomes[state if was_killed else "finished first"] += 1
    print(dict(outcomes), len(os.listdir(path.parent)) - 1, "drafts left")
    assert all(name.startswith((".pt2kit-", "model.pt2")) for name in os.listdir(path.parent))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_exception_leaves_the_old_file_and_no_other(path, drafts, writer, error):
    def progress(done, total):
        if done > total / 2:
            raise error

    old = path.read_bytes()
    with pytest.raises(error):
        WRITERS[writer](path, progress=progress)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@needs_fork
@pytest.mark.parametrize("writer", WRITERS)
def test_running_out_of_room_leaves_the_old_file_and_no_other(path, drafts, writer):
    import resource

    def write_within(room):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(pt2kit.Pt2Error, match="model.pt2: cannot write") as caught:
            WRITERS[writer](path)
        return caught.value.errno

    old = path.read_bytes()
    WRITERS[writer](path)
    size = path.stat().st_size
    path.write_bytes(old)
    for room in (0, 100, size // 2, size - 1):
        assert in_child(write_within, room) == errno.EFBIG
        assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes and symlinks")
def test_a_save_keeps_the_mode_and_the_symlink(path):
    path.chmod(0o640)
    (link := path.with_name("latest.pt2")).symlink_to(path.name)
    WRITERS["save"](link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
    assert s.is_right(pt2kit.load_module(path), 1, WIDTH)


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot replace a mapped file")
def test_saving_over_the_file_that_a_program_is_mapped_from(path):
    old, mapped = path.read_bytes(), pt2kit.load(path, mmap=True)
    WRITERS["save"](path)
    assert s.is_right(mapped.module(), 0, WIDTH)
    pt2kit.save(mapped, path)
    pt2kit.save(pt2kit.load(path, mmap=True), path)
    assert path.read_bytes() == old


@needs_fork
def test_processes_that_write_one_path_leave_one_whole_archive(path, drafts):
    programs = [s.small(seed, WIDTH) for seed in range(2)]
    whole = set(map(s.saved, programs))

    def write(program):
        for _ in range(10):
            pt2kit.save(program, path)
            assert path.read_bytes() in whole

    path.unlink()
    children = []
    for program in programs:
        if not (pid := fork()):
            try:
                write(program)
                os._exit(0)
            finally:
                os._exit(1)
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("layout", s.LAYOUTS)
def test_a_pipe_works_in_both_directions(layout):
    def write(sink):
        with open(sink, "wb") as out:
            pt2kit.save(s.small(0, WIDTH), out, target=s.LAYOUTS[layout])

    s.small(0, WIDTH)
    source, sink = os.pipe()
    with ThreadPoolExecutor(1) as pool, open(source, "rb") as pipe:
        writing = pool.submit(write, sink)
        assert s.is_right(pt2kit.load(pipe, mmap=True).module(), 0, WIDTH)
        writing.result()


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot replace an open file")
def test_eight_threads_save_and_load_at_once(tmp_path):
    programs, path = (s.small(), s.small(1), s.varied()), tmp_path / "shared.pt2"
    targets = [None, *s.LAYOUTS.values()]
    written = {(p, t): s.saved(programs[p], target=t) for p in range(3) for t in targets}
    reloaded = {s.saved(s.load(data)) for data in written.values()}
    pt2kit.save(programs[0], path)

    def work(seed):
        rng = random.Random(seed)
        which, target = rng.choice(list(written))
        if seed % 4 == 0:
            pt2kit.save(programs[which], path, target=target)
            return path.read_bytes() in written.values()
        if seed % 4 == 1:
            return s.saved(programs[which], target=target) == written[which, target]
        if seed % 4 == 2:
            return s.saved(pt2kit.load(path, mmap=rng.random() < 0.5)) in reloaded
        return s.is_right(pt2kit.load_module(io.BytesIO(written[which % 2, target])), which % 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # So that calls as short as these overlap.
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(400))) == [True] * 400
    finally:
        sys.setswitchinterval(interval)
    assert list(tmp_path.iterdir()) == [path]
