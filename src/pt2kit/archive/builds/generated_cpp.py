"""What a build's generated C++ says of its weights, inputs and outputs.

The library takes any bytes for any weight or input and cannot be asked what it expects. The
source that torch packages beside it spells that out, and can be read without running anything.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Final, Literal

import msgspec

from pt2kit.container import Payload, read_all
from pt2kit.limits import Limits
from pt2kit.schema.dtypes import DTYPE_BY_NAME, DType

#: A whole number, an expression in the infix form of `syntax.sizes`, or None if it is not known.
Size = int | str | None

_NUMBER: Final = r"(\d{1,19})"
_NAME: Final = r"\w{1,200}"
_COUNTS = re.compile(rf"AOTInductorModelBase\({_NUMBER},\s+{_NUMBER},\s+{_NUMBER},([^{{]{{,400}})")
_FIELD = re.compile(rf"constants_info_\[{_NUMBER}\]\.({_NAME}) = (.*);")
_INPUT = re.compile(rf'inputs_info_\[{_NUMBER}\]\.name = "({_NAME})"')
_RAW: Final = r'R"\(.*\)"'
_SPEC = re.compile(rf'^ *(in|out)_spec_ =\s+(?:({_RAW}(?:\r?\n *{_RAW})*)|(".*"))\s*;', re.M)
#: The compiler names its copy of a weight after the original's variable and the device.
_COPY = re.compile(rf"({_NAME})_(?:cpu|cuda|xpu|mps|mtia)\d{{1,3}}")
_WORD = re.compile(r"\w+")
_COMMENT = re.compile(r"//.*")
_POINTER = re.compile(rf"\((const |)[\w:]{{1,40}}\*\)\(({_NAME})\.data_ptr\(\)\)")
#: Of torch's own operators, one that writes takes its target first.
_TARGET = re.compile(rf"\(aoti_torch_\w+_(?:out)?\((?:\w+\(){{,2}}({_NAME}),")
_OPERANDS = re.compile(r"\(aoti_torch_(?:cpu|cuda|xpu|mps)_\w+\((.*)")
_CHECKS: Final = {
    "dtype": re.compile(rf"int32_t ({_NAME})_expected_dtype = aoti_torch_dtype_({_NAME})\("),
    "device": re.compile(rf'<< ({_NAME})_expected_device_type << "\d{{,3}}\(({_NAME})\)'),
    "size": re.compile(rf"if \({_NUMBER} != ({_NAME})_size\[(\d\d?)\]\)"),
    "stride": re.compile(rf"if \({_NUMBER} != ({_NAME})_stride\[(\d\d?)\]\)"),
    "bound": re.compile(rf"if \(({_NAME})_size\[(\d\d?)\] ([<>]) {_NUMBER}\)"),
    "symbol": re.compile(rf"int64_t ({_NAME}) = ({_NAME})_(size|stride)\[(\d\d?)\];"),
    "both": re.compile(rf"assert_size_stride\(({_NAME}), \{{(.{{,999}}?)\}}, \{{(.{{,999}}?)\}}"),
}
_SPELLINGS: Final = {
    "static_cast<int64_t>": "",
    "c10::div_floor_integer": "FloorDiv",
    "std::max": "Max",
    "std::min": "Min",
}


class CompiledWeight(msgspec.Struct):
    """A weight, as the code takes it. One in an opaque layout, such as oneDNN's, has no dtype."""

    fqn: str
    dtype: DType | None
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    #: The room that its storage has in a blob.
    room: int
    #: Empty for the device of the build.
    device: str
    is_parameter: bool
    is_buffer: bool
    #: The weight that it seems to be a copy of, made for another device during the compile.
    copy_of: str = ""
    #: Whether the code computes other constants from it, once and not on each call.
    is_folded: bool = False
    #: What the code does with it. It is not known what a custom operator or a GPU kernel does.
    use: Literal["reads", "writes", "only writes", "unknown"] = "unknown"

    @property
    def is_written(self) -> bool:
        return self.use in ("writes", "only writes")


