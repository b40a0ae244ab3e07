// The vector layer for AVX-512, with VNNI or without. See portable.h for what each function does.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;

#include "vectors.h"

namespace tightfit {
namespace {

constexpr int kFloatTileVectors = 4, kFloatTileTokens = 6;
constexpr int kIntegerTileVectors = 2, kIntegerTileTokens = 6;
constexpr int kNibbleTileRows = 2, kNibbleTileTokens = 8;
constexpr bool kUnsignedWeights = true;

TF_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
TF_INLINE F max(F a, F b) { return _mm512_max_ps(a, b); }
TF_INLINE F min(F a, F b) { return _mm512_min_ps(a, b); }
TF_INLINE float sum_lanes(F v) {
  const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
  const __m128 quarter = _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
  const __m128 pair = quarter + _mm_movehl_ps(quarter, quarter);
  return pair[0] + pair[1];
}
TF_INLINE float max_lanes(F v) { return _mm512_reduce_max_ps(v); }
TF_INLINE I nearest(F v) { return (I)_mm512_cvtps_epi32(v); }
TF_INLINE F permute(F v, I index) { return _mm512_permutexvar_ps((__m512i)index, v); }
TF_INLINE I zip_low(I a, I b) { return (I)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
TF_INLINE I zip_high(I a, I b) { return (I)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }

// Four perfect shuffles of the rows make a transpose.
TF_INLINE void transpose(I (&m)[kLanes]) {
  const I low = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes, high = low + kLanes / 2;
  TF_UNROLL
  for (int round = 0; round < 4; ++round) {
    I next[kLanes];
    TF_UNROLL
    for (int i = 0; i < kLanes; ++i)
      next[i] = (I)_mm512_permutex2var_epi32((__m512i)m[i / 2], (__m512i)(i % 2 ? high : low),
                                             (__m512i)m[i / 2 + kLanes / 2]);
    TF_UNROLL
    for (int i = 0; i < kLanes; ++i) m[i] = next[i];
  }
}

TF_INLINE I load_quads(const Byte* const* from, Size offset) {
  __m512i quads = _mm512_broadcast_i32x4(load<__m128i>(from[0] + offset));
  TF_UNROLL
  for (int quad = 1; quad < 4; ++quad)
    quads =
        _mm512_mask_broadcast_i32x4(quads, 15 << 4 * quad, load<__m128i>(from[4 * quad] + offset));
  return (I)quads;
}

TF_INLINE U gather_words(const Byte* table, const std::uint32_t* index) {
  return (U)_mm512_i32gather_epi32(load<__m512i>(index), table, 4);
}

TF_INLINE TwoVectors gather_pairs(const Byte* table, const std::uint32_t* index) {
  const __m512i a = _mm512_i32gather_epi64(load<__m256i>(index), table, 8);
  const __m512i b = _mm512_i32gather_epi64(load<__m256i>(index + 8), table, 8);
  const I even = 2 * lane_numbers();
  return {(F)_mm512_permutex2var_epi32(a, (__m512i)even, b),
          (F)_mm512_permutex2var_epi32(a, (__m512i)(even + 1), b)};
}

TF_INLINE U with_signs(U bytes, U signs) {
  return (U)_mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)signs), __m512i{},
                                 (__m512i)bytes);
}

template <class Vector>
TF_INLINE Vector in_register(Vector v) {
  asm("" : "+v"(v));
  return v;
}

TF_INLINE U times(U words, std::uint32_t factor) { return words * in_register(factor - U{}); }

TF_INLINE F load_bf16(const Byte* from) {
  return (F)((U)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
}
TF_INLINE F load_f16(const Byte* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TF_INLINE I load_u8(const Byte* from) { return (I)_mm512_cvtepu8_epi32(load<__m128i>(from)); }

TF_INLINE TwoVectors load_e4m3(const Byte* from) {
  const __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(from)), 7);
  const __m512i halves = shifted & _mm512_set1_epi16(~0x4000);
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}

TF_INLINE I look_up(const Byte (&table)[16], I bytes) {
  return (I)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)bytes);
}

TF_INLINE void store_f16(void* to, F v) { store(to, _mm512_cvtps_ph(v, 0)); }
TF_INLINE void store_i8(Byte* to, I v) { store(to, _mm512_cvtepi32_epi8((__m512i)v)); }

#ifdef __AVX512VNNI__
constexpr int kByteZero = 128;  // VNNI multiplies unsigned bytes by signed ones
constexpr bool kNarrowSums = false;

TF_INLINE I dot_bytes(I sums, I w, I x) {
  return (I)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
}
TF_INLINE I open_nibbles(I offset) { return offset; }
TF_INLINE I dot_nibbles(I sums, I w, I x) { return dot_bytes(sums, w, x); }
TF_INLINE I close_nibbles(I sums, I) { return sums; }
#else
// Through 16-bit sums, as in avx2.h.
constexpr int kByteZero = 0;
constexpr bool kNarrowSums = true;

TF_INLINE I add_pairs(__m512i words) { return (I)_mm512_madd_epi16(words, _mm512_set1_epi16(1)); }

TF_INLINE I dot_bytes(I sums, I w, I x) {
  const __m512i signed_x =
      _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)w), __m512i{}, (__m512i)x);
  return sums + add_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), signed_x));
}
TF_INLINE I open_nibbles(I) { return I{}; }
TF_INLINE I dot_nibbles(I sums, I w, I x) {
  sums = (I)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
  asm("" : "+v"(sums));
  return sums;
}
TF_INLINE I close_nibbles(I sums, I offset) { return add_pairs((__m512i)sums) + offset; }
#endif

#ifdef __AVX512BF16__
#define TF_BF16_PAIRS
TF_INLINE void store_bf16(Byte* to, F v) { store(to, _mm512_cvtneps_pbh(v)); }

// Adds to each lane the dot product of its two bfloat16 weights and two bfloat16 inputs.
TF_INLINE F dot_pairs(F sums, I w, I x) { return _mm512_dpbf16_ps(sums, (__m512bh)w, (__m512bh)x); }
#endif

}  // namespace
}  // namespace tightfit
