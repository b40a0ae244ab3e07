#include "streams.h"

#include <algorithm>

#include "scalar_math.h"

namespace tightfit {
namespace {

// Returns the number of streams in `x`, if each is `width` wide.
Size count_streams(View x, Size rows, Size width) {
  require(x.rows == rows && width > 0 && x.columns % width == 0 && x.columns / width <= kMaxStreams,
          "the streams do not fit");
  return x.columns / width;
}

void check_weights(std::optional<View> weights, Size rows, Size columns) {
  require(!weights || (weights->rows == rows && weights->columns == columns),
          "the weights do not fit the streams");
}

// Divides each line of a square matrix by its sum. The lines are rows or columns, by the strides.
void normalize(float* matrix, Size size, Size line_stride, Size step, float eps) {
  for (float* line = matrix; line < matrix + size * line_stride; line += line_stride) {
    float total = 0;
    for (Size i = 0; i < size; ++i) total += line[i * step];
    for (Size i = 0; i < size; ++i) line[i * step] /= total + eps;
  }
}

void sinkhorn(float* matrix, Size size, Size iterations, float eps) {
  for (Size row = 0; row < size; ++row) softmax_in_place({matrix + row * size, std::size_t(size)});
  for (float& value : std::span(matrix, size * size)) value += eps;
  normalize(matrix, size, 1, size, eps);
  for (Size iteration = 1; iteration < iterations; ++iteration) {
    normalize(matrix, size, size, 1, eps);
    normalize(matrix, size, 1, size, eps);
  }
}

}  // namespace

void sum_streams(Machine& machine, View x, std::optional<View> weights, float scale, View out) {
  const Size width = out.columns, streams = count_streams(x, out.rows, width);
  check_weights(weights, x.rows, streams);
  each_row(machine, x.rows, x.columns, [&](Size row) {
    std::fill_n(out[row], width, 0.0f);
    for (Size s = 0; s < streams; ++s)
      machine.kernels.add_scaled(out[row], x[row] + s * width,
                                 weights ? scale * (*weights)[row][s] : scale, width);
  });
}

void dot_streams(Machine& machine, View a, View b, float scale, View out) {
  require(out.rows == a.rows && b.rows == a.rows && b.columns == a.columns && out.columns > 0 &&
              a.columns % out.columns == 0,
          "the streams do not fit");
  const Size width = a.columns / out.columns;
  each_row(machine, a.rows, a.columns, [&](Size row) {
    for (Size s = 0; s < out.columns; ++s)
      out[row][s] = scale * machine.kernels.dot(a[row] + s * width, b[row] + s * width, width);
  });
}

void add_to_streams(Machine& machine, View y, View x, View weights, std::optional<View> mixing) {
  const Size width = x.columns, streams = count_streams(y, x.rows, width);
  check_weights(weights, y.rows, streams);
  check_weights(mixing, y.rows, streams * streams);
  const Kernels& kernels = machine.kernels;
  each_row(machine, y.rows, y.columns, [&](Size row) {
    constexpr Size kRun = 256;
    for (Size first = 0; mixing && first < width; first += kRun) {
      const Size count = std::min(kRun, width - first);
      float before[kMaxStreams][kRun];
      for (Size r = 0; r < streams; ++r) std::copy_n(y[row] + r * width + first, count, before[r]);
      for (Size s = 0; s < streams; ++s) {
        float* mixed = y[row] + s * width + first;
        std::fill_n(mixed, count, 0.0f);
        for (Size r = 0; r < streams; ++r)
          kernels.add_scaled(mixed, before[r], (*mixing)[row][r * streams + s], count);
      }
    }
    for (Size s = 0; s < streams; ++s)
      kernels.add_scaled(y[row] + s * width, x[row], weights[row][s], width);
  });
}

void hyper_weights(Machine& machine, View x, View base, View scales, Size streams, Size iterations,
                   float eps) {
  const bool whole = x.columns != streams;
  require(streams > 0 && (!whole || x.columns == (2 + streams) * streams) &&
              base.columns == x.columns && scales.columns == (whole ? 3 : 1),
          "the weights do not fit the streams");
  each_row(machine, x.rows, 16 * iterations * x.columns, [&](Size row) {
    float* values = x[row];
    for (Size i = 0; i < x.columns; ++i) {
      const Size part = std::min<Size>(2, i / streams);
      values[i] = values[i] * scales.data[part] + base.data[i];
      if (part == 0) values[i] = sigmoid(values[i]) + eps;
      if (part == 1) values[i] = 2 * sigmoid(values[i]);
    }
    if (whole) sinkhorn(values + 2 * streams, streams, iterations, eps);
  });
}

}  // namespace tightfit
