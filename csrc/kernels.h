// The types that the threaded operations and the single-threaded kernels share, and the table of
// kernels. kernels/table.cpp is compiled once for each instruction set, and fills one `Kernels`.
#pragma once

#include <vector>

#include "matrix_kernels.h"

namespace tightfit {

constexpr Size kPageTokens = 64;  // tokens in a KV page
constexpr Size kMaxHeadDim = 512;
constexpr Size kStrip = 32;  // columns of a recurrent state that are updated together
constexpr Size kMaxTaps = 8;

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

// The tokens that an indexer chose for one token's queries.
struct Selected {
  const float* groups = nullptr;  // ascending numbers of groups of `ratio` tokens; null for all
  Size count = 0, ratio = 1;
  bool tail = false;  // whether the tokens after the last complete group are chosen too
};

// A decode token's pages are cut into splits, at every kSplitPages'th page. Each split gets a
// softmax of its own, and those are merged in order. So threads can share one head's keys, and the
// result is the same however many do.
constexpr Size kSplitPages = 4;

// Pages or splits [first, end).
struct Interval {
  Size first, end;

  constexpr Size size() const { return end - first; }
};

// The cached keys and values of one KV head of one sequence.
struct KVHead {
  const PageEntry* pages;  // from `loaded.first` on
  Interval loaded;         // the pages that this call attends to, all of which are in `seen`
  Interval seen;           // the pages that the queries attend to in all calls
  const Coding* encoded_values;
  Size head, key_dim, value_dim;
  bool latent;
  Rotary rotary;
  Phase phase;   // of the queries
  Size max_dim;  // a multiple of 16, no less than any dimension or coding's width
  Selected selected;
};

// A query, which attends to positions [0, prefix) and [first, last].
struct Query {
  const float* input;
  float* output;
  Size prefix, first, last;
  const float* sink;  // null, or a score that takes its share of the softmax and has no value
  float* carried;     // its softmax between two ranges of pages; null if one range has them all
  float* open_split;  // in decode, the softmax of a split that goes on in the next range
  // Null, or a softmax over other keys to go on from: its peak and total, and its weighted sum.
  const float *prior, *prior_sum;
};

// How dot products become scores: times `scale`, and then softly capped at `cap` unless that is 0.
struct ScoreScale {
  float scale, cap = 0;
};

// One head's keys and values as float32 rows, which are in no cache.
struct KVRows {
  const float *keys, *values;
  Size key_stride, value_stride, count, dim;
};

// The floats that a query carries between ranges. If the values have a basis, their width is added.
// A split's softmax takes as much, and then the values' dimensions.
constexpr Size kCarriedFloats = 20;

// The softmaxes of some whole splits, for each of some queries.
struct SplitSoftmaxes {
  float* data = nullptr;
  Interval splits = {0, 0};
  Size split_stride = 0, query_stride = 0;

