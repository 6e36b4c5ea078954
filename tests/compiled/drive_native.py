"""Run the shared programs in the native runtime, which may crash, so each in a forked child.

python drive_native.py SHARED corpus [RELEASE]   as stock wrote them, and as we write them
python drive_native.py SHARED round_trips
"""

import collections
import multiprocessing
import os
import sys
import tempfile
import types
import warnings
from pathlib import Path

import torch

import pt2kit

shared = Path(sys.argv[1])
sys.dont_write_bytecode = True
sys.path += [str(shared / "corpus"), str(shared / "round_trips")]
OUTCOMES = ("right", "refused", "wrong", "failed")


def bare(path, model):
    runner = torch._C._nativert.PyModelRunner(str(path), model or "model")
    return runner.run


def checked(path, model):
    return pt2kit.load_module(path, "native", model=model)


def replay(cases, case, load, path):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        module = load(path, case.model)
        for call in next(p for p in case.record["programs"] if p["model"] == case.model)["calls"]:
            args, kwargs = cases.decode(call["args"]), cases.decode(call["kwargs"])
            cases._compare(module(*args, **kwargs), cases.decode(call["output"]), "output")
            cases._compare(args, cases.decode(call.get("args_after", call["args"])), "args")
    except pt2kit.Pt2Error as error:
        print(f"{case}: {str(error)[:300]!r}", flush=True)
        os._exit(OUTCOMES.index("refused"))
    except Exception as error:
        os._exit(OUTCOMES.index("wrong" if type(error) is AssertionError else "failed"))


def outcome(*args):
    child = multiprocessing.get_context("fork").Process(target=replay, args=args)
    child.start()
    child.join()
    return OUTCOMES[child.exitcode] if 0 <= child.exitcode < len(OUTCOMES) else "crashed"


def corpus(release=""):
    import cases

    counts, problems = collections.defaultdict(collections.Counter), []
    with tempfile.TemporaryDirectory() as folder:
        ours = Path(folder, "ours.pt2")
        for case in cases.iter_cases(shared / "corpus" / "archives"):
            if not case.version.startswith(release):
                continue
            contents = pt2kit.load_pt2(case.path)
            pt2kit.package_pt2(ours, exported_programs=contents.exported_programs)
            ways = {"stock": (bare, case.path), "bare": (bare, ours), "ours": (checked, ours)}
            found = {way: outcome(cases, case, *how) for way, how in ways.items()}
            for way, result in found.items():
                counts[way][result] += 1
            is_behind = found["stock"] == "right" and set(found.values()) != {"right"}
            if is_behind or found["ours"] not in ("right", "refused"):
                problems.append(f"{case}: {found}")
    print(*(f"{way}: {dict(count)}" for way, count in counts.items()), sep="\n")
    return problems


def round_trips():
    import run

    def load(path):
        module = checked(path, None)
        return types.SimpleNamespace(module=lambda: module)

    def stop(original, loaded):
        raise RuntimeError("the results are right")

    run.call = torch.no_grad()(run.call)  # With gradients, some operators take other kernels.
    run.same_state = stop  # What follows is about the program, not its results.
    run.one_line = lambda error, _: f"{isinstance(error, pt2kit.Pt2Error)} {str(error)[:300]!r}"
    torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).run_decompositions().module()
    counts, problems = collections.Counter(), []
    api = types.SimpleNamespace(save=pt2kit.save, load=load)
    for path in sorted((shared / "round_trips" / "cases").glob("[!_]*.py")):
        stage, _, error = run.run_forked(api, path, 120, False).partition(": ")
        if stage not in ("build", "original", "save"):  # Otherwise this torch lacks the case.
            result = "right" if stage == "state" else "refused" if error[:4] == "True" else "wrong"
            counts[result] += 1
            if result != "right":
                print(f"{path.stem}: {stage}: {error}", flush=True)
            problems += [path.stem] * (result == "wrong")
    print(dict(counts))
    return problems


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    found = {"corpus": corpus, "round_trips": round_trips}[sys.argv[2]](*sys.argv[3:])
    print(*found, sep="\n")
    sys.exit(bool(found))
