"""What a build needs of a machine, and whether this one has it. No compiler is asked."""

from __future__ import annotations

import platform
import re
import sys
from typing import Final

import torch
from msgspec.structs import replace

from pt2kit.archive.builds.build import Build, Origin
from pt2kit.errors import quote
from pt2kit.versions.releases import is_same_release

_LEVELS: Final = (
    "",
    "pni ssse3 sse4_1 sse4_2 popcnt cx16",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
)
#: The features, as Linux names them, that a compiler may use without being told to.
_USED_BY_COMPILERS: Final = re.compile(
    "|".join(_LEVELS[1:]).replace(" ", "|")
    + r"|avx.*|amx.*|apx.*|gfni|sse4a|fma4|xop|tbm"
    + r"|asimd.*|sve.*|sme(?!p).*|atomics|fphp|bf16|i8mm|i?lrcpc|fcma|frint|sha3|vx.*"
)
#: The words of torch's ``AOTI_CPU_ISA`` that are not the name of one feature.
_VECTOR_WORDS: Final = {
    "AVX512": "avx512f avx512dq avx512vl avx512bw fma",
    "AVX2": "avx2 fma f16c",
    "VNNI": "avx512_vnni",
    "NEON": "asimd",
    "SVE128": "sve",
    "SVE256": "sve",
    **dict.fromkeys(("INVALID_VEC_ISA", "DEFAULT", "VSX", "ZVECTOR"), ""),
}
_MACHINES: Final = {"amd64": "x86_64", "arm64": "aarch64"}


def record_host(build: Build) -> None:
    """Complete the origin of a build that this process has just been handed by the compiler."""
    origin = build.origin
    build.origin = origin = replace(
        origin,
        platform=origin.platform or sys.platform,
        machine=origin.machine or platform.machine(),
        torch_version=str(torch.__version__),
    )
    flags = build.code.machine_flags if build.code else []
    chosen = [flag for flag in flags if flag.startswith(("-march=", "-mcpu="))]
    if level := re.fullmatch(r"-march=x86-64(?:-v([234]))?", chosen[-1] if chosen else ""):
        origin.cpu_features = sorted(" ".join(_LEVELS[: int(level[1] or 1)]).split())
    elif _other_system(origin) is None:
        origin.cpu_features = sorted(filter(_USED_BY_COMPILERS.fullmatch, cpu_features() or ()))


def misfit(build: Build, device_index: int) -> str | None:
    """Why the build cannot run here, as the end of a sentence about it. None if it can."""
    origin = build.origin
    if reason := _other_system(origin):
        return reason
    if origin.torch_version and not is_same_release(origin.torch_version, torch.__version__):
        return (
            f"was compiled by torch {quote(origin.torch_version)}, and this is {torch.__version__}"
        )
    if lacking := _lacking_features(origin):
        return f"needs CPU features that this machine lacks: {quote(lacking, 400)}"
    return None if origin.device in ("", "cpu") else _other_accelerator(build, device_index)


def cpu_features() -> set[str] | None:
    """None where the system does not list them."""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip().lower() in ("flags", "features"):
                    return set(value.split())
    except OSError:
        pass
    return None


def _other_system(origin: Origin) -> str | None:
    here = sys.platform, platform.machine()
    theirs = origin.platform or here[0], origin.machine or here[1]
    if (theirs[0], _machine(theirs[1])) == (here[0], _machine(here[1])):
        return None
    return f"was compiled for {quote(' '.join(theirs))}, and this is {' '.join(here)}"


def _machine(name: str) -> str:
    return _MACHINES.get(name.lower(), name.lower())


def _lacking_features(origin: Origin) -> list[str]:
    needed, present = set(origin.cpu_features), cpu_features()
    if present is None:
        # torch itself tells only its own level.
        needed = {"AVX512", "AVX2"}.intersection(origin.vector_isa.split())
        level = torch.backends.cpu.get_cpu_capability()
        return sorted(needed - {level, "AVX2" if level == "AVX512" else level})
    for word in origin.vector_isa.upper().split():
        needed.update(_VECTOR_WORDS.get(word, word.lower()).split())
    return sorted(needed - present)


def _other_accelerator(build: Build, device_index: int) -> str | None:
    kind, wanted = build.origin.device, build.origin.compute_capability
    backend = getattr(torch, kind, None) if kind in ("cuda", "xpu", "mps", "mtia") else None
    if backend is None or not backend.is_available():
        return f"was compiled for the device {quote(kind)}, which is not available"
    if device_index >= backend.device_count():
        return f"cannot go to {kind}:{device_index}, as there is no such device"
    is_portable = any(name.endswith(".fatbin") for name in build.files)
    if kind != "cuda" or not wanted or is_portable:
        return None
    gpu = backend.get_device_properties(None if device_index < 0 else device_index)
    found = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"{gpu.major}{gpu.minor}"
    if found != wanted:
        return f"was compiled for compute capability {quote(wanted)}, and this GPU has {found}"
    return None
