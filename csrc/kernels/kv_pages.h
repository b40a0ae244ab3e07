// KV page kernels: RoPE, appending a token to an exact page, and decoding a page of any coding a
// few vectors at a time.
#pragma once

#include "../kernels.h"
#include "../simd/simd.h"

namespace tightfit {
namespace {

constexpr float kFloat16Max = 65504.0f;

// Applies RoPE. Dimension i is paired with i + pairs or, if adjacent, 2i with 2i + 1.
void rotate(float* head, const Rotary& rotary, const float* rotation) {
  const auto [first, pairs, adjacent] = rotary;
  const auto pair = [&](Size i, float& one, float& other) {
    const float a = one, b = other, cos = rotation[i], sin = rotation[rotary.pairs + i];
    one = a * cos - b * sin, other = b * cos + a * sin;
  };
  head += first;
  for (Size i = 0; adjacent && i < pairs; ++i) pair(i, head[2 * i], head[2 * i + 1]);
  for (Size i = 0; !adjacent && i < pairs; ++i) pair(i, head[i], head[i + pairs]);
}

void append(const float* key, const float* value, Size head_dim, Size slot, std::uint16_t* page) {
  const Size values = kPageTokens * head_dim + slot * padded(head_dim);
  for (Size d = 0; d < head_dim; d += kLanes) {
    const Size left = lesser(kLanes, head_dim - d);
    if (value)
      store_f16(page + values + d, clamp(load_first(value + d, left), -kFloat16Max, kFloat16Max));
    std::uint16_t halves[kLanes];
    store_f16(halves, clamp(load_first(key + d, left), -kFloat16Max, kFloat16Max));
    for (Size i = 0; i < left; ++i) page[(d + i) * kPageTokens + slot] = halves[i];
  }
}

// The keys or the values of one head's page, as a matrix [lines, lanes].
struct PageMatrix {
  const Coding& coding;
  const Byte* record;
  Size ahead;  // the distance from each byte to the one to prefetch meanwhile
  bool keys;

  Size lines() const { return keys ? coding.width : kPageTokens; }
  Size lanes() const { return keys ? kPageTokens : coding.width; }
  const Byte* at(Size offset) const { return record + offset; }

  // These two tables are [groups, 64]. A zero says where 0 lies in the codes' range, in 255ths.
  TF_INLINE F scales(Size first) const {
    return coding.scales < 0 ? splat(1.0f) : load_f16(at(coding.scales + 2 * first));
  }
  TF_INLINE F zeros(Size first) const {
    return coding.zeros < 0 ? splat(127.5f) : to_float(load_u8(at(coding.zeros + first)));
  }

  // Prefetches everything that comes before the codes.
  TF_INLINE void prefetch_tables() const {
    const Size first = coding.mean < 0 ? greater(coding.scales, coding.own_levels) : coding.mean;
    for (Size offset = first; offset < coding.codes; offset += 64)
      __builtin_prefetch(at(offset + ahead), 0, 2);
  }
};

// Writes each group's scale and offset for each token, as floats [groups, 2, 64].
void widen_scales(const PageMatrix& half, float* to) {
  const Coding& c = half.coding;
  const float step = c.levels || c.own_levels >= 0 ? 0 : float(1 - (1 << c.bits)) / 255;
  for (Size i = 0; i < c.width / c.group * kPageTokens; i += kLanes) {
    float* line = to + i + i / kPageTokens * kPageTokens;
    store(line, half.scales(i)), store(line + kPageTokens, half.scales(i) * (half.zeros(i) * step));
  }
  half.prefetch_tables();
}

// What each code stands for, in as many vectors as that takes. A short list repeats, so that
// `permute` can be given a code with other bits still above it.
template <int Bits>
struct LevelTable {
  static constexpr int kCount = 1 << Bits, kVectors = kCount > kLanes ? kCount / kLanes : 1;
  F vectors[kVectors];

  TF_INLINE LevelTable(const PageMatrix& half, Size group) {
    const Coding& c = half.coding;
    for (int v = 0; v < kVectors; ++v) {
      const I codes = (lane_numbers() + v * kLanes) & (kCount - 1);
      vectors[v] =
          c.own_levels >= 0
              ? permute(load_f16(half.at(c.own_levels + 2 * (group * kCount + v * kLanes))), codes)
          : c.levels ? permute(load_first(c.levels + v * kLanes, kCount), codes)
                     : to_float(codes);
    }
  }

  TF_INLINE F operator[](U code) const {
    F level = permute(vectors[0], (I)code);
    TF_UNROLL
    for (int v = 1; v < kVectors; ++v)
      level = ((I)code & (kCount - kLanes)) == v * kLanes ? permute(vectors[v], (I)code) : level;
    return level;
  }
};

struct UniformLevels {
  unsigned top;

