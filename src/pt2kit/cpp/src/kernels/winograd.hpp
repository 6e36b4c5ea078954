// A 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the products.
//
// A patch of 6x6 pixels and the weight are each evaluated at 36 points, multiplied there, and
// interpolated back to 4x4 results. Along one axis the points are 0, ±near, ±far and infinity.

constexpr float near_point = 0.625f, far_point = 1.5f;  // These round less than 1 and 2 do.
constexpr float near_squared = near_point * near_point, far_squared = far_point * far_point;
constexpr Size points = 36;
constexpr Size winograd_inputs = panel_width > 16 ? 32 : 64;
constexpr Size most_patches = 66;

// Each of these three works in place along one axis, on vectors that are `step` apart.
template <Size step>
PT2KIT_INLINE void evaluate_pixels(Vector* v) {
  const Vector d0 = v[0], d1 = v[step], d2 = v[2 * step];
  const Vector d3 = v[3 * step], d4 = v[4 * step], d5 = v[5 * step];
  const Vector near_even = d4 - far_squared * d2, near_odd = d3 - far_squared * d1;
  const Vector far_even = d4 - near_squared * d2, far_odd = d3 - near_squared * d1;
  v[0] = near_even - near_squared * (d2 - far_squared * d0);
  v[step] = near_even + near_point * near_odd;
  v[2 * step] = near_even - near_point * near_odd;
  v[3 * step] = far_even + far_point * far_odd;
  v[4 * step] = far_even - far_point * far_odd;
  v[5 * step] = d5 - far_squared * d3 - near_squared * near_odd;
}

template <Size step>
PT2KIT_INLINE void evaluate_taps(Vector* v) {
  const Vector g0 = v[0], g1 = v[step], g2 = v[2 * step];
  const Vector near_even = g0 + near_squared * g2, far_even = g0 + far_squared * g2;
  v[step] = near_even + near_point * g1;
  v[2 * step] = near_even - near_point * g1;
  v[3 * step] = far_even + far_point * g1;
  v[4 * step] = far_even - far_point * g1;
  v[5 * step] = g2;
}

template <Size step>
PT2KIT_INLINE void interpolate(Vector* v) {
  // The denominators of Lagrange's polynomials.
  constexpr float near = 1 / (2 * near_squared * (near_squared - far_squared));
  constexpr float far = 1 / (2 * far_squared * (far_squared - near_squared));
  const Vector near_sum = (v[step] + v[2 * step]) * near;
  const Vector near_difference = (v[step] - v[2 * step]) * (near * near_point);
  const Vector far_sum = (v[3 * step] + v[4 * step]) * far;
  const Vector far_difference = (v[3 * step] - v[4 * step]) * (far * far_point);
  v[0] = v[0] * (1 / (near_squared * far_squared)) + near_sum + far_sum;
  v[step] = near_difference + far_difference;
  v[2 * step] = near_squared * near_sum + far_squared * far_sum;
  v[3 * step] = v[5 * step] + near_squared * near_difference + far_squared * far_difference;
}

// One worker's part of a convolution, and the room for it. The layer has the weight of one group,
// and points to that group's channels.
class Winograd {
 public:
  // The tables of each point are a line more than their size apart, to spread over the cache.
  Winograd(const Convolution& layer, Size patch_block, float* room)
      : layer_(layer),
        across_(blocks_in(layer.x.width.output, 4)),
        down_(blocks_in(layer.x.height.output, 4)),
        pixels_step_(patch_block * winograd_inputs + 16),
        sums_step_(patch_block * panel_width + 16),
        room_(room) {}

  Size room_needed() const { return pixels_at(layer_.weight.inputs + winograd_inputs - 1); }

