#include "kernels/cpu/formula/run.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {
namespace {

using formula::Has;
using formula::kMostOperands;
using formula::Plan;
using formula::View;

int ThreadsFor(int64_t elements, int threads) {
  return static_cast<int>(std::clamp<int64_t>(elements / kBlock, 1, threads));
}

template <typename Real>
void RunTask(void (*compute)(const FormulaRow&), const Plan& plan, int64_t task, Real* kept,
             int64_t kept_size) {
  std::array<View, kMostOperands> views;
  std::array<int64_t, kMostOperands / 2> columns;
  const FormulaRow row{views.data(),      &views[plan.inputs], plan.attributes.data(),
                       plan.sizes.data(), columns.data(),      kept,
                       kept_size};
  struct ColumnSum {
    int operand;
    char* target;
    std::array<double, kSumLanes> lanes;
  };
  std::array<ColumnSum, kMostOperands / 2> sums;
  int sum_count = 0;
  for (int i = plan.inputs; i < plan.count; ++i) {
    if (Has(plan.operands[i].summed_axes, plan.rank - 1)) sums[sum_count++].operand = i;
  }

  const int inner = plan.rank - 2;
  std::array<int64_t, kMostOperands> steps;
  for (int i = 0; i < plan.count; ++i) steps[i] = plan.RowStep(i);
  for (int64_t first = 0; first < plan.rows_in_tile; first += plan.axes[inner].tile) {
    const formula::Position position = plan.Locate(task, first, views.data(), plan.count);
    for (int k = 0; k < kMostOperands / 2; ++k) columns[k] = plan.Columns(k, position.first_column);
    for (int64_t left = position.rows_left; left > 0; --left) {
      std::for_each_n(sums.begin(), sum_count, [&](ColumnSum& sum) {
        sum.lanes.fill(0);
        sum.target =
            std::exchange(views[sum.operand].data, reinterpret_cast<char*>(sum.lanes.data()));
      });
      compute(row);
      std::for_each_n(sums.begin(), sum_count, [&](const ColumnSum& sum) {
        *reinterpret_cast<Real*>(sum.target) +=
            std::accumulate(sum.lanes.begin(), sum.lanes.end(), 0.0);
        views[sum.operand].data = sum.target;
      });
      for (int i = 0; i < plan.count; ++i) views[i].data += steps[i];
    }
  }
}

template <typename Real>
void AddSlots(const formula::Total& total, int threads) {
  constexpr int64_t kPart = 1024;
  const int64_t size = total.output.size;
  const auto add_part = [&](int64_t part) {
    const int64_t begin = part * kPart;
    const int64_t count = std::min(kPart, size - begin);
    std::array<double, kPart> sums;
    std::fill_n(sums.begin(), count, 0);
    for (int64_t slot = 0; slot < total.count; ++slot) {
      const Real* terms = static_cast<const Real*>(total.slots.data) + slot * size + begin;
      for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
    }
    const Span output = total.output.Part(begin, count);
    if (output.element == total.slots.element) {
      std::copy_n(sums.begin(), count, static_cast<Real*>(output.data));
    } else {
      std::array<float, kPart> rounded;
      std::copy_n(sums.begin(), count, rounded.begin());
      Convert(output, {rounded.data(), count, Element::kFloat32}, 1, {BestVectorLevel(), 1});
    }
  };
  ParallelFor(ThreadsFor(total.slots.size, threads), (size + kPart - 1) / kPart, add_part,
              DenormalMode::Current());
}

template <typename Real>
void Run(void (*compute)(const FormulaRow&), int kept, const formula::Schedule& schedule,
         int threads) {
  const Plan& plan = schedule.plan();
  const int64_t columns = plan.MostColumns();
  const int64_t runs =
      std::min<int64_t>(ThreadsFor(plan.tasks * plan.rows_in_tile * columns, threads), plan.tasks);
  constexpr size_t kLine = 64;
  const int64_t kept_size = (columns / kSumLanes + 1) * kSumLanes;
  std::vector<Real> memory(kept == 0 ? 0 : runs * kept * kept_size + kLine);
  void* start = memory.data();
  size_t bytes = memory.size() * sizeof(Real);
  std::align(kLine, 1, start, bytes);
  const auto take = [&](int64_t run) {
    Real* own = static_cast<Real*>(start) + run * kept * kept_size;
    for (int64_t task = plan.tasks * run / runs; task < plan.tasks * (run + 1) / runs; ++task) {
      RunTask(compute, plan, task, own, kept_size);
    }
  };
  ParallelFor(threads, runs, take, DenormalMode::Current());
  for (const formula::Total& total : schedule.totals()) {
    if (total.slots.data != total.output.data) AddSlots<Real>(total, threads);
  }
}

}  // namespace

void RunFormula(const FormulaKernel& kernel, const formula::Call& call, int threads) {
  formula::Schedule schedule(call, kFormulaTiling);
  std::vector<char> scratch(schedule.scratch_bytes());
  schedule.UseScratch(scratch.data());
  for (const formula::Total& total : schedule.totals()) {
    if (total.slots.data == total.output.data && total.slots.size > 0) {
      std::memset(total.slots.data, 0, total.slots.bytes());
    }
  }
  if (schedule.plan().is_double) {
    Run<double>(kernel.of_doubles, kernel.kept, schedule, threads);
  } else {
    Run<float>(kernel.of_floats, kernel.kept, schedule, threads);
  }
}

}  // namespace paddle_ext::cpu
