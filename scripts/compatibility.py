"""Print the writer-by-reader table of docs/compatibility.md, using real torch releases.

Each PYTHON has one torch release, and needs no pt2kit. Every program of the corpus is converted
for that release and run by its own ``torch.export.load``. The exit status is 1 if a converted
program fails.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import pt2kit
from pt2kit.errors import Pt2Warning, UnsupportedError
from pt2kit.versions.releases import nearest_release

RUNNER = Path(__file__).with_name("stock_reader.py")
CORPUS = Path(__file__).parents[1] / "tests/versions/corpus/archives.tar.xz"


def archives(corpus: Path, writers: list[str] | None) -> dict[str, list[Path]]:
    folders = {nearest_release(path.name): path for path in corpus.iterdir()}
    return {
        release.name: sorted(folders[release].glob("*.pt2"))
        for release in sorted(folders, key=lambda release: release.number)
        if not writers or release.name in writers
    }


def release_of(python: str) -> str:
    probe = [python, "-c", "import torch; print(torch.__version__)"]
    return nearest_release(subprocess.check_output(probe, text=True).strip()).name


def measure(
    rows: dict[str, list[Path]], command: list[str], reader: str, is_stock: bool
) -> dict[str, Counter[str]]:
    """How many of each writer's programs were right, refused and failed."""
    counts = {writer: Counter[str]() for writer in rows}
    writers, jobs = [], []
    with tempfile.TemporaryDirectory() as folder:
        for writer, source in ((name, path) for name in rows for path in rows[name]):
            programs = json.loads(source.with_suffix(".json").read_bytes())["programs"]
            file = source if is_stock else Path(folder, f"{writer}_{source.name}")
            try:
                if not is_stock:
                    pt2kit.convert(source, file, target=reader)
            except (UnsupportedError, Pt2Warning) as error:
                counts[writer]["refused"] += len(programs)
                print(f"{writer}/{source.stem} for {reader}: refused: {error}", file=sys.stderr)
            else:
                writers += [writer] * len(programs)
                jobs += [(str(source), entry["model"], str(file)) for entry in programs]
        errors = subprocess.check_output(command, input=json.dumps(jobs), text=True).splitlines()
    for writer, (source, *_), error in zip(writers, jobs, map(json.loads, errors), strict=True):
        counts[writer]["failed" if error else "right"] += 1
        if error and not is_stock:
            print(f"{writer}/{Path(source).stem} in {reader}: FAILED: {error}", file=sys.stderr)
    return counts


def table_row(title: str, counts: list[Counter[str]], is_stock: bool) -> str:
    cells = (
        f"{count['right']} ({count['failed']} failed)"
        if count["failed"] and not is_stock
        else str(count["right"])
        for count in counts
    )
    return f"| {title} | {counts[0].total()} | {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON")
    parser.add_argument("--writers", nargs="+", help="only archives of these releases")
    parser.add_argument("--stock", action="store_true", help="read the archives unconverted")
    parser.add_argument("--quick", action="store_true", help="no fresh process for each program")
    options = parser.parse_args()
    warnings.simplefilter("error", Pt2Warning)  # A program that is warned of counts as refused.
    columns = {}
    with tempfile.TemporaryDirectory() as corpus:
        shutil.unpack_archive(CORPUS, corpus)
        rows = archives(Path(corpus), options.writers)
        for python in options.pythons:
            reader, command = (
                release_of(python),
                [python, str(RUNNER), *["--quick"] * options.quick],
            )
            columns[reader] = measure(rows, command, reader, options.stock)
    print(f"| Writer | Programs | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    for writer in rows:
        print(table_row(writer, [column[writer] for column in columns.values()], options.stock))
    totals = [sum(column.values(), Counter[str]()) for column in columns.values()]
    print(table_row("All", totals, options.stock))
    return int(not options.stock and any(total["failed"] for total in totals))


if __name__ == "__main__":
    sys.exit(main())
