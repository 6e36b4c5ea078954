"""What one process can do with an archive of ranks, and the reader on any archive."""

import io
import json
import os
from pathlib import Path

import pytest
import torch
from cli.shell import command
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save
from support import export, members, mlp, rezipped, saved, stock_saved

import pt2kit
from pt2kit.errors import CorruptArchiveError, Pt2Error, RankError, UntrustedError
from pt2kit.schema.manifest import digest

dist = pytest.importorskip("torch.distributed")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FROZEN = Path(__file__).parents[1] / "frozen" / "two_ranks.pt2"
X = torch.ones(3, 8)


def read(f, state, **options):
    with pt2kit.distributed.StorageReader(f, **options) as reader:
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def blank_like(state):
    return {name: torch.full_like(tensor, 99) for name, tensor in state.items()}


def assert_reads_block(f):
    from distributed.models import Block

    state = Block().state_dict()
    torch.testing.assert_close(read(f, blank_like(state)), state, rtol=0, atol=0)


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A world of one."""
    if os.name == "nt":
        pytest.skip("needs gloo on loopback")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    yield lambda: dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


def one_rank(rank=0):
    pt2kit.convert(FROZEN, out := io.BytesIO(), models=[f"model.rank{rank}"], trust=True)
    return out


def test_the_frozen_archive_records_its_mesh_and_gives_its_weights():
    assert_reads_block(FROZEN)
    ranks = pt2kit.open(FROZEN).program("model.rank1").ranks
    assert (ranks.rank, ranks.world_size, ranks.mesh) == (1, 2, (2,))
    assert ranks.placements["down.weight"] == ("Shard(dim=1)",)
    assert "rank 1 of 2" in command("inspect", FROZEN).out
    assert json.loads(members(FROZEN.read_bytes())["pt2kit/manifest.json"])["format_version"] == 2
    with pytest.raises(Pt2Error, match="several ranks.*pt2kit.distributed.load_module"):
        pt2kit.load_module(FROZEN)


def test_some_of_the_shards_are_refused():
    with pytest.raises(RankError, match="has only .* elements of .*other ranks have the rest"):
        pt2kit.distributed.StorageReader(one_rank())


def test_shards_take_their_parts_of_a_whole_checkpoint_and_nothing_else():
    from distributed.models import Block

    new = {name: torch.randn_like(weight) for name, weight in Block().state_dict().items()}
    done = pt2kit.replace_weights(FROZEN, io.BytesIO(save(new)), out := io.BytesIO(), trust=True)
    assert (set(done.changed), done.unchanged, done.ignored) == (new.keys(), (), ())
    torch.testing.assert_close(read(out, blank_like(new)), new, rtol=0, atol=0)
    with pytest.raises(Pt2Error, match="one rank's shard.*StorageReader"):
        pt2kit.export_weights(FROZEN, io.BytesIO())
    with pytest.raises(Pt2Error, match="one rank's shard"):
        pt2kit.export_weights(FROZEN, io.BytesIO(), model="model.rank0")
    shards = io.BytesIO(save(new | {"up.weight": new["up.weight"][:8]}))
    with pytest.raises(Pt2Error, match="a checkpoint of the whole model"):
        pt2kit.replace_weights(FROZEN, shards, io.BytesIO(), trust=True)
    with pytest.raises(Pt2Error, match="other ranks would keep their old shards"):
        pt2kit.replace_weights(FROZEN, shards, io.BytesIO(), trust=True, model="model.rank0")


def test_the_rank_survives_every_rewrite_and_is_checked_on_each_call(alone):
    again = saved(pt2kit.load(one_rank(), trust=True))
    modules = [pt2kit.load_module(io.BytesIO(again), trust=True)]
    modules.append(pt2kit.load(io.BytesIO(again), trust=True).module())
    for module in modules:
        with pytest.raises(RankError, match="rank 0 of 2, and this process has no process group"):
            module(X)
    with pytest.raises(RankError, match="no process group"):
        pt2kit.record(one_rank(), io.BytesIO(), [(X,)], trust=True)
    alone()
    for module in modules:
        with pytest.raises(RankError, match="rank 0 of 2, and this is rank 0 of 1"):
            module(X)


def summed():
    return export(
        lambda _, x: torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name), X
    )


def edited(data, edit):
    """With the manifest's digest made to fit."""
    files, name = members(data), "model.rank0"
    graph, manifest = (
        json.loads(files[n]) for n in (f"models/{name}.json", "pt2kit/manifest.json")
    )
    edit(graph["graph_module"]["graph"]["nodes"][0], manifest["programs"][name]["notes"]["ranks"])
    files[f"models/{name}.json"] = text = json.dumps(graph).encode()
    configs = [files[f"data/{kind}/{name}_{kind}_config.json"] for kind in ("weights", "constants")]
    manifest["programs"][name]["digest"] = digest([text, *configs])
    return rezipped(files | {"pt2kit/manifest.json": json.dumps(manifest)})


