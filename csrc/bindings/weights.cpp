// The bindings of weights: their types, their matmuls, and quantizing them.
#include "../linalg.h"
#include "bindings.h"

namespace tightfit {
namespace {

// A `Matmul` whose calls a decode graph captures.
struct CapturedMatmul {
  Machine& machine;
  const RowMap& map;
  View input, output;
  std::span<Byte> scratch;
  Matmul matmul{machine, map, input, output, scratch};

  void run(const std::vector<std::vector<const Slice*>>& slices) {
    matmul.run(slices);
    if (!machine.capturing) return;
    machine.capturing->steps.push_back(
        [&on = machine, rows = map, x = input, y = output, buffer = scratch, slices](Size) {
          Matmul(on, rows, x, y, buffer).run(slices);
        });
  }
};

using MaybeOffset = std::optional<Size>;

// Every offset is checked against the memory, for the size that the shape implies.
void make_slice(Slice* self, const Memory& memory, Type type, Size rows, Size columns, Size data,
                Size column, MaybeOffset scales, Type scale_type, Size group, Size span,
                Size first_row, MaybeOffset biases, MaybeOffset bias, Type bias_type,
                Packing packing, MaybeOffset zero_points, MaybeOffset group_of, Size spare,
                MaybeOffset global_scale, MaybeOffset global_divisor, const Memory* grid) {
  const auto at = [&](MaybeOffset offset, Size size) {
    return offset ? memory.at(*offset, size).data() : nullptr;
  };
  require(rows > 0 && columns > 0 && column >= 0 && group > 0 && span > 0 && first_row >= 0,
          "a slice cannot be empty");
  require(is_float(bias_type), "a bias must be floats");
  Matrix w{type, rows, columns, nullptr, scale_type, group, nullptr, span, first_row % span};
  w.data = at(data, rows * w.row_bytes()), w.scales = at(scales, w.scale_bytes());
  if (biases) w.offset = Offset::bias, w.offsets = at(biases, w.scale_bytes());
  if (grid) w.grid = grid->at(0, traits_of(type).extras.grid_bytes).data();
  w.global_scale = at(global_divisor ? global_divisor : global_scale, sizeof(float));
  w.global_divides = global_divisor.has_value();
  require_valid(w);
  Slice slice{w, column, bias_type, at(bias, rows * bits_of(bias_type) / 8)};

  if (packing != Packing::rows || zero_points || group_of) {
    const Size codes = 32 / bits_of(type), skipped = first_row % codes;
    require(packing == Packing::columns
                ? is_float(type) && columns % codes == 0 && !zero_points && !group_of
                : zero_of(type) && span == 1 && !biases,
            "this type cannot be packed so");
    require(packing < Packing::gptq || (rows % codes == 0 && !skipped), "the words are not full");
    require((packing != Packing::awq || type == Type::u4) &&
                (packing != Packing::split || (type == Type::u4 && columns % 128 == 0)),
            "this packing is for 4 bits");
    const Size spare_bytes = (group_of ? 4 * columns : 0) + (zero_points ? w.scale_bytes() : 0);
    slice.packed = {packing, at(zero_points, 4 * ceil_div(skipped + rows, codes) * w.groups()),
                    skipped, at(group_of, 4 * columns), at(spare, spare_bytes)};
    require(!spare_bytes || std::uintptr_t(slice.packed->spare) % 4 == 0,
            "the spare space is not aligned");
  }
  new (self) Slice(slice);
}

void dequantize(Machine& machine, const Slice& slice, Size row, const Rows& out, Size target) {
  require(!slice.packed && 0 <= row && row < slice.matrix.rows && 0 <= target &&
              target < out.rows && out.columns == slice.matrix.columns,
          "the row does not fit");
  machine.kernels.matrix.dequantize_row(slice.matrix, row, out[target]);
}

void dequantize_rows(Machine& machine, const Slice& slice, Size first, View out) {
  const Matrix& w = slice.matrix;
  require(!slice.packed && 0 <= first && first + out.rows <= w.rows && out.columns == w.columns,
          "the rows do not fit");
  each_row(machine, out.rows, w.columns,
           [&](Size row) { machine.kernels.matrix.dequantize_row(w, first + row, out[row]); });
}

void add_adapter(Slice& slice, const Memory& memory, Size rank, float scale, Type a_type, Size a,
                 Type b_type, Size b) {
  require(is_float(a_type) && is_float(b_type) && 0 < rank && rank <= kMaxRank, "no such adapter");
  const auto matrix = [&](Type type, Size rows, Size columns, Size at) {
    return Matrix{type, rows, columns, memory.at(at, rows * columns * bits_of(type) / 8).data()};
  };
  slice.adapters.push_back({matrix(a_type, rank, slice.matrix.columns, a),
                            matrix(b_type, slice.matrix.rows, rank, b), scale});
}

}  // namespace

void bind_weights(nb::module_& m, nb::class_<Machine>& machine) {
  nb::exception<std::domain_error>(m, "BadGroups", PyExc_ValueError);
  m.attr("ROW_PANEL") = kRowPanel;
  m.def("prepared_bytes", prepared_bytes);
  m.def("adapter_bytes", adapter_bytes);
  m.def("rounding_bytes", rounding_bytes);

  nb::enum_<Type> types(m, "Type");
  for (const TypeTraits& traits : kTypes) types.value(traits.name, traits.type);
  m.def("block_size", [](Type type) {
    return std::pair(traits_of(type).block_columns, traits_of(type).block_bytes);
  });
  nb::enum_<Packing>(m, "Packing")
      .value("rows", Packing::rows)
      .value("split", Packing::split)
      .value("columns", Packing::columns)
      .value("gptq", Packing::gptq)
      .value("gptq_v1", Packing::gptq_v1)
      .value("awq", Packing::awq);
  nb::enum_<Offset>(m, "Offset")
      .value("none", Offset::none)
      .value("bias", Offset::bias)
      .value("steps", Offset::steps);
  nb::class_<Grid>(m, "Grid").def(nb::init<int, Size, Offset, Type>());
  nb::class_<HeadMatmul>(m, "HeadMatmul")
      .def(nb::init<Size, Size, Size, Size, Size, bool>())
      .def_ro("heads", &HeadMatmul::heads)
      .def_ro("inputs", &HeadMatmul::inputs)
      .def_ro("outputs", &HeadMatmul::outputs)
      .def_ro("first_row", &HeadMatmul::first_row)
      .def_ro("row_stride", &HeadMatmul::row_stride)
      .def_ro("transposed", &HeadMatmul::transposed);
  nb::class_<Slice>(m, "Slice")
      .def("__init__", make_slice, "memory"_a, "type"_a, "rows"_a, "columns"_a, "data"_a,
           "column"_a = 0, "scales"_a = nb::none(), "scale_type"_a = Type::f32, "group"_a = 1,
           "span"_a = 1, "first_row"_a = 0, "biases"_a = nb::none(), "bias"_a = nb::none(),
           "bias_type"_a = Type::f32, "packing"_a = Packing::rows, "zero_points"_a = nb::none(),
           "group_of"_a = nb::none(), "spare"_a = 0, "global_scale"_a = nb::none(),
           "global_divisor"_a = nb::none(), "grid"_a = nb::none(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 21>())
      .def_prop_ro("reordered", [](const Slice& slice) { return slice.matrix.order != nullptr; })
      .def("add_adapter", add_adapter, nb::keep_alive<1, 2>());

  nb::class_<CapturedMatmul>(m, "Matmul")
      .def(
          "__init__",
          [](CapturedMatmul* self, Machine& machine, const RowMap& map, const Rows& input,
             const Rows& output, const Memory& memory, Size scratch, Size size) {
            new (self) CapturedMatmul{machine, map, input, output, memory.at(scratch, size)};
          },
          nb::keep_alive<1, 3>())
      .def("run", &CapturedMatmul::run, Unlocked());

  machine.def("dequantize", dequantize)
      .def("dequantize_rows", dequantize_rows, Unlocked())
      .def("add_matmul", add_matmul, Unlocked())
      .def("factor", factor, Unlocked())
      .def(
          "round",
          [](Machine& machine, const Grid& grid, const std::vector<float>& clips, View weights,
             const Rows* factor, const Array<const std::int32_t>& order,
             const Array<std::int8_t, 2>& codes, View scales, View offsets) {
            return round_weights(
                machine, grid, clips, weights, factor, {order.data(), order.size()},
                {reinterpret_cast<Byte*>(codes.data()), codes.size()}, scales, offsets);
          },
          "grid"_a, "clips"_a, "weights"_a, "factor"_a.none(), "order"_a.noconvert(),
          "codes"_a.noconvert(), "scales"_a, "offsets"_a, Unlocked())
      .def(
          "unpack",
          [](Machine& machine, Slice& slice, const Memory& memory, Size repack_buffer, Size size) {
            unpack(machine, slice, memory.at(repack_buffer, size));
          },
          Unlocked())
      .def(
          "matmul_by_head",
          [](Machine& machine, const HeadMatmul& shape, const Slice& slice, const RowMap& map,
             View input, View output, const Memory& memory, Size scratch, Size size) {
            machine.run_and_capture([=, &machine, buffer = memory.at(scratch, size)](Size) {
              matmul_by_head(machine, shape, slice, map, input, output, buffer);
            });
          },
          Unlocked());
}

}  // namespace tightfit
