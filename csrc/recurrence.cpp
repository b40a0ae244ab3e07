#include "recurrence.h"

#include <algorithm>
#include <utility>

#include "scalar_math.h"

namespace tightfit {
namespace {

// Checks a batch against a shape, whose vectors have these sizes. The last `optional` may be
// absent.
template <class Shape>
void check(const Shape& shape, const RecurrentBatch& batch, std::initializer_list<Size> sizes,
           std::size_t optional = 0) {
  const auto& [x, vectors, spans, out] = batch;
  require(x.columns == shape.inputs() && out.columns == shape.outputs() && out.rows == x.rows &&
              vectors.size() <= sizes.size() && vectors.size() + optional >= sizes.size(),
          "the buffers do not fit the heads");
  for (std::size_t i = 0; i < vectors.size(); ++i)
    require(vectors[i].rows == 1 && vectors[i].columns == sizes.begin()[i],
            "a vector does not fit the heads");
  Size rows = 0;
  for (const StateSpan& span : spans) {
    require(span.rows > 0 && span.position >= 0 && (span.state || span.position == 0),
            "a state is missing");
    require(0 <= span.tentative && span.tentative < span.rows,
            "a span's rows cannot all be tentative");
    rows += span.rows;
  }
  require(rows == x.rows, "the spans do not cover the rows");
}

// Consecutive tokens of one sequence, and its state for one strip of channels.
struct StripRun {
  Size first_row, rows, position, strip;
  float* state;
};

// Calls body(run) for each strip of each sequence. A strip's state is `size` floats, and a
// sequence's first strip is `offset` floats into its own.
template <class Body>
void each_strip(Machine& machine, std::span<const StateSpan> spans, Size strips, Size offset,
                Size size, const Body& body) {
  require(0 <= size && size <= kMaxHeadDim * kStrip, "these heads are not supported");
  std::vector<Size> first_rows{0};
  for (const StateSpan& span : spans) first_rows.push_back(first_rows.back() + span.rows);
  machine.pool.run(std::ssize(spans) * strips, 4, [&](Size begin, Size end) {
    alignas(64) float temporary[kMaxHeadDim * kStrip];
    for (Size job = begin; job < end; ++job) {
      const StateSpan& span = spans[job / strips];
      const Size strip = job % strips;
      float* state = span.state ? span.state + offset + strip * size : temporary;
      if (span.position == 0) std::fill_n(state, size, 0.0f);
      const Size first = first_rows[job / strips], committed = span.rows - span.tentative;
      body(StripRun{first, committed, span.position, strip, state});
      if (!span.tentative) continue;
      if (state != temporary) std::copy_n(state, size, temporary);
      body(
          StripRun{first + committed, span.tentative, span.position + committed, strip, temporary});
    }
  });
}

// Convolves the columns of `x` from `column` on. Its state comes first in a sequence's, and its
// weight first among the vectors.
void convolve(Machine& machine, const Convolution& shape, const RecurrentBatch& batch, Size column,
              const float* bias = nullptr) {
  require(0 < shape.taps && shape.taps <= kMaxTaps && shape.dilation > 0,
          "this convolution is not supported");
  each_strip(machine, batch.spans, ceil_div(shape.channels, kStrip), 0,
             shape.past_inputs() * kStrip, [&](const StripRun& run) {
               const Size channel = run.strip * kStrip;
               machine.kernels.convolve({.x = batch.x[run.first_row] + column + channel,
                                         .stride = batch.x.stride,
                                         .tokens = run.rows,
                                         .channels = std::min(kStrip, shape.channels - channel),
                                         .weights = batch.vectors[0].data + channel * shape.taps,
                                         .bias = bias ? bias + channel : nullptr,
                                         .taps = shape.taps,
                                         .dilation = shape.dilation,
                                         .past = run.state});
             });
}

// Scans every head. inputs_of(token, head) returns the rule and the inputs of one, from its first
// token's row. The heads' states begin `offset` floats into a sequence's.
template <class InputsOf>
void scan_heads(Machine& machine, const RecurrentBatch& batch, Size heads, Size key_dim,
                Size offset, const InputsOf& inputs_of) {
  const Size value_dim = batch.out.columns / heads, head_strips = ceil_div(value_dim, kStrip);
  each_strip(machine, batch.spans, heads * head_strips, offset, key_dim * kStrip,
             [&](const StripRun& run) {
               const Size head = run.strip / head_strips, first = run.strip % head_strips * kStrip;
               ScanStrip strip = inputs_of(batch.x[run.first_row], head);
               strip.value += first;
               strip.stride = batch.x.stride;
               strip.tokens = run.rows;
               strip.key_dim = key_dim;
               strip.width = std::min(kStrip, value_dim - first);
               strip.state = run.state;
               strip.output = batch.out[run.first_row] + head * value_dim + first;
               strip.output_stride = batch.out.stride;
               machine.kernels.scan(strip);
             });
}

// Reorders `groups` groups of parts of these widths, so that each part's groups are together.
float* gather_parts(float* values, Size groups, std::initializer_list<Size> widths) {
  Size stride = 0, offset = 0;
  for (Size width : widths) stride += width;
  const std::vector<float> before(values, values + groups * stride);
  for (Size width : widths) {
    for (Size group = 0; group < groups; ++group)
      values = std::copy_n(&before[group * stride + offset], width, values);
    offset += width;
  }
  return values;
}

void undo_interleaving(const DeltaHeads& heads, float* token) {
  const Size share = heads.value_heads / heads.key_heads, values = share * heads.value_dim;
  float* rates =
      gather_parts(token, heads.key_heads, {heads.key_dim, heads.key_dim, values, values});
  gather_parts(rates, heads.key_heads, {share, heads.steps() / heads.key_heads});
}

// Turns one token's steps into decays, in place.
void steps_to_decays(const DeltaHeads& heads, const float* log_decay, const float* bias,
                     float* steps) {
  const Size per_head = heads.steps() / heads.value_heads;
  for (Size head = 0; head < heads.value_heads; ++head) {
    const float speed = std::exp(log_decay[head]);
    for (Size i = head * per_head; i < (head + 1) * per_head; ++i) {
      const float step = steps[i] + bias[i];
      steps[i] = std::exp(heads.lower_bound ? heads.lower_bound * sigmoid(speed * step)
                                            : -speed * softplus(step));
    }
  }
}

}  // namespace

void recur(Machine& machine, const Convolution& shape, const RecurrentBatch& batch) {
  check(shape, batch, {shape.channels * shape.taps});
  require(batch.out.data == batch.x.data, "a convolution works in place");
  convolve(machine, shape, batch, 0);
}

void recur(Machine& machine, const DeltaHeads& heads, const RecurrentBatch& batch) {
  require(heads.key_heads > 0 && heads.value_heads > 0 &&
              heads.value_heads % heads.key_heads == 0 && heads.key_dim > 0,
          "these heads are not supported");
  const Convolution convolution = heads.convolution();
  check(heads, batch,
        {convolution.channels * heads.taps, heads.value_heads, heads.steps(), heads.value_dim});
  const Kernels& kernels = machine.kernels;
  const View x = batch.x, out = batch.out;
  const float *log_decay = batch.vectors[1].data, *step_bias = batch.vectors[2].data,
              *norm = batch.vectors[3].data;
  const Size key_dim = heads.key_dim, value_dim = heads.value_dim;
  // Where each part of a row of `x` begins.
  const Size keys = heads.key_heads * key_dim, values = 2 * keys, gates = convolution.channels;
  const Size rates = gates + heads.outputs(), steps = rates + heads.value_heads;

  if (heads.interleaved)
    each_row(machine, x.rows, x.columns, [&](Size row) { undo_interleaving(heads, x[row]); });
  convolve(machine, convolution, batch, 0);

  // Keys get a length of 1, and queries of 1 / sqrt(key_dim).
  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* token = x[row];
    for (Size at = 0; at < values; at += key_dim) {
      kernels.rms_norm(token + at, nullptr, 1e-6f / key_dim, key_dim, token + at);
      const float factor = at < keys ? 1.0f / key_dim : 1.0f / std::sqrt(float(key_dim));
      for (Size d = 0; d < key_dim; ++d) token[at + d] *= factor;
    }
    steps_to_decays(heads, log_decay, step_bias, token + steps);
    for (float& rate : std::span(token + rates, heads.value_heads)) rate = sigmoid(rate);
  });

  scan_heads(machine, batch, heads.value_heads, key_dim, convolution.state_floats(),
             [&](const float* token, Size head) {
               const float* query = token + heads.key_head(head) * key_dim;
               return ScanStrip{
                   .rule = heads.by_channel ? ScanRule::delta_by_channel : ScanRule::delta,
                   .query = query,
                   .key = query + keys,
                   .value = token + values + head * value_dim,
                   .decay = token + steps + (heads.by_channel ? head * key_dim : head),
                   .rate = token + rates + head};
             });

  each_row(machine, x.rows, x.columns, [&](Size row) {
    for (Size at = 0; at < out.columns; at += value_dim)
      kernels.rms_norm(out[row] + at, norm, heads.eps, value_dim, out[row] + at);
    kernels.gate({heads.output_gate}, x[row] + gates, out[row], out.columns, out[row]);
  });
}

