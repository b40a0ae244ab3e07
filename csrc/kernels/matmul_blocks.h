// The kernels of the block types, written once over any decoder in blocks/.
//
// A lane is one output. A single token is multiplied by each group as it is decoded. For more
// tokens, groups are decoded into a panel first. Both ways give the same bits, in either phase.
#pragma once

#include "block_input.h"
#include "matmul_prefill.h"

namespace tightfit {
namespace {

constexpr Size kBlockPanelDepth = 1024;  // columns that are summed before they join the output

// kLanes rows of a matrix, from `first` on. Rows from `end` on repeat the last.
struct LaneRows {
  const Matrix& w;
  const Byte *data[kLanes], *scale_lines[kLanes];

  LaneRows(const Matrix& w, Size first, Size end) : w(w) {
    const Size row_bytes = w.row_bytes(), line_bytes = w.scales ? w.line_bytes() : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Size row = lesser(first + lane, end - 1);
      data[lane] = w.data + row * row_bytes;
      scale_lines[lane] = w.scales + w.line_of(row) * line_bytes;
    }
  }

  // Calls `emit` with each group of the block that starts at `column`.
  template <class Decoder>
  TF_INLINE void decode(Size column, auto emit) const {
    constexpr TypeTraits kTraits = traits_of(Decoder::kType);
    const Size start = std::size_t(column) / kTraits.block_columns * kTraits.block_bytes;
    Decoder::decode(Block{{data, start}, w, scale_lines, column}, emit);
  }
};

// Decodes columns [column, stop) of the rows into every `stride`th of `groups`.
using Unpack = void (*)(const LaneRows& rows, Size column, Size stop, CodeGroup* groups,
                        Size stride);

template <class Decoder>
[[gnu::noinline]] void unpack_groups(const LaneRows& shared, Size column, Size stop,
                                     CodeGroup* groups, Size stride) {
  constexpr Arithmetic kHow = arithmetic_of(Decoder::kCodes);
  const LaneRows rows = shared;  // a copy, which no store to `groups` can change
  for (; column < stop; column += traits_of(Decoder::kType).block_columns) {
    rows.decode<Decoder>(column, [&](const CodeGroup& group) TF_INLINE_LAMBDA {
      TF_UNROLL
      for (int i = 0; i < kGroupSteps; ++i) groups->steps[i] = group.steps[i];
      for (int part = 0; part < kHow.parts(); ++part) {
        groups->scales[part] = group.scales[part];
        if constexpr (kHow.shifted) groups->shifts[part] = group.shifts[part];
      }
      groups += stride;
    });
  }
}

// The same columns of one or more vectors of outputs, as `add_group` reads them.
struct GroupTile {
  const CodeGroup* groups;

  TF_INLINE U step(int index, int v) const { return groups[v].steps[index]; }
  TF_INLINE F scale(int part, int v) const { return groups[v].scales[part]; }
  TF_INLINE F shift(int part, int v) const { return groups[v].shifts[part]; }
};

// A panel for `prefill_with`.
template <Arithmetic How>
struct BlockPanel {
  static constexpr int kVectors = kIntegerTileVectors, kTokens = kIntegerTileTokens;
  static constexpr Size kDepth = kBlockPanelDepth;

  CodeGroup groups[kDepth / kGroup][kVectors];
  Size start, count;  // in groups
  Unpack unpack;
  Codes codes;

  void pack(const Matrix& w, Size first, Size end, Size column) {
    const Size stop = lesser(column + kDepth, w.columns);
    start = column / kGroup;
    count = (stop - column) / kGroup;
    for (int v = 0; v < kVectors; ++v)
      unpack(LaneRows(w, first + v * kLanes, end), column, stop, &groups[0][v], kVectors);
#ifdef TF_BYTE_MATRICES
    for (Size g = 0; g < count; ++g)
      for (CodeGroup& group : groups[g])
        for (int i = 0; i < kGroupSteps; i += 2) pair_steps(group.steps[i], group.steps[i + 1]);
#endif
    if (centre_of(codes) == codes.zero) return;
    for (Size g = 0; g < count; ++g)
      for (CodeGroup& group : groups[g]) move_centre(codes, group);
  }

  template <int Tokens>
  TF_INLINE void multiply(const Row* rows, F (&sums)[Tokens][kVectors]) const {
#ifdef TF_BYTE_MATRICES
    constexpr int kParts = How.parts();
    PairedTile<Tokens, kVectors> tile{rows};
    for (Size g = 0; g < count; ++g) {
      const Size at = (start + g) * How.group_bytes();
      TF_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const int first = part * How.scale_steps;
        tile.template add_products<How.scale_steps>(
            [&](int index, int v) { return groups[g][v].steps[first + index]; },
            [&](int v) { return groups[g][v].scales[part]; }, at + 4 * first, at + How.kScaleAt,
            How.centred, at + How.kOffsetsAt + 4 * part);
        if constexpr (How.shifted)
          tile.add_shifts([&](int v) { return groups[g][v].shifts[part]; },
                          at + How.sums_at() + 4 * part);
      }
    }
    tile.unpair(sums);
#else
    for (Size g = 0; g < count; ++g)
      add_group<How>(GroupTile{groups[g]}, rows, (start + g) * How.group_bytes(), sums);
#endif
  }
};

