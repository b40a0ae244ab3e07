// What the Python bindings of every area share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "matmul.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tightfit {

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

inline const float* one_row(const Rows* row, Size columns) {
  require(!row || (row->rows == 1 && row->columns == columns), "a vector has the wrong size");
  return row ? row->data : nullptr;
}

// Wraps an operation that does not depend on the position, so that a decode graph captures it.
template <class... Arguments>
auto captured(void (*operation)(Machine&, Arguments...)) {
  return [=](Machine& machine, Arguments... arguments) {
    machine.run_and_capture([=, &machine](Size) { operation(machine, arguments...); });
  };
}

// Each adds its classes to the module, and its operations to `Machine`.
void bind_weights(nb::module_& m, nb::class_<Machine>& machine);
void bind_block_encoding(nb::module_& m, nb::class_<Machine>& machine);
void bind_rowwise(nb::module_& m, nb::class_<Machine>& machine);
void bind_moe(nb::module_& m, nb::class_<Machine>& machine);
void bind_attention(nb::module_& m, nb::class_<Machine>& machine);
void bind_entries(nb::module_& m, nb::class_<Machine>& machine);
void bind_recurrence(nb::module_& m, nb::class_<Machine>& machine);

}  // namespace tightfit
