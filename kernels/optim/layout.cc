#include "kernels/optim/layout.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "kernels/base/errors.h"

namespace paddle_ext::optim {
namespace {

constexpr int kDefaultAlignment = 128;
// Leaves room to round up, and to count bytes, without overflow.
constexpr int64_t kMaxElements = std::numeric_limits<int64_t>::max() / 16;

int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

int64_t ElementsPerUnit(int alignment, int element_size) {
  if (alignment <= 0) alignment = kDefaultAlignment;
  if ((alignment & (alignment - 1)) != 0 || alignment < element_size) {
    Fail("alignment must be a power of two and at least the element size (", element_size,
         " bytes), got alignment = ", alignment);
  }
  return alignment / element_size;
}

// Appends the group's parameters to `layout->offsets`, and returns its padded size.
int64_t PlaceGroup(const std::vector<ParamSpec>& params, Range positions, int alignment, int nranks,
                   Layout* layout) {
  const int64_t start = layout->offsets.back();
  int64_t size = 0;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const int64_t index = layout->order[position];
    const ParamSpec& param = params[index];
    if (param.numel <= 0) Fail("param[", index, "] is empty: it has ", param.numel, " elements");
    if (param.numel > kMaxElements - start - size) {
      Fail("param[", index, "] with ", param.numel, " elements does not fit in a flat buffer");
    }
    const int64_t unit = ElementsPerUnit(alignment, param.half ? 2 : 4);
    size = RoundUp(size + param.numel, position + 1 == positions.end ? unit * nranks : unit);
    layout->offsets.push_back(start + size);
  }
  return size;
}

}  // namespace

Range Clamp(Range range, Range bounds) {
  return {std::clamp(range.begin, bounds.begin, bounds.end),
          std::clamp(range.end, bounds.begin, bounds.end)};
}

Shard PlanShard(const std::vector<int64_t>& offsets, Range group, int rank, int nranks) {
  const int64_t start = offsets[group.begin];
  const int64_t size = (offsets[group.end] - start) / nranks;
  Shard shard{{start + rank * size, start + (rank + 1) * size}, {group.begin, group.begin}, {0}};
  for (int64_t position = group.begin; position < group.end; ++position) {
    const int64_t held = Clamp({offsets[position], offsets[position + 1]}, shard.elements).size();
    if (held == 0) continue;
    if (shard.positions.size() == 0) shard.positions.begin = position;
    shard.positions.end = position + 1;
    shard.offsets.push_back(shard.offsets.back() + held);
  }
  return shard;
}

std::array<int64_t, 8> Layout::ParamInfo() const {
  return {fp32.shard.positions.begin, fp32.shard.positions.size(),  //
          fp32.positions.size(),      fp32.local_decayed,           //
          half.shard.positions.begin, half.shard.positions.size(),  //
          half.positions.size(),      half.local_decayed};
}

Layout PlanLayout(const std::vector<ParamSpec>& params, int alignment, int rank, int nranks) {
  if (rank < 0 || rank >= nranks) {
    Fail("expected 0 <= rank < nranks, got rank = ", rank, ", nranks = ", nranks);
  }
  Layout layout;
  layout.order.resize(params.size());
  std::iota(layout.order.begin(), layout.order.end(), 0);
  std::sort(layout.order.begin(), layout.order.end(), [&](int64_t a, int64_t b) {
    return std::tuple(params[a].half, !params[a].decayed, a) <
           std::tuple(params[b].half, !params[b].decayed, b);
  });

  const int64_t fp32_count =
      std::count_if(params.begin(), params.end(), [](const ParamSpec& p) { return !p.half; });
  layout.fp32.positions = {0, fp32_count};
  layout.half.positions = {fp32_count, static_cast<int64_t>(params.size())};
  layout.offsets = {0};
  for (Group* group : {&layout.fp32, &layout.half}) {
    group->size = PlaceGroup(params, group->positions, alignment, nranks, &layout);
    group->shard = PlanShard(layout.offsets, group->positions, rank, nranks);
    group->local_decayed = std::count_if(layout.order.begin() + group->shard.positions.begin,
                                         layout.order.begin() + group->shard.positions.end,
                                         [&](int64_t index) { return params[index].decayed; });
  }
  return layout;
}

}  // namespace paddle_ext::optim
