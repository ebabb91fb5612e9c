#include <algorithm>
#include <limits>

#include "kernels/gpu/norm/launches.h"
#include "kernels/gpu/norm/team.cuh"
#include "kernels/norm/row.h"

namespace paddle_ext::gpu {
namespace {

// On each multiprocessor. Unless it is told, ptxas spills to fit one more.
constexpr int kFewestBlocks = 2;

// As many values as each of `packs` has.
template <typename T, size_t kCount, size_t kArrays>
__device__ std::array<Widened<T>, kCount> LoadColumns(Columns columns, int64_t at,
                                                      Widened<T> absent,
                                                      const Packs<T, kCount, kArrays>& /*packs*/) {
  using Real = Widened<T>;
  if (columns.data == nullptr) {
    std::array<Real, kCount> values;
    for (Real& value : values) value = absent;
    return values;
  }
  const Cursor<kCount> cursor{0};
  if (kIsHalf<T> && columns.widened)
    return cursor.Load(static_cast<const Real*>(columns.data) + at);
  return cursor.Load(static_cast<const T*>(columns.data) + at);
}

// NormInput in its types.
template <typename T>
struct Input {
  Matrix matrix;
  const T* x;
  Columns scale;
  norm::Settings<Widened<T>> settings;
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kFewestBlocks)
    NormForwardKernel(Input<T> in, Columns bias, T* out) {
  using Real = Widened<T>;
  const int64_t index = RowOfThread(in.matrix);
  if (index >= in.matrix.rows) return;
  const int64_t begin = index * in.matrix.width;
  const Share<T, 1> share(in.matrix, {in.x + begin});

  const norm::Row<Real> row = norm::Measure(in.settings, [&](norm::Frame<Real> frame) {
    std::array<Real, 2> sums{};
    share.ForEach([&](int64_t /*at*/, const auto& packs) {
      for (const T x : packs[0]) {
        const Real d = frame.Offset(Widen(x));
        sums = {sums[0] + d, sums[1] + d * d};
      }
    });
    sums = TeamSum(in.matrix, sums);
    return norm::Sums<Real>{sums[0], sums[1], 0, 0};
  });

  share.ForEach([&](int64_t at, const auto& packs) {
    auto values = LoadColumns(in.scale, at, 1, packs);
    const auto shifts = LoadColumns(bias, at, -0.0, packs);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = row.normalize(Widen(packs[0][i])) * values[i] + shifts[i];
    }
    StorePack(out + begin + at, values);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kFewestBlocks)
    NormBackwardKernel(Input<T> in, const T* out_grad, T* x_grad,
                       norm::Normalizer<Widened<T>>* normalizers) {
  using Real = Widened<T>;
  const int64_t index = RowOfThread(in.matrix);
  if (index >= in.matrix.rows) return;
  const int64_t begin = index * in.matrix.width;
  const Share<T, 2> share(in.matrix, {in.x + begin, out_grad + begin});
  const auto scaled_gradient = [&](int64_t at, const auto& packs) {
    auto g = LoadColumns(in.scale, at, 1, packs);
    for (size_t i = 0; i < g.size(); ++i) g[i] *= Widen(packs[1][i]);
    return g;
  };

  const norm::Row<Real> row = norm::Measure(in.settings, [&](norm::Frame<Real> frame) {
    std::array<Real, 4> sums{};
    share.ForEach([&](int64_t at, const auto& packs) {
      const auto g = scaled_gradient(at, packs);
      for (size_t i = 0; i < g.size(); ++i) {
        const Real d = frame.Offset(Widen(packs[0][i]));
        sums = {sums[0] + d, sums[1] + d * d, sums[2] + g[i], sums[3] + g[i] * d};
      }
    });
    sums = TeamSum(in.matrix, sums);
    return norm::Sums<Real>{sums[0], sums[1], sums[2], sums[3]};
  });

  if (normalizers != nullptr && (ThreadIndex() & (in.matrix.team_size - 1)) == 0) {
    normalizers[index] = row.normalize;
  }
  if (x_grad == nullptr) return;
  share.ForEach([&](int64_t at, const auto& packs) {
    auto g = scaled_gradient(at, packs);
    for (size_t i = 0; i < g.size(); ++i)
      g[i] = row.Gradient(row.normalize(Widen(packs[0][i])), g[i]);
    StorePack(x_grad + begin + at, g);
  });
}

template <int kCount, typename T, typename Real = Widened<T>>
__device__ void SumSlab(const Input<T>& in, const T* out_grad, const Slabs& slabs, int64_t thread) {
  const int64_t width = in.matrix.width;
  const int64_t slab = thread * kCount / width;
  const int64_t column = thread * kCount - slab * width;
  if (slab >= slabs.count) return;
  std::array<Real, kCount> scale_sums{};
  std::array<Real, kCount> bias_sums{};
  const int64_t end = std::min((slab + 1) * slabs.rows, in.matrix.rows);
#pragma unroll 2
  for (int64_t row = slab * slabs.rows; row < end; ++row) {
    const auto x = LoadPack<kCount>(in.x + row * width + column);
    const auto incoming = LoadPack<kCount>(out_grad + row * width + column);
    const auto normalize = static_cast<const norm::Normalizer<Real>*>(slabs.normalizers)[row];
    for (int i = 0; i < kCount; ++i) {
      scale_sums[i] += Widen(incoming[i]) * normalize(Widen(x[i]));
      bias_sums[i] += Widen(incoming[i]);
    }
  }
  const auto store = [&](void* matrix, const std::array<Real, kCount>& sums) {
    if (matrix != nullptr) StorePack(static_cast<Real*>(matrix) + thread * kCount, sums);
  };
  store(slabs.scale_sums, scale_sums);
  store(slabs.bias_sums, bias_sums);
}

// A thread takes one pack of columns in one slab.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    NormSlabsKernel(Input<T> in, const T* out_grad, Slabs slabs) {
  const int64_t thread = int64_t{BlockIndex()} * kThreads + ThreadIndex();
  if (in.matrix.packed) {
    SumSlab<kPackSize<T>>(in, out_grad, slabs, thread);
  } else {
    SumSlab<1>(in, out_grad, slabs, thread);
  }
}

// A block takes a warp's width of one gradient, the scale's first, and its warps share the slabs.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    NormTotalsKernel(Slabs slabs, Span scale_grad, Span bias_grad, int scale_blocks) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ std::array<double, kThreads> totals;
  const bool of_scale = BlockIndex() < scale_blocks;
  const Span gradient = of_scale ? scale_grad : bias_grad;
  const auto* sums = static_cast<const Real*>(of_scale ? slabs.scale_sums : slabs.bias_sums);
  const int64_t block = BlockIndex() - (of_scale ? 0 : scale_blocks);
  const int64_t column = block * kWarpSize + ThreadIndex() % kWarpSize;

