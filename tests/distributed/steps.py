"""What the ranks do under torchrun: ``steps.py URL STEP...``, in a folder that the URL serves."""

import copy
import io
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.models import IDS, Block, X, llama, sharded_block, sharded_llama
from safetensors.torch import save
from support import TORCH
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.testing import assert_close

import pt2kit
from pt2kit.distributed import StorageReader
from pt2kit.errors import NotRegisteredError, Pt2Error, RankError, UnsupportedError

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


def run_in_threads():
    """With a group each they are right. On one group, the second call arrives inside the first."""
    modules = [pt2kit.distributed.load_module("block.pt2", mesh=dist.new_group()) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_runs_block, modules, [X, X + 1, X + 2]))
        module, run = modules[0], type(modules[0]._runtime).run

        def interrupted(runtime, *args):
            assert "at once" in str(pool.submit(module, X).exception())
            return run(runtime, *args)

        with mock.patch.object(type(module._runtime), "run", interrupted), pytest.raises(RankError):
            module(X)
    with pytest.raises(RankError, match="one process group at once"):
        module(X)


def run_in_cpp():
    assert_runs_block(pt2kit.distributed.load_module("block.pt2", "cpp"))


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
