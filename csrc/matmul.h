// Matmuls of activations by stored weights: one matrix for all rows, or one expert for each group
// of rows.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "slice.h"

namespace tightfit {

// Which row of the input goes to which row of the output, in groups that share their weights.
struct RowMap {
  struct Entry {
    std::int32_t source, target;
  };
  struct Group {
    Size begin, first_decode, end;  // prefill entries come first
  };
  std::vector<Entry> entries;
  std::vector<Group> groups;

  static RowMap identity(std::span<const Phase> phases);
};

// A matmul in progress. Its slices may come in several calls, as they arrive from disk, and the
// input is prepared once for all of them.
class Matmul {
 public:
  Matmul(Machine& machine, const RowMap& map, View input, View output, std::span<Byte> scratch);

  // Multiplies by more of the weights: a list of slices for each group of the map.
  void run(const std::vector<std::vector<const Slice*>>& slices);

 private:
  // One slice, times a block of rows that have one phase.
  struct Task {
    const Slice* slice;
    Phase phase;
    Size first, count;  // entries of the map
    Size end_unit;      // of the job, whose units are a few outputs each
  };

  void prepare(std::span<const Matrix* const> matrices);
  void multiply(std::span<const Task> tasks);
  void add_adapters(std::span<const Task> tasks);

  Machine& machine_;
  const RowMap& map_;
  View input_, output_;
  Byte* scratch_;
  std::vector<std::optional<Type>> prepared_for_;  // by group
};

// The shape of a small matmul for each head. Head h has an equal share of the input's and the
// output's columns, and its weights begin at row `first_row + h * row_stride`.
struct HeadMatmul {
  Size heads, inputs, outputs, first_row, row_stride;
  bool transposed;  // a head's weights are [inputs, outputs]
};

void matmul_by_head(Machine& machine, const HeadMatmul& shape, const Slice& slice,
                    const RowMap& map, View input, View output, std::span<Byte> scratch);

}  // namespace tightfit
