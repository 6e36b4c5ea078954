"""``inspect`` and ``verify``, and the library calls behind them."""

import io
import zipfile

import pytest
import torch
from cli.shell import AWKWARD, command, edited, error_of, with_awkward_names, written
from support import export, members, mlp, saved
from torch.export import Dim

import pt2kit


@torch.library.custom_op("pt2kit_inspect::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_summary_fits_one_screen(tmp_path):
    path = written(tmp_path / "a.pt2", mlp(), target="2.9", extra_files={"card": {"a": 1}})
    lines = words(command("inspect", path).out)
    assert len(lines) <= 24
    assert lines[3].startswith("format torch 2.9 (schema 8.14)")
    assert lines[4:] == [
        "inputs input float32[batch, 4]",
        "outputs output float32[batch, 2]",
        "ranges batch 3 to 64",
        "weights 58 parameters, 232 B stored",
        "4 parameter tensors (float32)",
        "graph 3 nodes, 2 operators",
        "needs only torch: no trust, no custom operators, no pt2kit",
        f"fingerprint {pt2kit.fingerprint(path)}",
        "",
        "extra files card 8 B json",
    ]


def test_listings(tmp_path):
    path = written(tmp_path / "a.pt2", mlp())
    listed = {flag: words(command("inspect", path, flag).out) for flag in ("--ops", "--weights")}
    assert listed["--ops"] == ["2 aten.linear.default", "1 aten.relu.default"]
    assert listed["--weights"][0] == "0.weight parameter float32[8, 4] 128 B"
    names = [line.split()[1] for line in words(command("inspect", path, "--members").out)]
    assert names == list(members(path.read_bytes()))
    assert words(command("inspect", path, "--code").out)[:3] == [
        "def forward(input: float32[batch, 4]):",
        "# 0 (Linear)",
        "linear: float32[batch, 8] = aten.linear.default(input, self.0.weight, self.0.bias)",
    ]
    assert command("inspect", path, "--canonical").out == pt2kit.canonical_form(path)


def test_tied_and_shared_weights_count_once(tmp_path):
    weight = torch.nn.Parameter(torch.randn(100, 100))
    program = export(lambda m, x: x @ m.a @ m.b, torch.ones(100), a=weight, b=weight)
    path = written(tmp_path / "a.pt2", {"first": program, "second": program})
    found = command("inspect", path, "--json").json
    assert found["shared_bytes"] == 40_000
    for info in found["programs"]:
        assert (info["parameter_count"], info["weight_bytes"]) == (10_000, 40_000)
        assert [w["shares_with"] for w in info["weights"]] == [None, "a"]
    assert len(command("inspect", path, "--json", "-m", "second").json["programs"]) == 1
    assert "Pass --model with one of ['first', 'second']" in error_of("inspect", path, "-m", "x")


def test_open_describes_a_program_and_reads_no_weights():
    n = Dim("n", min=2, max=10)
    weight = torch.nn.Parameter(torch.full((1 << 20,), 7.0))
    program = export(
        lambda m, x, flag: {"y": twice(x) + m.w[0], "none": None},
        *(torch.ones(8), True),
        dynamic=[[2 * n], None],
        w=weight,
    )
    data = bytearray(saved(program, extra_files={"notes": "hello"}))
    data[len(data) // 2] ^= 1
    assert not pt2kit.verify(io.BytesIO(data))
    with pt2kit.open(io.BytesIO(data)) as archive:
        info = archive.program()
        assert (archive.models, archive.builds) == (["model"], [])
        assert archive.extra_files == {"notes": "hello"}
    assert [(v.name, v.type) for v in (*info.inputs, *info.outputs)] == [
        ("args_0", "float32[2*n]"),
        ("args_1", "True"),
        ("output['y']", "float32[2*n]"),
        ("output['none']", "None"),
    ]
    assert ("n", 2, 10) in [(r.name, r.min, r.max) for r in info.ranges]
    assert [(r.kind, r.name) for r in info.requirements] == [("operator", "pt2kit_inspect::twice")]


def calling(target):
    def edit(document):
        document["graph_module"]["graph"]["nodes"][1]["target"] = target

    return edited(saved(mlp()), edit)


def test_what_needs_trust_is_shown_and_is_a_finding():
    data = calling("torch.ops.aten.from_file.default")
    assert "trust in aten::from_file" in command("inspect", "-", stdin=data).out
    assert "--trust aten::from_file" in command("verify", "-", stdin=data, status=1).out
    command("verify", "-", "--trust", "aten::from_file", stdin=data)


def test_strict_verification_refuses_what_stock_torch_lacks():
    data = saved(export(lambda m, x: twice(x), torch.ones(2)))
    assert "needs operator: pt2kit_inspect::twice" in command("verify", "-", stdin=data).out
    command("verify", "-", "--strict", stdin=data, status=1)
    command("verify", "-", "--strict", "--trust", "pt2kit_inspect::twice", stdin=data)


def test_verify_gives_each_damaged_member_and_the_worst_status(tmp_path):
    good, bad, text = written(tmp_path / "good.pt2", mlp()), tmp_path / "b.pt2", tmp_path / "c.pt2"
    data, files = bytearray(good.read_bytes()), members(good.read_bytes())
    places = ["data/weights/weight_0", "data/weights/weight_2"]
    for place in places:
        data[data.index(files[place])] ^= 1
    bad.write_bytes(data)
    text.write_text("hello")
    assert command("verify", good).out == f"{good}: ok\n"
    assert str(good) not in command("verify", "-q", good, bad, status=1).out
    reports = command("verify", "--json", good, bad, text, tmp_path / "none", status=2).json
    assert [report["ok"] for report in reports] == [True, False, False, False]
    assert [(f["kind"], f["place"]) for f in reports[1]["findings"]] == [
        ("damaged", place) for place in places
    ]
    assert reports[2]["findings"][0]["kind"] == "not an archive" and reports[3]["error"]


def test_a_limit_is_named_as_an_option(tmp_path):
    path = written(tmp_path / "a.pt2", mlp())
    assert "--limit members=N" in error_of("inspect", path, "--limit", "members=2")
    assert "limit: " in command("verify", path, "--limit", "json_bytes=1kB", status=1).out


def test_an_unpacked_folder_can_be_inspected_but_not_verified(tmp_path):
    zipfile.ZipFile(io.BytesIO(saved(mlp()))).extractall(tmp_path)
    assert "58 parameters" in command("inspect", tmp_path).out
    assert [finding.kind for finding in pt2kit.verify(tmp_path).findings] == ["unverified"]


@pytest.mark.parametrize("options", [[], ["--code"], ["--canonical"], ["--json", "--code"]])
def test_names_cannot_steer_the_terminal(options, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    data = saved(with_awkward_names())
    out = command("inspect", "-", *options, stdin=data, terminal=True).out
    assert "\x1b" in AWKWARD and "\x1b" not in out and "[2J</script>" in out
