"""The options that every loader takes, and the steps from a file to checked programs."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import Builds, Programs, parted_groups
from pt2kit.checks import Checked
from pt2kit.checks.allowed_operators import in_libtorch
from pt2kit.checks.unused import lack_of_data
from pt2kit.container import File
from pt2kit.container.urls import CacheDir, StorageOptions, Stores
from pt2kit.errors import (
    Pt2Error,
    Remedy,
    UnsupportedError,
    UntrustedError,
    quote,
    warn,
    with_parameter_renamed,
)
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import (
    DEFAULT_LIMITS,
    TRUST_NOTHING,
    Limits,
    Needs,
    Progress,
    Trust,
    TrustArgument,
    check_opset_argument,
    check_progress_argument,
)
from pt2kit.objects.decode.values import ValueDecoder
from pt2kit.objects.devices import META, MapLocation, Placement
from pt2kit.objects.memory import Memory
from pt2kit.objects.operators import find_operator, operator_schema
from pt2kit.objects.ranks import refuse_other_rank
from pt2kit.schema.model import Model
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import Storage, Value, tensors_in
from pt2kit.syntax.escaping import safe_path

if TYPE_CHECKING:
    from pt2kit.archive.lookalikes import Lookalikes
    from pt2kit.container.pinning import SignatureBundle

#: Windows cannot replace a mapped file, and a mapping lasts until its module is collected.
REPLAY_MMAP: Final = os.name != "nt"
_LOAD_TOGETHER: Final = Remedy(
    "Load them together with pt2kit.load_modules, or pass {share_state} for a state of its own.",
    share_state=False,
)
_SETTLE_IN_FILE: Final = "Say which with pt2kit convert --share-state or --no-share-state."


class LoadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options that all loaders take. `pt2kit.load` describes them."""

    expected_opset_version: Mapping[str, int] | None = None
    device: str | torch.device | None = None
    map_location: MapLocation = None
    mmap: bool = False
    prefetch: bool = False
    verify: bool = True
    sha256: str | None = None
    signature: SignatureBundle | None = None
    trust: TrustArgument = False
    limits: Limits = DEFAULT_LIMITS
    progress: Progress | None = None
    storage_options: StorageOptions = None
    cache_dir: CacheDir = None

    def __post_init__(self) -> None:
        check_opset_argument("expected_opset_version", self.expected_opset_version)
        check_progress_argument(self.progress)
        if self.device is None:
            return
        if self.map_location is not None:
            raise ValueError("Pass device or map_location, not both")
        if not isinstance(self.device, str | torch.device):
            raise TypeError(
                f"device must be a torch.device or its name, not {quote(self.device)}. "
                "A dict or a function goes in map_location."
            )
        try:
            torch.device(self.device)
        except RuntimeError as error:
            raise ValueError(f"device: {quote(self.device)} is not a device") from error

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> LoadOptions:
        """Pick the options out of a public loader's arguments, by their names."""
        return cls(**{name: arguments[name] for name in cls.__struct_fields__ if name in arguments})

    def worded_as_given(self) -> AbstractContextManager[None]:
        """Return a block whose remedies name ``device``, if that is what the caller passed."""
        if self.device is None:
            return nullcontext()
        return with_parameter_renamed("map_location", "device")


