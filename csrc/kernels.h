// The types that the threaded operations and the single-threaded kernels share, and the table of
// kernels. kernels/table.cpp is compiled once for each instruction set, and fills one `Kernels`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "weight_types.h"

namespace tightfit {

// Prefill and decode sum in different orders, so a token keeps its phase whatever shares its call.
enum class Phase : Byte { prefill, decode };

constexpr Size kGroup = 32;       // activations that share one int8 scale
constexpr Size kPageTokens = 64;  // tokens in a KV page
constexpr Size kMaxHeadDim = 512;
constexpr Size kStrip = 32;  // columns of a recurrent state that are updated together
constexpr Size kMaxTaps = 8;

constexpr Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

// How a quantization group's offset is applied.
enum class Offset {
  none,
  bias,   // value = code * scale + offset
  steps,  // value = (code - zero_of(type) + offset) * scale
};

// Rows of a weight, row-major and with no alignment: for most formats, the checkpoint's own bytes.
struct Matrix {
  Type type;
  Size rows, columns;
  const Byte* data;
  Type scale_type = Type::f32;
  Size group = 1;  // columns that share a scale: a multiple of kGroup, the whole row, or NVFP4's 16
  const Byte* scales = nullptr;
  Size span = 1;     // rows that share a line of scales
  Size skipped = 0;  // rows that share the first line, but come before this matrix
  Offset offset = Offset::none;
  const Byte* offsets = nullptr;        // typed and laid out as the scales are
  const std::int32_t* order = nullptr;  // act-order: the input column for each stored column
  const Byte* grid = nullptr;           // an I-quant's grid, as int8. IQ1's counts in eighths
  const Byte* global_scale = nullptr;   // NVFP4: a float32 that multiplies every scale
  bool global_divides = false;          // or divides it

  constexpr Size row_bytes() const {
    return columns / traits_of(type).block_columns * traits_of(type).block_bytes;
  }
  constexpr Size groups() const { return ceil_div(columns, group); }
  constexpr Size line_bytes() const { return groups() * bits_of(scale_type) / 8; }
  constexpr Size line_of(Size row) const { return span == 1 ? row : (skipped + row) / span; }
  constexpr Size scale_bytes() const { return (line_of(rows - 1) + 1) * line_bytes(); }

  constexpr Matrix part(Size first, Size count) const {
    Matrix part = *this;
    part.rows = count, part.data += first * row_bytes(), part.skipped = (skipped + first) % span;
    if (scales) part.scales += line_of(first) * line_bytes();
    if (offsets) part.offsets += line_of(first) * line_bytes();
    return part;
  }
};

// The passes that repack other layouts into row-major codes. Each reads `lines` x `width` words.
enum class RepackPass {
  copy,
  transpose,
  join_halves,   // two rows of 16-bit values become a line of words, one for each column
  join_nibbles,  // the same for eight rows of nibbles, whose columns are in AWQ's order
  reorder,       // where lines run along the input, takes the codes in `order`
  unsplit,       // byte j of each 64 holds codes j and j + 64
};

// The source and the destination of a repacking pass, as matrices of 32-bit words.
struct RepackBuffers {
  const Byte* from;
  Byte* to;
  Size lines, width;
  Size bits;  // of a code
  const std::int32_t* order;
};

// One row of a matmul: an input as `prepare` wrote it, and where the matrix's outputs go.
struct Row {
  const Byte* input;
  float* output;
};

// Returns the bytes for one prepared input row. The extra cache line keeps rows from sharing cache
// sets.
constexpr Size prepared_bytes(Size columns) { return 4 * round_up(columns, 512) + 64; }

// How one head's keys or values of a page are stored. kv/page_layout.py writes them.
// They decode as:
//
//     page = mean + basis @ (levels[codes] * scales + offsets)
//
// The codes are a matrix. Keys are [width, 64], so that a query's 64 scores are sums of whole
// vectors, and values are [64, width]. With 16 bits they are float16. With fewer, each 32 lines are
// `bits` lines of words, which hold each lane's codes from the low bits up. But 4-bit codes
// fill a word's low nibbles first, and then its high ones.
struct Coding {
  int bits;
  Size width, group, segments = 1;
  Size codes;  // this and the next five are byte offsets in the head's record, or -1
  Size mean = -1, own_basis = -1, own_levels = -1, scales = -1, zeros = -1;
  const float* levels = nullptr;  // without these or its own, a code stands for itself
  const float* basis = nullptr;   // [dim, padded(width)]
  const float* back = nullptr;    // its transpose, [width, padded(dim)]
  Size basis_stride = 0;          // from one head's to the next's
};

constexpr Size padded(Size dim) { return round_up(dim, 16); }

// A pool of KV pages that have one coding. An MLA latent is stored as a key alone, whose first
// dimensions are the value.
struct PagePool {
  Byte* records;  // [slots, heads, record_bytes]
  Size slots, record_bytes;
  Coding keys, values;
};

// One page of a sequence's block table.
struct PageEntry {
  const PagePool* pool;
  Byte* records;          // null if the page is not in memory
  const float* rotation;  // null, or the cosines and sines of the angle that its keys are ahead by
};

// The dimensions that RoPE rotates: `pairs` pairs, from `first` on.
struct Rotary {
  Size first, pairs;
  bool adjacent;  // whether a pair is neighbours, or one from each half
};

// The cached keys and values of one KV head of one sequence, in pages [first_page, end_page).
struct KVHead {
  const PageEntry* pages;  // from `first_page` on
  Size first_page, end_page;
  const Coding* encoded_values;
  Size head, key_dim, value_dim;
  bool latent;
  Rotary rotary;
  Phase phase;   // of the queries
  Size max_dim;  // a multiple of 16, no less than any dimension or coding's width
};

// A query, which attends to positions [first, last].
struct Query {
  const float* input;
  float* output;
  Size first, last;
  const float* sink;  // null, or a score that takes its share of the softmax and has no value
  float* carried;     // its softmax between two ranges of pages; null if one range has them all
};

// The floats that a query carries between ranges. If the values have a basis, their width is added.
constexpr Size kCarriedFloats = 20;

constexpr Size kQueryBlock = 48;  // the most queries that `attend` takes at once

// Returns the scratch bytes that `attend` needs.
constexpr Size attention_bytes(Size max_dim) {
  return 4 * ((2 * max_dim + max_dim / 16) * kPageTokens +
              kQueryBlock * (4 * max_dim + kPageTokens + 48));
}

// The arguments of the delta rule for one sequence's tokens and one strip of a head's state,
// [key_dim, kStrip]. The pointers are the first token's, and `stride` leads to the next token's.
struct DeltaStrip {
  const float *query, *key, *value, *decay, *rate;
  Size stride, tokens, key_dim, width;
  float* state;
  float* output;
  Size output_stride;
};

// A gated MLP's activation: out = f(gate) * up.
struct Gate {
  enum Kind { silu, gelu, sigmoid, clamped };
  Kind kind;
  float sharpness = 1, limit = 0;  // clamped: (up + 1) * gate * sigmoid(sharpness * gate)
};

// Entry (row, column) of a float matrix is data[row * down + column * across].
struct Strided {
  const float* data;
  Size down, across;

