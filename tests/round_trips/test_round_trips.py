"""Small programs, many from public bug reports, saved by pt2kit and read in six ways.

A case is a file in ``cases`` that defines

    build()                         gives the exported program, its args and its kwargs
    check(original, loaded)         optional: more assertions on the two programs
    check_api(api, original, tmp)   optional: calls the API itself, with files in tmp
"""

from contextlib import closing

import pytest
import torch
from cpp.building import HAS_CMAKE, HAS_COMPILER, built
from round_trips.isolation import FORKS, Worker, in_fresh_process
from round_trips.trips import CASES, failures_of

from pt2kit.runtime.cpp_library import native_classes

NAMES = sorted(path.stem for path in CASES.glob("*.py"))
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
#: The last release of torch that was seen unable to export a case, and why.
NO_EXPORT_UP_TO = {
    "arg_generator": ((2, 12), "a generator cannot be an argument"),
    "dtype_quantized_activation": ((2, 10), "there are no fake quantized tensors"),
    "hop_cond_unbacked_inside": ((2, 12), "cond specializes on a data-dependent size"),
    "hop_jvp": ((2, 12), "tracing jvp fails an assertion"),
    "input_enum": ((2, 10), "an enum cannot be an input"),
    "op_opaque_value": ((2, 9), "there are no opaque value types"),
    "sym_unbacked_slice": ((2, 9), "slicing guards on the sign of a data-dependent bound"),
}
_NEED_PYTHON = {
    *("arg_generator", "arg_huge_int", "op_opaque_value", "hop_flex_attention", "hop_jvp"),
    *("hop_out_dtype", "hop_subclass_built_in_graph", "hop_vmap"),
}
#: What the C++ runtime may refuse when it makes the plan. Without Python it has fewer values.
REFUSED_IN_CPP = {
    "cpp": _NEED_PYTHON,
    "plan": _NEED_PYTHON
    | {"input_enum", "subclass_of_parameter", "weight_fake", "weight_mkldnn", "weight_sparse_coo"}
    | {"op_mutating_functionalized"},
}


def stock_is_excused(failure, alone):
    """Whether stock torch may fail so on our file, given how it fares with its own."""
    if alone is None:
        return False
    if failure.stage == "load" and "needs pt2kit" in failure.summary:
        return True
    if (failure.stage, failure.summary) == (alone.stage, alone.summary):
        return True
    # These stages come after the results were found right.
    return failure.stage in ("state", "check", "api")


def test_no_case_is_missing():
    assert len(NAMES) == 203


@pytest.fixture(scope="module")
def worker():
    if HAS_COMPILER:  # Before any case, which would run out of time.
        native_classes()
    if HAS_CMAKE:
        built()
    with closing(Worker()) as worker:
        yield worker


def report_of(name, failures):
    for reader, stage in (("cpp", "load"), ("plan", "save")):
        failure = failures.get(reader)
        is_refusal = failure and failure.stage == stage and "the C++ runtime" in failure.summary
        if is_refusal and name in REFUSED_IN_CPP[reader]:
            del failures[reader]
    alone = failures.pop("stock alone", None)
    if failures["stock"] and stock_is_excused(failures["stock"], alone):
        del failures["stock"]
    return [f"{reader}, at {failure}" for reader, failure in failures.items() if failure]


@pytest.mark.parametrize("name", NAMES)
def test_round_trip(name, tmp_path, worker):
    release, reason = NO_EXPORT_UP_TO.get(name, (None, None))
    if release and release >= TORCH:
        failures = in_fresh_process(failures_of, name, tmp_path)
        assert failures["load"] and failures["load"].stage == "build", "it exports after all"
        pytest.xfail(f"this torch cannot export the case: {reason}")
    # A failure in the shared process may be due to what an earlier case registered.
    if not FORKS and not report_of(name, worker.call(failures_of, name, tmp_path)):
        return
    if report := report_of(name, in_fresh_process(failures_of, name, tmp_path)):
        pytest.fail("\n".join(report), pytrace=False)
