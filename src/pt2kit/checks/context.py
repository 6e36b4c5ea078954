"""What the checks of one model share."""

from __future__ import annotations

from typing import NoReturn

from pt2kit.errors import CorruptArchiveError, UnsupportedError, quote
from pt2kit.limits import Limits
from pt2kit.schema.dtypes import DTYPE_BY_CODE, LAYOUTS
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.program import Device, SymBool, SymFloat, SymInt, TensorMeta
from pt2kit.syntax.expressions import Expr
from pt2kit.syntax.sizes import LEAVES, nodes_in, parse_size
from pt2kit.versions.newer import unknown
from pt2kit.versions.releases import schema_of

_INT64 = 1 << 63
_MAX_RANK = 64


class Context:
    def __init__(self, model: Model, limits: Limits, is_saving: bool) -> None:
        self.model, self.limits, self.is_saving = model, limits, is_saving
        self.usage = Usage()
        self.sizes: dict[str, Expr] = {}
        self._metas: set[TensorMeta] = set()

    def where(self, place: str) -> str:
        return f"{self.model.where}: {place}"

    def fail(self, place: str, problem: str) -> NoReturn:
        if self.is_saving:
            raise UnsupportedError(f"{self.where(place)}: {problem}.", "Fix that and save again.")
        raise CorruptArchiveError(f"{self.where(place)}: {problem}.")

    def unknown(self, place: str, thing: str) -> NoReturn:
        if (program := self.model.program) is None:  # The values of recorded examples.
            self.fail(place, f"{thing} is unknown")
        raise unknown(f"{self.where(place)}: {thing}", program.torch_version, schema_of(program))

    def require_trust(self, item: str, reason: str, place: str) -> None:
        """`check_model` asks for it at the end, so that one refusal names all that needs it."""
        self.usage.trust.setdefault(item, (reason, self.where(place)))

    def size(self, text: str, place: str) -> Expr:
        if text not in self.sizes:
            self.sizes[text] = parse_size(text, self.limits, self.where(place))
        return self.sizes[text]

    def number(self, value: SymInt | SymFloat | SymBool, place: str) -> Expr | None:
        """The expression of a symbolic number. None for a plain one."""
        expr = value.as_expr
        plain = getattr(value, value.__struct_fields__[1])
        if (expr is None) == (plain is None):
            self.fail(place, "a number must be either plain or an expression")
        if expr is None:
            return None
        hint = expr.hint.as_int if expr.hint else None
        if hint is not None and abs(hint) >= _INT64 << 64:
            self.fail(place, "an example value is out of range")
        return self.size(expr.expr_str, place)

    def dtype(self, code: int | str, place: str) -> None:
        if code not in self.usage.dtypes:
            if code not in DTYPE_BY_CODE:
                self.unknown(place, f"dtype {quote(code)}")
            self.usage.dtypes[code] = place

    def device(self, device: Device, place: str) -> None:
        is_named = device.type.isascii() and device.type.isidentifier()
        if not is_named or not 0 <= (device.index or 0) < 128:
            self.fail(place, f"{quote(device)} is not a device")
        self.usage.devices.add(device)

    def tensor_meta(self, meta: TensorMeta, name: str) -> None:
        if meta in self._metas:
            return
        self._metas.add(meta)
        place = f"value {quote(name)}"
        self.dtype(meta.dtype, place)
        self.device(meta.device, place)
        if meta.layout not in LAYOUTS:
            self.unknown(place, f"layout {meta.layout}")
        self.usage.layouts.add(meta.layout)
        if len(meta.sizes) > _MAX_RANK or len(meta.strides) != len(meta.sizes):
            self.fail(place, "its sizes and strides do not fit each other")
        if meta.requires_grad and not DTYPE_BY_CODE[meta.dtype].is_differentiable:
            self.fail(place, "only a floating-point tensor can require a gradient")
        for number in (*meta.sizes, *meta.strides, meta.storage_offset):
            if (tree := self.number(number, place)) is not None:
                for node in nodes_in(tree):
                    if node.op not in LEAVES:
                        self.usage.functions.setdefault(node.op, place)
            elif not 0 <= (number.as_int or 0) < _INT64:
                self.fail(place, f"{number.as_int} cannot be a size, a stride or an offset")