class Loading:
    """One call to a loader: the open archive, and where its tensors go."""

    #: Whether the C++ runtime takes each operator's ATen form, as a program without Python does.
    runs_as_planned = False

    def __init__(self, f: File | Reader, options: LoadOptions) -> None:
        self.options = options
        self.map_location = options.map_location if options.device is None else options.device
        self.placement = Placement(self.map_location)
        self.memory = self._new_memory()
        self.reader = f if isinstance(f, Reader) else self._opened(f)

    def _opened(self, f: File) -> Reader:
        options = self.options
        stores = Stores(
            f,
            storage_options=options.storage_options,
            cache_dir=options.cache_dir,
            progress=options.progress,
        )
        pin = None
        if options.sha256 is not None or options.signature is not None:
            from pt2kit.container.pinning import pin_of

            pin = pin_of(options.sha256, options.signature, options.progress, stores)
        return Reader(
            stores.bind(f), options.limits, Trust(options.trust), verify=options.verify, pin=pin
        )

    def with_new_memory(self) -> Loading:
        """Return a copy whose tensors never see what an earlier module has written."""
        fresh = copy.copy(self)
        fresh.memory = self._new_memory()
        return fresh

    def _new_memory(self) -> Memory:
        return Memory(self.options.mmap, self.options.prefetch, self.options.progress)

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
        """Note the programs' devices first, since where one goes depends on the others."""
        self.placement.map.used.update(*(checked.usage.devices for checked in programs))

    def register_operators(self, programs: Collection[Checked], takes_forms: bool = False) -> None:
        """Import or load what defines their missing operators, as far as ``trust`` allows."""
        if not all(in_libtorch(target) for checked in programs for target in checked.usage.targets):
            from pt2kit.objects.libraries import register_missing

            register_missing(self.reader, programs, takes_forms)

    def check_use(self, checked: Checked) -> None:
        """Check that a program can run here, unless it is loaded to ``meta`` to be looked at."""
        if checked.ranks and any(self.placement(used) != META for used in checked.usage.devices):
            refuse_other_rank(checked.ranks, checked.model.where)
        if self.map_location not in ("meta", META) and (lack := lack_of_data(checked)):
            warn(*lack)

    def refusing_all(self, names: Collection[str]) -> AbstractContextManager[None]:
        """Return a block in which a refusal for want of trust names all that these models need."""

        def survey() -> Needs:
            from pt2kit.objects.trust import trust_needs

            found = map(trust_needs, self.reader.survey(names, samples=False))
            return {name: need for needs in found for name, need in needs.items()}

        return self.reader.trust.refusing_all(survey)

    def warn_of_parted_state(self, names: Collection[str]) -> None:
        """Warn if these models share state with others. torch's drop-ins still load them."""
        for taken, left in self._parted(names):
            warn(
                f"{self.reader.label}: {quote(taken)} shares state with {quote(left)}, and "
                "gets its own copy when it is loaded apart.",
                "Load them together with pt2kit.load_modules.",
            )

    def keep_state_shared(self, programs: Programs, builds: Builds, *, may_join: bool) -> None:
        """Refuse to load these models without one that shares their state, or on a guess."""
        names = {*programs, *builds}
        label = self.reader.label
        for taken, left in self._parted(names):
            problem = f"{label}: {quote(taken)} shares state with {quote(left, 400)}."
            raise Pt2Error(problem, _LOAD_TOGETHER)
        if not (found := self._lookalikes(programs, builds)):
            return
        from pt2kit.archive.lookalikes import join_lookalikes, open_question

        if parted := [one for one in found if not names.issuperset(one.models)]:
            raise open_question(label, parted, _LOAD_TOGETHER)
        if not may_join:
            raise open_question(label, found)
        join_lookalikes(found, programs, builds)

    def refuse_unsettled_state(self, names: Collection[str]) -> None:
        """Refuse calls of these models in a row if it is unknown whether they share state."""
        if len(set(names)) > 1 and not self.reader.records_all_sharing:
            from pt2kit.archive.lookalikes import find_lookalikes, open_question

            programs, builds = self.reader.joined(names, {})
            if found := find_lookalikes(_with_schemas(programs), builds):
                raise open_question(self.reader.label, found, _SETTLE_IN_FILE)

    def _parted(self, names: Collection[str]) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each group that shares state and that `names` splits, as its two parts."""
        if not set(self.reader.select(None)).issubset(names):
            yield from parted_groups(self.reader.sharing_groups(), names)

    def _lookalikes(self, programs: Programs, builds: Builds) -> list[Lookalikes]:
        """Find the state that looks shared, and in which one of these models has a part."""
        reader = self.reader
        names = {*programs, *builds}
        saves = [checked.model.save for checked in programs.values()]
        is_edited = any(save is not None and save.number is None for save in saves)
        if len(reader.select(None)) < 2 or (reader.records_all_sharing and not is_edited):
            return []
        programs = _with_schemas(programs)
        # Models that only read leave nothing behind for the rest, which then need not be read.
        written = {name: build.written for name, build in builds.items()}
        written |= {name: checked.written for name, checked in programs.items()}
        if not any(written.values()):
            return []
        for name in reader.select(None):
            if name not in names:
                with suppress(Pt2Error):  # A fault in another model is no reason to refuse these.
                    other_programs, other_builds = reader.joined([name], {})
                    programs.update(_with_schemas(other_programs))
                    builds = {**builds, **other_builds}
        from pt2kit.archive.lookalikes import find_lookalikes

        found = find_lookalikes(programs, builds)
        return [one for one in found if not names.isdisjoint(one.models)]

    def with_expected_opsets(self, checked: Checked) -> Checked:
        saved = checked.model.program.opset_version
        where = checked.model.where
        for name, version in (self.options.expected_opset_version or {}).items():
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


def _with_schemas(programs: Programs) -> dict[str, Checked]:
    """The programs with what torch knows of their custom operators, which else count as writing."""
    informed = {}
    for name, checked in programs.items():
        schemas = {}
        for target in checked.usage.targets:
            with suppress(Pt2Error):
                schemas[target] = operator_schema(find_operator(target, TRUST_NOTHING, name))
        informed[name] = replace(checked, schemas=schemas)
    return informed


@dataclasses.dataclass(frozen=True, kw_only=True)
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
    """A program's live weights, by `safe_path` of their saved names."""

    state: dict[str, Any]
    constants: dict[str, Any]


@paused_gc()
def placed_storages(model: Model, placement: Placement) -> list[tuple[Storage, torch.device]]:
    """List each storage whose data is needed, with the device that it goes to."""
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
