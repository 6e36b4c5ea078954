"""Fuzz the parsers with atheris, each in a process with a cap on memory. It needs no torch.

    python fuzz/run.py                      # all six, ten CPU minutes each
    python fuzz/run.py guard --seconds 60

The inputs that a run keeps, its log and any input that fails go under build/fuzz.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import resource
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAMES = ("zip", "pickle", "size", "guard", "tree", "upgrade")


def fuzz(name: str, options: argparse.Namespace) -> None:
    """Run one target in this process, which libFuzzer ends."""
    import atheris

    with atheris.instrument_imports(include=["pt2kit"]):
        import targets

        import pt2kit.versions.upgrade.steps  # noqa: F401
    from mutate import mutate_json
    from seeds import LONGEST, seeds

    folder = options.out / name
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    if not any(corpus.iterdir()):
        for index, seed in enumerate(seeds(name, sorted(options.archives.rglob("*.pt2")))):
            (corpus / f"seed-{index}").write_bytes(seed)

    def mutate(data: bytes, longest: int, seed: int) -> bytes:
        text = mutate_json(data, random.Random(seed)) if seed % 5 else None
        return atheris.Mutate(data, longest) if text is None else text.encode()[:longest]

    warnings.simplefilter("ignore")
    # libFuzzer only samples its memory. This also fails one huge request that is never touched.
    resource.setrlimit(resource.RLIMIT_DATA, (options.memory << 21,) * 2)
    flags = {
        "rss_limit_mb": options.memory,
        "max_len": LONGEST[name],
        "timeout": 60,
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    argv = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    extra = {"custom_mutator": mutate} if name in ("tree", "upgrade") else {}
    atheris.Setup(argv, partial(targets.run, name), **extra)
    # CPU time, so that a busy machine does not shorten the run. libFuzzer ends well on SIGUSR1.
    signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
    signal.setitimer(signal.ITIMER_PROF, options.seconds)
    atheris.Fuzz()


def supervise(options: argparse.Namespace, name: str) -> bool:
    (options.out / name).mkdir(parents=True, exist_ok=True)
    log = options.out / name / "log"
    with log.open("wb") as out:
        command = [sys.executable, *sys.argv, "--child", name]
        child = subprocess.Popen(command, stdout=out, stderr=out)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    text = log.read_text(errors="replace")
    done = re.search(r"number_of_executed_units: +(\d+)", text)
    peak = re.search(r"peak_rss_mb: +(\d+)", text)
    if child.returncode or not done or not peak:
        print(f"{name}: FAILED, see {log}", flush=True)
        return False
    times = f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    print(f"{name}: clean, {int(done[1]):,} executions in {times}, {peak[1]} MB", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU for each target")
    parser.add_argument("--memory", type=int, default=512, help="MB for each target")
    parser.add_argument("--jobs", type=int, default=1, help="targets to run at once")
    parser.add_argument("--archives", type=Path, default=ROOT / "tests", help="has .pt2 seeds")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "fuzz")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(NAMES):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    if options.child:
        fuzz(options.child, options)
    with ThreadPoolExecutor(options.jobs) as pool:
        return 0 if all([*pool.map(partial(supervise, options), options.targets or NAMES)]) else 1


if __name__ == "__main__":
    sys.exit(main())
