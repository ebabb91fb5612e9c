// How the rows of x are dealt out to teams, and a row's columns to a team's threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/gpu/convert.h"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/team.cuh"
#include "kernels/gpu/tiles.h"
#include "kernels/norm/problem.h"
#include "kernels/norm/row.h"

namespace paddle_ext::gpu {

// A team is as small as can hold a row in its registers. A row that is too long even for a block is
// taken in several stretches, and read again for each pass.
struct Matrix {
  int64_t rows;
  int64_t width;
  Team team;
  int threads;        // in a block
  int64_t stretches;  // in a row
  bool whole;         // whether every row of every array is whole, aligned packs

  // What a kernel may assume if it is instantiated as kPlain. It computes the same bits either way.
  bool plain() const { return whole && stretches == 1; }
  int64_t BlocksOfRows() const { return CeilDiv(rows, threads / team.size()); }
};

// `held` is how many columns a thread holds, and `aligned` tells of the arrays besides x.
inline Matrix DealOut(const norm::Problem& problem, int held, int fewest_threads, bool aligned) {
  const Team team = Team::For(problem.width, held, kMostThreads);
  const int64_t row_bytes = problem.x.Part(0, problem.width).bytes();
  return {problem.rows(),
          problem.width,
          team,
          std::max(team.size(), std::min(fewest_threads, kMostThreads)),
          CeilDiv(problem.width, int64_t{team.size()} * held),
          aligned && AreAligned(problem.x.data) && row_bytes % sizeof(uint4) == 0};
}

template <typename Real>
norm::Settings<Real> SettingsOf(const norm::Problem& problem) {
  return {problem.centred, static_cast<Real>(1 / static_cast<double>(problem.width)),
          static_cast<Real>(problem.epsilon)};
}

// A scale or a bias.
struct Columns {
  const void* data = nullptr;  // null if it is absent
  bool widened = false;        // whether it holds RealOf x's type
};

// The kernels read x's own type and float32. Columns of another half type need room for a copy.
inline float* RoomToWiden(Span given, Element of_x, Workspace* workspace) {
  if (given.size == 0 || given.element == of_x || given.element == Element::kFloat32)
    return nullptr;
  return workspace->Reserve<float>(given.size);
}

inline Columns StageColumns(Span given, float* room, Stream stream) {
  if (given.size == 0) return {};
  if (room == nullptr) return {given.data, given.element == Element::kFloat32};
  Convert({room, given.size, Element::kFloat32}, given, stream);
  return {room, true};
}

// frame.Offset(x) in one instruction. The product is exact, as the unit is a power of two.
template <typename Real>
__device__ Real Offset(norm::Frame<Real> frame, Real x) {
  return fma(x, frame.unit, -frame.shift);
}

// One thread's kPacks packs of one stretch of a row. Neighbouring threads have neighbouring packs.
// Columns beyond the row's end read as zeros, and are not written.
template <typename T, int kPacks, bool kPlain>
class Share {
 public:
  static constexpr int kCount = kPackSize<T>;
  using Real = RealOf<T>;
  using Values = std::array<Real, kCount>;
  using Stored = std::array<Loaded<T>, kPacks>;

  // Calls body(share) for each stretch of a row. A team without a row is not `active`.
  template <typename Body>
  __device__ static void ForEach(const Matrix& matrix, bool active, const Body& body) {
#pragma unroll 1
    for (int64_t stretch = 0; stretch < (kPlain ? 1 : matrix.stretches); ++stretch) {
      body(Share(matrix, active, stretch));
    }
  }

  __device__ Share(const Matrix& matrix, bool active, int64_t stretch = 0)
      : step_(kCount << matrix.team.log_size),
        first_(static_cast<Index>(stretch) * step_ * kPacks + matrix.team.member() * kCount),
        left_(
            static_cast<int>(std::min<Index>(static_cast<Index>(matrix.width) - first_, 1 << 30))),
        whole_(kPlain || matrix.whole) {
    if (!active) left_ = 0;
  }

  __device__ auto Column(int pack) const { return first_ + pack * step_; }
  __device__ bool Has(int pack) const { return Left(pack) > 0; }

  __device__ Stored Load(const T* row) const {
    Stored stored;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) stored[pack] = Fetch(row, pack);
    return stored;
  }

  __device__ Values Offsets(norm::Frame<Real> frame, Values x, int pack) const {
    for (int i = 0; i < kCount; ++i) {
      x[i] = (kPlain ? Has(pack) : i < Left(pack)) ? Offset(frame, x[i]) : 0;
    }
    return x;
  }

  __device__ Values Load(Columns columns, int pack, Real absent) const {
    if (columns.data == nullptr) {
      Values values;
      for (Real& value : values) value = absent;
      return values;
    }
    if (kIsHalf<T> && columns.widened)
      return Fetch(static_cast<const Real*>(columns.data), pack).values();
    return Fetch(static_cast<const T*>(columns.data), pack).values();
  }

  __device__ void Prefetch(const T* row) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (Has(pack)) gpu::Prefetch(row + Column(pack));
    }
  }

  __device__ void Store(T* row, int pack, const Values& values) const {
    StorePack(row + Column(pack), Narrow<T>(values), Left(pack), whole_);
  }

 private:
  using Index = std::conditional_t<kPlain, int, int64_t>;

  // How many columns the row has from this pack on, if that is positive.
  __device__ int Left(int pack) const { return left_ - pack * step_; }

  template <typename Element>
  __device__ Loaded<Element, kCount> Fetch(const Element* row, int pack) const {
    return LoadPack<kCount>(row + Column(pack), Left(pack), whole_);
  }

  int step_;
  Index first_;
  int left_;
  bool whole_;
};

// add_up(offsets) gives this thread's part of the first few norm::Sums, where offsets(share, x,
// pack) turns a pack of x into d. Nearly all rows need only the first call, in which d is x.
template <typename Real, typename AddUp>
__device__ norm::Row<Real> MeasureRow(Team team, norm::Settings<Real> settings,
                                      const AddUp& add_up) {
  const auto first = add_up([](const auto& /*share*/, const auto& x, int /*pack*/) { return x; });
  const auto sum = [&](norm::Frame<Real> frame) {
    const auto offsets = [&](const auto& share, const auto& x, int pack) {
      return share.Offsets(frame, x, pack);
    };
    const auto sums = team.Sum(frame.changes_nothing() ? first : add_up(offsets));
    std::array<Real, 4> all{};
    for (size_t i = 0; i < sums.size(); ++i) all[i] = sums[i];
    return norm::Sums<Real>{all[0], all[1], all[2], all[3]};
  };
  return norm::Measure(settings, sum, [&](bool again) { return team.Any(again); });
}

}  // namespace paddle_ext::gpu
