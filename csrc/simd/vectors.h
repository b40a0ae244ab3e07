// The vector types, once an instruction set has chosen kLanes. Arithmetic, comparisons and `?:`
// come from the compiler; a cast between the types keeps the bits.
#pragma once

#include <cstring>
#include <utility>

#include "../matrix_kernels.h"

// TF_OWN(kernels_) is the name of this instruction set's table, such as kernels_avx2.
#define TF_PASTE(a, b) a##b
#define TF_JOIN(a, b) TF_PASTE(a, b)
#define TF_OWN(prefix) TF_JOIN(prefix, TF_ISA)

#define TF_INLINE inline __attribute__((always_inline))
#define TF_INLINE_LAMBDA __attribute__((always_inline))
#define TF_UNROLL _Pragma("GCC unroll 64")

namespace tightfit {
namespace {

constexpr int kVectorBytes = 4 * kLanes;

using F = float __attribute__((vector_size(kVectorBytes)));
using I = std::int32_t __attribute__((vector_size(kVectorBytes)));
using U = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = Byte __attribute__((vector_size(kVectorBytes)));
using Halves = std::uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one for each lane

struct TwoVectors {
  F first, second;
};

template <class T>
TF_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TF_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Returns the vector whose lanes are value_of(0), value_of(1) and so on.
template <class Vector, class Function>
TF_INLINE Vector vector_of(Function value_of) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) TF_INLINE_LAMBDA {
    return Vector{value_of(Lane)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

TF_INLINE F splat(float value) { return value - F{}; }
TF_INLINE I splat(std::int32_t value) { return value - I{}; }
TF_INLINE F to_float(I value) { return __builtin_convertvector(value, F); }
TF_INLINE I truncated(F value) { return __builtin_convertvector(value, I); }

TF_INLINE I lane_numbers() {
  static constexpr std::int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I>(numbers);
}

}  // namespace
}  // namespace tightfit
