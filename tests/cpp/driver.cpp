// Calls the C++ API in a process without Python.
//
//   driver FILE [OPTION=VALUE...] ACTION [DTYPE:SIZES:FILE...]
//
// It prints each tensor of the result as "NAME DTYPE:SIZES:FILE", with the file beside the archive.
#include <ATen/ATen.h>
#include <pt2kit/pt2kit.hpp>

#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <thread>

namespace {

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::string read_file(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

at::Tensor read_tensor(const std::string& argument) {
  const auto parts = split(argument, ':');
  std::vector<int64_t> sizes;
  for (const std::string& size : split(parts.at(1), ',')) sizes.push_back(std::stoll(size));
  const at::Tensor tensor = at::empty(sizes, parts[0] == "int64" ? at::kLong : at::kFloat);
  read_file(parts.at(2)).copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  return tensor;
}

void write_tensor(const std::string& archive, const std::string& name, const at::Tensor& given) {
  const at::Tensor tensor = given.detach().to(at::kFloat).contiguous();
  const std::string path = archive + "." + name;
  std::ofstream(path, std::ios::binary)
      .write(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  std::cout << name << " float32:" << c10::Join(",", tensor.sizes()) << ":" << path << "\n";
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string path = arguments[1];
  std::map<std::string, uint64_t> set;
  int at = 2;
  for (; split(arguments[at], '=').size() == 2; ++at) {
    set[split(arguments[at], '=')[0]] = std::stoull(split(arguments[at], '=')[1]);
  }
  pt2kit::Options options;
  options.mmap = set["mmap"];
  options.fast = set["fast"];
  for (const auto& [name, value] : set) {
    if (name.starts_with("libraries/")) options.trust.push_back(name);
  }
  pt2kit::Limits& limits = options.limits;
  for (const auto& [name, limit] : {std::pair{"members", &limits.members},
                                    {"json_bytes", &limits.json_bytes},
                                    {"nesting", &limits.nesting},
                                    {"inflation_ratio", &limits.inflation_ratio},
                                    {"tensor_bytes", &limits.tensor_bytes}}) {
    if (set.count(name)) *limit = set[name];
  }
  const std::string action = arguments[at++];
  std::vector<c10::IValue> inputs;
  while (at < count) inputs.emplace_back(read_tensor(arguments[at++]));

  const pt2kit::Archive archive = set["bytes"]
                                      ? pt2kit::Archive::from_bytes(read_file(path), options)
                                      : pt2kit::Archive(path, options);
  if (action == "threads") {  // Each makes a session, and calls it as often as its number says.
    std::vector<at::Tensor> results(4);
    std::vector<std::thread> threads;
    for (size_t number = 0; number < results.size(); ++number) {
      threads.emplace_back([&, number] {
        const pt2kit::Session session = archive.session();
        for (size_t call = 0; call <= 100 * number; ++call) session.run(inputs);
        results[number] = session.named_buffers().at(0).second;
      });
    }
    for (std::thread& thread : threads) thread.join();
    write_tensor(path, "states", at::stack(results));
    return 0;
  }
  const pt2kit::Session session = archive.session();
  const at::AutoGradMode mode(action == "train");
  const at::Tensor output = session.run(inputs).at(0).toTensor();
  write_tensor(path, "output", output);
  if (action == "train") {
    output.square().mean().backward();
    const at::NoGradGuard no_gradients;
    for (const auto& [name, parameter] : session.named_parameters()) {
      if (parameter.grad().defined()) write_tensor(path, name, parameter.sub_(parameter.grad()));
    }
    write_tensor(path, "after", session.run(inputs).at(0).toTensor());
  }
} catch (const pt2kit::Error& error) {
  std::cerr << error.what() << "\n";
  return static_cast<int>(error.kind());
}
