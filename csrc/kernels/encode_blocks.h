// Encodes weights in GGUF's block types, with GPTQ's feedback within and between blocks.
//
// A block's f16 scales are fixed first, then each group's multipliers, then its codes. So every
// choice is judged by the values that a reader will really decode, and by GPTQ's own loss.
#pragma once

#include "encode_groups.h"

namespace tightfit {
namespace {

TF_INLINE F whole(F v, int low, int high) { return to_float(nearest(bounded(v, low, high))); }

// Beyond what any block can hold, a target only has to stay finite.
TF_INLINE F load_target(const float* from) {
  const F target = load<F>(from);
  return target == target ? clamp(target, -1e9f, 1e9f) : F{};
}

// The scales and offsets that just cover a group's targets, before they are rounded for storage.
struct Covering {
  Scaled usual;
  F mirrored;  // the scale of the other sign, which is the larger
  F peak;      // the largest magnitude of a target

  Covering(const BlockCode& code, const float* targets) {
    F low = load_target(targets), high = low;
    for (Size k = 0; k < code.group; ++k) {
      const F target = load_target(targets + k * kTileWidth);
      low = min(low, target), high = max(high, target);
    }
    peak = max(high, -low);
    if (code.has_offset) {
      if (code.block > code.group) low = min(low, F{});  // a minimum is only ever subtracted
      usual = {(high - low) / float(code.highest), low};
      mirrored = usual.scale;
    } else if (code.codebook == Codebook::grid) {
      usual = {peak / float(code.highest), F{}};
      mirrored = usual.scale;
    } else {
      // The codes reach further below zero than above, so the scale's sign matters.
      const F positive = max(high / float(code.highest), low / float(code.lowest));
      const F negative = max(low / float(-code.highest), high / float(-code.lowest));
      usual = {positive <= negative ? positive : -negative, F{}};
      mirrored = positive <= negative ? -negative : positive;
    }
  }
};

// A block's two f16, and so the scales and offsets that its groups can have.
struct BlockScales {
  F scale{}, minimum{};

  // Returns the least, not yet rounded, that cover all the groups of a block.
  static BlockScales covering(const BlockCode& code, const float* targets) {
    BlockScales largest;
    F peak{};
    for (Size first = 0; first < code.block; first += code.group) {
      const Covering group(code, targets + first * kTileWidth);
      largest.scale = max(largest.scale, magnitude(group.usual.scale));
      largest.minimum = max(largest.minimum, -group.usual.offset);
      peak = max(peak, group.peak);
    }
    // Weights that an f16 can tell from 0 must not be lost because their block's scale cannot be.
    const auto nonzero = [&](F v) {
      return (v > 0) & (peak > 0x1p-24f) ? max(v, splat(0x1p-24f)) : v;
    };
    return {nonzero(largest.scale / (code.unit * (code.highest_multiplier + code.half))),
            nonzero(largest.minimum / float(code.highest_multiplier))};
  }

  BlockScales rounded(BlockTrial trial) const {
    return {as_stored(scale * trial.scale_share, Type::f16),
            as_stored(minimum * trial.minimum_share, Type::f16)};
  }
};

// Rounds a group's scale and offset to those that can be stored.
struct ScaleRounding {
  const BlockCode& code;
  const F unit, minimum;  // what a multiplier of 1 stands for; 0 in a block of one group
  const F per_unit = reciprocal(unit), per_minimum = reciprocal(minimum);

  TF_INLINE F scale_multiplier(F scale) const {
    return whole(scale * per_unit - code.half, code.lowest_multiplier, code.highest_multiplier);
  }
  TF_INLINE F minimum_multiplier(F offset) const {
    return whole(-offset * per_minimum, 0, code.highest_multiplier);
  }
  TF_INLINE F scale(F wanted) const {
    if (code.block == code.group) return as_stored(wanted, Type::f16);
    return unit * (scale_multiplier(wanted) + code.half);
  }
  TF_INLINE F offset(F wanted) const {
    if (code.block == code.group) return as_stored(wanted, Type::f16);
    return -minimum * minimum_multiplier(wanted);
  }

