// The attention kernel: an online softmax over KV pages of any coding. The order of a query's sums
// depends only on positions and on its phase, so its result is the same in any batch.
//
// For a single query, codes are decoded in registers. Several queries share a decoded panel. The
// numbers are the same either way.
//
// The pages may come a range at a time. A query's softmax is then put aside between the ranges
// exactly as it stands, so where they are cut changes no bit.
//
// In decode, each split of the pages begins a new softmax, which is then merged into the query's.
#pragma once

#include "attention_int4.h"
#include "attention_sparse.h"

namespace tightfit {
namespace {

// A query's online softmax, carried from page to page. In scratch, four vectors of `max_dim` floats
// follow it.
struct alignas(64) SoftmaxState {
  float weights[kPageTokens];  // this page's scores, then their exponentials
  F total;
  float peak;
  float decay[2];  // rescaling that is still due to kValueSum and to kBasisSum
};
static_assert(sizeof(SoftmaxState) <= 4 * (kPageTokens + 48));

// A softmax that has been put aside. Its kBasisSum follows, if it has one.
struct CarriedSoftmax {
  float total[16], peak, decay[2];
  std::int32_t has_basis_sum;
};
static_assert(sizeof(CarriedSoftmax) == 4 * kCarriedFloats && kLanes <= 16);

// Where a softmax is put aside. A query's own keeps its kValueSum in the query's output.
struct SoftmaxPlace {
  float *carried, *value_sum;
};

// What `merge` reads of a split's softmax, wherever that is.
struct SplitSoftmax {
  F total;
  float peak;
  const float *decay, *value_sum;
  const float* basis_sum;  // null if it has none
};

// y = y * y_factor + x * x_factor
void blend(float* y, float y_factor, const float* x, float x_factor, Size size) {
  each_vector(size, [&](Size i, Size n) {
    const F kept = load_first(y + i, n) * y_factor;
    store_first(y + i, fma(load_first(x + i, n), splat(x_factor), kept), n);
  });
}

// Merges the next split's softmax into a query's own. One that saw nothing changes no bit.
void merge(const KVHead& kv, const SplitSoftmax& split, SoftmaxPlace into) {
  if (sum_lanes(split.total) == 0) return;
  auto own = load<CarriedSoftmax>(into.carried);
  const float peak = split.peak > own.peak ? split.peak : own.peak;
  const float kept = exp(splat(own.peak - peak))[0], added = exp(splat(split.peak - peak))[0];
  store(own.total, fma(split.total, splat(added), load<F>(own.total) * kept));
  own.peak = peak;
  blend(into.value_sum, own.decay[0] * kept, split.value_sum, split.decay[0] * added, kv.value_dim);
  own.decay[0] = 1;
  own.decay[1] *= kept;
  if (split.basis_sum) {
    float* basis_sum = into.carried + kCarriedFloats;
    const Size width = kv.encoded_values->width;
    if (!own.has_basis_sum) std::memset(basis_sum, 0, width * sizeof(float));
    blend(basis_sum, own.decay[1], split.basis_sum, split.decay[1] * added, width);
    own.decay[1] = 1;
    own.has_basis_sum = true;
  }
  std::memcpy(into.carried, &own, sizeof own);
}

// Returns the parts of the place of a split's softmax, which has its kValueSum last.
SoftmaxPlace split_place(const KVHead& kv, float* data) {
  const Coding& values = *kv.encoded_values;
  return {data, data + kCarriedFloats + (values.basis ? values.width : 0)};
}

// out = out * decay + factors @ matrix, for each query. Scoring keys, summing values and changing
// basis are all this matmul. The pointers are the first query's. Without `decay`, `out` starts from
// 0.
struct WeightedSum {
  const float* factors;
  float* out;
  const float* decay;
  Size next;  // from one query's floats to the next's

