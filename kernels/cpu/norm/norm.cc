#include "kernels/cpu/norm/norm.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/norm/loops.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {
namespace {

template <typename Real>
constexpr Element kElement = sizeof(Real) == sizeof(float) ? Element::kFloat32 : Element::kFloat64;

// A scale or a bias in the type of the arithmetic, so that the loops know only that one.
template <typename Real>
class Columns {
 public:
  Columns(Span given, int64_t width, Real absent, Machine machine) : data_(given.data) {
    if (given.size > 0 && given.element == kElement<Real>) return;
    copy_.assign(width, absent);
    data_ = copy_.data();
    if (given.size > 0) Convert({data_, width, kElement<Real>}, given, 1, machine);
  }

  const void* data() const { return data_; }

 private:
  std::vector<Real> copy_;
  void* data_;
};

// The rows in `count` nearly equal parts.
struct Parts {
  const norm::Problem& problem;
  const void* scale;
  int64_t count;

  NormRows Rows(int64_t part) const {
    return {problem.x.Part(Begin(part), Begin(part + 1) - Begin(part)), problem.width,
            problem.epsilon, problem.centred, scale};
  }
  // The part's place in an array like x, which may be null.
  void* In(const void* array, int64_t part) const {
    if (array == nullptr) return nullptr;
    return Span{const_cast<void*>(array), 0, problem.x.element}.Part(Begin(part), 0).data;
  }
  int64_t Begin(int64_t part) const {
    const int64_t rows = problem.rows();
    return (rows / count * part + std::min(part, rows % count)) * problem.width;
  }
};

// For work whose result does not depend on how it is divided.
int64_t PartsForThreads(const norm::Problem& problem, Machine machine) {
  return std::min({int64_t{machine.threads}, problem.rows(), BlockCount(problem.x.size)});
}

template <typename Real>
void Forward(const norm::Forward& problem, Machine machine) {
  const Columns<Real> scale(problem.scale, problem.width, 1, machine);
  const Columns<Real> bias(problem.bias, problem.width, -0.0, machine);
  const Parts parts{problem, scale.data(), PartsForThreads(problem, machine)};
  ParallelFor(machine.threads, parts.count, [&](int64_t part) {
    NormLoopsOf(machine.vector_level)
        .forward(parts.Rows(part), bias.data(), parts.In(problem.out, part));
  });
}

// The gradients of the scale and the bias are sums over all rows. They are added in a binary tree
// that depends on the shape alone, and each thread takes whole subtrees.
template <typename Real>
class ColumnTree {
 public:
  ColumnTree(const norm::Problem& problem, int threads)
      : size_(problem.width * (problem.centred ? 2 : 1)) {
    // Enough rows to pay for a leaf's own array, and few enough to add them one by one.
    const int64_t leaf_rows = std::clamp<int64_t>(4 * kBlock / problem.width, 8, 256);
    while (leaves() * 2 * leaf_rows <= problem.rows()) ++height_;
    // Any other number of threads than a power of two needs smaller shares to be evenly loaded.
    const int wanted = (threads & (threads - 1)) == 0 ? threads : 4 * threads;
    for (subtree_height_ = height_; subtree_height_ > 0 && subtrees() < wanted;) --subtree_height_;
    sums_.reset(new Real[subtrees() * (subtree_height_ + 1) * size_]);
  }

  int64_t leaves() const { return int64_t{1} << height_; }

  // add_leaf(leaf, sums) adds that leaf's rows to `sums`.
  template <typename AddLeaf>
  Real* Sum(int threads, const AddLeaf& add_leaf) {
    ParallelFor(threads, subtrees(), [&](int64_t subtree) { SumSubtree(subtree, add_leaf); });
    ParallelFor(threads, BlockCount(size_), [&](int64_t block) {
      const int64_t begin = block * kBlock;
      for (int64_t step = 1; step < subtrees(); step *= 2) {
        for (int64_t i = 0; i < subtrees(); i += 2 * step) {
          Add(Stack(i) + begin, Stack(i + step) + begin, std::min(kBlock, size_ - begin));
        }
      }
    });
    return Stack(0);
  }

 private:
  int64_t subtrees() const { return leaves() >> subtree_height_; }
  Real* Stack(int64_t subtree) { return &sums_[subtree * (subtree_height_ + 1) * size_]; }

  static void Add(Real* to, const Real* from, int64_t size) {
    for (int64_t i = 0; i < size; ++i) to[i] += from[i];
  }

  template <typename AddLeaf>
  void SumSubtree(int64_t subtree, const AddLeaf& add_leaf) {
    Real* top = Stack(subtree);
    for (int64_t leaf = 0; leaf < int64_t{1} << subtree_height_; ++leaf, top += size_) {
      std::fill_n(top, size_, 0);
      add_leaf((subtree << subtree_height_) + leaf, top);
      // Each trailing one bit completes a pair.
      for (int64_t bits = leaf; bits % 2 == 1; bits /= 2, top -= size_)
        Add(top - size_, top, size_);
    }
  }

  int64_t size_;
  int height_ = 0;
  int subtree_height_ = 0;
  std::unique_ptr<Real[]> sums_;  // NOLINT(modernize-avoid-c-arrays): a vector would clear it
};

template <typename Real>
void Write(Span to, Real* sums, Machine machine) {
  if (to.element == kElement<Real>) {
    std::copy_n(sums, to.size, static_cast<Real*>(to.data));
  } else {
    Convert(to, {sums, to.size, kElement<Real>}, 1, machine);
  }
}

template <typename Real>
void Backward(const norm::Backward& problem, Machine machine) {
  const Columns<Real> scale(problem.scale, problem.width, 1, machine);
  Parts parts{problem, scale.data(), PartsForThreads(problem, machine)};
  const auto run = [&](int64_t part, Real* column_sums = nullptr) {
    NormLoopsOf(machine.vector_level)
        .backward(parts.Rows(part), parts.In(problem.out_grad, part),
                  parts.In(problem.x_grad, part), column_sums);
  };
  if (!problem.has_column_sums()) {
    if (problem.x_grad != nullptr) ParallelFor(machine.threads, parts.count, run);
    return;
  }
  ColumnTree<Real> tree(problem, static_cast<int>(parts.count));
  parts.count = tree.leaves();
  Real* sums = tree.Sum(machine.threads, run);
  Write(problem.scale_grad, sums, machine);
  Write(problem.bias_grad, sums + problem.width, machine);
}

}  // namespace

void Normalize(const norm::Forward& problem, Machine machine) {
  if (problem.x.size == 0) return;
  (problem.x.element == Element::kFloat64 ? Forward<double> : Forward<float>)(problem, machine);
}

void Normalize(const norm::Backward& problem, Machine machine) {
  if (problem.x.size == 0) return;
  (problem.x.element == Element::kFloat64 ? Backward<double> : Backward<float>)(problem, machine);
}

}  // namespace paddle_ext::cpu
