"""The canonical form and its key."""

import collections
import hashlib
import io
import itertools
import json
import re

import pytest
import torch
from cli.shell import edited
from support import export, mlp, round_trip, run_python, saved, stock_saved
from torch.export import Dim
from versions.corpus import all_cases

import pt2kit


def number_of(source):
    return int(hashlib.sha256(source.encode()).hexdigest(), 16) % 100


def key(data, **options):
    return pt2kit.fingerprint(io.BytesIO(data), **options)


def input_sizes(program):
    nodes = program.graph.find_nodes(op="placeholder")
    return [str(size) for node in nodes for size in node.meta["val"].shape]


def renamed(data, names):
    def edit(document):
        text = re.sub(r"\b[su]\d+\b", lambda m: names.get(m[0], m[0]), json.dumps(document))
        document.update(json.loads(text))

    return edited(data, edit)


def colliding_keys():
    """Two keys of a dict whose first sizes torch would give one number."""
    seen = {}
    for name in (f"k{n}" for n in itertools.count()):
        number = number_of(f"L['batch'][{name!r}].size()[0]")
        if number in seen:
            return seen[number], name, number
        seen[number] = name


class Pair(torch.nn.Module):
    def __init__(self, pins_first=False):
        super().__init__()
        self.pins_first = pins_first

    def forward(self, batch):
        first, second = batch.values()
        if self.pins_first and first.shape[0] != 3:
            raise ValueError
        return first.sum() + second


def export_pair(first_dim, pins_first=False):
    first, second, _ = colliding_keys()
    batch, shapes = {first: torch.ones(3), second: torch.ones(5)}, {second: {0: Dim.DYNAMIC}}
    shapes = {first: {0: first_dim}, **shapes}
    return torch.export.export(Pair(pins_first), (batch,), dynamic_shapes=(shapes,))


def test_a_hash_collision_takes_the_next_number_as_in_torch():
    first, second, number = colliding_keys()
    program = export_pair(Dim.DYNAMIC)
    names = [f"s{number}", f"s{number + 1}"]
    assert input_sizes(program) == input_sizes(round_trip(program)) == names
    form = pt2kit.canonical_form(program)
    assert f"input batch[{first!r}]: float32[{names[0]}]" in form
    assert f"input batch[{second!r}]: float32[{names[1]}]" in form
    swapped = renamed(saved(program), dict(zip(names, names[::-1], strict=True)))
    assert input_sizes(pt2kit.load(io.BytesIO(swapped))) == names[::-1]
    assert key(swapped) == pt2kit.fingerprint(program)


def test_a_symbol_that_was_allocated_and_then_specialised_leaves_no_trace():
    _, _, number = colliding_keys()
    static, specialised = export_pair(Dim.STATIC, True), export_pair(Dim.AUTO, True)
    assert input_sizes(static) == ["3", f"s{number}"]
    assert input_sizes(specialised) == ["3", f"s{number + 1}"]
    assert pt2kit.canonical_form(specialised) == pt2kit.canonical_form(static)
    assert key(stock_saved(specialised)) == key(saved(static))


def test_the_old_numbering_from_s0_gives_the_same_key():
    program = export(
        lambda m, x, y: (x.reshape(-1, 4), y.nonzero(), (y - 1).nonzero()),
        *(torch.ones(8, 6), torch.ones(5)),
        dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}],
    )
    for numbers in itertools.permutations(["s0", "s1", "s2"]):
        names = dict(zip(input_sizes(program), numbers, strict=True)) | {"u0": "u7", "u1": "u4"}
        old = renamed(saved(program), names)
        assert input_sizes(pt2kit.load(io.BytesIO(old))) == list(numbers)
        assert key(old) == pt2kit.fingerprint(program)


@pytest.mark.parametrize("name", ["unbounded_dims", "mlp", "cond", "weight_views"])
def test_releases_that_exported_the_same_graph_give_one_key(name):
    releases = "2.6.0", "2.9.1", "2.16.0"
    paths = [case.path for case in all_cases() if case.name == name and case.version in releases]
    assert len(paths) == 3 and len(set(map(pt2kit.fingerprint, paths))) == 1


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("{a} * {b} + {a} - 1 != 7", "7 != {a} - 1 + {b} * {a}", True),
        ("max({a}, {b}) > 3", "max({b}, {a}) > 3", True),
        ("{a} - {b} > 0", "{b} - {a} > 0", False),
        ("{a} * {b} // 2 > 1", "{a} // 2 * {b} > 1", False),
        ("{a} * ({b} + 1) > 9", "{a} * {b} + 1 > 9", False),
    ],
)
def test_the_order_of_operands_in_a_guard_counts_only_where_it_matters(first, second, is_same):
    data = saved(export(lambda m, x: x + 1, torch.ones(4, 5), dynamic=[[Dim("a"), Dim("b")]]))
    sizes = {name: f"L['args'][0].size()[{dim}]" for dim, name in enumerate("ab")}
    keys = [
        key(edited(data, lambda document, g=guard: document.update(guards_code=[g])))
        for guard in (first.format(**sizes), second.format(**sizes))
    ]
    assert (keys[0] == keys[1]) == is_same and key(data) not in keys


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([1.0, 2.0]))

    def forward(self, x):
        return torch.add(x * self.scale, x, alpha=0.5)


PINNED = """\
pt2kit-1
parameters: (x)
input structure: tuple(tuple(*), dict())
input x: float32[s77, 2]
output structure: *
range s77: 3 to 9
parameter "scale": float32[2]
%0 = aten.mul.Tensor(self=%in0, other=@"scale")
%1 = aten.add.Tensor(self=%0, other=%in0, alpha=0.5)
return %1
"""


