"""The command on the archives of every release."""

import pytest
import torch
from cli.shell import command
from safetensors.torch import save
from torch.utils import _pytree as pytree
from versions.corpus import NO_FBGEMM, all_cases, cases, runs_here

#: Every seventh by default, and the rest with -m slow.
every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=str(case), marks=[pytest.mark.slow] * (n % 7 > 0))
        for n, case in enumerate(all_cases())
    ],
)


@every_case
def test_it_is_described_drawn_and_converted_without_a_difference(case, tmp_path):
    path = case.path
    command("inspect", path)
    programs = command("inspect", path, "--json", "--code").json["programs"]
    command("verify", path)
    for ending in ("html", "svg", "dot"):
        command("graph", path, "-o", tmp_path / f"a.{ending}")
    command("convert", path, tmp_path / "a.pt2", "--target", "2.13")
    command("diff", path, tmp_path / "a.pt2")
    converted = command("inspect", tmp_path / "a.pt2", "--json").json["programs"]
    assert [p["fingerprint"] for p in converted] == [p["fingerprint"] for p in programs]


@every_case
def test_run_reproduces_the_recorded_outputs(case):
    if not runs_here(case):
        pytest.skip(NO_FBGEMM)
    (call,) = (p["calls"][0] for p in case.record["programs"] if p["model"] == case.model)
    archive = case.path, *["-m", case.model] * bool(case.model)
    leaves = pytree.tree_leaves((cases.decode(call["args"]), cases.decode(call["kwargs"])))
    inputs = command("inspect", *archive, "--json").json["programs"][0]["inputs"]
    given = {
        wanted["name"]: torch.as_tensor(leaf)
        for wanted, leaf in zip(inputs, leaves, strict=True)
        if isinstance(leaf, torch.Tensor) or wanted["type"].startswith("int(")
    }
    result = command("run", *archive, "-i", "-", "--json", stdin=save(given))
    recorded = pytree.tree_leaves(cases.decode(call["output"]))
    for output, wanted in zip(result.json["outputs"], recorded, strict=True):
        cases._compare(_value(output), wanted, output["name"])


def test_without_a_target_a_release_that_cannot_read_its_own_file_gives_way(tmp_path):
    (case,) = (case for case in all_cases() if str(case) == "2.6.0/while_loop")
    assert "is for torch 2.9" in command("convert", case.path, tmp_path / "a.pt2").err
    command("diff", case.path, tmp_path / "a.pt2")


def _value(output):
    value = pytree.tree_map(
        lambda item: float(item) if item in ("NaN", "Infinity", "-Infinity") else item,
        output["value"],
    )
    if "dtype" not in output:
        return value
    dtype = getattr(torch, output["dtype"])
    if dtype.is_complex:
        return torch.view_as_complex(torch.tensor(value, dtype=dtype.to_real()))
    return torch.tensor(value, dtype=dtype).reshape(output["shape"])
