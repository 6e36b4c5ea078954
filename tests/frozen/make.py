"""Freeze each recipe in the format version that it now gets. None is ever written again.

    PYTHONPATH=tests python tests/frozen/make.py

The record beside each archive describes the programs as they were before they were saved, and
the builds as they were first read.
"""

import hashlib
import io
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from frozen.builds import compile_without_code, observe_builds
from frozen.observing import observe, plain
from frozen.recipes import RECIPES

import pt2kit
from pt2kit.archive.reader import Reader


def freeze(name, path):
    recipe = RECIPES[name]
    built = recipe.build()
    programs = built if isinstance(built, dict) else {"model": built}
    with mock.patch.object(torch, "__version__", recipe.as_if or torch.__version__):
        if recipe.is_compiled:
            compile_without_code(path, programs, recipe.options)
        elif recipe.is_merged:
            files = {name: io.BytesIO() for name in programs}
            for model, file in files.items():
                pt2kit.save(programs[model], file)
            pt2kit.merge(files, path, strip=True)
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
    for name in RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            freeze(name, made := Path(scratch, f"{name}.pt2"))
            with Reader(made) as reader:
                version = reader.manifest.format_version
            folder = Path(__file__).with_name("archives") / (f"version_{version}" * (version > 1))
            if not (folder / made.name).exists():
                shutil.copytree(scratch, folder, dirs_exist_ok=True)