  TF_INLINE void take(Size line, Size, F numbers, F& sum) const {
    sum = fma(splat(factors[line]), numbers, sum);
  }
  TF_INLINE void finish(Size lane, F sum) const {
    store(out + lane, decay ? fma(load<F>(out + lane), splat(*decay), sum) : sum);
  }
};

// A matrix [lines, lanes] of float32 or float16.
template <class Element>
struct DenseMatrix {
  const Element* data;
  Size stride, lines, lanes, ahead = 0;
};

template <int Queries, int Vectors, class Element>
[[gnu::noinline]] void weighted_sum_tile(const WeightedSum& how, const DenseMatrix<Element>& matrix,
                                         Size lane) {
  F sums[Queries][Vectors] = {};
  const Element* data = matrix.data + lane;
  for (Size i = 0; i < matrix.lines; ++i, data += matrix.stride) {
    F row[Vectors];
    TF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Byte* from = reinterpret_cast<const Byte*>(data + v * kLanes);
      if constexpr (std::is_same_v<Element, float>) {
        row[v] = load<F>(from);
      } else {
        if (v * kLanes % 32 == 0) __builtin_prefetch(from + matrix.ahead, 0, 2);
        row[v] = load_f16(from);
      }
    }
    TF_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const F factor = splat(how.factors[q * how.next + i]);
      TF_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[q][v] = fma(factor, row[v], sums[q][v]);
    }
  }
  TF_UNROLL
  for (int q = 0; q < Queries; ++q) {
    const WeightedSum own{nullptr, how.out + q * how.next,
                          how.decay ? how.decay + q * how.next : nullptr};
    TF_UNROLL
    for (int v = 0; v < Vectors; ++v) own.finish(lane + v * kLanes, sums[q][v]);
  }
}

// Computes a `WeightedSum` for at most kFloatTileTokens queries.
template <class Element>
void weighted_sum(const WeightedSum& how, Size queries, const DenseMatrix<Element>& matrix) {
  with_constant<kFloatTileTokens>(queries, [&](auto count) {
    // Few queries leave registers for wider tiles, whose independent sums hide the FMA's latency.
    constexpr int Queries = decltype(count)::value, kVectors = Queries <= 2 ? 4 : kFloatTileVectors;
    in_tiles<kVectors>(ceil_div(matrix.lanes, kLanes), [&](Size vector, auto vectors) {
      weighted_sum_tile<Queries, decltype(vectors)::value>(how, matrix, vector * kLanes);
    });
  });
}

// The slots of a page that a query sees: [0, prefix) and [first, last].
struct SeenSlots {
  Size prefix, first, last;
};

// Converts a page's scores to softmax weights, and returns their sum by lane. Slots that are not
// seen may hold anything, and get a weight of 0.
TF_INLINE F update_softmax(SoftmaxState& state, float addend, ScoreScale how, SeenSlots seen) {
  constexpr int kVectors = kPageTokens / kLanes;
  F scores[kVectors], peaks = splat(state.peak), sums{};
  for (int v = 0; v < kVectors; ++v)
    scores[v] = (load<F>(state.weights + v * kLanes) + addend) * how.scale;
  if (how.cap) {
    for (F& score : scores) score = softly_capped(score, how.cap);
  }
  if (seen.first > 0 || seen.last < kPageTokens - 1) {
    for (int v = 0; v < kVectors; ++v) {
      const I slots = lane_numbers() + v * kLanes;
      const I inside = (slots >= std::int32_t(seen.first)) & (slots <= std::int32_t(seen.last));
      scores[v] =
          inside | (slots < std::int32_t(seen.prefix)) ? scores[v] : splat(-__builtin_inff());
    }
  }
  for (const F& score : scores) peaks = max(peaks, score);
  if (const float peak = max_lanes(peaks); peak > state.peak) {
    const F decay = exp(splat(state.peak - peak));
    state.peak = peak, state.total *= decay;
    state.decay[0] *= decay[0], state.decay[1] *= decay[0];
  }
  TF_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const F weights = exp(scores[v] - state.peak);
    sums += weights;
    store(state.weights + v * kLanes, weights);
  }
  state.total += sums;
  return sums;
}

