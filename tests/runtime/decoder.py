"""A small decoder whose two programs share a cache, as a buffer, a constant and a view."""

import warnings

import torch
from compiled_models import QUICK, kept
from torch.export import Dim

import pt2kit

WIDTH, CONTEXT = 16, 24


class Cache:
    """No module, like transformers' static cache, so the graph gets its tensor as a constant."""

    def __init__(self, rows):
        self.rows = rows


class Decoder(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.embed, self.mix = torch.nn.Embedding(10, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.head, self.unused = torch.nn.Linear(WIDTH, 10, bias=False), torch.nn.Linear(2, 2)
        self.head.weight, self.drop = self.embed.weight, torch.nn.Dropout()
        for weight in self.parameters():
            weight.data = torch.randn(weight.shape, generator=generator) / 3
        self.register_buffer("cache", torch.full((CONTEXT, WIDTH), 0.125), persistent=False)
        self.register_buffer("first_row", self.cache[0], persistent=False)
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))
        self.held = Cache(self.cache)
        self.eval()

    def forward(self, tokens, scale):
        x = self.drop(self.mix(self.embed(tokens))) * scale
        places = torch.arange(tokens.shape[0]) + self.position
        self.held.rows.index_copy_(0, places, x)
        self.position.add_(tokens.shape[0])
        attention = (x[-1] @ self.held.rows.T).softmax(-1)
        return self.head(attention @ self.held.rows + x[-1])


@torch.no_grad()
def programs_of(net):
    def export(count, shapes):
        args = torch.ones(count, dtype=torch.int64), torch.ones(WIDTH)
        return torch.export.export(net, args, dynamic_shapes=shapes)

    shapes = {"tokens": {0: Dim("length", max=12)}, "scale": None}
    return {"prefill": export(4, shapes), "decode": export(1, None)}


@torch.no_grad()
def generate(modules, prompt, count=6, scale=None):
    """The logits of each step."""
    scale = torch.ones(WIDTH) if scale is None else scale
    steps = [modules["prefill"](torch.tensor(prompt), scale)]
    while len(steps) < count:
        steps.append(modules["decode"](steps[-1].argmax()[None], scale))
    return torch.stack(steps)


def serve(modules):
    """For a worker, whose exit code tells."""
    want = generate(dict.fromkeys(modules, Decoder()), [1, 2, 3])
    torch.testing.assert_close(generate(modules, [1, 2, 3]), want)


def _compile(path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The models .* share state")
        programs = programs_of(Decoder())
        pt2kit.aoti_compile_and_package(
            programs, package_path=path, inductor_configs=QUICK, **options
        )


@kept
def package(path):
    _compile(path)


@kept
def shared_package(path):
    _compile(path, share_weights=True)
