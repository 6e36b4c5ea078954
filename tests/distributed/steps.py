"""What the ranks do under torchrun: ``steps.py URL STEP...``, in a folder that the URL serves."""

import copy
import io
import json
import pickle
import shutil
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.models import (
    IDS,
    ONES,
    Block,
    Holder,
    Scaled,
    X,
    llama,
    numbered,
    sharded_block,
    sharded_llama,
)
from safetensors.torch import save
from support import TORCH, members, rezipped
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import pt2kit
from pt2kit.distributed import StorageReader
from pt2kit.errors import NotRegisteredError, Pt2Error, RankError, UnsupportedError
from pt2kit.runtime.module import state_of_module

FROZEN = Path(__file__).parents[1] / "frozen" / "two_ranks.pt2"


def whole_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


def exported(model, *args, dynamic=None):
    if DTensorSpec not in torch.utils._pytree.SUPPORTED_NODES:
        torch.utils._pytree.register_constant(DTensorSpec)
    shapes = None if dynamic is None else ({dynamic: torch.export.Dim.AUTO},)
    return torch.export.export(model, args, dynamic_shapes=shapes)


def assert_runs_block(module, x=X):
    eager = Block()
    for _ in range(2):
        assert_close(module(x), eager(x))


def save_llama():
    program = exported(sharded_llama(llama(), whole_mesh()), IDS[:, :5].clone(), dynamic=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        pt2kit.distributed.save(program, "llama.pt2")
    if RANK == 0:
        pt2kit.save(torch.export.export(llama(), (IDS,)), "whole_llama.pt2")


def save_blocks():
    model = sharded_block(whole_mesh())
    program = exported(model, X, dynamic=0)
    pt2kit.distributed.save(program, "block.pt2", extra_files={"rank": RANK}, strip=True)
    assert type(program.state_dict["up.weight"]).__name__ == "DTensor"
    pt2kit.distributed.save({"a": program, "b": exported(model, X[:1])}, "pair.pt2")
    pt2kit.save(exported(model, X), f"dtensor{RANK}.pt2")
    own = pt2kit.load("block.pt2", model=f"model.rank{RANK}", trust=True)
    pt2kit.save(own, f"local{RANK}.pt2")


def save_without_gathering():
    from resource import RUSAGE_SELF, getrusage

    torch.manual_seed(RANK)
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16)))
    torch.nn.init.constant_(layers[0].weight, 1)  # Of the 256 MiB, the ranks have this in common.
    program = torch.export.export(layers, (torch.ones(2048),))
    before = getrusage(RUSAGE_SELF).ru_maxrss
    pt2kit.distributed.save(program, "large")
    added = (getrusage(RUSAGE_SELF).ru_maxrss - before) >> 10
    print(f"Rank {RANK} added {added} MiB")
    assert added < 64, added
    assert Path("large").stat().st_size >> 20 == 2 * 256 - 16
    loaded = pt2kit.distributed.load_module("large", mmap=True)
    assert_close(loaded.state_dict(), layers.state_dict(), rtol=0, atol=0)


def fail_together():
    program = exported(sharded_block(whole_mesh()), X)
    with pytest.raises((TypeError, Pt2Error), match="must be an ExportedProgram"):
        pt2kit.distributed.save("nonsense" if RANK else program, "never.pt2")
    with pytest.raises(Pt2Error, match="no such file"):
        pt2kit.distributed.save(program, "no/such/folder.pt2")
    with pytest.raises(RankError, match="same names on every rank"):
        pt2kit.distributed.save({f"name{RANK}": program}, "never.pt2")
    with pytest.raises(UnsupportedError, match="pt2kit.distributed.save"):
        pt2kit.save(exported(sharded_block(whole_mesh()), X, dynamic=0), "never.pt2")
    whole = distribute_tensor(X, whole_mesh(), [Replicate()])
    if TORCH >= (2, 13):  # Older ones cannot export such an input.
        with pytest.raises(UnsupportedError, match="is a DTensor"):
            pt2kit.distributed.save(exported(torch.nn.ReLU(), whole), "never.pt2")
    assert not Path("never.pt2").exists()


