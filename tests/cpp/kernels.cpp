// Each kernel in each form against plain loops in double precision, on sizes around every block.
// Every buffer is exactly as large as it must be, so that the sanitisers see any step past one.
#include <kernels.cpp>

#include <bit>
#include <cstdio>
#include <memory>
#include <random>
#include <string>
#include <thread>

namespace pt2kit::kernels {
#ifdef __x86_64__
// The sizes of AVX-512's vectors and tiles, in instructions that any CPU has.
namespace wide {
constexpr Size lanes = 16;
constexpr Size registers = 32;
#include "kernels/form.hpp"
}  // namespace wide
#endif

using Floats = std::vector<float>;
std::mt19937 generator;

Size any(std::initializer_list<Size> choices) {
  return choices.begin()[generator() % choices.size()];
}

Floats numbers(Size count, float scale = 1) {
  Floats made(count);
  for (float& number : made) number = (static_cast<int>(generator() % 511) - 255) / 256.f * scale;
  return made;
}

struct Threads final : Host {
  Size count = any({1, 1, 2, 3, 6});
  std::vector<Floats> memory;

  Size threads() const override { return count; }
  void run(Size workers, const std::function<void(Size)>& work) override {
    std::vector<std::jthread> started;
    for (Size worker = 0; worker < workers; ++worker) started.emplace_back(work, worker);
  }
  float* scratch(Size floats) override { return memory.emplace_back(floats, NAN).data(); }
};

void expect_near(const Floats& got, const std::vector<double>& want, const std::string& what) {
  double largest = 0.1;
  for (const double one : want)
    largest = std::isfinite(one) ? std::max(largest, std::abs(one)) : largest;
  for (size_t at = 0; at < want.size(); ++at) {
    const bool is_same = got[at] == want[at] || (std::isnan(got[at]) && std::isnan(want[at]));
    if (is_same || std::abs(got[at] - want[at]) <= 1e-5 * largest) continue;
    std::printf("%s: element %zu is %g, not %g\n", what.c_str(), at, got[at], want[at]);
    std::exit(1);
  }
}

template <typename... Sizes>
std::string named(std::string name, Sizes... sizes) {
  ((name += " " + std::to_string(sizes)), ...);
  return name;
}

struct RandomEpilogue : Epilogue {
  RandomEpilogue(Size rows, Size columns) : columns(columns) {
    const float** pointers[] = {&scale, &shift, &addend, &factor};
    for (int at = 0; at < 4; ++at) {
      if (any({0, 1}))
        *pointers[at] = (parts[at] = numbers(at < 2 ? columns : rows * columns)).data();
    }
    activation = static_cast<Activation>(generator() % 7);
    first = -0.25f;
    second = 2;
  }

  double applied(double x, Size place) const {
    x = x * (scale ? scale[place % columns] : 1) + (shift ? shift[place % columns] : 0);
    x += addend ? addend[place] : 0;
    const double results[] = {
        x,
        std::clamp<double>(x, first, second),
        x > 0 ? x : x * first,
        x / (1 + std::exp(-x)),
        x * std::clamp(x + 3, 0., 6.) / 6,
        x / 2 * std::erfc(-x / std::sqrt(2)),
        x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)))};
    return results[static_cast<int>(activation)] * (factor ? factor[place] : 1);
  }

  Size columns;
  Floats parts[4];
};

// A weight in any coding, with the floats that it stands for.
struct RandomWeight {
  RandomWeight(Size outputs, Size width, bool may_be_coded)
      : floats(numbers(outputs * width, 0.25f)) {
    if (may_be_coded) coding = static_cast<Coding>(generator() % (width % int4_group ? 3 : 4));
    if (coding == Coding::int8 && any({0, 1, 1})) scales = numbers(outputs, 0.002f);
    if (coding == Coding::int4) bytes.resize(floats.size() / 2);
    for (size_t at = 0; at < floats.size(); ++at) {
      if (coding == Coding::bfloat16) halves.push_back(std::bit_cast<uint32_t>(floats[at]) >> 16);
      if (coding == Coding::int8) {
        bytes.push_back(generator());
        floats[at] = static_cast<int8_t>(bytes[at]) * (scales.empty() ? 1 : scales[at / width]);
      }
      if (coding != Coding::int4) continue;
      if (at % 32 == 0) halves.push_back(std::bit_cast<uint32_t>(floats[at] / 8) >> 16);
      const int code = generator() % 16;
      bytes[at / 32 * 16 + at % 16] |= code << (at % 32 / 16 * 4);
      floats[at] = (code - 8) * std::bit_cast<float>(uint32_t{halves.back()} << 16);
    }
    bytes.shrink_to_fit();
    halves.shrink_to_fit();
  }

