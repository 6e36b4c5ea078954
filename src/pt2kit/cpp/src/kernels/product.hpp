// Many rows times a weight, of which one block at a time is packed into panels.

// A block of a weight takes this many floats, so that it and the next fit the second-level cache.
// CPUs with more registers have more of that too.
constexpr Size block_floats = 2304 * registers;
// A tile's rows are this long at most, so that they stay in the first-level cache.
constexpr Size block_depth = 384;

struct Product {
  const float* x;
  Size x_step;
  const Images* images;  // If it is there, each row is a window of these, in the channels from `x`.
  Size rows;
  Weight weight;
  Epilogue epilogue;
  float* y;
  Size y_step;
};

// Packs `lanes` outputs of a coded weight, a few hundred of their numbers at a time.
inline void pack_codes(const Weight& weight, Range outputs, Range inputs, float* panel) {
  constexpr Size chunk = 6 * int4_group, step = widened_step(chunk);
  alignas(cache_line) float rows[lanes * step];
  const Range places{inputs.begin * weight.taps, inputs.end * weight.taps};
  const Size tap_floats = inputs.size() * panel_width, end = weight.taps * tap_floats;
  Size to = 0;
  for (Size first = places.begin / int4_group * int4_group; first < places.end; first += chunk) {
    const Range own = places.block_at(first, chunk);
    const Size skipped = std::max<Size>(0, places.begin - first);
    widen(weight, outputs, own, rows, step);
    transpose(rows + skipped, step, outputs.size(), own.size() - skipped, [&](Size, Vector v) {
      store(panel + to, v);
      to += tap_floats;
      if (to >= end) to += panel_width - end;
    });
  }
}

// Makes panels of a block, whose rows go through all its inputs for each tap in turn.
inline void pack_weight(const Weight& weight, Range outputs, Range inputs, float* panels) {
  const Size count = inputs.size(), depth = count * weight.taps;
  const auto panel_of = [&](Size output) {
    return panels + output / panel_width * depth * panel_width + output % panel_width;
  };
  if (weight.is_coded()) {
    for (Size output = outputs.begin; output < outputs.end; output += lanes) {
      pack_codes(weight, outputs.block_at(output, lanes), inputs, panel_of(output - outputs.begin));
    }
    return;
  }
  const float* first =
      weight.data + outputs.begin * weight.output_step + inputs.begin * weight.input_step;
  if (weight.taps == 1 && weight.input_step != 1) {
    for (Size input = 0; input < count; ++input) {
      const float* from = first + input * weight.input_step;
      for (Size output = 0; output < outputs.size(); output += lanes) {
        float* to = panels + (output / panel_width * depth + input) * panel_width;
        store(to + output % panel_width, load(from + output, outputs.size() - output));
      }
    }
    return;
  }
  for (Size output = 0; output < outputs.size(); output += lanes) {
    const float* from = first + output * weight.output_step;
    float* panel = panel_of(output);
    const Size rows = outputs.size() - output, tap_floats = count * panel_width;
    if (weight.input_step == 1) {
      for (Size tap = 0; tap < weight.taps; ++tap) {
        float* to = panel + tap * tap_floats;
        transpose(from + tap * weight.tap_step, weight.output_step, rows, count,
                  [to](Size at, Vector vector) { store(to + at * panel_width, vector); });
      }
    } else {
      const Size end = depth * panel_width;
      transpose(from, weight.output_step, rows, depth,
                [=, place = Size{0}](Size, Vector v) mutable {
                  store(panel + place, v);
                  place += tap_floats;
                  if (place >= end) place += panel_width - end;
                });
    }
  }
}

inline Prefetcher weight_prefetcher(const Weight& weight, Range outputs, Range inputs, Size steps) {
  if (outputs.size() <= 0) return {};
  const char* first =
      weight.address_of(outputs.begin * weight.output_step + inputs.begin * weight.input_step);
  const auto runs = [&](Size rows, Size step, Size count) {
    return Prefetcher(first, rows, weight.bytes_of(step), weight.bytes_of(count), steps);
  };
  if (weight.taps == 1 && weight.input_step != 1) {
    return runs(inputs.size(), weight.input_step, outputs.size());
  }
  if (weight.taps > 1 && weight.input_step == 1) {
    return runs(outputs.size() * weight.taps, weight.tap_step, inputs.size());
  }
  return runs(outputs.size(), weight.output_step, inputs.size() * weight.taps);
}

