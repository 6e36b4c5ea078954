"""Which sizes may be 1, for a build that has no program, from the addresses in its C++.

The code is right when each dynamic size is 2 or more. It stays right at 1 if no tensor becomes
empty, and every access either loops over the dimension or takes only its first or last position.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Final, NamedTuple

from pt2kit.archive.builds.generated_cpp import listed_sizes
from pt2kit.errors import Pt2Error
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import evaluate_size, normal_form, parse_size

_WORD = re.compile(r"[A-Za-z_]\w*")
_PUNCTUATION = re.compile(r"[(),]")
_SYMBOL = re.compile(r"\bs\d+\b")
_READ = re.compile(r"int64_t (s\d+) = \w+_(?:size|stride)\[")
_NUMBER = re.compile(r"(?:int64_t|auto) (p?s\d+) = (.*);")
_ARRAY = re.compile(r"int64_t \*?(\w+)(?:\[\])? ?= ?(?:\{(.*)\}|nullptr);")
_NEW = re.compile(r"aoti_torch_empty_strided\(\d+, (\w+), (\w+),.*&(\w+)_handle\)")
_MOVE = re.compile(r"^\s*(?:auto )?(\w+) = std::move\((\w+)\)")
_VIEW = re.compile(r"reinterpret_tensor_wrapper(?=\()")
_NAMED_VIEW = re.compile(r"^\s*(?:auto )?(\w+) = (?:wrap_with_raii_handle_if_needed\()?$")
_STATED = re.compile(r"assert_size_stride\((\w+), \{(.*?)\}, \{(.*?)\}")
_CONSTANT = re.compile(r"auto& (\w+) = constants_->at\(")
_CALL = re.compile(r"^\s*(cpp_\w+)(?=\()")
_POINTER = re.compile(r"\((\w+)\.data_ptr\(\)\)")
_KERNEL = re.compile(r"\bvoid\s+(cpp_\w+)\(([^)]*)\)\s*\{")
_LOOP = re.compile(r"for ?\(\w+ (x\d+) ?=(.*?); ?x\d+ ?<(.*?);")
_ABSOLUTE = re.compile(r"\babs(?=\()")
_ALIAS = re.compile(r"auto (\w+_ptr\d+) = (\w+_ptr\d+);")
_ACCESS = re.compile(r"\b(\w+_ptr\d+)(?:\[| \+ )(?:static_cast<\w+>)?(?=\()")
#: The operators that can name a position, as they appear in the names of kernels.
_PICKING = re.compile(r"select|slice|split|unbind|index|gather|scatter|unfold|strided|_fused_\d")
_OTHER_KERNEL = re.compile(r"\b(?:triton|mps_lib)_\w+")
_OTHER_SIZES: Final = 1009
_UNKNOWN: Final = (LookupError, ArithmeticError, ValueError, Pt2Error)


class BufferLayout(NamedTuple):
    """Expressions in the symbols of the inputs' sizes."""

    sizes: list[str]
    strides: list[str]

    def symbols(self, dim: int) -> set[str]:
        return _symbols_in([self.sizes[dim]])


def symbols_that_cannot_be_one(
    wrapper: str, sources: Iterable[str], inputs: Mapping[str, BufferLayout]
) -> set[str]:
    """Find the sizes at which 1 is unsafe. `inputs` are by variable, and `sources` have kernels."""
    symbols = set(_READ.findall(wrapper))
    symbols.update(*(_symbols_in(layout.sizes) for layout in inputs.values()))
    if any(map(_PICKING.search, _OTHER_KERNEL.findall(wrapper))):
        return symbols  # Only kernels for the CPU are read.
    kernels = {}
    for source in sources:
        parts = _KERNEL.split(source)
        for name, parameters, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            kernels[name] = _Kernel([p.split()[-1] for p in parameters.split(",") if p], body)
    walk = _Walk(symbols, dict(inputs), kernels)
    try:
        for line in wrapper.rpartition("::run_impl(")[2].splitlines():
            walk.read(line.partition("//")[0])
    except (LookupError, ValueError):
        return symbols  # The source is in a form that is not known.
    return walk.doubtful


