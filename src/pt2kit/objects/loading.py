"""The options that every loader takes, and the steps from a file to checked programs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from pt2kit.archive.reader import Reader
from pt2kit.checks import Checked
from pt2kit.checks.unused import lack_of_data
from pt2kit.container import File
from pt2kit.container.pinning import Pin
from pt2kit.errors import (
    UnsupportedError,
    UntrustedError,
    quote,
    warn,
)
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import (
    Limits,
    Needs,
    Progress,
    Trust,
    TrustArgument,
    check_opset_argument,
    check_progress_argument,
)
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import (
    META,
    MapLocation,
    Placement,
)
from pt2kit.objects.memory import Memory
from pt2kit.objects.ranks import refuse_other_rank
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import (
    Storage,
    Value,
    tensors_in,
)
from pt2kit.syntax.escaping import safe_path


class Loading:
    """One call to a loader. `pt2kit.load` describes the options."""

    def __init__(
        self,
        f: File,
        map_location: MapLocation,
        mmap: bool,
        prefetch: bool,
        verify: bool,
        trust: TrustArgument,
        limits: Limits,
        progress: Progress | None,
        expected_opset_version: Mapping[str, int] | None = None,
        pin: Pin | None = None,
    ) -> None:
        check_opset_argument("expected_opset_version", expected_opset_version)
        check_progress_argument(progress)
        self.expected_opset_version = expected_opset_version or {}
        self.map_location = map_location
        self.placement, self.memory = Placement(map_location), Memory(mmap, prefetch, progress)
        self.reader = Reader(f, limits, Trust(trust), verify=verify, pin=pin)

    def with_new_memory(self) -> Loading:
        """So that what it loads never sees what an earlier module has written."""
        fresh, old = copy.copy(self), self.memory
        fresh.memory = Memory(old.mmap, old.prefetch, old.progress)
        return fresh

    def decoder(self, make_fake: Callable[[TensorMeta], torch.Tensor]) -> ValueDecoder:
        reader = self.reader
        return ValueDecoder(self.memory, self.placement, reader.trust, reader.limits, make_fake)

    def program(self, name: str, *, samples: bool = True) -> Checked:
        try:
            checked = self.reader.program(name, samples=samples)
        except UntrustedError as error:
            if not samples:
                raise
            checked = self.reader.program(name, samples=False)
            warn(f"The sample inputs are left out. {error.problem}", error.remedy)
        return self.with_expected_opsets(checked)

    def expect_devices(self, programs: Iterable[Checked]) -> None:
        """Before anything is placed, since where one device goes depends on the others."""
        self.placement.map.used.update(*(checked.usage.devices for checked in programs))

    def check_use(self, checked: Checked) -> None:
        """Whether it can run here. A caller who asks for ``meta`` only wants to look at it."""
        if checked.ranks and any(self.placement(used) != META for used in checked.usage.devices):
            refuse_other_rank(checked.ranks, checked.model.where)
        if self.map_location not in ("meta", META) and (lack := lack_of_data(checked)):
            warn(*lack)

    def refusing_all(self, names: Collection[str]) -> AbstractContextManager[None]:
        """Inside it, a refusal for want of trust names all that these models need it for."""

        def survey() -> Needs:
            from pt2kit.objects.trust import trust_needs

            found = map(trust_needs, self.reader.survey(names, samples=False))
            return {name: need for needs in found for name, need in needs.items()}

        return self.reader.trust.refusing_all(survey)

    def warn_of_parted_state(self, names: Collection[str]) -> None:
        """For loading only these models."""
        for group in (
            self.reader.sharing_groups() if set(self.reader.select(None)) - {*names} else ()
        ):
            taken, left = ([n for n in group if (n in names) == is_in] for is_in in (True, False))
            if taken and left:
                warn(
                    f"{self.reader.label}: {quote(taken)} shares state with {quote(left)}, and "
                    "gets its own copy when it is loaded apart.",
                    "Load them together with pt2kit.load_modules.",
                )

    def with_expected_opsets(self, checked: Checked) -> Checked:
        saved, where = checked.model.program.opset_version, checked.model.where
        for name, version in self.expected_opset_version.items():
            if name not in saved:
                # Stock torch has dropped the versions that it was given since 2.8.
                warn(f"{where}: records no version of the opset {name!r} to check.")
            elif saved[name] != version:
                raise UnsupportedError(
                    f"{where}: has version {saved[name]} of the opset {name!r}, but "
                    f"expected_opset_version asks for {version}.",
                    "Export the program again for that version, or expect the one that it has.",
                )
        return checked


@dataclasses.dataclass(frozen=True)
class RunnerOptions:
    """How compiled code is to be run. All but the last are options of torch's own loader."""

    run_single_threaded: bool = False
    num_runners: int = 1
    device_index: int = -1
    use_stream_affinity: bool = False
    ignore_machine: bool = False

    def __post_init__(self) -> None:
        if type(self.num_runners) is not int or self.num_runners < 1:
            raise ValueError(f"num_runners must be 1 or more, not {quote(self.num_runners)}")
        if self.run_single_threaded and self.num_runners != 1:
            raise ValueError("With run_single_threaded, num_runners must be 1")
        if type(self.device_index) is not int or not -1 <= self.device_index < 128:
            raise ValueError(f"device_index must be -1 or an index, not {quote(self.device_index)}")


class Weights(NamedTuple):
    """Keyed by `safe_path` of the saved names."""

    state: dict[str, Any]
    constants: dict[str, Any]


@paused_gc()
def placed_storages(model: Model, placement: Placement) -> list[tuple[Storage, torch.device]]:
    """Each storage whose data is needed, and the device that it goes to."""
    values: Iterable[Value] = (*(value for _, _, value in model.entries()), model.samples)
    return [
        (tensor.storage, device)
        for value in values
        for tensor in tensors_in(value)
        if tensor.storage is not None and (device := placement(tensor.device)) != META
    ]


def decode_weights(model: Model, decoder: ValueDecoder) -> Weights:
    placed = placed_storages(model, decoder.placement)
    decoder.memory.read(placed)
    weights = Weights({}, {})
    renamed = {}
    for built, stored in zip(weights, (model.state, model.constants), strict=True):
        for name, value in stored.items():
            path = safe_path(name)
            built[path] = decoder(value, f"{model.where}: weight {name!r}")
            if path != name:
                renamed[name] = path
    if renamed:
        warn(
            f"{model.where}: torch cannot put some names in generated code, so they are loaded "
            f"under others: {quote(renamed, 400)}."
        )
    return weights
