// Convolutions and max pooling, on images whose channels come last.

// The taps of a window that lie inside the image.
inline Range taps_inside(const Axis& axis, Size place) {
  Range taps{0, axis.taps};
  while (taps.begin < taps.end && axis.source(place, taps.begin) < 0) ++taps.begin;
  while (taps.begin < taps.end && axis.source(place, taps.end - 1) >= axis.input) --taps.end;
  return taps;
}

// What a depthwise convolution does with each pixel of a window.
struct WeightedSum {
  static constexpr float start = 0;
  PT2KIT_INLINE Vector weight(Size place) const { return load(taps + place); }
  PT2KIT_INLINE static Vector add(Vector sum, Vector x, Vector weight) { return sum + x * weight; }

  const float* taps;  // As [tap][channel], with the channels padded to whole vectors.
};

struct Maximum {
  static constexpr float start = -INFINITY;
  PT2KIT_INLINE Vector weight(Size) const { return Vector{}; }
  PT2KIT_INLINE static Vector add(Vector most, Vector x, Vector) {
    return x != x ? x : larger(x, most);
  }
};

// The results that are made side by side. It divides the usual widths of images.
constexpr Size adjacent_windows = 7;

// Adds `taps` adjacent taps to each result, and reads each pixel once. The first is in the column
// `left` of a line that has `width`, and the pixels that it reads are `gap` columns apart.
template <Size taps, Size stride, typename Reduction, typename Read, typename Weigh>
PT2KIT_INLINE void slide(Vector* results, Size left, Size gap, Size width, Read read, Weigh weigh) {
  Vector weights[taps];
  PT2KIT_UNROLL
  for (Size tap = 0; tap < taps; ++tap) weights[tap] = weigh(tap);
  PT2KIT_UNROLL
  for (Size at = 0; at < (adjacent_windows - 1) * stride + taps; ++at, left += gap) {
    if (__builtin_expect(static_cast<uint64_t>(left) >= static_cast<uint64_t>(width), false))
      continue;
    const Vector pixel = read(left);
    PT2KIT_UNROLL
    for (Size window = 0; window < adjacent_windows; ++window) {
      const Size tap = at - window * stride;
      if (tap < 0 || tap >= taps) continue;
      results[window] = Reduction::add(results[window], pixel, weights[tap]);
    }
  }
}

// Reduces the windows of some adjacent `columns`, `taps` at a time. If it is `exact`, a line of a
// window has just so many. Unless `taps` is 1, the windows have that `stride` and no dilation.
template <Size taps, Size stride, bool exact, bool is_whole, typename Reduction>
void reduce_windows(const Images& x, Reduction reduction, const float* image, Size top, Range down,
                    Range columns, Range own_channels, float* y) {
  const Size channels = x.channels, padded = round_up(channels, lanes);
  const Axis width = x.width;
  const Size all_taps = exact ? taps : width.taps;
  const Size line_step = width.input * channels, dilation = x.height.dilation;
  for (Size channel = own_channels.begin; channel < own_channels.end; channel += lanes) {
    const Size count = is_whole ? lanes : channels - channel;
    Vector results[adjacent_windows];
    PT2KIT_UNROLL
    for (Vector& result : results) result = splat(Reduction::start);
    for (Size i = down.begin; i < down.end; ++i) {
      const float* line = image + (top + i * dilation) * line_step + channel;
      Size j = 0;
      const auto read = [&](Size column) { return load(line + column * channels, count); };
      const auto weigh = [&](Size tap) {
        return reduction.weight((i * all_taps + j + tap) * padded + channel);
      };
      const Size left = width.source(columns.begin, 0);
      for (; taps > 1 && j + taps <= all_taps; j += taps) {
        slide<taps, stride, Reduction>(results, left + j, 1, width.input, read, weigh);
      }
      for (; !exact && j < all_taps; ++j) {
        const Size first = left + j * width.dilation;
        slide<1, 1, Reduction>(results, first, width.stride, width.input, read, weigh);
      }
    }
    PT2KIT_UNROLL
    for (Size at = 0; at < adjacent_windows; ++at) {
      if (at < columns.size()) store(y + at * channels + channel, results[at], count);
    }
  }
}

template <typename Reduction>
auto reducer_for(const Axis& width) {
  const Size stride = width.dilation == 1 ? width.stride : 0;
  if (width.taps == 3 && stride == 2) return reduce_windows<3, 2, true, true, Reduction>;
  if constexpr (std::is_same_v<Reduction, WeightedSum>) {
    if (width.taps == 3 && stride == 1) return reduce_windows<3, 1, true, true, Reduction>;
    if (width.taps == 5 && stride == 1) return reduce_windows<5, 1, true, true, Reduction>;
    if (width.taps == 5 && stride == 2) return reduce_windows<5, 2, true, true, Reduction>;
    if (width.taps >= 7 && stride == 1) return reduce_windows<7, 1, false, true, Reduction>;
  }
  return reduce_windows<1, 1, false, true, Reduction>;
}

