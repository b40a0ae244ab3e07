// Residual streams: hidden states that are several vectors side by side, [tokens, streams * width],
// as in hyper-connections (arXiv 2409.19606).
#pragma once

#include <optional>

#include "machine.h"

namespace tightfit {

constexpr Size kMaxStreams = 16;

// out = scale * the sum over s of weights[s] * x[s]. Without `weights`, each is 1.
void sum_streams(Machine& machine, View x, std::optional<View> weights, float scale, View out);

// out[s] = scale * a[s] . b[s]
void dot_streams(Machine& machine, View a, View b, float scale, View out);

// y[s] = weights[s] * x + the sum over r of mixing[r, s] * y[r]. Without `mixing`, it is the
// identity.
void add_to_streams(Machine& machine, View y, View x, View weights, std::optional<View> mixing);

// Turns a hyper-connection's logits into its weights, in place: [pre | post | mixing], or only
// `pre`. `scales` has a factor for each part, and `base` an addend for each column. The mixing
// matrix is made doubly stochastic by `iterations` of Sinkhorn's method (arXiv 2512.24880).
void hyper_weights(Machine& machine, View x, View base, View scales, Size streams, Size iterations,
                   float eps);

}  // namespace tightfit