class CompiledInput(msgspec.Struct):
    """A tensor among the inputs. The dicts are keyed by dimension."""

    dtype: DType | None = None
    device: str = ""
    sizes: dict[int, Size] = {}
    strides: dict[int, Size] = {}
    lows: dict[int, int] = {}
    highs: dict[int, int] = {}
    #: The variable that holds it.
    name: str = ""
    is_read: bool = True
    is_written: bool = False

    @property
    def rank(self) -> int:
        return max((*self.sizes, *self.strides, *self.lows, *self.highs), default=-1) + 1


class GeneratedCode(msgspec.Struct):
    #: In the order of the blob. Those that the code computes from the others are left out.
    constants: list[CompiledWeight]
    #: Whether their data is inside the library.
    has_weights: bool
    #: None if the source does not describe them.
    inputs: list[CompiledInput] | None
    output_count: int
    #: The compiler's options that choose instructions, such as ``-march=native``.
    machine_flags: list[str]
    #: The tensors among the inputs.
    input_count: int
    #: The tree specs under ``in`` and ``out``, where the source has them.
    specs: dict[str, str]
    #: False up to torch 2.7, whose libraries cannot be handed a tensor to read.
    takes_weights: bool


def read_generated_code(
    files: Mapping[str, Payload], limits: Limits, where: str
) -> GeneratedCode | None:
    """Read a build's source. Return None if it has none, or none in a form that is known."""
    text = wrapper_source(files, limits, where)
    if (counts := _COUNTS.search(text)) is None:
        return None
    input_count, output_count, constant_count = map(int, counts.group(1, 2, 3))
    fields: dict[str, dict[str, str]] = {}
    for number, key, value in _FIELD.findall(text):
        fields.setdefault(number, {})[key] = value
    if len(fields) != constant_count:
        return None
    if text.count("inputs_info_[") < input_count or text.count("outputs_info_[") < output_count:
        return None
    try:
        given = [of for of in fields.values() if of["from_folded"] != "true"]
        constants = {of["name"][1:-1]: _constant(of) for of in given}
    except (KeyError, ValueError):
        return None
    _find_uses(constants, text)
    fqns = {of.get("name", ""): of.get("original_fqn") for of in fields.values()}
    _find_copies(list(constants.values()), fqns)
    command = text.partition("// Compile cmd")[2]
    return GeneratedCode(
        list(constants.values()),
        has_weights="false" not in counts[4],
        inputs=_inputs(text, input_count),
        output_count=output_count,
        machine_flags=list(dict.fromkeys(re.findall(r" (-m[\w=.+-]+)", command))),
        input_count=input_count,
        specs={side: _string(raw, escaped) for side, raw, escaped in _SPEC.findall(text)},
        takes_weights="UpdateUserManagedConstantBuffer" in text,
    )


def wrapper_source(files: Mapping[str, Payload], limits: Limits, where: str) -> str:
    """The source that calls the kernels. It is empty if the build has none."""
    names = [name for name in files if name.endswith(".cpp")]
    if (name := max(names, key=lambda name: ".wrapper." in name, default=None)) is None:
        return ""
    limits.enforce("json_bytes", files[name].size, f"{where}/{name}")
    return read_all(files[name]).decode(errors="replace")


def _string(raw: str, escaped: str) -> str:
    """A C++ string, which is a raw literal on each of some lines or one with escapes."""
    try:
        return json.loads(escaped) if escaped else "".join(re.findall(r'R"\((.*)\)"', raw))
    except ValueError:
        return ""


def _find_uses(constants: Mapping[str, CompiledWeight], text: str) -> None:
    """Note how the code uses `constants`, by variable. Each function also declares them once."""
    before, _, body = text.rpartition("::run_impl(")
    folding = before.rpartition("::_const_run_impl(")[2].partition("static void check_input")[0]
    in_folding = Counter(_WORD.findall(folding))
    body = _COMMENT.sub("", body)
    uses = Counter(_WORD.findall(body))
    pointers = Counter(_POINTER.findall(body))
    targets = Counter(_TARGET.findall(body))
    operands = Counter(_WORD.findall(" ".join(_OPERANDS.findall(body))))
    for name, constant in constants.items():
        constant.is_folded = in_folding[name] > 1
        if pointers["", name] or targets[name]:
            is_read = uses[name] - 1 > pointers["", name]
            constant.use = "writes" if is_read else "only writes"
        elif pointers["const ", name] + operands[name] == uses[name] - 1:
            constant.use = "reads"


