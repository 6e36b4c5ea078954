// The fused steps of the fast runtime: from a plan's values to the arguments of a kernel.
// runtime/fused.py says in torch's operators what each computes.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/Version.h>
#include <c10/util/strides.h>

#include <numeric>

#include "fast.hpp"
#include "kernels/kernels.hpp"
#include "narrow.hpp"

namespace pt2kit::detail {
namespace {

using kernels::Size;

// torch has asked the CPU, and heeds ATEN_CPU_CAPABILITY.
const kernels::Form* chosen_form() {
  using Set = kernels::InstructionSet;
  static const kernels::Form* const form = [] {
    const std::string name = at::get_cpu_capability();
    return kernels::form_for(name == "AVX512" ? Set::avx512
                             : name == "AVX2" ? Set::avx2
                                              : Set::portable);
  }();
  return form;
}

const kernels::Form& form() {
  TORCH_CHECK(chosen_form(), "this library was built without the kernels of the fast runtime");
  return *chosen_form();
}

at::Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  constexpr c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  return at::detail::empty_generic(sizes, pooled_allocator(), keys, dtype, std::nullopt);
}

// Gives the sizes and the strides of a tensor that nobody else has yet a new order.
at::Tensor reordered(at::Tensor tensor, std::initializer_list<int64_t> order) {
  c10::DimVector sizes, strides;
  for (const int64_t dim : order) {
    sizes.push_back(tensor.size(dim));
    strides.push_back(tensor.stride(dim));
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

// Whether it is a batch of sequences or images that lies densely, with the channels last.
bool has_channels_last(const at::Tensor& tensor) {
  if (tensor.dim() == 4) return tensor.is_contiguous(at::MemoryFormat::ChannelsLast);
  return tensor.dim() == 3 && tensor.mT().is_contiguous();
}

// One call of a kernel. It holds the scratch memory, and any copies of the arguments.
class KernelCall final : public kernels::Host {
 public:
  Size threads() const override { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

  // at::parallel_for is inline, and serial unless it is compiled with the very OpenMP that libtorch
  // has. An iterator over the workers' numbers reaches the same pool from inside libtorch.
  void run(Size workers, const std::function<void(Size)>& work) override {
    static thread_local std::unordered_map<Size, at::TensorIterator> iterators;
    if (!iterators.count(workers)) {
      const at::Tensor numbers = at::detail::empty_cpu({workers}, at::kLong);
      std::iota(numbers.data_ptr<int64_t>(), numbers.data_ptr<int64_t>() + workers, 0);
      iterators.emplace(workers, at::TensorIteratorConfig().add_owned_const_input(numbers).build());
    }
    const auto loop = [&](char** data, const int64_t*, int64_t count, int64_t) {
      for (int64_t at = 0; at < count; ++at) work(reinterpret_cast<const int64_t*>(data[0])[at]);
    };
    iterators.at(workers).for_each(at::TensorIteratorBase::loop2d_t(loop), 1);
  }

  float* scratch(Size count) override {
    memory_.push_back(pooled_scratch(count * sizeof(float)));
    return static_cast<float*>(memory_.back().get());
  }

  // The tensor, or else a contiguous copy of it.
  const at::Tensor& contiguous(const at::Tensor& tensor) {
    if (tensor.is_contiguous()) return tensor;
    return hold_copy(tensor, new_tensor(tensor.sizes(), tensor.scalar_type()));
  }

  // Fills `to`. Moving channels takes torch several times as long as it does our kernel.
  const at::Tensor& hold_copy(const at::Tensor& from, at::Tensor to) {
    const bool is_plain = from.is_cpu() && from.scalar_type() == at::kFloat && !from.is_neg();
    const bool moves_last = from.is_contiguous() && has_channels_last(to);
    const bool moves_first = to.is_contiguous() && has_channels_last(from);
    if (!is_plain || !from.numel() || !(moves_last || moves_first)) return hold(to.copy_(from));
    const Size count = from.size(0), channels = from.size(1);
    const Size pixels = from.numel() / count / channels;
    form().transposition({.x = from.const_data_ptr<float>(),
                          .count = count,
                          .rows = moves_last ? channels : pixels,
                          .columns = moves_last ? pixels : channels,
                          .y = to.data_ptr<float>()},
                         *this);
    return hold(std::move(to));
  }

  const at::Tensor& hold(at::Tensor tensor) { return copies_.emplace_back(std::move(tensor)); }

  const at::Tensor& floats(const IValue& value) {
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK(
        tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.layout() == at::kStrided,
        "expected float32 on the CPU, as the graph says, but got ", tensor.toString());
    return tensor.is_neg() ? hold(tensor.resolve_neg()) : tensor;
  }

  // The elements of a tensor that has `count` of them. Null for None.
  const float* vector(const IValue& value, Size count) {
    if (value.isNone()) return nullptr;
    const at::Tensor& tensor = contiguous(floats(value));
    TORCH_CHECK(tensor.numel() == count, "expected ", count, " numbers, but got ", tensor.sizes());
    return tensor.const_data_ptr<float>();
  }

  // The elements of a tensor, or of a copy, that lies as `model` does. Null for None.
  const float* laid_out_as(const at::Tensor& model, const IValue& value) {
    if (value.isNone()) return nullptr;
    const at::Tensor& tensor = floats(value);
    return laid_out(tensor.sizes() == model.sizes() ? tensor : tensor.expand(model.sizes()),
                    model.strides());
  }

  const float* laid_out(const at::Tensor& tensor, at::IntArrayRef strides) {
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) == 1 || tensor.stride(dim) == strides[dim]) continue;
      const at::Tensor copy = new_tensor(tensor.numel()).as_strided(tensor.sizes(), strides);
      return hold_copy(tensor, copy).const_data_ptr<float>();
    }
    return tensor.const_data_ptr<float>();
  }

  // A tensor as it is broadcast to `sizes`, which are [batch, head, position, feature] or the last
  // of those.
  template <typename Element>
  kernels::Heads<const Element> heads(const at::Tensor& given, at::IntArrayRef sizes) {
    TORCH_CHECK(at::is_expandable_to(given.sizes(), sizes), "cannot broadcast ", given.sizes(),
                " to ", sizes);
    const bool is_full = given.dim() && given.size(-1) == sizes.back() && given.stride(-1) == 1;
    const auto with_features = [&] {
      c10::DimVector own(given.sizes().begin(), given.sizes().end() - (given.dim() > 0));
      own.push_back(sizes.back());
      return new_tensor(own, given.scalar_type()).copy_(given);
    };
    const at::Tensor& tensor = is_full ? given : hold(with_features());
    const auto step = [&](int64_t dim) {
      return tensor.dim() < -dim || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
    };
    return {static_cast<const Element*>(tensor.const_data_ptr()), step(-4), step(-3), step(-2)};
  }

 private:
  c10::SmallVector<c10::DataPtr, 2> memory_;
  std::list<at::Tensor> copies_;
};

kernels::Activation activation_named(std::string_view name) {
  using kernels::Activation;
  constexpr std::pair<std::string_view, Activation> names[] = {
      {"none", Activation::none},           {"clamp", Activation::clamp},
      {"leaky", Activation::leaky},         {"silu", Activation::silu},
      {"hardswish", Activation::hardswish}, {"gelu", Activation::gelu},
      {"gelu_tanh", Activation::gelu_tanh}};
  for (const auto& [known, activation] : names) {
    if (known == name) return activation;
  }
  TORCH_CHECK(false, "there is no activation ", quote(name));
}

// The scale, the shift, the addend, the factor, the activation, and its two numbers.
kernels::Epilogue epilogue_of(KernelCall& call, Args a, const at::Tensor& result, Size channels) {
  return {.scale = call.vector(a[0], channels),
          .shift = call.vector(a[1], channels),
          .addend = call.laid_out_as(result, a[2]),
          .factor = call.laid_out_as(result, a[3]),
          .activation = activation_named(a[4].toStringRef()),
          .first = static_cast<float>(a[5].toDouble()),
          .second = static_cast<float>(a[6].toDouble())};
}

// A weight that is not float32, from its codes and its scales or None.
kernels::Weight coded_weight(KernelCall& call, Args a, Size inputs, Size taps) {
  using kernels::Coding;
  const at::Tensor& codes = call.contiguous(a[0].toTensor());
  const at::ScalarType dtype = codes.scalar_type();
  TORCH_CHECK(codes.is_cpu() && codes.dim() && codes.numel() &&
              (dtype == at::kBFloat16 || dtype == at::kChar || dtype == at::kByte));
  kernels::Weight weight{.outputs = codes.size(0),
                         .inputs = inputs,
                         .taps = taps,
                         .output_step = inputs * taps,
                         .input_step = taps,
                         .tap_step = 1,
                         .coding = dtype == at::kChar   ? Coding::int8
                                   : dtype == at::kByte ? Coding::int4
                                                        : Coding::bfloat16,
                         .codes = codes.const_data_ptr()};
  const Size count = weight.outputs * weight.output_step;
  TORCH_CHECK(codes.numel() * (dtype == at::kByte ? 2 : 1) == count, "codes of the sizes ",
              codes.sizes(), " do not fit ", inputs, " inputs");
  if (dtype == at::kChar) weight.scales = call.vector(a[1], weight.outputs);
  if (dtype == at::kByte) {
    const at::Tensor& scales = call.contiguous(a[1].toTensor());
    TORCH_CHECK(scales.is_cpu() && scales.scalar_type() == at::kBFloat16 &&
                weight.output_step % kernels::int4_group == 0 &&
                scales.numel() * kernels::int4_group == count);
    weight.scales = scales.const_data_ptr();
  }
  return weight;
}

bool is_coded(const IValue& weight) { return weight.toTensor().scalar_type() != at::kFloat; }

// Of a weight, its scales and its zero points, the first. The kernels know no zero points, so it
// becomes floats unless they are all 0, as they usually are.
IValue without_zero_points(Args a) {
  if (a[2].isNone() || !a[2].toTensor().any().item<bool>()) return a[0];
  return a[0].toTensor().sub(a[2].toTensor()).mul(a[1].toTensor());
}

// The input, the weight, its scales and zero points, whether the input's rows are rounded, the size
// of the heads that the result is parted into or 0, and an epilogue.
IValue fused_linear(Args a, Bodies) {
  KernelCall call;
  const at::Tensor& x = call.contiguous(call.floats(a[0]));
  TORCH_CHECK(x.dim() && x.size(-1), "cannot apply a linear layer to ", x.sizes());
  const Size inputs = x.size(-1), rows = x.numel() / inputs;
  kernels::Weight weight;
  std::shared_ptr<const uint16_t> narrow;
  const IValue stored = without_zero_points(a.slice(1));
  if (is_coded(stored)) {
    weight = coded_weight(call, a.slice(1), inputs, 1);
  } else {
    const at::Tensor& given = call.floats(stored);
    TORCH_CHECK(given.dim() == 2 && given.numel() && inputs == given.size(1),
                "cannot apply a weight of the sizes ", given.sizes(), " to ", x.sizes());
    const at::Tensor& floats =
        given.stride(0) == 1 || given.stride(1) == 1 ? given : call.contiguous(given);
    weight = {.data = floats.const_data_ptr<float>(),
              .outputs = floats.size(0),
              .inputs = inputs,
              .output_step = floats.stride(0),
              .input_step = inputs == 1 ? 1 : floats.stride(1)};
    if (rows <= kernels::few_rows && weight.input_step == 1 && (narrow = narrow_copy(floats))) {
      weight.coding = kernels::Coding::bfloat16;
      weight.codes = narrow.get();
    }
  }
  const Size outputs = weight.outputs;
  c10::DimVector sizes(x.sizes());
  sizes.back() = outputs;
  at::Tensor y = new_tensor(sizes);
  const kernels::Linear layer{.x = x.const_data_ptr<float>(),
                              .x_step = inputs,
                              .rows = rows,
                              .weight = weight,
                              .epilogue = epilogue_of(call, a.slice(6), y, outputs),
                              .y = y.data_ptr<float>()};
  if (rows) (a[4].toBool() ? form().rounded_linear : form().linear)(layer, call);
  if (const Size head_size = a[5].toInt()) {
    TORCH_CHECK(y.dim() == 3 && head_size > 0 && outputs % head_size == 0);
    const int64_t parted[] = {sizes[0], outputs / head_size, sizes[1], head_size};
    const int64_t strides[] = {sizes[1] * outputs, head_size, outputs, 1};
    y.unsafeGetTensorImpl()->set_sizes_and_strides(parted, strides);
  }
  return y;
}

// `window` has the taps, the stride, the padding before and after, and the dilation.
kernels::Axis axis_of(Size input, const IValue& window) {
  const Args numbers = items_of(window);
  for (const IValue& number : numbers) TORCH_CHECK(number.toInt() >= 0 && number.toInt() < 1 << 20);
  const Size taps = numbers.at(0).toInt(), stride = numbers.at(1).toInt();
  const Size before = numbers.at(2).toInt(), after = numbers.at(3).toInt();
  const Size dilation = numbers.at(4).toInt(), span = (taps - 1) * dilation + 1;
  TORCH_CHECK(taps && stride && dilation && input && input + before + after >= span, "a window of ",
              span, " does not fit an input of ", input, " with its padding");
  return {input, (input + before + after - span) / stride + 1, taps, stride, before, dilation};
}

// A batch of images, or of sequences as images of one line. There is a window for each axis.
kernels::Images images_of(KernelCall& call, const at::Tensor& x, Args windows) {
  const bool has_height = windows.size() == 2;
  TORCH_CHECK(x.dim() == 3 + has_height && windows.size() == 1u + has_height,
              "expected a batch with ", windows.size(), " axes, but got ", x.sizes());
  const kernels::Axis height = has_height ? axis_of(x.size(2), windows[0]) : kernels::Axis{};
  const kernels::Axis width = axis_of(x.size(-1), windows.back());
  const Size channels = x.size(1), line = width.input * channels;
  c10::DimVector strides{height.input * line, 1, line, channels};
  if (!has_height) strides.erase(strides.begin() + 2);
  return {call.laid_out(x, strides), x.size(0), channels, height, width};
}

at::Tensor new_images(const kernels::Images& x, Size channels, int64_t rank) {
  if (rank == 3) return reordered(new_tensor({x.count, x.width.output, channels}), {0, 2, 1});
  return reordered(new_tensor({x.count, x.height.output, x.width.output, channels}), {0, 3, 1, 2});
}

kernels::Weight float_filters(KernelCall& call, const at::Tensor& given, Size inputs, Size taps) {
  TORCH_CHECK(given.dim() > 2 && given.numel() && given.size(1) == inputs &&
                  given.numel() == given.size(0) * inputs * taps,
              "a weight of the sizes ", given.sizes(), " does not fit ", inputs, " channels");
  const bool is_channels_last =
      !given.is_contiguous() && given.is_contiguous(at::MemoryFormat::ChannelsLast);
  return {.data = (is_channels_last ? given : call.contiguous(given)).const_data_ptr<float>(),
          .outputs = given.size(0),
          .inputs = inputs,
          .taps = taps,
          .output_step = inputs * taps,
          .input_step = is_channels_last ? 1 : taps,
          .tap_step = is_channels_last ? inputs : 1};
}

// The input, the weight, its scales and zero points, the windows, the count of groups, and an
// epilogue.
IValue fused_convolution(Args a, Bodies) {
  KernelCall call;
  const kernels::Images x = images_of(call, call.floats(a[0]), items_of(a[4]));
  const Size groups = a[5].toInt(), taps = x.height.taps * x.width.taps;
  TORCH_CHECK(groups > 0 && groups <= x.channels && x.channels % groups == 0, "cannot part ",
              x.channels, " channels into ", groups, " groups");
  const Size inputs = x.channels / groups;
  const IValue stored = without_zero_points(a.slice(1));
  const kernels::Weight weight = is_coded(stored)
                                     ? coded_weight(call, a.slice(1), inputs, taps)
                                     : float_filters(call, call.floats(stored), inputs, taps);
  TORCH_CHECK(weight.outputs % groups == 0);
  at::Tensor y = new_images(x, weight.outputs, a[0].toTensor().dim());
  if (!x.count) return y;
  form().convolution({.x = x,
                      .weight = weight,
                      .groups = groups,
                      .epilogue = epilogue_of(call, a.slice(6), y, weight.outputs),
                      .y = y.data_ptr<float>()},
                     call);
  return y;
}

// The input and the windows.
IValue fused_max_pool(Args a, Bodies) {
  KernelCall call;
  const kernels::Images x = images_of(call, call.floats(a[0]), items_of(a[1]));
  at::Tensor y = new_images(x, x.channels, a[0].toTensor().dim());
  if (y.numel()) form().max_pool(x, y.data_ptr<float>(), call);
  return y;
}

// The input, the count of groups, epsilon, and an epilogue.
IValue fused_group_norm(Args a, Bodies) {
  KernelCall call;
  const at::Tensor& x = call.floats(a[0]);
  const Size groups = a[1].toInt();
  TORCH_CHECK((x.dim() == 3 || x.dim() == 4) && groups > 0 && x.size(1) % groups == 0,
              "cannot part the channels of ", x.sizes(), " into ", groups, " groups");
  const Size channels = x.size(1), height = x.dim() == 4 ? x.size(2) : 1;
  const kernels::Images shape{nullptr, x.size(0), 0, {.output = height}, {.output = x.size(-1)}};
  at::Tensor y = new_images(shape, channels, x.dim());
  if (!y.numel()) return y;
  form().group_norm({.x = call.laid_out(x, y.strides()),
                     .count = x.size(0),
                     .pixels = height * x.size(-1),
                     .channels = channels,
                     .groups = groups,
                     .epsilon = a[2].toDouble(),
                     .epilogue = epilogue_of(call, a.slice(3), y, channels),
                     .y = y.data_ptr<float>()},
                    call);
  return y;
}

// Unlike the other steps, it may return its operand or a view of that.
IValue fused_contiguous(Args a, Bodies) {
  const at::Tensor& x = a[0].toTensor();
  KernelCall call;
  if (!x.is_contiguous()) return call.contiguous(call.floats(a[0]));
  const c10::DimVector strides = c10::contiguous_strides(x.sizes());
  return x.strides() == at::IntArrayRef(strides) ? x : x.as_strided(x.sizes(), strides);
}

Size size_or_one(const at::Tensor& tensor, int64_t dim) {
  return tensor.dim() < -dim ? 1 : tensor.size(dim);
}

// The query, key, value and mask, the scale, whether it is causal, what fills masked scores or
// None, whether masked rows are zero, and whether the result has its heads joined.
IValue fused_attention(Args a, Bodies) {
  KernelCall call;
  const at::Tensor &query = call.floats(a[0]), &key = call.floats(a[1]), &value = call.floats(a[2]);
  TORCH_CHECK((query.dim() == 3 || query.dim() == 4) && key.dim() == query.dim() &&
              value.dim() == query.dim());
  const Size batch = size_or_one(query, -4), heads = query.size(-3), queries = query.size(-2);
  const Size key_heads = key.size(-3), keys = key.size(-2);
  const Size features = query.size(-1), value_features = value.size(-1);
  // The heads of one position lie together, as the next layer wants them.
  const Size width = heads * value_features;
  at::Tensor y = query.dim() == 3 ? new_tensor({heads, queries, value_features})
                 : a[8].toBool()
                     ? new_tensor({batch, queries, width})
                     : reordered(new_tensor({batch, queries, heads, value_features}), {0, 2, 1, 3});
  if (!y.numel()) return y;
  kernels::Heads<float> result{y.data_ptr<float>(), queries * width, value_features, width};
  if (query.dim() == 3) result = {result.data, 0, queries * value_features, value_features};
  TORCH_CHECK(features && key_heads && heads % key_heads == 0, "the keys ", key.sizes(),
              " do not fit the queries ", query.sizes());
  kernels::Attention attention{
      .query = call.heads<float>(query, query.sizes()),
      .key = call.heads<float>(key, {batch, key_heads, keys, features}),
      .value = call.heads<float>(value, {batch, key_heads, keys, value_features}),
      .bias = {},
      .allowed = {},
      .y = result,
      .batch = batch,
      .heads = heads,
      .key_heads = key_heads,
      .queries = queries,
      .keys = keys,
      .features = features,
      .value_features = value_features,
      .scale = static_cast<float>(a[4].toDouble()),
      .is_causal = a[5].toBool(),
      .fills = !a[6].isNone(),
      .fill = a[6].isNone() ? 0 : static_cast<float>(a[6].toDouble()),
      .zeroes_masked_rows = a[7].toBool()};
  if (!a[3].isNone() && keys) {
    const c10::DimVector sizes{batch, heads, queries, keys};
    if (const at::Tensor& mask = a[3].toTensor();
        mask.scalar_type() == at::kBool && mask.is_cpu()) {
      attention.allowed = call.heads<uint8_t>(mask, sizes);
    } else {
      attention.bias = call.heads<float>(call.floats(a[3]), sizes);
    }
  }
  form().attention(attention, call);
  return y;
}

// The input, the count of numbers in a row, the weight, the bias, epsilon, and whether it centers.
IValue fused_norm(Args a, Bodies) {
  KernelCall call;
  const at::Tensor& x = call.contiguous(call.floats(a[0]));
  const Size width = a[1].toInt();
  TORCH_CHECK(width > 0 && x.numel() % width == 0, "cannot make rows of ", width, " from ",
              x.sizes());
  at::Tensor y = new_tensor(x.sizes());
  form().norm({.x = x.const_data_ptr<float>(),
               .rows = x.numel() / width,
               .width = width,
               .weight = call.vector(a[2], width),
               .bias = call.vector(a[3], width),
               .epsilon = static_cast<float>(a[4].toDouble()),
               .centers = a[5].toBool(),
               .y = y.data_ptr<float>()},
              call);
  return y;
}

// The input, the cosines and the sines.
IValue fused_rotary(Args a, Bodies) {
  KernelCall call;
  const at::Tensor& x = call.floats(a[0]);
  TORCH_CHECK(x.dim() >= 1 && x.dim() <= 4 && x.size(-1) % 2 == 0, "cannot rotate ", x.sizes());
  at::Tensor y = new_tensor(x.sizes());
  if (!y.numel()) return y;
  form().rotary({.x = call.heads<float>(x, x.sizes()),
                 .cos = call.heads<float>(call.floats(a[1]), x.sizes()),
                 .sin = call.heads<float>(call.floats(a[2]), x.sizes()),
                 .batch = size_or_one(x, -4),
                 .heads = size_or_one(x, -3),
                 .positions = size_or_one(x, -2),
                 .features = x.size(-1),
                 .y = y.data_ptr<float>()},
                call);
  return y;
}

const Builtin fused_table[] = {
    {"fused.linear", 13, 13, fused_linear},
    {"fused.convolution", 13, 13, fused_convolution},
    {"fused.max_pool", 2, 2, fused_max_pool},
    {"fused.group_norm", 10, 10, fused_group_norm},
    {"fused.contiguous", 1, 1, fused_contiguous},
    {"fused.attention", 9, 9, fused_attention},
    {"fused.norm", 6, 6, fused_norm},
    {"fused.rotary", 3, 3, fused_rotary},
    {"fused.kept", 0, Builtin::any, FastCode::kept, 1},
};

}  // namespace

c10::ArrayRef<Builtin> fused_builtins() { return fused_table; }
bool has_kernels() { return chosen_form(); }

}  // namespace pt2kit::detail