// Copies `runs` runs of `count` floats that are `step` apart, and returns the end of the copy.
// Whole vectors are written. What follows overwrites the excess.
PT2KIT_INLINE float* copy_runs(const float* from, Size runs, Size step, Size count, float* to) {
  const Size whole = count / lanes * lanes;
  for (; runs; --runs, from += step, to += count) {
    for (Size at = 0; at < whole; at += lanes) store(to + at, load(from + at));
    if (whole < count) store(to + whole, load(from + whole, count % lanes));
  }
  return to;
}

// Copies what each of `rows` sees in its window, in the order of `pack_weight`.
inline void gather_windows(const Product& product, Range rows, Range inputs, float* to) {
  const Axis height = product.images->height, width = product.images->width;
  const Size count = inputs.size(), step = product.x_step;
  const Size across_step = width.dilation * step, down_step = height.dilation * width.input * step;
  const Range unseen{std::max<Size>(0, width.taps - width.stride), width.taps};  // By the last row.
  Size column = rows.begin % width.output;
  Size line = rows.begin / width.output % height.output;
  Size image = rows.begin / width.output / height.output;
  for (Size row = rows.begin; row < rows.end; ++row) {
    const Size pixel =
        (image * height.input + height.source(line, 0)) * width.input + width.source(column, 0);
    const Size corner = pixel * step + inputs.begin;
    for (Size down = 0; down < height.taps && count >= lanes; ++down) {
      const Size next_tile = corner + down * down_step + tile_rows * width.stride * step;
      fetch_block(product.x + next_tile, across_step, unseen, {0, count});
    }
    if (!height.holds_window(line) || !width.holds_window(column)) {
      for (Size down = 0; down < height.taps; ++down) {
        for (Size across = 0; across < width.taps; ++across, to += count) {
          if (height.holds(height.source(line, down)) &&
              width.holds(width.source(column, across))) {
            copy_runs(product.x + (corner + down * down_step + across * across_step), 1, 0, count,
                      to);
          } else {
            for (Size at = 0; at < count; at += lanes) store(to + at, Vector{});
          }
        }
      }
    } else if (count == across_step) {
      to = copy_runs(product.x + corner, height.taps, down_step, width.taps * count, to);
    } else {
      for (Size down = 0; down < height.taps; ++down) {
        to = copy_runs(product.x + corner + down * down_step, width.taps, across_step, count, to);
      }
    }
    if (++column < width.output) continue;
    column = 0;
    if (++line < height.output) continue;
    line = 0;
    ++image;
  }
}

// Adds the products of `rows` and a packed block to the result, and finishes it after the last.
inline void multiply_block(const Product& product, Range rows, Range outputs, Range inputs,
                           const float* panels, float* windows, Prefetcher ahead) {
  const Size depth = inputs.size() * product.weight.taps;
  const bool is_last = inputs.end == product.weight.inputs;
  Tile tile{.left = windows,
            .left_row_step = product.images ? depth : product.x_step,
            .left_step = 1,
            .panel = nullptr,
            .depth = depth,
            .sums = nullptr,
            .sums_step = product.y_step,
            .columns = 0,
            .adds = inputs.begin > 0,
            .ahead = &ahead};
  for (Size row = rows.begin, count; row < rows.end; row += count) {
    count = next_tile_rows(rows.end - row);
    if (product.images) {
      gather_windows(product, {row, row + count}, inputs, windows);
    } else {
      tile.left = product.x + row * product.x_step + inputs.begin;
    }
    const Range own{row, row + count};
    if (!product.images) {
      fetch_block(product.x, product.x_step, rows.block_at(own.end, tile_rows), inputs);
    }
    for (Size output = outputs.begin; output < outputs.end; output += panel_width) {
      const Range columns = outputs.block_at(output, panel_width);
      // They arrive while the tile's products run.
      fetch_block(product.y, product.y_step, own, columns);
      if (is_last && product.epilogue.addend) {
        fetch_block(product.epilogue.addend, product.y_step, own, columns);
      }
      tile.panel = panels + (output - outputs.begin) * depth;
      tile.sums = product.y + row * product.y_step + output;
      tile.columns = columns.size();
      multiply_rows(tile, count);
    }
    if (is_last) finish(product.epilogue, {product.y, product.y_step, own, outputs});
  }
}

