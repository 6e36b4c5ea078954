// Generates tokens with the two programs that examples/generate.py packages.
//
//   generate llm.pt2 COUNT TOKEN...
#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <pt2kit/pt2kit.hpp>

#include <iostream>

int main(int count, char** arguments) try {
  if (count < 4) throw std::invalid_argument("Usage: generate FILE COUNT TOKEN...");
  std::vector<int64_t> prompt;
  for (int at = 3; at < count; ++at) prompt.push_back(std::stoll(arguments[at]));

  pt2kit::Options options;
  options.mmap = true;
  const pt2kit::Archive archive(arguments[1], options);
  const pt2kit::Session conversation = archive.session();  // Each has a cache of its own.

  const c10::InferenceMode no_gradients;
  at::Tensor tokens = at::tensor(prompt).unsqueeze(0);
  for (int made = 0; made < std::stoi(arguments[2]); ++made) {
    const at::Tensor logits = conversation.run({tokens}, made ? "decode" : "prefill")[0].toTensor();
    tokens = logits.argmax(-1, true);
    std::cout << tokens.item<int64_t>() << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
