"""Archives that pt2kit wrote open for ever. If one fails here, fix the code, never the archive."""

import hashlib
import io
import json
import warnings
from pathlib import Path

import pytest
import torch
from cpp import c_api
from cpp.building import needs_cmake
from frozen import extensions
from frozen.builds import observe_builds
from frozen.observing import observe, plain, results
from frozen.recipes import RECIPES
from support import TORCH, members, rezipped

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.errors import UnsupportedError
from pt2kit.versions.documents import read_manifest

FOLDER = Path(__file__).with_name("archives")
#: Those of format version 1, then those of each later one in a folder of their own.
NAMES = sorted(
    path.relative_to(FOLDER).with_suffix("").as_posix() for path in FOLDER.rglob("*.pt2")
)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def path_of(name):
    return FOLDER / f"{name}.pt2"


def record_of(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def recipe_of(name):
    recipe = RECIPES[Path(name).name]
    if recipe.since > TORCH:
        pytest.skip("this torch lacks what the program computes with")
    return recipe


def assert_as_recorded(data, name):
    record = record_of(name)
    assert observe_builds(io.BytesIO(data)) == record["builds"]
    contents = pt2kit.load_pt2(io.BytesIO(data))
    assert plain(contents.extra_files) == record["extra_files"]
    assert observe(contents.exported_programs, recipe_of(name).inputs) == record["observed"]


def test_an_archive_is_unchanged_and_sound(name):
    assert hashlib.sha256(path_of(name).read_bytes()).hexdigest() == record_of(name)["sha256"]
    assert pt2kit.verify(path_of(name)).ok


def test_it_loads_as_it_was_saved(name):
    recipe_of(name)
    assert_as_recorded(path_of(name).read_bytes(), name)


def test_it_loses_nothing_in_a_conversion(name):
    recipe_of(name)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Program .* will load only with pt2kit")
        pt2kit.convert(path_of(name), file)
    assert_as_recorded(file.getvalue(), name)


@pytest.mark.parametrize("name", [name for name in NAMES if RECIPES[Path(name).name].inputs])
def test_it_runs_as_a_module(name):
    inputs, observed = recipe_of(name).inputs, record_of(name)["observed"]
    programs = pt2kit.load_pt2(path_of(name)).exported_programs
    for model, program in programs.items():
        module = pt2kit.load_module(path_of(name), model=model)
        assert results(module, inputs(program)) == observed[model]["results"]


@needs_cmake
@pytest.mark.parametrize(
    "name", [name for name in NAMES if "cpp" in RECIPES[Path(name).name].options]
)
def test_its_plan_runs_without_python(name):
    inputs, observed = recipe_of(name).inputs(None), record_of(name)["observed"]
    assert results(c_api.module_of(path_of(name)), inputs) == observed["model"]["results"]


def test_state_is_shared_as_it_was_saved():
    path = path_of("version_2/builds_with_state")
    modules = pt2kit.load_modules(path)
    assert [modules[name](torch.ones(16))[0] for name in ("one", "ten", "one")] == [1, 11, 12]
    with Reader(path) as reader:
        builds = {name: reader.build(name) for name in ("one", "ten")}
        reader.join({}, builds)
    assert builds["one"].weights["total"].storage is builds["ten"].weights["total"].storage
    assert builds["ten"].written == {"total"} and list(builds["ten"].interface.modes) == ["train"]


def test_a_merged_archive_leaves_open_whether_state_is_shared():
    path = path_of("version_3/state_that_looks_shared")
    with pytest.raises(pt2kit.Pt2Error, match="look as if they share the state 'total'"):
        pt2kit.load_modules(path)
    modules = pt2kit.load_modules(path, share_state=True)
    assert [module(torch.ones(4))[0] for module in modules.values()] == [1, 2]


def test_samples_come_in_the_recorded_order():
    ((sample,), _) = pt2kit.load(path_of("fields_and_sample_order")).example_inputs
    assert (len(sample.first), len(sample.second)) == (4, 1)


def test_every_extension_has_an_archive():
    # That of two ranks cannot run in one process, so tests/distributed reads it.
    paths = [*FOLDER.rglob("*.pt2"), FOLDER.with_name("two_ranks.pt2")]
    used = set().union(*map(extensions.used_by, paths))
    assert not extensions.ALL - used, "Add a recipe that uses these, and run make.py."


def test_every_archive_has_a_recipe():
    assert {path.stem for path in FOLDER.rglob("*.*")} == RECIPES.keys()


@pytest.mark.parametrize(
    ("name", "feature"), [("dtypes", "time travel"), ("version_2/dtypes", {"code": "time travel"})]
)
def test_a_critical_feature_of_a_later_pt2kit_is_refused_by_name(name, feature):
    files = members(path_of(name).read_bytes())
    manifest = json.loads(files["pt2kit/manifest.json"])
    manifest["programs"]["model"]["needs"].append(feature)
    files["pt2kit/manifest.json"] = json.dumps(manifest)
    with pytest.raises(UnsupportedError, match="time travel.*Upgrade pt2kit"):
        pt2kit.load(rezipped(files))


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name.startswith("version_2/") and Path(name).name in NAMES]
)
def test_the_phrases_of_version_1_mean_the_codes_of_version_2(name):
    old, new = (
        read_manifest(members(path_of(n).read_bytes())["pt2kit/manifest.json"], n)
        for n in (Path(name).name, name)
    )
    assert (old.format_version, new.format_version) == (1, 2)
    needs = [{key: set(entry.needs) for key, entry in m.programs.items()} for m in (old, new)]
    assert needs[0] == needs[1] and any(needs[0].values())


def test_the_phrase_of_version_1_that_has_no_archive_is_known():
    phrase = "updates to a storage that is shared by tensors that need a pickle"
    document = {"format_version": 1, "programs": {"model": {"digest": "", "needs": [phrase]}}}
    (feature,) = read_manifest(json.dumps(document).encode(), "here").programs["model"].needs
    assert feature.code == "pickled_storage"


@pytest.mark.parametrize("name", ["dtypes", "version_2/dtypes"])
def test_stock_torch_refuses_a_critical_feature_with_our_words(name):
    with pytest.raises(KeyError, match="needs pt2kit: dtype bits8"):
        torch.export.load(path_of(name))


def test_recorded_examples_still_pass_and_are_still_read():
    report = pt2kit.check(path_of("version_2/recorded_examples"), tolerances=0)
    assert report and [output.example for output in report.outputs] == [0] * 5 + [1] * 5
    files = members(path_of("version_2/recorded_examples").read_bytes())
    files["pt2kit/examples/tensor_0"] = bytes(16)
    assert not pt2kit.check(rezipped(files))


def test_recorded_state_is_still_compared():
    report = pt2kit.check(path_of("examples_with_state"), tolerances=0)
    assert report and len(report.state) == 4


@needs_cmake
def test_a_stored_plan_still_checks_layouts_and_inputs_that_were_one():
    module = c_api.module_of(path_of("plan_with_input_checks"))
    columns = torch.arange(6.0).view(3, 2).t()
    expected = columns.flatten() ** 2 + torch.arange(6) / 2
    assert torch.equal(module((columns, columns)), expected)
    with pytest.raises(Exception, match="one tensor"):
        module((columns, columns + 1))
