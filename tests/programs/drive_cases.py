"""Run the shared round-trip cases through stock torch and through load_module.

    python drive_cases.py SHARED/round_trips {stock,direct}

The cases register operators and types, so each runs in its own forked child.
"""

import csv
import sys
import types
from pathlib import Path

import torch

import pt2kit

folder, reader = Path(sys.argv[1]), sys.argv[2]
sys.dont_write_bytecode = True
sys.path.insert(0, str(folder))
import run  # noqa: E402


def load_directly(path):
    """The loaded program, but the first ``module()``, whose results count, is `load_module`."""
    program, module = pt2kit.load(path), pt2kit.load_module(path)

    def once():
        del program.module
        return module

    program.module = once
    return program


def run_case(api, path):
    return run.run_forked(api, path, 120, False)


def problem(path, stock_passes):
    load = torch.export.load if reader == "stock" else load_directly
    error = run_case(types.SimpleNamespace(save=pt2kit.save, load=load), path)
    stage = error and error.partition(":")[0]
    if stage in ("build", "original"):
        return None  # This torch cannot export or run the case.
    if reader == "direct":
        return None if stage == "api" or path.stem in WRONG_IN_GENERATED_CODE else error
    if stage == "load" and "needs pt2kit" in error:
        return error if stock_passes else None
    if error and not stock_passes and run_case(torch.export, path) == error:
        return None  # This torch does the same with the file that it wrote.
    is_about_results = stage in ("save", "load", "run", "outputs")
    return error if is_about_results or (stock_passes and stage != "api") else None


#: Up to torch 2.13 at least, `module()` differs from the eager model here, and ours does not.
WRONG_IN_GENERATED_CODE = ("arg_complex_signed_zero",)

if reader == "direct":
    run.same_state = lambda original, loaded: None  # The module has weights of its own.
torch.set_num_threads(1)
torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).run_decompositions().module()
with (folder / "stock.tsv").open(encoding="utf-8") as table:
    rows = list(csv.reader(table, delimiter="\t"))
release = ".".join(torch.__version__.split(".")[:2])
column = next((i for i, title in enumerate(rows[0]) if release in title), None)
passing = {row[0] for row in rows if column is not None and row[column] == "pass"}
cases = sorted((folder / "cases").glob("[!_]*.py"))
failures = [f"{p.stem}: {error}" for p in cases if (error := problem(p, p.stem in passing))]
print(*failures, f"{len(cases) - len(failures)}/{len(cases)} pass", sep="\n")
sys.exit(bool(failures))