  Weight seen_as(Weight view) const {
    view.coding = coding;
    view.data = coding == Coding::float32 ? floats.data() : nullptr;
    view.codes =
        coding == Coding::bfloat16 ? static_cast<const void*>(halves.data()) : bytes.data();
    view.scales = coding == Coding::int4 ? static_cast<const void*>(halves.data()) : scales.data();
    return view;
  }

  Coding coding = Coding::float32;
  Floats floats, scales;
  std::vector<uint8_t> bytes;
  std::vector<uint16_t> halves;
};

void check_linear(const Form& form) {
  const Size rows = any({1, 1, 1, 2, 3, 5, 6, 7, 8, 16, 17, 23, 32, 48, 64, 70, 131, 1203});
  const Size outputs = rows > 200 ? any({3, 20}) : any({1, 3, 8, 17, 48, 64, 101, 200});
  const Size inputs = rows * outputs > 3000
                          ? any({1, 7, 36, 64})
                          : any({1, 5, 16, 33, 96, 100, 160, 192, 256, 401, 864, 3301});
  const bool is_turned = any({0, 0, 0, 1});
  const RandomWeight stored(outputs, inputs, !is_turned);
  const Floats& weight = stored.floats;
  const bool rounds = stored.coding == Coding::int8 && any({0, 1, 1});
  Floats x =
      numbers(rows * inputs, stored.coding == Coding::int8 && stored.scales.empty() ? 0.002f : 1);
  if (rounds && any({0, 0, 1})) x[generator() % x.size()] = any({0, 1}) ? NAN : INFINITY;
  if (stored.coding == Coding::int4) {
    std::fill_n(x.begin(), int4_group, any({0, 1}) * 1e-35f * any({0, 1}));
    x[generator() % x.size()] = any({0, 0, 1}) ? NAN : 300.123f;
  }
  if (rounds && any({0, 0, 1})) std::fill_n(x.begin(), inputs, 0);
  const Weight view = stored.seen_as(
      {nullptr, outputs, inputs, 1, is_turned ? 1 : inputs, is_turned ? outputs : 1});
  const RandomEpilogue epilogue(rows, outputs);
  Floats y(rows * outputs, 1e9);
  Threads host;
  (rounds ? form.rounded_linear : form.linear)({x.data(), inputs, rows, view, epilogue, y.data()},
                                               host);
  for (float* row = x.data(); rounds && row != x.data() + x.size(); row += inputs) {
    float largest = least_magnitude;
    for (Size at = 0; at < inputs; ++at) largest = std::max(largest, std::abs(row[at]));
    const float step = largest * (1.f / 127);
    for (Size at = 0; at < inputs; ++at) row[at] = std::nearbyint(row[at] / step) * step;
  }
  std::vector<double> want(y.size());
  for (Size place = 0; place < rows * outputs; ++place) {
    double sum = 0;
    const float *row = &x[place / outputs * inputs],
                *column = &weight[place % outputs * view.output_step];
    for (Size at = 0; at < inputs; ++at) sum += row[at] * column[at * view.input_step];
    want[place] = epilogue.applied(sum, place);
  }
  expect_near(
      y, want,
      named("linear", rows, outputs, inputs, is_turned, int(view.coding), rounds, host.count));
}

Axis any_axis(bool is_plain, Size input) {
  Axis axis{input, 0, 3, 1, any({0, 1, 1}), 1};
  if (!is_plain)
    axis = {input,
            0,
            any({1, 1, 2, 3, 3, 5, 7, 9}),
            any({1, 1, 2, 2, 3}),
            any({0, 0, 1, 3}),
            any({1, 1, 1, 2})};
  const Size span = (axis.taps - 1) * axis.dilation + 1;
  axis.output =
      std::max<Size>(0, input + axis.padding + any({0, axis.padding}) - span) / axis.stride + 1;
  return axis;
}

