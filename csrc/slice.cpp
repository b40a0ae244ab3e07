#include "slice.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <utility>

namespace tightfit {
namespace {

// A slice is only ever made over writable memory.
Byte* writable(const Byte* bytes) { return const_cast<Byte*>(bytes); }

template <class T>
T read(const Byte* from, Size index) {
  T value;
  std::memcpy(&value, from + index * sizeof value, sizeof value);
  return value;
}

constexpr bool by_input(Packing packing) { return packing >= Packing::columns; }

// Sorts the inputs by their group. Returns false if they are in order already.
bool sort_inputs(const Matrix& w, const Packed& packed, std::int32_t* order) {
  const Byte* group_of = packed.group_of;
  bool sorted = true, unset = packed.packing == Packing::rows;
  for (Size k = 0; k < w.columns; ++k) unset &= read<std::int32_t>(group_of, k) == -1;
  if (unset) return false;  // compressed-tensors' mark for a module that was never reordered
  std::vector<Size> filled(w.groups());
  for (Size k = 0; k < w.columns; ++k) {
    const Size group = read<std::int32_t>(group_of, k);
    if (group < 0 || group >= std::ssize(filled))
      throw std::domain_error("names group " + std::to_string(group) + ", and there are only " +
                              std::to_string(filled.size()));
    const Size position = group * w.group + filled[group];
    if (++filled[group] > w.group || position >= w.columns)
      throw std::domain_error("puts too many columns in group " + std::to_string(group));
    order[position] = std::int32_t(k), sorted &= position == k;
  }
  return !sorted;
}

// Runs the passes for this packing. They alternate between the codes' own memory and the repack
// buffer, and end in the former.
void repack(Machine& machine, Packing packing, const Matrix& w, Byte* repack_buffer) {
  RepackBuffers words{w.data, repack_buffer, w.rows, w.row_bytes() / 4, bits_of(w.type), w.order};
  const auto run = [&](RepackPass pass) {
    constexpr Size kLines = 32;
    machine.pool.run(ceil_div(words.lines, kLines), rows_per_range(kLines * words.width),
                     [&](Size begin, Size end) {
                       machine.kernels.matrix.repack(pass, words, begin * kLines,
                                                     std::min(end * kLines, words.lines));
                     });
    words.to = writable(std::exchange(words.from, words.to));
    if (pass == RepackPass::transpose) std::swap(words.lines, words.width);
  };
  if (by_input(packing)) std::swap(words.lines, words.width);
  if (packing == Packing::split) run(RepackPass::unsplit);
  if (packing == Packing::awq) run(RepackPass::join_nibbles);
  if (packing == Packing::columns && words.bits == 16) run(RepackPass::join_halves);
  if (w.order && !by_input(packing)) run(RepackPass::transpose);
  if (w.order) run(RepackPass::reorder);
  if (w.order || by_input(packing)) run(RepackPass::transpose);
  if (words.from != w.data) run(RepackPass::copy);
}

template <class T>
void transpose_scales(Machine& machine, const Matrix& w, Byte* repack_buffer) {
  const Size groups = w.groups();
  std::memcpy(repack_buffer, w.scales, w.scale_bytes());
  each_row(machine, w.rows, groups, [&](Size row) {
    for (Size group = 0; group < groups; ++group)
      std::memcpy(writable(w.scales) + (row * groups + group) * sizeof(T),
                  repack_buffer + (group * w.rows + row) * sizeof(T), sizeof(T));
  });
}

// Returns an integer's bits in a float type. It has at most 8 bits, so every type holds it exactly.
std::uint32_t bits_as(Type type, int number) {
  const auto bits = std::bit_cast<std::uint32_t>(float(number));
  if (type != Type::f16) return type == Type::f32 ? bits : bits >> 16;
  return number ? (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13 : 0;
}

template <class T>
void write_offsets(Machine& machine, const Matrix& w, const Packed& packed, T* offsets) {
  const Size groups = w.groups(), bits = bits_of(w.type), codes = 32 / bits;
  const int mask = (1 << bits) - 1;
  const std::uint32_t ones = packed.packing == Packing::gptq_v1 ? 0xffffffff / mask : 0;
  T steps[256];
  for (int stored = 0; stored <= mask; ++stored)
    steps[stored] = T(bits_as(w.scale_type, zero_of(w.type) - stored));
  each_row(machine, w.rows, groups, [&](Size row) {
    const Size word = (packed.skipped + row) / codes, code = (packed.skipped + row) % codes;
    const Size shift = bits * (packed.packing == Packing::awq ? code / 2 + code % 2 * 4 : code);
    const Size first = by_input(packed.packing) ? word : word * groups;
    const Size stride = by_input(packed.packing) ? w.rows / codes : 1;
    for (Size group = 0; group < groups; ++group)
      offsets[row * groups + group] =
          steps[(read<std::uint32_t>(packed.zero_points, first + group * stride) + ones) >> shift &
                mask];
  });
}

bool scales_fit(const Matrix& w) {
  const bool whole_groups = w.group % kGroup == 0;
  switch (traits_of(w.type).scaling) {
    case Scaling::none:
      return is_float(w.type) && !w.scales && !w.offsets;
    case Scaling::in_blocks:
      return !w.scales && !w.offsets;
    case Scaling::e8m0_table:
      return w.scales && w.scale_type == Type::e8m0 && whole_groups;
    case Scaling::e4m3_table:
      return w.scales && w.scale_type == Type::e4m3 && w.group == 16 && !w.offsets;
    case Scaling::float_table:
      return w.scales && is_float(w.scale_type) && whole_groups;
    case Scaling::any_table:
      return w.scales && (is_float(w.scale_type) || w.scale_type == Type::e8m0) &&
             (whole_groups || w.group >= w.columns);
  }
  return false;
}

}  // namespace

void require_valid(const Matrix& w) {
  const TypeTraits& traits = traits_of(w.type);
  require(w.columns % traits.block_columns == 0, "a row must be a whole number of blocks");
  require(scales_fit(w),
          "the scales do not fit the type, or a group is not a multiple of 32 columns");
  require(!traits.extras.grid_bytes || w.grid, "an I-quant needs its grid");
  require(!w.global_scale || traits.extras.global_scale, "only NVFP4 has a global scale");
  require(!traits.extras.needs_biases || (w.offsets && w.columns % w.group == 0),
          "MLX's codes need biases and whole groups");
}

void unpack(Machine& machine, Slice& slice, std::span<Byte> repack_buffer) {
  if (!slice.packed) return;
  const Packed packed = *slice.packed;
  Matrix& w = slice.matrix;
  const bool moves = packed.packing != Packing::rows || packed.group_of;
  const Size step = moves ? std::min(w.rows, std::ssize(repack_buffer) / w.row_bytes()) : w.rows;
  require(step >= (by_input(packed.packing) ? w.rows : 1), "the repack buffer is too small");

  Byte* spare = packed.spare;
  if (packed.group_of) {
    auto* order = reinterpret_cast<std::int32_t*>(spare);
    w.order = sort_inputs(w, packed, order) ? order : nullptr;
    spare += 4 * w.columns;
  }
  for (Size first = 0; first < w.rows; first += step)
    repack(machine, packed.packing, w.part(first, std::min(step, w.rows - first)),
           repack_buffer.data());

  const auto unpack_numbers = [&]<class T>(T* offsets) {
    if (w.scales && by_input(packed.packing)) transpose_scales<T>(machine, w, repack_buffer.data());
    if (packed.zero_points) write_offsets(machine, w, packed, offsets);
  };
  if (w.scale_type == Type::f32)
    unpack_numbers(reinterpret_cast<std::uint32_t*>(spare));
  else
    unpack_numbers(reinterpret_cast<std::uint16_t*>(spare));
  if (packed.zero_points) w.offset = Offset::steps, w.offsets = spare;
  slice.packed.reset();
}

}  // namespace tightfit
