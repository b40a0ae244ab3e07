// Attention to the tokens that an indexer chose. A page's chosen slots are gathered into a narrower
// panel, so the arithmetic grows with their number and not with the context.
#pragma once

#include "../simd/functions.h"
#include "kv_pages.h"

namespace tightfit {
namespace {

// The slots of one page that an indexer chose, in ascending order.
struct ChosenSlots {
  Byte slots[kPageTokens] = {};
  Size count = 0;

  Size lanes() const { return round_up(count, kLanes); }

  // Takes those of `query` in the page that begins at `start`. `next` is the first of the selected
  // groups that may still matter, and moves on with the pages.
  void find(const Selected& selected, const Query& query, Size start, Size& next) {
    const auto take = [&](Size first, Size end) {
      const Size stop = lesser(lesser(end, query.last + 1), start + kPageTokens);
      for (Size at = greater(greater(first, query.first), start); at < stop && count < kPageTokens;
           ++at)
        slots[count++] = Byte(at - start);
    };
    count = 0;
    const Size ratio = selected.ratio;
    for (; next < selected.count; ++next) {
      const Size first = Size(selected.groups[next]) * ratio;
      take(first, first + ratio);
      if (first + ratio > start + kPageTokens) break;
    }
    if (selected.tail) take((query.last + 1) / ratio * ratio, query.last + 1);
  }
};

// Returns the first of the selected groups that has a token at `position` or later.
Size first_group_from(const Selected& selected, Size position) {
  Size first = 0, end = selected.count;
  while (first < end) {
    const Size middle = (first + end) / 2;
    if ((Size(selected.groups[middle]) + 1) * selected.ratio <= position)
      first = middle + 1;
    else
      end = middle;
  }
  return first;
}

// Decodes the chosen keys into a panel [lines, chosen.lanes()].
void gather_keys(const PageMatrix& keys, const ChosenSlots& chosen, float* scales, float* panel) {
  const Coding& c = keys.coding;
  const Size lanes = chosen.lanes();
  if (c.bits < 16 || c.segments > 1) {
    fill_panel<true>(keys, scales, panel);
    for (Size line = 0; line < c.segments * c.width; ++line)
      for (Size i = 0; i < chosen.count; ++i)
        panel[line * lanes + i] = panel[line * kPageTokens + chosen.slots[i]];
    return;
  }
  for (Size first = 0; first < lanes; first += kLanes) {
    Size offsets[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      offsets[lane] = 2 * chosen.slots[lesser(first + lane, chosen.count - 1)];
    const Byte* halves = keys.at(c.codes);
    for (Size line = 0; line < c.width; ++line, halves += 2 * kPageTokens) {
      __builtin_prefetch(halves + 16 * 2 * kPageTokens + offsets[0]);
      const auto half_of = [&](int lane) TF_INLINE_LAMBDA {
        return load<std::uint16_t>(halves + offsets[lane]);
      };
      store(panel + line * lanes + first, from_f16(vector_of<Halves>(half_of)));
    }
  }
}

// Decodes the chosen values into a panel [chosen.count, width].
void gather_values(const PageMatrix& values, const ChosenSlots& chosen, float* scales,
                   float* panel) {
  const Coding& c = values.coding;
  if (c.bits < 16) fill_panel<false>(values, scales, panel);
  for (Size i = 0; i < chosen.count; ++i) {
    const Size from = chosen.slots[i] * c.width;
    for (Size d = 0; d < c.width; d += kLanes)
      store(panel + i * c.width + d, c.bits < 16 ? load<F>(panel + from + d)
                                                 : load_f16(values.at(c.codes + 2 * (from + d))));
  }
}

}  // namespace
}  // namespace tightfit