  // Returns false if a result is not finite, since it has then spoilt its neighbours.
  bool convolve(Range patches, Range all_outputs) {
    const Weight& weight = layer_.weight;
    const Range all_inputs{0, weight.inputs};
    for (Size patch = patches.begin; patch < patches.end; ++patch) {
      evaluate_patch(patch, patch - patches.begin);
    }
    for (Size output = all_outputs.begin; output < all_outputs.end; output += panel_width) {
      const Range outputs = all_outputs.block_at(output, panel_width);
      for (Size input = 0; input < weight.inputs; input += winograd_inputs) {
        const Range inputs = all_inputs.block_at(input, winograd_inputs);
        evaluate_weight(outputs, inputs);
        const bool is_last = inputs.end == weight.inputs;
        Prefetcher ahead = weight_prefetcher(
            weight, is_last ? all_outputs.block_at(outputs.end, panel_width) : outputs,
            all_inputs.block_at(is_last ? 0 : inputs.end, winograd_inputs),
            points * blocks_in(patches.size(), tile_rows) * inputs.size());
        for (Size point = 0; point < points; ++point) {
          multiply({.left = room_ + pixels_at(input) + point * pixels_step_,
                    .left_row_step = winograd_inputs,
                    .left_step = 1,
                    .panel = room_ + panels_at + point * panel_step,
                    .depth = inputs.size(),
                    .sums = room_ + sums_at + point * sums_step_,
                    .sums_step = panel_width,
                    .columns = round_up(outputs.size(), lanes),
                    .adds = input > 0,
                    .ahead = &ahead},
                   patches.size());
        }
      }
      for (Size patch = patches.begin; patch < patches.end; ++patch) {
        if (!finish_patch(patch, patch - patches.begin, outputs)) return false;
      }
    }
    return true;
  }

 private:
  // The room has the packed taps, the weight's panels, the sums, and the evaluated pixels.
  static constexpr Size panel_step = winograd_inputs * panel_width + 16;
  static constexpr Size panels_at = 9 * winograd_inputs * panel_width;
  static constexpr Size sums_at = panels_at + points * panel_step;
  Size pixels_at(Size input) const {
    return sums_at + points * (sums_step_ + input / winograd_inputs * pixels_step_);
  }

  struct Corner {
    Size image, top, left;
  };
  Corner corner_of(Size patch) const {
    return {patch / across_ / down_, patch / across_ % down_ * 4, patch % across_ * 4};
  }

  void evaluate_patch(Size patch, Size row) {
    const Images x = layer_.x;
    const Corner corner = corner_of(patch);
    const float* pixels[points];
    for (Size point = 0; point < points; ++point) {
      const Size line = x.height.source(corner.top, point / 6);
      const Size column = x.width.source(corner.left, point % 6);
      const Size pixel = (corner.image * x.height.input + line) * x.width.input + column;
      const bool is_inside = x.height.holds(line) && x.width.holds(column);
      pixels[point] = is_inside ? x.data + pixel * x.channels : nullptr;
    }
    const Size step = pixels_step_, inputs = layer_.weight.inputs;
    for (Size input = 0; input < inputs; input += lanes) {
      Vector v[points];
      for (Size across = 0; across < 6; ++across) {
        PT2KIT_UNROLL
        for (Size point = across; point < across + points; point += 6) {
          v[point] = pixels[point] ? load(pixels[point] + input, inputs - input) : Vector{};
          // The next patch's, which would otherwise come from memory one by one.
          if (across >= 2 && pixels[point])
            __builtin_prefetch(pixels[point] + 4 * x.channels + input, 0, 2);
        }
        evaluate_pixels<6>(v + across);
      }
      float* to = room_ + pixels_at(input) + row * winograd_inputs + input % winograd_inputs;
      for (Size down = 0; down < 6; ++down) {
        Vector line[6];
        PT2KIT_UNROLL
        for (Size at = 0; at < 6; ++at) line[at] = v[6 * down + at];
        evaluate_pixels<1>(line);
        PT2KIT_UNROLL
        for (Size at = 0; at < 6; ++at, to += step) store(to, line[at]);
      }
    }
  }

  void evaluate_weight(Range outputs, Range inputs) {
    float* const room = room_;
    pack_weight(layer_.weight, outputs, inputs, room);
    const Size tap_step = inputs.size() * panel_width;
    for (Size place = 0; place < tap_step; place += lanes) {
      if (place % panel_width >= outputs.size()) continue;
      Vector v[points];
      PT2KIT_UNROLL
      for (Size tap = 0; tap < 9; ++tap)
        v[tap / 3 * 6 + tap % 3] = load(room + tap * tap_step + place);
      PT2KIT_UNROLL
      for (Size across = 0; across < 3; ++across) evaluate_taps<6>(v + across);
      PT2KIT_UNROLL
      for (Size down = 0; down < 6; ++down) {
        evaluate_taps<1>(v + 6 * down);
        PT2KIT_UNROLL
        for (Size point = 6 * down; point < 6 * down + 6; ++point) {
          store(room + panels_at + point * panel_step + place, v[point]);
        }
      }
    }
  }

