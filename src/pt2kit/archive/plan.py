"""The plan of an archive: all that C++ needs to run its programs, but for the weights' bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from msgspec import Raw
from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.layouts import pickled
from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import state_of
from pt2kit.checks import Checked
from pt2kit.container import Entry, Member, Zip
from pt2kit.container.crc import crc32
from pt2kit.container.payloads import crc_of
from pt2kit.errors import Remedy, UnsupportedError, quote
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import TRUST_ALL, UNLIMITED
from pt2kit.passes.pipeline import optimize
from pt2kit.plans.default_dtype import with_explicit_dtypes
from pt2kit.plans.encoding import (
    CHOSEN_LATER,
    PLAN_VERSION,
    Unplannable,
    constant_form,
    device_fields,
    encode,
    tag,
)
from pt2kit.plans.expectations import Expectations
from pt2kit.plans.fast_code import FAST_PLAN_VERSION, lower_fast
from pt2kit.plans.input_checks import constant_text, lower_checks
from pt2kit.plans.layouts import required_layouts
from pt2kit.plans.lowering import inline_objects, lower_as_traced, lower_program, refusing
from pt2kit.plans.wiring import Wiring
from pt2kit.plans.without_python import without_python
from pt2kit.schema.arguments import description_of, value_name, variant
from pt2kit.schema.devices import DeviceMap
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME
from pt2kit.schema.program import Argument, Device, SymInt, TensorMeta
from pt2kit.schema.values import ScriptObject, Storage, Tensor, Value, lacks_data, tensors_in

#: Where programs and their weights lie. What is not a bare storage there went into the plan.
_SOURCES: Final = (
    *(paths.MODELS, paths.OURS + paths.MODELS, paths.WEIGHTS, paths.CONSTANTS),
    *(paths.FLAT_PROGRAM, *pickled.FLAT_TABLES.values()),
)
_INTEGERS: Final = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def plans_for(entries: Sequence[Entry]) -> dict[str, bytes]:
    """Make the plans of an archive that is yet to be written, as a loader would read it."""
    payloads = dict(entries)
    preview = Zip(entries).preview("The archive")
    with Reader(preview, UNLIMITED, TRUST_ALL, verify=False, warn=lambda *_: None) as reader:
        try:
            plan = plan_of(reader, lambda member: crc_of(payloads[member.name]))
            return {paths.PLAN: plan, paths.FAST_PLAN: fast_plan_of(reader, plan)}
        except UnsupportedError as error:
            remedy = Remedy("Pass {cpp}, and run it from Python.", cpp=False)
            raise UnsupportedError(error.problem, remedy) from None


def plan_of(
    reader: Reader, crc: Callable[[Member], int] = crc_of, *, as_traced: bool = False
) -> bytes:
    """Make the plan. With `as_traced` it trusts a call's layouts and dtypes, as the first did."""
    programs = {name: _runnable(reader, name) for name in reader.program_names}
    if not programs:
        raise UnsupportedError(f"{reader.label}: has no exported program for C++ to run.")
    reader.join(programs, {})
    devices = DeviceMap(CHOSEN_LATER)
    directory = reader.directory
    devices.used.update(*(checked.usage.devices for checked in programs.values()))
    weights = _Weights(programs, devices, directory.root)
    with paused_gc():
        entries = [
            _entry(name, checked, weights, devices, as_traced) for name, checked in programs.items()
        ]
    sources = [
        (name, member.size, crc(member))
        for name, member in sorted(directory.members.items())
        if name.startswith(_SOURCES) and name not in weights.bare_members
    ]
    extra = paths.FLAT_EXTRA if directory.is_flat else paths.EXTRA, paths.BINARY_EXTRA
    return encode([PLAN_VERSION, sources, extra, weights.storages, weights.weights, entries])


def fast_plan_of(reader: Reader, plan: bytes) -> bytes:
    """Make the code of each program for the option ``fast``. It belongs to that very `plan`."""
    programs = {name: _runnable(reader, name) for name in sorted(reader.program_names)}
    devices = DeviceMap(CHOSEN_LATER)
    devices.used.update(*(checked.usage.devices for checked in programs.values()))
    entries = []
    with paused_gc():
        for name, checked in programs.items():
            explicit = with_explicit_dtypes(checked)
            optimized = optimize(explicit, DeviceMap())
            entries.append(
                (name, lower_fast(explicit, optimized, devices, required_layouts(checked)))
            )
    return encode([FAST_PLAN_VERSION, crc32(plan, 0), entries])


def _runnable(reader: Reader, name: str) -> Checked:
    return without_python(reader.program(name, samples=False), TRUST_ALL)