def test_keys_are_pinned():
    """If this fails, every user's cache would go stale: give the form a new version instead."""
    shapes = ({0: Dim("rows", min=3, max=9)},)
    program = torch.export.export(Scaled(), (torch.ones(4, 2),), dynamic_shapes=shapes)
    assert pt2kit.canonical_form(program) == PINNED
    assert pt2kit.fingerprint(program) == f"pt2kit-1:{hashlib.sha256(PINNED.encode()).hexdigest()}"
    assert pt2kit.fingerprint(program, weights=True) == (
        "pt2kit-1:29a8f4c8a2fbb4ae5947b097d5e5ea5744fd6546f5eb8bd7ab7767c2a1094b4e"
    )


def test_the_keys_of_the_whole_corpus_are_pinned():
    """So a change to an upgrade step that reaches the graph needs a new version too."""
    totals = collections.defaultdict(hashlib.sha256)
    for case in all_cases():
        found = pt2kit.fingerprint(case.path, model=case.model, weights=True)
        totals[case.version].update(found.encode())
    assert {version: total.hexdigest()[:12] for version, total in totals.items()} == {
        "2.1.2": "c043037ae114",
        "2.2.2": "151193fecd2c",
        "2.3.1": "ec4b02602ffc",
        "2.4.1": "84ae9744e50f",
        "2.5.1": "851c9689c8c7",
        "2.6.0": "f5da64a60214",
        "2.7.1": "da45c7f6c2b1",
        "2.8.0": "2e45002ed22a",
        "2.9.1": "31bbcb2f4dfd",
        "2.10.0": "241fcaf4cf37",
        "2.12.1": "7e6eb2ef9595",
        "2.13.0": "7e6eb2ef9595",
        "2.16.0": "a820e4dcdd20",
    }


def test_a_program_its_files_and_another_process_agree(tmp_path, monkeypatch):
    program = mlp()
    files = stock_saved(program), saved(program, target="2.7"), saved(program, strip=True)
    for weights in (False, True):
        keys = {key(data, weights=weights) for data in files}
        keys |= {pt2kit.fingerprint(p, weights=weights) for p in (program, round_trip(program))}
        assert len(keys) == 1
    (tmp_path / "a.pt2").write_bytes(files[0])
    monkeypatch.setenv("PYTHONHASHSEED", "17")
    code = "import sys, pt2kit; print(pt2kit.fingerprint(sys.argv[1]), 'torch' in sys.modules)"
    assert run_python(code, tmp_path / "a.pt2") == f"{pt2kit.fingerprint(program)} False"


def test_weight_values_count_only_with_weights_true():
    program = mlp()
    before = [pt2kit.fingerprint(program, weights=weights) for weights in (False, True)]
    weight = program.state_dict["0.weight"]
    weight.data = weight.data.t().contiguous().t()
    assert pt2kit.fingerprint(program, weights=True) == before[1] != before[0]
    weight.data[3, 1] += 1
    assert pt2kit.fingerprint(program) == before[0]
    assert pt2kit.fingerprint(program, weights=True) != before[1]


def test_different_programs_get_different_keys():
    x, n = torch.ones(4), Dim("n", max=9)

    def branches(true, false):
        return export(lambda m, x: torch.cond(x.sum() > 0, true, false, (x,)), x)

    def two(function, dynamic=None):
        return export(function, x, x.clone(), dynamic=dynamic)

    programs = [
        *(export(lambda m, x, c=c: x + c, x) for c in (1, 1.0, True, 2, 0.0, -0.0)),
        *(export(lambda m, x: x + 1, y) for y in (x.double(), x[None], torch.ones(8)[::2])),
        *(export(lambda m, x, c=c: x + torch.tensor([c]), x) for c in (1.0, 2.0)),
        *(export(lambda m, x: x + m.w, x, w=torch.nn.Parameter(w)) for w in (x, x[:1])),
        export(lambda m, x: x + m.w, x, buffers={"w": x}),
        *(export(lambda m, x, wrap=wrap: wrap([x + 1]), x) for wrap in (list, tuple)),
        *(export(lambda m, x, k=k: {k: x + 1}, x) for k in "ab"),
        *(export(lambda m, x, flag: x + 1, x, flag) for flag in (1, 2, "1", None)),
        *(export(lambda m, x: x + 1, x, dynamic=[[Dim("n", max=top)]]) for top in (8, 9, None)),
        *(two(f) for f in (lambda m, a, b: a - b, lambda m, a, b: b - a, lambda m, a, b: a - a)),
        *(two(lambda m, a, b: (a + 1, b), [[n], [d]]) for d in (n, Dim("m", max=9))),
        branches(lambda x: x.sin(), lambda x: x.cos()),
        branches(lambda x: x.cos(), lambda x: x.sin()),
    ]
    assert len(set(map(pt2kit.fingerprint, programs))) == len(programs)


def test_the_names_of_dims_are_shown_and_do_not_count():
    programs = [export(lambda m, x: x + 1, torch.ones(4), dynamic=[[Dim(n)]]) for n in "ab"]
    assert len(set(map(pt2kit.fingerprint, programs))) == 1
    with pt2kit.open(io.BytesIO(saved(programs[1]))) as archive:
        assert archive.program().inputs[0].shape == ("b",)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="not Linear"):
        pt2kit.fingerprint(torch.nn.Linear(1, 1))
    with pytest.raises(pt2kit.Pt2Error, match="several programs"):
        key(saved({"a": mlp(), "b": mlp()}))
