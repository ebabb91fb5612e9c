// Only as many blocks run as the GPU has room for, and they take the rows in turns. So a thread
// keeps its columns from row to row, and adds up their gradients of the scale and the bias as it
// goes.
#include <algorithm>
#include <utility>

#include "kernels/gpu/norm/norm.h"
#include "kernels/gpu/norm/rows.cuh"
#include "kernels/gpu/runtime.h"
#include "kernels/gpu/shapes.h"

namespace paddle_ext::gpu {
namespace {

// Doubles take two registers each, and many more for a root and a quotient.
template <typename T>
constexpr int kColumns = shapes::kBackwardColumns / (std::is_same_v<T, double> ? 4 : 1);
template <typename T>
constexpr int kPacks = kColumns<T> / kPackSize<T>;

// Each block adds up the gradients of the scale and the bias over its own rows. These are matrices
// of RealOf x's type with a row for each block, or null where a gradient is not wanted.
struct BlockSums {
  void* scale;
  void* bias;
};

// The length of a row of BlockSums, which has room for every column that a thread holds.
template <typename T>
constexpr int64_t Pitch(const Matrix& matrix) {
  return matrix.stretches * matrix.team.size() * kColumns<T>;
}

template <typename Real>
struct alignas(sizeof(uint4)) Slot {
  static constexpr int kCount = kPackSize<Real>;
  std::array<Real, kCount> values;
};

// Shared memory with a Real for each column of each thread. It holds the scale while the rows are
// worked on, which leaves the registers to the rows, and then the teams' sums.
template <typename T>
__device__ Slot<RealOf<T>>* Slots() {
  using Slot = Slot<RealOf<T>>;
  __shared__ std::array<Slot, kMostThreads * kColumns<T> / Slot::kCount> slots;
  return slots.data();
}

template <typename T>
__device__ RealOf<T>& OwnScale(int column) {
  constexpr int kCount = Slot<RealOf<T>>::kCount;
  return Slots<T>()[column / kCount * kMostThreads + ThreadIndex()].values[column % kCount];
}

// One thread's sums of the gradient of the scale or the bias, on their way to BlockSums.
template <typename T, bool kPlain>
class ColumnSums {
 public:
  using Real = RealOf<T>;
  using Share = gpu::Share<T, kPacks<T>, kPlain>;

  __device__ ColumnSums(const Matrix& matrix, void* block_sums)
      : matrix_(matrix), block_sums_(static_cast<Real*>(block_sums)) {}

  // Adds a * b. The registers hold one stretch, so the sums of a longer row stay in memory.
  __device__ void Add(const Share& share, int pack, bool first_row, const typename Share::Values& a,
                      const typename Share::Values& b) {
    const Cursor<Share::kCount> cursor{0};
    const bool in_memory = stretched() && block_sums_ != nullptr;
    auto& sums = sums_[pack];
    if (in_memory) {
      sums = first_row ? typename Share::Values{} : cursor.Load(row() + share.Column(pack));
    }
    for (size_t i = 0; i < sums.size(); ++i) sums[i] = fma(a[i], b[i], sums[i]);
    if (in_memory) cursor.Store(row() + share.Column(pack), sums);
  }

  // Adds up the teams' sums. The whole block must call it.
  __device__ void Finish() const {
    if (block_sums_ == nullptr || stretched()) return;
    constexpr int kCount = Slot<Real>::kCount;
    Slot<Real>* slots = Slots<T>();
    const int pitch = kColumns<T> / kCount << matrix_.team.log_size;
    const Share share(matrix_, true);
    __syncthreads();  // the slots were in use
#pragma unroll
    for (int i = 0; i < kColumns<T>; ++i) {
      const int pack = i / Share::kCount;
      const int place = i % Share::kCount;
      const int slot = static_cast<int>(share.Column(pack)) / kCount + place / kCount;
      slots[matrix_.team.index_in_block() * pitch + slot].values[i % kCount] = sums_[pack][place];
    }
    __syncthreads();
    for (int slot = ThreadIndex(); slot < pitch; slot += matrix_.threads) {
      Slot<Real> total{};
      for (int team = 0; team < matrix_.team.count_in_block(); ++team) {
        for (int i = 0; i < kCount; ++i) total.values[i] += slots[team * pitch + slot].values[i];
      }
      Cursor<kCount>{slot * kCount}.Store(row(), total.values);
    }
  }

 private:
  __device__ bool stretched() const { return !kPlain && matrix_.stretches > 1; }
  __device__ Real* row() const { return block_sums_ + BlockIndex() * Pitch<T>(matrix_); }

  const Matrix& matrix_;
  Real* block_sums_;
  std::array<typename Share::Values, kPacks<T>> sums_{};
};

// One thread's part of the backward pass. A row is known by where it begins in x.
template <typename T, bool kPlain>
struct Gradients {
  using Real = RealOf<T>;
  using Share = gpu::Share<T, kPacks<T>, kPlain>;
  using Values = typename Share::Values;
  struct Inputs {
    typename Share::Stored x, out_grad;
  };