def _entry(
    name: str, checked: Checked, weights: _Weights, devices: DeviceMap, as_traced: bool
) -> object:
    model = checked.model
    expected = Expectations(checked, as_torch=as_traced)
    if as_traced:
        code = lower_as_traced(checked, devices)
    else:
        code = lower_program(with_explicit_dtypes(checked), devices, required_layouts(checked))
    by_name = model.weights()
    taken = [(key, given.kind, by_name[key]) for key, given in checked.weight_inputs.items()]
    taken += [
        (key, "custom_obj", model.table(table)[key]) for table, key in inline_objects(checked)
    ]
    uses = []
    for key, kind, value in taken:
        with refusing(model.where, f"the weight {quote(key)}"):
            if kind == "tensor_constant" and isinstance(value, Tensor):
                value = replace(value, requires_grad=False)
            uses.append((key, kind, weights.number_of(value, (name, key))))
    inputs = [_port(one.label, one.arg, checked, expected) for one in checked.user_inputs]
    returned = Wiring(checked, list(checked.weight_inputs)).returned
    outputs = [_port(one.label, one.arg, checked, expected) for one in returned]
    return name, inputs, outputs, uses, lower_checks(checked, expected, as_traced), code


def _port(label: str, arg: Argument, checked: Checked, expected: Expectations) -> object:
    key = variant(arg)[0]
    meta = description_of(arg, checked.graph)
    if isinstance(meta, TensorMeta):
        dtype = DTYPE_BY_CODE[meta.dtype].name
        sizes = [-1 if size.as_int is None else size.as_int for size in meta.sizes]
        names = ", ".join(expected.name_of(checked.size_of(size)) for size in meta.sizes)
        return label, "tensor", dtype, sizes, f"{dtype}[{names}]"
    if value_name(arg) is None:
        return label, "constant", "", [], constant_text(arg)
    kind = "object" if key == "as_custom_obj" else key.removeprefix("as_sym_")
    text = expected.name_of(checked.size_of(meta)) if isinstance(meta, SymInt) else kind
    return label, kind, "", [], text


class _Weights:
    """The tables of storages and of weights, which all the programs have in common."""

    def __init__(self, programs: Mapping[str, Checked], devices: DeviceMap, root: str) -> None:
        self.storages: list[object] = []
        self.weights: list[tuple[bytes, bool]] = []
        #: Those whose bytes are one storage and nothing else.
        self.bare_members: set[str] = set()
        self._devices = devices
        self._root = root
        state = {weight for one in state_of(programs, {}) for weight in one.weights}
        tables = {name: checked.model.weights() for name, checked in programs.items()}
        tensors = (t for model, name in state for t in tensors_in(tables[model][name]))
        self._state = state
        self._state_storages = {tensor.storage for tensor in tensors}
        self._storages: dict[tuple[Storage, Device], int] = {}
        self._weights: dict[object, int] = {}

    def number_of(self, value: Value, name: tuple[str, str]) -> int:
        if is_object := isinstance(value, ScriptObject):  # Any method may write to its tensors.
            self._state_storages.update(tensor.storage for tensor in tensors_in(value))
        form = encode(self._form(value))
        if (key := value if is_object else form) not in self._weights:
            self._weights[key] = len(self.weights)
            self.weights.append((form, is_object or name in self._state))
        return self._weights[key]

    def _form(self, value: Value) -> Any:
        if isinstance(value, Tensor):
            return self._quantized(value) if value.quantizer else self._tensor(value)
        if isinstance(value, ScriptObject):
            return tag("object", (value.class_name, self._form(value.state)))
        if isinstance(value, dict):
            return constant_form({key: Raw(encode(self._form(v))) for key, v in value.items()})
        if isinstance(value, list | tuple):
            return constant_form(type(value)(Raw(encode(self._form(item))) for item in value))
        if hasattr(value, "meta"):
            raise Unplannable(
                "has no fake tensors, and of a tensor subclass only the inner tensors of a frozen "
                "weight. program.run_decompositions({}) unwraps any other"
            )
        return constant_form(value)

    def _tensor(self, tensor: Tensor) -> Raw:
        if tensor.cls is not None:
            raise Unplannable(f"has no tensor subclass {quote(str(tensor.cls))} without Python")
        if lacks_data(tensor):
            raise Unplannable("needs its data, and it was saved without any")
        number = -1 if tensor.storage is None else self._storage(tensor.storage, tensor.device)
        view = tensor.dtype.name, tensor.sizes, tensor.strides, tensor.offset
        return tag("tensor", (number, *view, tensor.requires_grad, tensor.conj, tensor.neg))

    def _quantized(self, tensor: Tensor) -> Raw:
        if tensor.dtype.name not in _INTEGERS:
            raise Unplannable(f"cannot load a tensor of {tensor.dtype.name}")
        integers = replace(tensor, dtype=DTYPE_BY_NAME[_INTEGERS[tensor.dtype.name]])
        return tag("quantized", [self._tensor(integers), *map(self._form, tensor.quantizer[1:])])

    def _storage(self, storage: Storage, device: Device) -> int:
        if (storage, device) not in self._storages:
            if not isinstance(member := storage.data, Member):
                raise Unplannable("cannot read a tensor that lies inside a pickle")
            outer = member.parent or member
            name = outer.name.removeprefix(self._root)
            if outer is member:
                self.bare_members.add(name)
            offset = 0 if outer is member else member.start() - outer.plain_source()[1]
            place = encode(device_fields(device, self._devices))
            self._storages[storage, device] = len(self.storages)
            self.storages.append(
                (name, offset, member.size, place, storage in self._state_storages)
            )
        return self._storages[storage, device]