// Attention of a block of queries over one KV head's pages.
class BlockAttention {
 public:
  BlockAttention(const KVHead& kv, const Query* queries, Size count, Byte* scratch)
      : kv_(kv),
        queries_(queries),
        count_(count),
        max_dim_(kv.max_dim),
        next_(sizeof(SoftmaxState) / sizeof(float) + 4 * max_dim_),
        scales_(reinterpret_cast<float*>(scratch)),
        panel_(scales_ + max_dim_ / 16 * kPageTokens),
        states_(panel_ + 2 * max_dim_ * kPageTokens) {
    std::memset(states_, 0, count * next_ * sizeof(float));
    for (Size q = 0; q < count; ++q) {
      state(q).total[0] = queries[q].sink ? 1 : 0;
      state(q).peak = queries[q].sink ? *queries[q].sink : kNoPeak;
      if (!queries[q].prior) continue;
      state(q).peak = queries[q].prior[0];
      state(q).total[0] = queries[q].prior[1];
      state(q).decay[0] = 1;
      std::memcpy(vector(q, kValueSum), queries[q].prior_sum, kv.value_dim * sizeof(float));
    }
    rotate_queries(nullptr);
    if (is_sparse()) next_group_ = first_group_from(kv.selected, kv.loaded.first * kPageTokens);
  }

  // Empties the softmaxes, for a new split.
  void clear() {
    for (Size q = 0; q < count_; ++q) {
      state(q).total = F{};
      state(q).peak = kNoPeak;
      state(q).decay[0] = state(q).decay[1] = 0;
      std::memset(vector(q, kValueSum), 0, max_dim_ * sizeof(float));
      if (basis_coding_) std::memset(vector(q, kBasisSum), 0, max_dim_ * sizeof(float));
    }
    basis_coding_ = nullptr;
  }

  // Attends to some more of the loaded pages.
  void add(Interval pages, ScoreScale scale) {
    const auto entry = [&](Size page) -> const PageEntry& {
      return kv_.pages[lesser(page, kv_.loaded.end - 1) - kv_.loaded.first];
    };
    for (Size page = pages.first; page < pages.end; ++page)
      add(entry(page), entry(page + 1), page * kPageTokens, scale);
  }

  // Attends to one more page, whose first position is `start`, and prefetches `next_page`.
  void add(const PageEntry& page, const PageEntry& next_page, Size start, ScoreScale scale) {
    start_ = start;
    if (is_sparse()) chosen_.find(kv_.selected, queries_[0], start, next_group_);
    if (!slots_seen(0, count_)) return;
    const auto record = [&](const PageEntry& of) {
      return of.records + kv_.head * of.pool->record_bytes;
    };
    const Size ahead = record(next_page) - record(page);
    const PageMatrix keys{page.pool->keys, record(page), ahead, true};
    if (page.rotation != rotation_) rotate_queries(page.rotation);
    score(keys);
    for (Size q = 0; q < count_; ++q) weigh(q, keys, scale);
    if (kv_.latent)
      accumulate_latents(keys.coding);
    else
      accumulate_values({page.pool->values, record(page), ahead, false});
  }