template <Arithmetic How>
void multiply_panels(Unpack unpack, const Codes& codes, const Matrix& w, Size begin, Size end,
                     const Row* rows, Size count) {
  BlockPanel<How> panel;
  panel.unpack = unpack;
  panel.codes = codes;
  prefill_with(panel, w, begin, end, rows, count);
}

template <class Decoder>
void multiply_one_token(const Matrix& w, Size begin, Size end, const Row& row) {
  constexpr Arithmetic kHow = arithmetic_of(Decoder::kCodes);
  constexpr TypeTraits kTraits = traits_of(Decoder::kType);
  constexpr Size kStride = kLanes * kTraits.block_bytes;
  const Size row_bytes = w.row_bytes();
  for (Size first = begin; first < end; first += kLanes) {
    const LaneRows rows(w, first, end);
    // The lanes read rows side by side. Memory is faster in order, so the next rows are fetched so.
    const Byte* ahead = w.data + (first + kLanes) * row_bytes;
    F total{};
    Size at = 0;
    for (Size column = 0; column < w.columns;) {
      const Size stop = lesser(column + kBlockPanelDepth, w.columns);
      const bool is_first = column == 0;
      F sums[1][1] = {};
      for (; column < stop; column += kTraits.block_columns) {
        const Byte* next = ahead;
        rows.decode<Decoder>(column, [&](CodeGroup group) TF_INLINE_LAMBDA {
          constexpr Size kShare = ceil_div(kStride * kGroup, kTraits.block_columns);
          TF_UNROLL
          for (Size line = 0; line < kShare; line += 64) __builtin_prefetch(next + line, 0, 2);
          next += kShare;
          move_centre(Decoder::kCodes, group);
          add_group<kHow>(GroupTile{&group}, &row, at, sums);
          at += kHow.group_bytes();
        });
        ahead += kStride;
      }
      total = is_first ? sums[0][0] : sums[0][0] + total;
    }
    store_first(row.output + first, total, end - first);
  }
}

template <class Decoder>
void multiply_blocks(const Matrix& w, Size begin, Size end, const Row* rows, Size count) {
  if (count == 1) return multiply_one_token<Decoder>(w, begin, end, rows[0]);
  multiply_panels<arithmetic_of(Decoder::kCodes)>(unpack_groups<Decoder>, Decoder::kCodes, w, begin,
                                                  end, rows, count);
}

// Decodes a row to floats, with a different part of it in each lane.
void dequantize_with(Unpack unpack, const Codes& codes, const Matrix& w, Size row, float* out) {
  // A part is whole blocks, and whole groups of a table of scales.
  const Size part_columns = w.scales ? greater(w.group, kGroup) : traits_of(w.type).block_columns;
  Matrix parts = w.part(row, 1);
  parts.columns = part_columns;
  parts.rows = w.columns / part_columns;
  parts.span = 1;
  const Size step_columns = traits_of(w.type).block_columns;
  for (Size first = 0; first < parts.rows; first += kLanes) {
    const LaneRows lanes(parts, first, parts.rows);
    for (Size column = 0; column < part_columns; column += step_columns) {
      CodeGroup groups[256 / kGroup];
      unpack(lanes, column, column + step_columns, groups, 1);
      for (Size k = 0; k < step_columns; k += kGroup) {
        const CodeGroup& group = groups[k / kGroup];
        I values[kGroup / kLanes][kLanes];
        for (int step = 0; step < kGroupSteps; ++step) {
          const int part = 4 * step >= codes.scale_columns;
          const U centred = (U)((Bytes)group.steps[step] - Byte(codes.zero));
          for (int byte = 0; byte < 4; ++byte) {
            F value = to_float((I)(centred << (24 - 8 * byte)) >> 24) * group.scales[part];
            if (codes.shifted) value += group.shifts[part];
            const int place = column_of(codes, step, byte);
            values[place / kLanes][place % kLanes] = (I)value;
          }
        }
        for (int v = 0; v < kGroup / kLanes; ++v) {
          transpose(values[v]);
          for (Size lane = 0; lane < lesser(kLanes, parts.rows - first); ++lane)
            store(out + (first + lane) * part_columns + column + k + v * kLanes, values[v][lane]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tightfit
