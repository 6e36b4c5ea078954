// Kernels that work on the channels of images: moving them, and norms over groups of them.

inline void transposition(const Transposition& given, Host& host) {
  // Both sides of a block stay in the second-level cache, and their runs are long enough to stream.
  constexpr Size block_rows = 128, block_columns = 256;
  const Size down = blocks_in(given.rows, block_rows);
  const Size across = blocks_in(given.columns, block_columns), step = given.rows;
  const Size cost = 16 * std::min(given.rows, block_rows) * std::min(given.columns, block_columns);
  in_parallel(host, given.count * down * across, cost, 0, [&](Range blocks, float*) {
    for (Size block = blocks.begin; block < blocks.end; ++block) {
      const Size start = block / across / down * given.rows * given.columns;
      const Range rows =
          Range{0, given.rows}.block_at(block / across % down * block_rows, block_rows);
      const Range columns =
          Range{0, given.columns}.block_at(block % across * block_columns, block_columns);
      for (Size row = rows.begin; row < rows.end; row += lanes) {
        const Size count = rows.end - row;
        float* to = given.y + start + columns.begin * step + row;
        transpose(given.x + start + row * given.columns + columns.begin, given.columns, count,
                  columns.size(), [=](Size at, Vector v) { store(to + at * step, v, count); });
      }
    }
  });
}

// The sums of some numbers and of their squares.
struct Moments {
  double sum = 0, squares = 0;
};

// Adds a few `pixels` to the moments of each channel. They are summed around their own mean, so
// that float32 loses nothing to a large one.
inline void add_moments(const float* x, Size pixels, Size channels, Moments* moments) {
  for (Size channel = 0; channel < channels; channel += lanes) {
    const Size count = channels - channel;
    Vector mean{}, sum{}, squares{};
    for (Size at = 0; at < pixels; ++at) mean += load(x + at * channels + channel, count);
    mean /= static_cast<float>(pixels);
    for (Size at = 0; at < pixels; ++at) {
      const Vector offset = load(x + at * channels + channel, count) - mean;
      sum += offset;
      squares += offset * offset;
    }
    for (Size lane = 0; lane < std::min(lanes, count); ++lane) {
      const double center = mean[lane];
      moments[channel + lane].sum += center * pixels + sum[lane];
      moments[channel + lane].squares +=
          center * (center * pixels + 2. * sum[lane]) + squares[lane];
    }
  }
}

inline void group_norm(const GroupNorm& norm, Host& host) {
  constexpr Size pixels_at_once = 64;
  const Size channels = norm.channels, width = channels / norm.groups;
  const Size workers = workers_for(host, norm.pixels, 16 * norm.pixels * channels);
  float *scale = host.scratch(channels), *shift = host.scratch(channels);
  Epilogue epilogue = norm.epilogue;
  epilogue.scale = scale;
  epilogue.shift = shift;
  for (Size first = 0; first < norm.count * norm.pixels; first += norm.pixels) {
    std::vector<Moments> moments(workers * channels);
    with_workers(host, workers, 0, [&](Size worker, float*) {
      const Range own = share_of(norm.pixels, worker, workers);
      for (Size pixel = own.begin; pixel < own.end; pixel += pixels_at_once) {
        add_moments(norm.x + (first + pixel) * channels, own.block_at(pixel, pixels_at_once).size(),
                    channels, &moments[worker * channels]);
      }
    });
    for (Size group = 0; group < channels; group += width) {
      Moments all;
      for (Size at = 0; at < workers * width; ++at) {
        const Moments& own = moments[at / width * channels + group + at % width];
        all = {all.sum + own.sum, all.squares + own.squares};
      }
      const double mean = all.sum / (norm.pixels * width);
      const double variance = std::max(all.squares / (norm.pixels * width) - mean * mean, 0.);
      for (Size at = group; at < group + width; ++at) {
        const float weight = norm.epilogue.scale ? norm.epilogue.scale[at] : 1;
        scale[at] = weight / std::sqrt(variance + norm.epsilon);
        shift[at] = (norm.epilogue.shift ? norm.epilogue.shift[at] : 0) - mean * scale[at];
      }
    }
    with_workers(host, workers, 0, [&](Size worker, float*) {
      const Range own = share_of(norm.pixels, worker, workers);
      const Range rows{first + own.begin, first + own.end};
      finish(epilogue, {norm.y, channels, rows, {0, channels}, norm.x});
    });
  }
}
