// The Python bindings of the operations, as tightfit.ops._native. _native.pyi says what each does.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "delta_net.h"
#include "kv_encoding.h"
#include "linalg.h"
#include "matmul.h"
#include "moe.h"
#include "routing.h"
#include "rowwise.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tightfit;

namespace {

template <class T, int Rank = 1>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// Arrays cross into C++ once, as these objects, which keep them alive. Calls then cost no parsing.
struct Rows : View {
  Floats owner;

  explicit Rows(Floats array)
      : View{array.data(), Size(array.shape(0)), Size(array.shape(1)), array.stride(0)},
        owner(array) {
    require(columns <= 1 || array.stride(1) == 1, "a row must be contiguous");
  }
};

struct Memory {
  Array<Byte> owner;

  std::span<Byte> at(Size offset, Size size) const {
    require(0 <= offset && 0 <= size && offset + size <= Size(owner.size()), "outside the memory");
    return {owner.data() + offset, std::size_t(size)};
  }
};

struct Phases {
  std::vector<Phase> values;
  RowMap identity;

  explicit Phases(const std::vector<bool>& decode) {
    for (bool flag : decode) values.push_back(flag ? Phase::decode : Phase::prefill);
    identity = RowMap::identity(values);
  }
};

using Basis = std::optional<Array<const float, 3>>;  // [1 or heads, lines, padded lanes]

// A `Coding` that keeps its arrays alive.
struct OwnedCoding : Coding {
  std::optional<Array<const float>> levels_owner;
  Basis basis_owner, back_owner;

  // The bases are not in the pages, so `Pages` cannot check their sizes.
  const Coding& checked(const Heads& heads) const {
    const auto fits = [&](const Basis& array, Size lines, Size lanes) {
      return array && (array->shape(0) == 1 || Size(array->shape(0)) == heads.kv) &&
             Size(array->shape(1)) == lines && Size(array->shape(2)) == padded(lanes);
    };
    require(!basis || (fits(basis_owner, heads.dim, width) && fits(back_owner, width, heads.dim)),
            "a basis does not fit the heads");
    return *this;
  }
};

void make_coding(OwnedCoding* self, int bits, Size width, Size group, Size segments, Size codes,
                 Size mean, Size own_basis, Size own_levels, Size scales, Size zeros,
                 std::optional<Array<const float>> levels, Basis basis, Basis back) {
  require(!levels || (bits <= 4 && levels->size() == 1u << bits), "each code needs a level");
  const auto data = [](const auto& array) { return array ? array->data() : nullptr; };
  const Size stride = basis && basis->shape(0) > 1 ? basis->stride(0) : 0;
  new (self) OwnedCoding{{bits, width, group, segments, codes, mean, own_basis, own_levels, scales,
                          zeros, data(levels), data(basis), data(back), stride},
                         levels,
                         basis,
                         back};
}

void make_pages(Pages* self, const Heads& heads, const Array<Byte, 3>& exact,
                const Array<Byte, 3>& encoded, const OwnedCoding& keys, const OwnedCoding& values,
                const Array<const std::int32_t, 2>& table) {
  const auto pool = [&](const Array<Byte, 3>& records) {
    require(Size(records.shape(1)) == heads.kv && table.shape(1) == 3, "the pages do not fit");
    return PagePool{records.data(), Size(records.shape(0)), Size(records.shape(2)),
                    keys.checked(heads), values.checked(heads)};
  };
  new (self) Pages(heads, pool(exact), pool(encoded),
                   {reinterpret_cast<const Pages::TableEntry*>(table.data()), table.shape(0)});
}

struct States {
  Array<float, 3> pool;  // [slots, layers, floats]
  std::vector<std::tuple<Size, Size, std::optional<Size>, Size>> sequences;

