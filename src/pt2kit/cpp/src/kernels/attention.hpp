// Attention, with one query in each lane, so that keys and values are read as they lie.
//
// The queries of all heads that share a key head are the columns of panels: for each position,
// those of each head. The softmax is kept up to date as blocks of keys go by.

constexpr Size key_block = 192;

// The mask of one panel of queries.
struct PanelMask {
  const float* bias;  // As a panel with a row for each key. Null if it adds nothing to `keys`.
  Range keys;         // Any others are masked for all its queries.
};

// Whether no product with these numbers can be NaN or infinite.
inline bool is_moderate(const float* first, Size step, Size rows, Size count) {
  Vector squares[streams] = {};
  const Size gap = blocks_in(rows, streams);
  for (Size row = 0; row < gap; ++row) {
    for (Size at = 0; at < count; at += lanes) {
      PT2KIT_UNROLL
      for (Size part = 0; part < streams; ++part) {
        const Vector x = load(first + std::min(row + part * gap, rows - 1) * step + at, count - at);
        squares[part] += x * x;
      }
    }
  }
  return sum_of(squares[0] + squares[1] + squares[2] + squares[3]) < 1e30f;
}

class Attender {
 public:
  explicit Attender(const Attention& given)
      : a_(given),
        group_(given.heads / given.key_heads),
        columns_(given.queries * group_),
        panels_(blocks_in(columns_, panel_width)) {
    const bool has_bias = a_.bias.data;
    if (!has_bias && !a_.allowed.data) return;
    mask_batches_ = (has_bias ? a_.bias.batch_step : a_.allowed.batch_step) ? a_.batch : 1;
    mask_heads_ = (has_bias ? a_.bias.head_step : a_.allowed.head_step) ? a_.key_heads : 1;
  }

  void run(Host& host) {
    const Size heads = a_.batch * a_.key_heads, features = a_.features + a_.value_features;
    const Size workers =
        workers_for(host, heads * panels_, heads * panels_ * panel_width * a_.keys * features);
    // Keys that several panels read are copied together, since strided ones crowd the cache.
    const Size copied = panels_ > 2 ? a_.keys * features : 0;
    const Size own = (features + key_block) * panel_width, room = round_up(own + copied, 32);
    float* rooms = host.scratch(workers * room);
    // The masks of a long sequence are made for some of its panels at a time.
    const Size mask_floats = mask_batches_ * mask_heads_ * a_.keys * panel_width;
    const Size chunk = even_block(panels_, std::max<Size>(8, (1 << 20) / (mask_floats + 1)), 1);
    float* biases = host.scratch(chunk * mask_floats);
    for (Size first = 0; first < panels_; first += chunk) {
      chunk_ = Range{0, panels_}.block_at(first, chunk);
      make_masks(host, biases);
      with_workers(host, workers, 0, [&](Size worker, float*) {
        float* own_room = rooms + worker * room;
        attend_all(share_of(heads * chunk_.size(), worker, workers), own_room,
                   copied ? own_room + own : nullptr);
      });
    }
  }

 private:
  struct Head {
    Size batch, number;
    const float *keys, *values;
    Size key_step, value_step;
    int is_moderate = -1;  // Until it is known.
  };

  void make_masks(Host& host, float* biases) {
    masks_.resize(mask_batches_ * mask_heads_ * chunk_.size());
    const Size cost = 16 * a_.keys * std::min(columns_, panel_width);
    in_parallel(host, masks_.size(), cost, 0, [&](Range tasks, float*) {
      for (Size at = tasks.begin; at < tasks.end; ++at) {
        masks_[at] = make_mask(at, biases + at * a_.keys * panel_width);
      }
    });
  }

  // The tasks go through the panels of the chunk for each head in turn.
  void attend_all(Range tasks, float* room, float* copies) const {
    const Size panels = chunk_.size();
    for (Size task = tasks.begin; task < tasks.end;) {
      Head head = head_at(task / panels, copies);
      const Size end = std::min(tasks.end, round_up(task + 1, panels));
      for (; task < end; ++task) attend(head, chunk_.begin + task % panels, room);
    }
  }