class _Kernel(NamedTuple):
    parameters: list[str]
    body: str


class _Walk:
    """Goes through the function that calls the kernels, and keeps the layout of each tensor."""

    def __init__(
        self, symbols: set[str], layouts: dict[str, BufferLayout], kernels: Mapping[str, _Kernel]
    ) -> None:
        self.doubtful: set[str] = set()
        self._symbols = symbols
        self._layouts = layouts
        self._kernels = kernels
        self._numbers: dict[str, str] = {}
        self._arrays: dict[str, list[str]] = {}
        self._seen: set[object] = set()
        # Far apart and odd, so that no position is taken for another by chance.
        self._large = {name: _OTHER_SIZES + 202 * n for n, name in enumerate(sorted(symbols))}

    def read(self, line: str) -> None:
        if found := _ARRAY.search(line):
            self._arrays[found[1]] = self._list(found[2] or "")
        elif found := _NEW.search(line):
            self._add(found[3], BufferLayout(self._arrays[found[1]], self._arrays[found[2]]))
        elif found := _CALL.match(line):
            self._read_kernel(found[1], _arguments(line, found.end()))
        elif found := _STATED.search(line):
            self._add(found[1], BufferLayout(self._list(found[2]), self._list(found[3])))
        elif found := _CONSTANT.search(line):
            self._layouts[found[1]] = BufferLayout([], [])
        elif (found := _NUMBER.search(line)) and found[1] not in self._symbols:
            self._numbers[found[1]] = f"({_replaced(found[2], self._numbers)})"
        elif (found := _MOVE.match(line)) and found[2] in self._layouts:
            self._layouts[found[1]] = self._layouts[found[2]]
        for view in _VIEW.finditer(line):
            layout = self._read_view(_arguments(line, view.end()))
            if named := _NAMED_VIEW.match(line, 0, view.start()):
                self._layouts[named[1]] = layout

    def _add(self, name: str, layout: BufferLayout) -> None:
        self._layouts[name] = layout
        self._require_elements(layout.sizes)

    def _list(self, text: str) -> list[str]:
        return [str(size) for size in listed_sizes(_replaced(text, self._numbers)).values()]

    def _read_view(self, arguments: list[str]) -> BufferLayout:
        tensor, _, sizes, strides, offset = arguments
        layout = BufferLayout(self._arrays[sizes], self._arrays[strides])
        self._require_elements(layout.sizes)
        terms = [f"x{dim}*({stride})" for dim, stride in enumerate(layout.strides)]
        loops = {f"x{dim}": size for dim, size in enumerate(layout.sizes)}
        address = " + ".join([_replaced(offset, self._numbers), *terms])
        self._check(self._layouts.get(tensor), address, loops, may_pick=offset != "0L")
        return layout

    def _read_kernel(self, name: str, arguments: list[str]) -> None:
        kernel = self._kernels[name]
        given = dict(zip(kernel.parameters, arguments, strict=True))
        numbers = {
            parameter: f"({_replaced(text, self._numbers)})"
            for parameter, text in given.items()
            if parameter.startswith("ks")
        }
        layouts = {
            parameter: self._layouts.get(found[1])
            for parameter, text in given.items()
            if (found := _POINTER.search(text))
        }
        if (call := repr((name, numbers, layouts))) in self._seen:
            return
        self._seen.add(call)
        checked = _checked_symbols(kernel.body, numbers)
        may_pick = bool(_PICKING.search(name))
        loops: dict[str, str] = {}
        for line in kernel.body.splitlines():
            if "_ptr" not in line and "for" not in line:
                continue
            if found := _LOOP.search(line):
                loops[found[1]] = end = _replaced(found[3], numbers)
                if "div_floor" not in end:  # The loop over whole vectors may well be empty.
                    self._require_elements([end])
            elif found := _ALIAS.search(line):
                layouts[found[1]] = layouts.get(found[2])
            for access in _ACCESS.finditer(line):
                if access[1] in layouts:
                    address = _replaced(",".join(_arguments(line, access.end())), numbers)
                    self._check(layouts[access[1]], address, loops, may_pick, checked)

    def _check(
        self,
        layout: BufferLayout | None,
        address: str,
        loops: Mapping[str, str],
        may_pick: bool,
        checked: Collection[str] = (),
    ) -> None:
        """Note the sizes for which one access may fall outside its tensor.

        `loops` has the end of each loop. The code itself keeps within the `checked` sizes.
        """
        if layout is not None and not _symbols_in(layout.sizes):
            return
        ends = {name: loops[name] for name in set(_WORD.findall(address)) & loops.keys()}
        # A reflection takes a position beside the first for granted.
        mirrors = (_arguments(address, found.end()) for found in _ABSOLUTE.finditer(address))
        reflected = {word for texts in mirrors for word in _WORD.findall(" ".join(texts))}
        looped = _SYMBOL.findall(" ".join(ends[name] for name in ends.keys() - reflected))
        if layout is None:
            self.doubtful.update(self._symbols.difference(looped) if may_pick else ())
            return
        for symbol in _symbols_in(layout.sizes) - self.doubtful:
            dims = [dim for dim in range(len(layout.sizes)) if symbol in layout.symbols(dim)]
            fixed = len(dims) - looped.count(symbol)
            is_checked = symbol in checked
            safe = (self._is_safe(symbol, layout, dim, address, ends, is_checked) for dim in dims)
            if fixed > 0 and sum(safe) < fixed:
                self.doubtful.add(symbol)

    def _is_safe(
        self,
        symbol: str,
        layout: BufferLayout,
        dim: int,
        address: str,
        ends: Mapping[str, str],
        is_checked: bool,
    ) -> bool:
        """Whether the position in `dim` is at an end, or is an index that the code checks."""
        try:
            size = _value(layout.sizes[dim], self._large)
            stride = _value(layout.strides[dim], self._large)
            # Dimensions may have been flattened into one.
            period = size if size % self._large[symbol] else self._large[symbol]
            firsts = dict.fromkeys(ends, 0)
            lasts = {name: _value(end, self._large) - 1 for name, end in ends.items()}
            address = re.sub(r"\bx\d+_inner\b", "0", address)
            positions = {
                _value(address, self._large | corner) // stride % period
                for corner in (firsts, lasts)
            }
        except _UNKNOWN:
            return is_checked
        return positions in ({0}, {period - 1}) or (is_checked and len(positions) > 1)

    def _require_elements(self, sizes: Iterable[str]) -> None:
        for size in set(sizes) - self._seen:
            self._seen.add(size)
            for symbol in _symbols_in([size]) - self.doubtful:
                with contextlib.suppress(*_UNKNOWN):
                    if _value(size, self._large | {symbol: 1}) > 0:
                        continue
                self.doubtful.add(symbol)


