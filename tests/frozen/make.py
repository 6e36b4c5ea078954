"""Freeze each recipe that has no archive yet. A frozen archive is never written again.

    PYTHONPATH=tests python tests/frozen/make.py [FOLDER]

The record beside each archive describes the programs as they were before they were saved, and
the builds as they were first read.
"""

import hashlib
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from frozen.builds import compile_without_code, observe_builds
from frozen.observing import observe, plain
from frozen.recipes import RECIPES

import pt2kit


def freeze(name, path):
    recipe = RECIPES[name]
    built = recipe.build()
    programs = built if isinstance(built, dict) else {"model": built}
    with mock.patch.object(torch, "__version__", recipe.as_if or torch.__version__):
        if recipe.is_compiled:
            compile_without_code(path, programs, recipe.options)
        else:  # Stack traces would hold the paths of the machine.
            pt2kit.package_pt2(path, exported_programs=programs, strip=True, **recipe.options)
    record = {
        "written_by": f"pt2kit {pt2kit.__version__} on torch {torch.__version__}",
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "extra_files": plain(recipe.options.get("extra_files", {})),
        "builds": observe_builds(path),
        "observed": observe(programs, recipe.inputs),
    }
    path.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("archives")
    folder.mkdir(exist_ok=True)
    for name in RECIPES:
        if not (folder / f"{name}.json").exists():
            freeze(name, folder / f"{name}.pt2")