  // Makes a trial's move. A change of scale leaves the middle of the range where it was.
  Scaled move(Scaled from, const Trial& trial) const {
    const F start = from.scale * trial.share;
    const F step = max(magnitude(start) * trial.scale_step, unit);
    const F moved = scale(start + (start < 0 ? -step : step) * trial.scale_steps);
    if (!code.has_offset) return {moved, F{}};
    const F shift = max(moved * trial.shift_step, minimum) * trial.shift_steps;
    return {moved, offset(from.offset + (from.scale - moved) * (code.highest / 2.0f) + shift)};
  }
};

// Makes every trial on a group, feedback and all, and keeps each row's best. Adds its loss.
template <class Encoder>
Scaled encode_group(const BlockGroup& group, const Covering& covering,
                    const ScaleRounding& rounding, GroupResult result, F& loss) {
  constexpr int kAtOnce = Encoder::kTrialsAtOnce;
  const EncodingJob& job = group.job;
  Scaled best{rounding.scale(covering.usual.scale), rounding.offset(covering.usual.offset)};
  F least = splat(__builtin_inff()), losses[kAtOnce];
  for (Size first = 0; first < job.trial_count; first += kAtOnce) {
    const Scaled origins[] = {covering.usual, {covering.mirrored, covering.usual.offset}, best};
    Scaled trials[kAtOnce];
    for (int t = 0; t < kAtOnce; ++t) {
      const Trial& trial = job.trials[lesser(first + t, job.trial_count - 1)];
      trials[t] = rounding.move(origins[trial.origin], trial);
    }
    Encoder::template sweep<kAtOnce, false>(group, trials, losses, {});
    for (int t = 0; t < kAtOnce; ++t) {
      const I better = losses[t] < least;
      best = {better ? trials[t].scale : best.scale, better ? trials[t].offset : best.offset};
      least = better ? losses[t] : least;
    }
  }
  Encoder::template sweep<1, true>(group, &best, losses, result);
  loss += losses[0];
  return best;
}

using EncodeGroup = decltype(&encode_group<GridEncoder<4>>);

EncodeGroup group_encoder(const EncodingJob& job) {
  if (job.code.codebook == Codebook::integers) return encode_group<ScalarEncoder<nearest_integer>>;
  if (job.code.codebook == Codebook::iq4) return encode_group<ScalarEncoder<nearest_iq4>>;
  return job.grid.width == 4 ? encode_group<GridEncoder<4>> : encode_group<GridEncoder<8>>;
}

// Encodes one tile of rows, from its last block to its first.
class TileEncoder {
 public:
  TileEncoder(const EncodingJob& job, Size first_row, Size rows, Byte* scratch)
      : job_(job),
        code_(job.code),
        first_row_(first_row),
        tile_{rows, job.columns, job.inverse_order},
        block_(*reinterpret_cast<BlockBuffers*>(scratch)),
        panel_(reinterpret_cast<float*>(&block_ + 1)),
        codes_(reinterpret_cast<std::uint16_t*>(panel_ + job.columns * kTileWidth)) {}

  bool encode() {
    const Size first = first_row_ * job_.columns;
    if (!tile_.read(job_.weights + first, panel_)) return false;
    for (Size start = job_.columns - code_.block; start >= 0; start -= code_.block)
      encode_block(start);
    tile_.write(panel_, job_.weights + first);
    tile_.write_with([&](Size at) { return __builtin_convertvector(load<Halves>(codes_ + at), I); },
                     [&](Size at, I codes) {
                       store(job_.codes + first + at, __builtin_convertvector(codes, Halves));
                     });
    return true;
  }

 private:
  // Parts of a panel, for the block in hand.
  struct BlockBuffers {
    float weights[kMaxBlock * kTileWidth];
    float targets[kMaxBlock * kTileWidth];  // with the feedback of all later blocks
    float group_targets[kMaxBlockGroup * kTileWidth];
    float errors[kMaxBlock * kTileWidth];  // this and the rest are of the latest trial
    std::int32_t codes[kMaxBlock * kTileWidth];
    Scaled multipliers[kMaxBlock / 16][kFloatTileVectors];
  };
  static_assert(sizeof(BlockBuffers) <= encoding_bytes(0));

  // One vector of rows, in the block in hand.
  struct Rows {
    BlockScales covering, tried;
    F loss, least;
  };

  const EncodingJob& job_;
  const BlockCode& code_;
  const Size first_row_;
  const RowTile tile_;
  BlockBuffers& block_;
  float* const panel_;  // the weights, which become errors block by block
  std::uint16_t* const codes_;

  Size vectors() const { return ceil_div(tile_.rows, kLanes); }

  Strided factor_from(Size row, Size column) const {
    return {job_.factor ? job_.factor + row * job_.columns + column : nullptr, job_.columns, 1};
  }

