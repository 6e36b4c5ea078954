// A linear layer. With few rows, packing its weight would cost more than the products.

// One core reads memory fastest as several long streams, and without being told what to fetch. So
// the outputs that are made together lie far apart.
constexpr Size streams = 4;

// Makes the outputs `first`, `first + gap` and so on, as far as they come before `end`.
template <Size rows, typename Reader>
void dot_products(const Linear& layer, Size row, Size first, Size gap, Size end) {
  const Size inputs = layer.weight.inputs, x_step = layer.x_step;
  const float* x = layer.x + row * x_step;
  Reader readers[streams];
  PT2KIT_UNROLL
  for (Size at = 0; at < streams; ++at) {
    readers[at] = Reader(layer.weight, std::min(first + at * gap, end - 1));
  }
  Vector sums[rows][streams] = {};
  const Size rest = inputs % Reader::step, whole = inputs - rest;
  for (Size input = 0; input < whole; input += Reader::step) {
    PT2KIT_UNROLL
    for (Size at = 0; at < streams; ++at) {
      Vector numbers[Reader::step / lanes];
      readers[at].read(input, numbers);
      PT2KIT_UNROLL
      for (Size part = 0; part < Reader::step / lanes; ++part) {
        PT2KIT_UNROLL
        for (Size own = 0; own < rows; ++own) {
          sums[own][at] += load(x + own * x_step + input + part * lanes) * numbers[part];
        }
      }
    }
  }
  PT2KIT_UNROLL
  for (Size at = 0; at < streams; ++at) {
    const Size output = first + at * gap;
    PT2KIT_UNROLL
    for (Size own = 0; own < rows; ++own) {
      Vector sum = sums[own][at];
      if (rest) sum += load(x + own * x_step + whole, rest) * readers[at].last(whole, rest);
      if (output >= end) continue;
      layer.y[(row + own) * layer.weight.outputs + output] = sum_of(sum) * readers[at].scale;
    }
  }
}

// The floats that `multiply_by_dots` needs for the digits of a row, or 0 if it makes none.
inline Size room_for_digits([[maybe_unused]] const Linear& layer) {
#ifdef PT2KIT_AVX512
  const bool suits = layer.rows == 1 && layer.weight.coding == Coding::int4;
  if (suits && has_byte_products()) return digit_floats(layer.weight) + lanes;
#endif
  return 0;
}

inline void multiply_by_dots(const Linear& layer, Range outputs, [[maybe_unused]] float* room) {
  const Size gap = blocks_in(outputs.size(), streams);
#ifdef PT2KIT_AVX512
  auto* row = reinterpret_cast<RowDigits*>(round_up(reinterpret_cast<intptr_t>(room), cache_line));
  if (room && make_digits(layer.x, layer.weight.inputs, row)) {
    for (Size first = outputs.begin; first < outputs.begin + gap; ++first) {
      digit_products<streams>(layer, row, first, gap, outputs.end);
    }
    return;
  }
#endif
  with_reader(layer.weight, [&]<typename Reader>(Reader) {
    for (Size first = outputs.begin; first < outputs.begin + gap; ++first) {
      for (Size row = 0; row < layer.rows; row += 3) {
        switch (layer.rows - row) {
          case 1: dot_products<1, Reader>(layer, row, first, gap, outputs.end); break;
          case 2: dot_products<2, Reader>(layer, row, first, gap, outputs.end); break;
          default: dot_products<3, Reader>(layer, row, first, gap, outputs.end);
        }
      }
    }
  });
}

// Adds to `sums` what `count` inputs give, which are `gap` apart.
template <Size count>
void add_inputs(const Linear& layer, Size first, Size gap, float* sums) {
  const Size outputs = layer.weight.outputs, step = gap * layer.weight.input_step;
  const float* weight = layer.weight.data + first * layer.weight.input_step;
  for (Size row = 0; row < layer.rows; ++row, sums += outputs) {
    Vector x[count];
    PT2KIT_UNROLL
    for (Size at = 0; at < count; ++at)
      x[at] = splat(layer.x[row * layer.x_step + first + at * gap]);
    for (Size output = 0; output < outputs; output += lanes) {
      const Size left = outputs - output;
      Vector sum{};
      PT2KIT_UNROLL
      for (Size at = 0; at < count; ++at) sum += x[at] * load(weight + at * step + output, left);
      store(sums + output, sum + load(sums + output, left), left);
    }
  }
}

