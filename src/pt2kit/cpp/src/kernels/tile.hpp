// The innermost product, whose sums all stay in registers.
//
// Its left side is read one number at a time, and so may lie in any way. Its right side is a panel:
// `panel_width` columns, with one row after the other.

constexpr Size tile_rows = 6;
constexpr Size tile_vectors = registers / 8;
constexpr Size panel_width = tile_vectors * lanes;
// A narrow tile needs more rows to keep the multipliers busy.
constexpr Size narrow_tile_rows = 8;
// A tile fetches ahead once in this many steps.
constexpr Size steps_per_fetch = 16;
constexpr Size cache_line = 64;

// Brings what will be needed next into the cache, spread evenly over the tiles before that.
class Prefetcher {
 public:
  Prefetcher() = default;
  // For `rows` runs of `count` bytes that are `step` apart, during this many `steps` of tiles.
  Prefetcher(const char* first, Size rows, Size step, Size count, Size steps) {
    if (rows <= 0 || count <= 0) return;
    if (step == count) count *= std::exchange(rows, 1);
    next_ = reinterpret_cast<uintptr_t>(first);
    row_bytes_ = count;
    row_end_ = next_ + row_bytes_;
    step_bytes_ = step;
    rows_ = rows;
    const Size fetches_per_row = std::max<Size>(1, steps / steps_per_fetch / rows);
    lines_ = std::min<Size>(16, blocks_in(row_bytes_, cache_line * fetches_per_row));
  }

  PT2KIT_INLINE void fetch() {
    if (!rows_) return;
    const uintptr_t first = next_;
    next_ += lines_ * cache_line;
    for (uintptr_t line = first; line < next_; line += cache_line) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
    if (next_ < row_end_) return;
    row_end_ += step_bytes_;
    next_ = row_end_ - row_bytes_;
    --rows_;
  }

 private:
  uintptr_t next_ = 0, row_end_ = 0;
  Size row_bytes_ = 0, step_bytes_ = 0, rows_ = 0, lines_ = 0;
};

// Asks at once for some columns of rows that are `step` apart.
PT2KIT_INLINE void fetch_block(const float* first, Size step, Range rows, Range columns) {
  for (Size row = rows.begin; row < rows.end; ++row) {
    for (Size column = columns.begin; column < columns.end; column += cache_line / sizeof(float)) {
      __builtin_prefetch(first + row * step + column);
    }
  }
}

struct Tile {
  const float* left;
  Size left_row_step, left_step;
  const float* panel;
  Size depth;
  float* sums;
  Size sums_step;
  Size columns;  // At most `panel_width`.
  bool adds;     // Whether the products are added to what `sums` holds.
  Prefetcher* ahead;
  Size panel_step = panel_width;  // A lone panel may be narrower, and then takes less of the cache.
};

// If it `copies`, it also packs the panel into `copy`, which costs nothing beside the products.
template <Size rows, Size vectors, bool copies = false>
void multiply_tile(const Tile& tile, [[maybe_unused]] float* copy = nullptr) {
  Vector sums[rows][vectors] = {};
  const float *left = tile.left, *panel = tile.panel;
  const Size row_step = tile.left_row_step, step = tile.left_step, panel_step = tile.panel_step;
  for (Size done = 0; done < tile.depth; done += steps_per_fetch) {
    tile.ahead->fetch();
    for (Size count = std::min(steps_per_fetch, tile.depth - done); count; --count) {
      Vector right[vectors];
      PT2KIT_UNROLL
      for (Size at = 0; at < vectors; ++at) right[at] = load(panel + at * lanes);
      if constexpr (copies) {
        PT2KIT_UNROLL
        for (Size at = 0; at < vectors; ++at, copy += lanes) store(copy, right[at]);
      }
      PT2KIT_UNROLL
      for (Size row = 0; row < rows; ++row) {
        const Vector number = splat(left[row * row_step]);
        PT2KIT_UNROLL
        for (Size at = 0; at < vectors; ++at) sums[row][at] += number * right[at];
      }
      left += step;
      panel += panel_step;
    }
  }
  float* to = tile.sums;
  const Size sums_step = tile.sums_step, last = tile.columns - (vectors - 1) * lanes;
  const bool adds = tile.adds;
  PT2KIT_UNROLL
  for (Size row = 0; row < rows; ++row, to += sums_step) {
    PT2KIT_UNROLL
    for (Size at = 0; at < vectors; ++at) {
      const Size count = at == vectors - 1 ? last : lanes;
      if (adds) sums[row][at] += load(to + at * lanes, count);
      store(to + at * lanes, sums[row][at], count);
    }
  }
}

template <Size vectors = tile_vectors>
PT2KIT_INLINE void multiply_rows(const Tile& tile, Size rows) {
  if constexpr (vectors > 1) {
    if (tile.columns <= (vectors - 1) * lanes) return multiply_rows<vectors - 1>(tile, rows);
  }
  switch (rows) {
    case 1: return multiply_tile<1, vectors>(tile);
    case 2: return multiply_tile<2, vectors>(tile);
    case 3: return multiply_tile<3, vectors>(tile);
    case 4: return multiply_tile<4, vectors>(tile);
    case 5: return multiply_tile<5, vectors>(tile);
    case 6: return multiply_tile<6, vectors>(tile);
  }
  if constexpr (2 * vectors <= tile_vectors) multiply_tile<narrow_tile_rows, vectors>(tile);
}

// The rows for the next tile, so that the last ones are not left with too few.
PT2KIT_INLINE Size next_tile_rows(Size left) {
  if (left >= 3 * tile_rows - 2 || left == 2 * tile_rows) return tile_rows;
  return left <= tile_rows ? left : left <= 10 ? blocks_in(left, 2) : 5;
}

// Multiplies any number of rows by one panel.
inline void multiply(Tile tile, Size rows) {
  const bool is_narrow = 2 * tile.columns <= panel_width;
  while (true) {
    const Size now =
        is_narrow && rows >= narrow_tile_rows ? narrow_tile_rows : next_tile_rows(rows);
    multiply_rows(tile, now);
    if ((rows -= now) == 0) return;
    tile.left += now * tile.left_row_step;
    tile.sums += now * tile.sums_step;
  }
}
