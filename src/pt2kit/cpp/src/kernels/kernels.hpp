// The kernels of the fast runtime, which compute in float32 and know nothing of torch.
//
// They read each weight where it lies, and pack it block by block in the cache as they go. So a
// weight is in memory once, processes share a mapped one, and any change to it takes effect.
// docs/fast.md has the measurement that justifies each kernel.
#pragma once

#include <cstdint>
#include <functional>

namespace pt2kit::kernels {

using Size = int64_t;

// The threads and the memory that a kernel may use.
class Host {
 public:
  virtual Size threads() const = 0;
  // Calls `work` with each number below `workers`, on as many threads.
  virtual void run(Size workers, const std::function<void(Size)>& work) = 0;
  // Memory that starts on a cache line, and lasts as long as this host. No worker may ask for it.
  virtual float* scratch(Size count) = 0;

 protected:
  ~Host() = default;
};

// `clamp` is to [first, second]. `leaky` has the slope `first`.
enum class Activation { none, clamp, leaky, silu, hardswish, gelu, gelu_tanh };

// Makes a sum of products into activation(sum * scale + shift + addend) * factor.
struct Epilogue {
  const float* scale = nullptr;  // These two have a number for each column.
  const float* shift = nullptr;
  const float* addend = nullptr;  // These two lie as the result does.
  const float* factor = nullptr;
  Activation activation = Activation::none;
  float first = 0;
  float second = 0;
};

// An int8 weight has a float scale for each output, or none. An int4 weight has a bfloat16 scale
// for each group, whose first half lies in the low bits of its bytes, with 8 added to each number.
enum class Coding { float32, bfloat16, int8, int4 };
constexpr Size int4_group = 32;

// The elements of one output's inputs are adjacent, or else those of one input's outputs. A weight
// that is not float32 has `codes` in place of `data`, and each output's are contiguous.
struct Weight {
  const float* data = nullptr;
  Size outputs = 0;
  Size inputs = 0;
  Size taps = 1;
  Size output_step = 0;
  Size input_step = 0;
  Size tap_step = 0;
  Coding coding = Coding::float32;
  const void* codes = nullptr;
  const void* scales = nullptr;

  bool is_coded() const { return coding != Coding::float32; }

  Size bytes_of(Size elements) const {
    constexpr Size nibbles[] = {8, 4, 2, 1};
    return elements * nibbles[static_cast<int>(coding)] / 2;
  }

  const char* address_of(Size element) const {
    return static_cast<const char*>(is_coded() ? codes : data) + bytes_of(element);
  }

  // The weight of `count` outputs, from `first` on.
  Weight part(Size first, Size count) const {
    Weight own = *this;
    own.outputs = count;
    const Size skipped = first * output_step;
    if (is_coded()) own.codes = address_of(skipped);
    if (!is_coded()) own.data += skipped;
    if (coding == Coding::int8 && scales) own.scales = static_cast<const float*>(scales) + first;
    if (coding == Coding::int4) {
      own.scales = static_cast<const uint16_t*>(scales) + skipped / int4_group;
    }
    return own;
  }
};

struct Linear {
  const float* x;
  Size x_step;  // From one row to the next.
  Size rows;
  Weight weight;
  Epilogue epilogue;
  float* y;
};
// Up to here, a layer takes as long as reading its weight does.
constexpr Size few_rows = 6;
// A row is rounded as if its largest magnitude were at least this.
constexpr float least_magnitude = 1e-30f;

// How a window slides along the height or the width of an image.
struct Axis {
  Size input = 1;
  Size output = 1;
  Size taps = 1;
  Size stride = 1;
  Size padding = 0;  // Before the image. What comes after it follows from `output`.
  Size dilation = 1;

  Size source(Size place, Size tap) const { return place * stride - padding + tap * dilation; }
  bool holds(Size place) const { return place >= 0 && place < input; }
  bool holds_window(Size place) const {
    return source(place, 0) >= 0 && source(place, taps - 1) < input;
  }
};

// Contiguous, with the channels last.
struct Images {
  const float* data;
  Size count;
  Size channels;
  Axis height;
  Axis width;
};

struct Convolution {
  Images x;
  Weight weight;  // With the outputs of all groups, and the inputs of one.
  Size groups;
  Epilogue epilogue;
  float* y;
};

// Of each of `count` contiguous matrices.
struct Transposition {
  const float* x;
  Size count, rows, columns;
  float* y;
};

// Of `count` images with the channels last. The epilogue has its weight and its bias.
struct GroupNorm {
  const float* x;
  Size count, pixels, channels, groups;
  double epsilon;
  Epilogue epilogue;
  float* y;
};

// A view as [batch, head, position, feature]. A step is 0 along what is broadcast.
template <typename Element>
struct Heads {
  Element* data = nullptr;
  Size batch_step = 0;
  Size head_step = 0;
  Size position_step = 0;

  Element* at(Size batch, Size head, Size position) const {
    return data + batch * batch_step + head * head_step + position * position_step;
  }
};

struct Attention {
  Heads<const float> query, key, value;
  Heads<const float> bias;       // Added to the scores.
  Heads<const uint8_t> allowed;  // Where it is 0, -inf is added.
  Heads<float> y;
  Size batch, heads, key_heads, queries, keys, features, value_features;
  float scale;
  bool is_causal;
  bool fills;  // Whether `fill` takes the place of a score that is not allowed.
  float fill;
  bool zeroes_masked_rows;  // A plain softmax makes NaN of them.
};

struct Norm {
  const float* x;
  Size rows, width;
  const float *weight, *bias;
  float epsilon;
  bool centers;  // LayerNorm does, and RMSNorm does not.
  float* y;
};

struct Rotary {
  Heads<const float> x, cos, sin;
  Size batch, heads, positions, features;
  float* y;
};

// The kernels for one instruction set.
struct Form {
  void (*linear)(const Linear&, Host&);
  // The same, after each row is rounded to multiples of its largest magnitude over 127.
  void (*rounded_linear)(const Linear&, Host&);
  void (*convolution)(const Convolution&, Host&);
  void (*max_pool)(const Images&, float* y, Host&);
  void (*transposition)(const Transposition&, Host&);
  void (*group_norm)(const GroupNorm&, Host&);
  void (*attention)(const Attention&, Host&);
  void (*norm)(const Norm&, Host&);
  void (*rotary)(const Rotary&, Host&);
};

enum class InstructionSet { portable, avx2, avx512 };
// The best form up to `most`, which the CPU must have. Null if the compiler has no vector types.
const Form* form_for(InstructionSet most);

}  // namespace pt2kit::kernels
