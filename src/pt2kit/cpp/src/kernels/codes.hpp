// Reading the numbers of one output from a weight, however it is stored.
//
// A reader gives `step` numbers at a time, all of which are still to be multiplied by its `scale`.

PT2KIT_INLINE Vector load(const int8_t* from) {
#if defined(PT2KIT_AVX512)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return __builtin_convertvector((Integers)_mm512_maskz_cvtepi8_epi32(0xffff, bytes), Vector);
#elif defined(PT2KIT_AVX2)
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return __builtin_convertvector((Integers)_mm256_cvtepi8_epi32(bytes), Vector);
#else
  int8_t __attribute__((vector_size(lanes))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(__builtin_convertvector(bytes, Integers), Vector);
#endif
}

PT2KIT_INLINE Integers load_bytes(const uint8_t* from) {
#if defined(PT2KIT_AVX512)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return (Integers)_mm512_maskz_cvtepu8_epi32(0xffff, bytes);
#elif defined(PT2KIT_AVX2)
  return (Integers)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  uint8_t __attribute__((vector_size(lanes))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Integers);
#endif
}

template <typename Element>
struct ElementReader {
  static constexpr Size step = lanes;

  ElementReader() = default;
  ElementReader(const Weight& weight, Size output) {
    const void* data = std::is_same_v<Element, float> ? weight.data : weight.codes;
    elements = static_cast<const Element*>(data) + output * weight.output_step;
    if (std::is_same_v<Element, int8_t> && weight.scales) {
      scale = static_cast<const float*>(weight.scales)[output];
    }
  }

  PT2KIT_INLINE void read(Size place, Vector* to) const { *to = load(elements + place); }

  PT2KIT_INLINE Vector last(Size place, Size count) const {
    if constexpr (std::is_same_v<Element, float>) {
      return load(elements + place, count);
    } else {
      Element padded[lanes] = {};
      std::copy_n(elements + place, count, padded);
      return load(padded);
    }
  }

  const Element* elements;
  float scale = 1;
};

struct GroupReader {
  static constexpr Size step = int4_group;
  static constexpr float scale = 1;

  GroupReader() = default;
  GroupReader(const Weight& weight, Size output)
      : bytes(static_cast<const uint8_t*>(weight.codes) + output * weight.output_step / 2),
        scales(static_cast<const uint16_t*>(weight.scales) + output * weight.output_step / step) {}

  PT2KIT_INLINE void read(size_t place, Vector* to) const {
    const Vector own = (Vector)((Bits{} + scales[place / step]) << 16);
#if defined(PT2KIT_AVX512)
    // A permutation heeds only the low four bits of each index.
    const Vector table = own * Vector{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    const Integers pairs = load_bytes(bytes + place / 2);
    to[0] = _mm512_maskz_permutexvar_ps(0xffff, (__m512i)pairs, table);
    to[1] = _mm512_maskz_permutexvar_ps(0xffff, (__m512i)(pairs >> 4), table);
#else
    constexpr Size half = step / 2 / lanes;
    PT2KIT_UNROLL
    for (Size at = 0; at < half; ++at) {
      const Integers pairs = load_bytes(bytes + place / 2 + at * lanes);
      to[at] = __builtin_convertvector((pairs & 15) - 8, Vector) * own;
      to[half + at] = __builtin_convertvector((pairs >> 4) - 8, Vector) * own;
    }
#endif
  }

  Vector last(Size, Size) const { return Vector{}; }  // There are only whole groups.

  const uint8_t* bytes;
  const uint16_t* scales;
};

// Calls `work` with a reader of the weight's kind, which reads nothing yet.
template <typename Work>
PT2KIT_INLINE void with_reader(const Weight& weight, const Work& work) {
  switch (weight.coding) {
    case Coding::float32: return work(ElementReader<float>());
    case Coding::bfloat16: return work(ElementReader<uint16_t>());
    case Coding::int8: return work(ElementReader<int8_t>());
    case Coding::int4: return work(GroupReader());
  }
}

// The distance of the rows that `widen` makes, which keeps them in different sets of the cache.
constexpr Size widened_step(Size count) { return round_up(count, int4_group) + 16; }

// Makes a row of floats for each of `outputs`. `places` starts on a group.
inline void widen(const Weight& weight, Range outputs, Range places, float* rows, Size row_step) {
  with_reader(weight, [&]<typename Reader>(Reader) {
    for (Size output = outputs.begin; output < outputs.end; ++output) {
      const Reader reader(weight, output);
      const Size end = std::min(round_up(places.end, Reader::step), weight.inputs * weight.taps);
      float* to = rows + (output - outputs.begin) * row_step;
      Size place = places.begin;
      for (; place + Reader::step <= end; place += Reader::step) {
        Vector numbers[Reader::step / lanes];
        reader.read(place, numbers);
        PT2KIT_UNROLL
        for (Size at = 0; at < Reader::step / lanes; ++at, to += lanes) {
          store(to, numbers[at] * reader.scale);
        }
      }
      if (place < end) store(to, reader.last(place, end - place) * reader.scale);
    }
  });
}
