// The bindings of the encoders of GGUF's block types.
#include "../block_encoding.h"

#include <cmath>

#include "bindings.h"

namespace tightfit {
namespace {

// A `GridIndex` that keeps its lists alive.
struct OwnedGridIndex : GridIndex {
  Array<const std::uint32_t, 2> owner;

  OwnedGridIndex(Size width, bool even_signs, int cells, float pitch,
                 Array<const std::uint32_t, 2> lists, const std::vector<Byte>& values)
      : GridIndex{width, even_signs, cells, pitch, lists.data(), Size(lists.shape(1))},
        owner(lists) {
    require((width == 4 || width == 8) && cells > 0 && lists.shape(0) == std::pow(cells, width) &&
                values.size() < std::size(magnitudes),
            "no such grid");
    std::ranges::copy(values, magnitudes + 1);
  }
};

}  // namespace

void bind_block_encoding(nb::module_& m, nb::class_<Machine>& machine) {
  m.def("encoding_bytes", encoding_bytes);
  nb::enum_<Codebook>(m, "Codebook")
      .value("integers", Codebook::integers)
      .value("iq4", Codebook::iq4)
      .value("grid", Codebook::grid);
  nb::enum_<Trial::Origin>(m, "Origin")
      .value("covering", Trial::covering)
      .value("mirrored", Trial::mirrored)
      .value("best", Trial::best);
  nb::class_<BlockCode>(m, "BlockCode")
      .def(nb::init<Size, Size, Codebook, int, int, bool, int, int, float, float>(), "block"_a,
           "group"_a, "codebook"_a, "lowest"_a, "highest"_a, "has_offset"_a, "lowest_multiplier"_a,
           "highest_multiplier"_a, "unit"_a, "half"_a);
  nb::class_<OwnedGridIndex>(m, "GridIndex")
      .def(nb::init<Size, bool, int, float, Array<const std::uint32_t, 2>,
                    const std::vector<Byte>&>(),
           "width"_a, "even_signs"_a, "cells"_a, "pitch"_a, "lists"_a.noconvert(), "magnitudes"_a);
  nb::class_<Trial>(m, "Trial")
      .def(nb::init<Trial::Origin, float, float, float, float, float>(), "origin"_a, "share"_a,
           "scale_steps"_a, "scale_step"_a, "shift_steps"_a, "shift_step"_a);
  nb::class_<BlockTrial>(m, "BlockTrial").def(nb::init<float, float>());
  nb::class_<EncodingSearch>(m, "EncodingSearch")
      .def(nb::init<std::vector<Trial>, std::vector<BlockTrial>, Size>(), "trials"_a,
           "block_trials"_a, "neighbors"_a);

  machine.def(
      "encode_blocks",
      [](Machine& machine, const BlockCode& code, const OwnedGridIndex* grid,
         const EncodingSearch& search, View weights, const Rows* factor,
         const Array<const std::int32_t>& order, const Array<std::uint16_t, 2>& codes,
         const Array<float, 3>& multipliers, const Array<float, 2>& block_scales) {
        return encode_blocks(machine, code, grid, search, weights, factor,
                             {order.data(), order.size()},
                             {{codes.data(), codes.size()},
                              {multipliers.data(), multipliers.size()},
                              {block_scales.data(), block_scales.size()}});
      },
      "code"_a, "grid"_a.none(), "search"_a, "weights"_a, "factor"_a.none(), "order"_a.noconvert(),
      "codes"_a.noconvert(), "multipliers"_a.noconvert(), "block_scales"_a.noconvert(), Unlocked());
}

}  // namespace tightfit
