// A linear layer whose inputs are rounded to int8, each row on its own scale.
//
// Four int8 take the place of one float, so rows are packed and sums are turned as for floats. A
// CPU without products of bytes multiplies the rounded numbers as floats.

// The step between a row's levels. It is NaN if the row has one, whose bits are the largest.
inline float rounding_step(const float* row, Size count) {
  Integers most{};
  for (Size at = 0; at < count; at += lanes) {
    const Integers bits = (Integers)magnitude(load(row + at, count - at));
    most = bits > most ? bits : most;
  }
  int32_t bits = 0;
  for (Size lane = 0; lane < lanes; ++lane) bits = std::max(bits, most[lane]);
  float largest;
  std::memcpy(&largest, &bits, sizeof bits);
  return (largest < least_magnitude ? least_magnitude : largest) * (1.f / 127);
}

// Adding this rounds to the nearest even integer, which then lies in the low bits.
constexpr float integer_rounder = 0x1.8p23f;

inline void multiply_rounded_floats(Linear layer, Host& host) {
  const Size count = layer.weight.inputs;
  float* rounded = host.scratch(layer.rows * count);
  in_parallel(host, layer.rows, 16 * count, 0, [&](Range rows, float*) {
    for (Size row = rows.begin; row < rows.end; ++row) {
      const float* x = layer.x + row * layer.x_step;
      const float step = rounding_step(x, count);
      for (Size at = 0; at < count; at += lanes) {
        const Vector level = load(x + at, count - at) / step + integer_rounder - integer_rounder;
        store(rounded + row * count + at, level * step, count - at);
      }
    }
  });
  layer.x = rounded;
  layer.x_step = count;
  linear(layer, host);
}

#if defined(PT2KIT_AVX512) || defined(PT2KIT_AVX2)
#ifdef PT2KIT_AVX512
// VNNI takes one side without a sign, so this is added to the levels, and taken off the sums.
constexpr int32_t level_offset = 128;
constexpr Size byte_tile_outputs(Size vectors) { return vectors == tile_vectors ? 6 : 8; }

PT2KIT_INLINE void store_bytes(uint8_t* to, Integers numbers) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)numbers));
}
#else
constexpr int32_t level_offset = 0;
inline bool has_byte_products() { return true; }
constexpr Size byte_tile_outputs(Size) { return 4; }

// The signs move to the levels, so that the sum of two products fits 16 bits.
PT2KIT_INLINE void add_products(Integers& sums, Integers levels, Integers codes) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes),
                                             _mm256_sign_epi8((__m256i)levels, (__m256i)codes));
  sums += (Integers)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // Or the compiler makes all products first, and runs out of registers.
}

PT2KIT_INLINE void store_bytes(uint8_t* to, Integers numbers) {
  const __m256i low = (__m256i)(numbers & 255);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
}
#endif

// One worker's rows, a panel at a time, and the room for them.
class RoundedRows {
 public:
  RoundedRows(const Linear& layer, float* room)
      : layer_(layer),
        codes_(static_cast<const int8_t*>(layer.weight.codes)),
        depth_(layer.weight.inputs / 4),
        sums_(room),
        panel_(sums_ + outputs_per_turn * panel_width),
        levels_(panel_ + depth_ * panel_width) {}

  static Size room_for(const Weight& weight) {
    return (outputs_per_turn + weight.inputs / 4) * panel_width + lanes * (weight.inputs / 4 + 4);
  }

  void multiply(Range rows, Range all_outputs) {
    pack(rows);
    for (Size output = all_outputs.begin; output < all_outputs.end; output += outputs_per_turn) {
      const Range outputs = all_outputs.block_at(output, outputs_per_turn);
      multiply_tiles(outputs, blocks_in(rows.size(), lanes));
      for (Size first = outputs.begin; first < outputs.end; first += lanes) {
        turn(rows, outputs.block_at(first, lanes), sums_ + (first - output) * panel_width);
      }
      finish(layer_.epilogue, {layer_.y, layer_.weight.outputs, rows, outputs});
    }
  }

 private:
  void pack(Range rows) {
    const Size count = layer_.weight.inputs, width = round_up(rows.size(), lanes);
    for (Size first = 0; first < rows.size(); first += lanes) {
      const Size together = std::min(lanes, rows.size() - first);
      for (Size row = 0; row < together; ++row) {
        const float* x = layer_.x + (rows.begin + first + row) * layer_.x_step;
        const float step = steps_[first + row] = rounding_step(x, count);
        auto* bytes = reinterpret_cast<uint8_t*>(levels_ + row * (depth_ + 4));
        for (Size at = 0; at < count; at += lanes) {
          const Vector level = load(x + at, count - at) / step + (integer_rounder + level_offset);
          store_bytes(bytes + at, (Integers)level);
        }
        // An infinity has no level, and so spoils its row as a NaN does.
        if (std::isinf(step)) steps_[first + row] = NAN;
      }
      transpose(levels_, depth_ + 4, together, depth_,
                [=, to = panel_ + first](Size at, Vector v) { store(to + at * width, v); });
    }
  }

