// Quantizes a KV page to evenly spaced codes. It writes the same bytes as kv/page_layout.py, far
// faster.
#pragma once

#include "attention.h"

namespace tightfit {

// Encodes the keys or the values of one exact page of `pages` into `records` [heads, bytes], in the
// coding of the encoded pool. Returns an estimate of the squared error.
double encode_evenly(Machine& machine, const Pages& pages, Size page, bool keys,
                     std::span<Byte> records);

}  // namespace tightfit
