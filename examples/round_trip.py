"""Export a small model, save it, load it in two ways and compare the answers."""

import tempfile
from pathlib import Path

import torch

import pt2kit

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)).eval()
batch = torch.export.Dim("batch", max=1024)
program = torch.export.export(model, (torch.randn(8, 16),), dynamic_shapes=({0: batch},))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "model.pt2"
    pt2kit.save(program, path)
    print(f"Saved {path.stat().st_size} bytes")
    modules = {
        "pt2kit.load": pt2kit.load(path).module(),
        "pt2kit.load_module": pt2kit.load_module(path),
        "torch.export.load": torch.export.load(path).module(),
    }

x = torch.randn(100, 16)
for name, module in modules.items():
    torch.testing.assert_close(module(x), model(x))
    print(f"{name} matches the model on a batch of {len(x)}")