  TF_INLINE F operator[](U code) const { return to_float((I)(code & top)); }
};

// Vectors that are decoded side by side. They never span two groups.
constexpr int kSideBySide = kLanes > 8 ? 2 : 4;

// Calls take(line, vector, numbers) for 32 lines of a strip. `scales` is its group's.
template <int Bits, bool Keys, class Levels, class Take>
TF_INLINE void decode_block(const PageMatrix& half, const Levels& levels, const float* scales,
                            Size first, Size lane, Take take) {
  constexpr int kRun = Bits == 3 ? 32 : 32 / Bits;  // codes that end where a word does
  const Size stride = 4 * (Keys ? kPageTokens : half.coding.width), ahead = half.ahead;
  const Byte* words = half.at(half.coding.codes + first / 32 * Bits * stride + 4 * lane);
  F scale[kSideBySide], offset[kSideBySide];
  for (int v = 0; Keys && v < kSideBySide; ++v) {
    scale[v] = load<F>(scales + lane + v * kLanes);
    offset[v] = load<F>(scales + kPageTokens + lane + v * kLanes);
  }
  for (Size line = first; line < first + 32; line += kRun) {
    U word[kSideBySide];
    TF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const int shift = Bits == 4 ? i % 4 * 8 + i / 4 * 4 : i * Bits % 32;
      TF_UNROLL
      for (int v = 0; v < kSideBySide; ++v) {
        U code = shift ? word[v] >> shift : U{};
        if (!shift || shift + Bits > 32) {
          if (v * kLanes % 16 == 0) __builtin_prefetch(words + v * kVectorBytes + ahead, 0, 2);
          word[v] = load<U>(words + v * kVectorBytes);
          code |= word[v] << (32 - shift) % 32;
        }
        take(line + i, v,
             Keys ? fma(levels[code], scale[v], offset[v])
                  : fma(levels[code], splat(scales[line + i]),
                        splat(scales[kPageTokens + line + i])));
      }
      if (!shift || shift + Bits > 32) words += stride;
    }
  }
}

template <int Bits, bool Keys, bool Table, class Reader>
[[gnu::noinline]] void decode_strips(const PageMatrix& half, const float* scales, Reader reader) {
  for (Size lane = 0; lane < half.lanes(); lane += kSideBySide * kLanes) {
    F sums[kSideBySide] = {};
    const auto take = [&](Size line, int v, F numbers) __attribute__((always_inline)) {
      reader.take(line, lane + v * kLanes, numbers, sums[v]);
    };
    for (Size first = 0; first < half.lines(); first += 32) {
      const Size group = std::uint32_t(Keys ? first : lane) / std::uint32_t(half.coding.group);
      const float* own = scales + 2 * kPageTokens * group;
      if constexpr (Table)
        decode_block<Bits, Keys>(half, LevelTable<Bits>(half, group), own, first, lane, take);
      else
        decode_block<Bits, Keys>(half, UniformLevels{(1 << Bits) - 1}, own, first, lane, take);
    }
    TF_UNROLL
    for (int v = 0; v < kSideBySide; ++v) reader.finish(lane + v * kLanes, sums[v]);
  }
}

// Passes every number of a matrix of fewer than 16 bits to `reader`. `scales` is scratch.
template <bool Keys, class Reader>
void decode_codes(const PageMatrix& half, float* scales, Reader reader) {
  const Coding& c = half.coding;
  widen_scales(half, scales);
  const auto with_bits = [&]<int Bits>() {
    if constexpr (1 << Bits > kLanes) {
      if (!c.levels && c.own_levels < 0)
        return decode_strips<Bits, Keys, false>(half, scales, reader);
    }
    if constexpr (Bits <= 4) decode_strips<Bits, Keys, true>(half, scales, reader);
  };
  if (c.bits == 2) with_bits.template operator()<2>();
  if (c.bits == 3) with_bits.template operator()<3>();
  if (c.bits == 4) with_bits.template operator()<4>();
  if (c.bits == 8) with_bits.template operator()<8>();
}

struct PanelWriter {
  float* panel;
  Size lanes;

  TF_INLINE void take(Size line, Size lane, F numbers, F&) const {
    store(panel + line * lanes + lane, numbers);
  }
  TF_INLINE void finish(Size, F) const {}
};

// Decodes keys or values into a panel of floats that stays in the cache, for many queries to share.
// A segment's lines are 0 outside its own tokens.
template <bool Keys>
void fill_panel(const PageMatrix& half, float* scales, float* panel) {
  const Coding& c = half.coding;
  if (c.bits < 16) return decode_codes<Keys>(half, scales, PanelWriter{panel, half.lanes()});
  const Size size = c.width * kPageTokens;
  for (Size i = 0; i < size; i += kLanes) {
    if (i % 32 == 0) __builtin_prefetch(half.at(c.codes + 2 * i + half.ahead), 0, 2);
    store(panel + i, load_f16(half.at(c.codes + 2 * i)));
  }
  for (Size segment = c.segments - 1; c.segments > 1 && segment >= 0; --segment)
    for (Size i = 0; i < size; i += kLanes)
      store(panel + segment * size + i,
            i % kPageTokens * c.segments / kPageTokens == segment ? load<F>(panel + i) : F{});
}

// Fills the first `slots` of a panel of keys [padded(dim), 64]. load_key(slot, d) returns one
// vector of a key.
template <class Load>
TF_INLINE void fill_key_panel(Size slots, Size dim, float* panel, Load load_key) {
  for (Size slot = 0; slot < slots; slot += kLanes) {
    for (Size d = 0; d < dim; d += kLanes) {
      I m[kLanes];
      load_transposed(m, slot, slots, [&](Size row) { return load_key(row, d); });
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i) store(panel + (d + i) * kPageTokens + slot, m[i]);
    }
  }
}

// Lays out a panel of latents [lines, stride] as values [64, padded(dim)], for the first `slots`.
void latents_as_values(const float* keys, Size stride, Size slots, Size dim, float* values) {
  for (Size d = 0; d < dim; d += kLanes) {
    for (Size slot = 0; slot < slots; slot += kLanes) {
      I m[kLanes];
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i)
        m[i] = load<I>(keys + lesser(d + i, dim - 1) * stride + slot);
      transpose(m);
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i) store(values + (slot + i) * padded(dim) + d, m[i]);
    }
  }
}

}  // namespace
}  // namespace tightfit
