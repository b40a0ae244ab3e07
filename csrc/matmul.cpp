#include "matmul.h"

#include <algorithm>

namespace tightfit {
namespace {

// Tokens that meet a panel before the next is packed: enough to hide the packing, and few enough
// that their prepared rows stay in the cache.
constexpr Size kTokenBlock = 264;

// Outputs in a unit of work. Where there are panels, this is a whole number of them on every
// instruction set. A decoder takes several tokens through panels in decode too.
constexpr Size unit_of(const Matrix& w, Phase phase) {
  if (phase == Phase::prefill) return 64;
  return traits_of(w.type).path == Path::decoder ? 32 : 16;
}

void add_bias(const Kernels& kernels, const Slice& slice, Size begin, Size end,
              std::span<const Row> rows) {
  constexpr Size kRun = 256;
  for (Size first = begin; first < end; first += kRun) {
    const Size count = std::min(kRun, end - first);
    float bias[kRun];
    kernels.matrix.dequantize_row(
        {slice.bias_type, 1, count, slice.bias + first * bits_of(slice.bias_type) / 8}, 0, bias);
    for (const Row& row : rows) kernels.add_scaled(row.output + first, bias, 1, count);
  }
}

// Tokens that meet one head's weights together. Their inputs and outputs stay in the cache.
constexpr Size kHeadTokens = 88;
static_assert(kHeadTokens * prepared_bytes(kMaxHeadDim) <= attention_scratch_bytes(128));

// Computes x @ w.T for one head. Each row's input is plain floats.
void multiply_head(const Kernels& kernels, const Slice& head, Phase phase,
                   std::span<const Row> rows) {
  const Matrix& w = head.matrix;
  const Size count = std::ssize(rows), stride = prepared_bytes(w.columns);
  Byte* prepared = thread_scratch(count * stride);
  Row tile[kHeadTokens];
  for (Size i = 0; i < count; ++i, prepared += stride) {
    kernels.matrix.prepare(w, phase, reinterpret_cast<const float*>(rows[i].input), prepared);
    tile[i] = {prepared, rows[i].output};
  }
  kernels.matrix.matmul(w, phase, 0, w.rows, tile, count);
  for (const Adapter& adapter : head.adapters)
    for (Size done = 0; done < count; done += kAdapterTileRows)
      apply_adapter(kernels, adapter, phase,
                    rows.subspan(done, std::min(kAdapterTileRows, count - done)));
}

// Computes x @ w for one head, which is the same in both phases.
void multiply_head_transposed(const Kernels& kernels, const Slice& head,
                              std::span<const Row> rows) {
  const Size count = std::ssize(rows);
  kernels.matrix.matmul_transposed(head.matrix, rows.data(), count);
  for (const Adapter& adapter : head.adapters)
    for (Size done = 0; done < count; done += kAdapterTileRows)
      apply_adapter_transposed(kernels, adapter,
                               rows.subspan(done, std::min(kAdapterTileRows, count - done)));
}

}  // namespace

RowMap RowMap::identity(std::span<const Phase> phases) {
  RowMap map;
  for (Phase phase : {Phase::prefill, Phase::decode})
    for (std::int32_t row = 0; row < std::ssize(phases); ++row)
      if (phases[row] == phase) map.entries.push_back({row, row});
  map.groups.push_back({0, std::ranges::count(phases, Phase::prefill), std::ssize(map.entries)});
  return map;
}

Matmul::Matmul(Machine& machine, const RowMap& map, View input, View output,
               std::span<Byte> scratch)
    : machine_(machine),
      map_(map),
      input_(input),
      output_(output),
      scratch_(scratch.data()),
      prepared_for_(map.groups.size()) {
  require(std::ssize(scratch) >= std::ssize(map.entries) * prepared_bytes(input.columns),
          "the scratch is too small for the prepared input");
  for (const auto [source, target] : map.entries)
    require(source < input.rows && target < output.rows, "the map names a row that is not there");
}

void Matmul::run(const std::vector<std::vector<const Slice*>>& slices) {
  require(slices.size() == map_.groups.size(), "each group of rows needs a list of slices");
  Size left = 0;
  for (const auto& group : slices) {
    for (const Slice* slice : group) {
      require(slice && !slice->packed, "a slice is missing or still packed");
      require(slice->matrix.columns == input_.columns &&
                  slice->column + slice->matrix.rows <= output_.columns,
              "a slice does not fit the matmul");
      ++left;
    }
  }
  // In a round, each group takes as many slices as can share one preparation of its input.
  std::vector<std::size_t> taken(slices.size());
  while (left) {
    std::vector<Task> tasks;
    tasks.reserve(left);
    std::vector<const Matrix*> unprepared(slices.size());
    for (std::size_t index = 0; index < slices.size(); ++index) {
      const RowMap::Group group = map_.groups[index];
      for (const std::size_t lead = taken[index]; taken[index] < slices[index].size();
           ++taken[index], --left) {
        const Slice* slice = slices[index][taken[index]];
        const Matrix& matrix = slice->matrix;
        if (matrix.order || prepared_for_[index] != matrix.type) {
          if (taken[index] != lead) break;
          unprepared[index] = &matrix;
          prepared_for_[index] = matrix.order ? std::nullopt : std::optional(matrix.type);
        }
        const auto add = [&](Phase phase, Size from, Size to) {
          for (Size first = from; first < to; first += kTokenBlock) {
            const Size before = tasks.empty() ? 0 : tasks.back().end_unit;
            tasks.push_back({slice, phase, first, std::min(kTokenBlock, to - first),
                             before + ceil_div(matrix.rows, unit_of(matrix, phase))});
          }
        };
        add(Phase::prefill, group.begin, group.first_decode);
        add(Phase::decode, group.first_decode, group.end);
      }
    }
    prepare(unprepared);
    multiply(tasks);
    add_adapters(tasks);
  }
}

// Prepares the input rows. `matrices` has, for each group, the matrix to prepare for, or null.
void Matmul::prepare(std::span<const Matrix* const> matrices) {
  if (std::ranges::count(matrices, nullptr) == std::ssize(matrices)) return;
  const Size columns = input_.columns;
  constexpr Size kCost = 4;  // of preparing a float, in additions
  each_row(machine_, std::ssize(map_.entries), kCost * columns, [&](Size entry) {
    const auto group = std::ranges::upper_bound(map_.groups, entry, {}, &RowMap::Group::end);
    const Phase phase = entry < group->first_decode ? Phase::prefill : Phase::decode;
    if (const Matrix* matrix = matrices[group - map_.groups.begin()])
      machine_.kernels.matrix.prepare(*matrix, phase, input_[map_.entries[entry].source],
                                      scratch_ + entry * prepared_bytes(columns));
  });
}

void Matmul::multiply(std::span<const Task> tasks) {
  if (tasks.empty()) return;
  const Size stride = prepared_bytes(input_.columns);
  // A few tokens' time goes with the bytes of weights, so a narrow matrix needs several units.
  const Size range_columns = is_float(tasks[0].slice->matrix.type) ? 512 : 2048;
  const Size grain = std::ssize(map_.entries) > 16 ? 1 : 1 + range_columns / input_.columns;
  machine_.pool.run(tasks.back().end_unit, grain, [&](Size begin, Size end) {
    auto task = std::ranges::upper_bound(tasks, begin, {}, &Task::end_unit);
    for (; begin < end; begin = task++->end_unit) {
      Row rows[kTokenBlock];
      for (Size i = 0, entry = task->first; i < task->count; ++i, ++entry)
        rows[i] = {scratch_ + entry * stride,
                   output_[map_.entries[entry].target] + task->slice->column};
      const Matrix& matrix = task->slice->matrix;
      const Size unit = unit_of(matrix, task->phase),
                 origin = task->end_unit - ceil_div(matrix.rows, unit);
      const Size first = (begin - origin) * unit,
                 stop = std::min(matrix.rows, (end - origin) * unit);
      machine_.kernels.matrix.matmul(matrix, task->phase, first, stop, rows, task->count);
      if (task->slice->bias)
        add_bias(machine_.kernels, *task->slice, first, stop, std::span(rows, task->count));
    }
  });
}

void Matmul::add_adapters(std::span<const Task> tasks) {
  std::vector<Task> tiles;
  for (const Task& task : tasks)
    for (Size done = 0; !task.slice->adapters.empty() && done < task.count;
         done += kAdapterTileRows)
      tiles.push_back({task.slice, task.phase, task.first + done,
                       std::min(kAdapterTileRows, task.count - done), 0});
  machine_.pool.run(std::ssize(tiles), 1, [&](Size begin, Size end) {
    for (const Task& tile : std::span(tiles).subspan(begin, end - begin)) {
      Row rows[kAdapterTileRows];
      for (Size i = 0; i < tile.count; ++i) {
        const auto [source, target] = map_.entries[tile.first + i];
        rows[i] = {reinterpret_cast<const Byte*>(input_[source]),
                   output_[target] + tile.slice->column};
      }
      for (const Adapter& adapter : tile.slice->adapters)
        apply_adapter(machine_.kernels, adapter, tile.phase, std::span(rows, tile.count));
    }
  });
}

void matmul_by_head(Machine& machine, const HeadMatmul& shape, const Slice& slice,
                    const RowMap& map, View input, View output, std::span<Byte> scratch) {
  const Matrix& w = slice.matrix;
  const Size rows = shape.transposed ? shape.inputs : shape.outputs;
  require(!slice.packed && shape.heads > 0 && rows > 0 && shape.first_row >= 0 &&
              shape.first_row + rows <= shape.row_stride &&
              shape.heads * shape.row_stride == w.rows &&
              w.columns == (shape.transposed ? shape.outputs : shape.inputs) &&
              (!shape.transposed || w.columns <= kMaxTransposedColumns) &&
              shape.inputs <= input.columns / shape.heads &&
              shape.outputs <= output.columns / shape.heads && input.rows == output.rows,
          "the heads do not fit the matmul");
  const auto weights = [&](Size head) {
    const Size first = shape.first_row + head * shape.row_stride;
    Slice part{w.part(first, rows)};
    for (const Adapter& adapter : slice.adapters)
      part.adapters.push_back(adapter.part(first, rows));
    return part;
  };
  const auto share = [&](View all, Size head, Size columns) {
    return View{all.data + head * (all.columns / shape.heads), all.rows, columns, all.stride};
  };
  if (!shape.transposed && shape.inputs > kMaxHeadDim) {  // each is a large matmul by itself
    for (Size head = 0; head < shape.heads; ++head) {
      const Slice part = weights(head);
      Matmul(machine, map, share(input, head, shape.inputs), share(output, head, shape.outputs),
             scratch)
          .run({{&part}});
    }
    return;
  }

  require(map.groups.size() == 1, "the heads need one group of rows");
  for (const auto [source, target] : map.entries)
    require(source < input.rows && target < output.rows, "the map names a row that is not there");
  std::vector<std::pair<Phase, Interval>> tiles;  // of the map's entries
  const auto divide = [&](Phase phase, Size from, Size to) {
    for (Size first = from; first < to; first += kHeadTokens)
      tiles.push_back({phase, {first, std::min(first + kHeadTokens, to)}});
  };
  divide(Phase::prefill, map.groups[0].begin, map.groups[0].first_decode);
  divide(Phase::decode, map.groups[0].first_decode, map.groups[0].end);
  machine.pool.run(shape.heads * std::ssize(tiles), 1, [&](Size begin, Size end) {
    for (Size task = begin; task < end; ++task) {
      const Size head = task / std::ssize(tiles);
      const auto [phase, entries] = tiles[task % std::ssize(tiles)];
      const View x = share(input, head, shape.inputs), y = share(output, head, shape.outputs);
      Row tile[kHeadTokens];
      for (Size i = 0; i < entries.size(); ++i) {
        const auto [source, target] = map.entries[entries.first + i];
        tile[i] = {reinterpret_cast<const Byte*>(x[source]), y[target]};
      }
      if (shape.transposed)
        multiply_head_transposed(machine.kernels, weights(head), std::span(tile, entries.size()));
      else
        multiply_head(machine.kernels, weights(head), phase, std::span(tile, entries.size()));
    }
  });
}

}  // namespace tightfit
