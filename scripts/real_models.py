"""Carry MiniLM and ResNet-50 between torch releases, and compare them with the eager models.

    python scripts/real_models.py WRITER_PYTHON READER_PYTHON

The writer (say torch 2.4, with transformers) exports and saves with its own torch, and pt2kit
loads that here. Then this torch exports, pt2kit saves for the reader (say torch 2.7), and the
reader's own torch loads it. Each program runs on other sizes than it was exported with.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

MODELS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "ResNet-50": "microsoft/resnet-50"}


class LastHiddenState(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, return_dict=False)[0]


def write(name: str, file: str, save: Callable[..., None]) -> None:
    """Save the program, and beside it an input with the eager model's output."""
    import transformers

    torch.manual_seed(0)
    module = LastHiddenState(transformers.AutoModel.from_pretrained(MODELS[name])).eval()
    dims = {0: torch.export.Dim("batch", max=64)}
    if name == "MiniLM":
        sample, trial = torch.randint(5, 1000, (2, 8)), torch.randint(5, 1000, (3, 13))
        dims[1] = torch.export.Dim("length", max=500)
    else:
        sample, trial = torch.randn(2, 3, 224, 224), torch.randn(3, 3, 224, 224)
    save(torch.export.export(module, (sample,), dynamic_shapes=(dims,)), file)
    with torch.no_grad():
        torch.save((trial, module(trial), str(torch.__version__)), f"{file}.expected")


def read(name: str, file: str, load: Callable[..., torch.export.ExportedProgram]) -> None:
    trial, expected, writer = torch.load(f"{file}.expected", weights_only=True)
    with torch.no_grad():
        result = load(file).module()(trial)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    difference = (result - expected).abs().max()
    print(f"{name}: {writer} to {torch.__version__}, largest difference {difference:.1e}")


def main(writer: str, reader: str) -> None:
    import pt2kit

    probe = [reader, "-c", "import torch; print(torch.__version__)"]
    target = subprocess.check_output(probe, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "model.pt2"))
        for name in MODELS:
            subprocess.run([writer, __file__, "--write", name, file], check=True)
            read(name, file, pt2kit.load)
            write(name, file, lambda program, f: pt2kit.save(program, f, target=target))
            subprocess.run([reader, __file__, "--read", name, file], check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["--write", name, file]:
            write(name, file, torch.export.save)
        case ["--read", name, file]:
            read(name, file, torch.export.load)
        case [writer, reader]:
            main(writer, reader)
        case _:
            sys.exit(__doc__)