  void encode_block(Size start) {
    const Size stop = start + code_.block, bytes = code_.block * kTileWidth * sizeof(float);
    std::memcpy(block_.weights, panel_ + start * kTileWidth, bytes);
    std::memcpy(block_.targets, block_.weights, bytes);
    if (job_.factor)
      add_feedback(block_.targets, code_.block, factor_from(start, stop),
                   panel_ + stop * kTileWidth, job_.columns - stop);

    Rows rows[kFloatTileVectors] = {};
    for (Size v = 0; code_.block > code_.group && v < vectors(); ++v)
      rows[v].covering = BlockScales::covering(code_, block_.targets + v * kLanes);
    for (Size trial = 0; trial < job_.block_trial_count; ++trial) {
      for (Rows& vector : rows) {
        vector.tried = vector.covering.rounded(job_.block_trials[trial]);
        vector.loss = F{};
      }
      for (Size first = code_.block - code_.group; first >= 0; first -= code_.group)
        try_group(start, first, rows);
      for (Size v = 0; v < vectors(); ++v) {
        const I better = trial == 0 ? splat(-1) : rows[v].loss < rows[v].least;
        rows[v].least = better ? rows[v].loss : rows[v].least;
        keep(start, v, rows[v].tried, better);
      }
    }
  }

  // Encodes the group that begins `first` lines into the block, under the block's scales on trial.
  void try_group(Size start, Size first, Rows* rows) {
    const Size line = start + first, stop = first + code_.group;
    std::memcpy(block_.group_targets, block_.targets + first * kTileWidth,
                code_.group * kTileWidth * sizeof(float));
    if (job_.factor)
      add_feedback(block_.group_targets, code_.group, factor_from(line, start + stop),
                   block_.errors + stop * kTileWidth, code_.block - stop);

    const Triangle triangle(factor_from(line, line), code_.group);
    BlockGroup group{job_, triangle, job_.order + line};
    for (Size v = 0; v < vectors(); ++v) {
      const Size at = first * kTileWidth + v * kLanes;
      const float* targets = block_.group_targets + v * kLanes;
      for (Size k = 0; k < code_.group; ++k) {
        group.weights[k] = load<F>(block_.weights + at + k * kTileWidth);
        group.targets[k] = load_target(targets + k * kTileWidth);
      }
      BlockScales& scales = rows[v].tried;
      const ScaleRounding rounding{code_, scales.scale * code_.unit, scales.minimum};
      const Scaled best =
          group_encoder(job_)(group, Covering(code_, targets), rounding,
                              {block_.errors + at, block_.codes + at}, rows[v].loss);
      block_.multipliers[first / code_.group][v] = {rounding.scale_multiplier(best.scale),
                                                    rounding.minimum_multiplier(best.offset)};
      if (code_.block == code_.group) scales = {best.scale, best.offset};
    }
  }

  // Keeps the latest trial of a block, for those rows of vector `v` in which it was `better`.
  void keep(Size start, Size v, const BlockScales& scales, I better) {
    const Halves narrow = __builtin_convertvector(better, Halves);
    for (Size k = 0; k < code_.block; ++k) {
      const Size from = k * kTileWidth + v * kLanes, to = start * kTileWidth + from;
      const Halves codes = __builtin_convertvector(load<I>(block_.codes + from), Halves);
      store(panel_ + to, better ? load<F>(block_.errors + from) : load<F>(panel_ + to));
      store(codes_ + to, (codes & narrow) | (load<Halves>(codes_ + to) & ~narrow));
    }
    for (int lane = 0; lane < lesser(kLanes, tile_.rows - v * kLanes); ++lane) {
      if (!better[lane]) continue;
      const Size row = first_row_ + v * kLanes + lane;
      const auto write = [&](float* pairs, Size size, Size line, F scale, F other) {
        float* pair = pairs + 2 * ((row * job_.columns + job_.order[line]) / size);
        pair[0] = scale[lane], pair[1] = other[lane];
      };
      write(job_.block_scales, code_.block, start, scales.scale, scales.minimum);
      for (Size g = 0; g < code_.block / code_.group; ++g) {
        const auto& [scale, minimum] = block_.multipliers[g][v];
        write(job_.multipliers, code_.group, start + g * code_.group, scale, minimum);
      }
    }
  }
};

bool encode_rows(const EncodingJob& job, Size begin, Size end, Byte* scratch) {
  for (Size first = begin; first < end; first += kTileWidth)
    if (!TileEncoder(job, first, lesser(kTileWidth, end - first), scratch).encode()) return false;
  return true;
}

}  // namespace
}  // namespace tightfit
