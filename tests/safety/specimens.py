"""Small programs, and their archives as members that a test may edit."""

import functools
import io
import json
import warnings
import zipfile
from collections import namedtuple

import torch
from container.zips import ours
from torch.export import Dim, export
from torch.utils import _pytree as pytree

import pt2kit
from pt2kit.archive.reader import Reader
from pt2kit.schema.manifest import Feature, digest
from pt2kit.tools.rewrite.contents import read_contents, write_contents

#: A target for each layout.
LAYOUTS = {"flat": "2.7", "pickled": "2.8", "raw": "2.9"}
PROGRAM = "archive/models/model.json"
WEIGHTS = "archive/data/weights/model_weights_config.json"
CONSTANTS = "archive/data/constants/model_constants_config.json"
SAMPLES = "archive/data/sample_inputs/model.pt"
MANIFEST = "archive/pt2kit/manifest.json"
WHOLE = "archive/pt2kit/models/model.json"

Pair = namedtuple("Pair", "left right")
pytree._register_namedtuple(Pair, serialized_type_name="specimens.Pair")


class Small(torch.nn.Module):
    def __init__(self, seed=0, width=4):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = torch.nn.Parameter(torch.randn(4, width, generator=generator))
        self.register_buffer("shift", torch.randn(width, generator=generator))
        self.scale = torch.randn(width, generator=generator)

    def forward(self, x):
        return (x @ self.weight + self.shift) * self.scale * 1.25


class Varied(torch.nn.Module):
    """Has something for most fields of the schema."""

    def __init__(self):
        super().__init__()
        self.inner = Small()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, batch, pair, mode, *, gain):
        self.calls.add_(1)
        x = self.inner(batch["rows"].reshape(2, -1, 4))
        x = torch.nn.functional.gelu(x, approximate=mode) + torch.ones(4, device="cpu")
        first, _ = pair.left.split(1)
        picked = torch.cond(gain.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (first,))
        return {"sum": x + picked, "right": pair.right + 1}


def inputs(rows=6):
    return torch.arange(rows * 4.0).reshape(rows, 4) / 7


def varied_inputs(rows=6):
    return ({"rows": inputs(rows)}, Pair(torch.ones(2), torch.ones(3)), "tanh"), {"gain": inputs()}


@functools.cache
def small(seed=0, width=4):
    return export(Small(seed, width), (inputs(),))


@functools.cache
def varied():
    shapes = {
        "batch": {"rows": {0: Dim.AUTO}},
        "pair": Pair(None, None),
        "mode": None,
        "gain": None,
    }
    return export(
        Varied(), *varied_inputs(), dynamic_shapes=shapes, preserve_module_call_signature=("inner",)
    )


def saved(program, **options):
    out = io.BytesIO()
    pt2kit.save(program, out, **options)
    return out.getvalue()


def load(data, **options):
    return pt2kit.load(io.BytesIO(data), **options)


def _converted(f, **options):
    pt2kit.convert(f, out := io.BytesIO(), **options)
    return out.getvalue()


LOADERS = {
    "load": pt2kit.load,
    "load_pt2": pt2kit.load_pt2,
    "load_module": pt2kit.load_module,
    "convert": _converted,
}


@functools.cache
def archive(layout):
    return saved(small(), target=LAYOUTS[layout], extra_files={"n_note": "text"})


def is_right(module, seed=0, width=4):
    return torch.equal(module(inputs()), Small(seed, width)(inputs()))


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def in_our_form(data):
    """The same program in pt2kit's own member, as if stock torch could not read it."""
    out = io.BytesIO()
    with Reader(io.BytesIO(data)) as reader, warnings.catch_warnings():
        warnings.simplefilter("ignore", pt2kit.Pt2Warning)
        contents = read_contents(reader)
        contents.programs["model"].model.needs = [Feature("split_storage")]
        write_contents(contents, out)
    return out.getvalue()


def editable(data):
    """The members of an archive in the newest layout, with its JSON parsed."""
    return {
        name: json.loads(content) if name.endswith(".json") else content
        for name, content in unzipped(data).items()
    }


def sealed(members):
    """An archive of edited members, with the CRCs and the digest that its author could give it."""

    def text(content):
        return content if isinstance(content, bytes) else json.dumps(content).encode()

    files = {name: text(content) for name, content in members.items()}
    manifest = json.loads(files[MANIFEST])
    for entry in manifest["programs"].values():
        entry["digest"] = digest([files[name] for name in (PROGRAM, WEIGHTS, CONSTANTS)])
    return ours({**files, MANIFEST: text(manifest)})
