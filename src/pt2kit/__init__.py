"""Fast, safe and portable PT2 archives for PyTorch.

The names in ``__all__``, `pt2kit.distributed` and the classes in `pt2kit.errors` are public. All
else is private. Any number of threads may save and load at once.

A file is a path, a binary file object, a pipe, or [a URL](storage.md), and an archive that is read
may also be an unpacked folder. A path is replaced only once the new file is whole. It keeps its
mode, and a symlink is written through unless it leads to a blob of the Hugging Face cache. On
Windows, a write fails if the file is still open or mapped after two seconds. What must be read
twice, or cannot be streamed, waits in ``TMPDIR``.

Args:
    f: The file of the archive.
    src: The archive to read.
    dst: The archive to write, which may be `src`. A file of another kind is never replaced.
    model: The name of a program or a build. Without it, a call that needs one takes the only one,
        or else the one named ``model``, and a call that can take several takes all.
    sha256: The digest that the whole file must have, with or without ``sha256:``. A private copy in
        ``TMPDIR`` is checked and then read, so without a cache only forked processes share its
        mapped pages.
    signature: A `SignatureBundle` that the whole file must match, checked in the same way.
    trust: True, or the names of what to allow that is [refused by default](security.md#trust). An
        operator is named as ``namespace::name``, which covers all its overloads.
    limits: The `Limits` on what the archive may ask for.
    progress: A function that is called with the bytes done so far and the total. A file that is
        pinned or cached is counted first.
    storage_options: The options of a URL's fsspec backend or, with URLs of several kinds, a dict of
        them by scheme. For a web URL, those that tune fsspec's own client, such as ``timeout``, are
        ignored, and unknown ones are an error.
    cache_dir: A folder that [keeps what is fetched](storage.md#the-cache), by default
        ``$PT2KIT_CACHE_DIR``. False turns that off. It holds whole files, so with it even a look at
        one model fetches all of an archive.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pt2kit.errors import Pt2Error, Pt2Warning
from pt2kit.gc_pause import paused_gc

__version__ = "0.1.0"

__all__ = [
    "Archive",
    "BuildInfo",
    "CheckReport",
    "Comparison",
    "CompiledModel",
    "Deviation",
    "Difference",
    "Divergence",
    "Example",
    "Finding",
    "Limits",
    "NamedTupleAdapter",
    "NodeInfo",
    "OutputCheck",
    "PT2ArchiveContents",
    "Pipeline",
    "PrecisionReport",
    "ProgramInfo",
    "ProgramModule",
    "Pt2Error",
    "Pt2Warning",
    "RangeInfo",
    "RankInfo",
    "Replacement",
    "Reply",
    "Report",
    "Requirement",
    "Session",
    "SignatureBundle",
    "StateInfo",
    "TorchPatch",
    "ValueInfo",
    "WeightInfo",
    "aoti_compile_and_package",
    "aoti_load_package",
    "canonical_form",
    "check",
    "compare",
    "convert",
    "diff",
    "draw",
    "export",
    "export_for_training",
    "export_weights",
    "fingerprint",
    "is_pt2_package",
    "load",
    "load_module",
    "load_modules",
    "load_package",
    "load_pt2",
    "merge",
    "open",
    "package_aoti",
    "package_pt2",
    "patch_torch",
    "record",
    "register_extension",
    "replace_weights",
    "save",
    "set_extra",
    "verify",
]

# Each module is imported when one of its names is first used, so that torch is only where needed.
_WITH_TORCH = {
    "api.answers": "check compare record",
    "api.aoti": "aoti_compile_and_package aoti_load_package load_package package_aoti",
    "api.export": "export",
    "api.export_for_training": "export_for_training",
    "api.load": "PT2ArchiveContents load load_pt2",
    "api.load_module": "load_module load_modules",
    "api.save": "package_pt2 save",
    "objects.operators": "register_extension",
    "objects.namedtuple_adapter": "NamedTupleAdapter",
    "patching": "TorchPatch patch_torch",
    "replay.checking": "CheckReport OutputCheck",
    "replay.comparing": "Comparison Divergence NodeInfo",
    "replay.examples": "Example",
    "runtime.aoti.runner": "CompiledModel",
    "runtime.module": "ProgramModule",
    "runtime.session": "Session",
    "tasks.pipeline": "Pipeline",
    "tasks.reply": "Reply",
}
_WITHOUT_TORCH = {
    "api.fingerprint": "canonical_form fingerprint",
    "container.pinning": "SignatureBundle",
    "conversion": "convert",
    "limits": "Limits",
    "tools.diff.archives": "diff",
    "tools.diff.difference": "Deviation Difference",
    "tools.draw.render": "draw",
    "tools.inspect.overview": "Archive is_pt2_package open",
    "tools.inspect.builds": "BuildInfo",
    "tools.inspect.summary": "ProgramInfo RangeInfo RankInfo StateInfo ValueInfo WeightInfo",
    "tools.rewrite.archives": "merge",
    "tools.rewrite.extra": "set_extra",
    "tools.verify.findings": "Finding Report verify",
    "tools.verify.requirements": "Requirement",
    "tools.weights.export": "export_weights",
    "tools.precision.shrinking": "PrecisionReport",
    "tools.weights.replace": "Replacement replace_weights",
}


def _import_name(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("pt2kit.distributed")
    homes = {**_WITH_TORCH, **_WITHOUT_TORCH}
    home = next((home for home, names in homes.items() if name in names.split()), None)
    if home is None:
        raise AttributeError(f"module 'pt2kit' has no attribute {name!r}")
    if home in _WITH_TORCH:
        try:
            importlib.import_module("pt2kit.compat")  # It refuses an old torch.
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = f'pt2kit.{name} needs torch. Install it with: pip install "pt2kit[torch]"'
            raise ModuleNotFoundError(message, name="torch") from None
    with paused_gc():  # Else our imports may set off a pass over all of torch's objects.
        globals()[name] = getattr(importlib.import_module(f"pt2kit.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if TYPE_CHECKING:
    from pt2kit import distributed as distributed
    from pt2kit.api.answers import check, compare, record
    from pt2kit.api.aoti import (
        aoti_compile_and_package,
        aoti_load_package,
        load_package,
        package_aoti,
    )
    from pt2kit.api.export import export
    from pt2kit.api.export_for_training import export_for_training
    from pt2kit.api.fingerprint import canonical_form, fingerprint
    from pt2kit.api.load import PT2ArchiveContents, load, load_pt2
    from pt2kit.api.load_module import load_module, load_modules
    from pt2kit.api.save import package_pt2, save
    from pt2kit.container.pinning import SignatureBundle
    from pt2kit.conversion import convert
    from pt2kit.limits import Limits
    from pt2kit.objects.namedtuple_adapter import NamedTupleAdapter
    from pt2kit.objects.operators import register_extension
    from pt2kit.patching import TorchPatch, patch_torch
    from pt2kit.replay.checking import CheckReport, OutputCheck
    from pt2kit.replay.comparing import Comparison, Divergence, NodeInfo
    from pt2kit.replay.examples import Example
    from pt2kit.runtime.aoti.runner import CompiledModel
    from pt2kit.runtime.module import ProgramModule
    from pt2kit.runtime.session import Session
    from pt2kit.tasks.pipeline import Pipeline
    from pt2kit.tasks.reply import Reply
    from pt2kit.tools.diff.archives import diff
    from pt2kit.tools.diff.difference import Deviation, Difference
    from pt2kit.tools.draw.render import draw
    from pt2kit.tools.inspect.builds import BuildInfo
    from pt2kit.tools.inspect.overview import Archive, is_pt2_package, open
    from pt2kit.tools.inspect.summary import (
        ProgramInfo,
        RangeInfo,
        RankInfo,
        StateInfo,
        ValueInfo,
        WeightInfo,
    )
    from pt2kit.tools.precision.shrinking import PrecisionReport
    from pt2kit.tools.rewrite.archives import merge
    from pt2kit.tools.rewrite.extra import set_extra
    from pt2kit.tools.verify.findings import Finding, Report, verify
    from pt2kit.tools.verify.requirements import Requirement
    from pt2kit.tools.weights.export import export_weights
    from pt2kit.tools.weights.replace import Replacement, replace_weights
else:
    __getattr__ = _import_name  # A type checker that saw this would accept any name.
