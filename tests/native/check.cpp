// Checks every kernel against simple loops in double precision, on each instruction set that runs.
// It needs no Python, so it also runs under an emulator. Every buffer is its own allocation of the
// exact size, so that AddressSanitizer sees any access past an end.
#include "check.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "adapter.h"
#include "attention.h"
#include "block_encoding.h"
#include "kv_encoding.h"
#include "linalg.h"
#include "matmul.h"
#include "recurrence.h"
#include "routing.h"

using namespace tightfit;

namespace {

// A random number that every float type holds exactly, appended to `bytes` in one of them.
double push_number(std::vector<Byte>& bytes, Type type) {
  const std::uint32_t sign = between(0, 1), exponent = between(10, 15), fraction = between(0, 127);
  const std::uint32_t single = sign << 31 | (exponent + 112) << 23 | fraction << 16;
  const std::uint32_t half = sign << 15 | exponent << 10 | fraction << 3;
  const std::uint32_t bits = type == Type::f32 ? single : type == Type::f16 ? half : single >> 16;
  for (Size bit = 0; bit < bits_of(type); bit += 8) bytes.push_back(Byte(bits >> bit));
  return (sign ? -1 : 1) * std::ldexp(1 + fraction / 128.0, int(exponent) - 15);
}

// A small float with this many bits of fraction, and this bias in its exponent.
double small_float(int code, int bits, int fraction_bits, int bias) {
  const int magnitude = code & ((1 << (bits - 1)) - 1), exponent = magnitude >> fraction_bits;
  const int whole = magnitude % (1 << fraction_bits) + (exponent ? 1 << fraction_bits : 0);
  return (code == magnitude ? 1 : -1) *
         std::ldexp(whole, std::max(exponent, 1) - bias - fraction_bits);
}

struct Weights {
  std::vector<Byte> data, scales, offsets;
  std::vector<double> values;
  Matrix matrix;

  Weights(Type type, Type scale_type, Size rows, Size columns, Size group, bool biased = false) {
    double scale = 0, bias = 0;
    for (Size i = 0; i < rows * columns; ++i) {
      if (is_float(type)) {
        values.push_back(push_number(data, type));
        continue;
      }
      if (i % columns % group == 0) {
        if (type == Type::e2m1) scales.push_back(Byte(between(120, 130)));
        scale = type == Type::e2m1 ? std::ldexp(1, scales.back() - 127)
                                   : push_number(scales, scale_type);
        if (biased) bias = push_number(offsets, scale_type);
      }
      if (bits_of(type) == 8 || i % 2 == 0) data.push_back(Byte(generator()));
      if (type == Type::e4m3 && data.back() % 128 == 127) --data.back();  // not a NaN
      const int byte = data.back(), code = bits_of(type) == 8 ? byte : byte >> i % 2 * 4 & 15;
      values.push_back(bias + scale * (type == Type::e4m3   ? small_float(code, 8, 3, 7)
                                       : type == Type::e2m1 ? small_float(code, 4, 1, 1)
                                       : type == Type::i8   ? std::int8_t(code)
                                                            : code - (biased ? 0 : zero_of(type))));
    }
    data.shrink_to_fit(), scales.shrink_to_fit(), offsets.shrink_to_fit();
    matrix = {
        type,  rows,         columns, data.data(), type == Type::e2m1 ? Type::e8m0 : scale_type,
        group, scales.data()};
    if (biased) matrix.offset = Offset::bias, matrix.offsets = offsets.data();
  }
};

void multiply(Machine& machine, const Matrix& matrix, std::span<const Phase> phases, View x,
              View y) {
  std::vector<Byte> scratch(x.rows * prepared_bytes(x.columns), 0xff);
  const RowMap map = RowMap::identity(phases);
  const Slice slice{matrix, 0};
  Matmul(machine, map, x, y, scratch).run({{&slice}});
}

void check_matmul(Machine& machine, Type type) {
  const Size group = kGroup * between(1, 4), rows = between(1, 80), tokens = between(1, 20);
  const Size widest = rows < 24 ? 4500 : 1200;  // more than two of decode's strips
  const Size columns =
      traits_of(type).block_columns > 1 ? group * between(1, widest / group) : between(1, widest);
  const Weights w(type, Type(between(0, 2)), rows, columns, group, zero_of(type) && between(0, 1));
  Floats x(tokens, columns), y(tokens, rows), alone(1, rows), expanded(1, columns);
  // Inputs that int8 groups and bfloat16 both hold exactly leave only the error of summing.
  for (Size i = 0; i < tokens * columns; ++i)
    x.values[i] =
        std::ldexp(i % kGroup == 0 ? 127.0f : float(between(-127, 127)), -int(i / kGroup % 3));
  std::vector<Phase> phases(tokens);
  for (Phase& phase : phases) phase = Phase(between(0, 1));
  multiply(machine, w.matrix, phases, x.view, y.view);

  for (Size t = 0; t < tokens; ++t) {
    for (Size n = 0; n < rows; ++n) {
      double sum = 0, size = 0;
      for (Size k = 0; k < columns; ++k) {
        const double term = w.values[n * columns + k] * x.view[t][k];
        sum += term, size += std::abs(term);
      }
      expect(std::abs(y.view[t][n] - sum) <= 1e-5 * size, "a matmul is right");
    }
    multiply(machine, w.matrix, {&phases[t], 1}, {x.view[t], 1, columns, columns}, alone.view);
    expect(!std::memcmp(alone.view[0], y.view[t], 4 * rows), "a token's matmul is the same alone");
  }
  machine.kernels.matrix.dequantize_row(w.matrix, rows - 1, expanded.view[0]);
  expect(std::ranges::equal(expanded.values, std::span(w.values).last(columns)),
         "a row is dequantized");
}

// Random blocks, with the values that the portable kernels decode. The Python tests hold those to
// each format's own library.
struct Blocks {
  std::vector<Byte> data, scales, offsets, grid;
  std::vector<float> values;
  Matrix matrix;