def run_llama():
    """In a process that has made no mesh and registered nothing."""
    module = pt2kit.distributed.load_module(f"{URL}/llama.pt2?run{RANK}")
    for ids in (IDS, IDS[:, :3]):
        assert_close(module(ids).logits, llama()(ids).logits)
    assert module.state_dict().keys() == llama().state_dict().keys()


def run_blocks():
    for path in ("block.pt2", FROZEN):
        module = pt2kit.distributed.load_module(path, mmap=True)
        assert module.up.weight.shape == (8, 8)
        for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
            assert_runs_block(twin, X.repeat(2, 1))
    session, eager = pt2kit.distributed.load_modules("pair.pt2"), Block()
    assert_close((session["a"](X), session["b"](X[:1])), (eager(X), eager(X[:1])))
    with pytest.raises(Pt2Error, match=r"several programs for each rank.*\['a', 'b'\]"):
        pt2kit.distributed.load_module("pair.pt2")
    assert_runs_block(torch.export.load(f"local{RANK}.pt2").module())


def refuse_gradients():
    module = pt2kit.distributed.load_module("block.pt2")
    program = pt2kit.load(f"local{RANK}.pt2", trust=True)
    assert not any(weight.requires_grad for weight in program.parameters())
    with pytest.raises(UnsupportedError, match="cannot compute gradients"):
        module(X.clone().requires_grad_()).sum().backward()


def refuse_two_versions():
    doubled = {name: weight * 2 for name, weight in Block().state_dict().items()}
    pt2kit.replace_weights(
        "block.pt2", io.BytesIO(save(doubled)), newer := io.BytesIO(), trust=True
    )
    (eager := Block()).load_state_dict(doubled)
    assert_close(pt2kit.distributed.load_module(newer)(X), eager(X))
    module = pt2kit.distributed.load_module(newer if RANK else "block.pt2")
    for _ in range(2):
        with pytest.raises(
            RankError, match="another rank has loaded an archive with other weights"
        ):
            module(X)


def save_steps():
    """Each differs from the first in one way. All ranks save together, and each by itself."""
    mesh = whole_mesh()
    steps = {"first": {}, "again": {}, "shard": {"shard": 2.0}, "scale": {"scale": 2.0}}
    steps |= {"plain": {"plain": 2.0}, "graph": {"then": torch.tanh}}
    for name, changes in steps.items():
        program = exported(Scaled(mesh, **changes), ONES)
        pt2kit.distributed.save(program, f"{name}.pt2")
        pt2kit.save(program, f"{name}.own{RANK}.pt2")
        if RANK == 0:
            zipfile.ZipFile(f"{name}.pt2").extractall(name)
    assert Path("first.pt2").read_bytes() == Path("again.pt2").read_bytes()
    with pytest.raises(RankError, match="two checkpoints.* replicated weight 'scale'"):
        pt2kit.distributed.save(exported(Scaled(mesh, scale=RANK + 1.0), ONES), "never.pt2")
    assert not Path("never.pt2").exists()


def part_of(f, rank):
    pt2kit.convert(f, out := io.BytesIO(), models=[f"model.rank{rank}"], trust=True)
    return out


def merged(*parts):
    named = {f"model.rank{rank}": part for rank, part in enumerate(parts)}
    pt2kit.merge(named, out := io.BytesIO(), trust=True)
    return out


def own_modules(f):
    return pt2kit.load_module(f, trust=True), pt2kit.load(f, trust=True).module()


def assert_never_run(*parts, x=ONES):
    """`parts` are the files of the ranks."""
    with pytest.raises(RankError, match="ranks of two checkpoints"):
        merged(*parts)
    for module in own_modules(parts[RANK]):
        with pytest.raises(RankError, match="another rank has loaded"):
            module(x)