void recur(Machine& machine, const MambaHeads& heads, const RecurrentBatch& batch) {
  require(heads.groups > 0 && heads.heads > 0 && heads.heads % heads.groups == 0 &&
              heads.state_dim > 0 && heads.head_dim > 0,
          "these heads are not supported");
  const Convolution convolution = heads.convolution();
  const Size width = heads.outputs(), count = heads.heads;
  check(heads, batch,
        {convolution.channels * heads.taps, count, count, width, count, convolution.channels}, 1);
  const Kernels& kernels = machine.kernels;
  const View x = batch.x, out = batch.out;
  const std::span<const View> vectors = batch.vectors;
  const float *step_bias = vectors[2].data, *norm = vectors[3].data, *skips = vectors[4].data;
  // Where each part of a row of `x` begins. B serves as the keys, and C as the queries.
  const Size values = width, keys = 2 * width, queries = keys + heads.groups * heads.state_dim;
  const Size steps = values + convolution.channels;

  convolve(machine, convolution, batch, values, vectors.size() > 5 ? vectors[5].data : nullptr);
  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* step = x[row] + steps;
    for (Size head = 0; head < count; ++head)
      step[head] = std::min(std::max(softplus(step[head] + step_bias[head]), heads.min_step),
                            heads.max_step);
  });

  std::vector<float> decays;
  for (float log_decay : std::span(vectors[1].data, count)) decays.push_back(-std::exp(log_decay));
  scan_heads(machine, batch, count, heads.state_dim, convolution.state_floats(),
             [&](const float* token, Size head) {
               const Size group = head * heads.groups / count;
               return ScanStrip{.rule = ScanRule::mamba,
                                .query = token + queries + group * heads.state_dim,
                                .key = token + keys + group * heads.state_dim,
                                .value = token + values + head * heads.head_dim,
                                .decay = &decays[head],
                                .rate = token + steps + head};
             });

  each_row(machine, x.rows, x.columns, [&](Size row) {
    float* y = out[row];
    for (Size head = 0, at = 0; head < count; ++head, at += heads.head_dim)
      kernels.add_scaled(y + at, x[row] + values + at, skips[head], heads.head_dim);
    kernels.gate({Gate::silu}, x[row], y, width, y);
    for (Size at = 0, size = width / heads.groups; at < width; at += size)
      kernels.rms_norm(y + at, norm + at, heads.eps, size, y + at);
  });
}

