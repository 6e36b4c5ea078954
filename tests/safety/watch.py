"""Harmless markers, and a watch for any sign that one was taken for code, a module or a file."""

import ast
import contextlib
import functools
import io
import sys
import warnings

import torch

import pt2kit

#: No function, module or file has this name, so nothing happens even where a check fails.
MARK = "zq_marker"
CALL = f"{MARK}()"
#: One for each way in which text is pasted: bare, in either quotes, or in a comment.
BREAKOUTS = (
    CALL,
    f"a={CALL}",
    f'a"+{CALL}+"',
    f'a",{CALL},"',
    f"a'+{CALL}+'",
    f"a\\'+{CALL}+\\'",
    f"a\n{CALL}\n#",
    f"a\r{CALL}\r#",
)
IN_ANY_QUOTES = f"a\"+{CALL}+\"b'+{CALL}+'c\n{CALL}\r{CALL}#"
NAMES = (f"{MARK}.Thing", f"{MARK}:Thing", MARK, f"/{MARK}/file", f"../{MARK}")

_NEVER = ("pickle.find_class", "socket.", "subprocess.", "os.system", "os.exec", "os.posix_spawn")
_ABOUT_FILES = ("open", "os.", "shutil.", "ctypes.dlopen", "import")


@functools.cache
def _watches():
    """An audit hook cannot be removed, so one serves every watch that is in sys.meta_path."""
    watches = []

    def audit(event, args):
        for watch in tuple(watches):
            if watch in (sys.meta_path or ()):
                watch._audit(event, args)
            else:
                watches.remove(watch)

    sys.addaudithook(audit)
    return watches


class Watch:
    """Make one only under `in_child`, with which it ends."""

    def __init__(self):
        self.seen = []
        self._is_parsing = False
        sys.meta_path.insert(0, self)  # importlib.import_module raises no audit event.
        _watches().append(self)

    def find_spec(self, name, path=None, target=None):
        if MARK in name:
            self.seen.append(f"import {name!r}")

    def _audit(self, event, args):
        if event == "compile" and isinstance(args[0], (str, bytes)) and not self._is_parsing:
            self.source(args[0].decode() if isinstance(args[0], bytes) else args[0])
        elif event.startswith(_NEVER) or (event.startswith(_ABOUT_FILES) and MARK in str(args[:1])):
            self.seen.append(f"{event} {args[0]!r}")

    def source(self, text):
        if MARK not in text:
            return
        self._is_parsing = True
        try:
            calls = (node.func for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
            is_code = any(getattr(f, "id", getattr(f, "attr", "")).endswith(MARK) for f in calls)
        except (SyntaxError, ValueError):
            is_code = True  # It broke out, though not into valid code.
        self._is_parsing = False
        if is_code:
            self.seen.append(f"code {[line for line in text.split(chr(10)) if MARK in line][:2]}")

    def use(self, data, **options):
        """Do all that people do with a file. Return whether it loaded, and what was seen."""
        self.seen, program = [], None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with contextlib.suppress(pt2kit.Pt2Error):
                program = pt2kit.load(io.BytesIO(data), **options)
            for entry_point in (pt2kit.load_module, _convert):
                with contextlib.suppress(pt2kit.Pt2Error):
                    entry_point(io.BytesIO(data), **options)
            # `module()` writes its own guards until the metadata is read, and then takes torch's.
            uses = (_module, self._print, _module, _torchs_module, _unflatten)
            for use in uses if program is not None else ():
                # torch may reject a program that makes no sense, in any way that it likes.
                with contextlib.suppress(Exception):
                    use(program)
        return program is not None, self.seen

    def _print(self, program):
        str(program)
        self.source(program.graph_module.print_readable(print_output=False))
        self.source(program.graph_module.code)


def _convert(f, **options):
    pt2kit.convert(f, io.BytesIO(), **options)


def _module(program):
    return program.module().code


def _torchs_module(program):
    return torch.export.ExportedProgram.module(program).code


def _unflatten(program):
    return torch.export.unflatten(program).print_readable(print_output=False)
