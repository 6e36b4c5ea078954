// Copies in bfloat16 of float32 weights that lose nothing by it, as those trained in bfloat16 do.
//
// A layer with few rows takes as long as reading its weight does, so such a copy halves its time.
// The weight's storage is marked copy-on-write, with no other owner. torch takes that mark off, and
// moves nothing, before it lets anyone write, whether through `data`, NumPy or a raw pointer. A
// copy is used only while the mark is there.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace pt2kit::detail {

// Marks the weights that may have a copy. No pointer to their memory may have been handed out yet.
void allow_narrow_copies(const std::vector<at::Tensor>& weights);

// The copy of a weight's elements, which is made on first use. Null if it has none.
std::shared_ptr<const uint16_t> narrow_copy(const at::Tensor& weight);

}  // namespace pt2kit::detail