struct Blocking {
  explicit Blocking(const Product& product) {
    const Weight& weight = product.weight;
    inputs = even_block(weight.inputs, std::max(lanes, block_depth / weight.taps), lanes);
    depth = std::min(inputs, weight.inputs) * weight.taps;
    most_outputs = std::max(panel_width, block_floats / depth / panel_width * panel_width);
  }

  Size panel_floats() const { return depth * most_outputs; }
  Size window_floats() const { return depth * tile_rows + lanes; }

  Size inputs, depth, most_outputs;
};

inline void multiply_share(const Product& product, Range all_rows, Range all_outputs, float* room) {
  const Weight& weight = product.weight;
  const Blocking blocking(product);
  const Range all_inputs{0, weight.inputs};
  const Size output_block = even_block(all_outputs.size(), blocking.most_outputs, panel_width);
  // Packing again for more rows costs less than fetching their sums from memory.
  const Size row_block = even_block(all_rows.size(), 1100, tile_rows);
  for (Size row = all_rows.begin; row < all_rows.end; row += row_block) {
    const Range rows = all_rows.block_at(row, row_block);
    for (Size output = all_outputs.begin; output < all_outputs.end; output += output_block) {
      const Range outputs = all_outputs.block_at(output, output_block);
      for (Size input = 0; input < weight.inputs; input += blocking.inputs) {
        const Range inputs = all_inputs.block_at(input, blocking.inputs);
        pack_weight(weight, outputs, inputs, room);
        const bool is_last = inputs.end == weight.inputs;
        const Size tiles =
            blocks_in(rows.size(), tile_rows) * blocks_in(outputs.size(), panel_width);
        const Prefetcher ahead = weight_prefetcher(
            weight, is_last ? all_outputs.block_at(outputs.end, output_block) : outputs,
            all_inputs.block_at(is_last ? 0 : inputs.end, blocking.inputs),
            tiles * inputs.size() * weight.taps);
        multiply_block(product, rows, outputs, inputs, room, room + blocking.panel_floats(), ahead);
      }
    }
  }
}

// Into how many parts to divide the outputs, so that the rows' parts make up `workers` tasks.
inline Size output_parts(Size workers, Size rows, Size outputs, Size packing_in_rows) {
  Size best = 1, least = INT64_MAX;
  for (Size parts = 1; parts <= workers; ++parts) {
    if (workers % parts) continue;
    const Size own_outputs = round_up(blocks_in(outputs, parts), panel_width);
    const Size cost = (blocks_in(rows, workers / parts) + packing_in_rows) * (own_outputs + 4);
    if (cost < least) best = parts;
    least = std::min(least, cost);
  }
  return best;
}

// Packing a block of a weight takes as long as multiplying it by this many rows.
constexpr Size rows_per_packing = 6;

inline void multiply_in_blocks(const Product& product, Host& host) {
  const Weight& weight = product.weight;
  const Size tasks = blocks_in(product.rows, tile_rows) * blocks_in(weight.outputs, panel_width);
  const Size work = product.rows * weight.outputs * weight.inputs * weight.taps;
  const Size workers = workers_for(host, tasks, work);
  const Size parts = output_parts(workers, product.rows, weight.outputs, rows_per_packing);
  const Blocking blocking(product);
  const Size room = blocking.panel_floats() + blocking.window_floats();
  with_workers(host, workers, room, [&](Size worker, float* scratch) {
    multiply_share(product, share_of(product.rows, worker / parts, workers / parts),
                   share_of(weight.outputs, worker % parts, parts, panel_width), scratch);
  });
}
