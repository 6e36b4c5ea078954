"""Models that the ranks shard. Each is the same in every process."""

import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

X = torch.linspace(-1, 1, 24).view(3, 8)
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
