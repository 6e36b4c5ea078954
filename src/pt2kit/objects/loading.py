"""The options that every loader takes, and the steps from a file to checked models."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked, check_model
from pt2kit.container import File
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.limits import Limits, Progress, Trust
from pt2kit.objects.devices import MapLocation, Placement
from pt2kit.objects.memory import Memory

TrustArgument = bool | Collection[str]


class Loading:
    """One call to a loader."""

    def __init__(
        self,
        f: File,
        *,
        expected_opset_version: Mapping[str, int] | None = None,
        map_location: MapLocation,
        mmap: bool,
        prefetch: bool,
        verify: bool,
        trust: TrustArgument,
        limits: Limits,
        progress: Progress | None,
    ) -> None:
        check_opset_argument("expected_opset_version", expected_opset_version)
        check_progress_argument(progress)
        self.expected_opset_version = expected_opset_version or {}
        self.placement, self.trust = Placement(map_location), Trust(trust)
        self.memory = Memory(mmap=mmap, prefetch=prefetch, progress=progress)
        self.reader = Reader(f, limits=limits, verify=verify)

    def checked(self, name: str, *, samples: bool = True) -> Checked:
        model = self.reader.model(name, samples=samples)
        self.check_opsets(model.program.opset_version, model.where)
        return check_model(model, self.reader.limits, self.trust)

    def check_opsets(self, saved: Mapping[str, int], where: str) -> None:
        for name, version in self.expected_opset_version.items():
            if name not in saved:
                # Stock torch has dropped the versions that it was given since 2.8.
                warn(f"{where}: records no version of the opset {name!r} to check.")
            elif saved[name] != version:
                raise UnsupportedError(
                    f"{where}: has version {saved[name]} of the opset {name!r}, but "
                    f"expected_opset_version asks for {version}. Export the program again for "
                    "that version, or expect the one that it has."
                )


def check_opset_argument(name: str, value: object) -> None:
    is_valid = value is None or (
        isinstance(value, Mapping)
        and all(isinstance(key, str) and type(version) is int for key, version in value.items())
    )
    if not is_valid:
        raise TypeError(f"{name} must map names to whole numbers, not {quote(value)}")


def check_progress_argument(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function of (done, total), not {quote(progress)}")


@dataclasses.dataclass(frozen=True)
class RunnerOptions:
    """torch's own."""

    run_single_threaded: bool = False
    num_runners: int = 1
    device_index: int = -1
    use_stream_affinity: bool = False

    def __post_init__(self) -> None:
        if type(self.num_runners) is not int or self.num_runners < 1:
            raise ValueError(f"num_runners must be 1 or more, not {quote(self.num_runners)}")
        if self.run_single_threaded and self.num_runners != 1:
            raise ValueError("With run_single_threaded, num_runners must be 1")
        if type(self.device_index) is not int or not -1 <= self.device_index < 128:
            raise ValueError(f"device_index must be -1 or an index, not {quote(self.device_index)}")
