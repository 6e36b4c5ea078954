"""The command and the library on URLs, against servers on loopback."""

import pytest
import torch
from cli.shell import command, error_of
from servers import http_server, s3_server  # noqa: F401
from support import export, mlp, saved

import pt2kit

MIB = 1 << 20


def heavy(seed, mib):
    weight = torch.rand(mib * MIB // 4, generator=torch.Generator().manual_seed(seed))
    return export(lambda m, x: x + m.w[-1], torch.ones(2), buffers={"w": weight})


@pytest.fixture(params=["http_server", "s3_server"])
def server(request):
    return request.getfixturevalue(request.param)


def test_only_what_is_needed_is_fetched(server):
    programs = {"large": heavy(0, 30), "small": heavy(1, 2)}
    data = saved(programs, extra_files={"notes": "hello"})
    url = server.put("a.pt2", data)
    assert len(command("inspect", url, "--json").json["programs"]) == 2
    assert 0 < server.sent < len(data) / 100
    server.downloads.clear()
    loaded = pt2kit.load(url, model="small")
    assert torch.equal(loaded.state_dict["w"], programs["small"].state_dict["w"])
    assert 2 * MIB < server.sent < 2.5 * MIB


@pytest.mark.slow
def test_inspecting_a_gibibyte_on_s3(request, tmp_path):
    s3, path = request.getfixturevalue("s3_server"), tmp_path / "a.pt2"
    pt2kit.save(heavy(0, 1024), path)
    s3.fs.put_file(str(path), s3.url("a.pt2"))
    path.unlink()
    assert "1.0 GiB stored" in command("inspect", s3.url("a.pt2")).out
    print(f"{s3.sent:,} bytes in {len(s3.downloads)} requests")
    assert 0 < s3.sent < 1024 * MIB / 100


def test_every_subcommand_reads_and_writes_urls(server):
    a, b = server.put("a.pt2", saved(mlp(0))), server.put("b.pt2", saved(mlp(1)))
    c, shards = server.url("c.pt2"), server.url("shards/")
    command("convert", a, c, "--target", "2.7")
    command("diff", a, c)
    command("weights", "export", b, "-o", shards, "--max-shard-size", "100")
    command("weights", "replace", c, shards)
    command("diff", b, c)
    command("merge", a, b, "-o", c)
    command("extra", "set", c, "notes", "--text", "hello")
    command("verify", c)
    command("graph", c, "-o", server.url("c.dot"))
    assert server.get("c.dot").startswith(b"digraph")
    assert command("extra", "get", c, "notes").out == "hello"
    assert command("run", c, "-m", "b").out == command("run", b).out


def test_a_failed_upload_leaves_the_old_object(server):
    data = saved(mlp())
    url = server.put("a.pt2", data)
    server.refuse_uploads = True
    assert "cannot write" in error_of("extra", "set", url, "notes", "--text", "hello")
    assert server.get("a.pt2") == data
    assert "none.pt2" in error_of("verify", server.url("none.pt2"))


def test_a_server_without_ranges(request, tmp_path):
    http = request.getfixturevalue("http_server")
    http.ranges = False
    old, new = http.put("a.pt2", saved(heavy(0, 20))), saved(heavy(1, 20))
    checkpoint = http.put("w", command("weights", "export", "-", "-o", "-", stdin=new).data)
    command("weights", "replace", old, checkpoint, "-o", tmp_path / "a.pt2")
    command("diff", tmp_path / "a.pt2", "-", stdin=new)
