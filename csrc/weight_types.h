// The table of weight types: how each is stored. kernels/weight_kernels.h gives each its kernels.
#pragma once

#include <cstdint>
#include <iterator>

namespace tightfit {

using Byte = std::uint8_t;
using Size = std::int64_t;

// How the elements of a weight, or its scales, are stored. In the order of kTypes.
// clang-format off
enum class Type {
  f32, f16, bf16,
  e4m3, u4, u8, i8, e2m1, u2, u3, u5, u6, e2m1_by_16,
  q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, nvfp4,
  iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_s, iq1_m, tq1_0, tq2_0,
  e8m0,
};
// clang-format on

// Where a type keeps its scales.
enum class Scaling {
  none,
  float_table,  // in a tensor of their own, as f32, f16 or bf16
  e8m0_table,
  e4m3_table,
  any_table,  // floats or e8m0, and a group may be a whole row of any length
  in_blocks,  // beside the codes, as in GGUF
};

// Which matmul kernels a type uses.
enum class Path {
  floats,
  integers,
  decoder,  // one in kernels/blocks/
};

// What only a few types have.
struct TypeExtras {
  int zero = 0;  // the code that stands for 0 in a matrix that may have offsets, but has none
  Size grid_bytes = 0;  // an I-quant's codes number the entries of a grid, each of 4 or 8 bytes
  bool needs_biases = false;  // and groups that divide its rows
  bool global_scale = false;  // whether it may have one
};

struct TypeTraits {
  Type type;
  const char* name;
  Size block_columns, block_bytes;  // a row is a whole number of blocks
  Scaling scaling;
  Path path;
  TypeExtras extras = {};
};

// clang-format off
constexpr TypeTraits kTypes[] = {
    {Type::f32, "f32", 1, 4, Scaling::none, Path::floats},
    {Type::f16, "f16", 1, 2, Scaling::none, Path::floats},
    {Type::bf16, "bf16", 1, 2, Scaling::none, Path::floats},

    // value = (code - zero) * scale. Codes of under 8 bits are packed from the low bits up.
    {Type::e4m3, "e4m3", 1, 1, Scaling::any_table, Path::floats},  // FP8
    {Type::u4, "u4", 32, 16, Scaling::float_table, Path::integers, {.zero = 8}},
    {Type::u8, "u8", 32, 32, Scaling::float_table, Path::integers, {.zero = 128}},
    {Type::i8, "i8", 32, 32, Scaling::float_table, Path::integers},
    {Type::e2m1, "e2m1", 32, 16, Scaling::e8m0_table, Path::integers},  // MXFP4
    // These four are MLX's.
    {Type::u2, "u2", 32, 8, Scaling::float_table, Path::decoder, {.needs_biases = true}},
    {Type::u3, "u3", 32, 12, Scaling::float_table, Path::decoder, {.needs_biases = true}},
    {Type::u5, "u5", 32, 20, Scaling::float_table, Path::decoder, {.needs_biases = true}},
    {Type::u6, "u6", 32, 24, Scaling::float_table, Path::decoder, {.needs_biases = true}},
    // NVFP4, as safetensors store it.
    {Type::e2m1_by_16, "e2m1_by_16", 32, 16, Scaling::e4m3_table, Path::decoder,
     {.global_scale = true}},

    // GGUF's types. kernels/blocks/ describes the block of each.
    {Type::q8_0, "q8_0", 32, 34, Scaling::in_blocks, Path::decoder},
    {Type::q4_0, "q4_0", 32, 18, Scaling::in_blocks, Path::decoder},
    {Type::q4_1, "q4_1", 32, 20, Scaling::in_blocks, Path::decoder},
    {Type::q5_0, "q5_0", 32, 22, Scaling::in_blocks, Path::decoder},
    {Type::q5_1, "q5_1", 32, 24, Scaling::in_blocks, Path::decoder},
    {Type::q2_k, "q2_k", 256, 84, Scaling::in_blocks, Path::decoder},
    {Type::q3_k, "q3_k", 256, 110, Scaling::in_blocks, Path::decoder},
    {Type::q4_k, "q4_k", 256, 144, Scaling::in_blocks, Path::decoder},
    {Type::q5_k, "q5_k", 256, 176, Scaling::in_blocks, Path::decoder},
    {Type::q6_k, "q6_k", 256, 210, Scaling::in_blocks, Path::decoder},
    {Type::iq4_nl, "iq4_nl", 32, 18, Scaling::in_blocks, Path::decoder},
    {Type::iq4_xs, "iq4_xs", 256, 136, Scaling::in_blocks, Path::decoder},
    {Type::mxfp4, "mxfp4", 32, 17, Scaling::in_blocks, Path::decoder},
    {Type::nvfp4, "nvfp4", 64, 36, Scaling::in_blocks, Path::decoder, {.global_scale = true}},
    {Type::iq3_s, "iq3_s", 256, 110, Scaling::in_blocks, Path::decoder, {.grid_bytes = 512 * 4}},
    {Type::iq3_xxs, "iq3_xxs", 256, 98, Scaling::in_blocks, Path::decoder, {.grid_bytes = 256 * 4}},
    {Type::iq2_s, "iq2_s", 256, 82, Scaling::in_blocks, Path::decoder, {.grid_bytes = 1024 * 8}},
    {Type::iq2_xs, "iq2_xs", 256, 74, Scaling::in_blocks, Path::decoder, {.grid_bytes = 512 * 8}},
    {Type::iq2_xxs, "iq2_xxs", 256, 66, Scaling::in_blocks, Path::decoder, {.grid_bytes = 256 * 8}},
    {Type::iq1_s, "iq1_s", 256, 50, Scaling::in_blocks, Path::decoder, {.grid_bytes = 2048 * 8}},
    {Type::iq1_m, "iq1_m", 256, 56, Scaling::in_blocks, Path::decoder, {.grid_bytes = 2048 * 8}},
    {Type::tq1_0, "tq1_0", 256, 54, Scaling::in_blocks, Path::decoder},
    {Type::tq2_0, "tq2_0", 256, 66, Scaling::in_blocks, Path::decoder},

    // A power of two, which only scales are.
    {Type::e8m0, "e8m0", 1, 1, Scaling::none, Path::floats},
};
// clang-format on

constexpr const TypeTraits& traits_of(Type type) { return kTypes[int(type)]; }

// Returns whether a table has one entry for each of the first types, in their order.
template <class Entry, std::size_t Count>
constexpr bool in_type_order(const Entry (&table)[Count]) {
  for (std::size_t index = 0; index < Count; ++index)
    if (table[index].type != Type(index)) return false;
  return true;
}
static_assert(in_type_order(kTypes));

constexpr bool is_float(Type type) { return type <= Type::bf16; }
constexpr int zero_of(Type type) { return traits_of(type).extras.zero; }

// Returns the bits of one element, for a type whose blocks hold no scales.
constexpr Size bits_of(Type type) {
  return 8 * traits_of(type).block_bytes / traits_of(type).block_columns;
}

}  // namespace tightfit
