"""The archives that the tests draw."""

import functools
import json
from collections import OrderedDict

import plain_programs as plain
import torch
from support import export, rezipped, saved
from torch import nn
from torch.export import Dim


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, mask):
        heads = (part(x).unsqueeze(1) for part in (self.query, self.key, self.value))
        return nn.functional.scaled_dot_product_attention(*heads, mask).squeeze(1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.up, self.down = Attention(), nn.Linear(8, 3), nn.Linear(3, 8)

    def forward(self, x, mask):
        x = x + self.attention(x, mask)
        return x + self.down(self.up(x).relu())


class Encoder(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.layers = nn.ModuleList(Layer() for _ in range(count))

    def forward(self, ids, mask):
        mask = mask.unsqueeze(1).unsqueeze(1).float()
        for _ in range(12):
            mask = mask * 2
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask)
        return x


class Model(nn.Module):
    """Like a text model: loose operators for the mask, then a stack of layers, and a tied head."""

    def __init__(self, count):
        super().__init__()
        self.encoder, self.head = Encoder(count), nn.Linear(8, 50, bias=False)
        self.head.weight = self.encoder.embed.weight

    def forward(self, ids, mask):
        return {"logits": self.head(self.encoder(ids, mask))}


def _text_program(count):
    ids, dims = torch.ones(2, 5, dtype=torch.long), {1: Dim("seq", min=3, max=64)}
    return torch.export.export(Model(count), (ids, ids.clone()), dynamic_shapes=(dims, dims))


@functools.cache
def text_model():
    return saved(_text_program(12))


@functools.cache
def two_programs():
    return saved(dict.fromkeys(("prefill", "decode"), _text_program(2)))


@functools.cache
def branches():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda y: m.first(y), lambda y: y.cos(), (x.exp(),))

    return saved(export(forward, torch.ones(2, 4), first=nn.Linear(4, 4)))


class Stage(nn.Sequential):
    def __init__(self, before, after):
        super().__init__(nn.Conv1d(before, after, 1), nn.BatchNorm1d(after), nn.ReLU())


@functools.cache
def staged_model():
    """Like a ResNet, it has buffers, and stages of unlike sizes."""
    torch.manual_seed(0)
    stages = nn.Sequential(Stage(4, 8), Stage(8, 512), Stage(512, 4))
    model = nn.Sequential(OrderedDict(stages=stages)).eval()
    return model, saved(torch.export.export(model, (torch.randn(2, 4, 64),)))


def in_modules(paths):
    """A chain with two nodes in each of these modules."""
    nodes = [step(f"v_{n + 1}", f"v_{n}", path=paths[n // 2]) for n in range(2 * len(paths))]
    return archive(nodes, ["v_0"], [f"v_{len(nodes)}"])


def step(name, *sources, path=()):
    """A node that takes any number of tensors, in the modules of `path`."""
    node = plain.node("aten.cat.default", out=[name], tensors=plain.tensors(*sources))
    paths = (".".join(path[: n + 1]) for n in range(len(path)))
    stack = ";".join(["root,,Net", *(f"{path},{path},Block" for path in paths)])
    return node | {"metadata": {"nn_module_stack": stack}}


def call(name, source, *nodes, **ends):
    """A node that runs `nodes` as a subgraph."""
    args = {"as_bool": False}, plain.body(*nodes, name=f"{name}_body", **ends), plain.tensor(source)
    node = plain.node("higher_order.wrap_with_set_grad_enabled", *args, out=[name])
    return node | {"inputs": [given | {"kind": 1} for given in node["inputs"]]}


def archive(nodes, inputs, outputs, copies=1):
    """With a list of inputs and one of outputs. It needs no export, so it may be large."""
    document = plain.program(*nodes, inputs=inputs, outputs=outputs)
    given, returned = (
        plain.branch("builtins.list", *[plain.LEAF] * len(e)) for e in (inputs, outputs)
    )
    specs = {"in_spec": plain.spec(plain.call_tree(given)), "out_spec": plain.spec(returned)}
    plain.root_signature(document).update(specs, forward_arg_names=["xs"])
    files = {"archive_format": "pt2", "archive_version": "0", "byteorder": "little"}
    for name in (f"model{n or ''}" for n in range(copies)):
        files[f"models/{name}.json"] = json.dumps(document)
        files[f"data/sample_inputs/{name}.pt"] = ""
        for table in ("weights", "constants"):
            files[f"data/{table}/{name}_{table}_config.json"] = '{"config": {}}'
    return rezipped(files).getvalue()


def chain(count, per_layer=5, copies=1):
    nodes = [
        step(f"step_{n + 1}", f"step_{n}", path=[f"layers.{n // per_layer}"]) for n in range(count)
    ]
    return archive(nodes, ["step_0"], [f"step_{count}"], copies)


def with_cache(count, has_modules=True):
    """Each layer has an input and an output of its own."""
    nodes = []
    for n in range(count):
        path = [f"layers.{n}"] * has_modules
        nodes += [
            step(f"new{n}", f"x{n}", f"old{n}", path=path),
            step(f"x{n + 1}", f"new{n}", path=path),
        ]
    old, new = ([f"{age}{n}" for n in range(count)] for age in ("old", "new"))
    return archive(nodes, ["x0", *old], [*new, f"x{count}"])


def tangle(random):
    """Nodes that take any earlier values, in modules that come and go."""
    names, nodes, path = [f"in{n}" for n in range(random.randint(1, 8))], [], []
    inputs = list(names)
    for n in range(random.randint(5, 50)):
        if random.random() < 0.3:
            path = [*path[: random.randint(0, 2)], f"part.{n}"][: random.randint(0, 3)]
        near = names[-random.choice([3, 8, 99]) :]
        nodes.append(step(f"v{n}", *random.choices(near, k=random.randint(1, 4)), path=path))
        names.append(f"v{n}")
    return archive(nodes, inputs, random.choices(names, k=random.randint(1, 7)))