  // Attends to the next page's worth of float32 rows, from row `start` on.
  void add(const KVRows& rows, Size start, float scale) {
    const Size count = lesser(kPageTokens, rows.count - start), width = padded(rows.dim);
    float* values = panel_ + max_dim_ * kPageTokens;
    fill_key_panel(count, rows.dim, panel_, [&](Size slot, Size d) {
      return load_first(rows.keys + (start + slot) * rows.key_stride + d, rows.dim - d);
    });
    for (Size slot = 0; slot < count; ++slot)
      each_vector(rows.dim, [&](Size d, Size lanes) {
        store(values + slot * width + d,
              load_first(rows.values + (start + slot) * rows.value_stride + d, lanes));
      });
    for (Size q = 0; q < count_; q += kFloatTileTokens) {
      const Size tile = lesser(kFloatTileTokens, count_ - q);
      weighted_sum({vector(q, kRotated), state(q).weights, nullptr, next_}, tile,
                   DenseMatrix<float>{panel_, kPageTokens, rows.dim, count});
      for (Size i = q; i < q + tile; ++i) update_softmax(state(i), 0, {scale}, {0, 0, count - 1});
      weighted_sum({state(q).weights, vector(q, kValueSum), state(q).decay, next_}, tile,
                   DenseMatrix<float>{values, width, count, rows.dim});
      for (Size i = q; i < q + tile; ++i) state(i).decay[0] = 1;
    }
  }

  // Puts a query's softmax aside, for `resume` to go on from.
  void suspend(Size q, SoftmaxPlace to) const {
    const SoftmaxState& from = state(q);
    CarriedSoftmax carried{{}, from.peak, {from.decay[0], from.decay[1]}, bool(basis_coding_)};
    store(carried.total, from.total);
    std::memcpy(to.carried, &carried, sizeof carried);
    std::memcpy(to.value_sum, vector(q, kValueSum), kv_.value_dim * sizeof(float));
    if (basis_coding_)
      std::memcpy(to.carried + kCarriedFloats, vector(q, kBasisSum),
                  basis_coding_->width * sizeof(float));
  }

  void resume(Size q, SoftmaxPlace from) {
    const auto carried = load<CarriedSoftmax>(from.carried);
    SoftmaxState& to = state(q);
    to.total = load<F>(carried.total);
    to.peak = carried.peak;
    std::memcpy(to.decay, carried.decay, sizeof to.decay);
    std::memcpy(vector(q, kValueSum), from.value_sum, kv_.value_dim * sizeof(float));
    if (!carried.has_basis_sum || !kv_.encoded_values->basis) return;
    basis_coding_ = kv_.encoded_values;
    std::memcpy(vector(q, kBasisSum), from.carried + kCarriedFloats,
                basis_coding_->width * sizeof(float));
  }

  SplitSoftmax softmax(Size q) const {
    return {state(q).total, state(q).peak, state(q).decay, vector(q, kValueSum),
            basis_coding_ ? vector(q, kBasisSum) : nullptr};
  }

  // Returns where a query's own softmax is put aside. If one call has all its pages, that is in
  // scratch.
  SoftmaxPlace own_place(Size q) const {
    float* in_scratch = states_ + count_ * next_ + q * (kCarriedFloats + max_dim_);
    return {queries_[q].carried ? queries_[q].carried : in_scratch, queries_[q].output};
  }

  void finish() {
    if (basis_coding_) {
      const Size dim = kv_.key_dim;
      for (Size q = 0; q < count_; ++q)
        for (Size d = 0; d < basis_coding_->width; ++d)
          vector(q, kBasisSum)[d] *= state(q).decay[1];
      apply(kBasisSum, kValueSum,
            DenseMatrix{basis_coding_->back, padded(dim), basis_coding_->width, kv_.value_dim},
            true);
    }
    for (Size q = 0; q < count_; ++q) {
      const float total = sum_lanes(state(q).total);  // 0 if the query saw nothing
      const float inverse = total == 0 ? 0 : 1.0f / total;
      const float decay = basis_coding_ ? 1 : state(q).decay[0];
      for (Size d = 0; d < kv_.value_dim; ++d)
        queries_[q].output[d] = vector(q, kValueSum)[d] * decay * inverse;
    }
  }

 private:
  static constexpr float kNoPeak = -1e30f;

  // A query's four vectors in scratch:
  //   kRotated    the query, rotated as this page needs it
  //   kProjected  that query in the keys' basis, or as integer digits
  //   kValueSum   the weighted sum of the values that have no basis
  //   kBasisSum   that of the values that have one, which is undone once at the end
  enum Part { kRotated, kProjected, kValueSum, kBasisSum };