  std::vector<StateSpan> spans(const DeltaHeads& heads, Size layer) const {
    const Size slots = pool.shape(0), layers = pool.shape(1), floats = pool.shape(2);
    std::vector<StateSpan> found;
    for (const auto& [rows, position, slot, tentative] : sequences) {
      require(!slot || (0 <= *slot && *slot < slots && 0 <= layer && layer < layers &&
                        floats >= heads.state_floats()),
              "no such state");
      found.push_back({rows, position,
                       slot ? pool.data() + (*slot * layers + layer) * floats : nullptr,
                       tentative});
    }
    return found;
  }
};

const float* one_row(const Rows* row, Size columns) {
  require(!row || (row->rows == 1 && row->columns == columns), "a vector has the wrong size");
  return row ? row->data : nullptr;
}

using SequenceRows = std::tuple<const Pages*, Size, Size, Size>;  // first row, rows, position

// Splits each sequence's rows into a span for each run of one phase.
std::vector<Span> spans_of(const Phases& phases, const std::vector<SequenceRows>& sequences) {
  std::vector<Span> spans;
  for (const auto& [pages, first, rows, position] : sequences) {
    require(pages && first >= 0 && first + rows <= std::ssize(phases.values), "no such rows");
    for (Size row = first; row < first + rows; ++row) {
      if (row == first || phases.values[row] != spans.back().phase)
        spans.push_back({pages, row, 0, position + row - first, phases.values[row]});
      ++spans.back().rows;
    }
  }
  require(!spans.empty(), "there are no rows");
  return spans;
}

void attend(Machine& machine, View qkv, const Phases& phases,
            const std::vector<SequenceRows>& sequences, View out, const Rows* sinks) {
  const std::vector<Span> spans = spans_of(phases, sequences);
  const float* scores = one_row(sinks, spans[0].pages->heads.queries);
  machine.run_and_capture([=, &machine](Size shift) {
    std::vector<Span> moved = spans;
    for (Span& span : moved) span.position += shift;
    attention(machine, qkv, scores, moved, out);
  });
}

void attend_in_range(Machine& machine, View qkv, const Phases& phases, const SequenceRows& sequence,
                     Size first_page, const Array<const std::int64_t>& offsets,
                     const Array<Byte>& window, View carried, View out, const Rows* sinks) {
  const std::vector<Span> spans = spans_of(phases, {sequence});
  const PageRange range{
      first_page, {offsets.data(), offsets.size()}, {window.data(), window.size()}, carried};
  attention_in_range(machine, qkv, one_row(sinks, spans[0].pages->heads.queries), spans, range,
                     out);
}

// Wraps an operation that does not depend on the position, so that a decode graph captures it.
template <class... Arguments>
auto captured(void (*operation)(Machine&, Arguments...)) {
  return [=](Machine& machine, Arguments... arguments) {
    machine.run_and_capture([=, &machine](Size) { operation(machine, arguments...); });
  };
}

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

void route_and_run_experts(Machine& machine, const ExpertBank& bank, const Router& router,
                           View logits, const Rows* bias, const Phases& phases, View x,
                           View gate_up, View choices, const Memory& memory, Size scratch,
                           Size size, View out) {
  const MoeBuffers buffers{gate_up, choices, memory.at(scratch, size)};
  const float* added = one_row(bias, logits.columns);
  machine.run_and_capture([=, &machine, &bank, values = phases.values](Size) {
    fused_moe(machine, bank, Routing(router, logits, added, values), x, buffers, out);
  });
}

void make_machine(Machine* self, const std::string& isa, int threads) {
  for (const Kernels* kernels : supported_kernels())
    if (isa == kernels->name) return void(new (self) Machine(*kernels, threads));
  require(false, "this CPU does not run that instruction set");
}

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
  if (type == Type::e2m1 && scale_type == Type::e4m3) type = Type::e2m1_by_16;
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

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a model may well be alive at exit
  nb::exception<std::domain_error>(m, "BadGroups", PyExc_ValueError);
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_TAPS") = kMaxTaps;
  m.attr("CARRIED_FLOATS") = kCarriedFloats;
  m.attr("ROW_PANEL") = kRowPanel;
  m.def("prepared_bytes", prepared_bytes);
  m.def("attention_bytes", attention_bytes);
  m.def("adapter_bytes", adapter_bytes);
  m.def("rounding_bytes", rounding_bytes);
  m.def("draw", [](const Array<const float>& scores, float floor, std::uint64_t seed,
                   std::uint64_t position) {
    return draw({scores.data(), scores.size()}, floor, seed, position);
  });
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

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
  nb::enum_<Gate::Kind>(m, "GateKind")
      .value("silu", Gate::silu)
      .value("gelu", Gate::gelu)
      .value("clamped", Gate::clamped);

