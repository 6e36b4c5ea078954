"""What a build needs of a machine, and whether this one has it. No compiler is asked."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Final

import torch
from msgspec.structs import replace

from pt2kit.archive.builds.build import Build, CheckedBuild, Origin
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.objects.devices import CPU
from pt2kit.objects.loading import Loading, RunnerOptions
from pt2kit.runtime.aoti.cache import COMPILE_HERE
from pt2kit.schema.dtypes import device_text
from pt2kit.schema.program import Device, TensorMeta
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
_OR_TRY: Final = Remedy(
    "{} To try it here, at the risk of a crash, pass {ignore_machine}.",
    COMPILE_HERE,
    ignore_machine=True,
)
_EMBEDDED_KERNEL: Final = rb"loadKernel\(__\w"
_FATBIN_HEADER: Final = rb"\x50\xed\x55\xba\x01\x00\x10\x00"
_HIP_BUNDLE: Final = rb"__CLANG_OFFLOAD_BUNDLE__|CCOB"
#: From here on, Triton compiles for one architecture alone, such as ``sm_90a``.
_FIRST_EXCLUSIVE: Final = 90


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


def device_for(build: CheckedBuild, options: RunnerOptions, loading: Loading) -> torch.device:
    """Where the build is to run. Raises `UnsupportedError` if it cannot."""
    device = _chosen_device(build, options.device_index, loading)
    if not options.ignore_machine and (reason := _misfit(build, device)):
        raise UnsupportedError(f"{build.where}: {reason}.", _OR_TRY)
    return device


def _chosen_device(build: CheckedBuild, index: int, loading: Loading) -> torch.device:
    def refusal(reason: str) -> UnsupportedError:
        return UnsupportedError(f"{build.where}: {reason}.", COMPILE_HERE)

    kind = build.origin.device or "cpu"
    if kind != "cpu" and not _is_available(kind):
        raise refusal(f"was compiled for the device {quote(kind)}, which is not available")
    saved = _saved_device(build, kind)
    rule = loading.map_location
    if (placed := loading.placement(saved)).type != kind:
        raise refusal(f"was compiled for {kind}, and map_location asks for {placed}")
    if kind == "cpu":
        return CPU
    is_asked = rule is not None
    if isinstance(rule, Mapping):
        is_asked = not {kind, device_text(saved)}.isdisjoint(map(str, rule))
    if index < 0 and is_asked and placed.index is not None:
        index = placed.index
    if index < 0:
        index = torch.accelerator.current_device_index()
    if index >= torch.get_device_module(kind).device_count():
        raise refusal(f"cannot go to {kind}:{index}, as there is no such device")
    return torch.device(kind, index)


def _is_available(kind: str) -> bool:
    try:
        return ":" not in kind and torch.get_device_module(kind).is_available()
    except (RuntimeError, AttributeError):
        return False


def _saved_device(build: CheckedBuild, kind: str) -> Device:
    """The device that ``map_location`` knows the build by. The code itself names no index."""
    inputs = (given.description for given in build.signature.user_inputs) if build.signature else ()
    devices = [meta.device for meta in inputs if isinstance(meta, TensorMeta)]
    devices += [weight.device for weight in build.weights.values()]
    indexed = (device for device in devices if device.type == kind and device.index is not None)
    return Device(kind, None) if kind == "cpu" else next(indexed, Device(kind, 0))


def _misfit(build: CheckedBuild, device: torch.device) -> str | None:
    """Why the build cannot run here, as the end of a sentence about it. None if it can."""
    origin = build.origin
    if reason := _other_system(origin):
        return reason
    if origin.torch_version and not is_same_release(origin.torch_version, torch.__version__):
        return (
            f"was compiled by torch {quote(origin.torch_version)}, and this is {torch.__version__}"
        )
    if device.type == "cuda" and (reason := _other_gpu(build, device)):
        return reason
    lacking = [feature for feature in _lacking_features(origin) if _may_use(build, feature)]
    if lacking:  # Even the code that only calls a GPU may use them.
        return f"needs CPU features that this machine lacks: {quote(lacking, 400)}"
    return None


def _may_use(build: Build, feature: str) -> bool:
    """Whether the code may use a feature. A compiler emits some only where the source asks."""
    if build.code is None:
        return True
    if feature in ("amx_tile", "amx_int8", "amx_bf16", "amx_fp16", "amx_complex"):
        return _contains(build, [".cpp"], rb"AMXState|\b_tile_")
    return feature != "sse4a" or _contains(build, [".cpp"], rb"// Compile cmd\n// \S*clang")


def _contains(build: Build, suffixes: Iterable[str], pattern: bytes) -> bool:
    """Whether one of these files has a match, which must be short."""
    for name in (name for name in build.files if name.endswith(tuple(suffixes))):
        tail = b""
        for chunk in build.files[name].chunks():
            if re.search(pattern, text := tail + bytes(chunk)):
                return True
            tail = text[-256:]
    return False


def cpu_features() -> set[str] | None:
    """The features of this CPU, or None where the system does not list them."""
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
    system = origin.platform or sys.platform
    machine = origin.machine or platform.machine()
    if system == sys.platform and _machine(machine) == _machine(platform.machine()):
        return None
    here = f"{sys.platform} {platform.machine()}"
    return f"was compiled for {quote(f'{system} {machine}')}, and this is {here}"


def _machine(name: str) -> str:
    return _MACHINES.get(name.lower(), name.lower())


def _lacking_features(origin: Origin) -> list[str]:
    needed = set(origin.cpu_features)
    present = cpu_features()
    if present is None:
        # torch itself tells only its own level.
        needed = {"AVX512", "AVX2"}.intersection(origin.vector_isa.split())
        level = torch.backends.cpu.get_cpu_capability()
        return sorted(needed - {level, "AVX2" if level == "AVX512" else level})
    for word in origin.vector_isa.upper().split():
        needed.update(_VECTOR_WORDS.get(word, word.lower()).split())
    return sorted(needed - present)


def _other_gpu(build: Build, device: torch.device) -> str | None:
    if not (wanted := build.origin.compute_capability):
        return None
    gpu = torch.cuda.get_device_properties(device.index)
    found = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"{gpu.major}{gpu.minor}"
    if found == wanted or (found[:3] == wanted[:3] == "gfx" and _suits_any_amd_gpu(build)):
        return None
    are_numbers = re.fullmatch(r"[0-9]{2,4}", wanted) and found.isdigit()
    if are_numbers and _suits_nvidia_gpu(build, int(wanted), int(found)):
        return None
    return f"was compiled for compute capability {quote(wanted)}, and this GPU has {found}"


def _suits_nvidia_gpu(build: Build, wanted: int, found: int) -> bool:
    """Whether its kernels run here. A cubin suits its major version, and PTX any later GPU."""
    if any(name.endswith(".fatbin") for name in build.files):
        return found > wanted
    if not any(name.endswith(".cubin") for name in build.files):
        if not _contains(build, [".cpp"], _EMBEDDED_KERNEL):
            return True  # It calls only torch's kernels.
        if _contains(build, [".so", ".pyd", ".o"], _FATBIN_HEADER):
            return found > wanted
    return wanted < found < _FIRST_EXCLUSIVE and found // 10 == wanted // 10


def _suits_any_amd_gpu(build: Build) -> bool:
    """Whether it has no kernels, or a bundle for several architectures that the driver checks."""
    has_files = any(name.endswith(".hsaco") for name in build.files)
    if has_files or _contains(build, [".cpp"], _EMBEDDED_KERNEL):
        return _contains(build, [".hsaco"] if has_files else [".so", ".o"], _HIP_BUNDLE)
    return True
