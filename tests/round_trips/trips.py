"""Takes one case through pt2kit's writer and each reader. Meant for a process of its own."""

import contextlib
import copy
import functools
import importlib.util
import logging.handlers
import re
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

import torch
from cpp import c_api
from cpp.building import HAS_CMAKE, HAS_COMPILER
from passes.running import assert_near
from round_trips.comparison import assert_same, assert_same_state
from round_trips.isolation import FORKS, in_copy_of_this_process
from same_module import assert_same_module
from torch.utils import _pytree as pytree

import pt2kit

CASES = Path(__file__).with_name("cases")
#: `module()` may differ from the eager model here, and `load_module` must not.
WRONG_IN_GENERATED_CODE = {"arg_complex_signed_zero"}
#: The `check` of these transforms an exported program, which `load_module` does not give.
NEEDS_THE_PROGRAM = {
    "after_decompose",
    "after_decompose_offset_input",
    "after_decompose_unbacked",
    "after_decompose_while_loop",
    "after_move_to_device",
}
#: The `check` of these computes gradients, which the fast runtime does not.
NEEDS_GRADIENTS = {"after_backward", "weight_tied_gradient"}
#: Whether stock torch passes the `check_api` of these is a matter of timing.
RACES_IN_STOCK = {"api_load_in_threads"}
#: The C++ runtime called from Python, without and with the passes, and a stored plan through C.
IN_CPP = ("cpp", "fast") * HAS_COMPILER + ("plan",) * HAS_CMAKE
#: DLPack has no offset in a storage, no sparse layout, no meta device and no `Parameter`.
NOT_THROUGH_C = {
    "after_decompose_offset_input",
    "input_sparse",
    "weight_meta_and_empty_cpu",
    "output_repeated",
}


class Failure(Exception):
    """An error as text, which can leave its process."""

    def __init__(self, stage, summary, details):
        super().__init__(stage, summary, details)
        self.stage, self.summary, self.details = stage, summary, details

    def __str__(self):
        return f"{self.stage}: {self.summary}\n{self.details}"


def summary_of(error):
    """The root cause, in words that are the same from run to run."""
    while error.__cause__ is not None:
        error = error.__cause__
    return re.sub(r"0x[0-9a-fA-F]{6,}", "0x", f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def stage(name):
    # torch.export.load logs the real error and raises a generic one.
    logger, log = logging.getLogger("torch.export"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(log)
    try:
        yield
    except Exception as error:
        logged = [record.exc_info[1] for record in log.buffer if record.exc_info]
        cause = logged[-1] if logged and "warnings above" in str(error) else error
        raise Failure(name, summary_of(cause), traceback.format_exc()) from None
    finally:
        logger.removeHandler(log)


def import_case(name):
    spec = importlib.util.spec_from_file_location(f"case_{name}", CASES / f"{name}.py")
    case = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def call(module, args, kwargs):
    """The results, and the input tensors as the call left them."""
    args, kwargs = copy.deepcopy((args, kwargs))
    torch.manual_seed(1)
    results = module(*args, **kwargs)
    leaves = pytree.tree_leaves((args, kwargs))
    return results, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def load_with_our_module(file, runtime="python", **options):
    """The loaded program, but its `module()` is the one that `load_module` gives."""
    program = pt2kit.load(file, **options)
    if hasattr(file, "seek"):
        file.seek(0)
    module = pt2kit.load_module(file, runtime)
    program.module = lambda: module
    return program


def load_plan(file):
    module = c_api.module_of(file)
    return types.SimpleNamespace(module=lambda: module)


APIS = {
    "load": pt2kit,
    "load_module": types.SimpleNamespace(
        save=pt2kit.save,
        load=load_with_our_module,
        package_pt2=pt2kit.package_pt2,
        load_pt2=pt2kit.load_pt2,
    ),
    "cpp": types.SimpleNamespace(
        save=pt2kit.save, load=functools.partial(load_with_our_module, runtime="cpp")
    ),
    "fast": types.SimpleNamespace(
        save=pt2kit.save, load=functools.partial(load_with_our_module, runtime="fast")
    ),
    "plan": types.SimpleNamespace(save=functools.partial(pt2kit.save, cpp=True), load=load_plan),
    "stock": types.SimpleNamespace(save=pt2kit.save, load=torch.export.load),
    "stock alone": torch.export,
}


class Trip:
    """A case's program, fit for one trip: running and checking it may change its weights."""

    def __init__(self, name, case, folder):
        self.name, self.case, self.folder = name, case, folder
        with stage("build"):
            torch.manual_seed(0)
            self.original, self.args, self.kwargs = case.build()

    def through(self, reader):
        """The first failure, or None."""
        # After a fork torch makes its thread pool anew, and autograd's threads would race to do it.
        torch.set_num_threads(1)
        api, folder = APIS[reader], Path(tempfile.mkdtemp(dir=self.folder))
        try:
            with stage("save"):
                api.save(self.original, str(folder / "saved.pt2"))
            with stage("load"):
                loaded = api.load(str(folder / "saved.pt2"))
            if reader == "load":
                with stage("module"):
                    assert_same_module(api.load(str(folder / "saved.pt2")))
            self.compare_results(loaded, reader)
            if reader != "plan":
                self.compare_programs(loaded, reader)
            races = reader.startswith("stock") and self.name in RACES_IN_STOCK
            if hasattr(self.case, "check_api") and not races and reader not in IN_CPP:
                with stage("api"):
                    self.case.check_api(api, self.original, folder)
        except Failure as failure:
            return failure
        return None

    def compare_results(self, loaded, reader):
        with stage("original"):
            is_eager = reader in ("load_module", *IN_CPP) and self.name in WRONG_IN_GENERATED_CODE
            reference = self.case.Model() if is_eager else self.original.module()
            want, want_inputs = call(reference, self.args, self.kwargs)
        with stage("run"):
            got, got_inputs = call(loaded.module(), self.args, self.kwargs)
        with stage("outputs"):
            try:
                assert_same("output", want, got)
            except AssertionError:
                if reader != "fast":
                    raise
                assert_near(got, want)
            assert_same("input", want_inputs, got_inputs)

    def compare_programs(self, loaded, reader):
        is_direct = reader in ("load_module", "cpp", "fast")
        if not is_direct:  # There the module ran on weights of its own, not on the program's.
            with stage("state"):
                assert_same_state(self.original, loaded)
        if reader == "fast" and self.name in NEEDS_GRADIENTS:
            return
        if hasattr(self.case, "check") and not (is_direct and self.name in NEEDS_THE_PROGRAM):
            with stage("check"):
                self.case.check(self.original, loaded)


def failures_of(name, folder):
    """For each of `APIS` a failure or None. "stock alone" is there only if "stock" fails."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    try:
        with stage("build"):
            case = import_case(name)
        trip = Trip(name, case, folder)
    except Failure as failure:
        return dict.fromkeys(APIS, failure)

    def through(reader):
        # In a fork, a reader gets the program untouched and nothing that another registered.
        if FORKS:
            return in_copy_of_this_process(trip.through, reader)
        return (trip if reader == "load" else Trip(name, case, folder)).through(reader)

    readers = [reader for reader in IN_CPP if reader != "plan" or name not in NOT_THROUGH_C]
    failures = {reader: through(reader) for reader in ("load", "load_module", "stock", *readers)}
    if failures["stock"]:
        failures["stock alone"] = through("stock alone")
    return failures
