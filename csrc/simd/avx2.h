// The vector layer for AVX2 with FMA and F16C, with AVX-VNNI or without. See portable.h for what
// each function does.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 8;

#include "vectors.h"

namespace tightfit {
namespace {

constexpr int kFloatTileVectors = 2, kFloatTileTokens = 6;
constexpr int kIntegerTileVectors = 2, kIntegerTileTokens = 4;
constexpr int kNibbleTileRows = 1, kNibbleTileTokens = 8;
constexpr bool kUnsignedWeights = true;

TF_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
TF_INLINE F max(F a, F b) { return _mm256_max_ps(a, b); }
TF_INLINE F min(F a, F b) { return _mm256_min_ps(a, b); }
TF_INLINE I nearest(F v) { return (I)_mm256_cvtps_epi32(v); }
TF_INLINE F permute(F v, I index) { return _mm256_permutevar8x32_ps(v, (__m256i)index); }
TF_INLINE I zip_low(I a, I b) { return (I)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
TF_INLINE I zip_high(I a, I b) { return (I)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }

template <class Combine>
TF_INLINE float reduce(F v, Combine combine) {
  __m128 half = combine(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  half = combine(half, _mm_movehl_ps(half, half));
  return combine(half, _mm_movehdup_ps(half))[0];
}
TF_INLINE float sum_lanes(F v) {
  return reduce(v, [](__m128 a, __m128 b) { return a + b; });
}
TF_INLINE float max_lanes(F v) {
  return reduce(v, [](__m128 a, __m128 b) { return _mm_max_ps(a, b); });
}

// Transposes the four 4 x 4 corners, then swaps the two that are off the diagonal.
TF_INLINE void transpose(I (&m)[kLanes]) {
  __m256i corners[kLanes];
  TF_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const auto a = (__m256i)m[i], b = (__m256i)m[i + 1];
    const auto c = (__m256i)m[i + 2], d = (__m256i)m[i + 3];
    const __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    const __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    corners[i] = _mm256_unpacklo_epi64(ab_low, cd_low);
    corners[i + 1] = _mm256_unpackhi_epi64(ab_low, cd_low);
    corners[i + 2] = _mm256_unpacklo_epi64(ab_high, cd_high);
    corners[i + 3] = _mm256_unpackhi_epi64(ab_high, cd_high);
  }
  TF_UNROLL
  for (int i = 0; i < 4; ++i) {
    m[i] = (I)_mm256_permute2x128_si256(corners[i], corners[i + 4], 0x20);
    m[i + 4] = (I)_mm256_permute2x128_si256(corners[i], corners[i + 4], 0x31);
  }
}

TF_INLINE I load_quads(const Byte* const* from, Size offset) {
  return (I)_mm256_set_m128i(load<__m128i>(from[4] + offset), load<__m128i>(from[0] + offset));
}

// Loads that merge as they go beat the gather instruction on most CPUs.
TF_INLINE U gather_words(const Byte* table, const std::uint32_t* index) {
  const auto word = [&](int lane) {
    return _mm_set_ss(load<float>(table + 4 * Size(index[lane])));
  };
  const auto four = [&](int lane) {
    const __m128 two = _mm_insert_ps(word(lane), word(lane + 1), 0x10);
    return _mm_insert_ps(_mm_insert_ps(two, word(lane + 2), 0x20), word(lane + 3), 0x30);
  };
  return (U)_mm256_set_m128(four(4), four(0));
}

TF_INLINE TwoVectors gather_pairs(const Byte* table, const std::uint32_t* index) {
  const auto pair = [&](int lane) { return load<double>(table + 8 * Size(index[lane])); };
  const auto two = [&](int lane) { return (__m128)_mm_set_pd(pair(lane + 1), pair(lane)); };
  const F a = _mm256_set_m128(two(4), two(0)), b = _mm256_set_m128(two(6), two(2));
  return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
}

TF_INLINE U with_signs(U bytes, U signs) {
  return (U)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}

template <class Vector>
TF_INLINE Vector in_register(Vector v) {
  asm("" : "+x"(v));
  return v;
}

TF_INLINE U times(U words, std::uint32_t factor) { return words * in_register(factor - U{}); }

TF_INLINE F load_bf16(const Byte* from) {
  return (F)((U)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
}
TF_INLINE F load_f16(const Byte* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TF_INLINE I load_u8(const Byte* from) { return (I)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }

TF_INLINE TwoVectors load_e4m3(const Byte* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  const __m256i halves = shifted & _mm256_set1_epi16(~0x4000);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

TF_INLINE I look_up(const Byte (&table)[16], I bytes) {
  return (I)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)bytes);
}

TF_INLINE void store_f16(void* to, F v) { store(to, _mm256_cvtps_ph(v, 0)); }

TF_INLINE void store_i8(Byte* to, I v) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

#ifdef __AVXVNNI__
constexpr int kByteZero = 128;  // VNNI multiplies unsigned bytes by signed ones
constexpr bool kNarrowSums = false;

TF_INLINE I dot_bytes(I sums, I w, I x) {
  return (I)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
}
TF_INLINE I open_nibbles(I offset) { return offset; }
TF_INLINE I dot_nibbles(I sums, I w, I x) { return dot_bytes(sums, w, x); }
TF_INLINE I close_nibbles(I sums, I) { return sums; }
#else
constexpr int kByteZero = 0;
constexpr bool kNarrowSums = true;

TF_INLINE I add_pairs(__m256i words) { return (I)_mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

// The multiplier wants one side unsigned, so the weights' signs move to x.
TF_INLINE I dot_bytes(I sums, I w, I x) {
  return sums + add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w),
                                               _mm256_sign_epi8((__m256i)x, (__m256i)w)));
}

// Eight steps of 2 * 15 * 127 fit 16 bits, so a whole group is widened only once.
TF_INLINE I open_nibbles(I) { return I{}; }
TF_INLINE I dot_nibbles(I sums, I w, I x) {
  sums = (I)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
  asm("" : "+x"(sums));  // or the compiler reorders the additions, and spills every product
  return sums;
}
TF_INLINE I close_nibbles(I sums, I offset) { return add_pairs((__m256i)sums) + offset; }
#endif

}  // namespace
}  // namespace tightfit
