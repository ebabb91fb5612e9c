#include "kernels/gpu/loss/loss.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "kernels/base/loops.cuh"
#include "kernels/gpu/shapes.h"

namespace paddle_ext::gpu {
namespace {

constexpr int kPacks = shapes::kLossPacks;

// The fast one loses accuracy only where the result is negligible beside the row's largest, 1.
__device__ float Exp(float x) { return __expf(x); }
__device__ double Exp(double x) { return std::exp(x); }

// A streaming store leaves the cache to the rows that are yet to be read again. nvcc would also
// split a plain one here.
template <typename T, size_t kCount>
__device__ void Store(T* address, const std::array<T, kCount>& values) {
  if constexpr (kCount == 1) {
    *address = values[0];
  } else {
    __stcs(reinterpret_cast<uint4*>(address), BitCast<uint4>(values));
  }
}

// One thread's share of a row. A vocabulary may have any size, so a row is cut where its memory is
// aligned, and the few logits before and after those packs are taken singly.
template <typename T>
struct Logits {
  static constexpr int kCount = kPackSize<T>;

  T* products;
  const T* bias;  // or null
  int64_t classes;
  Team team;

  __device__ RealOf<T> At(int64_t column) const {
    return Widen(products[column]) + (bias != nullptr ? Widen(bias[column]) : 0);
  }

  // Calls body(address, logits). Going backwards, it first meets what the cache still has.
  template <typename Body>
  __device__ void ForEach(bool backwards, const Body& body) const {
    const int64_t to_aligned = (0 - reinterpret_cast<uintptr_t>(products)) / sizeof(T) % kCount;
    const int64_t head = std::min(to_aligned, classes);
    const int packs = static_cast<int>((classes - head) / kCount);
    const auto column_of = [&](int pack) {
      return head + int64_t{backwards ? packs - 1 - pack : pack} * kCount;
    };
    for (int first = team.member(); first < packs; first += kPacks * team.size()) {
      std::array<Loaded<T>, kPacks> held;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int pack = first + i * team.size();
        held[i] = LoadPack<kCount>(products + column_of(pack), packs - pack, /*whole=*/true);
      }
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int pack = first + i * team.size();
        if (pack >= packs) break;
        const int64_t column = column_of(pack);
        body(products + column, WithBias(held[i].values(), column));
      }
    }
    const int64_t packed = int64_t{packs} * kCount;
    for (int64_t single = team.member(); single < classes - packed; single += team.size()) {
      const int64_t column = single < head ? single : single + packed;
      body(products + column, std::array{At(column)});
    }
  }

 private:
  template <typename Values>
  __device__ Values WithBias(Values values, int64_t column) const {
    if (bias == nullptr) return values;
    const auto terms = LoadPack<kCount>(bias + column, kCount, AreAligned(bias + column)).values();
    for (int i = 0; i < kCount; ++i) values[i] += terms[i];
    return values;
  }
};

// It reads a row twice: for its largest logit and its sum of powers together, and for the slopes.
template <typename T>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 8 ? 1 : shapes::kLossResident / 512)
    SoftmaxKernel(loss::Softmax softmax, Team team) {
  using Real = RealOf<T>;
  const int64_t index = int64_t{BlockIndex()} * team.count_in_block() + team.index_in_block();
  const bool exists = index * softmax.classes < softmax.logits.size;
  const Logits<T> row{static_cast<T*>(softmax.logits.data) + (exists ? index * softmax.classes : 0),
                      static_cast<const T*>(softmax.bias), exists ? softmax.classes : 0, team};
  const int64_t label = exists ? softmax.labels[index] : 0;
  const Real of_label = exists ? row.At(label) : 0;
  const auto reduce = [&](Real own, const auto& combine) {
    const Real all = team.Reduce(std::array{own}, combine)[0];
    __syncthreads();  // before the next reduction, and between reads and writes of the row
    return all;
  };
  const auto larger = [](Real a, Real b) { return std::fmax(a, b); };
  const auto add = [](Real a, Real b) { return a + b; };

  // It is finite, so that logits of -inf give powers of 0.
  Real own_top = std::numeric_limits<Real>::lowest();
  Real own_total = 0;
  row.ForEach(/*backwards=*/false, [&](T* /*address*/, const auto& logits) {
    const Real before = own_top;
    for (const Real logit : logits) own_top = larger(own_top, logit);
    Real powers = 0;
    for (const Real logit : logits) powers += Exp(logit - own_top);
    own_total = fma(own_total, Exp(before - own_top), powers);
  });
  const Real top = reduce(own_top, larger);
  Real total = reduce(own_total * Exp(own_top - top), add);
  if (total == 0) total = std::numeric_limits<Real>::quiet_NaN();  // every logit is -inf

  const Real inverse = 1 / total;
  const Real spread = loss::RowResult<Real>(softmax, 0, 0, 0).spread;
  const auto slope_of = [&](Real logit) { return fma(Exp(logit - top), inverse, -spread); };
  Real own_sum = 0;
  row.ForEach(/*backwards=*/true, [&](T* address, auto values) {
    for (Real& value : values) {
      own_sum += value - top;
      value = slope_of(value);
    }
    Store(address, Narrow<T>(values));
  });
  const loss::RowResult<Real> result(softmax, std::log(total), of_label - top,
                                     reduce(own_sum, add));
  if (!exists || team.member() != 0) return;
  row.products[label] = Narrow<T>(slope_of(of_label) - result.peak);
  if (softmax.losses != nullptr) {
    static_cast<Real*>(softmax.losses)[softmax.places[index]] = result.loss;
  }
}

}  // namespace

void Run(const loss::Softmax& softmax, Stream stream) {
  VisitReals(softmax.logits, [&](auto* logits) {
    using T = Native<std::remove_pointer_t<decltype(logits)>>;
    const Team team = Team::For(softmax.classes, kPacks * kPackSize<T>, kMostThreads);
    const int threads = std::max(team.size(), kThreads);
    const int64_t rows = softmax.logits.size / softmax.classes;
    Launch(SoftmaxKernel<T>, {Blocks(CeilDiv(rows, threads / team.size())), threads}, stream,
           softmax, team);
  });
}

void Run(const loss::RowMove& move, Stream stream) {
  VisitReals(move.to, [&](auto* to) {
    using T = std::remove_pointer_t<decltype(to)>;
    ForEachRow(stream, move.count, move.width, loss::MoveRow<T>{move});
  });
}

void Run(const loss::Scaling& scaling, Stream stream) {
  loss::RunScaling(
      scaling, [&](auto... arguments) { ForEachElement(stream, scaling.to.size, arguments...); });
}

}  // namespace paddle_ext::gpu