  SoftmaxState& state(Size q) const {
    return *reinterpret_cast<SoftmaxState*>(states_ + q * next_);
  }
  float* vector(Size q, Part part) const {
    return states_ + (q + 1) * next_ - (4 - part) * max_dim_;
  }

  bool is_sparse() const { return kv_.selected.groups; }

  Size key_stride() const { return is_sparse() ? chosen_.lanes() : kPageTokens; }

  // Returns how many of the panel's first slots cover all that these queries see of the page.
  Size slots_seen(Size first, Size count) const {
    if (is_sparse()) return chosen_.count;
    Size end = start_;
    const Size full = start_ + kPageTokens;
    for (const Query* query = queries_ + first; query < queries_ + first + count && end < full;
         ++query)
      end = greater(end, query->first < full ? query->last + 1 : query->prefix);
    return lesser(kPageTokens, end - start_);
  }

  // Calls body(first, queries, the slots that they see) for each tile of queries that sees the
  // page.
  template <class Body>
  void each_tile(Body body) const {
    for (Size q = 0; q < count_; q += kFloatTileTokens) {
      const Size count = lesser(kFloatTileTokens, count_ - q);
      if (const Size filled = slots_seen(q, count)) body(q, count, filled);
    }
  }

  template <class Element>
  void apply(Part from, Part to, const DenseMatrix<Element>& matrix, bool adding = false) {
    for (Size q = 0; q < count_; q += kFloatTileTokens)
      weighted_sum({vector(q, from), vector(q, to), adding ? state(q).decay : nullptr, next_},
                   lesser(kFloatTileTokens, count_ - q), matrix);
  }

  void rotate_queries(const float* rotation) {
    rotation_ = rotation, projected_ = false;
    for (Size q = 0; q < count_; ++q) {
      std::memcpy(vector(q, kRotated), queries_[q].input, kv_.key_dim * sizeof(float));
      if (rotation) rotate(vector(q, kRotated), kv_.rotary, rotation);
    }
  }

  bool in_integers(const Coding& c) const {
    return kv_.phase == Phase::decode && !kv_.latent && !is_sparse() && is_uniform_int4(c);
  }

  bool in_registers(const Coding& c) const {
    return !kv_.latent && !is_sparse() && c.segments == 1 &&
           count_ <= (c.bits < 16 ? 1 : kFloatTileTokens);
  }

  static DenseMatrix<std::uint16_t> halves(const PageMatrix& half, Size offset, Size stride,
                                           Size lines, Size lanes) {
    return {reinterpret_cast<const std::uint16_t*>(half.at(offset)), stride, lines, lanes,
            half.ahead};
  }

  void score(const PageMatrix& keys) {
    const Coding& c = keys.coding;
    const Size dim = kv_.key_dim, lines = c.segments * c.width;
    if (in_integers(c)) {
      for (Size q = 0; q < count_; ++q) {
        auto* digits = reinterpret_cast<Digits<32>*>(vector(q, kProjected));
        if (!projected_) query_digits(vector(q, kRotated), c.width, digits);
        score_int4_keys(keys, digits, state(q).weights);
      }
      projected_ = true;
      return;
    }
    if (c.own_basis >= 0) apply(kRotated, kProjected, halves(keys, c.own_basis, lines, dim, lines));
    if (c.basis && !projected_) {
      apply(kRotated, kProjected,
            DenseMatrix{c.basis + kv_.head * c.basis_stride, padded(lines), dim, lines});
      projected_ = true;
    }
    const Part query = c.basis || c.own_basis >= 0 ? kProjected : kRotated;
    if (is_sparse())
      gather_keys(keys, chosen_, scales_, panel_);
    else if (!in_registers(c))
      fill_panel<true>(keys, scales_, panel_);
    each_tile([&](Size q, Size count, Size filled) {
      const WeightedSum how{vector(q, query), state(q).weights, nullptr, next_};
      if (!in_registers(c))
        weighted_sum(how, count, DenseMatrix<float>{panel_, key_stride(), lines, filled});
      else if (c.bits == 16)
        weighted_sum(how, count, halves(keys, c.codes, kPageTokens, lines, filled));
      else
        decode_codes<true>(keys, scales_, how);
    });
  }

