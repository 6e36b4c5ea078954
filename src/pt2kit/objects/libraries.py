"""Packing the libraries of operators, and registering what a program lacks if that is trusted."""

from __future__ import annotations

import contextlib
import importlib
import platform
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Final

import torch

from pt2kit.archive import paths
from pt2kit.archive.libraries import PackedLibrary, libraries_in
from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.checks.allowed_operators import in_libtorch, split_operator, trust_name
from pt2kit.compat.kernels import registered_namespaces
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.limits import TRUST_ALL
from pt2kit.locks import ForkSafeLock
from pt2kit.objects.operators import find_operator, is_registered
from pt2kit.objects.origins import device_type_among, library_files, modules_by_file
from pt2kit.schema.origins import origins_of
from pt2kit.syntax.pickle_calls import TORCHBIND

_PROCESSORS: Final = {"amd64": "x86_64", "arm64": "aarch64"}
_LOCK: Final = ForkSafeLock()
#: The top-level packages of which a packed library has been loaded.
_PACKED: Final[set[str]] = set()


def this_platform() -> str:
    """Name it as ``cpp/src/libraries.cpp`` does."""
    processor = platform.machine().lower()
    release = ".".join(torch.__version__.split(".")[:2])
    return f"{sys.platform}-{_PROCESSORS.get(processor, processor)}-torch{release}"


def library_members(programs: Iterable[Checked]) -> dict[str, bytes]:
    """Read the libraries of the C++ operators that live programs and their forms call."""
    files: dict[tuple[str, str], Path] = {}
    modules = modules_by_file()
    for checked in programs:
        where = checked.model.where
        device = device_type_among(checked.usage.devices)
        for origin in (one for one in origins_of(checked.model).values() if one.is_native):
            op = find_operator(origin.target, TRUST_ALL, where)
            if not (found := library_files(op, device, modules)):
                raise _not_found(where, trust_name(origin.target))
            files |= {(op.namespace, name): path for name, path in found.items()}
        for name in (name for name in checked.usage.classes if name.startswith(TORCHBIND)):
            namespace = name.removeprefix(TORCHBIND).partition(".")[0]
            if not in_libtorch(f"torch.ops.{namespace}.any") and namespace not in dict(list(files)):
                raise _not_found(where, name)
    folder = paths.LIBRARIES + this_platform()
    return {f"{folder}/{space}/{name}": path.read_bytes() for (space, name), path in files.items()}


def _not_found(where: str, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: the library of {quote(name)} cannot be found. Only one that has an operator of "
        "the program is, if it was imported or given to torch.ops.load_library.",
        Remedy("Load it in that way, or ship it yourself and pass {libraries}.", libraries=False),
    )


def register_missing(reader: Reader, programs: Collection[Checked], takes_forms: bool) -> None:
    """Import the trusted modules of operators that are missing, or else load their libraries.

    With `takes_forms`, the caller can do without the operators that are written in Python.
    """
    origins = {t: one for checked in programs for t, one in origins_of(checked.model).items()}
    places = {
        target: f"{checked.model.where}: {place}"
        for checked in programs
        for target, place in checked.usage.targets.items()
    }
    missing = set()
    for target in sorted(places.keys() | origins.keys()):
        if (parts := split_operator(target)) and not (in_libtorch(target) or is_registered(target)):
            origin = origins.get(target)
            is_optional = takes_forms and origin is not None and not origin.is_native
            if origin and origin.module and reader.trust.allows(origin.module):
                _import(origin.module, reader.label, is_optional)
            # It is refused before any library is loaded, after which no import could bring it.
            if origin and not origin.is_native and not is_optional and target in places:
                find_operator(target, reader.trust, places[target], origin)
            missing.add(parts[0])
    with _LOCK():
        # torch ends the process if a second library defines a namespace.
        missing -= registered_namespaces()
        needed = [one for one in libraries_in(reader.directory) if one.namespace in missing]
        usable = [one for one in needed if one.platform == this_platform()]
        for one in needed:
            if all(other.namespace != one.namespace for other in usable):
                raise UnsupportedError(
                    f"{reader.label}: its library {quote(one.name)} is for {quote(one.platform)}, "
                    f"and this is {quote(this_platform())}.",
                    "Load a build of it for this platform first, or save the archive again here.",
                )
        reason = f"is native code with operators of the program{'s' * (len(programs) > 1)}"
        reader.trust.require_all({one.trust_name: (reason, reader.label) for one in usable})
        for one in {one.name: one for one in usable}.values():
            _load(one, reader.label)
            _PACKED.add(one.name.partition("/")[0])


def _import(module: str, label: str, is_optional: bool) -> None:
    if module.partition(".")[0] not in _PACKED:
        with contextlib.suppress(ImportError):  # The refusal then says what to install.
            importlib.import_module(module)
    elif not is_optional:
        raise UnsupportedError(
            f"{label}: needs {quote(module)}, whose library this process has loaded from an "
            "archive. torch would end the process if the import loaded it again.",
            "Import it first, in a new process.",
        )


def _load(library: PackedLibrary, label: str) -> None:
    """Load it from a folder of our own, under a name that the archive has not chosen."""
    with tempfile.TemporaryDirectory(prefix="pt2kit-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "operators.so")).write_bytes(library.member.read())
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            raise UnsupportedError(
                f"{label}: its library {quote(library.name)} cannot be loaded "
                f"({error.__cause__ or error}).",
                "Install what it needs, or set TMPDIR to a folder that allows code to run.",
            ) from error
