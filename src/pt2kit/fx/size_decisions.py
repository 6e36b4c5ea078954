"""Reads a model's source for decisions on sizes. Export leaves no trace of one that it settles.

It errs towards doubt: a size may only be passed to torch, and every call must be followed.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import torch

from pt2kit.objects.classes import subclasses_of

_FRAME: Final = re.compile(r'File "(.+)", line (\d+), in forward')
_OF_TORCH: Final = re.compile(r"(torch|torchvision\.ops)(\.|$)")
_READS: Final = ("size", "numel", "nelement", "stride", "len")
_DECIDES: Final = re.compile(r"min|max|bool|any|all|cond|while_loop|sym_.*|_.*")
_ARITHMETIC: Final = (ast.BinOp, ast.Tuple, ast.List, ast.Starred, ast.keyword, ast.Slice)
_WITH_METHODS: Final = (torch.Tensor, list, dict, str)
Function = Callable[..., Any]


def check_no_decisions(nodes: Sequence[torch.fx.Node], start: int) -> None:
    """Raise ValueError if the code that ran from the node at `start` on may decide on a size."""
    traces = [node.meta.get("stack_trace") or "" for node in nodes[start:]]
    if not (running := [_forward_at(*frame)[0] for frame in _FRAME.findall(traces[0])]):
        raise ValueError("the program does not say where its source is")
    stacks = (node.meta.get("nn_module_stack") or {} for node in nodes)
    submodules = {path.rpartition(".")[2] for stack in stacks for path, _ in stack.values()}
    frames = sorted({(file, int(line)) for one in traces for file, line in _FRAME.findall(one)})
    waiting: list[tuple[Function, type, int]] = []
    for file, line in frames:
        forward, cls = _forward_at(file, line)
        # A module that was called later has been given what came before, from its first line on.
        waiting.append((forward, cls, line if forward in running else 0))
    seen = set()
    for function, cls, line in waiting:
        if function not in seen and not _is_torchs(function):
            seen.add(function)
            called = _Source(function, cls, line, submodules).checked_calls(function is running[0])
            waiting += [(one, cls, 0) for one in called]


def _forward_at(file: str, line: int | str) -> tuple[Function, type]:
    for cls in subclasses_of(torch.nn.Module):
        forward = inspect.unwrap(vars(cls).get("forward"))  # type: ignore[arg-type]
        is_in_file = inspect.isfunction(forward) and forward.__code__.co_filename == file
        lines = [n for *_, n in forward.__code__.co_lines() if n] if is_in_file else [0]
        if min(lines) <= int(line) <= max(lines):
            return forward, cls
    raise ValueError(f"no module has the forward of {file}:{line}")


def _is_torchs(thing: object) -> bool:
    module = getattr(thing, "__module__", None) or ""
    return bool(_OF_TORCH.match(module)) or module.partition(".")[0] in sys.stdlib_module_names


class _Source:
    """The statements of a function, from the one that has a given line."""

    def __init__(self, function: Function, cls: type, line: int, submodules: set[str]) -> None:
        self.function = function
        self.classes = [cls, *subclasses_of(cls)]
        self.submodules = submodules
        try:
            lines, self.start = inspect.getsourcelines(function)
            body = ast.parse(textwrap.dedent("".join(lines))).body[0].body  # type: ignore[attr-defined]
        except (OSError, SyntaxError, AttributeError):
            raise ValueError(f"the source of {function.__qualname__} cannot be read") from None
        statements = (one for one in body if self.start + one.end_lineno > line)
        self.nodes = [node for statement in statements for node in ast.walk(statement)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.names = vars(builtins) | sys.modules | function.__globals__
        self.names |= inspect.getclosurevars(function).nonlocals

    def checked_calls(self, is_outermost: bool) -> Iterator[Function]:
        """Check where each size goes, and yield the functions in Python that are called."""
        sizes: list[ast.AST] = []
        for node in self.nodes:
            if isinstance(node, ast.Call):
                yield from self._called(node)
                sizes += [node] if _name_of(node) in _READS else []
            elif isinstance(node, ast.Attribute) and node.attr in ("shape", "nbytes"):
                sizes.append(node)
        for size in sizes:
            names = self._names_given(size, is_outermost)
            found = (one for one in self.nodes if isinstance(one, ast.Name) and one.id in names)
            sizes += [one for one in found if isinstance(one.ctx, ast.Load) and one not in sizes]

    def _names_given(self, size: ast.AST, is_outermost: bool) -> set[str]:
        """Follow a size through arithmetic to its use, and return the variables that get it."""
        use = self.parents[size]
        while isinstance(use, _ARITHMETIC) or (type(use) is ast.Subscript and use.value is size):
            size, use = use, self.parents[use]
        if isinstance(use, ast.Assign):
            parts = [part for target in use.targets for part in ast.walk(target)]
            if not any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts):
                return {part.id for part in parts if isinstance(part, ast.Name)}
        elif isinstance(use, ast.Call) and not _DECIDES.fullmatch(name := _name_of(use)):
            homes = (torch.Tensor, torch, torch.nn.functional)
            is_torchs = name in ("range", "len") or any(hasattr(home, name) for home in homes)
            called = self._called(use)
            if (is_torchs or called) and all(map(_is_torchs, called)):
                return set()
        elif isinstance(use, ast.Subscript) or (is_outermost and isinstance(use, ast.Return)):
            return set()
        raise ValueError(f"{self._place(size)} may decide on the size {ast.unparse(size)}")

    def _called(self, call: ast.Call) -> list[Function]:
        name = _name_of(call)
        spelled = ast.unparse(call.func)
        first, *rest = spelled.split(".")
        is_dotted = all(map(str.isidentifier, rest))
        found: list[Any] = []
        if first in ("self", "super()") and rest == [name]:
            bases = {base for cls in self.classes for base in cls.__mro__}
            found = [getattr(base, name) for base in bases if name in vars(base)]
            is_known = name in self.submodules
        elif is_dotted and first in self.names and first not in self.function.__code__.co_varnames:
            found = [functools.reduce(lambda a, b: getattr(a, b, None), rest, self.names[first])]
            is_known = isinstance(found[0], type) or inspect.isbuiltin(found[0])
            is_known |= _is_torchs(found[0]) or (found[0] is None and first == "torch")
        else:
            is_known = name in self.submodules or any(hasattr(t, name) for t in _WITH_METHODS)
            is_known &= bool(rest)
        functions = [inspect.unwrap(one) for one in found if inspect.isfunction(one)]
        if not (is_known or functions):
            raise ValueError(f"{self._place(call)} calls {spelled}, of unknown code")
        return functions

    def _place(self, node: Any) -> str:
        return f"{self.function.__code__.co_filename}:{self.start + node.lineno - 1}"


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
