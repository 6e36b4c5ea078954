// The fast form of a program: code that Python's passes have rewritten for inference.
#pragma once

#include <list>
#include <mutex>

#include "code.hpp"
#include "pool.hpp"

namespace pt2kit::detail {

// The results of a routine that depends only on sizes and small weights, for the latest sizes.
class KeptTables {
 public:
  IValue get(const Routine& routine, Args inputs);

 private:
  struct Entry {
    std::vector<int64_t> sizes;
    IValue results;
    size_t bytes;
  };

  std::mutex mutex_;
  std::shared_ptr<const Values> weights_;  // The copies that the entries were made from.
  std::list<Entry> entries_;               // The most recently used is first.
  size_t bytes_ = 0;
};

class FastCode {
 public:
  FastCode(std::string_view bytes, const Options& options);

  // Whether a call is as the passes took it to be: on ordinary tensors of the exported dtypes,
  // sizes and devices, and under no mode. Any other needs the program's ordinary code.
  bool accepts(Args inputs) const;
  // Records no gradients.
  Values operator()(Values inputs) const;
  uint64_t input_count() const { return code_->input_count(); }
  // Lets layers read these weights as bfloat16 where that is exact. No one else may have them yet.
  void narrow(Args weights) const;

  // The builtin "kept", which runs its body unless the running code has kept the results.
  static IValue kept(Args inputs, Bodies bodies);

 private:
  struct Expected {
    uint64_t place;
    at::ScalarType dtype;
    c10::Device device;
    std::vector<int64_t> sizes;  // For a dynamic one, the complement of its least.
    bool must_be_contiguous;
  };

  std::vector<Expected> expected_;
  std::vector<uint64_t> written_, narrowable_;
  bool is_plain_aten_;  // Whether it can do without autograd's keys, which cost time.
  std::optional<Code> code_;
  mutable KeptTables tables_;
  mutable Pools pools_;
};

// False if the compiler lacked the vector types that the kernels need.
bool has_kernels();

}  // namespace pt2kit::detail