  constexpr float* of(Size split, Size query) const {
    return data + (split - splits.first) * split_stride + query * query_stride;
  }
};

constexpr Size kQueryBlock = 48;  // the most queries that `attend` takes at once

// Returns the scratch bytes that `attend` needs.
constexpr Size attention_scratch_bytes(Size max_dim) {
  return 4 * ((2 * max_dim + max_dim / 16) * kPageTokens +
              kQueryBlock * (5 * max_dim + kPageTokens + 48 + kCarriedFloats));
}

// Up to kPageTokens cached entries, each a row of float16 that is padded with zeros.
struct EntryRows {
  const Byte* rows[kPageTokens];
  Size count, dim;
};

// Some heads of one token, with their softmaxes over the entries so far.
struct EntryQueries {
  const float* queries;  // [count, dim]
  float* sums;           // [count, dim]: the weighted sums of the entries
  float* softmaxes;      // [count, 2]: the peak and the total
  Size count;
};

// Returns the bytes of the panel that `index_entries` and `attend_entries` need.
constexpr Size entry_panel_bytes(Size dim) { return 4 * padded(dim) * kPageTokens; }

// The arguments of a causal convolution and SiLU, in place, on up to kStrip channels of one
// sequence's tokens.
struct ConvolutionStrip {
  float* x;
  Size stride, tokens, channels;
  const float* weights;  // [channels, taps]
  const float* bias;     // may be null
  Size taps, dilation;
  float* past;  // [(taps - 1) * dilation, kStrip]: the inputs that came before
};

// How a token changes a head's state S [key_dim, value_dim]. Its output is then S'query.
enum class ScanRule {
  delta,             // S = decay * S;  S += key (x) rate * (value - S'key)
  delta_by_channel,  // the same, with a decay for each row of S
  mamba,  // S = exp(rate * decay) * S + key (x) rate * value, with one `decay` for all tokens
};

// The arguments of a scan for one sequence's tokens and one strip of a head's state,
// [key_dim, kStrip]. The pointers are the first token's, and `stride` leads to the next token's.
struct ScanStrip {
  ScanRule rule;
  const float *query, *key, *value, *decay, *rate;
  Size stride, tokens, key_dim, width;
  float* state;
  float* output;
  Size output_stride;
};

// Up to kStrip channels' means, each weighted by a softmax over the tokens so far. All zeros is the
// state before any token.
struct RunningMeans {
  float peak[kStrip], total[kStrip], sum[kStrip];
};

// An MLP's activation: out = f(gate) * up, or f(x) if it is not `gated`.
struct Gate {
  enum Kind { silu, gelu, sigmoid, clamped, exact_gelu, relu, relu2, signed_sqrt, situ };
  Kind kind;
  float sharpness = 1;  // clamped: (up + 1) * gate * sigmoid(sharpness * gate)
  float limit = 0;      // unless 0, caps the gate and the magnitude of up
  bool gated = true;
  // situ caps softly: sigmoid(gate) * softcap(gate, sharpness) * softcap(up, limit)

  constexpr Size projections() const { return gated ? 2 : 1; }
};

struct EncoderKernels;  // see encoder_kernels.h

// Every kernel of one instruction set.
struct Kernels {
  const char* name;
  const MatrixKernels& matrix;
  const EncoderKernels& encoders;

  void (*rotate)(float* head, const Rotary& rotary, const float* rotation);
  // Writes one token's key and value to an exact page. `value` is null for an MLA latent.
  void (*append)(const float* key, const float* value, Size head_dim, Size slot,
                 std::uint16_t* page);
  // Attends to the loaded pages. In decode, it takes the splits in `ready` as they are.
  void (*attend)(const KVHead& kv, const Query* queries, Size count, ScoreScale scale,
                 const SplitSoftmaxes& ready, Byte* scratch);
  // Fills `out`, for `attend` to merge. All that the queries see of its splits must be loaded.
  void (*attend_splits)(const KVHead& kv, const Query* queries, Size count, ScoreScale scale,
                        const SplitSoftmaxes& out, Byte* scratch);
  void (*attend_rows)(const KVRows& kv, const Query* queries, Size count, float scale,
                      Byte* scratch);

  // Writes an entry as float16, and pads it with zeros.
  void (*store_entry)(const float* entry, Size dim, Byte* row);
  // scores[e] = the sum over heads of weights[h] * relu(queries[h] . entry e). `weights` may be
  // null.
  void (*index_entries)(const EntryRows& entries, const float* queries, const float* weights,
                        Size heads, float* scores, float* panel);
  // Adds entries, each of which is both a key and a value, to the queries' softmaxes.
  void (*attend_entries)(const EntryRows& entries, const EntryQueries& heads, float scale,
                         float* panel);

  void (*convolve)(const ConvolutionStrip& strip);
  void (*scan)(const ScanStrip& strip);
  // Adds one token, whose logits are gates + bias, and writes the means to `out`. `gates`, `bias`
  // and `out` may be null.
  void (*pool)(RunningMeans& means, const float* values, const float* gates, const float* bias,
               Size channels, float* out);

  // `weight` may be null.
  void (*rms_norm)(const float* x, const float* weight, float eps, Size size, float* out);
  // `bias` may be null.
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, Size size,
                     float* out);
  // `up` is null for an activation with no gate.
  void (*gate)(const Gate& how, const float* gate, const float* up, Size size, float* out);
  void (*add_scaled)(float* y, const float* x, float scale, Size size);
  void (*soft_cap)(float* x, float cap, Size size);
  float (*dot)(const float* a, const float* b, Size size);
};

// Returns the tables that this CPU can run, the fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace tightfit
