#include "kernels/cpu/product/batched.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "kernels/base/loops.h"
#include "kernels/cpu/product/product.h"

namespace paddle_ext::cpu {
namespace {

using Shape = std::vector<int64_t>;

// Less work than this, in multiplications, is done before another thread has woken.
constexpr int64_t kWorthThreads = 1 << 18;

int64_t FromEnd(const Shape& shape, size_t axis) {
  return axis <= shape.size() ? shape[shape.size() - axis] : 1;
}

int64_t CountMatrices(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end() - 2, int64_t{1}, std::multiplies<>());
}

int64_t MatrixSize(const Shape& shape) { return FromEnd(shape, 1) * FromEnd(shape, 2); }

// The index of a matrix of the result, of a and of b.
using Term = std::array<int64_t, 3>;

// Every product to take. Those of one result are neighbours.
std::vector<Term> ListTerms(const std::array<const Shape*, 3>& shapes) {
  std::vector<Term> terms{Term{}};
  Term strides{1, 1, 1};
  for (size_t axis = 3; axis <= std::max(shapes[1]->size(), shapes[2]->size()); ++axis) {
    const Term sizes{FromEnd(*shapes[0], axis), FromEnd(*shapes[1], axis),
                     FromEnd(*shapes[2], axis)};
    std::vector<Term> wider;
    for (int64_t at = 0; at < (sizes[1] == 1 ? sizes[2] : sizes[1]); ++at) {
      for (Term term : terms) {
        for (size_t i = 0; i < 3; ++i) term[i] += sizes[i] == 1 ? 0 : at * strides[i];
        wider.push_back(term);
      }
    }
    terms = std::move(wider);
    for (size_t i = 0; i < 3; ++i) strides[i] *= sizes[i];
  }
  if (!std::is_sorted(terms.begin(), terms.end())) std::sort(terms.begin(), terms.end());
  return terms;
}

template <typename T>
Matrix<T> MatrixOf(const Stack<const T>& stack, int64_t index) {
  return {stack.data + index * MatrixSize(stack.shape), stack.shape.back(), stack.transposed};
}

struct Add {
  template <typename T>
  PADDLE_EXT_INLINE void operator()(T& out, T x, T y) const {
    out = x + y;
  }
};

}  // namespace

template <typename T>
void MultiplyStacks(Machine machine, const Stack<const T>& left, const Stack<const T>& right,
                    const Stack<T>& out) {
  const Stack<const T> a = out.transposed ? right.Transposed() : left;
  const Stack<const T> b = out.transposed ? left.Transposed() : right;
  const int64_t results = CountMatrices(out.shape);
  const int64_t result_size = MatrixSize(out.shape);
  if (results * result_size == 0) return;
  ProductSizes sizes{FromEnd(out.shape, 2), FromEnd(out.shape, 1),
                     FromEnd(a.shape, a.transposed ? 2 : 1)};
  const std::vector<Term> terms = ListTerms({&out.shape, &a.shape, &b.shape});
  const auto count = static_cast<int64_t>(terms.size());
  if (count == 0) {
    std::fill_n(out.data, results * result_size, T{0});
    return;
  }
  const int threads = count * result_size * sizes.depth < kWorthThreads ? 1 : machine.threads;

  // A linear layer, and the gradient of its weight, are each one large product.
  const bool joins_rows = CountMatrices(b.shape) == 1 && results == count && !a.transposed;
  const bool joins_depth = results == 1 && a.transposed && !b.transposed &&
                           CountMatrices(a.shape) == count && CountMatrices(b.shape) == count;
  if (joins_rows || joins_depth) {
    (joins_rows ? sizes.rows : sizes.depth) *= count;
    Multiply(threads, sizes, MatrixOf(a, 0), MatrixOf(b, 0), out.data, sizes.columns);
    return;
  }

  RequireProducts();
  const bool is_divided = results % threads == 0 || results >= int64_t{4} * threads;
  const int64_t each = count / results;
  const auto compute = [&](int64_t result) {
    for (int64_t i = 0; i < each; ++i) {
      const Term& term = terms[result * each + i];
      Multiply<T>(is_divided ? 1 : threads, sizes, MatrixOf(a, term[1]), MatrixOf(b, term[2]),
                  out.data + result * result_size, sizes.columns, 1, i == 0 ? 0 : 1);
    }
  };
  ParallelFor(is_divided ? threads : 1, results, compute, DenormalMode::Current());
}

template <typename T>
void AddToRows(Machine machine, T* matrix, int64_t rows, int64_t width, const T* row) {
  ForEachRow(machine, rows, width, [=](const Row& each) {
    each.Map(Add{}, matrix + each.begin, static_cast<const T*>(matrix + each.begin), row);
  });
}

template <typename T>
void SumRows(Machine machine, const T* matrix, int64_t rows, int64_t width, T* sum) {
  // Short runs of rows are summed apart, which keeps the rounding errors of many rows small.
  constexpr int64_t kRun = 64;
  const auto sum_columns = [&](int64_t chunk) {
    const int64_t begin = chunk * kChunk;
    const int64_t count = std::min<int64_t>(kChunk, width - begin);
    std::array<double, kChunk> total{};
    AtLevel(machine.vector_level, [&] {
      for (int64_t first = 0; first < rows; first += kRun) {
        std::array<T, kChunk> run{};
        for (int64_t row = first; row < std::min(first + kRun, rows); ++row) {
          for (int64_t i = 0; i < count; ++i) run[i] += matrix[row * width + begin + i];
        }
        for (int64_t i = 0; i < count; ++i) total[i] += run[i];
      }
    });
    std::copy_n(total.begin(), count, sum + begin);
  };
  ParallelFor(rows * width < kBlock ? 1 : machine.threads, (width + kChunk - 1) / kChunk,
              sum_columns, DenormalMode::Current());
}

template void MultiplyStacks(Machine, const Stack<const float>&, const Stack<const float>&,
                             const Stack<float>&);
template void MultiplyStacks(Machine, const Stack<const double>&, const Stack<const double>&,
                             const Stack<double>&);
template void AddToRows(Machine, float*, int64_t, int64_t, const float*);
template void AddToRows(Machine, double*, int64_t, int64_t, const double*);
template void SumRows(Machine, const float*, int64_t, int64_t, float*);
template void SumRows(Machine, const double*, int64_t, int64_t, double*);

}  // namespace paddle_ext::cpu
