"""What one trace knows and assumes, and how a part of it becomes a subgraph.

A subgraph must be given all that it uses. So its code first runs as a rehearsal, which records
nothing in the graph, and notes the values from outside that it reads and writes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Final

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import (
    assume,
    fail_unless,
    memory_of,
    tracing_mode,
    unrecorded,
    version_of,
)
from pt2kit.compat.tracing import symbolic_shapes
from pt2kit.errors import quote
from pt2kit.torchscript.aliases import ScriptAliases, by_memory

SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
TRACED: Final = (torch.Tensor, *SYMBOLIC)
TOO_SHORT: Final = "the program lacks the path that its script takes for a size of 0 or 1"
SHARED_WRITE: Final = "it writes in place to a tensor that is also another one on some paths"
_BOXES: Final = {
    torch.bool: (bool, torch.SymBool),
    torch.int64: (int, torch.SymInt),
    torch.float64: (float, torch.SymFloat),
}


class Untraceable(Exception):
    """A part of the script cannot be a graph. The text says why, and is no sentence yet."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason)
        self.line = line


class Raised(Untraceable):
    """The script raises an error on this path."""


class LostWrite(Untraceable):
    """The script raises an error on this path, and has changed its state."""


def untraceable(error: Exception, subject: str, line: str) -> Untraceable:
    """Any error of a trace, with its innermost line. torch has no common class for them."""
    if isinstance(error, Untraceable):
        return type(error)(str(error), error.line or line)
    reason = quote(str(error).strip().partition("\n")[0], 240)
    return Untraceable(f"{subject} cannot be traced: {reason}", line)


def box_dtype(number: Any) -> torch.dtype | None:
    """The dtype of a tensor that holds this number exactly, or None if it is no number."""
    return next((dtype for dtype, kinds in _BOXES.items() if isinstance(number, kinds)), None)


def boxed(number: Any) -> torch.Tensor:
    return torch.scalar_tensor(number, dtype=box_dtype(number), device="cpu")


def unboxed(tensor: torch.Tensor) -> Any:
    """``item``, but a bool is read as an integer, since torch 2.9 cannot store the other."""
    return tensor.long().item() > 0 if tensor.dtype == torch.bool else tensor.item()


