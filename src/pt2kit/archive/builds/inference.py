"""The signature of a build that came without its program, from what its source says."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

from msgspec.structs import replace

from pt2kit.archive.builds.interfaces import bare_signature
from pt2kit.archive.builds.source import Input, Size
from pt2kit.errors import Pt2Error
from pt2kit.limits import DEFAULT_LIMITS
from pt2kit.schema import program as schema
from pt2kit.schema.codes import STRIDED
from pt2kit.syntax.sizes import parse_size

_FIRST_OWN_SYMBOL = 1_000_000
_LEAF: dict[str, object] = {"type": None, "context": None, "children_spec": []}


class Inferred:
    """The tensors that the code takes. Before torch 2.13, the source leaves some facts out."""

    def __init__(self, inputs: Sequence[Input], device: str) -> None:
        #: False if some size or stride could not be tied to the others.
        self.is_exact = True
        self._fresh = (f"s{number}" for number in itertools.count(_FIRST_OWN_SYMBOL))
        inputs = [
            replace(i, sizes=_readable(i.sizes), strides=_readable(i.strides)) for i in inputs
        ]
        self._by_range: dict[object, set[Size]] = {}
        for of in inputs:
            for dim, size in of.sizes.items():
                if not isinstance(size, int):
                    self._by_range.setdefault(_range(of, dim), set()).add(size)
        self.metas = [self._meta(of, device) for of in inputs]

    def _meta(self, of: Input, device: str) -> schema.TensorMeta:
        assert of.dtype is not None  # `read_source` gives no inputs otherwise.
        sizes = [self._size(of, dim) for dim in range(of.rank)]
        return schema.TensorMeta(
            of.dtype.code,
            tuple(map(_stored, sizes)),
            False,
            schema.Device(of.device or device),
            tuple(map(_stored, self._strides(sizes, of.strides))),
            _stored(0),
            STRIDED,
        )

    def _size(self, of: Input, dim: int) -> int | str:
        if dim in of.sizes:
            size = of.sizes[dim]
        else:
            # The code reads each symbol once. Any other size repeats one, and has its range.
            alike = self._by_range.get(_range(of, dim), set())
            size = next(iter(alike)) if len(alike) == 1 else None
            self.is_exact &= size is not None
        return next(self._fresh) if size is None else size

    def _strides(self, sizes: list[int | str], given: dict[int, Size]) -> list[int | str]:
        """Those that are not given are taken to be dense, and to fall from first to last."""
        known = {dim: stride for dim, stride in given.items() if stride is not None}
        span: int | str = 1
        waiting = [dim for dim in reversed(range(len(sizes))) if sizes[dim] != 1]
        while waiting and len(known) < len(sizes):
            dim = next((dim for dim in waiting if known.get(dim) == span), None)
            if dim is None and isinstance(span, str):
                dim = next((dim for dim in waiting if dim not in known), None)
            if dim is None:
                self.is_exact &= all(dim in known for dim in waiting)
                break
            known.setdefault(dim, span)
            waiting.remove(dim)
            size = sizes[dim]
            is_fixed = isinstance(span, int) and isinstance(size, int)
            span = int(span) * int(size) if is_fixed else f"({span})*({size})"
        return [known[dim] if dim in known else next(self._fresh) for dim in range(len(sizes))]


def signature_of(
    leaves: Sequence[schema.TensorMeta | None], in_spec: str, out_spec: str, output_count: int
) -> schema.Program:
    """A program that takes a tensor for each description, and anything at all for each None."""
    graph = schema.Graph([], [], [], {}, {}, {}, False, {}, {})
    for place, meta in enumerate(leaves):
        name = f"input_{place}"
        if meta is None:
            graph.inputs.append({"as_sym_float": {"as_name": name}})
            graph.sym_float_values[name] = schema.SymFloat(schema.SymExpr(f"zf{place}"))
        else:
            graph.inputs.append({"as_tensor": schema.Name(name)})
            graph.tensor_values[name] = meta
    specs: list[schema.InputSpec] = [{"user_input": schema.UserValue(a)} for a in graph.inputs]
    calls = [schema.CallEntry("", schema.CallSignature([], [], in_spec, out_spec))]
    module = schema.GraphModule(graph, bare_signature(graph, specs, output_count), calls)
    return schema.Program(module, {}, {}, schema.SchemaVersion(*schema.SCHEMA_VERSION), [], "", [])


def flat_specs(input_count: int, output_count: int) -> tuple[str, str]:
    """The trees of a function that takes its inputs by position and returns a list."""
    call = _tree("tuple", [_tree("tuple", [_LEAF] * input_count), _tree("dict", [])])
    return json.dumps([1, call]), json.dumps([1, _tree("list", [_LEAF] * output_count)])


def _tree(kind: str, children: Sequence[object]) -> dict[str, object]:
    context = "[]" if kind == "dict" else "null"
    return {"type": f"builtins.{kind}", "context": context, "children_spec": children}


def _range(of: Input, dim: int) -> object:
    return of.lows.get(dim), of.highs.get(dim)


def _readable(sizes: dict[int, Size]) -> dict[int, Size]:
    return {dim: size if _parses(size) else None for dim, size in sizes.items()}


def _parses(size: Size) -> bool:
    try:
        return not isinstance(size, str) or bool(parse_size(size, DEFAULT_LIMITS, ""))
    except Pt2Error:
        return False


def _stored(size: int | str) -> schema.SymInt:
    return (
        schema.SymInt(None, size) if isinstance(size, int) else schema.SymInt(schema.SymExpr(size))
    )
