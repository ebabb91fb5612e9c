// Divides a call of a formula's kernel into tasks, for either device.
//
// The axes of all tensors broadcast to one box of rows and columns, and a task is a tile of it. A
// gradient that has fewer elements than the box is summed in two stages: each task adds its rows to
// a slot of its own, and then the slots are added in order, in double precision. The tiles depend
// only on the shapes, so no sum depends on which thread took which task.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/base/inline.h"
#include "kernels/formula/view.h"

namespace paddle_ext::formula {

// A Plan must fit in the 4 KB of a CUDA kernel's arguments. codegen/check/compute.py knows these.
constexpr int kMostOperands = 32;
constexpr int kMostAttributes = 32;
constexpr int kMostAxes = 9;

// Sets of axes and of operands have a bit for each.
PADDLE_EXT_INLINE bool Has(uint32_t set, size_t member) { return (set >> member & 1) != 0; }

// A last axis is `pieces` times one of the formula's sizes. With no pieces, it is one number.
struct Length {
  int size;
  int pieces;
};

// A contiguous tensor. A last axis of 1 is stretched to its length.
struct Array {
  bool is_present = false;
  void* data = nullptr;
  Element element = Element::kFloat32;
  std::vector<int64_t> dims;
  Length length{};
};

// The shapes must broadcast. All tensors are float64, or none is.
struct Call {
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  std::vector<double> attributes;
  bool reduces = false;  // whether a row must be seen whole
};

struct Axis {
  int64_t extent;
  int64_t tile;
  int64_t tiles;
};

struct Operand {
  View view;
  int size;                                // which of the plan's sizes its pieces have
  uint32_t summed_axes;                    // whose strides are from tile to tile
  std::array<int64_t, kMostAxes> strides;  // in bytes
};

// A row of a task, or its part in that task.
struct Position {
  int64_t first_column;
  int64_t rows_left;  // in the task, along the innermost axis of rows. Not positive outside the box
};

struct Plan {
  bool is_double;
  int rank;                          // at least 2
  std::array<Axis, kMostAxes> axes;  // the last is the columns
  int64_t tasks;
  int64_t rows_in_tile;
  std::array<int64_t, kMostOperands / 2> sizes;
  int inputs;
  int count;
  std::array<Operand, kMostOperands> operands;  // the inputs, then the outputs
  std::array<double, kMostAttributes> attributes;

  PADDLE_EXT_INLINE int64_t Columns(int size, int64_t first_column) const {
    const int64_t left = sizes[size] - first_column;
    return left < axes[rank - 1].tile ? left : axes[rank - 1].tile;
  }

  int64_t MostColumns() const {
    int64_t most = 0;
    for (int size = 0; size < kMostOperands / 2; ++size) most = std::max(most, Columns(size, 0));
    return most;
  }

  // In bytes, from a row of a task to the next along the innermost axis of rows.
  PADDLE_EXT_INLINE int64_t RowStep(int operand) const {
    return Has(operands[operand].summed_axes, rank - 2) ? 0 : operands[operand].strides[rank - 2];
  }

  // Sets the first `used` views to a row of a task.
  PADDLE_EXT_INLINE Position Locate(int64_t task, int64_t row, View* views, int used) const {
    for (int i = 0; i < used; ++i) views[i] = operands[i].view;
    Position position{0, 1};
    for (int a = rank - 1; a >= 0; --a) {
      const Axis& axis = axes[a];
      const int64_t tile = TakeDigit(&task, axis.tiles);
      const int64_t within = a == rank - 1 ? 0 : TakeDigit(&row, axis.tile);
      const int64_t index = tile * axis.tile + within;
      if (a == rank - 1) {
        position.first_column = index;
      } else if (index >= axis.extent) {
        return {0, 0};
      } else if (a == rank - 2) {
        const int64_t left = axis.extent - index;
        position.rows_left = left < axis.tile - within ? left : axis.tile - within;
      }
      for (int i = 0; i < used; ++i) {
        const bool is_summed = Has(operands[i].summed_axes, a);
        views[i].data += (is_summed ? tile : index) * operands[i].strides[a];
      }
    }
    return position;
  }

 private:
  // Most digits need no division, which is slow on a GPU.
  PADDLE_EXT_INLINE static int64_t TakeDigit(int64_t* number, int64_t base) {
    if (base == 1) return 0;
    const int64_t whole = *number;
    *number = whole < base ? 0 : whole / base;
    return whole - *number * base;
  }
};

// The second stage of a gradient's sum. The slots must be zeroed before the tasks run.
struct Total {
  Span output;
  Span slots;  // each as large as the output. They are the output itself if it can be the only one
  int64_t count;
};

// What suits a device.
struct Tiling {
  int64_t columns;      // the most in a tile, unless a row must be seen whole
  int64_t tasks;        // enough to keep it busy
  int64_t narrow_rows;  // how many short rows make a task
};

class Schedule {
 public:
  Schedule(const Call& call, Tiling tiling);

  int64_t scratch_bytes() const { return scratch_bytes_; }
  // Puts the slots in that many bytes, aligned to 16.
  void UseScratch(void* scratch);

  const Plan& plan() const { return plan_; }
  const std::vector<Total>& totals() const { return totals_; }

 private:
  struct Loan {
    int operand;
    int total;
    int64_t offset;
  };

  void AddOperand(const Array& array, uint32_t kept_axes, bool is_output);

  Plan plan_{};
  std::vector<Total> totals_;
  std::vector<Loan> loans_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace paddle_ext::formula