  Blocks(Type type, Size rows, Size columns) : values(rows * columns), matrix{type, rows, columns} {
    const TypeTraits& traits = traits_of(type);
    for (Size i = 0; i < traits.extras.grid_bytes; ++i) grid.push_back(Byte(8 * between(0, 1)));
    if (traits.scaling == Scaling::e4m3_table) matrix.scale_type = Type::e4m3, matrix.group = 16;
    if (traits.scaling == Scaling::float_table)
      matrix.scale_type = Type(between(0, 2)), matrix.group = kGroup;
    for (Size i = 0; traits.scaling != Scaling::in_blocks && i < rows * matrix.groups(); ++i) {
      if (matrix.scale_type == Type::e4m3) {
        scales.push_back(Byte(between(0, 126)));
      } else {
        push_number(scales, matrix.scale_type), push_number(offsets, matrix.scale_type);
      }
    }
    data.resize(rows * matrix.row_bytes());
    for (auto* bytes : {&scales, &offsets, &grid}) bytes->shrink_to_fit();
    matrix.data = data.data(), matrix.scales = scales.data(), matrix.grid = grid.data();
    if (!offsets.empty()) matrix.offset = Offset::bias, matrix.offsets = offsets.data();
    require_valid(matrix);

    // Blocks are drawn again until their scales are finite, and not so large that sums overflow.
    const Kernels& portable = *supported_kernels().back();
    for (Size row = 0; row < rows; ++row) {
      for (bool drawn = false, redrawn = true; redrawn; drawn = true) {
        redrawn = false;
        for (Size k = 0; k < columns; k += traits.block_columns) {
          const auto block = std::span(values).subspan(row * columns + k, traits.block_columns);
          if (drawn &&
              std::ranges::all_of(block, [](float value) { return std::abs(value) < 1e20; }))
            continue;
          const Size start =
              row * matrix.row_bytes() + k / traits.block_columns * traits.block_bytes;
          std::generate_n(&data[start], traits.block_bytes, std::ref(generator));
          redrawn = true;
        }
        portable.matrix.dequantize_row(matrix, row, &values[row * columns]);
      }
    }
  }
};

void check_blocks(Machine& machine, Type type) {
  const Size rows = between(1, 20), tokens = between(2, 8);
  const Size columns = round_up(between(1, 1300), traits_of(type).block_columns);
  const Blocks w(type, rows, columns);
  Floats x(tokens, columns), y(tokens, rows), alone(1, rows), expanded(1, columns);
  // With one outlier in each group, these inputs are exact for the largest codes too.
  for (Size i = 0; i < tokens * columns; ++i) x.values[i] = i % kGroup == 5 ? 127 : between(-7, 7);
  const std::vector<Phase> phases(tokens, Phase::prefill);
  multiply(machine, w.matrix, phases, x.view, y.view);
  for (Size n = 0; n < rows; ++n) {
    const auto values = std::span(w.values).subspan(n * columns, columns);
    machine.kernels.matrix.dequantize_row(w.matrix, n, expanded.view[0]);
    expect(std::ranges::equal(expanded.values, values), "blocks are dequantized");
    for (Size t = 0; t < tokens; ++t) {
      double sum = 0, size = 1e-30;
      for (Size k = 0; k < columns; ++k)
        sum += double(values[k]) * x.view[t][k], size += 8 * std::abs(values[k]);
      expect(std::abs(y.view[t][n] - sum) <= 1e-5 * size, "a matmul on blocks is right");
    }
  }
  multiply(machine, w.matrix, {&phases[0], 1}, {x.view[0], 1, columns, columns}, alone.view);
  expect(!std::memcmp(alone.view[0], y.view[0], 4 * rows),
         "a token's matmul on blocks is the same alone");
}

void check_transposed_matmul(Machine& machine, Type type) {
  const Size heads = between(1, 3), rows = between(1, 40), tokens = between(1, 9);
  const Size columns = traits_of(type).block_columns > 1 ? kGroup * between(1, 4) : between(1, 130);
  const Weights w(type, Type::f32, heads * rows, columns, kGroup);
  Floats x(tokens, heads * rows), y(tokens, heads * columns);
  matmul_by_head(machine, {heads, rows, columns, 0, rows, true}, {w.matrix},
                 RowMap::identity(std::vector(tokens, Phase::prefill)), x.view, y.view, {});
  for (Size t = 0; t < tokens; ++t) {
    for (Size k = 0; k < heads * columns; ++k) {
      double sum = 0, size = 0;
      for (Size n = k / columns * rows; n < (k / columns + 1) * rows; ++n) {
        const double term = w.values[n * columns + k % columns] * x.view[t][n];
        sum += term, size += std::abs(term);
      }
      expect(std::abs(y.view[t][k] - sum) <= 1e-5 * size, "a transposed matmul is right");
    }
  }
}

// Packs random codes one at a time, by the layout's own description, and has them unpacked.
void check_unpacking(Machine& machine, Packing packing) {
  const bool floats = packing == Packing::columns, by_input = packing >= Packing::columns;
  const bool orders = (packing == Packing::rows || packing == Packing::gptq) && between(0, 2);
  const Type type = floats ? Type::bf16 : orders && between(0, 1) ? Type::u8 : Type::u4;
  const Size rows = 8 * between(1, 20), columns = 128 * between(1, 3), bits = bits_of(type);
  const Size codes = 32 / bits, group = 128, groups = columns / group;
  const auto put = [&](std::vector<Byte>& to, Size index, int code) {
    for (Size bit = 0; bit < bits; ++bit)
      to[(index * bits + bit) / 8] |= (code >> bit & 1) << (index * bits + bit) % 8;
  };
  const auto along_outputs = [&](Size line, Size n) {
    return line * rows + (packing == Packing::awq ? n / 8 * 8 + n % 8 / 2 + n % 2 * 4 : n);
  };
  std::vector<std::int32_t> group_of(columns), spare(columns + rows * groups);
  for (Size k = 0; k < columns; ++k) group_of[k] = std::int32_t(k / group);
  if (orders) std::ranges::shuffle(group_of, generator);
  std::vector<Byte> data(rows * columns * bits / 8), zeros(rows * groups * bits / 8),
      repack_buffer(data.size());
  std::vector<float> scales(rows * groups), values(rows * columns), back(columns);
  for (Size n = 0; n < rows; ++n) {
    std::vector<int> zero(groups, 8);
    for (Size g = 0; g < groups && !floats; ++g) {
      scales[by_input ? g * rows + n : n * groups + g] = n + g + 1;
      if (packing == Packing::split) continue;
      zero[g] = int(between(0, (1 << bits) - 1));
      put(zeros, by_input ? along_outputs(g, n) : (n / codes * groups + g) * codes + n % codes,
          zero[g]);
    }
    for (Size k = 0; k < columns; ++k) {
      const int code = int(floats ? between(0x3000, 0x4000) : between(0, (1 << bits) - 1));
      put(data,
          packing == Packing::rows    ? n * columns + k
          : packing == Packing::split ? n * columns + k / 128 * 128 + k % 64 * 2 + k % 128 / 64
          : packing == Packing::gptq  ? (k / codes * rows + n) * codes + k % codes
                                      : along_outputs(k, n),
          code);
      values[n * columns + k] = floats ? std::bit_cast<float>(code << 16)
                                       : (code - zero[group_of[k]]) * (n + group_of[k] + 1);
    }
  }
  Slice slice{{type, rows, columns, data.data(), Type::f32, group,
               floats ? nullptr : (Byte*)scales.data()}};
  slice.packed = {packing, floats || packing == Packing::split ? nullptr : zeros.data(), 0,
                  orders ? (Byte*)group_of.data() : nullptr, (Byte*)spare.data()};
  unpack(machine, slice, repack_buffer);
  for (Size n = 0; n < rows; ++n) {
    machine.kernels.matrix.dequantize_row(slice.matrix, n, back.data());
    expect(std::ranges::equal(back, std::span(values).subspan(n * columns, columns)),
           "a row is unpacked");
  }
}

// One head. A convolution that looks only at the token before makes the past matter.
void check_delta_net(Machine& machine) {
  const Size dk = between(2, 30), dv = between(2, 70), tokens = between(2, 12);
  const DeltaHeads heads{1, 1, dk, dv, 2, 0.1f};
  const Size channels = heads.convolution().channels, width = channels + dv + 2;
  Floats x(tokens, width), out(tokens, dv), taps(1, 2 * channels), one(1, 1), norm(1, dv);
  const std::vector<double> given(x.values.begin(), x.values.end());
  std::vector<float> kept(heads.state_floats(), NAN);
  const View vectors[] = {taps.view, one.view, one.view, norm.view};
  for (const StateSpan part : {StateSpan{1, 0, kept.data()}, StateSpan{tokens - 1, 1, kept.data()}})
    recur(machine, heads,
          {{x.view[part.position], part.rows, width, width},
           vectors,
           {&part, 1},
           {out.view[part.position], part.rows, dv, dv}});

  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  std::vector<double> state(dk * dv), in(channels), answer(dv);
  for (Size t = 0; t < tokens; ++t) {
    const double* token = &given[t * width];
    double lengths[2] = {1e-6, 1e-6}, squares = 0;
    for (Size c = 0; c < channels; ++c) {
      const double sum =
          token[c] * taps.values[2 * c + 1] + (t ? token[c - width] * taps.values[2 * c] : 0);
      in[c] = sum * sigmoid(sum);
      if (c < 2 * dk) lengths[c / dk] += in[c] * in[c];
    }
    for (Size c = 0; c < 2 * dk; ++c) in[c] /= std::sqrt(lengths[c / dk] * (c < dk ? dk : 1));
    const double decay =
        std::pow(sigmoid(-token[width - 1] - one.values[0]), std::exp(one.values[0]));
    for (Size v = 0; v < dv; ++v) {
      double *column = &state[v * dk], change = in[2 * dk + v];
      for (Size d = 0; d < dk; ++d) change -= (column[d] *= decay) * in[dk + d];
      answer[v] = 0;
      for (Size d = 0; d < dk; ++d)
        answer[v] += (column[d] += in[dk + d] * change * sigmoid(token[width - 2])) * in[d];
      squares += answer[v] * answer[v] / dv;
    }
    for (Size v = 0; v < dv; ++v) {
      const double z = token[channels + v],
                   normed = answer[v] / std::sqrt(squares + 0.1) * norm.values[v];
      expect(std::abs(out.view[t][v] - normed * z * sigmoid(z)) < 1e-4, "the delta rule is right");
    }
  }
}

// A Hessian is summed and factored, and then guides the rounding of a matrix.
void check_rounding(Machine& machine, bool feedback) {
  const Grid grid{int(4 * between(1, 2)), kGroup * between(1, 2), Offset(between(0, 2)),
                  Type(between(0, 2))};
  const Size groups = between(1, 3), columns = grid.group * groups, rows = between(1, 70);
  Floats x(between(1, 20), columns), h(columns, columns), w(rows, columns);
  Floats scales(rows, groups), offsets(rows, groups);
  for (Size i = 0; i < columns * columns; ++i) h.values[i] = i % (columns + 1) ? 0 : 50;
  add_matmul(machine, h.view, x.view, x.view, 1, true, true);
  const Size i = between(0, columns - 2), j = between(i + 1, columns - 1);
  expect(factor(machine, h.view), "a definite matrix is factored");
  double entry = h.view[i][i] * h.view[i][j];
  for (Size k = 0; k < i; ++k) entry += h.view[k][i] * h.view[k][k] * h.view[k][j];
  for (Size t = 0; t < x.view.rows; ++t) entry -= x.view[t][i] * x.view[t][j];
  expect(std::abs(entry) < 1e-3, "the factors give the Hessian");

  const std::vector<float> given = w.values, clips{1, 0.9f};
  std::vector<std::int32_t> order(columns);
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<Byte> codes(rows * columns);
  const auto round = [&] {
    return round_weights(machine, grid, clips, w.view, feedback ? &h.view : nullptr, order, codes,
                         scales.view, offsets.view);
  };
  expect(round(), "finite weights are accepted");
  double squares = 0;
  for (Size k = 0; k < rows * columns; ++k) {
    const int code = std::int8_t(codes[k]) + (1 << (grid.bits - 1));
    const double error =
        given[k] - code * scales.values[k / grid.group] - offsets.values[k / grid.group];
    expect(std::abs(error - w.values[k]) < 1e-5, "the errors are those of the codes");
    squares += error * error / (rows * columns);
  }
  expect(std::sqrt(squares) < (grid.bits == 4 ? 0.16 : 0.012), "rounding stays close");
  w.values[between(0, rows * columns - 1)] = NAN;
  expect(!round(), "a NaN is refused");
}

// Each kind of codebook encodes a matrix, with feedback. The grid is every
// combination of the magnitudes 1 and 3.
void check_block_encoding(Machine& machine, Codebook codebook, Size width) {
  const Size rows = between(1, 20), columns = kMaxBlock * between(1, 2), entries = 1 << width;
  std::vector<std::uint32_t> lists(4 * entries);
  for (Size entry = 0; entry < entries; ++entry) {
    std::uint32_t word = entry << 16;
    for (Size i = 0; i < width; ++i) word |= (1 + (entry >> (width - 1 - i) & 1)) << 16 / width * i;
    std::fill_n(&lists[4 * entry], 4, word);
  }
  const GridIndex grid{width, width == 8, 2, 2, lists.data(), 4, {0, 1, 3}};
  const BlockCode types[] = {{kMaxBlock, 32, Codebook::integers, 0, 15, true, 0, 63, 1, 0},
                             {32, 32, Codebook::iq4, -127, 113, false, 0, 0, 1, 0},
                             {kMaxBlock, 16, Codebook::grid, -3, 3, false, 0, 15, 1, 0.5f}};
  const BlockCode& code = types[int(codebook)];
  const EncodingSearch search{{{Trial::covering, 0.9f}, {Trial::best, 1, 1, 0.1f}}, {{1, 1}}, 4};

  Floats h(columns, columns), w(rows, columns);
  for (Size i = 0; i < columns * columns; ++i) h.values[i] = i % (columns + 1) == 0;
  std::vector<std::int32_t> order(columns);
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<std::uint16_t> codes(rows * columns);
  std::vector<float> multipliers(2 * codes.size() / code.group),
      scales(2 * codes.size() / code.block);
  const auto encode = [&] {
    return encode_blocks(machine, code, codebook == Codebook::grid ? &grid : nullptr, search,
                         w.view, &h.view, order, {codes, multipliers, scales});
  };
  expect(encode(), "finite weights are encoded");
  const double squares =
      std::inner_product(w.values.begin(), w.values.end(), w.values.begin(), 0.0);
  expect(squares / codes.size() < (codebook == Codebook::grid ? 0.25 : 0.012), "blocks stay close");
  std::ranges::fill(std::span(w.view[0], columns), 3e38f);
  expect(encode() && std::isfinite(w.values[0]), "huge weights are encoded");
  w.values.back() = NAN;
  expect(!encode(), "a NaN is not encoded");
}

void check_adapter(Machine& machine) {
  const Size rank = between(1, 20), rows = between(1, 70), columns = between(1, 200);
  const Weights a(Type(between(0, 2)), Type::f32, rank, columns, 1);
  const Weights b(Type(between(0, 2)), Type::f32, rows, rank, 1);
  Floats x(1, columns), y(1, rows);
  const std::vector<float> before = y.values;
  const Row row{reinterpret_cast<const Byte*>(x.view[0]), y.view[0]};
  apply_adapter(machine.kernels, {a.matrix, b.matrix, 0.5f}, Phase::decode, {&row, 1});
  for (Size n = 0; n < rows; ++n) {
    double sum = before[n], size = 1;
    for (Size k = 0; k < rank * columns; ++k) {
      const double term = b.values[n * rank + k / columns] * a.values[k] * x.values[k % columns];
      sum += term / 2, size += std::abs(term);
    }
    expect(std::abs(y.values[n] - sum) <= 1e-5 * size, "an adapter's term is right");
  }
}

void check_attention(Machine& machine) {
  const Size kv = between(1, 2), queries = kv * between(1, 5), pairs = between(1, 40);
  const Size latent = between(0, 1) * between(1, 70), dim = latent + 2 * pairs;
  const Size tokens = between(2, 380), split = between(1, tokens - 1),
             window = between(0, 1) * between(1, 300);
  const Heads heads{queries, kv,         dim,   0.2f,  window, std::vector<float>(pairs, 0.25f),
                    1,       latent > 0, false, latent};
  const Size width = heads.inputs(), values = heads.value_dim();
  Floats qkv(tokens, width), out(tokens, heads.outputs()), sinks(1, queries);
  std::vector<double> rotated(qkv.values.begin(), qkv.values.end());
  for (Size t = 0; t < tokens; ++t) {
    for (Size i = 0; i < (queries + kv) * pairs; ++i) {
      double* at = &rotated[t * width + i / pairs * dim + latent + i % pairs * (latent ? 2 : 1)];
      const Size other = latent ? 1 : pairs;
      const double a = at[0], b = at[other], cos = std::cos(0.25 * t), sin = std::sin(0.25 * t);
      at[0] = a * cos - b * sin, at[other] = b * cos + a * sin;
    }
  }
  const Size record = 2 * kPageTokens * (dim + (latent ? 0 : padded(dim)));
  std::vector<Byte> records(6 * kv * record, 0xff);  // NaNs
  const PagePool pool{records.data(), 6, record, {16, dim, dim, 1, 0}, {16, padded(dim), 16, 1, 0}};
  const Pages::TableEntry table[] = {{0, 2, 0},  {0, 0, 7},  {0, 1, 64},
                                     {0, 5, 64}, {0, 3, 64}, {0, 4, 70}};
  const Pages pages(heads, pool, pool, table);
  const float* sink_scores = window ? sinks.view[0] : nullptr;
  Floats again(tokens, width), in_ranges(tokens, heads.outputs());
  for (Size t = 0; t < tokens; ++t) std::copy_n(qkv.view[t], width, again.view[t]);
  const Phase phase = between(0, 2) ? Phase::decode : Phase::prefill;
  const Span span{&pages, split, tokens - split, split, phase};
  for (const Span each : {Span{&pages, 0, split, 0}, span})
    attention(machine, {qkv.view, out.view, sink_scores}, {&each, 1});

  // The second span again, a page at a time. Those that it does not write come through a window.
  Floats carried(span.rows,
                 queries * (phase == Phase::decode ? 2 * kCarriedFloats + values : kCarriedFloats));
  for (Size page = heads.first_seen(split) / kPageTokens; page * kPageTokens < tokens; ++page) {
    std::vector<Byte> spilled(pages.entries[page].records,
                              pages.entries[page].records + kv * record);
    const std::int64_t offset = page < split / kPageTokens ? 0 : -1;
    attention_in_range(machine, {again.view, in_ranges.view, sink_scores}, {&span, 1},
                       {page, {&offset, 1}, spilled, carried.view});
  }
  for (Size t = split; t < tokens; ++t)
    expect(std::equal(out.view[t], out.view[t] + heads.outputs(), in_ranges.view[t]),
           "attention in ranges gives the same bits");

  for (Size t = 0; t < tokens; t += 23) {
    for (Size head = 0; head < queries; ++head) {
      std::vector<double> weighted(values);
      double total = window ? std::exp(sinks.values[head]) : 0;
      for (Size s = heads.window ? std::max<Size>(0, t + 1 - heads.window) : 0; s <= t; ++s) {
        const double* key = &rotated[s * width + (queries + head * kv / queries) * dim];
        double score = 0;
        for (Size d = 0; d < dim; ++d) score += rotated[t * width + head * dim + d] * key[d];
        const double weight = std::exp(score * heads.scale);
        total += weight;
        for (Size d = 0; d < values; ++d) weighted[d] += weight * key[(latent ? 0 : kv * dim) + d];
      }
      for (Size d = 0; d < values; ++d)
        expect(std::abs(out.view[t][head * values + d] - weighted[d] / total) < 6e-3,
               "attention is right");
    }
  }
}

// An encoded page of random codes, and then an exact one, whose keys are far too unlike any query.
void check_codes(Machine& machine, int bits) {
  const Size dim = between(2, 70), width = round_up(dim, 32), groups = width / 32;
  const Size tokens = between(1, 2) == 1 ? 1 : between(2, 9);
  const bool own_levels = bits <= 4 && between(0, 1);
  std::vector<Byte> record;
  std::vector<double> numbers[2];  // [64, width]
  Coding codings[2];
  for (int half = 0; half < 2; ++half) {
    Coding& c = codings[half] = {bits, width, 32, 1, 0};
    std::vector<double> levels, scales;
    (own_levels ? c.own_levels : c.scales) = std::ssize(record);
    for (Size i = 0; i < groups * (own_levels ? 1 << bits : kPageTokens); ++i)
      (own_levels ? levels : scales).push_back(push_number(record, Type::f16));
    c.codes = std::ssize(record);
    record.resize(c.codes + width * kPageTokens * bits / 8);
    for (Size i = 0; i < kPageTokens * width; ++i) {
      const Size token = i / width, d = i % width, code = between(0, (1 << bits) - 1);
      const Size line = half ? token : d, lane = half ? d : token,
                 lanes = half ? width : kPageTokens;
      for (Size bit = 0,
                at = (bits == 4 ? line / 8 * 8 + line % 4 * 2 + line % 8 / 4 : line) * bits;
           bit < bits; ++bit, ++at)
        record[c.codes + 4 * (at / 32 * lanes + lane) + at % 32 / 8] |= (code >> bit & 1) << at % 8;
      numbers[half].push_back(own_levels ? levels[(d / 32 << bits) + code]
                                         : (code - ((1 << bits) - 1) / 2.0) *
                                               scales[d / 32 * kPageTokens + token]);
    }
  }
  record.shrink_to_fit();
  const Heads heads{1, 1, dim, 0.5f / (1 << bits), 0, {}, 1};
  std::vector<Byte> exact(2 * kPageTokens * (dim + padded(dim)), 0xff);
  const Pages::TableEntry table[] = {{1, 0, 0}, {0, 0, 0}};
  const Pages pages(heads, {exact.data(), 1, std::ssize(exact)},
                    {record.data(), 1, std::ssize(record), codings[0], codings[1]}, table);
  Floats qkv(tokens, 3 * dim), out(tokens, dim);
  for (Size t = 0; t < tokens; ++t) qkv.view[t][0] = 1, qkv.view[t][dim] = -60000;
  const Span span{&pages, 0, tokens, kPageTokens, Phase(between(0, 1))};
  attention(machine, {qkv.view, out.view, nullptr}, {&span, 1});
  for (Size t = 0; t < tokens; ++t) {
    std::vector<double> weighted(dim);
    double total = 0;
    for (Size s = 0; s < kPageTokens; ++s) {
      double score = 0;
      for (Size d = 0; d < dim; ++d) score += qkv.view[t][d] * numbers[0][s * width + d];
      total += std::exp(score * heads.scale);
      for (Size d = 0; d < dim; ++d)
        weighted[d] += std::exp(score * heads.scale) * numbers[1][s * width + d];
    }
    for (Size d = 0; d < dim; ++d)
      expect(std::abs(out.view[t][d] - weighted[d] / total) <
                 (span.phase == Phase::decode ? 1e-4 : 1e-5) * (1 << bits),
             "attention on codes is right");
  }
}

// Tokens that are all alike come back as they were, through the mean and the top or bottom code.
void check_encoding(Machine& machine, int bits) {
  const Size dim = between(1, 70), width = round_up(dim, 32), table = width / 32 * kPageTokens;
  const Size half = 3 * table + 8 * width * bits, mean = 2 * padded(dim), bytes = mean + 2 * half;
  const auto coding = [&](Size at, Size own_mean) {
    return Coding{bits, width, 32, 1, at + 3 * table, own_mean, -1, -1, at, at + 2 * table};
  };
  const Heads heads{1, 1, dim, 1, 0, {}, 1};
  std::vector<Byte> exact(2 * kPageTokens * (dim + padded(dim))), record(bytes);
  const PagePool exact_pool{exact.data(), 1, std::ssize(exact)};
  const PagePool encoded{record.data(), 1, bytes, coding(mean, 0), coding(mean + half, -1)};
  const Pages::TableEntry before[] = {{0, 0, 0}}, after[] = {{1, 0, 0}, {0, 0, 0}};
  const Pages first(heads, exact_pool, encoded, before), second(heads, exact_pool, encoded, after);
  Floats qkv(kPageTokens, 3 * dim), out(kPageTokens, dim);
  for (Size t = 0; t < kPageTokens; ++t) std::fill_n(qkv.view[t] + dim, 2 * dim, -0.75f);
  for (const Span span : {Span{&first, 0, kPageTokens, 0}, Span{&second, 0, 1, kPageTokens}}) {
    attention(machine, {qkv.view, out.view, nullptr}, {&span, 1});
    for (bool keys : {true, false}) encode_evenly(machine, first, 0, keys, record);
  }
  for (Size d = 0; d < dim; ++d) expect(std::abs(out.values[d] + 0.75) < 1e-3, "a page is encoded");
}

void check_rowwise(Machine& machine) {
  const Size size = between(1, 100);
  Floats x(1, size), other(1, size), out(1, size);
  x.values[0] *= 60;
  double squares = 0;
  for (float value : x.values) squares += double(value) * value / size;
  const auto expect_each = [&](const char* what, auto wanted) {
    for (Size i = 0; i < size; ++i) {
      const double right = wanted(double(x.values[i]), double(other.values[i]));
      expect(std::abs(out.values[i] - right) <= 2e-6 * (1 + std::abs(right)), what);
    }
    std::ranges::copy(x.values, out.view[0]);
  };
  machine.kernels.rms_norm(x.view[0], other.view[0], 0.1f, size, out.view[0]);
  expect_each("rms_norm", [&](double a, double b) { return a * b / std::sqrt(squares + 0.1); });
  const auto gate = [&](Gate how) {
    machine.kernels.gate(how, x.view[0], other.view[0], size, out.view[0]);
  };
  gate({Gate::silu});
  expect_each("silu", [](double a, double b) { return a * b / (1 + std::exp(-a)); });
  gate({Gate::sigmoid});
  expect_each("sigmoid", [](double a, double b) { return b / (1 + std::exp(-a)); });
  gate({Gate::gelu});
  expect_each("gelu", [](double a, double b) {
    return a * b / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (a + 0.044715 * a * a * a)));
  });
  gate({Gate::clamped, 2, 1});
  expect_each("clamped", [](double a, double b) {
    return (std::clamp(b, -1.0, 1.0) + 1) * std::min(a, 1.0) /
           (1 + std::exp(-2 * std::min(a, 1.0)));
  });
  machine.kernels.add_scaled(out.view[0], other.view[0], 0.5f, size);
  expect_each("add_scaled", [](double a, double b) { return a + b / 2; });
}

