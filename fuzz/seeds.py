"""Where each target starts: a few written examples, and the parts of real archives."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mutate import places
from targets import CALL_TREE

LONGEST = {
    "zip": 12_000,
    "pickle": 2000,
    "size": 600,
    "guard": 600,
    "tree": 3000,
    "upgrade": 16_000,
}
_SIZES = (
    "Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Rational(-1, 2))",
    "Piecewise(ExprCondPair(Float('1.5e+3', precision=53), Eq(u0, 1)), (int_oo, true))",
    "Max(1, s0//2 - s1 % 3) << 2 >= sqrt(f0)/2.5 | ~(i0**2 != -oo)",
)
_GUARDS = (
    "L['x'].size()[0] % 4 == 0 and not 1 < L['d']['a'].stride()[1] <= 2**5",
    "max(1, L['batch'].ids.storage_offset()) if L['d'][\"it's\"] != 1.5e3 else -math.inf",
    "math.floor(torch.sym_float(L['flat_args'][0].size()[1]) / 2) >> 1 | L['d'][1]",
    "L['opaque'][(1, -2.5, None, 'a\\x00\\u2028' + chr(34))].b == True",
)
_PLAIN = [1, -(2**70), 2.5, "é", b"\xff", None, {(1, True): {3}}, OrderedDict(a=frozenset([1]))]
_TAGGED = (
    {"tuple": [{"float": "NaN"}, {"bytes": "AA=="}, {"dict": [[1, 2]]}]},
    {"object": {"factory": {"module": "builtins", "name": "set"}, "args": [[1]]}},
)


def seeds(target: str, archives: Iterable[Path]) -> list[bytes]:
    found = defaultdict(list)
    found["size"] += [text.encode() for text in _SIZES]
    found["guard"] += [text.encode() for text in _GUARDS]
    found["pickle"] += [pickle.dumps(_PLAIN, protocol) for protocol in range(2, 6)]
    found["zip"] += [_zip(_zip(b"inner", zip64), zip64) for zip64 in (False, True)]
    found["tree"].append(CALL_TREE.encode())
    for tagged in _TAGGED:
        node = {"type": "mine.Box", "context": None, "children_spec": [], "pt2kit": tagged}
        found["tree"].append(json.dumps([1, node]).encode())
    for path in archives:
        found["zip"].append(data := path.read_bytes())
        for name, part in _parts(data):
            found[name].append(part)
    return [seed for seed in dict.fromkeys(found[target]) if len(seed) <= LONGEST[target]]


def _zip(content: bytes, zip64: bool) -> bytes:
    """So small that most changes land in a header."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.comment = b"comment"
        for name, method in (("a/stored", zipfile.ZIP_STORED), ("a\\é", zipfile.ZIP_DEFLATED)):
            info = zipfile.ZipInfo(name)
            info.compress_type = method
            with archive.open(info, "w", force_zip64=zip64) as member:
                member.write(content)
    return out.getvalue()


def _parts(data: bytes) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, content in members.items():
        if content.startswith(b"PK\3\4"):
            yield from _parts(content)
        elif name.endswith(".pkl"):
            yield "pickle", content
        elif name.endswith(".json") and content.startswith(b'{"graph_module"'):
            yield from _program_parts(json.loads(content))


def _program_parts(program: Any) -> Iterator[tuple[str, bytes]]:
    for holder, key in places(program):
        if key == "expr_str":
            yield "size", holder[key].encode()
        elif key in ("in_spec", "out_spec"):
            yield "tree", holder[key].encode()
        elif key == "stack_trace":
            holder[key] = ""
    yield from (("guard", text.encode()) for text in program.get("guards_code", ()))
    yield "upgrade", json.dumps(program, separators=(",", ":")).encode()
