"""Recording examples, keeping them through the tools, and checking them."""

import collections
import io
import json
import math
import threading
import zipfile

import pytest
import torch
from replay.models import conversation, exported, file_of, net, sample, stateful
from safetensors.torch import save_file
from support import export, members, mlp, rezipped, saved, stock_load, stock_saved

import pt2kit
from pt2kit import Example, errors

pytestmark = pytest.mark.filterwarnings("ignore:The models .* share state")
Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_record.Pair")


def counts(f):
    with pt2kit.open(f) as archive:
        return archive.examples


def recorded(f, examples=None, **options):
    pt2kit.record(f, out := io.BytesIO(), examples, **options)
    return out


def with_new_weight(f, name, change, tmp_path):
    weight = pt2kit.load(f).state_dict[name].detach().clone()
    weight.view(-1)[0] += change
    save_file({name: weight}, tmp_path / "new.safetensors")
    pt2kit.replace_weights(f, tmp_path / "new.safetensors", out := io.BytesIO(), partial=True)
    return out


def test_the_samples_are_recorded_without_a_pickle_and_stock_still_loads():
    data, plain = saved(mlp(), examples=True), members(saved(mlp()))
    added = {name: content for name, content in members(data).items() if plain.get(name) != content}
    assert sorted(added) == [f"pt2kit/examples{end}" for end in (".json", "/tensor_0", "/tensor_1")]
    (recording,) = json.loads(added["pt2kit/examples.json"])["recordings"]
    assert recording["environment"]["torch"] == torch.__version__
    x = mlp().example_inputs[0][0]
    member = recording["calls"][0]["outputs"]["output"]["tensor"]["storage"]
    assert added[member] == stock_load(data).module()(x).detach().numpy().tobytes()
    report = pt2kit.check(io.BytesIO(data))
    assert report and [(o.name, o.type, o.error) for o in report.outputs] == [
        ("output", "float32[5, 2]", 0)
    ]
    assert pt2kit.verify(io.BytesIO(data), strict=True)
    assert data == saved(mlp(), examples=True)


def test_an_archive_with_nothing_recorded_does_not_pass():
    report = pt2kit.check(file_of(mlp()))
    assert not report and "No example is recorded" in report.problems[0]
    both = file_of({"a": mlp(), "b": mlp(1)}, examples=[Example((torch.ones(3, 4),), model="a")])
    assert pt2kit.check(both).notes == ("No example is recorded for ['b'].",)
    assert pt2kit.check(both, model="a") and not pt2kit.check(both, model="b")
    assert not pt2kit.check(file_of(export(lambda m, x: None, torch.ones(1)), examples=True))


def test_new_weights_fail_until_the_answers_are_recorded_again(tmp_path):
    f = file_of(exported(), examples=[(sample(3),), {"x": sample(9)}])
    changed = with_new_weight(f, "head.bias", 0.25, tmp_path)
    report = pt2kit.check(changed)
    assert not report and [o.example for o in report.outputs] == [0, 1]
    for output, length in zip(report.outputs, (3, 9), strict=True):
        assert (output.name, output.index[2], output.beyond) == ("output['logits']", 0, 2 * length)
        assert output.error == pytest.approx(0.25, abs=1e-6)
        want = net()(sample(length))["logits"][output.index].item()
        assert float(output.expected) == pytest.approx(want, abs=1e-6)
    again = recorded(changed)
    assert [o.type for o in pt2kit.check(again).outputs if o.ok] == [o.type for o in report.outputs]


@pytest.mark.parametrize(
    ("tolerances", "is_ok"),
    [
        (None, False),
        (0.5, True),
        ((0, 0.011), True),
        ((0, 0.009), False),
        ({torch.float32: (0, 0.011)}, True),
        ({"float32": (0, 0.011)}, True),
        ({"float16": 1}, False),
    ],
)
def test_tolerances(tolerances, is_ok, tmp_path):
    changed = with_new_weight(file_of(mlp(), examples=True), "2.bias", 0.01, tmp_path)
    assert pt2kit.check(changed, tolerances=tolerances).ok is is_ok


