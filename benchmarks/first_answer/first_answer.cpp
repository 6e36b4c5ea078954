// Loads a model and calls it once. The caller times the whole process.
//
//   first_answer archive|mapped|trace MODEL INPUTS
#include <ATen/Parallel.h>
#include <torch/script.h>
#include <pt2kit/pt2kit.hpp>

#include <cstdlib>
#include <fstream>
#include <iostream>

[[noreturn]] void finish(const c10::IValue& answer) {
  std::cout << answer.toTensor().flatten()[0].item<float>() << std::endl;
  std::_Exit(0);  // Freeing the model is no part of the first answer.
}

int main(int, char** arguments) {
  at::set_num_threads(1);
  const at::NoGradGuard no_gradients;
  std::ifstream file(arguments[3], std::ios::binary);
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  const std::vector<c10::IValue> inputs =
      torch::jit::pickle_load(bytes).toTupleRef().elements().vec();
  if (std::string(arguments[1]) == "trace") finish(torch::jit::load(arguments[2]).forward(inputs));
  pt2kit::Options options;
  options.mmap = std::string(arguments[1]) == "mapped";
  finish(pt2kit::load(arguments[2], options).run(inputs)[0]);
}