  double total = 0;
  const int64_t count = column < gradient.size ? slabs.count : 0;
#pragma unroll 4
  for (int64_t slab = ThreadIndex() / kWarpSize; slab < count; slab += kWarps) {
    total += sums[slab * gradient.size + column];
  }
  totals[ThreadIndex()] = total;
  __syncthreads();
  if (ThreadIndex() >= kWarpSize || column >= gradient.size) return;
  for (int warp = 1; warp < kWarps; ++warp) total += totals[warp * kWarpSize + ThreadIndex()];
  if constexpr (std::is_same_v<Real, double>) {
    static_cast<double*>(gradient.data)[column] = total;
  } else {
    VisitFloats(gradient, column, [&](auto* to) { StorePack(to, std::array{Real(total)}); });
  }
}

int Blocks(int64_t items, int64_t per_block) {
  const int64_t blocks = CeilDiv(items, per_block);
  if (blocks > std::numeric_limits<int>::max()) Fail("x is too large for one launch");
  return static_cast<int>(blocks);
}

int Blocks(const Matrix& matrix) { return Blocks(matrix.rows, kThreads / matrix.team_size); }

template <typename T>
Input<T> Typed(const NormInput& in) {
  using Real = Widened<T>;
  const bool narrow = in.width <= int64_t{kWarpSize} * kHeldPacks * kPackSize<T>;
  return {{in.rows, in.width, narrow ? kWarpSize : kThreads, in.packed},
          static_cast<const T*>(in.x),
          in.scale,
          {in.centred, static_cast<Real>(in.inverse_width), static_cast<Real>(in.epsilon)}};
}

template <typename Visitor>
void VisitInput(const NormInput& in, const Visitor& visit) {
  if (in.element == Element::kFloat16) return visit(Typed<__half>(in), __half{});
  if (in.element == Element::kBFloat16) return visit(Typed<__nv_bfloat16>(in), __nv_bfloat16{});
  if (in.element == Element::kFloat32) return visit(Typed<float>(in), float{});
  return visit(Typed<double>(in), double{});
}

}  // namespace

void LaunchNormForward(const NormInput& in, Columns bias, void* out, Stream stream) {
  VisitInput(in, [&](const auto& typed, auto element) {
    using T = decltype(element);
    Launch(NormForwardKernel<T>, Blocks(typed.matrix), stream, typed, bias, static_cast<T*>(out));
  });
}

void LaunchNormBackward(const NormInput& in, const void* out_grad, void* x_grad, void* normalizers,
                        Stream stream) {
  VisitInput(in, [&](const auto& typed, auto element) {
    using T = decltype(element);
    Launch(NormBackwardKernel<T>, Blocks(typed.matrix), stream, typed,
           static_cast<const T*>(out_grad), static_cast<T*>(x_grad),
           static_cast<norm::Normalizer<Widened<T>>*>(normalizers));
  });
}

void LaunchColumnSums(const NormInput& in, const void* out_grad, const Slabs& slabs,
                      Span scale_grad, Span bias_grad, Stream stream) {
  const int scale_blocks = Blocks(scale_grad.size, kWarpSize);
  const int blocks = Blocks(int64_t{scale_blocks} * kWarpSize + bias_grad.size, kWarpSize);
  VisitInput(in, [&](const auto& typed, auto element) {
    using T = decltype(element);
    const int per_block = kThreads * (in.packed ? kPackSize<T> : 1);
    Launch(NormSlabsKernel<T>, Blocks(slabs.count * in.width, per_block), stream, typed,
           static_cast<const T*>(out_grad), slabs);
    Launch(NormTotalsKernel<Widened<T>>, blocks, stream, slabs, scale_grad, bias_grad,
           scale_blocks);
  });
}

}  // namespace paddle_ext::gpu
