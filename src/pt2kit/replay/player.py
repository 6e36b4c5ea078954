"""An open archive's models on one runtime, called with stored inputs from a known seed."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

import torch

from pt2kit.checks import Checked
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.container import File
from pt2kit.errors import CallError, InputError, Pt2Error, UnsupportedError, quote
from pt2kit.limits import Limits, TrustArgument
from pt2kit.objects.decode.values import decoder_without_data
from pt2kit.objects.devices import MapLocation, Placement
from pt2kit.objects.loading import REPLAY_MMAP, Loading, LoadOptions, RunnerOptions
from pt2kit.replay.distance import EXACT, distance
from pt2kit.replay.plain_values import plain_values, snapshot
from pt2kit.replay.randomness import Generators
from pt2kit.replay.state import StateAfter, StateWatch
from pt2kit.runtime.base import Runtime
from pt2kit.runtime.loader import modules_of
from pt2kit.runtime.module import call_flat, state_of_module
from pt2kit.runtime.registry import wanted_by
from pt2kit.runtime.session import first_session, reset_models
from pt2kit.schema.examples import RecordedCall
from pt2kit.schema.program import TensorMeta
from pt2kit.schema.values import Value
from pt2kit.syntax.treespec import leaf_labels, trees_in

#: It ends the name of an input or a weight that a call has changed.
AFTER: Final = " after the call"


class Answer(NamedTuple):
    #: As in `RecordedCall`, but live.
    outputs: dict[str, Any]
    is_random: bool
    state: StateAfter


def open_for_replay(f: File, device: MapLocation, trust: TrustArgument, limits: Limits) -> Loading:
    options = LoadOptions(map_location=device, mmap=REPLAY_MMAP, trust=trust, limits=limits)
    return Loading(f, options)


class Player:
    """Plays calls on `names` and the models that share state with them, as one session."""

    def __init__(
        self, loading: Loading, names: Iterable[str], runtime: str, ignore_machine: bool = False
    ) -> None:
        reader = loading.reader
        wanted = wanted_by(runtime)
        names = reader.select(dict.fromkeys(names), wanted)
        held = set(reader.select(None, wanted))
        called = set(names)
        groups = (group for group in reader.sharing_groups() if not called.isdisjoint(group))
        names += {name for group in groups for name in group if name in held} - called
        options = RunnerOptions(ignore_machine=ignore_machine)
        self.loading = loading
        self.reader = reader
        self._saved = modules_of(loading, names, runtime, options)
        self.session = first_session(self._saved)
        self.states = {name: state_of_module(module) for name, module in self.session.items()}
        self.devices = {device for name in names for device in self._devices_of(name)}
        self.generators = Generators(self.devices)
        self._played: set[str] = set()

    def reset(self) -> None:
        """Go back to the saved state. Only the models that have run can have left it."""
        reset_models(self.session, self._played)
        self._played.clear()

    def signature(self, name: str) -> Checked:
        return self.states[name].signature.checked

    def saved(self, model: str, weight: str) -> Any:
        """A weight as it is in the archive, whatever calls have done to it since."""
        return state_of_module(self._saved[model]).named_weights()[weight]

    def environment(self) -> dict[str, str]:
        """What the answers may depend on, beside the archive."""
        return {
            "torch": str(torch.__version__),
            "runtime": ", ".join(sorted({module.runtime for module in self.session.values()})),
            "device": ", ".join(sorted(map(_device_text, self.devices))) or "cpu",
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "threads": str(torch.get_num_threads()),
            "system": platform.system(),
            "python": platform.python_version(),
            "matmul precision": _matmul_precision(),
        }

    def live(self, value: Value) -> Any:
        """A new copy on the CPU."""
        decoder = decoder_without_data(Placement("cpu"), self.reader.trust, self.reader.limits)
        with ordinary_tensors():
            return decoder(value, f"{self.reader.label}: an example")

    def play(self, call: RecordedCall, watched: Runtime | None = None) -> Answer:
        """Make a call while `generators` are borrowed. `watched` replaces the model's runtime."""
        state = self.states[call.model]
        checked = state.signature.checked
        if blank := next(iter(state.still_blank), None):
            raise UnsupportedError(
                f"{checked.model.where}: the weight {quote(blank)} has no data, so there is no "
                "answer to record or compare.",
                "Use a real device, and fill an archive without weights from a checkpoint first.",
            )
        if len(call.inputs) != (count := len(checked.user_inputs)):
            problem = f"takes {count} inputs, and the example has {len(call.inputs)}"
            raise CallError(f"{self.reader.label}: {quote(call.model)} {problem}.")
        with self.plain_modes():
            before = self.live(call.inputs)
            leaves = self.live(call.inputs)
            leaves = [self._placed(call.model, at, leaf) for at, leaf in enumerate(leaves)]
            self.generators.seed(call.seed)
            seeded = self.generators.states()
            watch = StateWatch(state)
            self._played.add(call.model)
            with self._failing_clearly(call.model, "refuses the inputs"):
                state.signature.check.check_leaves(leaves)
            with self._failing_clearly(call.model, "refuses the call"):
                results = call_flat(self.session[call.model], leaves, watched)
            outputs = self.named_outputs(call.model, results)
            for position, pair in enumerate(zip(before, leaves, strict=True)):
                old, new = (dict(plain_values(f"input {position}", leaf)) for leaf in pair)
                for name, value in new.items():
                    if distance(old.get(name), value, EXACT, may_cast=False).beyond:
                        outputs[name + AFTER] = snapshot(value)
            is_random = not all(map(torch.equal, seeded, self.generators.states()))
            return Answer(outputs, is_random, watch.state())

    def named_outputs(self, model: str, results: list[Any]) -> dict[str, Any]:
        labels = leaf_labels(self.signature(model).call.outputs, "output")
        outputs: dict[str, Any] = {}
        if len(set(labels)) != len(results):
            labels = [f"output[{position}]" for position in range(len(results))]
        for label, result in zip(labels, results, strict=True):
            outputs |= {name: snapshot(value) for name, value in plain_values(label, result)}
        return outputs

    def knows_keys(self, model: str) -> bool:
        """Whether the archive has the fields of each output's container. Old ones may not."""
        trees = trees_in(self.signature(model).call.outputs)
        return all(tree.keys is not None for tree in trees if tree.children)

    @contextlib.contextmanager
    def plain_modes(self) -> Iterator[None]:
        """Switch off the caller's modes, on which the answers must not depend."""
        with ordinary_tensors(), torch.no_grad(), contextlib.ExitStack() as regions:
            for kind in {"cpu", *(device.type for device in self.devices)}:
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    regions.enter_context(torch.autocast(kind, enabled=False))
            yield

    def _devices_of(self, name: str) -> Iterator[torch.device]:
        if (own := self.states[name].runtime.device) is not None:
            yield own
        else:
            devices = map(self.loading.placement, self.signature(name).usage.devices)
            yield from (device for device in devices if device.type != "meta")

    def _placed(self, name: str, position: int, leaf: Any) -> Any:
        """Move an input, which has no device of its own, to where the model takes it."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        meta = self.signature(name).user_inputs[position].description
        saved = meta.device if isinstance(meta, TensorMeta) else None
        device = self.states[name].runtime.device
        if device is not None and (saved is None or saved.type == device.type):
            return leaf.to(device)
        return leaf if saved is None else leaf.to(self.loading.placement(saved))

    @contextlib.contextmanager
    def _failing_clearly(self, name: str, refusal: str) -> Iterator[None]:
        where = f"{self.reader.label}: {quote(name)}"
        try:
            yield
        except InputError as error:
            raise CallError(f"{where} {refusal}. {error.problem}", error.remedy) from error
        except (Pt2Error, MemoryError):
            raise
        except Exception as error:  # Operators raise all kinds.
            first = str(error).strip().partition("\n")[0].rstrip(".")
            raise CallError(f"{where} failed with {type(error).__name__}: {first}.") from error


def _device_text(device: torch.device) -> str:
    name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else str(device)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch declines once the precision was set for single backends.
        return "by backend"
