"""A pickle stream to inert values. A name in the stream is recorded, never looked up."""

from __future__ import annotations

import io
import pickletools
import struct
from collections.abc import Callable
from typing import Any, Final

from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits
from pt2kit.schema.values import Global, Object, ScriptObject, Storage, Tensor, Value, children
from pt2kit.syntax.pickle_calls import StorageUse, call, construct, set_state, storage_use

_LITERALS: Final = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT BINUNICODE SHORT_BINUNICODE
    BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8""".split()  # noqa: SIM905
)
_FRESH: Final[dict[str, Callable[[], Value]]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": lambda: Object(Global("builtins", "set"), ([],)),
}
_OLD_MODULES: Final = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_OLD_BUILTINS: Final = {"long": "int", "unicode": "str", "xrange": "range"}
# Memo references let a short stream describe a huge tree, which every later walk would pay for.
_VALUES_PER_BYTE: Final = 16

#: Reads the ``torch.save`` file that a bare pickle embeds for a tensor.
Embedded = Callable[[bytes], Value]


def read_pickle(
    data: bytes,
    find: Callable[[str], Storage],
    limits: Limits,
    where: str,
    embedded: Embedded | None = None,
) -> Value:
    """`find` gives the storage under a key, or raises KeyError."""
    value = read_next(io.BytesIO(data), len(data), find, limits, where, embedded)
    if isinstance(value, StorageUse):
        raise CorruptArchiveError(f"{where}: holds a bare storage.", "Save the program again.")
    return value


def read_next(
    stream: io.BytesIO,
    size: int,
    find: Callable[[str], Storage],
    limits: Limits,
    where: str,
    embedded: Embedded | None = None,
) -> Value:
    """Read one pickle of several. Unlike `read_pickle`, it may return a `StorageUse`."""
    limits.enforce("json_bytes", size, where)
    machine = _Machine(find, embedded, limits, where, budget=_VALUES_PER_BYTE * size + 64)
    try:
        for opcode, operand, _ in pickletools.genops(stream):
            machine.step(opcode.name, operand)
        (value,) = machine.stack
        if not isinstance(value, StorageUse):
            machine.measure(value, 0)
    except (ValueError, TypeError, LookupError, OverflowError, struct.error, Warning) as error:
        raise CorruptArchiveError(
            f"{where}: cannot read the pickle ({quote(str(error))})."
        ) from error
    return value


class _Machine:
    def __init__(
        self,
        find: Callable[[str], Storage],
        embedded: Embedded | None,
        limits: Limits,
        where: str,
        budget: int,
    ) -> None:
        self.find, self.embedded, self.limits, self.where = find, embedded, limits, where
        self.budget = budget
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, name: str, operand: Any) -> None:
        stack = self.stack
        if name in _LITERALS:
            stack.append(operand)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            self.memo[operand] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self.memo[operand])
        elif name == "MEMOIZE":
            self.memo[len(self.memo)] = stack[-1]
        elif name == "MARK":
            self.marked.append(stack)
            self.stack = []
        elif name in _FRESH:
            stack.append(_FRESH[name]())
        elif name in ("TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(tuple(self.pop(int(name[-1]))))
        elif name in ("TUPLE", "LIST", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS"):
            self.stack = self.marked.pop()
            self.collect(name, stack)
        elif name in ("APPEND", "SETITEM"):
            self.collect(f"{name}S", self.pop(1 if name == "APPEND" else 2))
        elif name not in ("PROTO", "FRAME", "STOP"):
            self.apply(name, operand)

    def pop(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("the stack is empty")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def collect(self, name: str, items: list[Any]) -> None:
        if name in ("TUPLE", "LIST"):
            self.stack.append(tuple(items) if name == "TUPLE" else items)
            return
        if name == "FROZENSET":
            self.stack.append(Object(Global("builtins", "frozenset"), (items,)))
            return
        match name, self.stack[-1]:
            case ("APPENDS", list(target) | Object(items=target)):
                target.extend(items)
            case ("ADDITEMS", Object(Global("builtins", "set"), (list(target),))):
                target.extend(items)
            case ("SETITEMS", dict() | Object() as mapping):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    self.measure(key, 0)  # Before it is hashed, which recurses without a check.
                    if isinstance(mapping, dict):
                        mapping[key] = item
                    else:
                        mapping.entries.append((key, item))
            case _:
                raise ValueError(f"{name} has no container")

    def apply(self, name: str, operand: Any) -> None:
        if name in ("GLOBAL", "STACK_GLOBAL"):
            value: Value = _global(*(operand.split(" ") if name == "GLOBAL" else self.pop(2)))
        elif name == "BINPERSID":
            value = storage_use(self.stack.pop(), self.find)
        elif name == "BYTEARRAY8":
            value = Object(Global("builtins", "bytearray"), (bytes(operand),))
        elif name == "BUILD":
            value = set_state(*self.pop(2))
        elif name in ("REDUCE", "NEWOBJ"):
            factory, args = self.pop(2)
            if not isinstance(factory, Global) or not isinstance(args, tuple):
                raise ValueError("a call is not of a name with a tuple of arguments")
            value = (
                call(factory, args, self.embedded) if name == "REDUCE" else construct(factory, args)
            )
        else:
            raise ValueError(f"opcode {name} is not supported")
        self.stack.append(value)

    def measure(self, value: Value, depth: int) -> None:
        """Refuse cycles, deep nesting, and more values than the stream could spell out."""
        self.budget -= 1 + (len(value) >> 4 if isinstance(value, (str, bytes)) else 0)
        if self.budget < 0:
            raise ValueError("it repeats its values too often")
        if isinstance(value, StorageUse):
            raise ValueError("a storage belongs to no tensor")
        if isinstance(value, (tuple, list, dict, Object, Tensor, ScriptObject)):
            self.limits.enforce("nesting", depth + 1, self.where)
            for child in children(value):
                self.measure(child, depth + 1)


def _global(module: object, name: object) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("a global is not named by text")
    if module == "__builtin__":
        name = _OLD_BUILTINS.get(name, name)
    return Global(_OLD_MODULES.get(module, module), name)
