"""Programs without data, filled from a checkpoint by a save and by `replace_weights`."""

import contextlib
import io
import json
import re
import sys
import warnings

import pytest
import torch
from cli.shell import command, error_of
from safetensors.torch import load, save, save_file
from support import import_or_skip, members, run_python, saved, stock_load, stock_saved
from torch._subclasses.fake_tensor import FakeTensorMode

import pt2kit
from pt2kit.errors import Pt2Error, Pt2Warning, UnsupportedError

IDS = torch.tensor([[1, 4, 2], [0, 3, 3]])
NOWHERE = {
    "meta": lambda: torch.device("meta"),
    "fake": lambda: FakeTensorMode(allow_non_fake_inputs=True),
}


class Model(torch.nn.Module):
    """With a tie, strides, state, and a device in the graph."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.turned = torch.nn.Parameter(torch.randn(4, 4).t())
        self.register_buffer("total", torch.randn(4))

    def forward(self, ids):
        x = self.embed(ids) @ self.turned + torch.arange(4, device=ids.device)
        self.total.add_(x.sum((0, 1)).detach())
        return self.head(x + self.total)


def real():
    torch.manual_seed(0)
    return Model()


def checkpoint(module=None, **changes):
    state = {**(module or real()).state_dict(), **changes}
    return io.BytesIO(save({n: t.contiguous().clone() for n, t in state.items() if t is not None}))


def empty(where="meta", make=Model):
    with NOWHERE[where]():
        module, ids = make(), torch.zeros(2, 3, dtype=torch.long)
    return torch.export.export(module, (ids,), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))


def by_save(program, weights, **options):
    return saved(program, weights=weights, **options)


def by_replace(program, weights, write=saved, **options):
    pt2kit.replace_weights(io.BytesIO(write(program)), weights, out := io.BytesIO(), **options)
    return out.getvalue()


by_way = pytest.mark.parametrize("fill", [by_save, by_replace])


def assert_equals_eager(data):
    for module in (stock_load(data).module(), pt2kit.load_module(io.BytesIO(data))):
        eager = real()
        for ids in (IDS, IDS.repeat(2, 1)):
            torch.testing.assert_close(module(ids), eager(ids), rtol=0, atol=0)


@by_way
@pytest.mark.parametrize("where", NOWHERE)
@pytest.mark.parametrize("without", [None, "head.weight", "embed.weight"])
def test_the_result_is_the_archive_of_the_real_model(fill, where, without):
    program = empty(where)
    with warnings.catch_warnings():
        warnings.simplefilter("error", Pt2Warning)
        data = fill(program, checkpoint(**{without: None} if without else {}))
    assert_equals_eager(data)
    assert b'"meta"' not in members(data)["models/model.json"]
    shapes = ({0: torch.export.Dim("n", max=9)},)
    direct = saved(torch.export.export(real(), (IDS,), dynamic_shapes=shapes))
    assert pt2kit.diff(io.BytesIO(data), io.BytesIO(direct)) == []
    assert pt2kit.verify(io.BytesIO(data), strict=True).ok
    assert all(w.untyped_storage().device.type == "meta" for w in program.state_dict.values())


def test_a_file_of_stock_torch_is_filled():
    assert_equals_eager(by_replace(empty(), checkpoint(), write=stock_saved))


@by_way
def test_another_device_takes_the_place_of_meta(fill):
    data = fill(empty(), checkpoint(), device="cuda:1")
    devices = re.findall(rb'"type":"(\w+)","index":(\w+)', members(data)["models/model.json"])
    assert set(devices) == {(b"cuda", b"1")}
    loaded = pt2kit.load_module(io.BytesIO(data), map_location="cpu")
    torch.testing.assert_close(loaded(IDS), real()(IDS))
    with pytest.raises(ValueError, match="not a device that can hold weights"):
        fill(empty(), checkpoint(), device="meta")


class WithTable(Model):
    def __init__(self, device=None):
        super().__init__()
        self.register_buffer("table", torch.arange(9.0, device=device), persistent=False)

    def forward(self, ids):
        return super().forward(ids) * self.table.to(ids.device)


@by_way
def test_what_the_checkpoint_lacks_is_kept_if_it_is_real_and_named_if_not(fill):
    data = fill(empty(make=lambda: WithTable("cpu")), checkpoint())
    torch.testing.assert_close(stock_load(data).module()(IDS), real()(IDS) * torch.arange(9.0))
    with pytest.raises(
        Pt2Error, match="lacks 'table', and the program has no data.*Make them real"
    ):
        fill(empty(make=WithTable), checkpoint())
    with pytest.raises(Pt2Error, match="lacks 'total', and the program has no data"):
        fill(empty(), checkpoint(total=None), partial=True)


@by_way
@pytest.mark.parametrize("name", ["turned", "total"])
def test_a_checkpoint_that_lacks_a_real_weight_must_be_called_partial(fill, name):
    fresh = Model()
    program = torch.export.export(fresh, (IDS,))
    with pytest.raises(Pt2Error, match=f"lacks '{name}'. Pass partial=True"):
        fill(program, checkpoint(**{name: None}))
    data = fill(program, checkpoint(**{name: None}), partial=True)
    wanted = real().state_dict() | {name: getattr(fresh, name)}
    torch.testing.assert_close(dict(pt2kit.load(io.BytesIO(data)).state_dict), wanted)


@by_way
def test_a_blank_keeps_a_real_cache_and_no_other_real_weight(fill):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    eager = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model[0] = torch.nn.Linear(4, 4)
        cached = Model()
    model[1] = eager[1].eval()
    program = torch.export.export(model, (torch.ones(2, 4),))
    for name in ("1.weight", "1.running_mean"):
        with pytest.raises(Pt2Error, match=f"lacks '{name}'. Pass partial=True"):
            fill(program, checkpoint(eager, **{name: None}))
    cached.total = real().total
    data = fill(torch.export.export(cached, (IDS,)), checkpoint(total=None))
    assert torch.equal(pt2kit.load_module(io.BytesIO(data))(IDS), real()(IDS))


@by_way
def test_a_tie_in_one_program_does_not_fill_the_other(fill):
    untied = real()
    untied.head.weight = torch.nn.Parameter(untied.head.weight.detach().clone())
    programs = {"tied": real(), "untied": untied}
    programs = {name: torch.export.export(model, (IDS,)) for name, model in programs.items()}
    with pytest.raises(Pt2Error, match="lacks 'head.weight'"):
        fill(programs, checkpoint(Model(), **{"head.weight": None}))


def test_the_options_of_a_checkpoint_need_one():
    for option in ("cast", "partial"):
        with pytest.raises(ValueError, match="options of weights"):
            saved(empty(), **{option: True})


def test_the_command_refuses_a_partial_checkpoint_for_a_blank(tmp_path):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = Model()
    model.turned = real().turned
    (archive := tmp_path / "a.pt2").write_bytes(saved(torch.export.export(model, (IDS,))))
    (weights := tmp_path / "w.safetensors").write_bytes(checkpoint(turned=None).getvalue())
    assert "lacks 'turned'. Pass --partial" in error_of("weights", "replace", archive, weights)
    command("weights", "replace", archive, weights, "--partial")
    assert torch.equal(pt2kit.load_module(archive)(IDS), real()(IDS))


def test_a_save_never_overwrites_its_checkpoint(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(before := checkpoint().getvalue())
    with pytest.raises(ValueError, match="would replace the checkpoint"):
        pt2kit.save(empty(), path, weights=tmp_path)
    assert path.read_bytes() == before


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.arange(6.0))
        self.register_buffer("first", self.whole[:3])
        self.register_buffer("second", self.whole[3:])

    def forward(self, ids):
        return ids + self.whole.sum() + self.first * self.second


@pytest.mark.parametrize("given", [["whole"], ["whole", "first", "second"]])
def test_views_stay_views(given):
    weights = {name: None for name in Halves().state_dict() if name not in given}
    data = by_save(empty(make=Halves), checkpoint(Halves(), **weights))
    module = pt2kit.load_module(io.BytesIO(data))
    torch.testing.assert_close(module(IDS), Halves()(IDS))
    assert module.second.data_ptr() == module.whole[3:].data_ptr()
    with pytest.raises(Pt2Error, match="lacks 'whole', 'second'"):
        by_save(empty(make=Halves), checkpoint(Halves(), whole=None, second=None))


class Window(Halves):
    def forward(self, ids):
        self.first.add_(1)
        return ids + self.whole.sum()


@pytest.mark.parametrize("where", NOWHERE)
def test_views_of_state_are_not_parted_by_a_blank(where):
    program, eager = empty(where, make=Window), Window()
    module = pt2kit.load_module(io.BytesIO(by_save(program, checkpoint(eager))))
    assert torch.equal(module(IDS), eager(IDS))
    loaded = pt2kit.load(io.BytesIO(saved(program)), map_location="meta")
    for fill, blank in ((by_replace, program), (by_replace, loaded), (by_save, loaded)):
        with pytest.raises(UnsupportedError, match="state 'first'.*Pass weights="):
            fill(blank, checkpoint(Window()))


@pytest.mark.filterwarnings("ignore:The models .* share state")
def test_new_values_for_one_program_leave_its_state_shared():
    model, new = real(), Model()
    programs = {name: torch.export.export(model, (IDS,)) for name in "ab"}
    session = pt2kit.load_modules(io.BytesIO(by_replace(programs, checkpoint(new), model="a")))
    assert torch.equal(session["b"].turned, model.turned)
    assert torch.equal(session["a"](IDS), new(IDS))
    assert torch.equal(session["b"].total, new.total)


def test_state_that_only_looks_shared_gets_new_values_in_all_programs_or_none():
    from torch.export.pt2_archive._package import package_pt2

    model, new = real(), Model()
    programs = {name: torch.export.export(model, (IDS,)) for name in "ab"}
    package_pt2(theirs := io.BytesIO(), exported_programs=programs)
    with pytest.raises(Pt2Error, match="look as if they share the state 'total'.*share_state"):
        pt2kit.replace_weights(theirs, checkpoint(new), io.BytesIO(), model="a")
    pt2kit.replace_weights(theirs, checkpoint(new), out := io.BytesIO())
    session = pt2kit.load_modules(out, share_state=True)
    for name in "ab":
        assert torch.equal(session[name](IDS), new(IDS))


@pytest.mark.filterwarnings("ignore:The models .* share state")
def test_programs_share_what_they_shared_on_meta():
    with torch.device("meta"):
        one, other = Model(), Model()
    named = {"a": one, "b": one, "c": other}
    programs = {n: torch.export.export(m, (IDS.to("meta"),)) for n, m in named.items()}
    session, eager = pt2kit.load_modules(io.BytesIO(by_save(programs, checkpoint()))), real()
    for name in "ab":
        torch.testing.assert_close(session[name](IDS), eager(IDS))
    torch.testing.assert_close(session["c"](IDS), real()(IDS))
    for model in (None, "a"):
        with pytest.raises(UnsupportedError, match="state 'total'.*Pass weights="):
            by_replace(programs, checkpoint(), model=model)


def test_examples_and_a_plan_are_of_the_filled_program():
    data = by_save(
        empty(), checkpoint(), examples=[pt2kit.Example((IDS,), outputs=real()(IDS))], cpp=True
    )
    assert pt2kit.check(io.BytesIO(data)).ok and pt2kit.verify(io.BytesIO(data), strict=True).ok


@pytest.mark.parametrize("where", NOWHERE)
def test_an_archive_that_was_never_filled_says_so(where):
    data = saved(empty(where))
    for loader in (pt2kit.load, pt2kit.load_module):
        with pytest.warns(Pt2Warning, match="'turned' and 3 more had no data.*weights replace"):
            loader(io.BytesIO(data))
        with warnings.catch_warnings():
            warnings.simplefilter("error", Pt2Warning)
            loader(io.BytesIO(data), map_location="meta")
    assert not pt2kit.verify(io.BytesIO(data), strict=True).ok


def test_a_weight_on_meta_gives_no_made_up_answer():
    layer, x = torch.nn.Linear(4, 2, bias=False), torch.ones(3, 4)
    data = saved(torch.export.export(layer, (x,)))
    module = pt2kit.load_module(io.BytesIO(data), map_location="meta")
    assert module(x.to("meta")).shape == (3, 2)
    with pytest.raises(RuntimeError, match="meta"):  # Unless torch itself refuses.
        module(x)
    module.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(module(x), layer(x))


FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def cast_by_us(values, dtype, **options):
    holder = torch.nn.Module()
    holder.forward = lambda x: x + holder.w
    holder.register_buffer("w", torch.empty(values.shape, dtype=dtype, device="meta"))
    program = torch.export.export(holder, (torch.ones(1, device="meta"),))
    data = saved(program, weights=io.BytesIO(save({"w": values})), **options)
    return pt2kit.load(io.BytesIO(data)).state_dict["w"]


@pytest.mark.parametrize("old", FLOATS)
@pytest.mark.parametrize("new", FLOATS)
def test_a_cast_rounds_as_torch_does(old, new):
    torch.manual_seed(0)
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    halves = torch.cat([every.view(kind).double() for kind in FLOATS[:2]])
    values = torch.cat([halves, halves * (1 + 2**-8), halves * (1 + 2**-11), torch.randn(9999)]).to(
        old
    )
    values = values[values.to(new).isinf() == values.isinf()]
    found, wanted = cast_by_us(values, new, cast=True), values.to(new)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[~wanted.isnan()].signbit(), wanted[~wanted.isnan()].signbit())


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (
            torch.tensor([1.0, 7e4]),
            torch.float16,
            "'w' has the value 70000.0, which float16 cannot",
        ),
        (torch.tensor([1, 1 << 40]), torch.int32, "1099511627776, which int32 cannot hold"),
        (torch.tensor([-1], dtype=torch.int8), torch.uint8, "-1, which uint8 cannot hold"),
        (torch.tensor([1], dtype=torch.int8), torch.float32, "Convert the checkpoint"),
        (torch.ones(1).to(torch.float8_e4m3fn), torch.float32, "Convert the checkpoint"),
    ],
)
def test_a_cast_that_would_lose_a_value_is_refused(values, dtype, message):
    with pytest.raises(Pt2Error, match=message):
        cast_by_us(values, dtype, cast=True)


def test_a_cast_is_never_silent():
    with pytest.raises(Pt2Error, match="float32.* has bfloat16.*Pass cast=True"):
        cast_by_us(torch.ones(2, dtype=torch.bfloat16), torch.float32)
    assert cast_by_us(torch.tensor([3, -4]), torch.int32, cast=True).tolist() == [3, -4]


def test_the_command_fills_renames_casts_and_counts(tmp_path):
    archive, weights = tmp_path / "a.pt2", tmp_path / "w.safetensors"
    archive.write_bytes(saved(empty(make=lambda: WithTable("cpu"))))
    state = {n.replace("head", "lm_head"): t.double() for n, t in load(checkpoint().read()).items()}
    save_file(state | {"spare": torch.ones(1)}, weights)
    arguments = ["weights", "replace", archive, weights]
    for hint in ("--rename lm_head=head", "--ignore-unknown", "--cast"):
        assert hint in error_of(*arguments)
        arguments += hint.split()
    assert "5 weights changed, 1 unchanged, 1 tensor ignored" in command(*arguments).out
    again = json.loads(command(*arguments, "--json").out)
    assert (again["changed"], len(again["unchanged"]), again["ignored"]) == ([], 6, ["spare"])
    torch.testing.assert_close(pt2kit.load_module(archive)(IDS), real()(IDS) * torch.arange(9.0))


PACKAGE_A_LLAMA = """
    import json, sys, threading, time, pathlib, torch, transformers, pt2kit

    def private():
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) >> 10

    folder, archive = sys.argv[1:]
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    ids = torch.zeros(1, 8, dtype=torch.long, device="meta")
    program = torch.export.export(model, (ids,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    seen = [private()]

    def watch():
        while True:
            seen.append(private())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    pt2kit.save(program, archive, weights=folder)
    packaging = max(seen) - seen[0]
    del seen[:-1]
    module = pt2kit.load_module(archive, mmap=True)
    with torch.no_grad():
        torch.save(module(torch.arange(11)[None]).logits, f"{archive}.logits")
    print(json.dumps([packaging, max(seen) - seen[0]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("width", "depth", "least_mib", "most_private_mib"),
    [(512, 12, 160, 64), pytest.param(4096, 9, 8192, 256, marks=pytest.mark.slow)],
)
def test_a_llama_is_packaged_and_run_without_being_held(
    tmp_path, width, depth, least_mib, most_private_mib
):
    transformers = import_or_skip("transformers")
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=depth, num_attention_heads=width // 128
    )
    torch.manual_seed(0)
    model, archive = transformers.LlamaForCausalLM(config).eval(), tmp_path / "llama.pt2"
    model.save_pretrained(tmp_path / "llama", max_shard_size=f"{least_mib // 4}MB")
    with torch.no_grad():
        wanted = model(torch.arange(11)[None]).logits
    del model
    added = json.loads(run_python(PACKAGE_A_LLAMA, tmp_path / "llama", archive).splitlines()[-1])
    print(f"{archive.stat().st_size >> 20} MiB; private MiB to package and to run: {added}")
    assert archive.stat().st_size >= least_mib << 20 and max(added) < most_private_mib
    assert len(list(tmp_path.glob("llama/*.safetensors"))) > 3
    torch.testing.assert_close(torch.load(f"{archive}.logits"), wanted)
    for path in (archive, *tmp_path.glob("llama/*")):  # pytest keeps its last folders.
        with contextlib.suppress(OSError):
            path.unlink()