// For a weight that lies as [input][output]. Each worker takes some of the inputs.
inline void multiply_by_inputs(const Linear& layer, Host& host, Size workers) {
  const Size count = layer.rows * layer.weight.outputs, room = round_up(count, 32);
  float* parts = host.scratch(workers * room);
  with_workers(host, workers, 0, [&](Size worker, float*) {
    const Range inputs = share_of(layer.weight.inputs, worker, workers, streams);
    float* sums = worker ? parts + worker * room : layer.y;
    std::fill_n(sums, count, 0.f);
    const Size gap = inputs.size() / streams;
    for (Size at = 0; at < gap; ++at) add_inputs<streams>(layer, inputs.begin + at, gap, sums);
    for (Size at = inputs.begin + gap * streams; at < inputs.end; ++at)
      add_inputs<1>(layer, at, 0, sums);
  });
  for (Size worker = 1; worker < workers; ++worker) {
    finish({.addend = parts + worker * room}, {layer.y, 0, {0, 1}, {0, count}});
  }
  finish(layer.epilogue,
         {layer.y, layer.weight.outputs, {0, layer.rows}, {0, layer.weight.outputs}});
}

inline void multiply_few_rows(const Linear& layer, Host& host) {
  const Weight& weight = layer.weight;
  // Reading a weight from memory takes as long as eight products with it.
  const Size work = (8 + layer.rows) * weight.outputs * weight.inputs;
  const Size workers = workers_for(host, blocks_in(weight.outputs, 16), work);
  if (weight.input_step != 1) return multiply_by_inputs(layer, host, workers);
  with_workers(host, workers, room_for_digits(layer), [&](Size worker, float* room) {
    const Range outputs = share_of(weight.outputs, worker, workers, 16);
    multiply_by_dots(layer, outputs, room);
    finish(layer.epilogue, {layer.y, weight.outputs, {0, layer.rows}, outputs});
  });
}

// The outputs that are made before they are turned into rows. Every height of tile divides it.
constexpr Size outputs_per_turn = 48;
// The packed rows that one pass over the weight serves stay in the second-level cache.
constexpr Size turned_floats = 100 << 10;

inline Size panel_step_for(Range rows) {
  return std::min(panel_width, round_up(rows.size(), lanes));
}

// Makes panels in which each of `rows` is a column.
inline void pack_rows(const Linear& layer, Range rows, float* panels) {
  const Size depth = layer.weight.inputs, step = panel_step_for(rows);
  for (Size row = 0; row < rows.size(); row += lanes) {
    float* to = panels + row / panel_width * depth * panel_width + row % panel_width;
    transpose(layer.x + (rows.begin + row) * layer.x_step, layer.x_step, rows.size() - row, depth,
              [=](Size at, Vector vector) { store(to + at * step, vector); });
  }
}

// Multiplies the weight, as it lies, by the rows' `panels`, and transposes the sums. Codes are made
// floats in `widened`, a tile's at a time.
inline void multiply_turn(const Linear& layer, Range rows, Range outputs, const float* panels,
                          float* sums, float* widened) {
  const Weight& weight = layer.weight;
  const Size panel_count = blocks_in(rows.size(), panel_width);
  const Size width = round_up(rows.size(), lanes);
  const Size height = 2 * rows.size() <= panel_width ? narrow_tile_rows : tile_rows;
  // The fetching stays one tile ahead.
  const Range next = Range{0, weight.outputs}.block_at(outputs.begin + height, outputs.size());
  const Size steps = blocks_in(outputs.size(), height) * panel_count * weight.inputs;
  Prefetcher ahead = weight_prefetcher(weight, next, {0, weight.inputs}, steps);
  // A tile's part of the weight meets all panels while it is in the cache.
  const Size group = panel_count == 1 && !weight.is_coded() ? outputs_per_turn : height;
  const Size left_step = weight.is_coded() ? widened_step(weight.inputs) : weight.output_step;
  for (Size output = outputs.begin; output < outputs.end; output += group) {
    const Size count = std::min(group, outputs.end - output);
    if (weight.is_coded()) {
      widen(weight, {output, output + count}, {0, weight.inputs}, widened, left_step);
    }
    for (Size row = 0; row < rows.size(); row += panel_width) {
      multiply({.left = weight.is_coded() ? widened : weight.data + output * left_step,
                .left_row_step = left_step,
                .left_step = 1,
                .panel = panels + row * weight.inputs,
                .depth = weight.inputs,
                .sums = sums + (output - outputs.begin) * width + row,
                .sums_step = width,
                .columns = std::min(panel_width, round_up(rows.size() - row, lanes)),
                .adds = false,
                .ahead = &ahead,
                .panel_step = panel_step_for(rows)},
               count);
    }
  }
  const Size step = weight.outputs;
  for (Size output = outputs.begin; output < outputs.end; output += lanes) {
    const Size count = outputs.end - output;
    float* to = layer.y + rows.begin * step + output;
    transpose(sums + (output - outputs.begin) * width, width, count, rows.size(),
              [=](Size row, Vector vector) { store(to + row * step, vector, count); });
  }
  finish(layer.epilogue, {layer.y, step, rows, outputs});
}

