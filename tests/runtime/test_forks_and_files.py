"""`Session.fork`, and the extra files that loaded modules keep."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import export, mlp, saved

import pt2kit
from pt2kit.errors import CorruptArchiveError

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
FILES = {"notes.txt": "Zoë", "blob": b"\xff\x00", "labels.json": ["cat"]}
LARGE = b"\xff" + b"large" * (1 << 18)
ONE = torch.ones(2)


class Sums(torch.nn.Module):
    """Two totals that agree between calls."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("again", torch.zeros(2))

    def forward(self, x):
        self.total.add_(x * self.scale)
        self.again.add_(x * self.scale)
        return self.total + self.again


@pytest.fixture
def session(tmp_path):
    model = Sums()
    with torch.no_grad():
        programs = {name: torch.export.export(model, (ONE,)) for name in "ab"}
    path = pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=programs, extra_files=FILES)
    return pt2kit.load_modules(path, mmap=True)


def test_a_fork_goes_on_from_the_current_state_by_itself(session):
    session["a"](ONE)
    fork = session.fork()
    assert fork["a"](ONE)[0] == 4 and fork["b"](ONE)[0] == 6
    assert session["b"](ONE)[0] == 4 and fork.fork()["a"](ONE)[0] == 8
    assert fork["a"].scale is session["a"].scale
    assert fork.new_session()["a"](ONE)[0] == 2
    fork.reset()
    assert fork["b"](ONE)[0] == 2 and session["a"](ONE)[0] == 6


def test_a_fork_follows_new_weights_and_casts(session):
    session["a"](ONE)
    fork = session.fork()
    session["a"].load_state_dict({"scale": ONE * 10}, strict=False)
    session.to(torch.float64)
    result = fork["b"](ONE.double())
    assert result.dtype == torch.float64 and result[0] == 22


def test_a_fork_never_sees_half_a_call(session):
    def work(number):
        session["a"](ONE)
        fork = session.fork()["b"]
        return torch.equal(fork.total, fork.again)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(200)))


def test_sessions_and_copies_have_the_extra_files(session):
    twins = [session.fork(), session.new_session(), session["b"], copy.deepcopy(session["a"])]
    for holder in (session, *twins, pickle.loads(pickle.dumps(session))):
        assert holder.extra_files == FILES
    session.extra_files["labels.json"].append("dog")
    assert session.extra_files["labels.json"] == ["cat"]


@pytest.mark.parametrize("mmap", [False, True])
def test_the_files_are_those_of_the_archive_that_was_loaded(mmap, tmp_path):
    path = tmp_path / "a.pt2"
    pt2kit.save(mlp(), path, extra_files={**FILES, "large": LARGE})
    module = pt2kit.load_module(path, mmap=mmap)
    pt2kit.save(mlp(), tmp_path / "b.pt2")
    assert pt2kit.load_module(tmp_path / "b.pt2").extra_files == {}
    if not mmap or os.name != "nt":
        os.replace(tmp_path / "b.pt2", path)
    assert module.extra_files == {**FILES, "large": LARGE}
    assert pickle.loads(pickle.dumps(module)).extra_files["large"] == LARGE


@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_file_fails_when_it_is_looked_up(mmap, tmp_path):
    data = saved(mlp(), extra_files={**FILES, "large": LARGE})
    (tmp_path / "a.pt2").write_bytes(data.replace(b"\xfflarge", b"\xffLARGE"))
    files = pt2kit.load_module(tmp_path / "a.pt2", mmap=mmap).extra_files
    assert files["notes.txt"] == "Zoë" and "large" in files
    with pytest.raises(CorruptArchiveError, match="large.*CRC"):
        files["large"]


def test_a_weight_may_be_named_extra_files():
    program = export(lambda m, x: x + m.extra_files, ONE, buffers={"extra_files": ONE * 2})
    module = pt2kit.load_module(io.BytesIO(saved(program)))
    assert module(ONE)[0] == 3 and module.state_dict()["extra_files"][0] == 2
