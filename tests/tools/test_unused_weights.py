"""`inspect` points out the weights that a program never reads, and `convert` drops them."""

import io

import pytest
import torch
from cli.shell import command, written
from support import export, saved, stock_saved

import pt2kit

X = torch.linspace(-1, 1, 4)


def program():
    def forward(m, x):
        m.count.add_(1)
        m.overwritten.copy_(x)
        y = torch.cond(x.sum() < 1, lambda x: x * m.in_branch, lambda x: -x, (x,))
        return y * m.used, m.returned

    used = torch.nn.Parameter(X + 1)
    weights = {name: torch.nn.Parameter(X * 3) for name in ("in_branch", "returned")}
    buffers = {name: torch.zeros(4) for name in ("count", "overwritten", "spare_buffer")}
    spare = torch.nn.Parameter(torch.ones(100_000))
    return export(forward, X, used=used, tied=used, spare=spare, buffers=buffers, **weights)


@pytest.mark.parametrize("target", [None, "2.8"])
@pytest.mark.parametrize("is_functional", [False, True])
def test_only_what_is_never_read_or_written_is_dropped(is_functional, target):
    original = program().run_decompositions() if is_functional else program()
    file, small = io.BytesIO(saved(original)), io.BytesIO()
    with pt2kit.open(file) as archive:
        unused = {weight.name for weight in archive.program().weights if not weight.is_used}
    assert unused == {"spare", "spare_buffer"}
    pt2kit.convert(file, small, drop_unused=True, target=target)
    assert len(small.getvalue()) < len(file.getvalue()) - 390_000 and pt2kit.verify(small).ok
    modules = [pt2kit.load_module(small), pt2kit.load(small).module()]
    modules += [] if target else [torch.export.load(io.BytesIO(small.getvalue())).module()]
    for module in modules:
        assert all(map(torch.equal, module(X), (X * X * 3 * (X + 1), X * 3)))
        assert module.state_dict().keys() == original.state_dict.keys() - unused
        assert torch.equal(module.overwritten, X) and module.count[0] == 1


def test_the_command_on_a_file_of_stock_torch(tmp_path):
    (path := tmp_path / "m.pt2").write_bytes(stock_saved(program()))
    assert "2 unused, of 390" in command("inspect", path).data.decode()
    rows = command("inspect", path, "--weights").data.decode().splitlines()
    assert [row.split()[0] for row in rows if row.endswith("unused")] == ["spare", "spare_buffer"]
    command("convert", path, path, "--drop-unused")
    assert "unused" not in command("inspect", path).data.decode().partition("\n")[2]


def test_a_weight_that_another_program_reads_stays_there(tmp_path):
    weight = torch.nn.Parameter(X + 1)
    programs = {
        "reads": export(lambda m, x: x * m.weight, X, weight=weight),
        "ignores": export(lambda m, x: x * 2, X, weight=weight),
    }
    path = written(tmp_path / "m.pt2", programs)
    pt2kit.convert(path, path, drop_unused=True)
    session = pt2kit.load_modules(path)
    assert torch.equal(session["reads"](X), X * (X + 1)) and not session["ignores"].state_dict()
