#include "kernels/cpu/loss/loss.h"

#include <cmath>
#include <vector>

#include "kernels/base/loops.h"
#include "kernels/cpu/loss/loops.h"
#include "kernels/cpu/product/product.h"

namespace paddle_ext::cpu {
namespace {

template <typename T>
void MultiplyAs(void* out, const loss::Operand& a, const loss::Operand& b, bool adds, int threads) {
  const ProductSizes sizes{a.transposed ? a.columns : a.rows, b.transposed ? b.rows : b.columns,
                           a.transposed ? a.rows : a.columns};
  const auto matrix = [](const loss::Operand& each) {
    return Matrix<T>{static_cast<const T*>(each.values.data), each.columns, each.transposed};
  };
  Multiply<T>(threads, sizes, matrix(a), matrix(b), static_cast<T*>(out), sizes.columns, 1, adds);
}

}  // namespace

void Run(const loss::Softmax& softmax, const IrregularSoftmax& irregular, Machine machine) {
  const auto of_row = LossLoopsOf(machine.vector_level).softmax;
  const bool only_regular =
      irregular && softmax.smoothing == 0 && softmax.logits.element == Element::kFloat32;
  ForEachRow(machine, softmax.logits.size / softmax.classes, softmax.classes, [&](const Row& row) {
    if (of_row(softmax, row.index, only_regular)) return;
    float* const slopes = static_cast<float*>(softmax.logits.data) + row.index * softmax.classes;
    irregular(slopes, softmax.classes);
    float& at_label = slopes[softmax.labels[row.index]];
    if (softmax.losses != nullptr) {
      static_cast<float*>(softmax.losses)[softmax.places[row.index]] = -std::log(at_label);
    }
    at_label -= 1;
  });
}

void Run(const loss::RowMove& move, Machine machine) {
  VisitReals(move.to, [&](auto* to) {
    using T = std::remove_pointer_t<decltype(to)>;
    ForEachRow(machine, move.count, move.width, loss::MoveRow<T>{move});
  });
}

void Run(const loss::Scaling& scaling, Machine machine) {
  loss::RunScaling(
      scaling, [&](auto... arguments) { ForEachElement(machine, scaling.to.size, arguments...); });
}

void Run(const loss::Summary& summary, Machine machine) {
  loss::RunSummary(summary, [&](auto... arguments) { ForEachRow(machine, arguments...); });
}

void Multiply(Span out, const loss::Operand& a, const loss::Operand& b, bool adds,
              Machine machine) {
  if (a.values.element == Element::kFloat64) {
    MultiplyAs<double>(out.data, a, b, adds, machine.threads);
  } else if (a.values.element == Element::kFloat32) {
    MultiplyAs<float>(out.data, a, b, adds, machine.threads);
  } else {
    std::vector<float> memory(a.values.size + b.values.size + out.size);
    const Span all{memory.data(), static_cast<int64_t>(memory.size()), Element::kFloat32};
    const auto widened = [&](const loss::Operand& half, int64_t at) {
      const Span wide = all.Part(at, half.values.size);
      Run(loss::Scaling{wide, half.values, 1, /*adds=*/false}, machine);
      return loss::Operand{wide, half.rows, half.columns, half.transposed};
    };
    MultiplyAs<float>(all.data, widened(a, out.size), widened(b, out.size + a.values.size),
                      /*adds=*/false, machine.threads);
    Run(loss::Scaling{out, all.Part(0, out.size), 1, adds}, machine);
  }
}

}  // namespace paddle_ext::cpu
