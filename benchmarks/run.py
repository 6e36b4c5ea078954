"""Time pt2kit beside stock torch, interleaved, and print the ratios.

python benchmarks/run.py [SUITE...]
"""

from __future__ import annotations

import argparse
import compileall
import os
import tempfile
from pathlib import Path

import torch
from cache import cache
from chart import chart
from command import command
from compiled import compiled
from cpp import cpp
from graphs import first_answer, graph, scaling
from pretrained import pretrained, sharing
from remote import remote
from tools import tools
from weights import disk, weights

import pt2kit

SUITES = {
    suite.__name__: suite
    for suite in (
        *(graph, first_answer, weights, disk, scaling, tools, pretrained),
        *(sharing, compiled, cpp, command, remote, cache),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where the files go; it should be on a real disk")
    parser.add_argument("--chart", type=Path, help="draw the graph suite as an SVG file")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {min(unknown)}")
    compileall.compile_dir(Path(pt2kit.__file__).parent, quiet=1)  # As an installation does.
    # Some installers compile nothing, and torch's lazy imports would then count against it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, wall time")
    for name in options.suites or SUITES:
        rows = []
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for row in SUITES[name](Path(folder).resolve(), options.repeats):
                print(row, flush=True)
                rows.append(row)
        if name == "graph" and options.chart:
            timed = [row for row in rows if row.unit == "ms"]
            options.chart.write_text(chart(timed, f"Times faster than torch {torch.__version__}"))


if __name__ == "__main__":
    main()