// Calls `visit` with each tap of a result's window, and its pixel or null in the padding.
template <typename Visit>
void each_tap(const Images& x, Size pixel, Visit visit) {
  const Size image = pixel / x.width.output / x.height.output;
  for (Size tap = 0; tap < x.height.taps * x.width.taps; ++tap) {
    const Size line = x.height.source(pixel / x.width.output % x.height.output, tap / x.width.taps);
    const Size column = x.width.source(pixel % x.width.output, tap % x.width.taps);
    if (!x.height.holds(line) || !x.width.holds(column)) continue;
    visit(tap, x.data + ((image * x.height.input + line) * x.width.input + column) * x.channels);
  }
}

void check_convolution(const Form& form, bool is_depthwise) {
  const bool is_plain = !is_depthwise && any({0, 0, 1});
  const Size groups = is_depthwise ? any({1, 5, 16, 35}) : any({1, 1, is_plain ? 2 : 3});
  const Size inputs = is_depthwise ? 1 : is_plain ? any({16, 19, 64, 70}) : any({1, 3, 16, 32, 50});
  const Size outputs = groups * (is_depthwise ? 1 : is_plain ? any({16, 21, 67}) : any({2, 8, 19}));
  const bool is_large = inputs * outputs < 500;
  Images x{nullptr, any({1, 2}), groups * inputs,
           any_axis(is_plain, any({1, 7, is_large ? 33 : 8})),
           any_axis(is_plain, any({4, 9, is_large ? 22 : 11}))};
  Floats pixels = numbers(x.count * x.height.input * x.width.input * x.channels);
  if (any({0, 0, 0, 1})) pixels[generator() % pixels.size()] = NAN;
  x.data = pixels.data();
  const Size taps = x.height.taps * x.width.taps, rows = x.count * x.height.output * x.width.output;
  const bool is_last = !is_depthwise && any({0, 0, 1});
  const RandomWeight stored(outputs, inputs * taps, !is_last);
  const Floats& weight = stored.floats;
  const Weight view = stored.seen_as(
      {nullptr, outputs, inputs, taps, inputs * taps, is_last ? 1 : taps, is_last ? inputs : 1});
  const RandomEpilogue epilogue(rows, outputs);
  Floats y(rows * outputs, 1e9), pooled(rows * x.channels, 1e9);
  Threads host;
  form.convolution({x, view, groups, epilogue, y.data()}, host);
  form.max_pool(x, pooled.data(), host);
  std::vector<double> want(y.size()), most(pooled.size(), -INFINITY);
  for (Size row = 0; row < rows; ++row) {
    each_tap(x, row, [&](Size tap, const float* pixel) {
      for (Size output = 0; output < outputs; ++output) {
        const float* own = &weight[output * view.output_step + tap * view.tap_step];
        const float* group = pixel + output / (outputs / groups) * inputs;
        double sum = 0;
        for (Size at = 0; at < inputs; ++at) sum += group[at] * own[at * view.input_step];
        want[row * outputs + output] += sum;
      }
      for (Size at = 0; at < x.channels; ++at) {
        double& found = most[row * x.channels + at];
        if (pixel[at] > found || std::isnan(pixel[at])) found = pixel[at];
      }
    });
  }
  for (size_t place = 0; place < want.size(); ++place)
    want[place] = epilogue.applied(want[place], place);
  expect_near(y, want,
              named("convolution", rows, outputs, inputs, taps, groups, is_plain, int(view.coding),
                    host.count));
  expect_near(pooled, most, named("max_pool", rows, x.channels, taps));
}

void check_convolutions(const Form& form) {
  for (const bool is_depthwise : {false, true, true, true}) check_convolution(form, is_depthwise);
}