  // The page's mean key adds the same to every score and, if it is a latent, to every value.
  void weigh(Size q, const PageMatrix& keys, ScoreScale scale) {
    const Size mean = keys.coding.mean, dim = mean < 0 ? 0 : kv_.key_dim;
    const float* query = vector(q, kRotated);
    F dot{};
    for (Size d = 0; d < dim; d += kLanes)
      dot = fma(load<F>(query + d), load_f16(keys.at(mean + 2 * d)), dot);
    const Query& own = queries_[q];
    const SeenSlots seen =
        is_sparse() ? SeenSlots{0, 0, chosen_.count - 1}
                    : SeenSlots{own.prefix - start_, own.first - start_, own.last - start_};
    const F weights = update_softmax(state(q), dim ? sum_lanes(dot) : 0, scale, seen);
    if (!dim || !kv_.latent) return;
    const WeightedSum how{nullptr, vector(q, kValueSum), state(q).decay};
    const float weight = sum_lanes(weights);
    for (Size d = 0; d < kv_.value_dim; d += kLanes)
      how.finish(d, load_f16(keys.at(mean + 2 * d)) * weight);
    state(q).decay[0] = 1;
  }

  // Calls body(how, queries, slots, dimensions) to add each tile's values to the right sum.
  template <class Body>
  void add_values(const Coding& c, Body body) {
    const bool has_basis = c.basis;
    if (has_basis) basis_coding_ = &c;
    each_tile([&](Size q, Size count, Size filled) {
      body(WeightedSum{state(q).weights, vector(q, has_basis ? kBasisSum : kValueSum),
                       state(q).decay + has_basis, next_},
           count, filled, has_basis ? c.width : kv_.value_dim);
      for (Size i = q; i < q + count; ++i) state(i).decay[has_basis] = 1;
    });
  }

  void accumulate_values(const PageMatrix& values) {
    const Coding& c = values.coding;
    if (in_integers(c)) {
      for (Size q = 0; q < count_; ++q) {
        accumulate_int4_values(values, state(q).weights,
                               WeightedSum{nullptr, vector(q, kValueSum), state(q).decay});
        state(q).decay[0] = 1;
      }
      return;
    }
    if (is_sparse())
      gather_values(values, chosen_, scales_, panel_);
    else if (!in_registers(c))
      fill_panel<false>(values, scales_, panel_);
    add_values(c, [&](const WeightedSum& how, Size count, Size filled, Size dim) {
      if (!in_registers(c))
        weighted_sum(how, count, DenseMatrix<float>{panel_, c.width, filled, dim});
      else if (c.bits == 16)
        weighted_sum(how, count, halves(values, c.codes, c.width, filled, dim));
      else
        decode_codes<false>(values, scales_, how);
    });
  }

  void accumulate_latents(const Coding& c) {
    float* values = panel_ + max_dim_ * kPageTokens;
    latents_as_values(panel_, key_stride(), slots_seen(0, count_),
                      c.basis ? c.width : kv_.value_dim, values);
    add_values(c, [&](const WeightedSum& how, Size count, Size filled, Size dim) {
      weighted_sum(how, count, DenseMatrix<float>{values, padded(dim), filled, dim});
    });
  }

  const KVHead& kv_;
  const Query* queries_;
  const Size count_, max_dim_, next_;
  float *const scales_, *const panel_, *const states_;
  const float* rotation_ = nullptr;
  const Coding* basis_coding_ = nullptr;  // of the values, once some have had a basis
  bool projected_ = false;
  Size start_ = 0;  // the page's first position
  ChosenSlots chosen_;
  Size next_group_ = 0;
};

