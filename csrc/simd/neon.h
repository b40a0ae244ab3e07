// The vector layer for NEON with dot products, with i8mm or without. See portable.h for what each
// function does.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4;

#include "vectors.h"

namespace tightfit {
namespace {

constexpr int kFloatTileVectors = 4, kFloatTileTokens = 6;
#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr int kIntegerTileVectors = 4, kIntegerTileTokens = 4;
#else
constexpr int kIntegerTileVectors = 4, kIntegerTileTokens = 3;
#endif
constexpr int kNibbleTileRows = 2, kNibbleTileTokens = 8;
constexpr int kByteZero = 0;
constexpr bool kUnsignedWeights = false;
constexpr bool kNarrowSums = false;

TF_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
TF_INLINE F max(F a, F b) { return vmaxq_f32(a, b); }
TF_INLINE F min(F a, F b) { return vminq_f32(a, b); }
TF_INLINE float sum_lanes(F v) { return vaddv_f32(vget_low_f32(v) + vget_high_f32(v)); }
TF_INLINE float max_lanes(F v) { return vmaxvq_f32(v); }
TF_INLINE I nearest(F v) { return vcvtnq_s32_f32(v); }

TF_INLINE F permute(F v, I index) {
  return (F)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)((index & 3) * 0x04040404 + 0x03020100));
}

TF_INLINE I zip_low(I a, I b) { return (I)vzip1q_s32((int32x4_t)a, (int32x4_t)b); }
TF_INLINE I zip_high(I a, I b) { return (I)vzip2q_s32((int32x4_t)a, (int32x4_t)b); }

TF_INLINE void transpose(I (&m)[kLanes]) {
  const I a = vzip1q_s32(m[0], m[2]), b = vzip2q_s32(m[0], m[2]);
  const I c = vzip1q_s32(m[1], m[3]), d = vzip2q_s32(m[1], m[3]);
  m[0] = vzip1q_s32(a, c), m[1] = vzip2q_s32(a, c);
  m[2] = vzip1q_s32(b, d), m[3] = vzip2q_s32(b, d);
}

TF_INLINE I load_quads(const Byte* const* from, Size offset) { return load<I>(from[0] + offset); }

TF_INLINE U gather_words(const Byte* table, const std::uint32_t* index) {
  return vector_of<U>([&](int lane) { return load<std::uint32_t>(table + 4 * Size(index[lane])); });
}

TF_INLINE TwoVectors gather_pairs(const Byte* table, const std::uint32_t* index) {
  const auto pair = [&](int lane) { return load<float32x2_t>(table + 8 * Size(index[lane])); };
  const float32x4_t a = vcombine_f32(pair(0), pair(1)), b = vcombine_f32(pair(2), pair(3));
  return {vuzp1q_f32(a, b), vuzp2q_f32(a, b)};
}

TF_INLINE U with_signs(U bytes, U signs) {
  return (U)vbslq_s8(vcltzq_s8((int8x16_t)signs), vnegq_s8((int8x16_t)bytes), (int8x16_t)bytes);
}

template <class Vector>
TF_INLINE Vector in_register(Vector v) {
  return v;
}

TF_INLINE U times(U words, std::uint32_t factor) { return words * factor; }

TF_INLINE F load_bf16(const Byte* from) { return (F)vshll_n_u16(load<uint16x4_t>(from), 16); }
TF_INLINE F load_f16(const Byte* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

TF_INLINE I load_u8(const Byte* from) {
  return (I)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)vdup_n_u32(load<std::uint32_t>(from)))));
}

TF_INLINE TwoVectors load_e4m3(const Byte* from) {
  const auto halves =
      (float16x8_t)vbicq_s16(vshll_n_s8(load<int8x8_t>(from), 7), vdupq_n_s16(0x4000));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

TF_INLINE I look_up(const Byte (&table)[16], I bytes) {
  return (I)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)bytes);
}

TF_INLINE void store_f16(void* to, F v) { store(to, vcvt_f16_f32(v)); }

TF_INLINE void store_i8(Byte* to, I v) {
  const int16x4_t words = vmovn_s32(v);
  store(to, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(words, words)), 0));
}

TF_INLINE I dot_bytes(I sums, I w, I x) { return vdotq_s32(sums, (int8x16_t)w, (int8x16_t)x); }
TF_INLINE I open_nibbles(I offset) { return offset; }
TF_INLINE I dot_nibbles(I sums, I w, I x) { return dot_bytes(sums, w, x); }
TF_INLINE I close_nibbles(I sums, I) { return sums; }

#ifdef __ARM_FEATURE_MATMUL_INT8
#define TF_BYTE_MATRICES
// The lower halves of `a` and `b`, or their upper halves.
TF_INLINE I join_halves(I a, I b, bool upper) {
  return (I)(upper ? vzip2q_s64((int64x2_t)a, (int64x2_t)b)
                   : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

// Each half of `x` and of `w` is eight signed bytes. Adds the dot product of half i of x and half j
// of w to lane 2 * i + j.
TF_INLINE I dot_halves(I sums, I w, I x) { return vmmlaq_s32(sums, (int8x16_t)x, (int8x16_t)w); }
#endif

}  // namespace
}  // namespace tightfit
