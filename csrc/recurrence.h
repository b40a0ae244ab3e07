// The recurrent layers, each of which keeps a state of fixed size for a sequence. Each has a shape,
// which gives the widths of its input and its output and the size of its state, and an overload of
// `recur`.
#pragma once

#include <cmath>
#include <span>

#include "machine.h"

namespace tightfit {

// Consecutive rows of the batch, which are consecutive tokens of one sequence, and its state.
struct StateSpan {
  Size rows, position;
  float* state;        // null for a sequence that will not be continued
  Size tentative = 0;  // rows at the end that leave the state as it was
};

// The buffers of one recurrent layer for a batch.
struct RecurrentBatch {
  View x;                         // which is overwritten
  std::span<const View> vectors;  // the layer's small weights, one row each
  std::span<const StateSpan> spans;
  View out;
};

// A depthwise causal convolution and then SiLU, in place: `out` is `x`. Its vector is the weight,
// [channels, taps].
struct Convolution {
  Size channels, taps, dilation = 1;

  Size inputs() const { return channels; }
  Size outputs() const { return channels; }
  Size past_inputs() const { return (taps - 1) * dilation; }
  Size state_floats() const { return past_inputs() * round_up(channels, kStrip); }
};

// Gated DeltaNet (arXiv 2412.06464) or, `by_channel`, Kimi's delta attention (arXiv 2510.26692):
// everything between the input and the output projections.
//
// `x` is [queries | keys | values | output gates | rates | steps]. The vectors are the
// convolution's weight, each head's log of its decay, the steps' bias, and the norm's weight.
struct DeltaHeads {
  Size key_heads, value_heads, key_dim, value_dim;
  Size taps;  // of the convolution
  float eps;
  bool tiled = false;  // value heads cycle through the key heads, instead of being grouped by them
  bool by_channel =
      false;              // each dimension of a head's keys has its own step, and so its own decay
  float lower_bound = 0;  // if not 0, a decay's log is this times a sigmoid, in place of a softplus
  Gate::Kind output_gate = Gate::silu;
  bool interleaved = false;  // `x` is [q | k | v | gates] by key head, and then [rates | steps] so

  Size key_head(Size value_head) const {
    return tiled ? value_head % key_heads : value_head * key_heads / value_heads;
  }
  Size steps() const { return by_channel ? value_heads * key_dim : value_heads; }
  Convolution convolution() const { return {2 * key_heads * key_dim + outputs(), taps}; }
  Size inputs() const { return convolution().channels + outputs() + value_heads + steps(); }
  Size outputs() const { return value_heads * value_dim; }
  // The convolution's last inputs and then each head's matrix, both by strips.
  Size state_floats() const {
    return convolution().state_floats() + value_heads * key_dim * round_up(value_dim, kStrip);
  }
};

// Mamba-2 (arXiv 2405.21060): everything between the input and the output projections.
//
// `x` is [output gates | values | B | C | steps]. The vectors are the convolution's weight, A's
// log, the steps' bias, the norm's weight, D and, if there is one, the convolution's bias.
struct MambaHeads {
  Size heads, head_dim, groups, state_dim, taps;
  float eps, min_step = 0, max_step = INFINITY;

  Convolution convolution() const { return {outputs() + 2 * groups * state_dim, taps}; }
  Size inputs() const { return outputs() + convolution().channels + heads; }
  Size outputs() const { return heads * head_dim; }
  Size state_floats() const {
    return convolution().state_floats() + heads * state_dim * round_up(head_dim, kStrip);
  }
};

// Pools each group of `ratio` tokens. A token's output is the mean of its group so far or, if
// `gated`, the sum weighted by a softmax for each channel.
//
// `x` is [values | gates]. The vector, if any, is a bias on the gates, [ratio, width]. With
// `overlap`, values and gates are twice as wide, and their first halves count towards the next
// group.
struct Pooling {
  Size dim, ratio;
  bool gated = false, overlap = false;

  Size width() const { return overlap ? 2 * dim : dim; }
  Size inputs() const { return gated ? 2 * width() : width(); }
  Size outputs() const { return dim; }
  Size state_floats() const { return (overlap ? 6 : 3) * round_up(dim, kStrip); }
};

void recur(Machine& machine, const Convolution& shape, const RecurrentBatch& batch);
void recur(Machine& machine, const DeltaHeads& heads, const RecurrentBatch& batch);
void recur(Machine& machine, const MambaHeads& heads, const RecurrentBatch& batch);
void recur(Machine& machine, const Pooling& shape, const RecurrentBatch& batch);

}  // namespace tightfit