@pytest.mark.parametrize(
    "tolerances", [-1, math.nan, math.inf, "0.1", (1, 2, 3), {"floaty": 1}, True]
)
def test_a_tolerance_that_means_nothing_is_refused(tolerances):
    with pytest.raises(ValueError, match="tolerance"):
        pt2kit.check(file_of(mlp(), examples=True), tolerances=tolerances)


def test_given_outputs_are_the_record():
    model, x = net(), sample(4)
    assert pt2kit.check(file_of(exported(), examples=[Example((x,), outputs=model(x))]))
    wrong = Example((x,), outputs={"logits": model(x)["logits"] + 1})
    with pytest.raises(errors.MismatchError, match="not the given ones.*pt2kit.record"):
        file_of(exported(), examples=[wrong])
    with pytest.warns(pt2kit.Pt2Warning, match="not the given ones"):
        f = recorded(file_of(exported()), [wrong])
    assert pt2kit.check(f).outputs[0].error == pytest.approx(1)
    with pytest.raises(errors.InputError, match="not of the form"):
        file_of(exported(), examples=[Example((x,), outputs=model(x)["logits"])])


def test_calls_with_state_run_in_order_and_leave_the_programs_as_they_were():
    programs = stateful()
    f = file_of(programs, examples=conversation())
    assert not programs["read"].state_dict["cache.total"].any()
    assert not pt2kit.load_modules(f)["read"](torch.ones(3)).any()
    assert counts(f) == {"fill": 2, "read": 2, "other": 1} and pt2kit.check(f)
    files = members(f.getvalue())
    stale = {name: data for name, data in files.items() if name.startswith("pt2kit/examples")}
    other = rezipped(members(saved(stateful(change=1))) | stale)
    report = pt2kit.check(other, model="read")
    assert [(o.model, o.error) for o in report.outputs] == [
        ("read", pytest.approx(4)),
        ("read", pytest.approx(12)),
    ]


