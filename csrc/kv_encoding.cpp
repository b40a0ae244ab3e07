#include "kv_encoding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace tightfit {
namespace {

// Stores the nearest float16, and returns its value.
float store_half(Byte* to, float value) {
  const float size = std::min(std::abs(value), 65504.0f);
  const int exponent = std::max(int(std::bit_cast<std::uint32_t>(size) >> 23), 113);
  const float step = std::bit_cast<float>((exponent - 10) << 23);
  const float steps = size / step + 0x1p23f - 0x1p23f;
  const std::uint16_t half = (((exponent - 113) << 10) + int(steps)) | std::signbit(value) << 15;
  std::memcpy(to, &half, sizeof half);
  return std::copysign(steps * step, value);
}

float inverse(float value) { return value > 1e-30f ? 1 / value : 0; }

template <class T>
void transpose(const T* from, Size rows, Size stride, Size columns, T* to) {
  for (Size column = 0; column < columns; ++column)
    for (Size row = 0; row < rows; ++row) to[column * rows + row] = from[row * stride + column];
}

void take_out_mean(float* x, Size dim, Byte* mean) {
  for (Size d = 0; d < dim; ++d, x += kPageTokens) {
    double sums[8] = {};  // which are exact, in any order
    for (Size t = 0; t < kPageTokens; t += 8)
      for (int i = 0; i < 8; ++i) sums[i] += x[t + i];
    const float stored = store_half(mean + 2 * d, float(std::reduce(sums, sums + 8) / kPageTokens));
    for (Size t = 0; t < kPageTokens; ++t) x[t] -= stored;
  }
}

// Quantizes one group of dimensions for each token, and returns an estimate of the squared error.
// `x` and `codes` are [group, 64]. Without `zeros`, the codes' range is symmetric.
double fit_group(const float* x, const Coding& c, Byte* scales, Byte* zeros, std::int32_t* codes) {
  const float top = float((1 << c.bits) - 1), step = float(-double(top) / 255);
  float low[kPageTokens] = {}, high[kPageTokens] = {}, start[kPageTokens], factor[kPageTokens];
  for (const float* line = x; line < x + c.group * kPageTokens; line += kPageTokens)
    for (Size t = 0; t < kPageTokens; ++t)
      low[t] = line[t] < low[t] ? line[t] : low[t], high[t] = line[t] > high[t] ? line[t] : high[t];
  double squares = 0;
  for (Size t = 0; t < kPageTokens; ++t) {
    const float span = zeros ? high[t] - low[t] : 2 * std::max(high[t], -low[t]);
    const float scale = store_half(scales + 2 * t, span / top);
    const float zero = zeros ? -255 * low[t] * inverse(span) + 0x1p23f - 0x1p23f : 127.5f;
    if (zeros) zeros[t] = Byte(zero);
    start[t] = scale * (zero * step) - scale / 2, factor[t] = inverse(scale);
    squares += scale * scale;
  }
  for (Size i = 0; i < c.group * kPageTokens; i += kPageTokens)
    for (Size t = 0; t < kPageTokens; ++t)
      codes[i + t] =
          std::clamp(std::int32_t((x[i + t] - start[t]) * factor[t]), 0, (1 << c.bits) - 1);
  return squares * c.group / 12;
}

void pack(const std::int32_t* codes, Size lines, Size lanes, int bits, std::uint32_t* words) {
  for (Size line = 0; line < lines; ++line, codes += lanes) {
    const Size bit = bits * (bits == 4 ? line / 8 * 8 + line % 4 * 2 + line % 8 / 4 : line);
    std::uint32_t* word = words + bit / 32 * lanes;
    const int shift = bit % 32;
    for (Size lane = 0; lane < lanes; ++lane) word[lane] |= std::uint32_t(codes[lane]) << shift;
    for (Size lane = 0; shift + bits > 32 && lane < lanes; ++lane)
      word[lanes + lane] |= codes[lane] >> (32 - shift);
  }
}

double encode_head(const Kernels& kernels, const Byte* halves, Size dim, bool keys, const Coding& c,
                   Byte* record) {
  const Size size = c.width * kPageTokens, stored = (keys ? dim : padded(dim)) * kPageTokens;
  std::vector<float> x(size);
  std::vector<std::int32_t> codes(size);
  kernels.matrix.dequantize_row({Type::f16, 1, stored, halves}, 0, x.data());
  if (!keys) {
    transpose(std::vector(x).data(), kPageTokens, padded(dim), dim, x.data());
    std::fill(x.begin() + dim * kPageTokens, x.end(), 0.0f);
  }
  if (c.mean >= 0) take_out_mean(x.data(), dim, record + c.mean);
  double error = 0;
  for (Size at = 0, table = 0; at < size; at += c.group * kPageTokens, table += kPageTokens)
    error += fit_group(&x[at], c, record + c.scales + 2 * table,
                       c.zeros < 0 ? nullptr : record + c.zeros + table, &codes[at]);
  if (!keys) transpose(std::vector(codes).data(), c.width, kPageTokens, kPageTokens, codes.data());
  std::vector<std::uint32_t> words(size * c.bits / 32);
  pack(codes.data(), keys ? c.width : kPageTokens, keys ? kPageTokens : c.width, c.bits,
       words.data());
  std::memcpy(record + c.codes, words.data(), 4 * words.size());
  return error;
}

}  // namespace

double encode_evenly(Machine& machine, const Pages& pages, Size page, bool keys,
                     std::span<Byte> records) {
  const Heads& heads = pages.heads;
  const Coding& c = keys ? pages.encoded.keys : pages.encoded.values;
  require(0 <= page && page < std::ssize(pages.entries) &&
              pages.entries[page].pool == &pages.exact && pages.entries[page].records &&
              std::ssize(records) == heads.kv * pages.encoded.record_bytes &&
              (keys || !heads.latent),
          "no such page");
  require(c.bits < 16 && c.scales >= 0 && !c.levels && !c.basis && c.width >= heads.dim,
          "these codes are not even");
  const Byte* halves = pages.entries[page].records + (keys ? 0 : pages.exact.values.codes);
  std::vector<double> errors(heads.kv);
  machine.pool.run(heads.kv, 1, [&](Size begin, Size end) {
    for (Size head = begin; head < end; ++head)
      errors[head] = encode_head(machine.kernels, halves + head * pages.exact.record_bytes,
                                 heads.dim, keys, c, &records[head * pages.encoded.record_bytes]);
  });
  return std::accumulate(errors.begin(), errors.end(), 0.0);
}

}  // namespace tightfit