  Head head_at(Size index, float* copies) const {
    const Size batch = index / a_.key_heads, number = index % a_.key_heads;
    const float *keys = a_.key.at(batch, number, 0), *values = a_.value.at(batch, number, 0);
    if (!copies) return {batch, number, keys, values, a_.key.position_step, a_.value.position_step};
    float* value_copies = copies + a_.keys * a_.features;
    for (Size key = 0; key < a_.keys; ++key) {
      copy(keys + key * a_.key.position_step, a_.features, copies + key * a_.features);
      copy(values + key * a_.value.position_step, a_.value_features,
           value_copies + key * a_.value_features);
    }
    return {batch, number, copies, value_copies, a_.features, a_.value_features};
  }

  Range columns_of(Size panel) const {
    return Range{0, columns_}.block_at(panel * panel_width, panel_width);
  }

  template <typename Element>
  Element* row_of(const Heads<Element>& heads, Size batch, Size key_head, Size column) const {
    return heads.at(batch, key_head * group_ + column % group_, column / group_);
  }

  PanelMask make_mask(Size index, float* bias) const {
    const Size slice = index / chunk_.size(), batch = slice / mask_heads_,
               head = slice % mask_heads_;
    const Range columns = columns_of(chunk_.begin + index % chunk_.size());
    const Size keys = a_.keys, width = round_up(columns.size(), lanes);
    for (Size first = 0; first < width; first += lanes) {
      const float* biases[lanes];
      const uint8_t* allowed[lanes];
      for (Size lane = 0; lane < lanes; ++lane) {
        const Size column = std::min(columns.begin + first + lane, columns.end - 1);
        biases[lane] = a_.bias.data ? row_of(a_.bias, batch, head, column) : nullptr;
        allowed[lane] = a_.allowed.data ? row_of(a_.allowed, batch, head, column) : nullptr;
      }
      const bool is_one_row = std::count(allowed, allowed + lanes, allowed[0]) == lanes;
      constexpr float added[] = {-INFINITY, 0};
      float* to = bias + first;
      if (a_.bias.data) {
        transpose(biases, keys,
                  [to](Size key, Vector vector) { store(to + key * panel_width, vector); });
        continue;
      }
      for (Size key = 0; key < keys; ++key, to += panel_width) {
        if (is_one_row) {
          store(to, splat(added[allowed[0][key] != 0]));
        } else {
          PT2KIT_UNROLL
          for (Size lane = 0; lane < lanes; ++lane) to[lane] = added[allowed[lane][key] != 0];
        }
      }
    }
    const auto are_all = [&](Range range, float value) {
      Vector others{};
      for (Size key = range.begin; key < range.end; ++key) {
        for (Size at = 0; at < width; at += lanes) {
          others = load(bias + key * panel_width + at) == value ? others : splat(1);
        }
      }
      return sum_of(others) == 0;
    };
    Range seen{0, keys};
    if (!a_.fills || a_.fill == -INFINITY) {
      while (seen.size() && are_all({seen.end - 1, seen.end}, -INFINITY)) --seen.end;
      while (seen.size() && are_all({seen.begin, seen.begin + 1}, -INFINITY)) ++seen.begin;
    }
    return {seen.size() == keys && are_all(seen, 0) ? nullptr : bias, seen};
  }

  // Masked keys are left out, unless eager code would have got a NaN from them.
  PanelMask mask_for(Head& head, Size panel, const float* queries) const {
    PanelMask mask{nullptr, {0, a_.keys}};
    const Range columns = columns_of(panel);
    if (a_.is_causal) mask.keys.end = std::min(a_.keys, (columns.end - 1) / group_ + 1);
    if (!masks_.empty()) {
      const Size slice = head.batch % mask_batches_ * mask_heads_ + head.number % mask_heads_;
      mask = masks_[slice * chunk_.size() + panel - chunk_.begin];
    }
    if (mask.keys.size() == a_.keys) return mask;
    if (head.is_moderate < 0) {
      head.is_moderate = is_moderate(head.keys, head.key_step, a_.keys, a_.features) &&
                         is_moderate(head.values, head.value_step, a_.keys, a_.value_features);
    }
    const Size width = round_up(columns.size(), lanes);
    if (!head.is_moderate || !is_moderate(queries, panel_width, a_.features, width)) {
      mask.keys = {0, a_.keys};
    }
    return mask;
  }

