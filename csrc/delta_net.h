// A layer's Gated DeltaNet (arXiv 2412.06464): everything between its input and output projections.
#pragma once

#include <span>

#include "machine.h"

namespace tightfit {

// The shape of a Gated DeltaNet layer.
struct DeltaHeads {
  Size key_heads, value_heads, key_dim, value_dim;
  Size taps;  // of the convolution
  float eps;
  bool tiled = false;  // value heads cycle through the key heads, instead of being grouped by them

  Size key_head(Size value_head) const {
    return tiled ? value_head % key_heads : value_head * key_heads / value_heads;
  }
  Size values() const { return value_heads * value_dim; }
  Size channels() const { return 2 * key_heads * key_dim + values(); }

  // A sequence's state: the convolution's last inputs and then each head's matrix, both by strips.
  Size past_floats() const { return (taps - 1) * round_up(channels(), kStrip); }
  Size state_floats() const {
    return past_floats() + value_heads * key_dim * round_up(value_dim, kStrip);
  }
};

struct DeltaWeights {
  View convolution, log_decay, step_bias, norm;  // one row each
};

// Consecutive rows of the batch, which are consecutive tokens of one sequence, and its state.
struct StateSpan {
  Size rows, position;
  float* state;        // null for a sequence that will not be continued
  Size tentative = 0;  // rows at the end that leave the state as it was
};

// `x` is [tokens, queries | keys | values | output gates | rates | steps], and is overwritten.
void delta_net(Machine& machine, const DeltaHeads& heads, const DeltaWeights& weights, View x,
               std::span<const StateSpan> spans, View out);

}  // namespace tightfit
