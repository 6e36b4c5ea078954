"""Fuzz the C++ readers of archives, plans and safetensors. It needs clang and torch.

    python fuzz/plan.py --seconds 600

The inputs that a run keeps, and any input that fails, go under build/fuzz/plan.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

import pt2kit

ROOT = Path(__file__).resolve().parent.parent
SOURCES = Path(pt2kit.__file__).parent / "cpp"
LONGEST = 16 << 10


def seeds() -> Iterator[bytes]:
    """The small archives of the corpus's newest release and of the frozen ones, and their plans."""
    files = [path.read_bytes() for path in sorted((ROOT / "tests" / "frozen").rglob("*.pt2"))]
    with tarfile.open(ROOT / "tests" / "versions" / "corpus" / "archives.tar.xz") as corpus:
        chosen = [one for one in corpus if "2.13." in one.name and one.name.endswith(".pt2")]
        files += [corpus.extractfile(one).read() for one in chosen]
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], "more": [None, {"a": 1.5}]}
    header = {"__metadata__": {"a": "b"}, 'é\n"\U0001f600': entry, "bias": entry}
    yield from (json.dumps(header, indent=indent).encode() + bytes(8) for indent in (None, 1))
    for data in files:
        with contextlib.suppress(pt2kit.Pt2Error), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pt2kit.convert(io.BytesIO(data), planned := io.BytesIO(), strip=True, cpp=True)
            with pt2kit.open(io.BytesIO(planned.getvalue())) as archive:
                yield from (planned.getvalue(), archive.read("pt2kit/plan.msgpack"))
            yield from repacked(planned.getvalue())


def repacked(data: bytes) -> Iterator[bytes]:
    """As a desktop's tool might leave it. Without its padding, more changes land in a header."""
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        members = {name.replace("/", "\\"): source.read(name) for name in source.namelist()}
    root = next(iter(members)).partition("\\")[0]
    members |= {f"{root}/": b"", f"__MACOSX/._{root}": b"0", f"./{root}//extra/é": b"text"}
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            with archive.open(name, "w", force_zip64=len(data) % 2 == 0) as member:
                member.write(content)
    yield out.getvalue()


def build(program: Path) -> None:
    home = Path(torch.__file__).parent
    units = [path for path in SOURCES.glob("src/*.cpp") if path.stem not in ("python", "kernels")]
    text = "".join(f'#include "{path}"\n' for path in (*sorted(units), ROOT / "fuzz" / "plan.cpp"))
    compiler, kernels = ["clang++", "-std=c++20"], program.with_name("kernels.o")
    # No program is run, so the kernels need neither speed nor a sanitiser.
    source = SOURCES / "src" / "kernels.cpp"
    subprocess.run([*compiler, "-c", source, "-o", kernels], check=True)
    command = [*compiler, "-O1", "-gline-tables-only", kernels, "-x", "c++", "-", "-o", program]
    command += ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=undefined"]
    command += ["-fno-sanitize=vptr", f"-I{SOURCES}/include", f"-I{SOURCES}/src"]
    command += [f"-isystem{home}/include", f"-isystem{home}/include/torch/csrc/api/include"]
    command += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    subprocess.run([*command, "-ltorch_cpu", "-lc10"], input=text, text=True, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=int, default=600, help="of wall time")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "fuzz" / "plan")
    options = parser.parse_args()
    (corpus := options.out / "corpus").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seed for seed in seeds() if len(seed) <= LONGEST):
        (corpus / f"seed-{index}").write_bytes(seed)
    build(program := options.out / "fuzz")
    flags = {
        "max_total_time": options.seconds,
        "max_len": LONGEST,
        "timeout": 10,
        "malloc_limit_mb": 256,
        "rss_limit_mb": 2048,
        "close_fd_mask": 2,  # The warnings of a stale fast plan. Reports still show.
        "artifact_prefix": f"{options.out}/",
        "print_final_stats": 1,
    }
    # libtorch is not built with the sanitizer, so its containers cannot be followed.
    environment = os.environ | {"ASAN_OPTIONS": "detect_container_overflow=0"}
    command = [program, corpus, *(f"-{flag}={value}" for flag, value in flags.items())]
    child = subprocess.Popen(command, env=environment)
    _, status, usage = os.wait4(child.pid, 0)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU")
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