def refuse_mixed_steps():
    wanted = Scaled(whole_mesh())(ONES)
    first, second = part_of("first.pt2", 0), part_of("first", 1)
    pt2kit.convert(first, first := io.BytesIO(), strip=True, drop_unused=True, trust=True)
    if RANK == 1:
        pt2kit.save(pt2kit.load(second, trust=True), second := io.BytesIO())
    for f in (merged(first, second), "first" if RANK else "first.pt2"):
        assert_close(pt2kit.distributed.load_module(f)(ONES), wanted)
    for module in (*own_modules([first, second][RANK]), *own_modules(f"first.own{RANK}.pt2")):
        assert_close(module(ONES), wanted)
    for other in ("shard", "scale", "plain", "graph"):
        assert_never_run(first, part_of(f"{other}.pt2", 1))
        with pytest.raises(RankError, match="another rank has loaded"):
            pt2kit.distributed.load_module(other if RANK else "first")(ONES)
    for other in ("scale", "plain", "graph"):
        for module in own_modules(f"{other if RANK else 'first'}.own{RANK}.pt2"):
            with pytest.raises(RankError, match="another rank has loaded"):
                module(ONES)
    with pytest.raises(RankError, match="replicated weight 'scale'"):
        merged("first.own0.pt2", "scale.own1.pt2")


def refuse_edits_of_one_rank():
    def replaced(rank, value):
        new = {"weight": torch.full((4, 4), value), "scale": ONES, "plain": ONES.clone()}
        part = part_of("first.pt2", rank)
        pt2kit.replace_weights(part, io.BytesIO(save(new)), out := io.BytesIO(), trust=True)
        return out

    both = pt2kit.distributed.load_module(merged(replaced(0, 3.0), replaced(1, 3.0)))
    assert_close(both(ONES), torch.full((4,), 13.0))
    assert_never_run(replaced(0, 3.0), replaced(1, 4.0))
    assert_never_run(replaced(0, 3.0), part_of("first.pt2", 1))
    if RANK == 0:
        program = pt2kit.load(part_of("first.pt2", 0), trust=True)
        program.state_dict["weight"].add_(1)
        pt2kit.save(program, "edited.pt2")
    dist.barrier()
    assert_never_run("edited.pt2", part_of("first.pt2", 1))


def refuse_a_swapped_file():
    folder = shutil.copytree("first", f"swapped{RANK}")
    config = f"archive/data/weights/model.rank{RANK}_weights_config.json"
    entry = json.loads(Path(folder, config).read_bytes())["config"]["weight"]
    Path(folder, config).with_name(entry["path_name"]).write_bytes(bytes(32))
    for call in (pt2kit.distributed.load_module, StorageReader, lambda f: part_of(f, RANK)):
        with pytest.raises(RankError, match="the folder has other weights"):
            call(folder)


def refuse_mixed_archives_without_versions():
    """The frozen archive records none, so its ranks are known by where they came from."""
    files = members(FROZEN.read_bytes())
    config = json.loads(files["data/weights/model.rank1_weights_config.json"])["config"]
    name = f"data/weights/{config['up.weight']['path_name']}"
    other = rezipped(files | {name: bytes(len(files[name]))})
    assert_runs_block(
        pt2kit.distributed.load_module(merged(part_of(FROZEN, 0), part_of(FROZEN, 1)))
    )
    assert_never_run(part_of(FROZEN, 0), part_of(other, 1), x=X)
    zipfile.ZipFile(other if RANK else FROZEN).extractall(f"older{RANK}")
    with pytest.raises(RankError, match="another rank has loaded"):
        pt2kit.distributed.load_module(f"older{RANK}")(X)


