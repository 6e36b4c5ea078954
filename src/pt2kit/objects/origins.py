"""Finding the module, the distribution and the shared libraries behind a live operator."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import mmap
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

import torch
from msgspec.structs import astuple

from pt2kit.checks.allowed_operators import in_libtorch
from pt2kit.compat.dispatcher import OpOverload
from pt2kit.compat.kernels import has_python_schema, registration_of
from pt2kit.limits import TRUST_ALL
from pt2kit.objects.operators import find_operator, is_registered, operator_name
from pt2kit.schema.origins import IN_TORCHS_PYTHON, OPERATOR_ORIGINS, OperatorOrigin
from pt2kit.schema.program import Device, Program, notes_of

_NEVER_ORIGINS: Final = frozenset({"torch", "__main__", "__mp_main__", *sys.stdlib_module_names})


def device_type_among(devices: Iterable[Device]) -> str:
    """Choose the kind of device whose kernel a call with these devices gets."""
    return min({device.type for device in devices} - {"cpu", "meta"}, default="cpu")


def needs_python(op: Any, device_type: str) -> bool:
    """Tell whether Python defines an operator, or computes one that libtorch does not have."""
    if not isinstance(op, OpOverload):
        return False
    if has_python_schema(op) or in_libtorch(operator_name(op)):
        return has_python_schema(op)
    return registration_of(op, device_type).has_python_kernel


def record_origins(program: Program, targets: Iterable[str], device_type: str) -> None:
    """Add to the program's notes those of the `targets` that come from outside torch."""
    names = (name for name in targets if not in_libtorch(name) and is_registered(name))
    ops = (find_operator(name, TRUST_ALL, "") for name in names)
    foreign = [op for op in ops if op.namespace not in IN_TORCHS_PYTHON]
    modules = modules_by_file() if foreign else {}
    for op in foreign:
        row = list(astuple(_origin_of(op, device_type, modules)))
        if row not in (rows := notes_of(program).values.setdefault(OPERATOR_ORIGINS, [])):
            rows.append(row)


def modules_by_file() -> dict[str, str]:
    """Name the imported modules outside torch. Asking one for ``__file__`` could import more."""
    found: dict[str, str] = {}
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] not in _NEVER_ORIGINS and issubclass(type(module), type(sys)):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                found.setdefault(file, name)
    return found


def library_files(op: Any, device_type: str, modules: Mapping[str, str]) -> dict[str, Path]:
    """Find the loaded libraries that registered an operator, by their names in an archive.

    A library holds the path of each source file that registers something, and the operator's
    namespace and name.
    """
    if has_python_schema(op):
        return {}
    name = op.name().partition("::")[2].partition(".")[0]
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    candidates = sorted(torch.ops.loaded_libraries)
    candidates += [file for file in reversed(list(modules)) if file.endswith(suffixes)]
    found = {}
    for source in dict.fromkeys(registration_of(op, device_type).files):
        if not source.endswith(".py"):
            texts = f"{source}\0".encode(), op.namespace.encode(), name.encode()
            if path := next((Path(file) for file in candidates if _holds(file, texts)), None):
                found[_name_in_package(path, modules)] = path
    return found


def _origin_of(op: Any, device_type: str, modules: Mapping[str, str]) -> OperatorOrigin:
    libraries = library_files(op, device_type, modules)
    names = [modules.get(str(path)) or name.partition("/")[0] for name, path in libraries.items()]
    names += [modules.get(file, "") for file in registration_of(op, device_type).files]
    module = next((name for name in names if name in modules.values()), "")
    distribution, version = _distribution_of(module.partition(".")[0]) if module else ("", "")
    is_native = not needs_python(op, device_type)
    return OperatorOrigin(operator_name(op), is_native, module, distribution, version, [*libraries])


def _holds(file: str, texts: Iterable[bytes]) -> bool:
    with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:  # noqa: SIM117
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return all(content.find(text) >= 0 for text in texts)
    return False


def _name_in_package(path: Path, modules: Mapping[str, str]) -> str:
    """Name a file from the imported top-level package that it lies in, if there is one."""
    for folder in path.parents:
        file = getattr(sys.modules.get(folder.name), "__file__", None)
        if file and file in modules and Path(file).parent.resolve() == folder.resolve():
            return path.relative_to(folder.parent).as_posix()
    return path.name


@functools.cache
def _distribution_of(package: str) -> tuple[str, str]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return package, importlib.metadata.version(package)
    if "-packages" not in str(getattr(sys.modules.get(package), "__file__", "")):
        return "", ""
    # This reads every distribution's list of files, so it comes last.
    for name in sorted(filter(None, importlib.metadata.packages_distributions().get(package, ()))):
        return name, importlib.metadata.version(name)
    return "", ""