def _expr(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def both(a: Any, b: Any) -> Any:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b


def either(a: Any, b: Any) -> Any:
    if isinstance(a, bool):
        return a or b
    return (b or a) if isinstance(b, bool) else a | b


def decided(condition: Any) -> bool | None:
    """The value of a condition, or None if that depends on the call."""
    shapes = symbolic_shapes()
    if shapes.statically_known_true(condition):
        return True
    return False if shapes.statically_known_false(condition) else None


@dataclasses.dataclass
class Scope:
    """The code of one subgraph. Values are keyed by ``id``."""

    #: The symbols that existed before it.
    outer_symbols: set[Any]
    #: The subgraph's own input for each value from outside. It is None in a rehearsal.
    inputs: dict[int, Any] | None = None
    used: dict[int, Any] = dataclasses.field(default_factory=dict)
    made: dict[int, Any] = dataclasses.field(default_factory=dict)
    versions: dict[int, int] = dataclasses.field(default_factory=dict)

    def inner(self, value: Any) -> Any:
        if self.inputs is not None:
            return self.inputs.get(id(value), value)
        if id(value) not in self.made:
            self.used[id(value)] = value
            if isinstance(value, torch.Tensor):
                self.versions.setdefault(id(value), version_of(value))
        return value

    def aliases_of(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """The tensors from outside that share its memory."""
        tensors = (self.used[key] for key in self.versions)
        return [one for one in tensors if memory_of(one) == memory_of(tensor)]

    def written(self) -> list[torch.Tensor]:
        tensors = ((self.used[key], version) for key, version in self.versions.items())
        return [tensor for tensor, version in tensors if version_of(tensor) != version]


class Tracer:
    """Every computation of the interpreter goes through `apply`.

    Args:
        given: The inputs.
        sizes: Their dynamic sizes.
        guards_sizes: Follow only the sample's side of a test of sizes, and refuse other calls.
    """

    def __init__(self, given: Any, sizes: Sequence[torch.SymInt], guards_sizes: bool) -> None:
        #: By their memory, the tensors whose strides each call decides.
        self.given = by_memory(given)
        self.guards_sizes = guards_sizes
        self._mode = tracing_mode()
        self.shape_env = self._mode.shape_env
        self._scopes: list[Scope] = []
        self._sizes = sizes
        self.aliases = ScriptAliases()
        #: Whether a subgraph has made a tensor contiguous that is not so in the script.
        self.has_new_strides = False
        #: By their memory, the tensors that the path so far may have written to.
        self.written: dict[int, torch.Tensor] = {}
        #: By ``id``, each tensor that has a lower rank if one of some sizes is 1, with those
        #: sizes and the line that has squeezed them.
        self.squeezed: dict[int, tuple[torch.Tensor, list[Any], str]] = {}
        #: The line that is being interpreted.
        self.line = ""
        #: Conditions on the sizes of the inputs, each with the line that needs it.
        self.assumptions: dict[Any, str] = {}
        #: The same for conditions on data, which the graph checks.
        self.checks: dict[Any, str] = {}

    @property
    def is_rehearsing(self) -> bool:
        return bool(self._scopes) and self._scopes[-1].inputs is None

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` on what the current subgraph has in the place of these arguments."""
        self.refuse_stale((args, kwargs))
        for leaf in pytree.tree_leaves((args, kwargs)) if self.squeezed else ():
            if id(leaf) in self.squeezed:
                self.require_not_one(*self.squeezed[id(leaf)][1:])
        if not self._scopes:
            return function(*args, **kwargs)
        scope = self._scopes[-1]
        outer = {}

        def inner(value: Any) -> Any:
            outer[id(own := scope.inner(value))] = value
            return own

        def result_of(value: Any) -> Any:
            if id(value) in outer:  # An in-place operator returns its argument.
                return outer[id(value)]
            scope.made[id(value)] = value
            return value

        args, kwargs = pytree.tree_map_only(TRACED, inner, (args, kwargs))
        return pytree.tree_map_only(TRACED, result_of, function(*args, **kwargs))

    def refuse_stale(self, values: Any) -> None:
        """Raise if one of these tensors has missed a write to its copy."""
        if self.aliases.is_stale(values):
            raise Untraceable(SHARED_WRITE)

    def require_not_one(self, sizes: list[Any], line: str) -> None:
        """Make a call fail if one of these sizes is 1, which the trace takes it not to be."""
        message = f"the program lacks the shapes that its script has for a size of 1 ({line})"
        for size in sizes:
            self.apply(lambda own: fail_unless(boxed(own) != 1, message), size)

    @property
    def depth(self) -> int:
        """How many subgraphs the code is in."""
        return len(self._scopes)

    def new_scope(self) -> Scope:
        return Scope(set(self.shape_env.var_to_range))

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        written = dict(self.written)
        try:
            yield
        finally:
            self.written = written
            self._scopes.pop()

    @contextmanager
    def rehearsing(self, scope: Scope) -> Iterator[None]:
        with self._inside(scope), unrecorded(self._mode):
            yield

    def recording(self, outer: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """Enter a subgraph, whose `inputs` stand for the values `outer`."""
        scope = self.new_scope()
        scope.inputs = dict(zip(map(id, outer), inputs, strict=True))
        return self._inside(scope)

    def input_size(self, size: Any) -> Any:
        """The same number as a constant or as a size of an input, or None if it is neither."""
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        return next((own for own in self._sizes if own.node.expr == size.node.expr), None)

    def compare(self, relation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        """Compare numbers. torch takes each size to be 2 or more, and a call may bring 0 or 1."""
        result = self.apply(relation, a, b)
        if (known := decided(result)) is None or self._holds_when_short(relation, a, b, known):
            return result
        hidden = self.apply(lambda *pair: unboxed(relation(*map(boxed, pair))), a, b)
        if not self.guards_sizes:
            return hidden
        self.require(hidden if known else self.apply(torch.sym_not, hidden), TOO_SHORT)
        return known

    def _holds_when_short(self, relation: Any, a: Any, b: Any, known: bool) -> bool:
        if not any(isinstance(one, torch.SymInt | torch.SymFloat) for one in (a, b)):
            return True
        expr = _expr(a) - _expr(b)
        for _, _, values in self.short_calls(expr.free_symbols):
            with suppress(ZeroDivisionError, TypeError):
                if relation(float(expr.subs(values)), 0) != known:
                    return False
        return True

    def short_calls(self, symbols: set[Any]) -> Iterator[tuple[list[Any], int, dict[Any, int]]]:
        """Set each input size among `symbols` to 0 and to 1, and then all of them.

        Yields the sizes that are set, their value, and the value of each symbol.
        """
        sizes = {size.node.expr: size for size in self._sizes if size.node.expr in symbols}
        sample = {symbol: size.node.hint for symbol, size in sizes.items()}
        groups = [[symbol] for symbol in sizes] + [list(sizes)] * (len(sizes) > 1)
        for group, short in itertools.product(groups, (0, 1)):
            yield [sizes[symbol] for symbol in group], short, sample | dict.fromkeys(group, short)

    def require(self, condition: Any, message: str) -> None:
        """Make a call fail unless `condition` holds."""
        if (known := decided(condition)) is not None:
            if not known:
                raise Raised(message)
            return
        expr = condition.node.expr
        # What is assumed holds for the whole graph, and a subgraph may not be run.
        outer = expr.free_symbols & self._scopes[-1].outer_symbols if self._scopes else set()
        is_safe = not outer or (expr.is_Equality and outer != expr.free_symbols)
        self.assumptions.setdefault(expr, self.line)
        self.apply(fail_unless, self.apply(boxed, condition), f"{message} ({self.line})")
        # torch checks an assumption about data at once, and without the script's message.
        is_needed = expr.is_Equality or not symbolic_shapes().has_free_unbacked_symbols(condition)
        if is_safe and is_needed and all(side.is_integer for side in expr.args):
            assume(condition)