// Packs the rows in place of the weight, which is then read once, straight from memory.
inline void multiply_transposed(const Linear& layer, Host& host) {
  const Weight& weight = layer.weight;
  const Size row_block =
      even_block(layer.rows, std::max<Size>(32, turned_floats / weight.inputs), panel_width);
  const Size work = layer.rows * weight.outputs * weight.inputs;
  const Size workers = workers_for(host, blocks_in(weight.outputs, outputs_per_turn), work);
  const Size room = row_block * (weight.inputs + outputs_per_turn);
  const Size widened = weight.is_coded() ? narrow_tile_rows * widened_step(weight.inputs) : 0;
  with_workers(host, workers, room + widened, [&](Size worker, float* panels) {
    const Range outputs = share_of(weight.outputs, worker, workers, 16);
    for (Size row = 0; row < layer.rows; row += row_block) {
      const Range rows = Range{0, layer.rows}.block_at(row, row_block);
      pack_rows(layer, rows, panels);
      for (Size output = outputs.begin; output < outputs.end; output += outputs_per_turn) {
        multiply_turn(layer, rows, outputs.block_at(output, outputs_per_turn), panels,
                      panels + row_block * weight.inputs, panels + room);
      }
    }
  });
}

// A panel this deep stays in the first-level cache, and runs this long come fast from memory.
constexpr Size streamed_depth = panel_width > 32 ? 64 : 128;
constexpr Size streamed_outputs = 256;
// With more rows, packing whole blocks pays.
constexpr Size most_streamed_rows = 96;

// Multiplies all rows by a block of an [input][output] weight. The first tile packs each panel.
inline void multiply_streamed_block(const Linear& layer, Range outputs, Range inputs, float* panel,
                                    Prefetcher ahead) {
  const Weight& weight = layer.weight;
  for (Size output = outputs.begin; output < outputs.end; output += panel_width) {
    const Range columns = outputs.block_at(output, panel_width);
    const auto tile_from = [&](Size row) {
      return Tile{.left = layer.x + row * layer.x_step + inputs.begin,
                  .left_row_step = layer.x_step,
                  .left_step = 1,
                  .panel = panel,
                  .depth = inputs.size(),
                  .sums = layer.y + row * weight.outputs + output,
                  .sums_step = weight.outputs,
                  .columns = columns.size(),
                  .adds = inputs.begin > 0,
                  .ahead = &ahead};
    };
    if (columns.size() < panel_width) {  // A tile would read past the weight.
      pack_weight(weight, columns, inputs, panel);
      return multiply(tile_from(0), layer.rows);
    }
    Tile first = tile_from(0);
    first.panel = weight.data + inputs.begin * weight.input_step + output;
    first.panel_step = weight.input_step;
    multiply_tile<tile_rows, tile_vectors, true>(first, panel);
    multiply(tile_from(tile_rows), layer.rows - tile_rows);
  }
}

inline void multiply_streamed(const Linear& layer, Host& host) {
  static_assert(few_rows >= tile_rows);
  const Weight& weight = layer.weight;
  const Range all_inputs{0, weight.inputs};
  const Size work = layer.rows * weight.outputs * weight.inputs;
  const Size workers = workers_for(host, blocks_in(weight.outputs, panel_width), work);
  with_workers(host, workers, streamed_depth * panel_width, [&](Size worker, float* panel) {
    const Range share = share_of(weight.outputs, worker, workers, panel_width);
    const Size width = even_block(share.size(), streamed_outputs, panel_width);
    for (Size output = share.begin; output < share.end; output += width) {
      const Range outputs = share.block_at(output, width);
      const Size tiles = blocks_in(layer.rows, tile_rows) * blocks_in(outputs.size(), panel_width);
      for (Size input = 0; input < weight.inputs; input += streamed_depth) {
        const Range inputs = all_inputs.block_at(input, streamed_depth);
        const bool is_last = inputs.end == weight.inputs;
        const Prefetcher ahead = weight_prefetcher(
            weight, is_last ? share.block_at(outputs.end, width) : outputs,
            all_inputs.block_at(is_last ? 0 : inputs.end, streamed_depth), tiles * inputs.size());
        multiply_streamed_block(layer, outputs, inputs, panel, ahead);
      }
      finish(layer.epilogue, {layer.y, weight.outputs, {0, layer.rows}, outputs});
    }
  });
}

inline void linear(const Linear& layer, Host& host) {
  const Weight& weight = layer.weight;
  if (layer.rows <= few_rows) return multiply_few_rows(layer, host);
  if (weight.input_step != 1 && layer.rows <= most_streamed_rows) {
    return multiply_streamed(layer, host);
  }
  // Both costs are in products for each weight. A transposed number costs about four.
  const double padded = round_up(layer.rows, lanes);
  const double transposed = padded * (1 + 4. / weight.inputs + 4. / weight.outputs);
  if (weight.input_step == 1 && transposed < layer.rows + rows_per_packing) {
    return multiply_transposed(layer, host);
  }
  multiply_in_blocks(
      {layer.x, layer.x_step, nullptr, layer.rows, weight, layer.epilogue, layer.y, weight.outputs},
      host);
}
