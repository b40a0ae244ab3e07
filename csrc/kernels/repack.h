// The repacking passes, which move codes between layouts without decoding them. A word is 32 bits,
// filled from the low end.
#pragma once

#include "load_weights.h"

namespace tightfit {
namespace {

TF_INLINE void store_words(Byte* to, I words, Size count) {
  store_first(reinterpret_cast<float*>(to), (F)words, count);
}

void transpose_words(const RepackBuffers& words, Size begin, Size end) {
  const auto [from, to, lines, width, bits, order] = words;
  const Byte* limit = from + 4 * lines * width;
  for (Size column = 0; column < width; column += kLanes) {
    for (Size line = begin; line < end; line += kLanes) {
      I m[kLanes];
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i)
        m[i] = load_words(from + 4 * (lesser(line + i, end - 1) * width + column), limit);
      transpose(m);
      TF_UNROLL
      for (int i = 0; i < kLanes; ++i)
        if (column + i < width)
          store_words(to + 4 * ((column + i) * lines + line), m[i], end - line);
    }
  }
}

void join_halves(const Byte* __restrict from, Byte* __restrict to, Size width) {
  for (Size n = 0; n < width; ++n) {
    const std::uint32_t high = load<std::uint16_t>(from + 2 * (width + n));
    store(to + 4 * n, load<std::uint16_t>(from + 2 * n) | high << 16);
  }
}

// Each word of eight rows is a square of nibbles, transposed by swapping ever smaller corners.
void join_nibbles(const Byte* from, Byte* to, Size width) {
  constexpr int kColumns[] = {0, 2, 4, 6, 1, 3, 5, 7};
  const Size row_words = width / 8;
  for (Size j = 0; j < row_words; j += kLanes) {
    U square[8];
    TF_UNROLL
    for (int i = 0; i < 8; ++i)
      square[i] = (U)load_words(from + 4 * (i * row_words + j), from + 4 * width);
    TF_UNROLL
    for (int side = 4; side; side /= 2) {
      const std::uint32_t low = side == 4 ? 0x0000ffff : side == 2 ? 0x00ff00ff : 0x0f0f0f0f;
      TF_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (i & side) continue;
        const U change = (square[i] >> 4 * side ^ square[i + side]) & low;
        square[i] ^= change << 4 * side, square[i + side] ^= change;
      }
    }
    // A lane's eight words are neighbours in the result.
    constexpr int kTaken = kLanes < 8 ? kLanes : 8;
    TF_UNROLL
    for (int first = 0; first < 8; first += kTaken) {
      I m[kLanes] = {};
      TF_UNROLL
      for (int i = 0; i < 8; ++i)
        if (kColumns[i] / kTaken == first / kTaken) m[kColumns[i] - first] = (I)square[i];
      transpose(m);
      TF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        if (j + lane < row_words)
          std::memcpy(to + 4 * (8 * (j + lane) + first), &m[lane], 4 * kTaken);
    }
  }
}

template <int Bits>
void reorder(const RepackBuffers& words, Size line) {
  constexpr int kCodes = 32 / Bits;
  const Byte *sources[kCodes], *limit = words.from + 4 * words.lines * words.width;
  int shifts[kCodes];
  for (int i = 0; i < kCodes; ++i) {
    const Size input = words.order[line * kCodes + i];
    sources[i] = words.from + 4 * (input / kCodes) * words.width, shifts[i] = input % kCodes * Bits;
  }
  for (Size n = 0; n < words.width; n += kLanes) {
    U word{};
    TF_UNROLL
    for (int i = 0; i < kCodes; ++i)
      word |= ((U)load_words(sources[i] + 4 * n, limit) >> shifts[i] & ((1 << Bits) - 1))
              << i * Bits;
    store_words(words.to + 4 * (line * words.width + n), (I)word, words.width - n);
  }
}

void unsplit(const Byte* __restrict from, Byte* __restrict to, Size bytes) {
  for (Size first = 0; first < bytes; first += 64) {
    for (Size j = 0; j < 32; ++j) {
      const Byte even = from[first + 2 * j], odd = from[first + 2 * j + 1];
      to[first + j] = (even & 15) | odd << 4;
      to[first + 32 + j] = even >> 4 | (odd & 0xf0);
    }
  }
}

void repack(RepackPass pass, const RepackBuffers& words, Size begin, Size end) {
  if (pass == RepackPass::transpose) {
    for (Size line = begin; line < end; line += 32)
      transpose_words(words, line, lesser(line + 32, end));
    return;
  }
  const Size bytes = 4 * words.width;
  for (Size line = begin; line < end; ++line) {
    const Byte* from = words.from + line * bytes;
    Byte* to = words.to + line * bytes;
    if (pass == RepackPass::copy) std::memcpy(to, from, bytes);
    if (pass == RepackPass::join_halves) join_halves(from, to, words.width);
    if (pass == RepackPass::join_nibbles) join_nibbles(from, to, words.width);
    if (pass == RepackPass::reorder) (words.bits == 4 ? reorder<4> : reorder<8>)(words, line);
    if (pass == RepackPass::unsplit) unsplit(from, to, bytes);
  }
}

}  // namespace
}  // namespace tightfit
