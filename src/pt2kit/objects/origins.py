"""Finding the module, the distribution and the shared libraries behind a live operator."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from pt2kit.checks.allowed_operators import in_libtorch
from pt2kit.compat.dispatcher import OpOverload
from pt2kit.compat.kernels import has_python_schema, registration_of
from pt2kit.objects.operators import operator_name
from pt2kit.schema.origins import OPERATOR_ORIGINS, OperatorOrigin
from pt2kit.schema.program import Device, Program, notes_of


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


def record_origins(program: Program, operators: Iterable[Any], device_type: str) -> None:
    """Add to the program's notes those of the `operators` that come from outside torch."""
    for op in operators:
        is_foreign = isinstance(op, OpOverload) and not in_libtorch(operator_name(op))
        if is_foreign and (origin := _origin_of(op, device_type)):
            row = [getattr(origin, field) for field in origin.__struct_fields__]
            if row not in (rows := notes_of(program).values.setdefault(OPERATOR_ORIGINS, [])):
                rows.append(row)


def library_files(op: Any, device_type: str) -> dict[str, Path]:
    """Find the loaded libraries that registered an operator, by their names in an archive.

    A library holds the path of each source file that registers something, and the operator's name.
    """
    registration = registration_of(op, device_type)
    if has_python_schema(op):
        return {}
    name = op.name().partition("::")[2].partition(".")[0]
    modules = _modules_by_file()
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    candidates = sorted(torch.ops.loaded_libraries)
    candidates += [file for file in modules if file.endswith(suffixes)]
    found = {}
    for source in dict.fromkeys(registration.files):
        if not source.endswith(".py"):
            texts = f"{source}\0".encode(), name.encode()
            if path := next((Path(file) for file in candidates if _holds(file, texts)), None):
                package = _package_around(path)
                inner = path.relative_to(package.parent).as_posix() if package else path.name
                found[inner] = path
    return found


def _origin_of(op: Any, device_type: str) -> OperatorOrigin | None:
    libraries = library_files(op, device_type)
    by_file = _modules_by_file()
    modules = [by_file.get(str(path)) or name.partition("/")[0] for name, path in libraries.items()]
    modules += [by_file.get(file, "") for file in registration_of(op, device_type).files]
    module = next((name for name in modules if name in sys.modules and name != "__main__"), "")
    if not module and op.namespace in ("export", "prims", "quantized_decomposed"):
        return None
    distribution, version = _distribution_of(module.partition(".")[0]) if module else ("", "")
    native = not needs_python(op, device_type)
    return OperatorOrigin(operator_name(op), native, module, distribution, version, list(libraries))


def _modules_by_file() -> dict[str, str]:
    """Name the imported modules outside torch. Asking one for ``__file__`` could import more."""
    found: dict[str, str] = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("torch", "__mp_main__", *sys.stdlib_module_names):
            with contextlib.suppress(AttributeError):
                file = object.__getattribute__(module, "__dict__").get("__file__")
                if isinstance(file, str):
                    found.setdefault(file, name)
    return found


def _holds(file: str, texts: Iterable[bytes]) -> bool:
    try:
        with (
            open(file, "rb") as opened,
            mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as m,
        ):
            return all(m.find(text) >= 0 for text in texts)
    except (OSError, ValueError):
        return False


def _package_around(path: Path) -> Path | None:
    """Find the folder of the imported top-level package that a file lies in."""
    for file, name in _modules_by_file().items():
        if "." not in name and Path(file).stem == "__init__":
            for folder in (Path(file).parent, Path(file).parent.resolve()):
                if folder in path.parents and folder.name == name:
                    return folder
    return None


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
