// The compiler's vectors of `lanes` floats: loads, stores, transposition, and exponentials.

#define PT2KIT_INLINE inline __attribute__((always_inline))
#define PT2KIT_UNROLL _Pragma("GCC unroll 36")

typedef float Vector __attribute__((vector_size(4 * lanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * lanes)));
typedef int32_t Integers __attribute__((vector_size(4 * lanes)));
typedef float Quad __attribute__((vector_size(16)));
constexpr auto each_lane = std::make_index_sequence<lanes>();

// Unlike adding zero, this costs nothing.
PT2KIT_INLINE Vector splat(float number) { return number - Vector{}; }

PT2KIT_INLINE Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

PT2KIT_INLINE void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

#ifdef PT2KIT_AVX2
PT2KIT_INLINE __m256i first_lanes(Size count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Reads no more than `count` floats, which is at least 0. The other lanes are zero.
PT2KIT_INLINE Vector load(const float* from, Size count) {
  if (__builtin_expect(count >= lanes, true)) return load(from);
#if defined(PT2KIT_AVX512)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(PT2KIT_AVX2)
  return _mm256_maskload_ps(from, first_lanes(count));
#else
  Vector vector{};
  for (Size lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
#endif
}

PT2KIT_INLINE void store(float* to, Vector vector, Size count) {
  if (__builtin_expect(count >= lanes, true)) return store(to, vector);
#if defined(PT2KIT_AVX512)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#else
  // AVX2's masked store is slower than this on AMD's CPUs.
  PT2KIT_UNROLL
  for (Size lane = 0; lane < lanes - 1; ++lane) {
    if (lane < count) to[lane] = vector[lane];
  }
#endif
}

// A bfloat16 is the upper half of a float.
PT2KIT_INLINE Vector load(const uint16_t* from) {
#if defined(PT2KIT_AVX512)
  const auto* halves = reinterpret_cast<const __m256i*>(from);
  return (Vector)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256(halves)) << 16);
#elif defined(PT2KIT_AVX2)
  const auto* halves = reinterpret_cast<const __m128i*>(from);
  return (Vector)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(halves)) << 16);
#else
  uint16_t __attribute__((vector_size(2 * lanes))) halves;
  std::memcpy(&halves, from, sizeof halves);
  return (Vector)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

PT2KIT_INLINE void copy(const float* from, Size count, float* to) {
  for (Size at = 0; at < count; at += lanes) {
    store(to + at, load(from + at, count - at), count - at);
  }
}

// If either is NaN, these give the second.
PT2KIT_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }
PT2KIT_INLINE Vector smaller(Vector a, Vector b) { return a < b ? a : b; }
PT2KIT_INLINE Vector magnitude(Vector x) { return (Vector)((Bits)x & 0x7fffffffu); }

PT2KIT_INLINE float sum_of(Vector vector) {
  Quad quads[lanes / 4];
  std::memcpy(quads, &vector, sizeof vector);
  PT2KIT_UNROLL
  for (Size at = 1; at < lanes / 4; ++at) quads[0] += quads[at];
  const Quad pairs = quads[0] + __builtin_shufflevector(quads[0], quads[0], 2, 3, 2, 3);
  return pairs[0] + pairs[1];
}

// The coefficients start with that of the highest power.
template <size_t count>
PT2KIT_INLINE Vector polynomial(Vector x, const float (&coefficients)[count]) {
  Vector sum = splat(coefficients[0]);
  PT2KIT_UNROLL
  for (size_t at = 1; at < count; ++at) sum = sum * x + coefficients[at];
  return sum;
}

constexpr float log2_e = 1.44269504f;

// It is 0 below -126.5 and infinite above 127.5, and NaN stays NaN.
PT2KIT_INLINE Vector exp2_of(Vector given) {
  const Vector x = smaller(splat(128), larger(splat(-127), given));
  // Adding this rounds to an integer, which then lies in the low bits as a biased exponent.
  constexpr float rounder = 0x1.8p23f + 127;
  const Vector rounded = x + rounder;
  // A minimax fit on [-0.5, 0.5], with a relative error of 1e-7.
  constexpr float fit[] = {1.32647461e-3f, 9.6715204e-3f, 5.55073377e-2f,
                           0.24022242f,    0.693146978f,  1};
  return polynomial(x - (rounded - rounder), fit) * (Vector)((Bits)rounded << 23);
}

