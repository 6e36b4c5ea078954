// Tensors on a caller's memory. torch takes a layout on trust, and ends the process on some.
#pragma once

#include <ATen/DLConvertor.h>
#include <c10/util/safe_numerics.h>

#include "failures.hpp"

namespace pt2kit::detail {

// C aligns a complex number only to its parts, where torch's kernels need the whole.
inline bool is_aligned(const void* data, at::ScalarType dtype) {
  return reinterpret_cast<uintptr_t>(data) % c10::elementSize(dtype) == 0;
}

// Without `strides`, it is row-major.
inline void check_lent_layout(const void* data, at::ScalarType dtype, int64_t rank,
                              const int64_t* sizes, const int64_t* strides) {
  const auto require = [](bool holds, const char* problem) {
    if (!holds) fail(Kind::input, "The tensor ", problem);
  };
  constexpr uint64_t most = uint64_t{1} << 56;
  require(rank >= 0 && rank <= 64 && (sizes || !rank), "needs from 0 to 64 sizes.");
  require(!c10::isQIntType(dtype), "has a quantized dtype and no scale. Pass its integers.");
  const bool is_empty = std::count(sizes, sizes + rank, 0);
  uint64_t count = 1, span = 0;
  for (int64_t dim = 0; dim < rank; ++dim) {
    require(sizes[dim] >= 0, "has a negative size.");
    const int64_t stride = strides && sizes[dim] > 1 && !is_empty ? strides[dim] : 0;
    require(stride >= 0, "has a negative stride, which torch has not. Pass a contiguous copy.");
    uint64_t reach = 0;
    require(!c10::mul_overflows(count, std::max<uint64_t>(sizes[dim], 1), &count) && count < most &&
                !c10::mul_overflows(uint64_t(sizes[dim] - 1), uint64_t(stride), &reach) &&
                reach < most && (span += reach) < most,
            "is larger than any memory.");
  }
  require(is_empty || data, "has NULL for its data.");
  require(is_empty || is_aligned(data, dtype), "is not aligned to its elements. Pass a copy.");
}

// The last copy of the result calls the tensor's deleter.
template <typename Managed>
std::shared_ptr<Managed> take_over(Managed* tensor) {
  return {tensor, [](Managed* own) {
            if (own && own->deleter) own->deleter(own);
          }};
}

inline at::Tensor tensor_on(DLTensor lent, std::shared_ptr<void> owner) try {
  if (lent.byte_offset &&
      (lent.device.device_type == kDLMetal || lent.device.device_type == kDLOpenCL)) {
    fail(Kind::input, "The tensor has a byte_offset into a handle. Pass a copy.");
  }
  // libtorch 2.9 ignores the offset.
  const uintptr_t start = reinterpret_cast<uintptr_t>(lent.data);
  lent.data = reinterpret_cast<void*>(start ? start + lent.byte_offset : 0);
  lent.byte_offset = 0;
  check_lent_layout(lent.data, at::toScalarType(lent.dtype), lent.ndim, lent.shape, lent.strides);
  std::vector<int64_t> strides(lent.strides, lent.strides + (lent.strides ? lent.ndim : 0));
  const bool is_empty = std::count(lent.shape, lent.shape + lent.ndim, 0);
  for (size_t dim = 0; dim < strides.size(); ++dim) {  // One that is never taken may be anything.
    if (is_empty || (lent.shape[dim] == 1 && strides[dim] >> 56)) strides[dim] = 1;
  }
  if (lent.strides) lent.strides = strides.data();
  DLManagedTensor plain{lent, nullptr, nullptr};
  return at::fromDLPack(&plain, [owner](void*) {});
} catch (const c10::Error& error) {
  fail(Kind::unsupported, "This libtorch cannot take the tensor: ", printable(error.msg()));
}

}  // namespace pt2kit::detail
