"""Run the tests' programs in the native runtime, which may crash, so each in a forked child.

python drive_native.py corpus [RELEASE]   as stock wrote them, and as we write them
python drive_native.py round_trips
"""

import collections
import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from round_trips import trips
from round_trips.comparison import assert_same
from versions.corpus import all_cases, cases

import pt2kit

OUTCOMES = ("right", "refused", "wrong", "failed", "not exported")


def bare(path, model):
    runner = torch._C._nativert.PyModelRunner(str(path), model or "model")
    return runner.run


def checked(path, model):
    return pt2kit.load_module(path, "native", model=model)


@contextlib.contextmanager
def judged(name):
    """The block's outcome becomes the exit status of this child."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        yield
    except pt2kit.Pt2Error as error:
        print(f"{name}: {str(error)[:300]!r}", flush=True)
        os._exit(OUTCOMES.index("refused"))
    except Exception as error:
        os._exit(OUTCOMES.index("wrong" if type(error) is AssertionError else "failed"))


def replay(case, load, path):
    with judged(case):
        module = load(path, case.model)
        for call in next(p for p in case.record["programs"] if p["model"] == case.model)["calls"]:
            args, kwargs = cases.decode(call["args"]), cases.decode(call["kwargs"])
            cases._compare(module(*args, **kwargs), cases.decode(call["output"]), "output")
            cases._compare(args, cases.decode(call.get("args_after", call["args"])), "args")


def outcome(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    return OUTCOMES[child.exitcode] if 0 <= child.exitcode < len(OUTCOMES) else "crashed"


def corpus(release=""):
    counts, problems = collections.defaultdict(collections.Counter), []
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "ours.pt2")
        for case in all_cases():
            if not case.version.startswith(release):
                continue
            contents = pt2kit.load_pt2(case.path)
            pt2kit.package_pt2(ours, exported_programs=contents.exported_programs)
            ways = {"stock": (bare, case.path), "bare": (bare, ours), "ours": (checked, ours)}
            found = {way: outcome(replay, case, *how) for way, how in ways.items()}
            for way, result in found.items():
                counts[way][result] += 1
            is_behind = found["stock"] == "right" and set(found.values()) != {"right"}
            if is_behind or found["ours"] not in ("right", "refused"):
                problems.append(f"{case}: {found}")
    print(*(f"{way}: {dict(count)}" for way, count in counts.items()), sep="\n")
    return problems


def round_trip(name):
    try:
        program, args, kwargs = trips.import_case(name).build()
    except Exception:
        os._exit(OUTCOMES.index("not exported"))
    # With gradients, some operators take other kernels.
    with judged(name), torch.no_grad():
        pt2kit.save(program, file := io.BytesIO())
        module = checked(file, None)
        assert_same(name, *(trips.call(m, args, kwargs) for m in (program.module(), module)))


def round_trips():
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).run_decompositions().module()
    found = {path.stem: outcome(round_trip, path.stem) for path in sorted(trips.CASES.glob("*.py"))}
    print(dict(collections.Counter(found.values())))
    assert "right" in found.values()
    return [name for name, result in found.items() if result in ("wrong", "failed", "crashed")]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = {"corpus": corpus, "round_trips": round_trips}[sys.argv[1]](*sys.argv[2:])
    print(*found, sep="\n")
    sys.exit(bool(found))
