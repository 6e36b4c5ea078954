"""Draw the manual's pictures again: ``python docs/images/make.py``.

It needs transformers, selenium and Chromium, and downloads distilgpt2 and MiniLM.
"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

import pt2kit

HERE = Path(__file__).resolve().parent
sys.path += [str(HERE.parents[1] / folder) for folder in ("benchmarks", "tests/tools/draw")]
ARCHIVE = "distilgpt2.pt2"


class Named(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        output = self.model(input_ids, attention_mask=attention_mask, use_cache=False)
        return {"logits": output.logits}


def write_archive():
    from models import distilgpt2

    module, args, (shapes,) = distilgpt2()
    program = torch.export.export(Named(module.model), args, dynamic_shapes=shapes)
    extra_files = {"config.json": module.model.config.to_json_string()}
    pt2kit.save(program, ARCHIVE, extra_files=extra_files, strip=True)


def run(*args):
    environment = {**os.environ, "FORCE_COLOR": "1", "NO_COLOR": ""}
    return subprocess.check_output([sys.executable, "-m", "pt2kit", *args], env=environment)


def draw_summary():
    console = Console(record=True, width=92, file=io.StringIO())
    console.print(Text.from_ansi(run("inspect", ARCHIVE).decode()))
    svg = console.export_svg(title=f"pt2kit inspect {ARCHIVE}", theme=MONOKAI)
    # Without its web fonts, the picture fetches nothing.
    (HERE / "inspect.svg").write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL))


def draw_graph():
    from browser import chromium

    run("graph", ARCHIVE, "-o", "graph.html")
    with chromium() as page:
        page.get(Path("graph.html").resolve().as_uri())
        page.save_screenshot(HERE / "graph.png")


def draw_comparison():
    from browser import chromium
    from models import minilm

    module, args, shapes = minilm()
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    pt2kit.save(program, "minilm.pt2")
    module.model.encoder.layer[3].intermediate.dense.weight.data[7, 7] += 0.1
    pt2kit.save(program, "tuned.pt2")
    pt2kit.compare("minilm.pt2", "tuned.pt2", page="comparison.html")
    with chromium() as page:
        page.get(Path("comparison.html").resolve().as_uri())
        layers = "groups.find((group) => group.kind === 'layers')"
        page.execute_script(f"toggle({layers}); select(root); scrollToPart(0.35)")
        page.save_screenshot(HERE / "comparison.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_archive()
        draw_summary()
        draw_graph()
        draw_comparison()
        os.chdir(HERE)