// Each expert hands back its input, so the renormalized sum must too.
void check_routing(Machine& machine) {
  const Size tokens = between(1, 40), experts = between(1, 12), top = between(1, experts);
  Floats logits(tokens, experts), x(tokens, 9), choices(tokens * top, 9), out(tokens, 9);
  const Routing routing({top, true, Scoring(between(0, 2))}, {logits.view},
                        std::vector(tokens, Phase::prefill));
  for (const auto& [expert, load] : routing.loads()) {
    const auto [gather, scatter] = routing.wave({expert});
    for (Size row = 0; row < load; ++row)
      std::copy_n(x.view[gather.entries[row].source], 9, choices.view[scatter.entries[row].target]);
  }
  routing.combine(machine, choices.view, out.view);
  for (Size i = 0; i < tokens * 9; ++i)
    expect(std::abs(out.values[i] - x.values[i]) < 1e-5, "routing");
}

}  // namespace

int main() {
  for (const Kernels* kernels : supported_kernels()) {
    Machine machine(*kernels, 3);
    checks = 0;
    for (int round = 0; round < 12; ++round) {
      for (Type type : {Type::f32, Type::f16, Type::bf16, Type::e4m3, Type::u4, Type::u8, Type::i8,
                        Type::e2m1}) {
        check_matmul(machine, type);
        check_transposed_matmul(machine, type);
      }
      for (Type type = Type::u2; round < 4 && type < Type::e8m0; type = Type(int(type) + 1))
        check_blocks(machine, type);
      for (Packing packing :
           {Packing::rows, Packing::split, Packing::columns, Packing::gptq, Packing::awq})
        check_unpacking(machine, packing);
      check_rounding(machine, round % 2);
      check_adapter(machine);
      check_delta_net(machine);
      check_attention(machine);
      for (int bits : {2, 3, 4, 8}) check_codes(machine, bits), check_encoding(machine, bits);
      check_rowwise(machine);
      check_routing(machine);
      compare_with_portable(machine, round);
    }
    check_block_encoding(machine, Codebook::integers, 4);
    check_block_encoding(machine, Codebook::iq4, 4);
    for (Size width : {4, 8}) check_block_encoding(machine, Codebook::grid, width);
    std::printf("%s: %d checks, %d failures so far\n", kernels->name, checks, failures);
  }
  return failures != 0;
}
