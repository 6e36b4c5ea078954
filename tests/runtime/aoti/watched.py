"""A model that shows which memory its code reads, and has a weight that the compiler copies."""

import torch
from compiled_models import QUICK, kept, stock_compile
from support import TORCH

import pt2kit

#: The tensors that the last call of `look` was given, as a captured CUDA graph would keep them.
SEEN = []
X = torch.linspace(-1, 1, 48).view(3, 16)
PICKLED = {"aot_inductor.package_constants_in_so": False} | (
    {"aot_inductor.package_constants_on_disk_format": "pickle_weights"}
    if TORCH > (2, 9)
    else {"aot_inductor.package_constants_on_disk": True}
)


@torch.library.custom_op("pt2kit_watched::look", mutates_args=())
def look(weight: torch.Tensor, buffer: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    SEEN[:] = [tensor.detach() for tensor in (weight, buffer, copy)]
    return weight[0] + buffer + copy


look.register_fake(lambda weight, buffer, copy: torch.empty_like(buffer))


class Watched(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layer, self.unused = torch.nn.Linear(16, 16), torch.nn.Linear(2, 2)
        self.row = torch.nn.Parameter(self.layer.weight.data[3])
        self.register_buffer("shift", torch.randn(16))
        self.inner = torch.nn.Module()
        self.inner.register_buffer("table", torch.randn(16))
        self.requires_grad_(False)

    def forward(self, x):
        # "cpu:0" stands for a GPU, where this is spelled ``table.to(x.device)``.
        table = torch.ops.prims.device_put.default(self.inner.table, torch.device("cpu", 0))
        y = self.layer(x) * self.row + look(self.layer.weight, self.shift, table)
        return y, table.sin()


def export_watched():
    return torch.export.export(Watched(), (X,))


@kept
def pickled_package(path):
    """Ours, with torch's option for pickled weights."""
    options = {"package_path": path, "inductor_configs": QUICK | PICKLED}
    pt2kit.aoti_compile_and_package(export_watched(), **options)


@kept
def inside_package(path):
    """Stock's default: no program, and the weights inside the library."""
    from torch._inductor.package import package_aoti

    package_aoti(path, stock_compile(export_watched()))
