// What the runtimes "cpp" and "fast" call. Torchbind classes need no headers of Python's, and torch
// releases the GIL for each call of a method.
#include <torch/custom_class.h>
#include <torch/library.h>

#include "fast.hpp"
#include "python/direct.hpp"

namespace pt2kit::detail {
namespace {

// Dropping C++'s last reference to a Python tensor takes the GIL. This leaves that to Python.
struct Borrowed : torch::CustomClassHolder {
  explicit Borrowed(c10::impl::GenericList held) : inputs(std::move(held)) {}
  c10::impl::GenericList inputs;
};

using List = c10::impl::GenericList;

Options options_with(std::vector<std::string> trust, int64_t nesting) {
  Options options;
  options.trust = std::move(trust);
  options.limits.nesting = nesting;
  return options;
}

struct Runner : torch::CustomClassHolder {
  Runner(const std::string& bytes, std::vector<std::string> trust, int64_t nesting)
      : code(bytes, options_with(std::move(trust), nesting)) {}

  std::tuple<List, c10::intrusive_ptr<Borrowed>> run(List inputs) const {
    const IValue results = list_of(code(inputs.vec()));
    return {results.toList(), c10::make_intrusive<Borrowed>(std::move(inputs))};
  }

  Code code;
};

struct FastRunner : torch::CustomClassHolder {
  FastRunner(const std::string& bytes, std::vector<std::string> trust, int64_t nesting)
      : code(bytes, options_with(std::move(trust), nesting)) {}

  // The results are None if the call needs the ordinary code.
  std::tuple<IValue, c10::intrusive_ptr<Borrowed>> run(List inputs) const {
    Values values = inputs.vec();
    IValue results = code.accepts(values) ? list_of(code(std::move(values))) : IValue();
    return {std::move(results), c10::make_intrusive<Borrowed>(std::move(inputs))};
  }

  void narrow(List weights) const { code.narrow(weights.vec()); }

  std::tuple<int64_t, int64_t> addresses() const {
    return {reinterpret_cast<intptr_t>(&call_directly), reinterpret_cast<intptr_t>(&code)};
  }

  FastCode code;
};

// Times the steps that its thread runs, until `stop`.
struct Stopwatch : torch::CustomClassHolder {
  c10::Dict<std::string, double> stop() {
    c10::Dict<std::string, double> seconds;
    for (const auto& [node, taken] : timings.value().seconds) seconds.insert(node, taken);
    timings.reset();
    return seconds;
  }

  std::optional<Timings> timings{std::in_place};
};

}  // namespace

TORCH_LIBRARY(pt2kit, library) {
  const auto from_code = torch::init<std::string, std::vector<std::string>, int64_t>();
  library.class_<Borrowed>("Borrowed");
  library.class_<Runner>("Runner").def(from_code).def("run", &Runner::run);
  library.class_<FastRunner>("FastRunner")
      .def(from_code)
      .def("run", &FastRunner::run)
      .def("narrow", &FastRunner::narrow)
      .def("addresses", &FastRunner::addresses)
      .def_static("throw_direct_failure", &throw_direct_failure)
      .def_static("has_kernels", &has_kernels);
  library.class_<Stopwatch>("Stopwatch").def(torch::init<>()).def("stop", &Stopwatch::stop);
}

}  // namespace pt2kit::detail
