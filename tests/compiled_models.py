"""Three small compiled models, which the tests package in many ways.

A compile takes long, so each is made once for all test processes and kept in the temporary
folder, under a digest of all that it depends on.
"""

import functools
import hashlib
import inspect
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import filelock
import pytest
import torch
import torchbind_library
from support import members, rezipped
from torch.export import Dim

import pt2kit

needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
#: Nothing is timed, so the compiler need not optimise, vectorise or probe the processor.
QUICK = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": False,
    "compile_threads": 1,
}
WIDTH = 256


class Net(torch.nn.Module):
    """It has each kind of weight that the compiler treats in a way of its own."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.tied = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.tied.weight = self.first.weight
        self.last, self.unused = torch.nn.Linear(WIDTH, 3), torch.nn.Linear(2, 2)
        self.scale = torch.nn.Parameter(torch.rand(()) + 1)
        self.register_buffer("calls", torch.zeros(1))
        self.offset = torch.arange(3.0)

    def forward(self, x, total, *, options):
        torch._check(x.shape[0] + total.shape[0] <= 50)
        self.calls.add_(1)
        total.add_(1)
        y = self.last(self.tied(self.first(x).relu())) * self.scale + self.offset
        y = y * options["times"] + options["shift"]
        return {"y": y, "calls": self.calls * 1, "rows": x.shape[0]}


class Head(torch.nn.Module):
    """Another model on some of the weights of a `Net`."""

    def __init__(self, net):
        super().__init__()
        self.layer = net.first

    def forward(self, x):
        return self.layer(x)


class Bound(torch.nn.Module):
    def __init__(self, shift=2):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(16, 16)
        self.scaler = torch.classes.pt2kit_test.Scaler(torch.arange(16.0), shift)

    def forward(self, x):
        return torch.ops.pt2kit_test.scale(self.scaler, self.scaler.apply(self.layer(x)))


def net_inputs(rows=5, totals=4):
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))
    return (x, torch.zeros(totals, 2)), {"options": {"times": 2, "shift": torch.ones(3)}}


def export_net(net):
    rows = {0: Dim.DYNAMIC(min=3, max=40)}
    shapes = {"x": rows, "total": {0: Dim.DYNAMIC}, "options": {"times": None, "shift": None}}
    return torch.export.export(net, *net_inputs(), dynamic_shapes=shapes)


def export_head(net):
    shapes = ({0: Dim("batch", max=64)},)
    return torch.export.export(Head(net), (torch.ones(4, WIDTH),), dynamic_shapes=shapes)


def export_bound(shift=2):
    torchbind_library.load_library()
    return torch.export.export(Bound(shift), (torch.ones(2, 16),))


def stock_compile(program, **options):
    options = {**QUICK, "aot_inductor.package": True, **options}
    module = program.module(check_guards=False)
    return torch._inductor.aot_compile(module, *program.example_inputs, options=options)


def kept(write):
    """Turn a function that writes a package to a path into one that returns such a path."""

    @functools.cache
    def package():
        sources = [Path(__file__), *map(Path, map(inspect.getfile, (write, torchbind_library)))]
        if {"pt2kit", "_compile"} & set(write.__code__.co_names):
            sources += sorted(Path(pt2kit.__file__).parent.rglob("*.py"))
        key = hashlib.sha256(f"{torch.__version__}{torch.__file__}".encode())
        key.update(b"".join(source.read_bytes() for source in sources))
        path = Path(tempfile.gettempdir(), f"pt2kit-{write.__name__}-{key.hexdigest()[:16]}.pt2")
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                partial = path.with_suffix(".partial.pt2")
                write(str(partial))
                partial.replace(path)
        return path

    return package


@kept
def net_package(path):
    """Ours, in the default form."""
    configs = {**QUICK, "aot_inductor.metadata": {"author": "tests"}}
    pt2kit.aoti_compile_and_package(export_net(Net()), package_path=path, inductor_configs=configs)


@kept
def head_package(path):
    """Stock's, with pickled weights."""
    from torch._inductor.package import package_aoti

    options = {"aot_inductor.package_constants_in_so": False}
    if hasattr(torch._inductor.config.aot_inductor, "package_constants_on_disk_format"):
        options["aot_inductor.package_constants_on_disk_format"] = "pickle_weights"
    else:
        options["aot_inductor.package_constants_on_disk"] = True
    package_aoti(path, stock_compile(export_head(Net()), **options))


@kept
def bound_package(path):
    """Stock's, with the weights inside the library, and a torchbind object."""
    from torch._inductor.package import package_aoti

    package_aoti(path, stock_compile(export_bound()))


def files_of(package, folder):
    """The compiler's list of files, back out of a package. Pickled weights are left out."""
    folder.mkdir(parents=True)
    with zipfile.ZipFile(package) as archive:
        for name in archive.namelist():
            is_file = "/aotinductor/" in name or "/custom_obj_" in name
            if is_file and not name.endswith("weights_config.json"):
                (folder / Path(name).name).write_bytes(archive.read(name))
    return sorted(map(str, folder.iterdir()))


def packaged(path, **arguments):
    return str(pt2kit.package_pt2(path, **arguments))


def assert_runs_like(module, net, rows=7):
    """Both are called once, so their counts of calls must have been equal."""
    (args, kwargs), (own, _) = net_inputs(rows), net_inputs(rows)
    torch.testing.assert_close(module(*args, **kwargs), net(*own, **kwargs))
    torch.testing.assert_close(args, own)


def edited(package, change):
    """A package after `change` has had its members, and its manifest as plain JSON."""
    files = members(Path(package).read_bytes())
    manifest = json.loads(files.pop("pt2kit/manifest.json", "null"))
    change(files, manifest)
    return rezipped(files | ({"pt2kit/manifest.json": json.dumps(manifest)} if manifest else {}))
