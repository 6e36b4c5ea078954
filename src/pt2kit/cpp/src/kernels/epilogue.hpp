// What follows a layer's products, applied while they are still in the cache.

PT2KIT_INLINE Vector times_sigmoid(Vector x, Vector of) { return x / (1 + exp2_of(of * -log2_e)); }

PT2KIT_INLINE Vector gelu(Vector x) {
  // A minimax fit of log2 of the normal distribution's tail, which leaves an error of 2e-7 in the
  // result. Past 14.5 it would turn upward, and there the tail is 0 in float32.
  constexpr float fit[] = {2.38616084e-5f,
                           -6.89341078e-4f,
                           7.82350237e-3f,
                           -5.30276615e-2f,
                           -0.45904152f,
                           -1.15112184f,
                           -1};
  const Vector tail = exp2_of(polynomial(smaller(splat(14.5f), magnitude(x)), fit));
  return x * (x < 0 ? tail : 1 - tail);
}

template <Activation activation>
PT2KIT_INLINE Vector activated(Vector x, Vector first, Vector second) {
  switch (activation) {
    case Activation::none: break;
    case Activation::clamp: return smaller(second, larger(first, x));
    case Activation::leaky: return x > 0 ? x : x * first;
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::hardswish: return x * smaller(splat(6), larger(Vector{}, x + 3)) * (1.f / 6);
    case Activation::gelu: return gelu(x);
    case Activation::gelu_tanh: return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
  }
  return x;
}

// A block of a result whose first element is `y`, and whose rows are `step` apart.
struct Block {
  float* y;
  Size step;
  Range rows, columns;
  const float* sums = y;  // They lie as the result does.
};

template <Activation activation>
void finish_with(const Epilogue epilogue, const Block block) {
  constexpr Size rows_at_once = 8;
  const Vector first = splat(epilogue.first), second = splat(epilogue.second);
  for (Size row = block.rows.begin; row < block.rows.end; row += rows_at_once) {
    const Size rows = std::min(rows_at_once, block.rows.end - row);
    for (Size column = block.columns.begin; column < block.columns.end; column += lanes) {
      const Size count = block.columns.end - column;
      const Vector scale = epilogue.scale ? load(epilogue.scale + column, count) : splat(1);
      const Vector shift = epilogue.shift ? load(epilogue.shift + column, count) : splat(-0.f);
      const Size begin = row * block.step + column;
      if (count >= lanes && !epilogue.addend && !epilogue.factor) {
        for (Size place = begin, left = rows; left; --left, place += block.step) {
          const Vector x = load(block.sums + place) * scale + shift;
          store(block.y + place, activated<activation>(x, first, second));
        }
        continue;
      }
      for (Size place = begin, left = rows; left; --left, place += block.step) {
        Vector x = load(block.sums + place, count) * scale + shift;
        if (epilogue.addend) x += load(epilogue.addend + place, count);
        x = activated<activation>(x, first, second);
        if (epilogue.factor) x *= load(epilogue.factor + place, count);
        store(block.y + place, x, count);
      }
    }
  }
}

inline void finish(const Epilogue& epilogue, const Block& block) {
  switch (epilogue.activation) {
    case Activation::clamp: return finish_with<Activation::clamp>(epilogue, block);
    case Activation::leaky: return finish_with<Activation::leaky>(epilogue, block);
    case Activation::silu: return finish_with<Activation::silu>(epilogue, block);
    case Activation::hardswish: return finish_with<Activation::hardswish>(epilogue, block);
    case Activation::gelu: return finish_with<Activation::gelu>(epilogue, block);
    case Activation::gelu_tanh: return finish_with<Activation::gelu_tanh>(epilogue, block);
    case Activation::none: break;
  }
  if (epilogue.scale || epilogue.shift || epilogue.addend || epilogue.factor) {
    finish_with<Activation::none>(epilogue, block);
  }
}