def run_in_threads():
    """With a group each they are right. On one group, the second call arrives inside the first."""
    modules = [pt2kit.distributed.load_module("block.pt2", mesh=dist.new_group()) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_runs_block, modules, [X, X + 1, X + 2]))
        module, run = modules[0], type(state_of_module(modules[0]).runtime).run

        def interrupted(runtime, *args):
            assert "at once" in str(pool.submit(module, X).exception())
            return run(runtime, *args)

        with (
            mock.patch.object(type(state_of_module(module).runtime), "run", interrupted),
            pytest.raises(RankError),
        ):
            module(X)
    with pytest.raises(RankError, match="one process group at once"):
        module(X)


def run_in_cpp():
    for runtime in ("cpp", "fast"):
        assert_runs_block(pt2kit.distributed.load_module("block.pt2", runtime))


def run_compiled():
    own = pt2kit.load("block.pt2", model=f"model.rank{RANK}", trust=True)
    own.example_inputs = (X,), {}
    pt2kit.aoti_compile_and_package(own, package_path=f"build{RANK}.pt2")
    dist.barrier()
    pt2kit.merge(
        {f"model.rank{n}": f"build{n}.pt2" for n in (0, 1)}, both := io.BytesIO(), trust=True
    )
    assert_runs_block(pt2kit.distributed.load_module(both, "aoti"))
    with pytest.raises(RankError, match=f"on rank {1 - RANK} of 2"):
        pt2kit.aoti_load_package(f"build{1 - RANK}.pt2", trust=True)


def refuse_the_other_rank():
    with pytest.raises(NotRegisteredError, match="DTensorSpec.*register_constant"):
        pt2kit.load_module(f"dtensor{RANK}.pt2", trust=True)
    exported(sharded_block(whole_mesh()), X)
    for kind in ("dtensor", "local"):
        for load in (pt2kit.load_module, lambda f, trust: pt2kit.load(f, trust=trust).module()):
            assert_runs_block(load(f"{kind}{RANK}.pt2", trust=True))
            with pytest.raises(
                RankError, match=f"on rank {1 - RANK} of 2, and this is rank {RANK}"
            ):
                load(f"{kind}{1 - RANK}.pt2", trust=True)
    # Saving it again here does not make it this rank's.
    other = pt2kit.load(f"local{1 - RANK}.pt2", trust=True, map_location="meta")
    pt2kit.save(other, file := io.BytesIO())
    assert pt2kit.open(file).program().ranks.rank == 1 - RANK


def refuse_another_size():
    with pytest.raises(RankError, match="programs of 2 ranks, and is loaded on"):
        pt2kit.distributed.load_module("block.pt2")
    with pytest.raises(RankError, match="rank 0 of 2, and this is rank"):
        pt2kit.load_module("local0.pt2", trust=True)


