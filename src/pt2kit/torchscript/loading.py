"""Opening a TorchScript file. This is the only place where torch's loader is given one."""

from __future__ import annotations

import io
import warnings
from contextlib import suppress
from typing import Any

import torch

from pt2kit.archive.directory import is_torchscript
from pt2kit.container import File, open_container, read_all, whole_file
from pt2kit.errors import Pt2Error, Remedy, UnsupportedError, quote
from pt2kit.limits import Limits


class ScriptFile:
    """The bytes of a file whose kind, limits and CRCs have been checked."""

    def __init__(self, f: File, limits: Limits, device: torch.device) -> None:
        with whole_file(f) as file:
            self._data = read_all(file)
            self.label = file.label
        self.device = device
        #: Text, or bytes if they are not UTF-8.
        self.extra_files: dict[str, str | bytes] = {}
        stream = io.BytesIO(self._data)
        stream.name = self.label
        with open_container(stream, limits=limits) as container:
            if not is_torchscript(container):
                raise Pt2Error(
                    f"{self.label}: is not a TorchScript file.",
                    Remedy("An archive is converted without {inputs}.", inputs=None),
                )
            for path, member in container.members.items():
                member.check()
                _, folder, name = [*path.split("/", 2), "", ""][:3]
                if folder == "extra" and name:
                    self.extra_files[name] = data = member.read()
                    with suppress(UnicodeDecodeError):
                        self.extra_files[name] = data.decode()

    def load(self) -> Any:
        """A new module, in the state that was saved."""
        if not hasattr(torch.jit, "load"):
            raise UnsupportedError(
                f"{self.label}: is a TorchScript file, and torch {torch.__version__} has no "
                "TorchScript.",
                "Convert it with torch 2.13. The archive then loads on this release too.",
            )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*torch.jit.load")  # It is deprecated.
                return torch.jit.load(io.BytesIO(self._data), map_location=self.device)
        except RuntimeError as error:
            reason = quote(str(error).strip().partition("\n")[0], 300)
            raise UnsupportedError(
                f"{self.label}: torch cannot load it: {reason}.",
                "If it uses the operators of a package, import that first.",
            ) from error
