// What runtime="cpp" calls. As a torchbind class it needs no headers of Python's, and torch
// releases the GIL for each call of a method.
#include <torch/custom_class.h>
#include <torch/library.h>

#include "code.hpp"

namespace pt2kit::detail {
namespace {

// Dropping C++'s last reference to a Python tensor takes the GIL. This leaves that to Python.
struct Borrowed : torch::CustomClassHolder {
  explicit Borrowed(c10::impl::GenericList held) : inputs(std::move(held)) {}
  c10::impl::GenericList inputs;
};

struct Runner : torch::CustomClassHolder {
  Runner(const std::string& bytes, std::vector<std::string> trust, int64_t nesting)
      : code(bytes, options_with(std::move(trust), nesting)) {}

  static Options options_with(std::vector<std::string> trust, int64_t nesting) {
    Options options;
    options.trust = std::move(trust);
    options.limits.nesting = nesting;
    return options;
  }

  std::tuple<c10::impl::GenericList, c10::intrusive_ptr<Borrowed>> run(
      c10::impl::GenericList inputs) const {
    const IValue results = list_of(code(inputs.vec()));
    return {results.toList(), c10::make_intrusive<Borrowed>(std::move(inputs))};
  }

  Code code;
};

}  // namespace

TORCH_LIBRARY(pt2kit, library) {
  library.class_<Borrowed>("Borrowed");
  library.class_<Runner>("Runner")
      .def(torch::init<std::string, std::vector<std::string>, int64_t>())
      .def("run", &Runner::run);
}

}  // namespace pt2kit::detail