  bool finish_patch(Size patch, Size row, Range outputs) {
    const Corner corner = corner_of(patch);
    const Size height = layer_.x.height.output, width = layer_.x.width.output;
    const Size lines = std::min<Size>(4, height - corner.top);
    const Size columns = std::min<Size>(4, width - corner.left);
    const Size first = (corner.image * height + corner.top) * width + corner.left;
    const Size channels = layer_.weight.outputs * layer_.groups, step = sums_step_;
    Vector zeros{};
    for (Size pixel = first; pixel < first + lines * width; pixel += width) {
      const Range next_patch{pixel + 4, pixel + 8};
      fetch_block(layer_.y, channels, next_patch, outputs);
      if (const float* addend = layer_.epilogue.addend)
        fetch_block(addend, channels, next_patch, outputs);
    }
    for (Size output = outputs.begin; output < outputs.end; output += lanes) {
      const float* from = room_ + sums_at + row * panel_width + output - outputs.begin;
      Vector v[points];
      PT2KIT_UNROLL
      for (Size down = 0; down < 6; ++down) {
        PT2KIT_UNROLL
        for (Size at = 0; at < 6; ++at, from += step) v[6 * down + at] = load(from);
        interpolate<1>(v + 6 * down);
      }
      float* to = layer_.y + first * channels + output;
      PT2KIT_UNROLL
      for (Size column = 0; column < 4; ++column) {
        interpolate<6>(v + column);
        PT2KIT_UNROLL
        for (Size line = 0; line < 4; ++line) {
          if (line >= lines || column >= columns) continue;
          zeros += v[6 * line + column] * 0;
          store(to + (line * width + column) * channels, v[6 * line + column],
                outputs.end - output);
        }
      }
    }
    for (Size pixel = first; pixel < first + lines * width; pixel += width) {
      finish(layer_.epilogue, {layer_.y, channels, {pixel, pixel + columns}, outputs});
    }
    return sum_of(zeros) == 0;
  }

  const Convolution& layer_;
  const Size across_, down_, pixels_step_, sums_step_;
  float* const room_;
};

inline Size patches_in(const Images& x) {
  return x.count * blocks_in(x.height.output, 4) * blocks_in(x.width.output, 4);
}

// Evaluating a weight takes as long as multiplying it by this many patches.
constexpr Size patches_per_evaluation = 5;

inline bool suits_winograd(const Convolution& layer) {
  for (const Axis& axis : {layer.x.height, layer.x.width}) {
    if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1) return false;
  }
  const Size pixels = layer.x.count * layer.x.height.output * layer.x.width.output;
  const bool is_cheaper = points * (patches_in(layer.x) + patches_per_evaluation) < 8 * pixels;
  return is_cheaper && std::min(layer.weight.inputs, layer.weight.outputs) >= 16;
}

// Returns false if the result must be made again by the direct method.
inline bool convolve_by_winograd(const Convolution& layer, Host& host) {
  const Weight& weight = layer.weight;
  const Size count = patches_in(layer.x);
  const Size work = points * count * weight.inputs * weight.outputs;
  const Size workers = workers_for(host, count * blocks_in(weight.outputs, panel_width), work);
  const Size parts = output_parts(workers, count, weight.outputs, patches_per_evaluation);
  const Size block = even_block(blocks_in(count, workers / parts), most_patches, 1);
  std::atomic<bool> is_finite = true;
  const Size room = Winograd(layer, block, nullptr).room_needed();
  with_workers(host, workers, room, [&](Size worker, float* scratch) {
    const Range patches = share_of(count, worker / parts, workers / parts);
    const Range outputs = share_of(weight.outputs, worker % parts, parts, panel_width);
    Winograd part(layer, block, scratch);
    for (Size patch = patches.begin; patch < patches.end && is_finite; patch += block) {
      if (!part.convolve(patches.block_at(patch, block), outputs)) is_finite = false;
    }
  });
  return is_finite;
}