  const Matrix& matrix;
  const T* x;
  Columns scale;
  const T* out_grad;
  T* x_grad;
  ColumnSums<T, kPlain> scale_sums;
  ColumnSums<T, kPlain> bias_sums;
  Inputs held;

  __device__ bool Exists(int64_t begin) const { return begin < matrix.rows * matrix.width; }

  __device__ void KeepScale() const {
#pragma unroll
    for (int pack = 0; pack < kPacks<T>; ++pack) {
      const Values factors = Share(matrix, true).Load(scale, pack, 1);
      for (int i = 0; i < Share::kCount; ++i) OwnScale<T>(pack * Share::kCount + i) = factors[i];
    }
  }

  __device__ Values Scale(const Share& share, int pack) const {
    Values factors;
    if constexpr (kPlain) {
      for (int i = 0; i < Share::kCount; ++i) factors[i] = OwnScale<T>(pack * Share::kCount + i);
    } else {
      factors = share.Load(scale, pack, 1);
    }
    return factors;
  }

  __device__ Inputs Load(const Share& share, int64_t begin) const {
    return {share.Load(x + begin), share.Load(out_grad + begin)};
  }
  __device__ Inputs Load(int64_t begin) const { return Load(Share(matrix, Exists(begin)), begin); }

  __device__ void Prefetch(int64_t begin) const {
    Share::ForEach(matrix, Exists(begin), [&](const Share& share) {
      share.Prefetch(x + begin);
      share.Prefetch(out_grad + begin);
    });
  }

  // For MeasureRow.
  template <typename Offsets>
  __device__ std::array<Real, 4> AddUp(int64_t begin, const Offsets& offsets) {
    std::array<Real, 4> sums{};
    Share::ForEach(matrix, Exists(begin), [&](const Share& share) {
      if constexpr (!kPlain) held = Load(share, begin);
#pragma unroll
      for (int pack = 0; pack < kPacks<T>; ++pack) {
        const Values d = offsets(share, held.x[pack].values(), pack);
        const Values incoming = held.out_grad[pack].values();
        const Values factors = Scale(share, pack);
        for (int i = 0; i < Share::kCount; ++i) {
          const Real g = incoming[i] * factors[i];
          sums = {sums[0] + d[i], fma(d[i], d[i], sums[1]), sums[2] + g, fma(g, d[i], sums[3])};
        }
      }
    });
    return sums;
  }