void check_channels(const Form& form) {
  const Size count = any({1, 2}), pixels = any({1, 15, 64, 131, 270}), groups = any({1, 4, 9});
  const Size width = any({1, 3, 32}), channels = groups * width;
  Floats x = numbers(count * pixels * channels), turned(x.size(), 1e9), y = turned;
  if (any({0, 0, 0, 1})) x[generator() % x.size()] = any({0, 1}) ? NAN : INFINITY;
  const RandomEpilogue epilogue(count * pixels, channels);
  Threads host;
  form.transposition({x.data(), count, pixels, channels, turned.data()}, host);
  form.group_norm({x.data(), count, pixels, channels, groups, 0.1, epilogue, y.data()}, host);
  std::vector<double> moved(x.size()), want(x.size()), means(count * groups), spreads = means;
  const auto each = [&](const auto& visit) {
    for (Size at = 0; at < Size(x.size()); ++at) {
      visit(at, at / channels / pixels * groups + at % channels / width);
    }
  };
  each([&](Size at, Size group) { means[group] += x[at] / double(pixels * width); });
  each([&](Size at, Size group) { spreads[group] += std::pow(x[at] - means[group], 2); });
  each([&](Size at, Size group) {
    const double deviation = std::sqrt(spreads[group] / (pixels * width) + 0.1);
    want[at] = epilogue.applied((x[at] - means[group]) / deviation, at);
    const Size image = at / channels / pixels;
    moved[(image * channels + at % channels) * pixels + at / channels % pixels] = x[at];
  });
  expect_near(turned, moved, named("transposition", count, pixels, channels));
  expect_near(y, want, named("group_norm", count, pixels, groups, width));
}

void check_attention(const Form& form) {
  Attention a{};
  a.batch = any({1, 2}), a.key_heads = any({1, 2}), a.heads = a.key_heads * any({1, 3});
  a.queries = any({1, 2, 9, 16, 35, 70}),
  a.keys = a.queries < 10 ? any({1, 13, 200, 450}) : any({1, 7, 40});
  if (generator() % 40 == 0) a.batch = a.key_heads = a.heads = 1, a.queries = 600, a.keys = 2000;
  a.features = a.keys > 1000 ? 1 : any({1, 8, 21}),
  a.value_features = a.keys > 1000 ? 1 : any({a.features, 5, 32});
  a.scale = 0.7f, a.zeroes_masked_rows = any({0, 1});
  const Size kind = any({0, 1, 2, 3, 4}), mask_heads = any({1, a.heads}),
             mask_rows = any({1, a.queries});
  const Floats q = numbers(a.batch * a.queries * a.heads * a.features, 4);
  const Floats k = numbers(a.batch * a.key_heads * a.keys * a.features);
  Floats v = numbers(a.batch * a.key_heads * a.keys * a.value_features);
  if (any({0, 0, 0, 1})) v.back() = NAN;
  Floats bias = numbers(mask_heads * mask_rows * a.keys),
         y(a.batch * a.heads * a.queries * a.value_features, 1e9);
  const auto allowed = std::make_unique<uint8_t[]>(bias.size());
  const Size first = any({0, 0, a.keys / 3}), end = any({a.keys, a.keys / 2 + 1, 1});
  for (size_t at = 0; at < bias.size(); ++at) {
    const Size key = at % a.keys;
    allowed[at] = key >= first && key < end && generator() % 4;
    if (!allowed[at]) bias[at] = -INFINITY;
  }
  const Size head_step = mask_heads > 1 ? mask_rows * a.keys : 0,
             row_step = mask_rows > 1 ? a.keys : 0;
  a.is_causal = kind == 1, a.fills = kind == 4, a.fill = any({0, 1}) ? -5 : -INFINITY;
  if (kind == 2) a.bias = {bias.data(), 0, head_step, row_step};
  if (kind > 2) a.allowed = {allowed.get(), 0, head_step, row_step};
  const auto heads_of = [&](auto* data, Size heads, Size positions, Size features) {
    return Heads<std::remove_pointer_t<decltype(data)>>{data, heads * positions * features,
                                                        positions * features, features};
  };
  a.query = {q.data(), a.queries * a.heads * a.features, a.features, a.heads * a.features};
  a.key = heads_of(k.data(), a.key_heads, a.keys, a.features);
  a.value = heads_of(std::as_const(v).data(), a.key_heads, a.keys, a.value_features);
  a.y = heads_of(y.data(), a.heads, a.queries, a.value_features);
  Threads host;
  form.attention(a, host);
  std::vector<double> want(y.size());
  for (Size row = 0; row < a.batch * a.heads * a.queries; ++row) {
    const Size batch = row / a.queries / a.heads, head = row / a.queries % a.heads,
               query = row % a.queries;
    const Size key_head = head / (a.heads / a.key_heads);
    double total = 0, *sums = &want[row * a.value_features];
    for (Size key = 0; key < a.keys; ++key) {
      double score = 0;
      for (Size at = 0; at < a.features; ++at) {
        score += a.scale * a.query.at(batch, head, query)[at] * a.key.at(batch, key_head, key)[at];
      }
      if (a.bias.data) score += a.bias.at(batch, head, query)[key];
      if (a.allowed.data && !a.allowed.at(batch, head, query)[key])
        score = a.fills ? a.fill : -INFINITY;
      const double weight = a.is_causal && key > query ? 0 : std::exp(score);
      total += weight;
      for (Size at = 0; at < a.value_features; ++at)
        sums[at] += weight * a.value.at(batch, key_head, key)[at];
    }
    for (Size at = 0; at < a.value_features; ++at)
      sums[at] /= !total && a.zeroes_masked_rows ? 1 : total;
  }
  expect_near(y, want,
              named("attention", a.heads, a.queries, a.keys, a.features, kind, host.count));
}

