"""Real programs, saved with a target."""

import io
import zipfile

import pytest
import torch
from support import export, mlp, saved
from torch.export import Dim

import pt2kit
from pt2kit.errors import UnsupportedError

PICKLED = ["2.6", "2.7", "2.8"]


def test_a_symbolic_boolean_output_is_read_by_stock_and_exact_for_us():
    program = export(lambda m, x: (x + 1, x.shape[0] > 4), torch.ones(8), dynamic=[{0: Dim.AUTO}])
    data = saved(program, target="2.9")
    module = torch.export.load(io.BytesIO(data)).module()
    assert [module(torch.ones(count))[1] for count in (3, 7)] == [False, True]
    assert pt2kit.load(io.BytesIO(data)).graph_signature == program.graph_signature


@pytest.mark.parametrize("target", PICKLED)
def test_a_guard_still_refuses_inputs_in_a_target_without_guards(target):
    program = export(lambda m, x: x.reshape(4, -1), torch.ones(8), dynamic=[{0: Dim.AUTO}])
    loaded = pt2kit.load(io.BytesIO(saved(program, target=target)))
    assert loaded.module()(torch.ones(12)).shape == (4, 3)
    with pytest.raises(RuntimeError, match="Guard failed"):
        loaded.graph_module(torch.ones(10))


@pytest.mark.parametrize("target", PICKLED)
def test_pickled_weights_are_mapped_without_a_copy(target, tmp_path):
    path, weight = tmp_path / "old.pt2", torch.full((4096,), 1.5)
    pt2kit.save(
        export(lambda m, x: x * m.w, weight * 0, buffers={"w": weight}), path, target=target
    )
    mapped = pt2kit.load(path, mmap=True).state_dict["w"]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(weight.numpy().tobytes()))
        file.write(bytes(4))
    assert mapped[:2].tolist() == [0.0, 1.5]


def test_a_flat_target_takes_one_program_and_leaves_the_old_file(tmp_path):
    path, programs = tmp_path / "two.pt2", {"a": mlp(0), "b": mlp(1)}
    pt2kit.package_pt2(path, exported_programs=programs, target="2.8")
    before = path.read_bytes()
    with pytest.raises(UnsupportedError, match=r"holds one program.*'a', 'b'"):
        pt2kit.package_pt2(path, exported_programs=programs, target="2.7")
    assert path.read_bytes() == before
    pt2kit.convert(path, path, target="2.7", models=["b"])
    assert "serialized_exported_program.json" in zipfile.ZipFile(path).namelist()
    assert torch.equal(*(p.state_dict["0.weight"] for p in (pt2kit.load(path), programs["b"])))


@pytest.fixture(scope="module")
def nested_lists():
    with torch.library._scoped_library("targets", "DEF") as library:
        library.define("rows(Tensor x, int[][] rows) -> Tensor")
        library.impl("rows", lambda x, rows: x + len(rows), "CompositeExplicitAutograd")
        yield export(lambda m, x: torch.ops.targets.rows(x, [[1], []]), torch.ones(2))


def test_a_refused_argument_kind_names_its_node(nested_lists):
    with pytest.raises(UnsupportedError, match=r"int_lists \(in node 'rows'"):
        saved(nested_lists, target="2.9")


def test_what_only_we_read_converts_for_a_release_that_reads_it(nested_lists, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "2.9.1")
        data = saved(nested_lists)
    assert b"needs pt2kit" in data
    file = io.BytesIO()
    pt2kit.convert(io.BytesIO(data), file, target="2.10")
    assert b"needs pt2kit" not in file.getvalue()
