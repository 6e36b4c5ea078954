// One row times an int4 weight, which is what decoding a token spends its time on.
//
// Making floats of the weight takes longer than reading it does. So each group of the row
// becomes integers of 24 bits instead, which lose no more than a float does, and the weight's
// numbers are multiplied by their three bytes.

#ifdef PT2KIT_AVX512
inline bool has_byte_products() { return __builtin_cpu_supports("avx512vnni"); }

// In assembly, so that the rest of this form needs no VNNI. Only the second side has signs.
PT2KIT_INLINE void add_products(Integers& sums, Integers first, Integers second) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(first), "v"(second));
}

// Four groups of the row, one in each quarter of the vectors.
struct RowDigits {
  static constexpr Size inputs = 4 * int4_group;

  Integers bytes[3][2];  // From the highest, for each half of a group.
  Vector steps;
  Vector offsets;  // They take off the 8 that the weight's numbers have added.
};

inline Size digit_floats(const Weight& weight) {
  return blocks_in(weight.inputs, RowDigits::inputs) * sizeof(RowDigits) / sizeof(float);
}

PT2KIT_INLINE Vector scaled_products(const RowDigits& row, Integers low, Integers high) {
  Integers sums[3] = {};
  PT2KIT_UNROLL
  for (Size place = 0; place < 3; ++place) {
    add_products(sums[place], low, row.bytes[place][0]);
    add_products(sums[place], high, row.bytes[place][1]);
  }
  const Integers whole = (sums[0] << 16) + (sums[1] << 8) + sums[2];
  return __builtin_convertvector(whole, Vector) * row.steps + row.offsets;
}

// It fails if a group has numbers that are not finite, or only tiny ones.
inline bool make_digits(const float* x, Size count, RowDigits* row) {
  constexpr float largest_level = 127 << 16;
  std::fill_n(row, blocks_in(count, RowDigits::inputs), RowDigits{});
  for (Size group = 0; group < count / int4_group; ++group, x += int4_group) {
    const Vector halves[] = {load(x), load(x + lanes)};
    const Integers first = (Integers)magnitude(halves[0]), second = (Integers)magnitude(halves[1]);
    const Integers bits = first > second ? first : second;  // Those of NaN are the largest.
    int32_t most = 0;
    for (Size lane = 0; lane < lanes; ++lane) most = std::max(most, bits[lane]);
    const float largest = std::bit_cast<float>(most);
    if (largest == 0) continue;
    if (!(largest > least_magnitude && largest < 1 / least_magnitude)) return false;
    RowDigits& own = row[group / 4];
    for (Size half = 0; half < 2; ++half) {
      const __m512i levels =
          _mm512_maskz_cvtps_epi32(0xffff, halves[half] * (largest_level / largest));
      const Integers digits = ((Integers)levels + 0x8080) ^ 0x8080;  // Each byte has a sign.
      for (Size place = 0; place < 3; ++place) {
        const __m128i bytes =
            _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)(digits >> (16 - 8 * place)));
        std::memcpy(reinterpret_cast<char*>(&own.bytes[place][half]) + group % 4 * 16, &bytes, 16);
      }
    }
    for (Size lane = 0; lane < 4; ++lane) own.steps[group % 4 * 4 + lane] = largest / largest_level;
  }
  const Integers eights = Integers{} + 0x08080808;
  for (Size at = 0; at < blocks_in(count, RowDigits::inputs); ++at) {
    row[at].offsets = -scaled_products(row[at], eights, eights);
  }
  return true;
}

PT2KIT_INLINE void fetch_ahead(const void* place, uintptr_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(place) + bytes));
}

// Makes the outputs `first`, `first + gap` and so on, as far as they come before `end`.
template <Size streams>
void digit_products(const Linear& layer, const RowDigits* row, Size first, Size gap, Size end) {
  GroupReader readers[streams];
  PT2KIT_UNROLL
  for (Size at = 0; at < streams; ++at) {
    readers[at] = GroupReader(layer.weight, std::min(first + at * gap, end - 1));
  }
  // It puts each of four bfloat16 into the upper halves of one quarter.
  constexpr Bits quarters{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
  const auto spread = (__m512i)(quarters * 0x02020000 + 0x01008080);
  Vector sums[streams] = {};
  const auto add = [&](Size group, Size count) __attribute__((always_inline)) {
    PT2KIT_UNROLL
    for (Size at = 0; at < streams; ++at) {
      const uint8_t* bytes = readers[at].bytes + group * int4_group / 2;
      const auto pairs = (Integers)_mm512_maskz_loadu_epi32((1 << 4 * count) - 1, bytes);
      fetch_ahead(bytes, 2048);
      if (!group) fetch_ahead(readers[at].scales, 512);
      int64_t four = 0;
      std::memcpy(&four, readers[at].scales + group, 2 * count);
      const auto scales = (Vector)_mm512_shuffle_epi8(_mm512_set1_epi64(four), spread);
      sums[at] +=
          scales * scaled_products(row[group / 4], pairs & 0x0f0f0f0f, pairs >> 4 & 0x0f0f0f0f);
    }
  };
  const Size groups = layer.weight.inputs / int4_group, whole = groups / 4 * 4;
  for (Size group = 0; group < whole; group += 4) add(group, 4);
  switch (groups - whole) {
    case 1: add(whole, 1); break;
    case 2: add(whole, 2); break;
    case 3: add(whole, 3);
  }
  PT2KIT_UNROLL
  for (Size at = 0; at < streams; ++at) {
    if (first + at * gap < end) layer.y[first + at * gap] = sum_of(sums[at]);
  }
}
#endif