  nb::class_<View>(m, "View");
  nb::class_<Rows, View>(m, "Rows").def(nb::init<Floats>(), "array"_a.noconvert());
  nb::class_<Memory>(m, "Memory").def(nb::init<Array<Byte>>(), "array"_a.noconvert());
  nb::class_<RowMap>(m, "RowMap");
  nb::class_<DecodeGraph>(m, "CpuDecodeGraph")
      .def(nb::init<>())
      .def("replay", &DecodeGraph::replay, Unlocked());
  nb::class_<ExpertBank>(m, "CpuExpertBank")
      .def(nb::init<decltype(ExpertBank::gate_up), decltype(ExpertBank::down), Gate, bool>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Phases>(m, "Phases")
      .def(nb::init<const std::vector<bool>&>())
      .def_ro("identity", &Phases::identity);
  nb::class_<OwnedCoding>(m, "Coding")
      .def("__init__", make_coding, "bits"_a, "width"_a, "group"_a, "segments"_a, "codes"_a,
           "mean"_a = -1, "own_basis"_a = -1, "own_levels"_a = -1, "scales"_a = -1, "zeros"_a = -1,
           "levels"_a.noconvert() = nb::none(), "basis"_a.noconvert() = nb::none(),
           "back"_a.noconvert() = nb::none())
      .def_ro("bits", &OwnedCoding::bits)
      .def_ro("width", &OwnedCoding::width)
      .def_ro("group", &OwnedCoding::group)
      .def_ro("codes", &OwnedCoding::codes)
      .def_ro("mean", &OwnedCoding::mean)
      .def_ro("scales", &OwnedCoding::scales)
      .def_ro("zeros", &OwnedCoding::zeros);
  nb::class_<Pages>(m, "Pages")
      .def("__init__", make_pages, "heads"_a, "exact"_a.noconvert(), "encoded"_a.noconvert(),
           "keys"_a, "values"_a, "table"_a, nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>());
  nb::class_<States>(m, "States")
      .def(nb::init<decltype(States::pool), decltype(States::sequences)>());
  nb::class_<Gate>(m, "Gate")
      .def(nb::init<Gate::Kind, float, float>(), "kind"_a, "sharpness"_a = 1, "limit"_a = 0)
      .def_ro("kind", &Gate::kind)
      .def_ro("sharpness", &Gate::sharpness)
      .def_ro("limit", &Gate::limit);
  nb::class_<Router>(m, "Router")
      .def(nb::init<Size, bool, bool, float, Size, Size>(), "top"_a, "renormalize"_a,
           "sigmoid"_a = false, "scale"_a = 1, "groups"_a = 1, "top_groups"_a = 1)
      .def_ro("top", &Router::top)
      .def_ro("renormalize", &Router::renormalize)
      .def_ro("sigmoid", &Router::sigmoid)
      .def_ro("scale", &Router::scale)
      .def_ro("groups", &Router::groups)
      .def_ro("top_groups", &Router::top_groups);
  nb::class_<Grid>(m, "Grid").def(nb::init<int, Size, Offset, Type>());
  nb::class_<HeadMatmul>(m, "HeadMatmul")
      .def(nb::init<Size, Size, Size, Size, Size, bool>())
      .def_ro("heads", &HeadMatmul::heads)
      .def_ro("inputs", &HeadMatmul::inputs)
      .def_ro("outputs", &HeadMatmul::outputs)
      .def_ro("first_row", &HeadMatmul::first_row)
      .def_ro("row_stride", &HeadMatmul::row_stride)
      .def_ro("transposed", &HeadMatmul::transposed);
  nb::class_<Heads>(m, "Heads")
      .def(nb::init<Size, Size, Size, float, Size, std::vector<float>, float, bool, bool, Size>(),
           "queries"_a, "kv"_a, "dim"_a, "scale"_a, "window"_a, "frequencies"_a, "amplitude"_a,
           "adjacent"_a = false, "gated"_a = false, "latent"_a = 0)
      .def_prop_ro("inputs", &Heads::inputs)
      .def_prop_ro("outputs", &Heads::outputs)
      .def_ro("kv", &Heads::kv)
      .def_ro("queries", &Heads::queries)
      .def_ro("scale", &Heads::scale)
      .def_ro("window", &Heads::window)
      .def_ro("amplitude", &Heads::amplitude)
      .def_ro("gated", &Heads::gated)
      .def_ro("dim", &Heads::dim)
      .def_ro("latent", &Heads::latent)
      .def_ro("adjacent", &Heads::adjacent)
      .def_ro("frequencies", &Heads::frequencies);
  nb::class_<DeltaHeads>(m, "DeltaHeads")
      .def(nb::init<Size, Size, Size, Size, Size, float, bool>(), "key_heads"_a, "value_heads"_a,
           "key_dim"_a, "value_dim"_a, "taps"_a, "eps"_a, "tiled"_a = false)
      .def_prop_ro("outputs", &DeltaHeads::values)
      .def_ro("key_heads", &DeltaHeads::key_heads)
      .def_ro("value_heads", &DeltaHeads::value_heads)
      .def_ro("key_dim", &DeltaHeads::key_dim)
      .def_ro("value_dim", &DeltaHeads::value_dim)
      .def_ro("taps", &DeltaHeads::taps)
      .def_ro("eps", &DeltaHeads::eps)
      .def_ro("tiled", &DeltaHeads::tiled)
      .def_prop_ro("state_bytes", [](const DeltaHeads& heads) { return 4 * heads.state_floats(); });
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

  nb::class_<Machine>(m, "Machine")
      .def("__init__", make_machine)
      .def("rms_norm", captured(rms_norm), Unlocked())
      .def("add", captured(add), Unlocked())
      .def("add_gated", captured(add_gated), Unlocked())
      .def("scale", captured(scale), Unlocked())
      .def("gate", captured(gate), Unlocked())
      .def("fused_moe", route_and_run_experts, "bank"_a, "router"_a, "logits"_a, "bias"_a.none(),
           "phases"_a, "x"_a, "gate_up"_a, "choices"_a, "memory"_a, "scratch"_a, "size"_a, "out"_a,
           Unlocked())
      .def(
          "capture", [](Machine& machine, DecodeGraph* graph) { machine.capturing = graph; },
          "graph"_a.none())
      .def("dequantize", dequantize)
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
            matmul_by_head(machine, shape, slice, map, input, output, memory.at(scratch, size));
          },
          Unlocked())
      .def("attention", attend, "qkv"_a, "phases"_a, "spans"_a, "out"_a, "sinks"_a = nb::none(),
           Unlocked())
      .def("attention_in_range", attend_in_range, "qkv"_a, "phases"_a, "span"_a, "first_page"_a,
           "offsets"_a, "window"_a.noconvert(), "carried"_a, "out"_a, "sinks"_a = nb::none(),
           Unlocked())
      .def(
          "encode_evenly",
          [](Machine& machine, const Pages& pages, Size page, bool keys, const Array<Byte>& to) {
            return encode_evenly(machine, pages, page, keys, {to.data(), to.size()});
          },
          Unlocked())
      .def(
          "delta_net",
          [](Machine& machine, const DeltaHeads& heads, View x, View convolution, View log_decay,
             View step_bias, View norm, const States& states, Size layer, View out) {
            machine.run_and_capture([=, &machine, spans = states.spans(heads, layer)](Size) {
              delta_net(machine, heads, {convolution, log_decay, step_bias, norm}, x, spans, out);
            });
          },
          Unlocked());

  nb::class_<CapturedMatmul>(m, "Matmul")
      .def(
          "__init__",
          [](CapturedMatmul* self, Machine& machine, const RowMap& map, const Rows& input,
             const Rows& output, const Memory& memory, Size scratch, Size size) {
            new (self) CapturedMatmul{machine, map, input, output, memory.at(scratch, size)};
          },
          nb::keep_alive<1, 3>())
      .def("run", &CapturedMatmul::run, Unlocked());

  nb::class_<Routing>(m, "CpuRouting")
      .def(
          "__init__",
          [](Routing* self, const Router& router, View logits, const Phases& phases,
             const Rows* bias) {
            new (self) Routing(router, logits, one_row(bias, logits.columns), phases.values);
          },
          "router"_a, "logits"_a, "phases"_a, "bias"_a = nb::none())
      .def("loads", &Routing::loads)
      .def("choices", &Routing::choices)
      .def("wave", &Routing::wave)
      .def(
          "combine",
          [](const Routing& routing, Machine& machine, const Rows& choices, const Rows& out) {
            routing.combine(machine, choices, out);
          },
          Unlocked());
}