def test_only_collectives_on_the_recorded_groups_need_no_trust(alone):
    alone()
    pt2kit.distributed.save(summed(), file := io.BytesIO())
    module = pt2kit.distributed.load_module(edited(file.getvalue(), lambda *_: None))
    assert torch.equal(torch.ops._c10d_functional.wait_tensor(module(X)), X)
    with pytest.raises(UntrustedError):
        pt2kit.load_module(file)
    for edit in (
        lambda node, _: node["inputs"][2].update(arg={"as_string": "another"}),
        lambda node, _: node["inputs"].insert(1, node["inputs"].pop()),
    ):
        with pytest.raises(UntrustedError, match="other groups"):
            pt2kit.distributed.load_module(edited(file.getvalue(), edit))
    with pytest.raises(CorruptArchiveError, match="outside its world"):
        pt2kit.distributed.load_module(edited(file.getvalue(), lambda _, r: r.update(rank=3)))


def test_calls_without_a_group_or_on_a_plain_archive_say_what_to_do(alone):
    for call in (pt2kit.distributed.load_module, lambda f: pt2kit.distributed.save(mlp(), f)):
        with pytest.raises(RankError, match="init_process_group"):
            call(io.BytesIO())
    alone()
    with pytest.raises(RankError, match="not an archive of several ranks"):
        pt2kit.distributed.load_module(io.BytesIO(saved(mlp())))
    with pytest.raises(TypeError, match="mesh must be"):
        pt2kit.distributed.load_module(FROZEN, mesh="tp")
    assert pt2kit.open(io.BytesIO(saved(mlp()))).program().ranks is None


def awkward():
    flat = torch.arange(600.0)
    buffers = {
        "turned": flat[:60].view(3, 4, 5).permute(2, 0, 1),
        "sparse": flat[100:400:3].view(10, 10),
        "scalar": flat[7],
        "wide": flat[:4].expand(3, 4),
        "none": flat[:0],
        "short": flat[:6].bfloat16(),
    }
    return export(lambda m, x: x + m.scalar, X, buffers=buffers), buffers


@pytest.mark.parametrize("kind", ["ours", "2.7", "folder", "compressed"])
def test_the_reader_takes_any_layout(kind, tmp_path):
    import zipfile

    program, state = awkward()
    data = saved(program, target="2.7" if kind == "2.7" else None)
    f = io.BytesIO(data)
    if kind == "folder":
        zipfile.ZipFile(f).extractall(f := tmp_path)
    if kind == "compressed":
        with zipfile.ZipFile(f := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members(data).items():
                archive.writestr(f"archive/{name}", content)
    torch.testing.assert_close(read(f, blank_like(state)), state, rtol=0, atol=0)


def test_the_reader_takes_a_prefix_a_model_and_stocks_files():
    state = {"bias": torch.zeros(8)}
    read(io.BytesIO(stock_saved(mlp(3))), state, prefix="0.")
    assert torch.equal(state["bias"], mlp(3).state_dict["0.bias"])
    two = io.BytesIO(saved({"a": mlp(1), "b": mlp(2)}))
    assert torch.equal(
        read(two, state, prefix="0.", model="b")["bias"], mlp(2).state_dict["0.bias"]
    )
    with pytest.raises(dcp.CheckpointException, match="different weights named"):
        read(two, state, prefix="0.")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.data())
def test_slabs_are_the_wanted_part_of_any_view(data):
    from unittest import mock

    from pt2kit.distributed import blocks
    from pt2kit.schema.dtypes import DTYPE_BY_NAME
    from pt2kit.schema.values import Tensor

    flat, rank = torch.arange(2000, dtype=torch.int32), data.draw(st.integers(1, 3))
    sizes, strides = (
        data.draw(st.tuples(*[st.integers(*span)] * rank)) for span in ((1, 6), (0, 50))
    )
    starts = [data.draw(st.integers(0, size - 1)) for size in sizes]
    lengths = [data.draw(st.integers(1, size - at)) for size, at in zip(sizes, starts, strict=True)]
    found = torch.full(lengths, -1, dtype=torch.int32)
    with mock.patch.object(blocks, "PART", data.draw(st.integers(1, 600))):
        for slab in blocks.slabs_of(
            Tensor(None, DTYPE_BY_NAME["int32"], sizes, strides, 5), starts, lengths
        ):
            part, wanted = flat[slab.start // 4 : slab.stop // 4].clone(), slab.wanted
            values = part.as_strided(wanted.sizes, wanted.strides, wanted.offset)
            found.narrow(slab.dim, slab.first, wanted.sizes[slab.dim]).copy_(values)
    where = tuple(slice(at, at + length) for at, length in zip(starts, lengths, strict=True))
    assert torch.equal(found, flat.as_strided(sizes, strides, 5)[where])


def test_the_loaders_take_a_device(alone):
    alone()
    pt2kit.distributed.save(mlp(), file := io.BytesIO())
    one = pt2kit.distributed.load_module(file, device="meta")
    (other,) = pt2kit.distributed.load_modules(file, device="meta").values()
    assert {weight.is_meta for module in (one, other) for weight in module.parameters()} == {True}