def _checked_symbols(body: str, numbers: Mapping[str, str]) -> set[str]:
    bounds = re.findall(r"index out of bounds: .*< (ks\d+)\"", body)
    return _symbols_in(numbers[name] for name in bounds)


def _symbols_in(texts: Iterable[str]) -> set[str]:
    return {symbol for text in texts for symbol in _SYMBOL.findall(text)}


def _replaced(text: str, meanings: Mapping[str, str]) -> str:
    result = _WORD.sub(lambda word: meanings.get(word[0], word[0]), text)
    if len(result) > 1 << 16:
        raise ValueError("the expression is too long")
    return result


def _arguments(line: str, start: int) -> list[str]:
    """What is between the bracket at `start` and its partner, split at the outermost commas."""
    found = []
    depth = 0
    for mark in _PUNCTUATION.finditer(line, start):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            found.append(line[start + 1 : mark.start()].strip())
            start = mark.start()
        if depth == 0:
            return found
    raise ValueError("a bracket is not closed")


def _value(text: str, values: Mapping[str, int]) -> int:
    # Whatever depends on the data of a tensor is checked by the code.
    (plain,) = listed_sizes(re.sub(r"\bu\d+\b", str(_OTHER_SIZES), text)).values()
    tree = normal_form(parse_size(str(plain), DEFAULT_LIMITS, ""))
    return evaluate_size(tree, {Expr("Symbol", (name, ())): n for name, n in values.items()})
