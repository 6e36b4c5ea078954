"""Print the writer-by-reader table of docs/compatibility.md, using real torch releases.

    python scripts/compatibility.py CORPUS PYTHON [PYTHON ...] [--writers 2.13 ...] [--stock]

CORPUS holds ``cases.py`` and ``archives/``. Each PYTHON has one torch release, and needs no
pt2kit. Every program is converted for that release and run by its own ``torch.export.load``,
in a process that has loaded nothing else. The exit status is 1 if a converted program fails.
"""

from __future__ import annotations

import argparse
import collections
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pt2kit
from pt2kit.errors import UnsupportedError
from pt2kit.versions import nearest_release

RUNNER = Path(__file__).with_name("stock_reader.py")


def archives(corpus: Path, writers: list[str] | None) -> dict[str, list[Path]]:
    folders = {nearest_release(path.name): path for path in (corpus / "archives").iterdir()}
    return {
        release.name: sorted(folders[release].glob("*.pt2"))
        for release in sorted(folders, key=lambda release: release.number)
        if not writers or release.name in writers
    }


def release_of(python: str) -> str:
    probe = [python, "-c", "import torch; print(torch.__version__)"]
    return nearest_release(subprocess.check_output(probe, text=True).strip()).name


def measure(
    corpus: Path, rows: dict[str, list[Path]], python: str, reader: str, is_stock: bool
) -> dict[str, collections.Counter[str]]:
    """How many of each writer's programs were right, refused and failed."""
    counts = {writer: collections.Counter[str]() for writer in rows}
    jobs = []
    with tempfile.TemporaryDirectory() as folder:
        for writer, source in ((name, path) for name in rows for path in rows[name]):
            programs = json.loads(source.with_suffix(".json").read_bytes())["programs"]
            file = source if is_stock else Path(folder, f"{writer}_{source.name}")
            try:
                if not is_stock:
                    pt2kit.convert(source, file, target=reader)
            except UnsupportedError as error:
                counts[writer]["refused"] += len(programs)
                print(f"{writer}/{source.stem} for {reader}: refused: {error}", file=sys.stderr)
            else:
                jobs += [(writer, str(source), entry["model"], str(file)) for entry in programs]
        command = [python, str(RUNNER), str(corpus)]
        errors = subprocess.check_output(command, input=json.dumps(jobs), text=True).splitlines()
    for (writer, source, *_), error in zip(jobs, map(json.loads, errors), strict=True):
        counts[writer]["failed" if error else "right"] += 1
        if error and not is_stock:
            print(f"{writer}/{Path(source).stem} in {reader}: FAILED: {error}", file=sys.stderr)
    return counts


def cell(count: collections.Counter[str], is_stock: bool) -> str:
    failed = f" ({count['failed']} failed)" if count["failed"] and not is_stock else ""
    return f"{count['right']}{failed}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("pythons", nargs="+", metavar="python")
    parser.add_argument("--writers", nargs="+", help="only archives of these releases")
    parser.add_argument("--stock", action="store_true", help="read the archives unconverted")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows, columns = archives(options.corpus, options.writers), {}
    for python in options.pythons:
        reader = release_of(python)
        columns[reader] = measure(options.corpus, rows, python, reader, options.stock)
    print(f"| Writer | Programs | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    failures = 0
    for writer in rows:
        counts = [column[writer] for column in columns.values()]
        cells = " | ".join(cell(count, options.stock) for count in counts)
        print(f"| {writer} | {counts[0].total()} | {cells} |")
        failures += sum(count["failed"] for count in counts)
    return int(failures > 0 and not options.stock)


if __name__ == "__main__":
    sys.exit(main())
