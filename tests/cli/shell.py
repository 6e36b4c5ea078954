"""The command, run in this process with streams of its own, and the archives that it is given."""

import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import torch
from support import export, members, rezipped, saved

from pt2kit.cli import main

#: It would clear a terminal, end a script element, a DOT string and an XML comment.
AWKWARD = 'a\x1b[2J</script><img src=x onerror=alert(1)>"];-->&amp;\\N'


class Result(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.data, parse_constant=_refuse)


def _refuse(word):
    raise AssertionError(f"{word} is not JSON")


class _Stream(io.BytesIO):
    def __init__(self, data, is_terminal):
        super().__init__(data)
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal

    def seekable(self):
        return False


def command(*args, stdin=b"", terminal=False, status=0):
    streams = {
        name: io.TextIOWrapper(
            _Stream(data, is_terminal), "utf-8", newline="\n", write_through=True
        )
        for name, data, is_terminal in (
            ("stdin", stdin, False),
            ("stdout", b"", terminal),
            ("stderr", b"", terminal),
        )
    }
    with mock.patch.multiple(sys, **streams):
        found = main(list(map(str, args)))
    out, err = (streams[name].buffer.getvalue() for name in ("stdout", "stderr"))
    assert found == status, (out[-2000:], err)
    return Result(found, out, err.decode())


def error_of(*args, **options):
    """The message of a command that must fail in a line or two, and print nothing else."""
    result = command(*args, status=2, **options)
    assert result.data == b"" and result.err.startswith("error: ")
    assert len(result.err.splitlines()) <= 2 and "PT2KIT_DEBUG" not in result.err, result.err
    return result.err


def written(path, program, **options):
    path.write_bytes(saved(program, **options))
    return path


def edited(data, edit):
    """An archive whose graph, as JSON, went through `edit`. It has no manifest."""
    files = members(data)
    del files["pt2kit/manifest.json"]
    document = json.loads(files["models/model.json"])
    edit(document)
    return rezipped(files | {"models/model.json": json.dumps(document)}).getvalue()


def with_awkward_names():
    """`AWKWARD` stands in an argument, a dict's key, a module's path and class, and a trace."""
    program = export(
        lambda m, x: {AWKWARD: torch.nn.functional.gelu(x[AWKWARD]).sin()}, {AWKWARD: torch.ones(2)}
    )
    for node in program.graph.nodes:
        if node.op == "call_function":
            node.meta["nn_module_stack"] = {"root": ("", "Root"), "inner": (AWKWARD, AWKWARD)}
            node.meta["stack_trace"] = AWKWARD
        if node.target == torch.ops.aten.gelu.default:
            node.kwargs = {"approximate": AWKWARD}
    return program
