#include "delta_net.h"

#include <algorithm>
#include <cmath>

namespace tightfit {
namespace {

void check(const DeltaHeads& heads, const DeltaWeights& weights, View x,
           std::span<const StateSpan> spans, View out) {
  require(heads.key_heads > 0 && heads.value_heads % heads.key_heads == 0 && 0 < heads.key_dim &&
              heads.key_dim <= kMaxHeadDim && 0 < heads.taps && heads.taps <= kMaxTaps,
          "these heads are not supported");
  require(x.columns == heads.channels() + heads.values() + 2 * heads.value_heads &&
              out.columns == heads.values() && out.rows == x.rows &&
              weights.convolution.columns == heads.channels() * heads.taps &&
              weights.log_decay.columns == heads.value_heads &&
              weights.step_bias.columns == heads.value_heads &&
              weights.norm.columns == heads.value_dim,
          "the buffers do not fit the heads");
  Size rows = 0;
  for (const StateSpan& span : spans) {
    require(span.rows > 0 && (span.state || span.position == 0), "a state is missing");
    require(0 <= span.tentative && span.tentative < span.rows,
            "a span's rows cannot all be tentative");
    rows += span.rows;
  }
  require(rows == x.rows, "the spans do not cover the rows");
}

// Calls body(first row, rows, strip, its state) for each strip of each sequence. A strip's state is
// `size` floats, and a sequence's first strip is `offset` floats into its own.
template <class Body>
void each_strip(Machine& machine, std::span<const StateSpan> spans, Size strips, Size offset,
                Size size, const Body& body) {
  std::vector<Size> first_rows{0};
  for (const StateSpan& span : spans) first_rows.push_back(first_rows.back() + span.rows);
  machine.pool.run(std::ssize(spans) * strips, 4, [&](Size begin, Size end) {
    alignas(64) float temporary[kMaxHeadDim * kStrip];
    for (Size job = begin; job < end; ++job) {
      const StateSpan& span = spans[job / strips];
      float* state = span.state ? span.state + offset + job % strips * size : temporary;
      if (span.position == 0) std::fill_n(state, size, 0.0f);
      const Size first = first_rows[job / strips], committed = span.rows - span.tentative;
      body(first, committed, job % strips, state);
      if (!span.tentative) continue;
      if (state != temporary) std::copy_n(state, size, temporary);
      body(first + committed, span.tentative, job % strips, temporary);
    }
  });
}

}  // namespace

void delta_net(Machine& machine, const DeltaHeads& heads, const DeltaWeights& weights, View x,
               std::span<const StateSpan> spans, View out) {
  check(heads, weights, x, spans, out);
  const Kernels& kernels = machine.kernels;
  const Size key_dim = heads.key_dim, value_dim = heads.value_dim, taps = heads.taps;
  const Size keys = heads.key_heads * key_dim, values = 2 * keys, gates = heads.channels();
  const Size rates = gates + heads.values(), steps = rates + heads.value_heads;

  each_strip(machine, spans, ceil_div(gates, kStrip), 0, (taps - 1) * kStrip,
             [&](Size row, Size rows, Size strip, float* past) {
               const Size channel = strip * kStrip;
               kernels.convolve(x[row] + channel, rows, x.stride, std::min(kStrip, gates - channel),
                                weights.convolution.data + channel * taps, taps, past);
             });

  // Keys get a length of 1, and queries of 1 / sqrt(key_dim). Steps become decays.
  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* token = x[row];
    for (Size at = 0; at < values; at += key_dim) {
      kernels.rms_norm(token + at, nullptr, 1e-6f / key_dim, key_dim, token + at);
      const float factor = at < keys ? 1.0f / key_dim : 1.0f / std::sqrt(float(key_dim));
      for (Size d = 0; d < key_dim; ++d) token[at + d] *= factor;
    }
    for (Size head = 0; head < heads.value_heads; ++head) {
      const float step = token[steps + head] + weights.step_bias.data[head];
      const float softplus = step > 20 ? step : std::log1p(std::exp(step));
      token[steps + head] = std::exp(-std::exp(weights.log_decay.data[head]) * softplus);
      token[rates + head] = 1 / (1 + std::exp(-token[rates + head]));
    }
  });

  const Size head_strips = ceil_div(value_dim, kStrip);
  each_strip(machine, spans, heads.value_heads * head_strips, heads.past_floats(), key_dim * kStrip,
             [&](Size row, Size rows, Size strip, float* state) {
               const Size head = strip / head_strips, first = strip % head_strips * kStrip;
               const Size column = head * value_dim + first;
               const float* token = x[row];
               const float* query = token + heads.key_head(head) * key_dim;
               kernels.delta_rule({query, query + keys, token + values + column,
                                   token + steps + head, token + rates + head, x.stride, rows,
                                   key_dim, std::min(kStrip, value_dim - first), state,
                                   out[row] + column, out.stride});
             });

  each_row(machine, x.rows, x.columns, [&](Size row) {
    for (Size at = 0; at < out.columns; at += value_dim)
      kernels.rms_norm(out[row] + at, weights.norm.data, heads.eps, value_dim, out[row] + at);
    kernels.gate({Gate::silu}, x[row] + gates, out[row], out.columns, out[row]);
  });
}

}  // namespace tightfit
