"""Every call on a URL: what it fetches, in how many requests, and with which options."""

import inspect
import io
import zipfile

import pytest
import torch
from compiled_models import head_package, needs_compiler, net_package
from safetensors.torch import save
from servers import http_server, s3_server  # noqa: F401
from support import export, import_or_skip, members, mlp, saved, stock_saved

import pt2kit
from pt2kit.errors import CorruptArchiveError, FileAccessError

COUNT, X = 120, torch.ones(2, 256)


def layers(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(COUNT // 2)))


@pytest.fixture(scope="module")
def files():
    first, second = (torch.export.export(layers(seed), (X,)) for seed in (0, 1))
    with torch.device("meta"):
        empty = torch.export.export(layers(0), (X.to("meta"),))
    compressed = io.BytesIO()
    with zipfile.ZipFile(compressed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members(saved(first)).items():
            archive.writestr(f"archive/{name}", content)
    return {
        "ours": saved(first, examples=True),
        "stock": stock_saved(first),
        "2.7": saved(first, target="2.7"),
        "compressed": compressed.getvalue(),
        "two": saved({"model": first, "same": first, "other": second}),
        "other": saved(second),
        "meta": saved(empty),
        "weights": save(layers(1).state_dict()),
    }


@pytest.fixture
def http(request):
    server = request.getfixturevalue("http_server")
    server.delay = 0.05
    server.tags = True
    return server


def written(call):
    def run(f):
        call(f, out := io.BytesIO())
        return out.getvalue()

    return run


def state_of(loaded):
    return {name: tensor.tolist()[0] for name, tensor in loaded.items()}


TOOLS = {
    "load": lambda f: [
        state_of(p.state_dict) for p in pt2kit.load_pt2(f).exported_programs.values()
    ],
    "load_modules": lambda f: [m(X).tolist() for m in pt2kit.load_modules(f).values()],
    "verify": lambda f: pt2kit.verify(f).findings,
    "convert": written(pt2kit.convert),
    "set_extra": written(lambda f, out: pt2kit.set_extra(f, out, "a", "b")),
    "export": written(lambda f, out: pt2kit.export_weights(f, out, model="model")),
    "fingerprint": lambda f: pt2kit.fingerprint(f, weights=True),
}


def assert_frugal(http, needed, requests=COUNT // 4):
    assert http.sent <= 1.1 * needed
    assert len(http.requests) <= requests and http.most_at_once > 1


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", ["ours", "stock", "2.7", "compressed", "two"])
def test_a_tool_fetches_each_byte_once_and_in_parallel(http, files, tool, kind):
    data = files[kind]
    assert TOOLS[tool](http.put("a.pt2", data)) == TOOLS[tool](io.BytesIO(data))
    needed = len(files["ours"]) if tool in ("export", "fingerprint") else len(data)
    # A fingerprint goes by names, and a search for equals looks at the start of each weight.
    is_scattered = tool == "fingerprint" or (tool, kind) == ("convert", "two")
    assert_frugal(http, needed, 3 * COUNT if is_scattered else COUNT // 4)


@pytest.mark.parametrize("second", ["stock", "other"])
@pytest.mark.parametrize("tool", ["diff", "merge"])
def test_tools_of_two_archives(http, files, tool, second):
    call = pt2kit.diff if tool == "diff" else lambda a, b: written(pt2kit.merge)({"a": a, "b": b})
    pair = files["ours"], files[second]
    assert call(http.put("a", pair[0]), http.put("b", pair[1])) == call(*map(io.BytesIO, pair))
    assert_frugal(http, sum(map(len, pair)), 3 * COUNT)


@pytest.mark.parametrize("base", ["ours", "meta", "other"])
def test_new_weights_cost_little_more_than_their_own_bytes(http, files, base):
    def replaced(archive, checkpoint):
        return written(lambda f, out: pt2kit.replace_weights(f, checkpoint, out))(archive)

    data, weights = files[base], files["weights"]
    found = replaced(http.put("a.pt2", data), http.put("w.safetensors", weights))
    assert found == replaced(io.BytesIO(data), io.BytesIO(weights))
    # Only comparing them whole shows that weights are unchanged.
    assert_frugal(http, len(weights) + len(data) * (base == "other"), 4 * COUNT)


def test_a_look_at_an_archive_fetches_no_weights(http, files):
    url = http.put("a.pt2", files["ours"])
    with pt2kit.open(url) as archive:
        assert archive.program().parameter_count == COUNT // 2 * 257 * 256
    assert pt2kit.draw(url, "dot") and pt2kit.load(url, map_location="meta")
    assert http.sent < len(files["ours"]) / 10


@pytest.mark.parametrize("tool", ["load_modules", "verify", "convert"])
def test_pickled_weights_are_fetched_once(http, tool):
    quantization = import_or_skip("torchao").quantization
    model = torch.nn.Sequential(
        torch.nn.Linear(256, 2048), *[torch.nn.Linear(2048, 2048) for _ in "abc"]
    )
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    data = saved(torch.export.export(model, (X,)))
    assert TOOLS[tool](http.put("a.pt2", data)) == TOOLS[tool](io.BytesIO(data))
    assert_frugal(http, len(data))


@pytest.mark.parametrize("kind", ["ours", "2.7"])
@pytest.mark.parametrize("tool", ["load", "convert"])
def test_damage_is_found_all_the_same(http, files, kind, tool):
    data = bytearray(files[kind])
    data[len(data) // 2] ^= 1
    with pytest.raises(CorruptArchiveError):
        TOOLS[tool](http.put("a.pt2", bytes(data)))


def test_a_checkpoint_that_is_replaced_in_mid_read_writes_nothing(http, files, tmp_path):
    url, http.tags = http.put("w.safetensors", files["weights"]), True
    newer = save(layers(2).state_dict())
    http.mishap = lambda number, _: http.files.update(
        {"w.safetensors": newer} if number == 9 else {}
    )
    with pytest.raises(FileAccessError, match="w.safetensors: it changed on the server"):
        pt2kit.replace_weights(io.BytesIO(files["meta"]), url, tmp_path / "out.pt2")
    assert list(tmp_path.iterdir()) == []


def test_every_call_with_a_file_takes_storage_options():
    calls = [getattr(pt2kit, name) for name in pt2kit.__all__]
    calls += [getattr(pt2kit.distributed, name) for name in pt2kit.distributed.__all__]
    found = {}
    for call in (call for call in calls if inspect.isfunction(call) or "Reader" in call.__name__):
        parameters = inspect.signature(call).parameters
        if any(
            "File" in str(one.annotation) or one.annotation == "F" for one in parameters.values()
        ):
            found[call] = {"storage_options", "options"} & parameters.keys()
    assert len(found) > 25 and [call for call, has in found.items() if not has] == []


def test_storage_options_reach_their_own_store_and_no_other(request, http, monkeypatch):
    import fsspec

    s3, data = request.getfixturevalue("s3_server"), saved(mlp())
    own = fsspec.config.conf["s3"]
    # Without the call's options, requests go to the web server, which has no such bucket.
    monkeypatch.setitem(fsspec.config.conf, "s3", own | {"endpoint_url": http.address})
    source, header = http.put("a.pt2", data), {"headers": {"X-Token": "web"}}
    pt2kit.convert(source, s3.url("a.pt2"), storage_options={"s3": own, "http": header})
    pt2kit.merge(iter([s3.url("a.pt2")]), s3.url("b.pt2"), storage_options=own)
    pt2kit.export_weights(s3.url("a.pt2"), s3.url("w/"), shard_bytes=100, storage_options=own)
    # The second export lists the shards of the first, and removes them.
    pt2kit.export_weights(s3.url("a.pt2"), s3.url("w/"), storage_options=own)
    pt2kit.save(mlp(1), s3.url("c.pt2"), weights=s3.url("w"), storage_options=own)
    assert pt2kit.diff(s3.url("c.pt2"), io.BytesIO(data), storage_options={"s3": own}) == []
    assert pt2kit.open(s3.url("b.pt2"), storage_options=own).models
    assert [headers.get("X-Token") for *_, headers in http.requests] == ["web"]
    with pytest.raises(ValueError, match="kinds http and s3"):
        pt2kit.convert(source, s3.url("d.pt2"), storage_options=own)
    with pytest.raises(TypeError, match="storage_options must be a dict"):
        pt2kit.verify(source, storage_options="anon")


def test_every_request_of_every_call_has_the_storage_options(http):
    http.delay = 0
    options = {"storage_options": {"headers": {"X-Token": "web"}}}
    a, b, folder = map(http.url, ("a.pt2", "b.pt2", "w/"))
    pt2kit.save(mlp(), a, examples=True, **options)
    assert type(pt2kit.package_pt2(b, exported_programs=mlp(), examples=a, **options)) is str
    for _ in range(2):  # The second export finds the files of the first.
        pt2kit.export_weights(a, folder, shard_bytes=100, **options)
    for checkpoint in (folder, f"{folder}?key=1", f"{folder}model.safetensors.index.json"):
        pt2kit.replace_weights(a, checkpoint, b, **options)
    pt2kit.set_extra(a, b, "note", "text", **options)
    pt2kit.record(a, b, a, **options)
    pt2kit.compare(a, b, examples=a, page=http.url("page.html"), **options)
    pt2kit.merge({"one": a, "two": a}, b, **options)
    loaders = (pt2kit.load, pt2kit.load_pt2, pt2kit.load_module, pt2kit.load_modules)
    tools = (pt2kit.check, pt2kit.verify, pt2kit.draw, pt2kit.fingerprint, pt2kit.is_pt2_package)
    for call in (*loaders, *tools):
        assert call(a, **options)
    assert {headers.get("X-Token") for *_, headers in http.requests} == {"web"}

    http.requests.clear()
    pt2kit.verify(a)
    assert {headers.get("X-Token") for *_, headers in http.requests} == {None}


def test_a_repository_keeps_its_token_when_it_is_pinned_to_a_commit(monkeypatch):
    from pt2kit.container.remote import objects
    from pt2kit.container.urls import bind_urls, options_of

    monkeypatch.setattr(objects, "file_system", lambda url: (None, "org/model"))
    monkeypatch.setattr(objects, "hub_commit", lambda fs, path: f"{path}@abc/")
    options = {"hf": {"token": "hub"}, "s3": {"secret": "bucket"}}
    (url,) = bind_urls("hf://org/model", storage_options=options)
    pinned = objects.at_one_revision(url)
    assert repr(pinned) == "'hf://org/model@abc/'"
    assert options_of(pinned, "hf") == {"token": "hub"}
    assert options_of(pinned, "s3") == {}


def test_a_signature_is_fetched_with_the_storage_options(http):
    pytest.importorskip("model_signing")
    archive = http.put("a.pt2", saved(mlp()))
    key = http.put("key.pem", b"no key")
    signature = pt2kit.SignatureBundle(http.put("a.sig", b"{}"), public_key=key)
    options = {"headers": {"X-Token": "web"}}
    for call in (pt2kit.load, pt2kit.open, pt2kit.verify, pt2kit.check):
        with pytest.raises(ValueError, match="key.pem: is not an elliptic-curve public key"):
            call(archive, signature=signature, storage_options=options)
    assert {headers.get("X-Token") for *_, headers in http.requests} == {"web"}


def test_examples_do_not_fetch_a_checkpoint_twice(http):
    program = export(lambda m, x: x @ m.w, X, w=torch.nn.Parameter(torch.zeros(256, 9000)))
    url = http.put("w.safetensors", weights := save({"w": torch.ones(256, 9000)}))
    data = saved(program, weights=url, examples=True)
    assert pt2kit.check(io.BytesIO(data)).ok and http.sent == len(weights)


def test_a_folders_token_is_sent_for_each_of_its_files(http, tmp_path):
    pt2kit.export_weights(io.BytesIO(saved(mlp(1))), tmp_path, shard_bytes=100)
    http.files = {f"w/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    http.mishap = lambda _, asked: None if asked.path.endswith("?token=a/b") else 403
    data = saved(mlp(0), weights=http.url("w/?token=a/b"))
    assert pt2kit.diff(io.BytesIO(data), io.BytesIO(saved(mlp(1)))) == []


@needs_compiler
@pytest.mark.parametrize("package", [net_package, head_package])
@pytest.mark.parametrize("tool", ["build", "verify", "convert"])
def test_a_compiled_package_is_fetched_once(http, package, tool):
    data = package().read_bytes()
    call = TOOLS.get(tool, lambda f: pt2kit.aoti_load_package(f).state_dict().keys())
    assert call(http.put("a.pt2", data)) == call(io.BytesIO(data))
    assert http.sent <= len(data) + 4096


def test_programs_that_share_weights_stream_them_once(http, files):
    with torch.device("meta"):
        model = layers(0)
        programs = {str(n): torch.export.export(model, (torch.ones(n, 256),)) for n in (1, 2)}
    data = saved(programs, weights=http.put("w.safetensors", files["weights"]))
    assert torch.equal(pt2kit.load_module(io.BytesIO(data), model="2")(X), layers(1)(X))
    assert_frugal(http, len(files["weights"]), 3 * COUNT)
    assert len(data) < 1.1 * len(files["weights"])