// Returns the pages of a split that the queries see.
Interval pages_of(const KVHead& kv, Size split) {
  return {greater(split * kSplitPages, kv.seen.first),
          lesser((split + 1) * kSplitPages, kv.seen.end)};
}

void attend_splits(const KVHead& kv, const Query* queries, Size count, ScoreScale scale,
                   const SplitSoftmaxes& out, Byte* scratch) {
  BlockAttention block(kv, queries, count, scratch);
  for (Size split = out.splits.first; split < out.splits.end; ++split) {
    block.clear();
    block.add(pages_of(kv, split), scale);
    for (Size q = 0; q < count; ++q) block.suspend(q, split_place(kv, out.of(split, q)));
  }
}

// Returns the softmax that `attend_splits` put at `data`.
SplitSoftmax stored_softmax(const KVHead& kv, float* data) {
  const auto carried = load<CarriedSoftmax>(data);
  return {load<F>(carried.total), carried.peak,
          data + offsetof(CarriedSoftmax, decay) / sizeof(float), split_place(kv, data).value_sum,
          carried.has_basis_sum ? data + kCarriedFloats : nullptr};
}

// Attends to what is loaded of a split. If that ends it, its softmaxes are merged into the
// queries'.
void add_split(BlockAttention& block, const KVHead& kv, const Query* queries, Size count,
               Size split, ScoreScale scale) {
  const Interval pages = pages_of(kv, split);
  block.clear();
  for (Size q = 0; pages.first < kv.loaded.first && q < count; ++q)
    block.resume(q, split_place(kv, queries[q].open_split));
  block.add({greater(pages.first, kv.loaded.first), lesser(pages.end, kv.loaded.end)}, scale);
  for (Size q = 0; q < count; ++q) {
    if (pages.end <= kv.loaded.end)
      merge(kv, block.softmax(q), block.own_place(q));
    else
      block.suspend(q, split_place(kv, queries[q].open_split));
  }
}

// The outputs are final after the last page that the queries see.
void attend(const KVHead& kv, const Query* queries, Size count, ScoreScale scale,
            const SplitSoftmaxes& ready, Byte* scratch) {
  const bool begins = kv.loaded.first == kv.seen.first, ends = kv.loaded.end == kv.seen.end;
  BlockAttention block(kv, queries, count, scratch);
  const auto suspend = [&] {
    for (Size q = 0; q < count; ++q) block.suspend(q, block.own_place(q));
  };
  const auto resume = [&] {
    for (Size q = 0; q < count; ++q) block.resume(q, block.own_place(q));
  };
  if (kv.phase == Phase::prefill) {
    if (!begins) resume();
    block.add(kv.loaded, scale);
    return ends ? block.finish() : suspend();
  }

  if (begins) suspend();
  for (Size split = kv.loaded.first / kSplitPages; split * kSplitPages < kv.loaded.end; ++split) {
    if (ready.splits.first <= split && split < ready.splits.end) {
      for (Size q = 0; q < count; ++q)
        merge(kv, stored_softmax(kv, ready.of(split, q)), block.own_place(q));
    } else {
      add_split(block, kv, queries, count, split, scale);
    }
  }
  if (!ends) return;
  block.clear();
  resume();
  block.finish();
}

// Attends to all the rows of `rows`.
void attend_rows(const KVRows& rows, const Query* queries, Size count, float scale, Byte* scratch) {
  const KVHead kv{.key_dim = rows.dim, .value_dim = rows.dim, .max_dim = padded(rows.dim)};
  BlockAttention block(kv, queries, count, scratch);
  for (Size start = 0; start < rows.count; start += kPageTokens) block.add(rows, start, scale);
  block.finish();
}

}  // namespace
}  // namespace tightfit
