#include "kernels/formula/plan.h"

#include <algorithm>
#include <limits>

namespace paddle_ext::formula {
namespace {

// How many rows a slot adds up. More would cost accuracy, and fewer would cost memory.
constexpr int64_t kLeastDepth = 8;
constexpr int64_t kMostDepth = 64;
constexpr int64_t kNarrow = 512;

using Arrays = std::vector<const Array*>;

int64_t CeilDiv(int64_t a, int64_t b) { return a / b + static_cast<int64_t>(a % b != 0); }

// Counted from the last axis, which is 0.
int64_t Trailing(const Array& array, size_t axis) {
  return axis < array.dims.size() ? array.dims[array.dims.size() - 1 - axis] : 1;
}

// An axis of the box, and the set of operands that are not broadcast along it.
struct Dimension {
  int64_t extent;
  uint32_t keepers;
};

Dimension DimensionAt(const Arrays& arrays, size_t axis) {
  Dimension dimension{1, 0};
  for (size_t i = 0; i < arrays.size(); ++i) {
    const int64_t extent = Trailing(*arrays[i], axis);
    if (extent != 1) dimension = {extent, dimension.keepers | 1U << i};
  }
  return dimension;
}

// The axes from `innermost` outwards, outermost first. Neighbours that no operand tells apart
// become one.
std::vector<Dimension> MergedDimensions(const Arrays& arrays, size_t innermost) {
  size_t rank = 0;
  for (const Array* array : arrays) rank = std::max(rank, array->dims.size());
  std::vector<Dimension> merged;
  for (size_t axis = rank; axis-- > innermost;) {
    const Dimension next = DimensionAt(arrays, axis);
    if (next.extent == 1) continue;
    if (!merged.empty() && merged.back().keepers == next.keepers) {
      merged.back().extent *= next.extent;
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

// The axes of rows, and then the columns. Sets the plan's sizes.
std::vector<Dimension> BoxOf(const Arrays& arrays, bool cuts_rows, Plan* plan) {
  const auto is_one_piece = [](const Array* array) { return array->length.pieces == 1; };
  std::vector<Dimension> box;
  plan->sizes.fill(1);
  if (cuts_rows && std::all_of(arrays.begin(), arrays.end(), is_one_piece)) {
    box = MergedDimensions(arrays, 0);
    if (box.empty()) box.push_back({1, ~0U});
    plan->sizes[0] = box.back().extent;
  } else {
    for (const Array* array : arrays) {
      const int64_t last = Trailing(*array, 0);
      if (last != 1) plan->sizes[array->length.size] = last / array->length.pieces;
    }
    Dimension columns{cuts_rows ? plan->sizes[0] : 1, 0};
    for (size_t i = 0; i < arrays.size(); ++i) {
      const auto [size, pieces] = arrays[i]->length;
      if (Trailing(*arrays[i], 0) == plan->sizes[size] * pieces) columns.keepers |= 1U << i;
    }
    box = MergedDimensions(arrays, 1);
    box.push_back(columns);
  }
  if (box.size() == 1) box.insert(box.begin(), {1, ~0U});
  return box;
}

// A tile is deep along the axes that `outputs` are summed over.
void ChooseTiles(const std::vector<Dimension>& box, uint32_t outputs, int64_t columns,
                 Tiling tiling, Plan* plan) {
  const int rows = static_cast<int>(box.size()) - 1;
  auto& axes = plan->axes;
  int64_t units = CeilDiv(box[rows].extent, columns);
  for (int a = 0; a <= rows; ++a) axes[a] = {box[a].extent, a < rows ? 1 : columns, 0};
  for (int a = 0; a < rows; ++a) units *= axes[a].extent;
  const int64_t depth = std::clamp(units / tiling.tasks, kLeastDepth, kMostDepth);
  const auto grow = [&](int a, int64_t factor) {
    axes[a].tile = std::max<int64_t>(1, std::min(axes[a].extent, axes[a].tile * factor));
  };
  for (int output = 0; output < kMostOperands; ++output) {
    for (int a = rows - 1; Has(outputs, output) && a >= 0; --a) {
      int64_t reached = 1;
      for (int b = 0; b < rows; ++b) reached *= Has(box[b].keepers, output) ? 1 : axes[b].tile;
      if (!Has(box[a].keepers, output)) grow(a, CeilDiv(depth, reached));
    }
  }
  if ((outputs & ~box[rows - 1].keepers) == 0 && plan->sizes[0] <= kNarrow) {
    grow(rows - 1, tiling.narrow_rows);
  }

  plan->rank = rows + 1;
  plan->tasks = plan->rows_in_tile = 1;
  for (int a = 0; a <= rows; ++a) {
    axes[a].tiles = CeilDiv(axes[a].extent, axes[a].tile);
    plan->tasks *= axes[a].tiles;
    if (a < rows) plan->rows_in_tile *= axes[a].tile;
  }
}

Access AccessTo(Element element) {
  if (element == Element::kFloat16) return Access::kFloat16;
  return element == Element::kBFloat16 ? Access::kBFloat16 : Access::kReal;
}

}  // namespace

Schedule::Schedule(const Call& call, Tiling tiling) {
  Arrays arrays;
  uint32_t outputs = 0;
  for (const Array& input : call.inputs) arrays.push_back(&input);
  for (const Array& output : call.outputs) {
    if (output.is_present) outputs |= 1U << arrays.size();
    arrays.push_back(&output);
  }
  const auto has_first_size = [](const Array* array) { return array->length.size == 0; };
  const bool cuts_rows = !call.reduces && std::all_of(arrays.begin(), arrays.end(), has_first_size);
  const std::vector<Dimension> box = BoxOf(arrays, cuts_rows, &plan_);
  const int64_t columns = cuts_rows ? tiling.columns : std::numeric_limits<int64_t>::max();
  ChooseTiles(box, outputs, columns, tiling, &plan_);

  plan_.is_double = call.inputs[0].element == Element::kFloat64;
  plan_.inputs = static_cast<int>(call.inputs.size());
  std::copy(call.attributes.begin(), call.attributes.end(), plan_.attributes.begin());
  for (size_t i = 0; i < arrays.size(); ++i) {
    uint32_t kept_axes = 0;
    for (size_t a = 0; a < box.size(); ++a) kept_axes |= Has(box[a].keepers, i) ? 1U << a : 0;
    AddOperand(*arrays[i], kept_axes, Has(outputs, i));
  }
}

void Schedule::AddOperand(const Array& array, uint32_t kept_axes, bool is_output) {
  Operand& operand = plan_.operands[plan_.count++];
  if (!array.is_present) return;
  operand.size = array.length.size;
  const int columns = plan_.rank - 1;
  const bool has_columns = Has(kept_axes, columns);
  const bool is_summed = is_output && array.length.pieces > 0 && kept_axes + 1 != 1U << plan_.rank;
  const Element real = plan_.is_double ? Element::kFloat64 : Element::kFloat32;
  const Element element = is_summed ? real : array.element;
  const Access access = is_summed ? Access::kAdded : AccessTo(element);
  operand.view = {static_cast<char*>(array.data), has_columns ? access : Access::kSingle, element};

  int64_t size = has_columns ? plan_.sizes[array.length.size] * array.length.pieces : 1;
  operand.strides[columns] = has_columns ? SizeOf(element) : 0;
  for (int a = columns - 1; a >= 0; --a) {
    if (!Has(kept_axes, a)) continue;
    operand.strides[a] = size * SizeOf(element);
    size *= plan_.axes[a].extent;
  }
  if (!is_summed) return;

  int64_t slots = 1;
  for (int a = columns; a >= 0; --a) {
    if (Has(kept_axes, a)) continue;
    operand.summed_axes |= 1U << a;
    operand.strides[a] = slots * size * SizeOf(element);
    slots *= plan_.axes[a].tiles;
  }
  Total total{{array.data, size, array.element}, {array.data, slots * size, element}, slots};
  if (slots != 1 || array.element != element) {
    total.slots.data = nullptr;
    loans_.push_back({plan_.count - 1, static_cast<int>(totals_.size()), scratch_bytes_});
    scratch_bytes_ += CeilDiv(total.slots.bytes(), 16) * 16;
  }
  totals_.push_back(total);
}

void Schedule::UseScratch(void* scratch) {
  for (const Loan& loan : loans_) {
    char* slots = static_cast<char*>(scratch) + loan.offset;
    plan_.operands[loan.operand].view.data = slots;
    totals_[loan.total].slots.data = slots;
  }
}

}  // namespace paddle_ext::formula
