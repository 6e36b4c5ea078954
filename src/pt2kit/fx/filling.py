"""The argument ``weights`` of a save: live programs with the values of a checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from pt2kit.checks import Checked
from pt2kit.checks.meta_doubts import doubt_error, find_doubt
from pt2kit.compat.eager import storage_identity
from pt2kit.container import File
from pt2kit.container.identity import refuse_same_file
from pt2kit.fx.meta_layouts import rehearsed_doubt
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema.program import SOUND_ON, notes_of
from pt2kit.tools.ranks.versions import follow_checkpoint
from pt2kit.tools.rewrite.contents import Contents
from pt2kit.tools.weights.blanks import Identities, note_shared_state
from pt2kit.tools.weights.replace import Replacer
from pt2kit.tools.weights.safetensors import read_checkpoint

if TYPE_CHECKING:
    from pt2kit.archive.builds.build import CheckedBuild


def fill_programs(
    live: Mapping[str, ExportedProgram],
    programs: dict[str, Checked],
    builds: dict[str, CheckedBuild],
    *,
    replacer: Replacer,
    checkpoint: File,
    output: File,
    opened: ExitStack,
    proved: Collection[str],
) -> dict[str, Checked]:
    """Point the programs' records at a checkpoint, whose files `opened` keeps open.

    The `proved` programs will be held to the eager model's answers before anything is written.
    """
    refuse_same_file(output, checkpoint, "the checkpoint")
    for name, checked in programs.items():
        if name not in proved and (doubt := rehearsed_doubt(live[name], checked, replacer.kind)):
            raise doubt_error(checked.model.where, doubt)
    tensors = read_checkpoint(checkpoint, opened, DEFAULT_LIMITS, output)
    contents = Contents(programs, builds)
    done = replacer.fill(contents, tensors, opened, "The archive", identities=_identities(live))
    follow_checkpoint(contents.programs, builds, tensors, ignored=done.ignored)
    return contents.programs


def note_blanks(live: Mapping[str, ExportedProgram], programs: Mapping[str, Checked]) -> None:
    """Note, in a save without ``weights``, what a later fill cannot find out without torch."""
    for name, checked in programs.items():
        if find_doubt(checked) and rehearsed_doubt(live[name], checked, "cpu") is None:
            notes_of(checked.model.program).values[SOUND_ON] = "cpu"
    note_shared_state(programs, _identities(live))


def _identities(programs: Mapping[str, ExportedProgram]) -> Identities:
    """A tensor without data still has a storage, which its views and ties share."""
    return {
        (owner, name): storage_identity(value.untyped_storage())
        for owner, program in programs.items()
        for name, value in {**program.state_dict, **program.constants}.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
        if not (value.is_nested or hasattr(value, "__tensor_flatten__"))
    }
