"""``pt2kit.h`` and ``pt2kit.hpp`` have the same calls, options and errors."""

import ctypes
import re

import pytest
from cpp import c_api
from cpp.building import SOURCES, needs_cmake
from support import mlp

#: Each call of C++, with those of C that do its work.
CALLS = {
    "set_threads": "set_threads",
    "threads": "threads",
    "load": "open session_new",
    "Error::what": "last_error",
    "Archive::Archive": "open open_file archive_free",
    "Archive::from_bytes": "open_bytes",
    "Archive::programs": "program_at",
    "Archive::program": "archive_program",
    "Archive::extra_files": "extra_file_at",
    "Archive::extra_file": "extra_file",
    "Archive::session": "session_new session_free",
    "Session::run": "run",
    "Session::run_named": "run_named",
    "Session::program": "session_program",
    "Session::reset": "session_reset",
    "Session::fork": "session_fork",
    "Session::parameters": "parameter_at parameter",
    "Session::named_parameters": "parameter_at parameter",
    "Session::named_buffers": "buffer_at buffer",
    "Session::named_state": "state_at state",
    "Session::save_weights": "save_weights",
    "Session::load_weights": "load_weights",
}
#: What a C++ program has from libtorch itself.
OF_LIBTORCH = {
    "c10::IValue": "from_int from_float from_bool from_string kind to_int to_float to_string",
    "at::Tensor": "from_buffer to_buffer shape to_device assign value_free",
    "ATen/DLConvertor.h": "from_dlpack to_dlpack from_dlpack_versioned to_dlpack_versioned",
    "at::GradMode": "record_gradients",
    "autograd": "require_gradient backward backward_keeping_graph take_gradient",
}


def header(name):
    text = (SOURCES / "include" / "pt2kit" / name).read_text(encoding="utf-8")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def body(text, start):
    return re.search(rf"{start} {{(.*?)\n *}}", text, re.DOTALL)[1]


def fields(text, struct):
    return re.findall(r"(\w+)(?: = .*)?;", body(text, f"struct {struct}"))


def cpp_calls():
    text, found = header("pt2kit.hpp"), {"Error::what"}
    declaration = r"(?=\S)(?:[^(=\n]* )?(\w+)\("
    for name, public in re.findall(r"^class (\w+) {(.*?)(?:private:|^};)", text, re.S | re.M):
        found |= {f"{name}::{call}" for call in re.findall(f"^  {declaration}", public, re.M)}
    return found | set(re.findall(f"^{declaration}", text, re.M))


def c_calls():
    return set(re.findall(r"\bpt2kit_(\w+)\(", header("pt2kit.h")))


def test_neither_header_has_a_call_that_the_other_lacks():
    assert cpp_calls() == set(CALLS)
    assert c_calls() == set(" ".join([*CALLS.values(), *OF_LIBTORCH.values()]).split())


def test_they_have_the_same_errors_and_ports():
    c, cpp = header("pt2kit.h"), header("pt2kit.hpp")
    assert re.findall(r"PT2KIT_(\w+)", body(c, "enum pt2kit_status")) == [
        status.upper() for status in c_api.STATUSES
    ]
    number = 0
    kinds = re.findall(r"(\w+)(?: = (\d+))?,", body(header("options.hpp"), "enum class Kind"))
    for kind, given in kinds:
        number = int(given or number + 1)
        assert c_api.STATUSES[number] == kind
    assert len(kinds) == len(c_api.STATUSES) - len(["ok", "failed"])
    assert {*fields(cpp, "Port"), "rank"} == set(fields(c, "pt2kit_port"))


def test_the_struct_of_options_keeps_its_released_layout():
    """A binding in another language has its own copy of it. A new option is a setting."""
    assert fields(header("pt2kit.h"), "pt2kit_options") == [n for n, _ in c_api.Options._fields_]
    assert ctypes.sizeof(c_api.Options) == 32


@needs_cmake
def test_the_library_has_every_call_and_takes_every_option(planned):
    assert not [name for name in c_calls() if not hasattr(c_api.library(), f"pt2kit_{name}")]
    text, path = header("options.hpp"), planned(mlp())
    names = [name for name in fields(text, "Options") if name != "limits"]
    names += [f"limits.{name}" for name in fields(text, "Limits")]
    assert {"device", "sha256", "limits.nesting"} <= set(names)
    for name in names:
        try:
            c_api.Archive(path, **{name: "1"})
        except c_api.Failed as error:  # The value may not suit it.
            assert "no setting" not in str(error)
    with pytest.raises(c_api.Failed, match="^input: There is no setting 'sha'"):
        c_api.Archive(path, sha="1")
    with pytest.raises(c_api.Failed, match="^input: The setting sha256 is given twice"):
        c_api.Archive(path, sha256=["0" * 64, "1" * 64])