def _find_copies(constants: list[CompiledWeight], fqns: Mapping[str, str | None]) -> None:
    """Note which constants are copies. `fqns` are by variable, and both are still in quotes."""
    by_fqn = {f'"{constant.fqn}"': constant for constant in constants}
    for copy in constants:
        match = _COPY.fullmatch(copy.fqn)
        original = by_fqn.get(fqns.get(f'"{match[1]}"') or "") if match else None
        if original and (original.dtype, original.sizes) == (copy.dtype, copy.sizes):
            copy.copy_of = original.copy_of or original.fqn


def _constant(fields: dict[str, str]) -> CompiledWeight:
    sizes, strides = (
        tuple(map(int, re.findall(_NUMBER, fields[key]))) for key in ("shape", "stride")
    )
    is_strided = "strided" in fields["layout"].lower() and len(sizes) == len(strides)
    # Older releases put a cast around it.
    dtype = DTYPE_BY_NAME.get(fields["dtype"].rpartition("cached_torch_dtype_")[2].rstrip(")"))
    return CompiledWeight(
        fqn=fields["original_fqn"][1:-1],
        dtype=dtype if is_strided else None,
        sizes=sizes,
        strides=strides,
        offset=int(fields["offset"]),
        room=int(fields["data_size"]),
        device=fields.get("device_type", "").removeprefix("cached_torch_device_type_"),
        is_parameter="::Parameter" in fields["type"],
        is_buffer="::Buffer" in fields["type"],
    )


def _inputs(text: str, count: int) -> list[CompiledInput] | None:
    inputs = {name: CompiledInput(name=name) for _, name in _INPUT.findall(text)}
    found = {kind: pattern.findall(text) for kind, pattern in _CHECKS.items()}
    other = CompiledInput()  # Takes what is said of the values that are not inputs.
    for name, sizes, strides in reversed(found["both"]):
        if name in inputs:
            inputs[name].sizes, inputs[name].strides = map(listed_sizes, (sizes, strides))
    for symbol, name, kind, dim in found["symbol"]:
        of = inputs.get(name, other)
        # A size that is derived from a symbol is read into a variable named after the input.
        size = symbol if re.fullmatch(r"s\d{1,9}", symbol) else None
        (of.sizes if kind == "size" else of.strides).setdefault(int(dim), size)
    for number, name, dim in found["size"]:
        inputs.get(name, other).sizes[int(dim)] = int(number)
    for number, name, dim in found["stride"]:
        inputs.get(name, other).strides[int(dim)] = int(number)
    for name, dim, comparison, number in found["bound"]:
        of = inputs.get(name, other)
        (of.lows if comparison == "<" else of.highs)[int(dim)] = int(number)
    for name, dtype in found["dtype"]:
        inputs.get(name, other).dtype = DTYPE_BY_NAME.get(dtype)
    for name, device in found["device"]:
        inputs.get(name, other).device = device
    body = text.rpartition("::run_impl(")[2]
    written = {name for const, name in _POINTER.findall(body) if not const}
    written.update(_TARGET.findall(body))
    for name, of in inputs.items():
        of.is_written = name in written
        if len(of.sizes) < of.rank:
            # It is named once where it is taken from the list of inputs.
            of.is_read = len(re.findall(rf"\b{name}\b(?!\.(?:reset|sizes|strides)\()", body)) > 1
    is_whole = len(inputs) == count and all(of.dtype for of in inputs.values())
    return list(inputs.values()) if is_whole else None


def listed_sizes(text: str) -> dict[int, Size]:
    """The items of a C++ list of size expressions."""
    for theirs, ours in _SPELLINGS.items():
        text = text.replace(theirs, ours)
    items = [""]
    depth = 0
    for character in re.sub(r"(?<=\d)L+\b", "", text):
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    items = [item.strip() for item in items if item.strip()]
    return {dim: int(i) if re.fullmatch(_NUMBER, i) else i for dim, i in enumerate(items)}
