// The table from a weight's type to its kernels.
#pragma once

#include "blocks/bit_streams.h"
#include "blocks/grid_quants.h"
#include "blocks/k_quants.h"
#include "blocks/linear_quants.h"
#include "blocks/table_quants.h"
#include "dequantize.h"
#include "matmul_blocks.h"
#include "matmul_decode_floats.h"
#include "matmul_decode_integers.h"
#include "matmul_prefill.h"

namespace tightfit {
namespace {

using Multiply = void (*)(const Matrix& w, Size begin, Size end, const Row* rows, Size count);

// The members do what those of `Kernels` do, for one type.
struct WeightKernels {
  Type type;
  void (*prepare)(const Matrix& w, Phase phase, const float* x, Byte* out);
  Multiply decode, prefill;
  void (*dequantize_row)(const Matrix& w, Size row, float* out);
};

template <Type T>
constexpr WeightKernels floats() {
  return {T, prepare_floats, decode_floats<T>, prefill<FloatPanel<false>>, dequantize_floats<T>};
}

// For codes of 4 or 8 bits with a table of scales. `Like` is the type whose kernels T shares.
template <Type T, Type Like = T>
constexpr WeightKernels integers() {
  return {T, prepare_integers, decode_integers<Like>, prefill<IntegerPanel<Like>>,
          dequantize_integers};
}

template <class Decoder>
constexpr WeightKernels blocks() {
  const auto prepare = [](const Matrix& w, Phase, const float* x, Byte* out) {
    prepare_for_codes(Decoder::kCodes, w.columns, x, out);
  };
  const auto dequantize_row = [](const Matrix& w, Size row, float* out) {
    dequantize_with(unpack_groups<Decoder>, Decoder::kCodes, w, row, out);
  };
  return {Decoder::kType, prepare, multiply_blocks<Decoder>, multiply_blocks<Decoder>,
          dequantize_row};
}

constexpr WeightKernels kWeightKernels[] = {
    floats<Type::f32>(),
    floats<Type::f16>(),
    floats<Type::bf16>(),
    floats<Type::e4m3>(),
    integers<Type::u4>(),
    integers<Type::u8, Type::i8>(),
    integers<Type::i8>(),
    integers<Type::e2m1>(),
    blocks<Affine<Type::u2>>(),
    blocks<Affine<Type::u3>>(),
    blocks<Affine<Type::u5>>(),
    blocks<Affine<Type::u6>>(),
    blocks<E2m1By16>(),
    blocks<Q8_0>(),
    blocks<Q4_0>(),
    blocks<Q4_1>(),
    blocks<Q5_0>(),
    blocks<Q5_1>(),
    blocks<Q2_K>(),
    blocks<Q3_K>(),
    blocks<Q4_K>(),
    blocks<Q5_K>(),
    blocks<Q6_K>(),
    blocks<IQ4_NL>(),
    blocks<IQ4_XS>(),
    blocks<MXFP4>(),
    blocks<NVFP4>(),
    blocks<IQ3_S>(),
    blocks<IQ3_XXS>(),
    blocks<IQ2_S>(),
    blocks<IQ2_XS>(),
    blocks<IQ2_XXS>(),
    blocks<IQ1_S>(),
    blocks<IQ1_M>(),
    blocks<TQ1_0>(),
    blocks<TQ2_0>(),
};
static_assert(in_type_order(kWeightKernels) && std::size(kWeightKernels) == int(Type::e8m0));

void prepare(const Matrix& w, Phase phase, const float* x, Byte* out) {
  kWeightKernels[int(w.type)].prepare(w, phase, x, out);
}

void matmul(const Matrix& w, Phase phase, Size begin, Size end, const Row* rows, Size count) {
  const WeightKernels& kernels = kWeightKernels[int(w.type)];
  (phase == Phase::decode ? kernels.decode : kernels.prefill)(w, begin, end, rows, count);
}

void dequantize_row(const Matrix& w, Size row, float* out) {
  kWeightKernels[int(w.type)].dequantize_row(w, row, out);
}

}  // namespace
}  // namespace tightfit
