#include "kernels/gpu/comm/launches.h"
#include "kernels/gpu/comm/round.cuh"
#include "kernels/gpu/comm/words.cuh"

namespace paddle_ext::gpu {
namespace {

// Enough to fill any GPU. These kernels wait for nobody.
constexpr int kMostStagingBlocks = 2048;

__global__ void __launch_bounds__(kThreads)
    CombineKernel(Span first, int count, void* output, Reduction reduction, int ranks) {
  VisitOperation(first.element, reduction, ranks, [&](auto operation) {
    using T = typename decltype(operation)::Scalar;
    const auto source = [&](int i) {
      return WordArray<T>{static_cast<T*>(first.data) + i * first.size, first.size};
    };
    const WordArray<T> results{static_cast<T*>(output), first.size};
    ForEachIndex(results.words(), [&](int64_t word) {
      Fold<decltype(operation)> fold(operation, source(0).Load(word));
#pragma unroll 1
      for (int i = 1; i < count; ++i) fold.Add(source(i).Load(word));
      results.Store(word, fold.Finish());
    });
  });
}

// In units, not bytes.
struct Move {
  int ranks;
  int64_t run;
  int64_t begin;
  int64_t size;
  bool packing;
};

template <typename Unit>
__global__ void __launch_bounds__(kThreads) MoveKernel(Unit* tensor, Unit* packed, Move move) {
  ForEachIndex(move.size, [&](int64_t i) {
    const int64_t at = move.begin + i;
    Unit* first = tensor + at / move.run * move.ranks * move.run + at % move.run;
#pragma unroll 1
    for (int part = 0; part < move.ranks; ++part) {
      Unit* in_tensor = first + part * move.run;
      Unit* in_packed = packed + part * move.size + i;
      *(move.packing ? in_packed : in_tensor) = *(move.packing ? in_tensor : in_packed);
    }
  });
}

__global__ void __launch_bounds__(kThreads) EnterKernel(ReportView report, Ticket ticket) {
  if (ThreadIndex() == 0) SetCallInVendor(report, ticket);
}

__global__ void __launch_bounds__(kThreads)
    CompareKernel(const comm::Collective* calls, int ranks, ReportView report) {
  bool differs = false;
  ForEachIndex(ranks, [&](int64_t rank) { differs |= !SameCall(calls[rank], calls[0]); });
  if (__syncthreads_or(differs) == 0 || ThreadIndex() != 0) return;
  if (HasFailed(report) || IsCancelled(report)) return;  // then the calls may be garbage
  for (int rank = 0; rank < ranks; ++rank) report.calls[rank] = calls[rank];
  Announce(report, {Cause::kMismatch});
}

__global__ void __launch_bounds__(kThreads)
    SpoilKernel(uint8_t* output, int64_t bytes, comm::Slice spared, ReportView report) {
  const bool first = ThreadIndex() == 0;
  if (first && BlockIndex() == 0) SetCallInVendor(report, 0);
  if (__syncthreads_or(first && (HasFailed(report) || IsCancelled(report))) == 0) return;
  if (first) MarkFailed(report);
  ForEachIndex(bytes, [&](int64_t i) {
    if (i < spared.begin || i >= spared.begin + spared.size) output[i] = 0xFF;
  });
}

}  // namespace

void PreloadStagingKernels() {
  Preload(CombineKernel);
  Preload(MoveKernel<Word>);
  Preload(MoveKernel<uint32_t>);
  Preload(MoveKernel<uint16_t>);
  Preload(MoveKernel<uint8_t>);
  Preload(EnterKernel);
  Preload(CompareKernel);
  Preload(SpoilKernel);
}

void Combine(const void* arrays, int count, Span output, Reduction reduction, int ranks,
             Stream stream) {
  if (output.element == Element::kByte) Fail<TypeError>("bytes cannot be reduced");
  const Span first{const_cast<void*>(arrays), output.size, output.element};
  Launch(CombineKernel, BlocksFor(WordCount(output.bytes()), kMostStagingBlocks), stream, first,
         count, output.data, reduction, ranks);
}

void MoveParts(const comm::Parts& parts, int64_t begin, int64_t bytes, char* packed, bool packing,
               Stream stream) {
  const uintptr_t offsets = reinterpret_cast<uintptr_t>(parts.data) |
                            reinterpret_cast<uintptr_t>(packed) | parts.run | begin | bytes;
  const auto move_as = [&](auto unit) {
    using Unit = decltype(unit);
    constexpr int64_t kUnit = sizeof(Unit);
    const Move move{parts.ranks, parts.run / kUnit, begin / kUnit, bytes / kUnit, packing};
    Launch(MoveKernel<Unit>, BlocksFor(move.size, kMostStagingBlocks), stream,
           reinterpret_cast<Unit*>(parts.data), reinterpret_cast<Unit*>(packed), move);
  };
  if (offsets % sizeof(Word) == 0) {
    move_as(Word{});
  } else if (offsets % sizeof(uint32_t) == 0) {
    move_as(uint32_t{});
  } else if (offsets % sizeof(uint16_t) == 0) {
    move_as(uint16_t{});
  } else {
    move_as(uint8_t{});
  }
}

void EnterVendor(ReportView report, Ticket ticket, Stream stream) {
  Launch(EnterKernel, 1, stream, report, ticket);
}

void CompareCalls(const comm::Collective* calls, int ranks, ReportView report, Stream stream) {
  Launch(CompareKernel, 1, stream, calls, ranks, report);
}

// Few blocks, as nearly always they only start and end.
void SpoilIfFailed(void* output, int64_t bytes, comm::Slice spared, ReportView report,
                   Stream stream) {
  Launch(SpoilKernel, BlocksFor(WordCount(bytes), 8), stream, static_cast<uint8_t*>(output), bytes,
         spared, report);
}

}  // namespace paddle_ext::gpu