void check_rows(const Form& form) {
  const Size rows = any({1, 6, 300}), width = any({2, 6, 16, 38, 64, 150});
  const Floats x = numbers(rows * width), weight = numbers(width), bias = numbers(width);
  Floats normed(x.size(), NAN), turned(x.size(), NAN);
  const Norm norm{x.data(),
                  rows,
                  width,
                  any({0, 1}) ? weight.data() : nullptr,
                  any({0, 1}) ? bias.data() : nullptr,
                  0.01f,
                  any({0, 1}) == 1,
                  normed.data()};
  Threads host;
  form.norm(norm, host);
  form.rotary(
      {{x.data(), 0, width, 0}, {weight.data()}, {bias.data()}, 1, rows, 1, width, turned.data()},
      host);
  std::vector<double> want, rotated;
  for (const float* row = x.data(); row != x.data() + x.size(); row += width) {
    double mean = 0, spread = 0;
    for (Size at = 0; at < width && norm.centers; ++at) mean += row[at] / double(width);
    for (Size at = 0; at < width; ++at) spread += (row[at] - mean) * (row[at] - mean) / width;
    for (Size at = 0; at < width; ++at) {
      const double scale = (norm.weight ? weight[at] : 1) / std::sqrt(spread + norm.epsilon);
      want.push_back((row[at] - mean) * scale + (norm.bias ? bias[at] : 0));
      const double partner = at < width / 2 ? -row[at + width / 2] : row[at - width / 2];
      rotated.push_back(row[at] * weight[at] + partner * bias[at]);
    }
  }
  expect_near(normed, want, named("norm", rows, width));
  expect_near(turned, rotated, named("rotary", rows, width));
}

}  // namespace pt2kit::kernels

// The argument is the number of rounds. It prints each form that has passed them.
int main(int, char** arguments) {
  using namespace pt2kit::kernels;
  std::vector<std::pair<const char*, const Form*>> forms{
      {"portable", form_for(InstructionSet::portable)}};
#ifdef __x86_64__
  forms.emplace_back("wide", &wide::form);
  if (__builtin_cpu_supports("avx2")) forms.emplace_back("avx2", form_for(InstructionSet::avx2));
  if (__builtin_cpu_supports("avx512vl"))
    forms.emplace_back("avx512", form_for(InstructionSet::avx512));
#endif
  for (const auto& [name, form] : forms) {
    generator.seed(0);
    for (int round = std::atoi(arguments[1]); round; --round) {
      for (const auto check :
           {check_linear, check_convolutions, check_channels, check_attention, check_rows})
        check(*form);
    }
    std::puts(name);
  }
}
