"""Archives that real releases wrote, each with the results of its eager model."""

import copy
import io
import json
import random
import zipfile

import pytest
import torch
from same_module import assert_same_module, is_ours
from versions.corpus import NO_FBGEMM, AsStockReads, all_cases, cases, runs_here

import pt2kit
from pt2kit.archive.critical import critical_features
from pt2kit.archive.reader import Reader
from pt2kit.archive.stock_form import lower
from pt2kit.checks.program import check_model
from pt2kit.errors import Pt2Error, UnsupportedError
from pt2kit.limits import TRUST_ALL, Limits
from pt2kit.schema.manifest import Feature
from pt2kit.schema.program import Name, NamedArgument, Node
from pt2kit.versions.releases import find_release
from pt2kit.versions.upgrade.steps import upgrade

CASES = all_cases()


def named(names, versions):
    return [c for c in CASES if c.name in names.split() and c.version.startswith(versions)]


def load(case, **options):
    if not runs_here(case):
        pytest.skip(NO_FBGEMM)
    return pt2kit.load(case.path, model=case.model, **options)


def test_the_corpus_is_whole():
    assert len(CASES) == 813


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_program_gives_its_recorded_results(case):
    extra_files = dict.fromkeys(case.record["extra_files"], "")
    cases.check(case, load(case, extra_files=extra_files))
    cases.check_extra_files(case, extra_files)


def test_nearly_every_programs_module_is_ours_and_what_torch_would_make():
    compared = 0
    for case in filter(runs_here, CASES):
        try:
            module = assert_same_module(load(case))
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
        assert module is not None, case
        compared += is_ours(module)  # Where torch built it, nothing was compared.
    print(f"{compared} of {len(CASES)} modules were compared with torch's.")
    assert compared >= 800


@pytest.mark.parametrize("case", CASES, ids=str)
def test_stock_torch_reads_what_we_save_again(case):
    buffer = io.BytesIO()
    try:
        pt2kit.save(load(case), buffer, target=torch.__version__)
    except UnsupportedError:
        if torch.__version__ >= "2.13":
            raise
        pytest.skip("this torch cannot read the program")
    buffer.seek(0)
    cases.check(AsStockReads(**vars(case)), torch.export.load(buffer))


@pytest.mark.parametrize(
    "case", named("dynamic_batch size_arithmetic auto_dims", ("2.1.", "2.3.", "2.5.")), ids=str
)
def test_an_old_dynamic_program_decomposes_and_exports_again(case):
    program = load(case)
    cases.check(case, program.run_decompositions())
    calls = case.record["programs"][0]["calls"]
    args = cases.decode(calls[0]["args"])
    shapes = [[torch.export.Dim.AUTO] * arg.dim() for arg in args]
    again = torch.export.export(program.module(), args, dynamic_shapes=shapes, strict=False)
    assert again.range_constraints
    cases.check(case, again)


@pytest.mark.parametrize("target", ["2.6", "2.7", "2.8"])
def test_we_read_what_we_write_for_an_old_release(target):
    names = "auto_dims autocast cond scan special_floats names_with_commas tied_weights"
    for case in named(names, "2.13."):
        buffer = io.BytesIO()
        pt2kit.convert(case.path, buffer, target=target)
        cases.check(case, pt2kit.load(io.BytesIO(buffer.getvalue())))


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(
    "case", named("cond map_rows tensor_constants scan no_grad", ("2.1.", "2.4.", "2.6.")), ids=str
)
def test_a_damaged_document_gives_only_our_errors(case):
    with zipfile.ZipFile(case.path) as archive:
        original = json.loads(archive.read("serialized_exported_program.json"))
    chance, junk = random.Random(0), [None, [], {}, "", "x", -1, 1e400, [[]], {"as_int": 1}, True]
    for _ in range(30):
        document = copy.deepcopy(original)
        owner, key = chance.choice([(o, k) for o, k in places(document) if o[k] is not None])
        owner[key] = copy.deepcopy(chance.choice(junk))
        try:
            assert upgrade(document, Limits(), "here")[0] < (8, 14)
        except Pt2Error as error:
            assert str(error).endswith(".")


@pytest.mark.parametrize("case", named("namedtuple_in_out", ("2.1.", "2.3.")), ids=str)
def test_an_old_namedtuple_converts_with_a_warning(case):
    buffer = io.BytesIO()
    with pytest.warns(pt2kit.Pt2Warning, match="'Span'.* pt2kit.load and pt2kit.save"):
        pt2kit.convert(case.path, buffer, target="2.9")
    cases.check(case, pt2kit.load(io.BytesIO(buffer.getvalue())))


@pytest.mark.parametrize("case", named("weight_views", ("2.5.", "2.7.")), ids=str)
def test_weights_that_tracing_marked_still_share_storage_for_stock(case):
    buffer = io.BytesIO()
    pt2kit.convert(case.path, buffer, target="2.9")
    cases.check(case, torch.export.load(io.BytesIO(buffer.getvalue())))


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("operator", ["add", "add_"])
def test_an_update_through_a_pickled_view_is_noticed(operator, is_plain):
    (case,) = named("weight_views", "2.7.")
    with Reader(case.path) as reader:
        original = reader.program("model")
    model = original.model
    model.state["rows"].attributes = None if is_plain else {"role": "cache"}
    graph = model.program.graph_module.graph
    rows = {"as_tensor": Name(original.weight_inputs["rows"].name)}
    inputs = [NamedArgument("self", rows), NamedArgument("other", {"as_int": 1})]
    graph.nodes.insert(0, Node(f"torch.ops.aten.{operator}.Scalar", inputs, [], {}))
    checked, release = check_model(model, Limits(), TRUST_ALL), find_release("2.9")
    found = critical_features(checked, lower(checked, model.program, release), release)
    assert list(found) == [Feature("pickled_storage")] * (operator == "add_" and not is_plain)
