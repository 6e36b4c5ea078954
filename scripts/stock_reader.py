"""Check corpus programs with this interpreter's own torch, for ``compatibility.py``.

Reads a JSON list of (source, model, file), and prints one JSON line for each: null, or the
error. Each is tried in a forked child, so that one load cannot prepare the next, unless the
argument ``--quick`` is given.
"""

from __future__ import annotations

import gc
import importlib
import json
import logging
import os
import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from versions.corpus import AsStockReads, cases


def load(file: str, model: str | None) -> torch.export.ExportedProgram:
    if model is None:
        return torch.export.load(file)
    package = importlib.import_module("torch.export.pt2_archive._package")
    return package.load_pt2(file).exported_programs[model]


def attempt(source: str, model: str | None, file: str) -> str | None:
    path = Path(source)
    try:
        cases.check(AsStockReads(path.parent.name, path.stem, path, model), load(file, model))
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[-300:]}"
    return None


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    importlib.import_module("torch._export.serde.serialize")  # Every load imports it.
    gc.freeze()
    for job in json.load(sys.stdin):
        if "--quick" in sys.argv:
            print(json.dumps(attempt(*job)))
            continue
        if (child := os.fork()) == 0:
            print(json.dumps(attempt(*job)), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps(f"the process ended with status {status}"), flush=True)


if __name__ == "__main__":
    main()