def test_random_programs_repeat_and_the_generator_stays_as_it_was():
    program = export(lambda m, x: torch.nn.functional.dropout(x) + torch.rand(50), torch.ones(50))
    torch.manual_seed(7)
    before = torch.get_rng_state()
    f = file_of(program, examples=[Example((torch.ones(50),), seed=n) for n in (1, 2)])
    reports = []
    threads = [
        threading.Thread(target=lambda: reports.append(pt2kit.check(io.BytesIO(f.getvalue()))))
        for _ in range(4)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(reports) == 4 and all(reports) and torch.equal(before, torch.get_rng_state())
    files = members(f.getvalue())
    files["pt2kit/examples.json"] = files["pt2kit/examples.json"].replace(b'"seed":2', b'"seed":3')
    report = pt2kit.check(rezipped(files))
    assert [o.ok for o in report.outputs] == [True, False] and "random" in report.notes[0]


def test_the_callers_modes_change_no_answer():
    with torch.autocast("cpu"), torch.inference_mode():
        f = recorded(file_of(PROGRAM))
    assert pt2kit.check(f, tolerances=0).outputs[0].type == "float32[5, 2]"
    with torch.autocast("cpu"), torch.device("meta"):
        assert pt2kit.check(f, tolerances=0) and pt2kit.compare(f, tolerances=0)


PROGRAM = mlp()


def test_an_input_that_the_call_changes_is_recorded_before_and_after():
    def program(step):
        return export(lambda m, x, y: (x.add_(step), y)[1] * 2, torch.zeros(2), torch.ones(2))

    x = torch.zeros(2)
    f = file_of(program(1), examples=[(x, torch.ones(2))])
    assert not x.any()
    assert [o.name for o in pt2kit.check(f).outputs if o.ok] == ["output", "input 0 after the call"]
    for step, error in ((3, 2), (0, math.inf)):
        assert pt2kit.compare(f, file_of(program(step))).outputs[1].error == error


def test_every_kind_of_value():
    def forward(m, pair, n, mode):
        x = pair.left
        odd = x.to(torch.bfloat16), x.to(torch.float8_e4m3fn), torch.complex(x, x).conj(), x[:0]
        return Pair(x.t() * n, [x > 0, x.long() + (1 << 60), None, mode, x.sum().item(), *odd])

    big = torch.randn(2000, 3)
    program = export(forward, Pair(torch.ones(2, 3), [torch.ones(1)]), 2, "fast")
    f = file_of(program, examples=[(Pair(big[5:7], [big[0, :1]]), 2, "fast")])
    report = pt2kit.check(f, tolerances=0)
    assert report and len(report.outputs) == 10 and report.outputs[0].name == "output.left"
    assert max(map(len, (v for k, v in members(f.getvalue()).items() if "examples/" in k))) < 100


def test_a_nan_is_recorded_with_a_warning():
    with pytest.warns(pt2kit.Pt2Warning, match="NaN"):
        f = file_of(export(lambda m, x: x.log(), torch.tensor([-1.0, 0, 2])), examples=True)
    assert pt2kit.check(f)


@pytest.mark.parametrize(
    ("examples", "error", "text"),
    [
        ((torch.ones(3, 4),), TypeError, r"examples=\[\(x,\)\]"),
        (torch.ones(3, 4), TypeError, "list of calls"),
        ([], ValueError, "empty"),
        ([(torch.ones(99, 4),)], errors.InputError, "at most 64"),
        ([PROGRAM.example_inputs], errors.InputError, r"Example\(args, kwargs\)"),
        ([(torch.ones(3, 4, device="meta"),)], errors.InputError, "without data"),
        ([(torch.ones(3, 4).long(),)], errors.InputError, "must be torch.float32"),
        ([Example((torch.ones(3, 4),), model="b")], pt2kit.Pt2Error, "no program 'b'"),
    ],
)
def test_a_bad_example_leaves_the_file(examples, error, text, tmp_path):
    (path := tmp_path / "a.pt2").write_bytes(before := saved(PROGRAM))
    with pytest.raises(error, match=text):
        pt2kit.save(PROGRAM, path, examples=examples)
    with pytest.raises(error, match=text):
        pt2kit.record(path, path, examples)
    assert path.read_bytes() == before and len(list(tmp_path.iterdir())) == 1


def test_record_changes_no_other_member(tmp_path):
    (path := tmp_path / "stock.pt2").write_bytes(before := stock_saved(PROGRAM))
    pt2kit.record(path, path)
    pt2kit.record(path, path)
    assert counts(path) == {"model": 1}
    pt2kit.record(path, path, [(torch.ones(3, 4),)] * 2)
    assert counts(path) == {"model": 3} and pt2kit.check(path)
    pt2kit.record(path, path, [(torch.ones(7, 4),)], replace=True)
    assert [o.type for o in pt2kit.check(path).outputs] == ["float32[7, 2]"]
    after = members(path.read_bytes())
    assert {k: v for k, v in after.items() if "pt2kit/examples" not in k} == members(before)
    assert len(after) == len(members(before)) + 3
    zipfile.ZipFile(path).extractall(tmp_path / "unpacked")
    assert pt2kit.check(tmp_path / "unpacked") and torch.export.load(path)


def test_stripped_samples_cannot_be_recorded_later_but_can_be_while_saving():
    with pytest.raises(pt2kit.Pt2Error, match="no values for the sample inputs.*examples="):
        recorded(file_of(PROGRAM, strip=True))
    assert pt2kit.check(file_of(PROGRAM, strip=True, examples=True))


@pytest.mark.parametrize("target", ["2.6", "2.8", "2.9", None])
def test_they_survive_convert_and_merge_but_not_strip(target):
    f = file_of({"named": PROGRAM}, examples=[Example((torch.ones(3, 4),), model="named")])
    pt2kit.convert(f, converted := io.BytesIO(), target=target)
    assert pt2kit.check(converted)
    assert pt2kit.check(file_of({"named": PROGRAM}, examples=True, target=target))
    pt2kit.merge({"a": converted, "b": file_of(mlp(1), examples=True)}, merged := io.BytesIO())
    assert counts(merged) == {"a": 1, "b": 1} and pt2kit.check(merged)
    pt2kit.set_extra(merged, noted := io.BytesIO(), "notes", "text")
    pt2kit.convert(noted, one := io.BytesIO(), models=["b"])
    assert counts(one) == {"b": 1} and pt2kit.check(one)
    pt2kit.convert(merged, bare := io.BytesIO(), strip=True)
    assert not any("examples" in name for name in members(bare.getvalue()))


def test_calls_that_follow_those_of_a_dropped_model_go_with_it():
    f = file_of(stateful(), examples=conversation())
    with pytest.warns(pt2kit.Pt2Warning, match=r"examples of \['fill'\] are left out"):
        pt2kit.convert(f, out := io.BytesIO(), models=["fill", "other"], share_state=False)
    assert counts(out) == {"fill": 1, "other": 1} and pt2kit.check(out)


def edited(change):
    files = members(saved(PROGRAM, examples=True))
    document = json.loads(files["pt2kit/examples.json"])
    change(document, document["recordings"][0]["calls"][0])
    return rezipped(files | {"pt2kit/examples.json": json.dumps(document)})


SYSTEM = {"object": {"factory": {"module": "os", "name": "system"}, "args": ["exit 1"]}}


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda d, c: d.update(version=2, more=1), errors.UnsupportedError),
        (lambda d, c: c.update(model="absent"), errors.CorruptArchiveError),
        (lambda d, c: c.update(seed=1 << 63), errors.CorruptArchiveError),
        (lambda d, c: c["inputs"][0]["tensor"].update(offset=99), errors.CorruptArchiveError),
        (
            lambda d, c: c["outputs"]["output"]["tensor"].update(storage=None),
            errors.CorruptArchiveError,
        ),
        (lambda d, c: c.update(inputs=[SYSTEM]), errors.UntrustedError),
    ],
)
def test_bad_examples_are_refused_and_stop_no_load(change, error):
    f = edited(change)
    with pytest.raises(error, match="examples.json"):
        pt2kit.check(f)
    assert [finding.place for finding in pt2kit.verify(f).findings] == ["pt2kit/examples.json"]
    assert pt2kit.load_module(f)(torch.ones(3, 4)).shape == (3, 2)
    assert pt2kit.check(recorded(f, replace=True))
    pt2kit.convert(f, io.BytesIO(), strip=True)


