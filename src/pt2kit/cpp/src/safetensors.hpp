// The safetensors format: a length, a JSON header, then each tensor's elements.
#pragma once

#include <fstream>
#include <map>

#include "plan.hpp"

namespace pt2kit::detail {

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape, offsets;
};
using StoredTensors = std::map<std::string, StoredTensor>;

class SafetensorsFile {
 public:
  SafetensorsFile(const std::filesystem::path& path, const Limits& limits);
  // The values of a tensor in host memory. They must have the dtype and the sizes of `weight`.
  at::Tensor read(const std::string& name, const at::Tensor& weight);

  StoredTensors tensors;

 private:
  std::ifstream stream_;
  uint64_t start_ = 8;
};

// The file takes its name only once it is whole.
void write_safetensors(const std::filesystem::path& path, NamedTensors tensors);

// The elements in host memory, in row-major order.
at::Tensor row_major(const at::Tensor& tensor);

}  // namespace pt2kit::detail
