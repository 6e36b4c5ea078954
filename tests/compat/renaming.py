"""Takes torch's private names away from pt2kit one at a time, and prints what then happens.

torch needs its own names, so it is our use of each that is renamed, which pt2kit cannot tell from
a torch that has renamed it. Each name is tried in a forked process.
"""

import ast
import gc
import importlib
import io
import json
import os
import sys
import types
import warnings
from pathlib import Path

import torch
import torch.export._unlift
from support import export, saved

import pt2kit

FOLDER = Path(pt2kit.__file__).parent / "compat"
X = torch.ones(4, 2)


def private_names():
    """The attributes with an underscore and the modules that the functions of compat reach for."""
    names = {"_"}  # What comes before each part of an ExportedProgram.
    for path in FOLDER.glob("*.py"):
        importlib.import_module(f"pt2kit.compat.{path.stem}")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
                is_private = node.attr.startswith("_") and not node.attr.startswith("__")
                names.update([node.attr] * is_private)
            elif isinstance(node, ast.Constant) and str(node.value).startswith("torch."):
                names.add(node.value)
    return sorted(names)


def renamed(code, name):
    def one(item):
        if isinstance(item, types.CodeType):
            return renamed(item, name)
        return f"{item}_gone" if type(item) is str and item == name else item

    return code.replace(
        co_names=tuple(map(one, code.co_names)), co_consts=tuple(map(one, code.co_consts))
    )


def model(self, x):
    with torch.no_grad():
        self.calls.add_(1)
    return self.layer(x).view(2, -1) + x.nonzero().sum()


def jobs(program, data):
    want = program.module()(X)

    def assert_answers(module):
        assert torch.equal(module(X), want)
        try:
            module(X[:3])  # It breaks a guard.
        except AssertionError:
            return
        raise AssertionError("the guard was lost")

    def metadata():
        loaded = pt2kit.load(io.BytesIO(data))
        assert [node.name for node in loaded.graph.nodes] == [n.name for n in program.graph.nodes]
        assert all("val" in node.meta for node in loaded.graph.find_nodes(op="placeholder"))
        assert_answers(loaded.module())

    return {
        "save": lambda: assert_answers(pt2kit.load_module(io.BytesIO(saved(program)))),
        "load": lambda: assert_answers(pt2kit.load(io.BytesIO(data)).module()),
        "load_module": lambda: assert_answers(pt2kit.load_module(io.BytesIO(data))),
        "metadata": metadata,
    }


def outcomes(work):
    found = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for job, run in work.items():
            try:
                run()
                found[job] = None
            except Exception as error:
                found[job] = [cls.__name__ for cls in type(error).__mro__], str(error)
    return found, [str(one.message) for one in caught if one.category is pt2kit.Pt2Warning]


def main():
    torch.set_num_threads(1)
    dynamic, buffers = [{0: torch.export.Dim.AUTO}], {"calls": torch.zeros(())}
    program = export(model, X, dynamic=dynamic, buffers=buffers, layer=torch.nn.Linear(2, 3))
    work, names = jobs(program, saved(program)), private_names()
    assert outcomes(work) == (dict.fromkeys(work), [])
    functions = [
        function
        for function in gc.get_objects()
        if type(function) is types.FunctionType
        and Path(function.__code__.co_filename).parent == FOLDER
    ]
    gc.freeze()
    for name in names:
        if os.fork() == 0:
            for function in functions:
                function.__code__ = renamed(function.__code__, name)
            print(json.dumps([name, *outcomes(work)]), flush=True)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"without {name} the process died")


if __name__ == "__main__":
    main()