def test_a_call_that_fails_is_a_problem_in_the_report():
    report = pt2kit.check(edited(lambda d, c: c["inputs"][0]["tensor"].update(sizes=[5, 3])))
    assert not report and "refuses the inputs" in report.problems[0]
    assert not pt2kit.check(edited(lambda d, c: c.update(inputs=[])))
    assert not pt2kit.check(edited(lambda d, c: c.update(outputs={})))


def test_progress_counts_the_calls():
    seen = []
    pt2kit.check(
        file_of(stateful(), examples=conversation()), progress=lambda *now: seen.append(now)
    )
    assert seen == [(n, 5) for n in range(6)]


def test_another_archives_examples_come_with_their_answers():
    last = file_of({"old": PROGRAM}, examples=True)
    for seed, is_ok in ((0, True), (1, False)):
        assert pt2kit.check(file_of(mlp(seed), examples=last)).ok is is_ok
        assert pt2kit.check(recorded(file_of(mlp(seed)), last)).ok is is_ok
    assert pt2kit.compare(file_of(PROGRAM, strip=True), examples=last)
    with pytest.raises(pt2kit.Pt2Error, match="no recorded example"):
        file_of(PROGRAM, examples=file_of(PROGRAM))


def test_a_save_builds_no_class_on_the_word_of_another_archive():
    stranger = {"object": {"factory": {"module": "absent_package", "name": "Thing"}}}
    with pytest.raises(errors.UnknownClassError):
        file_of(PROGRAM, examples=edited(lambda d, c: c.update(inputs=[stranger])))