def run_two_copies():
    """Each pair of four ranks has its own inputs, so a wrong group would show."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for given, copy_number in ((mesh["tp"], RANK // 2), (mesh.get_group("dp"), RANK % 2)):
        module = pt2kit.distributed.load_module("block.pt2", mesh=given)
        assert_runs_block(module, X + copy_number)
    pt2kit.distributed.save(exported(sharded_block(mesh["tp"]), X), "grid.pt2")
    again = init_device_mesh("cpu", (2, 2))
    assert_runs_block(pt2kit.distributed.load_module("grid.pt2", mesh=again), X + RANK // 2)
    state = {"up.weight": distribute_tensor(torch.zeros(16, 8), mesh["tp"], [Shard(1)])}
    group = mesh.get_group("tp")
    dcp.load(state, storage_reader=StorageReader("grid.pt2", group=group), process_group=group)
    assert_close(state["up.weight"].full_tensor(), Block().up.weight.data)
    with pytest.raises(dcp.CheckpointException, match="group="):
        dcp.load(state, storage_reader=StorageReader("grid.pt2"), process_group=group)


def reshard_llama():
    eager = llama()
    for name in ("llama", "whole_llama"):
        model = sharded_llama(llama(), whole_mesh())
        for weight in model.state_dict().values():
            weight.fill_(torch.nan)
        with StorageReader(f"{URL}/{name}.pt2?reshard{dist.get_world_size()}.{RANK}") as reader:
            dcp.load(model.state_dict(), storage_reader=reader)
        for key, weight in model.state_dict().items():
            whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            assert torch.equal(whole, eager.state_dict()[key]), key
        assert_close(model(IDS).logits, eager(IDS).logits)


def keep_strided_shards_in_order():
    line, grid = whole_mesh(), init_device_mesh("cpu", (2, 2))
    fused = _StridedShard(0, split_factor=2)
    layouts = {
        "rows": (numbered(16, 3), line, [fused]),
        "columns": (numbered(2, 3, 16), line, [_StridedShard(2, split_factor=2)]),
        "uneven": (numbered(14, 3), line, [fused]),
        "some_empty": (numbered(6, 3), line, [fused]),
        "fsdp": (numbered(8, 3), grid, [fused, Shard(0)]),
        "both_ways": (numbered(8, 5), grid, [Shard(1), fused]),
        "replicated": (numbered(8, 3), grid, [Replicate(), fused]),
    }
    for name, (whole, mesh, placements) in layouts.items():
        weight = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        pt2kit.distributed.save(exported(Holder(weight), torch.ones(1)), f"{name}.pt2")
        state = {"weight": torch.zeros_like(whole)}
        dcp.load(state, storage_reader=StorageReader(f"{name}.pt2"))
        assert torch.equal(state["weight"], whole), name
        new = io.BytesIO(save({"weight": -whole}))
        pt2kit.replace_weights(f"{name}.pt2", new, newer := io.BytesIO())
        module = pt2kit.distributed.load_module(newer, mesh=mesh)
        assert torch.equal(module(torch.ones(1)), -weight.to_local()), name
        target = distribute_tensor(whole * 0, mesh, placements, src_data_rank=None)
        dcp.load({"weight": target}, storage_reader=StorageReader(newer))
        assert torch.equal(target.to_local(), -weight.to_local()), name
    summand = DTensor.from_local(numbered(8, 3), line, [Partial()])
    pt2kit.distributed.save(exported(Holder(summand), torch.ones(1)), "partial.pt2")


def let_replicas_call_alone():
    """Versions are compared only with the ranks that a call meets anyway."""
    mesh = init_device_mesh("cpu", (2, 2))
    weight = distribute_tensor(numbered(8, 3), mesh, [Replicate(), Shard(0)])
    pt2kit.save(exported(Holder(weight), torch.ones(1)), file := io.BytesIO())
    if RANK < 2:
        assert torch.equal(pt2kit.load_module(file, trust=True)(torch.ones(1)), weight.to_local())


def notice_damage():
    """No rank reads all of the tensor, and one of them has the flipped bit."""
    wanted = torch.arange(7000.0).view(70, 100)
    holder = torch.nn.Linear(100, 70, bias=False)
    holder.weight.data = wanted
    pt2kit.save(torch.export.export(holder, (torch.ones(100),)), file := io.BytesIO())
    damaged = bytearray(file.getvalue())
    damaged[damaged.index(wanted[60].numpy().tobytes())] ^= 1
    for dim in (0, 1):
        state = {"weight": distribute_tensor(torch.zeros(70, 100), whole_mesh(), [Shard(dim)])}
        dcp.load(state, storage_reader=StorageReader(file))
        assert torch.equal(state["weight"].full_tensor(), wanted)
        with pytest.raises(dcp.CheckpointException, match="weight_0.*CRC"):
            dcp.load(state, storage_reader=StorageReader(io.BytesIO(damaged)))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    URL, RANK = sys.argv[1], dist.get_rank()
    warnings.filterwarnings("ignore", category=pt2kit.Pt2Warning)
    for step in sys.argv[2:]:
        globals()[step]()
        dist.barrier()
    dist.destroy_process_group()