  template <Size vectors = tile_vectors>
  void multiply_tiles(Range outputs, Size wanted) {
    if constexpr (vectors > 1) {
      if (wanted < vectors) return multiply_tiles<vectors - 1>(outputs, wanted);
    }
    constexpr Size height = byte_tile_outputs(vectors);
    for (Size first = outputs.begin; first < outputs.end; first += height) {
      const int8_t* codes[height];
      PT2KIT_UNROLL
      for (Size own = 0; own < height; ++own) codes[own] = codes_of(first + own, outputs);
      const auto next = reinterpret_cast<uintptr_t>(codes[0]) + 2 * height * 4 * depth_;
      Integers sums[height][vectors] = {};
      for (Size step = 0; step < depth_; ++step) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + step * height * 4));
        Integers levels[vectors];
        PT2KIT_UNROLL
        for (Size at = 0; at < vectors; ++at) {
          levels[at] = (Integers)load(panel_ + (step * vectors + at) * lanes);
        }
        PT2KIT_UNROLL
        for (Size own = 0; own < height; ++own) {
          int32_t four;
          std::memcpy(&four, codes[own] + 4 * step, sizeof four);
          PT2KIT_UNROLL
          for (Size at = 0; at < vectors; ++at) {
            add_products(sums[own][at], levels[at], Integers{} + four);
          }
        }
      }
      float* to = sums_ + (first - outputs.begin) * panel_width;
      PT2KIT_UNROLL
      for (Size own = 0; own < height; ++own) {
        PT2KIT_UNROLL
        for (Size at = 0; at < vectors; ++at) {
          store(to + own * panel_width + at * lanes, (Vector)sums[own][at]);
        }
      }
    }
  }

  // What `level_offset` has added to the sums of each output.
  Integers offsets_of([[maybe_unused]] Range outputs) const {
    Integers total{};
#ifdef PT2KIT_AVX512
    const Size count = layer_.weight.inputs;
    Integers sums[lanes] = {};
    for (Size at = 0; at < count; at += 64) {
      const __mmask64 mask = ~0ull >> std::max<Size>(0, at + 64 - count);
      PT2KIT_UNROLL
      for (Size own = 0; own < lanes; ++own) {
        const int8_t* codes = codes_of(outputs.begin + own, outputs) + at;
        add_products(sums[own], (Integers)_mm512_set1_epi8(level_offset - 256),
                     (Integers)_mm512_maskz_loadu_epi8(mask, codes));
      }
    }
    float parts[lanes * lanes];
    PT2KIT_UNROLL
    for (Size own = 0; own < lanes; ++own) store(parts + own * lanes, (Vector)sums[own]);
    transpose(parts, lanes, lanes, lanes, [&](Size, Vector part) { total += (Integers)part; });
#endif
    return total;
  }

  void turn(Range rows, Range outputs, const float* sums) const {
    const Weight& weight = layer_.weight;
    const auto* given = static_cast<const float*>(weight.scales);
    const Size count = outputs.size(), step = weight.outputs;
    const Vector scales = given ? load(given + outputs.begin, count) : splat(1);
    const Integers offsets = offsets_of(outputs);
    float* to = layer_.y + rows.begin * step + outputs.begin;
    transpose(sums, panel_width, count, rows.size(), [=, steps = steps_](Size row, Vector sum) {
      const Vector exact = __builtin_convertvector((Integers)sum - offsets, Vector);
      store(to + row * step, exact * scales * steps[row], count);
    });
  }

  // Past the last output, it is repeated.
  const int8_t* codes_of(Size output, Range outputs) const {
    return codes_ + std::min(output, outputs.end - 1) * layer_.weight.output_step;
  }

  const Linear& layer_;
  const int8_t* const codes_;
  const Size depth_;
  float *const sums_, *const panel_, *const levels_;
  float steps_[panel_width];
};

// With more inputs, a sum might not fit 32 bits.
constexpr Size most_byte_inputs = 1 << 16;

inline void rounded_linear(const Linear& layer, Host& host) {
  const Weight& weight = layer.weight;
  const bool fits = weight.inputs % 4 == 0 && weight.inputs <= most_byte_inputs;
  if (layer.rows <= 3 || weight.coding != Coding::int8 || !fits || !has_byte_products()) {
    return multiply_rounded_floats(layer, host);
  }
  const Size work = round_up(layer.rows, lanes) * weight.outputs * weight.inputs / 4;
  const Size tasks = blocks_in(layer.rows, panel_width) * blocks_in(weight.outputs, 16);
  const Size workers = workers_for(host, tasks, work);
  const Size parts = layer.rows >= workers * panel_width ? 1 : workers;
  with_workers(host, workers, RoundedRows::room_for(weight), [&](Size worker, float* room) {
    const Range rows = share_of(layer.rows, worker / parts, workers / parts, lanes);
    const Range outputs = share_of(weight.outputs, worker % parts, parts, 16);
    RoundedRows rounded(layer, room);
    for (Size row = rows.begin; row < rows.end; row += panel_width) {
      rounded.multiply(rows.block_at(row, panel_width), outputs);
    }
  });
}
#else
inline void rounded_linear(const Linear& layer, Host& host) {
  multiply_rounded_floats(layer, host);
}
#endif
