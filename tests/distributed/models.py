"""Models that the ranks shard. Each is the same in every process."""

import math

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

X = torch.linspace(-1, 1, 24).view(3, 8)
ONES = torch.ones(4)
IDS = torch.arange(13)[None]


class Block(torch.nn.Module):
    """With state, and weights that no generator made."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
        self.register_buffer("calls", torch.zeros(()))
        for weight in self.parameters():
            weight.data.copy_((torch.arange(weight.numel()) * 7 % 11 - 5).view_as(weight) / 8)

    def forward(self, x):
        self.calls.add_(1)
        return self.down(self.up(x).relu()) * self.calls


def sharded_block(mesh):
    return parallelize_module(Block(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class Scaled(torch.nn.Module):
    """With a sharded, a replicated and a plain weight. Only rank 1's shard has `shard`."""

    def __init__(self, mesh, shard=1.0, scale=1.0, plain=1.0, then=torch.relu):
        super().__init__()
        rows = torch.full((2, 4), shard if mesh.get_rank() == 1 else 1.0)
        self.weight = torch.nn.Parameter(DTensor.from_local(rows, mesh, [Shard(0)]))
        self.scale = torch.nn.Parameter(DTensor.from_local(ONES * scale, mesh, [Replicate()]))
        self.plain = torch.nn.Parameter(ONES * plain)
        self.then = then

    def forward(self, x):
        return self.then((self.weight * self.scale).full_tensor() @ x) + self.plain


class Holder(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, x):
        return x * self.weight.to_local()


def numbered(*shape):
    return torch.arange(float(math.prod(shape))).view(shape)


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 2048}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=3, use_cache=False)
    return transformers.LlamaForCausalLM(config).eval()


def sharded_llama(model, mesh):
    gathered = ColwiseParallel(output_layouts=Replicate())
    plan = {"model.embed_tokens": gathered, "lm_head": gathered}
    for name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
        plan[f"model.layers.*.{'self_attn' if name[1] == '_' else 'mlp'}.{name}"] = (
            ColwiseParallel()
        )
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    return parallelize_module(model, mesh, plan)