template <typename Reduction>
void slide_window(const Images& x, Reduction reduction, const Epilogue& epilogue, float* y,
                  Host& host) {
  const Size width = x.width.output, channels = x.channels, whole = channels / lanes * lanes;
  const auto reduce = reducer_for<Reduction>(x.width);
  const Size line_floats = x.width.input * channels, run_floats = adjacent_windows * channels;
  // The lines that the results above have not read are fetched one run ahead.
  const Size seen = x.height.dilation == 1 ? x.height.taps - x.height.stride : x.height.taps;
  const Size runs = blocks_in(width, adjacent_windows);
  const Size cost = 4 * adjacent_windows * channels * x.height.taps * x.width.taps;
  in_parallel(host, x.count * x.height.output * runs, cost, 0, [&](Range tasks, float*) {
    for (Size line = tasks.begin / runs; line * runs < tasks.end; ++line) {
      const float* image = x.data + line / x.height.output * x.height.input * line_floats;
      const Size top = x.height.source(line % x.height.output, 0);
      const Range down = taps_inside(x.height, line % x.height.output);
      const Range unseen{top + std::max(down.begin, seen), top + down.end};
      const Size first = std::max<Size>(0, tasks.begin - line * runs) * adjacent_windows;
      const Range all{first, std::min(width, (tasks.end - line * runs) * adjacent_windows)};
      for (Size column = all.begin; column < all.end; column += adjacent_windows) {
        const Range columns = all.block_at(column, adjacent_windows);
        const Size pixel = line * width + column;
        float* to = y + pixel * channels;
        const Size next = x.width.source(column + adjacent_windows, x.width.taps - 1) * channels;
        fetch_block(image, line_floats, unseen,
                    {next, next + run_floats * std::min<Size>(2, x.width.stride)});
        fetch_block(to, 0, {0, 1}, {run_floats, 2 * run_floats});
        reduce(x, reduction, image, top, down, columns, {0, whole}, to);
        if (whole < channels) {
          reduce_windows<1, 1, false, false>(x, reduction, image, top, down, columns,
                                             {whole, channels}, to);
        }
        finish(epilogue, {y, channels, {pixel, pixel + columns.size()}, {0, channels}});
      }
    }
  });
}

inline void max_pool(const Images& x, float* y, Host& host) {
  slide_window(x, Maximum{}, {}, y, host);
}

inline void convolve_depthwise(const Convolution& layer, Host& host) {
  const Weight& weight = layer.weight;
  const Size padded = round_up(weight.outputs, lanes);
  float* taps = host.scratch(weight.taps * padded);
  const Size step = weight.is_coded() ? widened_step(weight.taps) : weight.taps;
  float* widened = weight.is_coded() ? host.scratch(lanes * step) : nullptr;
  for (Size channel = 0; channel < weight.outputs; channel += lanes) {
    const Range own = Range{0, weight.outputs}.block_at(channel, lanes);
    if (widened) widen(weight, own, {0, weight.taps}, widened, step);
    transpose(widened ? widened : weight.data + channel * step, step, own.size(), weight.taps,
              [=](Size tap, Vector vector) { store(taps + tap * padded + channel, vector); });
  }
  slide_window(layer.x, WeightedSum{taps}, layer.epilogue, layer.y, host);
}

inline void convolution(const Convolution& layer, Host& host) {
  const Images& x = layer.x;
  const Size outputs = layer.weight.outputs;
  if (layer.groups == outputs && layer.weight.inputs == 1) return convolve_depthwise(layer, host);
  const Size rows = x.count * x.height.output * x.width.output;
  const auto is_pointwise = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && !axis.padding && axis.input == axis.output;
  };
  if (layer.groups == 1 && is_pointwise(x.height) && is_pointwise(x.width)) {
    return linear({x.data, x.channels, rows, layer.weight, layer.epilogue, layer.y}, host);
  }
  for (Size group = 0; group < layer.groups; ++group) {
    const Size first = group * (outputs / layer.groups);
    Convolution own = layer;
    own.x.data += group * layer.weight.inputs;
    own.weight = layer.weight.part(first, outputs / layer.groups);
    own.y += first;
    Epilogue& epilogue = own.epilogue;
    for (const float** part :
         {&epilogue.scale, &epilogue.shift, &epilogue.addend, &epilogue.factor}) {
      if (*part) *part += first;
    }
    if (suits_winograd(own) && convolve_by_winograd(own, host)) continue;
    multiply_in_blocks({own.x.data, x.channels, &x, rows, own.weight, epilogue, own.y, outputs},
                       host);
  }
}
