"""The argument ``weights`` of a save: live programs with the values of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from pt2kit.checks import Checked
from pt2kit.compat.eager import storage_identity
from pt2kit.container import File
from pt2kit.container.identity import refuse_same_file
from pt2kit.errors import warn
from pt2kit.fx.meta_layouts import check_layouts
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema.program import Device
from pt2kit.tools.display import counted
from pt2kit.tools.rewrite.contents import Contents
from pt2kit.tools.weights.blanks import Identities
from pt2kit.tools.weights.matching import Leeway, some
from pt2kit.tools.weights.renaming import RenameArgument, Renaming
from pt2kit.tools.weights.replace import Replacer
from pt2kit.tools.weights.safetensors import read_checkpoint

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild


def fill_programs(
    live: Mapping[str, ExportedProgram],
    programs: dict[str, Checked],
    builds: dict[str, CheckedBuild],
    checkpoint: File,
    output: File,
    opened: ExitStack,
    prefix: str,
    rename: RenameArgument,
    cast: bool,
    ignore_unknown: bool,
    device: object,
) -> dict[str, Checked]:
    """Only the records change. The values stay in the files, which `opened` keeps open."""
    replacer = Replacer(Renaming(rename, prefix), Leeway(True, ignore_unknown, cast), device)
    refuse_same_file(output, checkpoint, "the checkpoint")
    tensors = read_checkpoint(checkpoint, opened, DEFAULT_LIMITS, output)
    contents = Contents(programs, builds)
    on_meta = [name for name, one in programs.items() if Device("meta") in one.usage.devices]
    done = replacer.fill(contents, tensors, opened, "The archive", identities=_identities(live))
    for name in on_meta:
        check_layouts(live[name], str(device or "cpu"), programs[name].model.where)
    if done.missing:
        count = counted(len(done.missing), "weight")
        warn(f"The checkpoint leaves {count} unchanged, which it lacks: {some([*done.missing])}.")
    return contents.programs


def _identities(programs: Mapping[str, ExportedProgram]) -> Identities:
    """A tensor without data still has a storage, which its views and ties share."""
    return {
        (owner, name): storage_identity(value.untyped_storage())
        for owner, program in programs.items()
        for name, value in {**program.state_dict, **program.constants}.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
        if not (value.is_nested or hasattr(value, "__tensor_flatten__"))
    }
