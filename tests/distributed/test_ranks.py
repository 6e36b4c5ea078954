"""Saving, running and resharding under torchrun, with gloo on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cpp.building import HAS_COMPILER
from safetensors.torch import save
from servers import HOST, web_server
from support import import_or_skip, members, rezipped

import pt2kit
from pt2kit.errors import CorruptArchiveError, RankError, UnsupportedError

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)
TESTS = Path(__file__).parents[1]


def torchrun(ranks, folder, server, *steps):
    server.files = {path.name: path.read_bytes() for path in folder.glob("*.pt2")}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={HOST}:0", f"--local-addr={HOST}"]
    command += [TESTS / "distributed" / "steps.py", server.address, *steps]
    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    lines = [line for line in done.stderr.splitlines() if line.startswith("[rank")]
    assert done.returncode == 0, "\n".join(lines)[-6000:] or done.stderr[-6000:]


def weight_bytes(files):
    return sum(len(data) for name, data in files.items() if "/weight_" in name)


@pytest.mark.slow
def test_a_llama_is_saved_on_two_ranks_run_there_and_resharded(tmp_path):
    import_or_skip("transformers")
    with web_server() as server:
        torchrun(2, tmp_path, server, "save_llama")
        torchrun(2, tmp_path, server, "run_llama")
        for ranks in (1, 4):
            torchrun(ranks, tmp_path, server, "reshard_llama")
    size = len(server.files["llama.pt2"])
    shares = {target: round(sent / size, 3) for target, sent in server.sent_to.items()}
    print(f"Of {size:,} bytes, each rank fetched {shares}")
    sharded, whole = (members(server.files[name]) for name in ("llama.pt2", "whole_llama.pt2"))
    assert weight_bytes(sharded) == weight_bytes(whole)
    assert all(0.45 < shares[f"/llama.pt2?run{rank}"] <= 0.6 for rank in range(2))
    # A quarter, and the rest of the rows of which it has some columns.
    assert all(shares[f"/llama.pt2?reshard4.{rank}"] < 0.45 for rank in range(4))
    assert all(shares[f"/whole_llama.pt2?reshard4.{rank}"] < 0.6 for rank in range(4))
    assert pt2kit.verify(tmp_path / "llama.pt2", trust=True).ok


def test_a_model_with_state_on_the_right_ranks_and_on_wrong_ones(tmp_path):
    with web_server() as server:
        torchrun(2, tmp_path, server, "save_without_gathering", "save_blocks", "fail_together")
        (tmp_path / "large").unlink()
        steps = ["run_blocks", *["run_in_cpp"] * HAS_COMPILER, "refuse_the_other_rank"]
        torchrun(
            2,
            tmp_path,
            server,
            *steps,
            "refuse_gradients",
            "refuse_two_versions",
            "run_in_threads",
            "notice_damage",
        )
        torchrun(4, tmp_path, server, "refuse_another_size", "run_two_copies", "notice_damage")
    with pt2kit.open(tmp_path / "block.pt2") as archive:
        assert (archive.models, archive.extra_files) == (
            ["model.rank0", "model.rank1"],
            {"rank": 0},
        )
    pt2kit.merge(
        [tmp_path / f"dtensor{rank}.pt2" for rank in (0, 1)], tmp_path / "merged.pt2", trust=True
    )
    from distributed.test_one_process import assert_reads_block

    assert_reads_block(tmp_path / "merged.pt2")


def test_ranks_of_two_checkpoints_or_versions_never_run_as_one_model(tmp_path):
    steps = ["save_steps", "refuse_mixed_steps", "refuse_edits_of_one_rank"]
    steps += ["refuse_a_swapped_file", "refuse_mixed_archives_without_versions"]
    with web_server() as server:
        torchrun(2, tmp_path, server, *steps)
    parts = []
    for rank, name in enumerate(["first", "shard"]):
        parts.append(part := tmp_path / f"part{rank}.pt2")
        pt2kit.convert(tmp_path / f"{name}.pt2", part, models=[f"model.rank{rank}"], trust=True)
    pt2kit.merge({"a": parts[0], "b": parts[1]}, mixed := tmp_path / "mixed.pt2", trust=True)
    with pytest.raises(RankError, match="'a' and 'b' are ranks of two checkpoints"):
        pt2kit.distributed.StorageReader(mixed)
    assert json.loads(members(mixed.read_bytes())["pt2kit/manifest.json"])["format_version"] == 3


def with_shards(path, **fields):
    """With `fields` in each rank's record of its shard. A field is a list by rank, or None."""
    files = members(path.read_bytes())
    manifest = json.loads(files["pt2kit/manifest.json"])
    for rank, entry in enumerate(manifest["programs"].values()):
        shard = entry["notes"]["ranks"]["shards"]["weight"]
        shard |= {name: values and values[rank] for name, values in fields.items()}
    return rezipped(files | {"pt2kit/manifest.json": json.dumps(manifest)})


def assert_layout_refused(archive, whole, error, message):
    with pytest.raises(error, match=message):
        pt2kit.distributed.StorageReader(archive)
    with pytest.raises(error, match=message):
        pt2kit.replace_weights(archive, io.BytesIO(save({"weight": whole})), io.BytesIO())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_strided_shards_get_their_own_rows_and_unknown_layouts_are_refused(tmp_path):
    from distributed.models import numbered
    from distributed.test_one_process import read

    with web_server() as server:
        torchrun(4, tmp_path, server, "keep_strided_shards_in_order", "let_replicas_call_alone")
    whole = numbered(8, 3)
    assert_layout_refused(tmp_path / "partial.pt2", whole, UnsupportedError, "placed as .*Partial")
    # Earlier archives have the offsets that torch's checkpoints give, and no runs.
    older = with_shards(tmp_path / "rows.pt2", runs=None, offsets=[[4 * n, 0] for n in range(4)])
    assert_layout_refused(older, numbered(16, 3), UnsupportedError, "placed as .*_StridedShard")
    older = with_shards(tmp_path / "fsdp.pt2", runs=None, offsets=[[0, 0], [4, 0], [2, 0], [6, 0]])
    assert torch.equal(read(older, {"weight": torch.zeros(8, 3)})["weight"], whole)
    outside = with_shards(tmp_path / "fsdp.pt2", runs=[[[[7, 2]], [[0, 3]]]] * 4)
    assert_layout_refused(outside, whole, CorruptArchiveError, "'weight' lies outside")


@pytest.mark.slow
def test_each_rank_compiles_its_program(tmp_path):
    with web_server() as server:
        torchrun(2, tmp_path, server, "save_blocks", "run_compiled")


def test_the_frozen_archive_is_unchanged():
    digest = hashlib.sha256((TESTS / "frozen" / "two_ranks.pt2").read_bytes()).hexdigest()
    assert digest == "c287e5e15d9f660d7cfc8479628b359994d00e2874849b886c3c4eb1fed01d34"