def test_fake_weights_give_no_answers():
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        layer = torch.nn.Linear(4, 2)
    program = torch.export.export(layer, (torch.ones(4),))
    with pytest.raises(errors.UnsupportedError, match="has no data"):
        file_of(program, examples=True)


@pytest.mark.parametrize("traced_on", ["cpu", "meta"])
@pytest.mark.filterwarnings("ignore:.*had no data")
def test_an_archive_without_weights_gives_no_answers(traced_on):
    """Given a real input and a weight on meta, ``linear`` returns whatever was in memory."""
    x = torch.ones(2, 4)
    layer = torch.nn.Linear(4, 3, bias=False)
    whole = file_of(torch.export.export(layer, (x,)), examples=True)
    program = torch.export.export(layer.to(traced_on), (x.to(traced_on),))
    program.state_dict["weight"] = torch.nn.Parameter(layer.weight.to("meta"))
    for call in (
        lambda: file_of(program, examples=[(x,)]),
        lambda: recorded(file_of(program), [(x,)]),
        lambda: pt2kit.check(file_of(program, examples=whole)),
        lambda: pt2kit.compare(whole, file_of(program)),
        lambda: pt2kit.compare(file_of(program), examples=[(x,)], device="cpu"),
    ):
        with pytest.raises(errors.UnsupportedError, match="weight 'weight' has no data"):
            call()


def test_a_leftover_fake_constant_does_no_harm():
    program = mlp()
    program.constants["cached"] = program.graph.find_nodes(op="placeholder")[-1].meta["val"]
    assert pt2kit.check(file_of(program, examples=True))


def test_examples_of_a_model_that_is_gone_are_refused():
    last, rest = file_of(stateful(), examples=conversation()), {"other": stateful()["other"]}
    for take in (
        lambda: file_of(rest, examples=last),
        lambda: recorded(file_of(rest), last),
        lambda: pt2kit.compare(file_of(rest), examples=last),
    ):
        with pytest.raises(pt2kit.Pt2Error, match=r"has examples of \['fill', 'read'\]"):
            take()
    assert counts(recorded(file_of(rest), last, model="other")) == {"other": 1}


def test_replacing_one_models_examples_loses_no_others():
    with pytest.raises(pt2kit.Pt2Error, match=r"examples of \['read'\] follow those of"):
        recorded(file_of(stateful(), examples=conversation()), True, model="fill", replace=True)


def test_recording_again_touches_only_what_was_asked_for():
    def program(scale):
        buffers = {"total": total}
        return export(lambda m, x: m.total.add_(x) * scale, torch.ones(2), buffers=buffers)

    total, calls = torch.zeros(2), [Example((torch.ones(2),), model=name) for name in "ab"]
    last = file_of({"a": program(1), "b": program(1)}, examples=calls)
    f = file_of({"a": program(2), "b": program(2)}, examples=last)
    assert [o.ok for o in pt2kit.check(recorded(f, model="b")).outputs] == [False, True]
    assert [o.ok for o in pt2kit.check(recorded(f, calls)).outputs] == [True, True]
    assert counts(recorded(f, True, model="b", replace=True)) == {"a": 1, "b": 1}
    with pytest.raises(pt2kit.Pt2Error, match=r"Example\(args, model="):
        recorded(f, [(torch.ones(2),)])
    with pytest.raises(errors.InputError, match="no tensor for output"):
        recorded(f, [Example((torch.ones(2),), model="a", outputs=torch.ones(2).numpy())])
