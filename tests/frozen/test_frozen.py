"""Archives that pt2kit wrote open for ever. If one fails here, mend the code, never the archive."""

import hashlib
import io
import json
import warnings
from pathlib import Path

import pytest
import torch
from frozen import extensions
from frozen.builds import observe_builds
from frozen.observing import observe, plain, results
from frozen.recipes import RECIPES
from support import TORCH, members, rezipped

import pt2kit
from pt2kit.errors import UnsupportedError

FOLDER = Path(__file__).with_name("archives")


@pytest.fixture(params=RECIPES)
def name(request):
    return request.param


def path_of(name):
    return FOLDER / f"{name}.pt2"


def record_of(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def recipe_of(name):
    if RECIPES[name].since > TORCH:
        pytest.skip("this torch lacks what the program computes with")
    return RECIPES[name]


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


@pytest.mark.parametrize("name", [name for name in RECIPES if RECIPES[name].inputs])
def test_it_runs_as_a_module(name):
    inputs, observed = recipe_of(name).inputs, record_of(name)["observed"]
    programs = pt2kit.load_pt2(path_of(name)).exported_programs
    for model, program in programs.items():
        module = pt2kit.load_module(path_of(name), model=model)
        assert results(module, inputs(program)) == observed[model]["results"]


def test_every_extension_has_an_archive():
    used = set().union(*(extensions.used_by(path) for path in FOLDER.glob("*.pt2")))
    assert not extensions.ALL - used, "Add a recipe that uses these, and run make.py."


def test_every_archive_has_a_recipe():
    assert {path.stem for path in FOLDER.iterdir()} == RECIPES.keys()


def test_a_critical_feature_of_a_later_pt2kit_is_refused_by_name():
    files = members(path_of("dtypes").read_bytes())
    manifest = json.loads(files["pt2kit/manifest.json"])
    manifest["programs"]["model"]["needs"].append("time travel")
    files["pt2kit/manifest.json"] = json.dumps(manifest)
    with pytest.raises(UnsupportedError, match="time travel.*Upgrade pt2kit"):
        pt2kit.load(rezipped(files))


def test_stock_torch_refuses_a_critical_feature_with_our_words():
    with pytest.raises(KeyError, match="needs pt2kit: dtype bits8"):
        torch.export.load(path_of("dtypes"))