// Joins four floats from each of `lanes / 4` rows, which are four rows apart.
template <Size count = lanes / 4>
PT2KIT_INLINE auto load_quads(const float* const* rows, Size column) {
  if constexpr (count == 1) {
    Quad quad;
    std::memcpy(&quad, rows[0] + column, sizeof quad);
    return quad;
  } else {
    const auto low = load_quads<count / 2>(rows, column);
    const auto high = load_quads<count / 2>(rows + 2 * count, column);
    if constexpr (count == 2) {
      return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
    } else {
      return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
                                     15);
    }
  }
}

// Within each four lanes, takes `run` floats from `a` and `b` in turn, starting at `first`.
template <size_t run, size_t first, size_t... lane>
PT2KIT_INLINE Vector interleave(Vector a, Vector b, std::index_sequence<lane...>) {
  return __builtin_shufflevector(
      a, b,
      lane / 4 * 4 + first + (run == 1 ? lane % 4 / 2 : lane % 2) + lane / run % 2 * lanes...);
}

// Transposes `quads` times four columns. It is done with one row before it goes on to the next,
// since rows that are a multiple of 4 KiB apart push one another out of the first-level cache.
template <Size quads, typename Put>
PT2KIT_INLINE void transpose_quads(const float* const* rows, Size column, Put& put) {
  Vector loaded[4][quads];
  PT2KIT_UNROLL
  for (Size row = 0; row < 4; ++row) {
    PT2KIT_UNROLL
    for (Size at = 0; at < quads; ++at) loaded[row][at] = load_quads(rows + row, column + 4 * at);
  }
  PT2KIT_UNROLL
  for (Size at = 0; at < quads; ++at, column += 4) {
    const Vector a = loaded[0][at], b = loaded[1][at], c = loaded[2][at], d = loaded[3][at];
    const Vector ab_low = interleave<1, 0>(a, b, each_lane);
    const Vector ab_high = interleave<1, 2>(a, b, each_lane);
    const Vector cd_low = interleave<1, 0>(c, d, each_lane);
    const Vector cd_high = interleave<1, 2>(c, d, each_lane);
    put(column, interleave<2, 0>(ab_low, cd_low, each_lane));
    put(column + 1, interleave<2, 2>(ab_low, cd_low, each_lane));
    put(column + 2, interleave<2, 0>(ab_high, cd_high, each_lane));
    put(column + 3, interleave<2, 2>(ab_high, cd_high, each_lane));
  }
}

// Calls `put` with each column in turn, and the vector of that column of `lanes` rows.
template <typename Put>
PT2KIT_INLINE void transpose(const float* const* given, Size columns, Put put) {
  const float* rows[lanes];
  PT2KIT_UNROLL
  for (Size lane = 0; lane < lanes; ++lane) rows[lane] = given[lane];
  Size column = 0;
  if constexpr (lanes == 16) {
    for (; column + 16 <= columns; column += 16) transpose_quads<4>(rows, column, put);
  }
  for (; column + 4 <= columns; column += 4) transpose_quads<1>(rows, column, put);
  for (; column < columns; ++column) {
    Vector vector{};
    for (Size lane = 0; lane < lanes; ++lane) vector[lane] = given[lane][column];
    put(column, vector);
  }
}

// The same for rows that are `step` apart. If there are fewer than `lanes`, the last is repeated.
template <typename Put>
PT2KIT_INLINE void transpose(const float* first, Size step, Size count, Size columns, Put put) {
  const float* rows[lanes];
  PT2KIT_UNROLL
  for (Size lane = 0; lane < lanes; ++lane) rows[lane] = first + std::min(lane, count - 1) * step;
  transpose(rows, columns, put);
}
