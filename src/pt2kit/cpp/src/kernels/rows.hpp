// Kernels that work on each row by itself: norms and rotary embeddings.

// The sum of (x - center), or of its square. Several sums round less than one, and run side by
// side.
template <bool squares>
PT2KIT_INLINE float moment(const float* x, Size width, float center) {
  Vector sums[4] = {};
  Size at = 0;
  for (; at + 4 * lanes <= width; at += 4 * lanes) {
    PT2KIT_UNROLL
    for (Size part = 0; part < 4; ++part) {
      const Vector offset = load(x + at + part * lanes) - center;
      sums[part] += squares ? offset * offset : offset;
    }
  }
  for (; at + lanes <= width; at += lanes) {
    const Vector offset = load(x + at) - center;
    sums[0] += squares ? offset * offset : offset;
  }
  float sum = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; at < width; ++at) sum += squares ? (x[at] - center) * (x[at] - center) : x[at] - center;
  return sum;
}

inline void norm(const Norm& given, Host& host) {
  in_parallel(host, given.rows, 8 * given.width, 0, [given](Range rows, float*) {
    const Size width = given.width;
    for (Size row = rows.begin; row < rows.end; ++row) {
      const float* x = given.x + row * width;
      float* y = given.y + row * width;
      const float mean = given.centers ? moment<false>(x, width, 0) / width : 0;
      const float scale = 1 / std::sqrt(moment<true>(x, width, mean) / width + given.epsilon);
      for (Size at = 0; at < width; at += lanes) {
        Vector result = (load(x + at, width - at) - mean) * scale;
        if (given.weight) result *= load(given.weight + at, width - at);
        if (given.bias) result += load(given.bias + at, width - at);
        store(y + at, result, width - at);
      }
    }
  });
}

// x cos + (-second half, first half) sin.
inline void rotary(const Rotary& given, Host& host) {
  const Size half = given.features / 2, cost = 8 * given.positions * given.features;
  in_parallel(host, given.batch * given.heads, cost, 0, [given, half](Range heads, float*) {
    float* y = given.y + heads.begin * given.positions * given.features;
    for (Size index = heads.begin; index < heads.end; ++index) {
      const Size batch = index / given.heads, head = index % given.heads;
      for (Size position = 0; position < given.positions; ++position, y += given.features) {
        const float* x = given.x.at(batch, head, position);
        const float* cos = given.cos.at(batch, head, position);
        const float* sin = given.sin.at(batch, head, position);
        for (Size low = 0, high = half; low < half; low += lanes, high += lanes) {
          const Size count = half - low;
          const Vector first = load(x + low, count), second = load(x + high, count);
          store(y + low, first * load(cos + low, count) - second * load(sin + low, count), count);
          store(y + high, second * load(cos + high, count) + first * load(sin + high, count),
                count);
        }
      }
    }
  });
}
