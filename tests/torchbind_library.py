"""A small C++ torchbind class, built once for each torch and kept in the temporary folder.

`torch.classes.pt2kit_test.Scaler(weight, shift)` has `apply(x)`, `apply_times(x, times)`,
`shift()` and `both(x)`; the operator `pt2kit_test::scale(scaler, x)` takes one.
"""

import functools
import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import pytest
import torch
from torch.utils import cpp_extension

SOURCE = r"""
#include <ATen/core/Tensor.h>
#include <torch/custom_class.h>
#include <torch/library.h>

struct Scaler : torch::CustomClassHolder {
  at::Tensor weight;
  int64_t offset;
  Scaler(at::Tensor weight, int64_t offset) : weight(std::move(weight)), offset(offset) {}
  at::Tensor apply(at::Tensor x) { return x.mul(weight).add(offset); }
  at::Tensor apply_times(at::Tensor x, int64_t times) { return apply(x).mul(times); }
  int64_t shift() { return offset; }
  std::tuple<at::Tensor, at::Tensor> both(at::Tensor x) { return {x.mul(weight), x.add(offset)}; }
};
using Handle = c10::intrusive_ptr<Scaler>;
using State = std::tuple<at::Tensor, std::vector<int64_t>>;

at::Tensor scale(Handle scaler, at::Tensor x) { return scaler->apply(x); }

TORCH_LIBRARY(pt2kit_test, m) {
  m.class_<Scaler>("Scaler")
      .def(torch::init<at::Tensor, int64_t>())
      .def("apply", &Scaler::apply)
      .def("apply_times", &Scaler::apply_times)
      .def("shift", &Scaler::shift)
      .def("both", &Scaler::both)
      .def("__obj_flatten__", [](const Handle& self) {
        return std::make_tuple(std::make_tuple(std::string("weight"), self->weight),
                               std::make_tuple(std::string("offset"), self->offset));
      })
      .def_pickle(
          [](const Handle& self) -> State { return {self->weight, {self->offset}}; },
          [](State s) { return c10::make_intrusive<Scaler>(std::get<0>(s), std::get<1>(s)[0]); });
  m.def("scale(__torch__.torch.classes.pt2kit_test.Scaler scaler, Tensor x) -> Tensor");
}
TORCH_LIBRARY_IMPL(pt2kit_test, CPU, m) { m.impl("scale", scale); }
"""


def compile_with_torch(source, *flags):
    """The path of a program, or of what `flags` ask for, that is linked with torch."""
    key = hashlib.sha256(f"{source}{flags}{torch.__version__}{torch.__file__}".encode()).hexdigest()
    built = Path(tempfile.gettempdir(), f"pt2kit-test-{key[:16]}")
    with filelock.FileLock(f"{built}.lock"):
        if not built.exists():
            # conda keeps torch's headers and libraries in the environment's own folders.
            includes = [*cpp_extension.include_paths(), f"{sys.prefix}/include"]
            folders = [*cpp_extension.library_paths(), f"{sys.prefix}/lib"]
            partial = built.with_suffix(".partial")
            command = ["g++", "-x", "c++", "-", "-std=c++20", "-O0", *flags, "-o", partial]
            command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
            command += [f"-I{path}" for path in includes]
            command += [flag + path for path in folders for flag in ("-L", "-Wl,-rpath,")]
            # With the old kind of search path, it also serves the libraries that these need.
            command += ["-Wl,--disable-new-dtags", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, input=source, text=True, check=True)
            partial.replace(built)
    return built


def build_library():
    return compile_with_torch(SOURCE, "-shared", "-fPIC")


@functools.cache
def load_library():
    """Register the class and the fakes that exporting needs. Returns the library's path."""
    library = build_library()
    torch.ops.load_library(library)

    @torch._library.register_fake_class("pt2kit_test::Scaler")
    class FakeScaler:
        def __init__(self, weight, offset):
            self.weight, self.offset = weight, offset

        @classmethod
        def __obj_unflatten__(cls, parts):
            return cls(**dict(parts))

        def apply(self, x):
            return x * self.weight + self.offset

        def apply_times(self, x, times):
            return self.apply(x) * times

        def shift(self):
            return self.offset

        def both(self, x):
            return x * self.weight, x + self.offset

    torch.library.register_fake("pt2kit_test::scale", lambda scaler, x: torch.empty_like(x))
    return library


@pytest.fixture(scope="session")
def torchbind_library():
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    return load_library()
