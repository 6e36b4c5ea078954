"""Small models, and edits of exported programs."""

import copy
import io

import torch
from support import saved
from torch import nn
from torch.export import Dim

import pt2kit

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)
        self.drop, self.act = nn.Dropout(), nn.GELU()

    def forward(self, x):
        q, k, v = (part.unsqueeze(1) for part in self.qkv(x).chunk(3, -1))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return self.norm(x + self.drop(self.act(self.out(mixed))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block(), Block()), nn.Linear(16, 5)

    def forward(self, x):
        return {"logits": self.head(self.blocks(x))}


def net():
    torch.manual_seed(0)
    return Net().eval()


def sample(length=6, seed=1):
    return torch.randn(2, length, 16, generator=torch.Generator().manual_seed(seed))


def exported(model=None):
    shapes = ({1: Dim("seq", min=2, max=32)},)
    return torch.export.export(model or net(), (sample(),), dynamic_shapes=shapes)


def file_of(program, **options):
    return io.BytesIO(saved(program, **options))


def with_weight_changed(name, amount=0.5):
    model = net()
    with torch.no_grad():
        model.get_parameter(name).view(-1)[3] += amount
    return exported(model)


def node_of(program, target, module):
    def is_wanted(node):
        return node.target == target and [*node.meta["nn_module_stack"].values()][-1][0] == module

    return next(filter(is_wanted, program.graph.nodes))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))


class Fill(nn.Module):
    """Its output says nothing of what it writes."""

    def __init__(self, cache):
        super().__init__()
        self.cache = cache

    def forward(self, x):
        self.cache.total.add_(self.cache.project(x))
        return x * 2


class Read(Fill):
    def forward(self, x):
        return self.cache.total * x


def stateful(change=0.0):
    torch.manual_seed(0)
    cache = Cache().requires_grad_(False)
    cache.project.bias += change
    modules = {"fill": Fill(cache), "read": Read(cache), "other": nn.Tanh()}
    return {name: torch.export.export(m, (torch.ones(3),)) for name, m in modules.items()}


def conversation():
    x = torch.arange(3.0)
    models = "fill", "other", "read", "fill", "read"
    return [pt2kit.Example((copy.copy(x) + n,), model=name) for n, name in enumerate(models)]
