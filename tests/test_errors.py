"""An error carries its remedy as data."""

import copy
import errno
import inspect
import io
import pickle

import pytest
from cli.shell import error_of
from support import mlp, saved

import pt2kit
from pt2kit import errors

CLASSES = [
    cls
    for name, cls in inspect.getmembers(errors, inspect.isclass)
    if issubclass(cls, Exception) and name[0] != "_"
]


@pytest.mark.parametrize("cls", CLASSES)
def test_an_error_crosses_processes_whole(cls):
    error = cls("It has {braces}.", errors.Remedy("Pass {trust} for {}.", "{x}", trust={"a"}))
    for same in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert type(same) is cls and str(same) == "It has {braces}. Pass trust={'a'} for {x}."
        assert (same.problem, same.remedy.options) == ("It has {braces}.", {"trust": {"a"}})


@pytest.mark.parametrize("cls", CLASSES)
def test_an_error_can_be_raised_with_a_message_alone(cls):
    assert str(cls("Odd {text}.")).startswith("Odd {text}.")


def test_a_missing_file_keeps_its_errno(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        pt2kit.open(tmp_path / "absent.pt2")
    assert caught.value.errno == pickle.loads(pickle.dumps(caught.value)).errno == errno.ENOENT


def test_the_library_names_parameters_and_the_command_names_options():
    data = saved(mlp())
    with pytest.raises(errors.LimitError, match=r"limits=pt2kit.Limits\(members=") as caught:
        pt2kit.open(io.BytesIO(data), limits=pt2kit.Limits(members=1))
    assert list(caught.value.remedy.options["limits"]) == ["members"]
    assert "pass --limit members=N." in error_of("inspect", "-", "--limit", "members=1", stdin=data)


def test_a_name_that_looks_like_a_parameter_is_not_respelled():
    data = saved({"model=": mlp(), "trust=True": mlp()})
    with pytest.raises(pt2kit.Pt2Error, match=r"Pass model= with one of \['model=', 'trust=True'"):
        pt2kit.load(io.BytesIO(data))
    assert "Pass --model with one of ['model=', 'trust=True']" in error_of("run", "-", stdin=data)
