import io

import pytest
from cpp import c_api
from cpp.building import needs_cmake, needs_cpp
from support import saved

import pt2kit


@pytest.fixture
def planned(tmp_path):
    """From a program, or several by name, to the path of their archive with its plan."""

    def planned(programs, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pt2"
        path.write_bytes(saved(programs, cpp=True, **options))
        return path

    return planned


@pytest.fixture
def without_forms(monkeypatch):
    """A plan then calls an operator in Python itself, as it would one in C++."""
    monkeypatch.setattr("pt2kit.fx.forms.add_forms", lambda checked: None)
    monkeypatch.setattr("pt2kit.plans.without_python.operators_to_link", lambda checked: {})


@pytest.fixture(
    params=[pytest.param("python", marks=needs_cpp), pytest.param("c", marks=needs_cmake)]
)
def in_cpp(request, planned):
    """From a program to a function that runs it in C++, called from Python or through C."""
    if request.param == "c":
        return lambda program: c_api.module_of(planned(program))
    return lambda program: pt2kit.load_module(io.BytesIO(saved(program)), "cpp")
