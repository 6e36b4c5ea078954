// Dividing work into blocks, and among threads.

constexpr Size blocks_in(Size count, Size block) { return (count + block - 1) / block; }
constexpr Size round_up(Size count, Size unit) { return blocks_in(count, unit) * unit; }

// The multiple of `unit` that divides `count` most evenly into blocks of about `most` or less.
constexpr Size even_block(Size count, Size most, Size unit) {
  const Size units = std::max<Size>(1, blocks_in(count, unit));
  return blocks_in(units, blocks_in(units, std::max<Size>(1, most / unit))) * unit;
}

struct Range {
  Size begin, end;

  Size size() const { return end - begin; }
  // Its part that starts at `first` and is no longer than `block`.
  Range block_at(Size first, Size block) const { return {first, std::min(first + block, end)}; }
};

// One of `parts` even shares of `count`, which start on multiples of `unit`.
inline Range share_of(Size count, Size part, Size parts, Size unit = 1) {
  const Size units = blocks_in(count, unit);
  return {std::min(count, units * part / parts * unit),
          std::min(count, units * (part + 1) / parts * unit)};
}

// The threads that are worth waking for `tasks` that make this many multiplications in all.
inline Size workers_for(const Host& host, Size tasks, Size multiplications) {
  constexpr Size least_each = 96 << 10;
  return std::max<Size>(1, std::min({host.threads(), tasks, multiplications / least_each}));
}

// Calls `work` with the number of each worker, and `room` floats that are its own.
template <typename Work>
void with_workers(Host& host, Size workers, Size room, const Work& work) {
  room = round_up(room, 32);
  float* scratch = room ? host.scratch(workers * room) : nullptr;
  if (workers == 1) return work(0, scratch);
  const auto one = [&](Size worker) { work(worker, scratch + worker * room); };
  host.run(workers, std::cref(one));
}

// Calls `work` with ranges that cover `tasks`, each of which takes as long as `cost` products.
template <typename Work>
void in_parallel(Host& host, Size tasks, Size cost, Size room, const Work& work) {
  const Size workers = workers_for(host, tasks, tasks * cost);
  with_workers(host, workers, room, [&](Size worker, float* scratch) {
    work(share_of(tasks, worker, workers), scratch);
  });
}
