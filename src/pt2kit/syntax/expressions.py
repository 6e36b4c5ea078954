"""The expression grammar that sizes and guards share: a small, closed part of Python's.

`ast.parse` would do, but it can overflow the C stack on long input, and in some 3.11
releases it fails when two threads call it at once.
"""

from __future__ import annotations

import re
from typing import Any, Final, NamedTuple, NoReturn

from pt2kit.errors import CorruptArchiveError, quote
from pt2kit.limits import Limits

_TOKEN: Final = re.compile(
    r"""(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?
      | [^\W\d]\w*
      | '(?:[^'\\\n]|\\.)*' | "(?:[^"\\\n]|\\.)*"
      | \*\* | // | << | >> | [<>=!]= | \S""",
    re.VERBOSE,
)
_ESCAPE: Final = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|.)"
_SIMPLE_ESCAPES: Final = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_MAX_DIGITS: Final = 400
#: No number in an expression may need more bits than the first, for inputs that have the second.
MAX_BITS: Final = 1 << 14
SMALL_INPUT_BITS: Final = 6

COMPARISONS: Final = ("==", "!=", "<", "<=", ">", ">=")
_LEVELS: Final = (
    ("or",),
    ("and",),
    (),  # not
    COMPARISONS,
    ("|",),
    ("^",),
    ("&",),
    ("<<", ">>"),
    ("+", "-"),
    ("*", "/", "//", "%"),
)
_PRECEDENCE: Final = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_NOT = 2
_UNARY = len(_LEVELS)


class Expr(NamedTuple):
    """A node of an expression tree.

    The parser makes ``int``, ``float`` (as text), ``str``, ``name``, ``tuple``, ``keyword``,
    ``attr``, ``index``, ``call``, ``unary``, ``**``, ``if`` (test, then, else) and ``chain``,
    whose operands alternate with operators of one precedence. Long sums are flat that way.
    """

    op: str
    args: tuple[Any, ...]


def parse(text: str, limits: Limits, where: str) -> Expr:
    limits.enforce("expression_chars", len(text), where)
    parser = _Parser(text, limits, where)
    tree = parser.conditional(0)
    parser.expect("")
    return tree


def refuse(text: str, problem: str, where: str) -> NoReturn:
    raise CorruptArchiveError(f"{where}: cannot accept the expression {quote(text)}: {problem}.")


class _Parser:
    def __init__(self, text: str, limits: Limits, where: str) -> None:
        self.text = text
        self.limits = limits
        self.where = where
        self.tokens: list[str] = ["", "", *reversed(_TOKEN.findall(text))]

    def fail(self, problem: str) -> NoReturn:
        refuse(self.text, problem, self.where)

    def accept(self, token: str) -> bool:
        found = self.tokens[-1] == token
        if found:
            self.tokens.pop()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f"unexpected {quote(self.tokens[-1] or 'end')}")

    def deeper(self, depth: int) -> int:
        if depth >= self.limits.nesting:
            self.limits.enforce("nesting", depth + 1, self.where)
        return depth + 1

    def conditional(self, depth: int) -> Expr:
        value = self.binary(0, depth)
        if not self.accept("if"):
            return value
        test = self.binary(0, depth)
        self.expect("else")
        return Expr("if", (test, value, self.conditional(self.deeper(depth))))

    def binary(self, lowest: int, depth: int) -> Expr:
        left = self.unary(lowest, depth)
        while (level := _PRECEDENCE.get(self.tokens[-1], -1)) >= lowest:
            chain: list[Any] = [left]
            while _PRECEDENCE.get(self.tokens[-1]) == level:
                chain += (self.tokens.pop(), self.binary(level + 1, self.deeper(depth)))
            left = Expr("chain", tuple(chain))
        return left

    def unary(self, lowest: int, depth: int) -> Expr:
        if lowest <= _NOT and self.accept("not"):
            return Expr("unary", ("not", self.binary(_NOT, self.deeper(depth))))
        if self.tokens[-1] in ("-", "+", "~"):
            return Expr("unary", (self.tokens.pop(), self.unary(_UNARY, self.deeper(depth))))
        base = self.postfix(depth)
        if self.accept("**"):
            return Expr("**", (base, self.unary(_UNARY, self.deeper(depth))))
        return base

    def postfix(self, depth: int) -> Expr:
        value = self.atom(depth)
        while self.tokens[-1] in (".", "[", "("):
            depth = self.deeper(depth)
            opener = self.tokens.pop()
            if opener == ".":
                value = Expr("attr", (value, self.identifier()))
            elif opener == "[":
                value = Expr("index", (value, self.conditional(depth)))
                self.expect("]")
            else:
                value = Expr("call", (value, *self.items(")", depth)[0]))
        return value

    def items(self, closer: str, depth: int) -> tuple[list[Expr], bool]:
        """The items up to `closer`, and whether they stood in a list with commas."""
        items: list[Expr] = []
        while not self.accept(closer):
            if self.tokens[-2] == "=":
                name = self.identifier()
                self.tokens.pop()
                items.append(Expr("keyword", (name, self.conditional(depth))))
            else:
                items.append(self.conditional(depth))
            if not self.accept(","):
                self.expect(closer)
                return items, len(items) > 1
        return items, True

    def identifier(self) -> str:
        if not self.tokens[-1].isidentifier():
            self.fail(f"unexpected {quote(self.tokens[-1] or 'end')}")
        return self.tokens.pop()

    def atom(self, depth: int) -> Expr:
        token = self.tokens[-1]
        if self.accept("("):
            items, is_tuple = self.items(")", self.deeper(depth))
            return Expr("tuple", tuple(items)) if is_tuple else items[0]
        if len(token) > 1 and token[0] in "'\"":
            return Expr("str", (re.sub(_ESCAPE, self.unescape, self.tokens.pop()[1:-1]),))
        if token.isascii() and token.lstrip(".")[:1].isdigit():
            if len(self.tokens.pop()) > _MAX_DIGITS:
                self.fail(f"a number has more than {_MAX_DIGITS} digits")
            return Expr("int", (int(token),)) if token.isdigit() else Expr("float", (token,))
        return Expr("name", (self.identifier(),))

    def unescape(self, match: re.Match[str]) -> str:
        code = match[1]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        if code not in _SIMPLE_ESCAPES:
            self.fail(f"unknown escape {quote(match[0])}")
        return _SIMPLE_ESCAPES[code]