  constexpr Strided from(Size row, Size column) const {
    return {data + row * down + column * across, down, across};
  }
};

constexpr Size kBlockRows = 192;

// c [rows, columns] += scale * a [rows, depth] b [depth, columns], for at most kBlockRows rows.
struct MatmulBlock {
  float* c;
  Size stride;
  Strided a, b;  // b's rows are contiguous
  Size rows, columns, depth;
  float scale;
  Size below;  // entries more than this far under the diagonal may be left out
};

// A quantization grid: the values that a group's codes can stand for.
struct Grid {
  int bits;
  Size group;
  Offset offset;
  Type scale_type;
};

constexpr Size kRowPanel = 64;  // rows that are rounded together, at most

// The arguments of `round_rows`. All matrices are contiguous: weights and codes [rows, columns],
// scales and offsets [rows, groups].
struct RoundingJob {
  Grid grid;
  const float* clips;  // the shares of a group's range to try
  Size clip_count;
  float* weights;
  Size columns;
  const float* factor;
  const std::int32_t *order, *inverse_order;  // the columns in the factor's order, and back
  Byte* codes;                                // int8: each code minus half the codes' range
  float *scales, *offsets;                    // value = code * scale + offset, for codes from 0
};

// Returns the scratch bytes that `round_rows` needs.
constexpr Size rounding_bytes(Size columns, Size group) {
  return kRowPanel * (5 * columns + 10 * group);
}

// Every kernel of one instruction set.
struct Kernels {
  const char* name;

  // Writes `x` in the form that `matmul` reads for this weight in this phase.
  void (*prepare)(const Matrix& w, Phase phase, const float* x, Byte* out);
  // Computes outputs [begin, end) of every row. No output depends on the range or on the other
  // rows.
  void (*matmul)(const Matrix& w, Phase phase, Size begin, Size end, const Row* rows, Size count);
  // Computes x @ w, for float32 inputs and at most kMaxHeadDim columns.
  void (*matmul_transposed)(const Matrix& w, const Row* rows, Size count);
  // Runs a pass on lines [begin, end).
  void (*repack)(RepackPass pass, const RepackBuffers& words, Size begin, Size end);
  void (*dequantize_row)(const Matrix& w, Size row, float* out);

  void (*accumulate)(const MatmulBlock& block);
  // Quantizes rows [begin, end). Returns false if a weight is not finite.
  bool (*round_rows)(const RoundingJob& job, Size begin, Size end, Byte* scratch);

  void (*rotate)(float* head, const Rotary& rotary, const float* rotation);
  // Writes one token's key and value to an exact page. `value` is null for an MLA latent.
  void (*append)(const float* key, const float* value, Size head_dim, Size slot,
                 std::uint16_t* page);
  void (*attend)(const KVHead& kv, const Query* queries, Size count, float scale, Byte* scratch);

  // A causal convolution and SiLU, in place, on up to kStrip channels of `x` [tokens, stride].
  // `weights` is [channels, taps], and `past` [taps - 1, kStrip] holds the inputs that came before.
  void (*convolve)(float* x, Size tokens, Size stride, Size channels, const float* weights,
                   Size taps, float* past);
  void (*delta_rule)(const DeltaStrip& strip);

  // `weight` may be null.
  void (*rms_norm)(const float* x, const float* weight, float eps, Size size, float* out);
  void (*gate)(const Gate& how, const float* gate, const float* up, Size size, float* out);
  void (*add_scaled)(float* y, const float* x, float scale, Size size);
};

// Returns the tables that this CPU can run, the fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace tightfit