  // Masks a vector of scores for each of `keys`, and returns the largest in each lane.
  Vector apply_mask(float* scores, Range keys, const float* bias, Vector positions) const {
    const bool fills = a_.fills, is_causal = a_.is_causal;
    const Vector fill = splat(a_.fill);
    Vector most = splat(-INFINITY), other = most;
    for (Size key = keys.begin; key < keys.end; ++key, scores += panel_width) {
      Vector score = load(scores);
      if (bias) {
        const Vector added = load(bias + key * panel_width);
        score = fills ? (added < 0 ? fill : score) : score + added;
        store(scores, score);
      } else if (is_causal) {
        score = positions < static_cast<float>(key) ? splat(-INFINITY) : score;
        store(scores, score);
      }
      const Vector next = larger(score, other);
      other = most;
      most = next;
    }
    return larger(most, other);
  }

  void attend(Head& head, Size panel, float* room) const {
    const Range columns = columns_of(panel);
    const Size width = round_up(columns.size(), lanes), value_features = a_.value_features;
    float* queries = room;
    float* sums = queries + a_.features * panel_width;
    float* scores = sums + value_features * panel_width;
    Vector positions[tile_vectors] = {}, most[tile_vectors], total[tile_vectors] = {};
    for (Size first = 0; first < width; first += lanes) {
      const float* rows[lanes];
      for (Size lane = 0; lane < lanes; ++lane) {
        const Size column = std::min(columns.begin + first + lane, columns.end - 1);
        rows[lane] = row_of(a_.query, head.batch, head.number, column);
        positions[first / lanes][lane] = column / group_;
      }
      transpose(rows, a_.features,
                [to = queries + first, scale = a_.scale](Size at, Vector vector) {
                  store(to + at * panel_width, vector * scale);
                });
      most[first / lanes] = splat(-INFINITY);
    }
    std::fill_n(sums, value_features * panel_width, 0.f);
    const PanelMask mask = mask_for(head, panel, queries);
    const Size block = even_block(mask.keys.size(), key_block, 24);
    Prefetcher nothing;
    for (Size key = mask.keys.begin; key < mask.keys.end; key += block) {
      const Range keys = mask.keys.block_at(key, block);
      multiply({head.keys + key * head.key_step, head.key_step, 1, queries, a_.features, scores,
                panel_width, width, false, &nothing},
               keys.size());
      for (Size at = 0; at < width / lanes; ++at) {
        const float* bias = mask.bias ? mask.bias + at * lanes : nullptr;
        const Vector largest =
            larger(most[at], apply_mask(scores + at * lanes, keys, bias, positions[at]));
        const Vector base = largest == -INFINITY ? Vector{} : largest;
        const Vector shrink = exp2_of((most[at] - base) * log2_e);
        Vector added{};
        for (Size place = at * lanes; place < keys.size() * panel_width; place += panel_width) {
          const Vector weight = exp2_of((load(scores + place) - base) * log2_e);
          store(scores + place, weight);
          added += weight;
        }
        most[at] = largest;
        total[at] = total[at] * shrink + added;
        if (key == mask.keys.begin) continue;
        for (Size place = at * lanes; place < value_features * panel_width; place += panel_width) {
          store(sums + place, load(sums + place) * shrink);
        }
      }
      multiply({head.values + key * head.value_step, 1, head.value_step, scores, keys.size(), sums,
                panel_width, width, true, &nothing},
               value_features);
    }
    write_results(head, columns, sums, total);
  }

  void write_results(const Head& head, Range columns, const float* sums,
                     const Vector* total) const {
    float* rows[panel_width];
    float shares[panel_width];
    for (Size at = 0; at < columns.size(); ++at) {
      rows[at] = row_of(a_.y, head.batch, head.number, columns.begin + at);
      const float whole = total[at / lanes][at % lanes];
      shares[at] = whole == 0 && (a_.zeroes_masked_rows || !a_.keys) ? 0 : 1 / whole;
    }
    for (Size feature = 0; feature < a_.value_features; feature += lanes) {
      const Size count = a_.value_features - feature;
      transpose(
          sums + feature * panel_width, panel_width, count, columns.size(),
          [&](Size at, Vector vector) { store(rows[at] + feature, vector * shares[at], count); });
    }
  }

  const Attention& a_;
  const Size group_, columns_, panels_;
  Size mask_batches_ = 0, mask_heads_ = 0;
  Range chunk_{};  // The panels that `masks_` are of.
  std::vector<PanelMask> masks_;
};

inline void attention(const Attention& given, Host& host) { Attender(given).run(host); }
