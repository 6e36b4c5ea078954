"""Timing and memory, in this process and in fresh ones. Memory figures need Linux."""

from __future__ import annotations

import dataclasses
import gc
import json
import mmap
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MIB = 1 << 20
PROBE = Path(__file__).with_name("probe.py")


@dataclasses.dataclass
class Row:
    """One comparison. `ours` and `peer` are in `unit`."""

    name: str
    ours: float
    peer: float
    peer_name: str = "stock"
    unit: str = "ms"

    def __str__(self) -> str:
        better, worse = ("faster", "slower") if self.unit == "ms" else ("less", "more")
        low, high = sorted((self.ours, self.peer))
        ratio = (
            f"{high / low:.2f}x {better if self.ours <= self.peer else worse}" if low > 0 else ""
        )
        return (
            f"{self.name:<52} {self.ours:>9.1f} {self.unit:<4}"
            f"{self.peer_name:>12} {self.peer:>9.1f} {self.unit:<4} {ratio}"
        )


def milliseconds(call: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = call()  # Kept, so that freeing it is not timed.
    elapsed = time.perf_counter() - start
    del result
    return elapsed * 1000


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    repeats: int,
    before: Callable[[], object] = lambda: None,
    pick: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each call's time. They take turns, after one round that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            before()
            times[name].append(milliseconds(call))
    return {name: pick(values[1:]) for name, values in times.items()}


def best_of_seven(
    calls: Mapping[str, Callable[[], object]], before: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """For calls that fill a gigabyte of memory or of the page cache.

    A virtual machine gives free pages back to its host, and the first touch of one then costs
    several times as much. So the pages that a call will get are touched and freed just before it.
    """

    def prepare() -> None:
        before()
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        mmap.mmap(-1, 3072 * MIB, flags=flags).close()

    return interleaved(calls, 7, prepare, min)


def probe(*args: object) -> dict[str, Any]:
    """What a function of ``probe.py`` measures in a fresh process."""
    command = [sys.executable, str(PROBE), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def interleaved_probes(
    probes: Mapping[str, tuple[object, ...]], repeats: int
) -> dict[str, dict[str, float]]:
    rounds = [{name: probe(*args) for name, args in probes.items()} for _ in range(repeats)]
    return {
        name: {key: statistics.median(r[name][key] for r in rounds) for key in rounds[0][name]}
        for name in probes
    }


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def cost_of(call: Callable[[], object]) -> dict[str, float]:
    """Its time, the resident memory that it added at its peak, and the private memory it kept."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident, private = status_mib("VmRSS"), status_mib("RssAnon")
    kept = []
    elapsed = milliseconds(lambda: kept.append(call()))
    return {
        "ms": elapsed,
        "peak": status_mib("VmHWM") - resident,
        "private": status_mib("RssAnon") - private,
    }
