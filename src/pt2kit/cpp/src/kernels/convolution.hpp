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

// Reduces the windows of `count` adjacent results, which all have these taps inside the image.
template <Size count, typename Reduction>
void reduce_windows(const Images& x, Reduction reduction, Size line, Size column, Range down,
                    Range across, float* y) {
  const Size channels = x.channels, padded = round_up(channels, lanes);
  const Size top =
      line / x.height.output * x.height.input + x.height.source(line % x.height.output, 0);
  const Size corner = (top * x.width.input + x.width.source(column, 0)) * channels;
  const Size down_step = x.height.dilation * x.width.input * channels;
  const Size across_step = x.width.dilation * channels, window_step = x.width.stride * channels;
  for (Size channel = 0; channel < channels; channel += lanes) {
    const Size left = channels - channel;
    Vector results[count];
    PT2KIT_UNROLL
    for (Size at = 0; at < count; ++at) results[at] = splat(Reduction::start);
    for (Size i = down.begin; i < down.end; ++i) {
      for (Size j = across.begin; j < across.end; ++j) {
        const float* from = x.data + (corner + i * down_step + j * across_step + channel);
        const Vector weight = reduction.weight((i * x.width.taps + j) * padded + channel);
        PT2KIT_UNROLL
        for (Size at = 0; at < count; ++at) {
          results[at] = Reduction::add(results[at], load(from + at * window_step, left), weight);
        }
      }
    }
    PT2KIT_UNROLL
    for (Size at = 0; at < count; ++at) store(y + at * channels + channel, results[at], left);
  }
}

template <typename Reduction>
void slide_window(const Images& x, Reduction reduction, const Epilogue& epilogue, float* y,
                  Host& host) {
  const Size width = x.width.output, cost = 4 * width * x.channels * x.height.taps * x.width.taps;
  in_parallel(host, x.count * x.height.output, cost, 0, [&](Range lines, float*) {
    for (Size line = lines.begin; line < lines.end; ++line) {
      const Range down = taps_inside(x.height, line % x.height.output);
      for (Size column = 0, count; column < width; column += count) {
        const Range across = taps_inside(x.width, column);
        const auto fits = [&](Size windows) {
          const Size last = column + windows - 1;
          return !across.begin && last < width &&
                 x.width.holds(x.width.source(last, x.width.taps - 1));
        };
        count = fits(8) ? 8 : fits(4) ? 4 : 1;
        const auto reduce = count == 8   ? reduce_windows<8, Reduction>
                            : count == 4 ? reduce_windows<4, Reduction>
                                         : reduce_windows<1, Reduction>;
        const Size pixel = line * width + column;
        reduce(x, reduction, line, column, down, across, y + pixel * x.channels);
        finish(epilogue, {y, x.channels, {pixel, pixel + count}, {0, x.channels}});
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
  if (suits_winograd(layer) && convolve_by_winograd(layer, host)) return;
  const Size rows = x.count * x.height.output * x.width.output;
  const auto is_pointwise = [](const Axis& axis) {
    return axis.taps == 1 && axis.stride == 1 && !axis.padding && axis.input == axis.output;
  };
  if (layer.groups == 1 && is_pointwise(x.height) && is_pointwise(x.width)) {
    return linear({x.data, x.channels, rows, layer.weight, layer.epilogue, layer.y}, host);
  }
  for (Size group = 0; group < layer.groups; ++group) {
    const Size first = group * (outputs / layer.groups);
    const Weight weight = layer.weight.part(first, outputs / layer.groups);
    Epilogue epilogue = layer.epilogue;
    for (const float** part :
         {&epilogue.scale, &epilogue.shift, &epilogue.addend, &epilogue.factor}) {
      if (*part) *part += first;
    }
    const float* channels = x.data + group * weight.inputs;
    multiply_in_blocks({channels, x.channels, &x, rows, weight, epilogue, layer.y + first, outputs},
                       host);
  }
}