void recur(Machine& machine, const Pooling& shape, const RecurrentBatch& batch) {
  require(shape.dim > 0 && shape.ratio > 0, "this pooling is not supported");
  const Size width = shape.width(), strips = ceil_div(shape.dim, kStrip);
  check(shape, batch, {shape.ratio * width}, 1);
  const float* bias = batch.vectors.empty() ? nullptr : batch.vectors[0].data;
  each_strip(
      machine, batch.spans, strips, 0, shape.state_floats() / strips, [&](const StripRun& run) {
        auto* means =
            reinterpret_cast<RunningMeans*>(run.state);  // this group's, and then the next's
        const Size first = run.strip * kStrip, channels = std::min(kStrip, shape.dim - first);
        for (Size token = 0; token < run.rows; ++token) {
          const Size row = run.first_row + token, place = (run.position + token) % shape.ratio;
          const auto add = [&](RunningMeans& to, Size column, float* out) {
            const float* values = batch.x[row] + column;
            machine.kernels.pool(to, values, shape.gated ? values + width : nullptr,
                                 bias ? bias + place * width + column : nullptr, channels, out);
          };
          if (place == 0) means[0] = shape.overlap ? std::exchange(means[1], {}) : RunningMeans{};
          add(means[0], width - shape.dim + first, batch.out[row] + first);
          if (shape.overlap) add(means[1], first, nullptr);
        }
      });
}

}  // namespace tightfit