  __device__ void Write(int64_t begin, const norm::Row<Real>& row, bool first_row) {
    Share::ForEach(matrix, Exists(begin), [&](const Share& share) {
      if (!kPlain && matrix.stretches > 1) held = Load(share, begin);
#pragma unroll
      for (int pack = 0; pack < kPacks<T>; ++pack) {
        if (!share.Has(pack)) break;
        const Values incoming = held.out_grad[pack].values();
        const Values factors = Scale(share, pack);
        Values normalized = held.x[pack].values();
        Values ones;
        Values gradient;
        for (int i = 0; i < Share::kCount; ++i) {
          ones[i] = 1;
          normalized[i] = row.normalize.OfOffset(Offset(row.normalize.frame, normalized[i]));
          gradient[i] = row.Gradient(normalized[i], incoming[i] * factors[i]);
        }
        if (x_grad != nullptr) share.Store(x_grad + begin, pack, gradient);
        scale_sums.Add(share, pack, first_row, incoming, normalized);
        bias_sums.Add(share, pack, first_row, incoming, ones);
      }
    });
  }
};

template <typename T, bool kPlain>
__global__ void __launch_bounds__(kMostThreads,
                                  kPlain ? shapes::kBackwardResident / kMostThreads : 1)
    NormBackwardKernel(Matrix matrix, norm::Settings<RealOf<T>> settings, const T* x, Columns scale,
                       const T* out_grad, T* x_grad, BlockSums block_sums) {
  Gradients<T, kPlain> own{
      matrix, x, scale, out_grad, x_grad, {matrix, block_sums.scale}, {matrix, block_sums.bias},
      {}};
  if constexpr (kPlain) own.KeepScale();

  // In elements of x.
  const Team team = matrix.team;
  const int64_t turn = static_cast<int64_t>(gridDim.x) * team.count_in_block() * matrix.width;
  const int64_t first_turn = int64_t{BlockIndex()} * team.count_in_block() * matrix.width;
  const int in_block = team.index_in_block() * static_cast<int>(matrix.width);
  constexpr bool kEarly = kPlain && sizeof(own.held) <= shapes::kBackwardEarlyBytes;
  constexpr int kLead = shapes::kBackwardLead;
  decltype(own.held) next;  // NOLINT(misc-const-correctness): only some instances write it
  if constexpr (kEarly) next = own.Load(first_turn + in_block);

#pragma unroll 1
  for (int64_t first = first_turn; own.Exists(first); first += turn) {
    const int64_t begin = first + in_block;
    if constexpr (kLead > 0) own.Prefetch(begin + (kLead + int{kEarly}) * turn);
    if constexpr (kEarly) {
      own.held = next;
      next = own.Load(begin + turn);
    } else if constexpr (kPlain) {
      own.held = own.Load(begin);
    }
    const auto add_up = [&](const auto& offsets) { return own.AddUp(begin, offsets); };
    own.Write(begin, MeasureRow(team, settings, add_up), first == first_turn);
  }
  own.scale_sums.Finish();
  own.bias_sums.Finish();
}

// A block takes a warp's width of one gradient, the scale's first, and its warps share the rows.
template <typename Real>
__global__ void __launch_bounds__(kMostThreads)
    NormTotalsKernel(BlockSums block_sums, int rows, int64_t pitch, Span scale_grad, Span bias_grad,
                     int scale_blocks) {
  constexpr int kWarps = kMostThreads / kWarpSize;
  __shared__ std::array<double, kMostThreads> totals;
  const bool of_scale = BlockIndex() < scale_blocks;
  const Span gradient = of_scale ? scale_grad : bias_grad;
  const auto* sums = static_cast<const Real*>(of_scale ? block_sums.scale : block_sums.bias);
  const int64_t block = BlockIndex() - (of_scale ? 0 : scale_blocks);
  const int64_t column = block * kWarpSize + ThreadIndex() % kWarpSize;

  double total = 0;
  const int count = column < gradient.size ? rows : 0;
#pragma unroll 8
  for (int row = ThreadIndex() / kWarpSize; row < count; row += kWarps) {
    total += sums[row * pitch + column];
  }
  totals[ThreadIndex()] = total;
  __syncthreads();
  if (ThreadIndex() >= kWarpSize || column >= gradient.size) return;
  for (int warp = 1; warp < kWarps; ++warp) total += totals[warp * kWarpSize + ThreadIndex()];
  if constexpr (std::is_same_v<Real, double>) {
    static_cast<double*>(gradient.data)[column] = total;
  } else {
    VisitFloats(gradient, column,
                [&](auto* to) { Cursor<1>{0}.Fill(to, static_cast<float>(total)); });
  }
}

template <typename T>
void LaunchBackward(const norm::Backward& problem, const Scratch& scratch, Stream stream) {
  using Real = RealOf<T>;
  Matrix matrix = DealOut(problem, kColumns<T>, shapes::kBackwardThreads,
                          AreAligned(problem.out_grad, problem.x_grad));
  const int resident = Multiprocessors() * (shapes::kBackwardResident / matrix.threads);
  const int blocks = static_cast<int>(std::min<int64_t>(matrix.BlocksOfRows(), resident));
  const int64_t pitch = Pitch<T>(matrix);
  const auto [scale_room, sums] = Workspace::Build(scratch, stream, [&](Workspace* workspace) {
    const auto sums_for = [&](Span gradient) {
      return gradient.size > 0 ? workspace->Reserve<Real>(blocks * pitch) : nullptr;
    };
    return std::pair{RoomToWiden(problem.scale, problem.x.element, workspace),
                     BlockSums{sums_for(problem.scale_grad), sums_for(problem.bias_grad)}};
  });
  const Columns scale = StageColumns(problem.scale, scale_room, stream);
  matrix.whole = matrix.whole && AreAligned(scale.data);
  Launch(matrix.plain() ? NormBackwardKernel<T, true> : NormBackwardKernel<T, false>,
         {blocks, matrix.threads}, stream, matrix, SettingsOf<Real>(problem),
         static_cast<const T*>(problem.x.data), scale, static_cast<const T*>(problem.out_grad),
         static_cast<T*>(problem.x_grad), sums);

  const int scale_blocks = Blocks(CeilDiv(problem.scale_grad.size, kWarpSize));
  Launch(NormTotalsKernel<Real>,
         {Blocks(scale_blocks + CeilDiv(problem.bias_grad.size, kWarpSize)), kMostThreads}, stream,
         sums, blocks, pitch, problem.scale_grad, problem.bias_grad, scale_blocks);
}

}  // namespace

void Normalize(const norm::Backward& problem, const Scratch& scratch, Stream stream) {
  if (problem.x.size == 0 || (problem.x_grad == nullptr && !problem.has_column_sums())) return;
  VisitReals(problem.x, [&](auto* x) {
    LaunchBackward<Native<std::remove_pointer_t<decltype(x)>>>(problem, scratch, stream);
  });
}

}  // namespace paddle_ext::gpu
