// A word of a slice belongs to the same block on every rank, so blocks never wait for others of
// their own grid. They do wait for the peers', so a grid has at most a block a multiprocessor.
#include "kernels/gpu/comm/launches.h"
#include "kernels/gpu/comm/round.cuh"
#include "kernels/gpu/comm/words.cuh"

namespace paddle_ext::gpu {
namespace {

// Every type that can be reduced is made of these.
using Tensor = WordArray<uint16_t>;

template <typename Body>
__device__ void ForEachWord(comm::Slice slice, const Body& body) {
  ForEachIndex(slice.size, [&](int64_t i) { body(slice.begin + i); });
}

// Calls use(word, load(word)) for the words that ForEachWord gives this thread. The grid is small,
// so only several loads a thread keep enough bytes in flight.
template <typename Load, typename Use>
__device__ void ForEachWordInBatches(comm::Slice slice, const Load& load, const Use& use) {
  constexpr int kBatch = 4;
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  const int64_t end = slice.begin + slice.size;
  int64_t word = slice.begin + int64_t{BlockIndex()} * kThreads + ThreadIndex();
#pragma unroll 1
  while (word < end) {
    std::array<decltype(load(word)), kBatch> batch{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (word + i * stride < end) batch[i] = load(word + i * stride);
    }
    // Shifting keeps the batch in registers without a copy of `use` for each word.
#pragma unroll 1
    for (int used = 0; used < kBatch && word < end; ++used, word += stride) {
      use(word, batch[0]);
#pragma unroll
      for (int i = 1; i < kBatch; ++i) batch[i - 1] = batch[i];
    }
  }
}

__device__ void Offer(const Meeting& meeting, const Tensor& input, comm::Slice slice) {
  Word* outbox = OutboxOf(meeting.peers, meeting.peers.rank, meeting.ticket);
  ForEachWordInBatches(
      slice, [&](int64_t word) { return input.Load(word); },
      [&](int64_t word, Word value) { outbox[word] = value; });
}

template <size_t kMostRanks>
__device__ Word FoldOffers(const Meeting& meeting, const std::array<Word, kMostRanks>& offers) {
  const int ranks = meeting.peers.ranks;
  Word result{};
  VisitOperation(meeting.call.element, meeting.call.reduction, ranks, [&](auto operation) {
    Fold<decltype(operation)> fold(operation, offers[0]);
#pragma unroll
    for (int rank = 1; rank < int{kMostRanks}; ++rank) {
      if (rank < ranks) fold.Add(offers[rank]);
    }
    result = fold.Finish();
  });
  return result;
}

__device__ Word CombineOffers(const Meeting& meeting, const Tensor& input, int64_t word) {
  const PeerView& peers = meeting.peers;
  // All loads are issued before any is used, so that their trips to the peers overlap.
  std::array<Word, kMostPeers> offers;
  const Word own = input.Load(word);
#pragma unroll
  for (int rank = 0; rank < kMostPeers; ++rank) {
    offers[rank] = own;
    if (rank < peers.ranks && rank != peers.rank) {
      offers[rank] = OutboxOf(peers, rank, meeting.ticket)[word];
    }
  }
  return FoldOffers(meeting, offers);
}

// With more ranks, a thread has a load in flight for each peer.
__device__ void CombinePair(const Meeting& meeting, const Tensor& input, const Tensor& output) {
  using Pair = std::array<Word, 2>;
  const int rank = meeting.peers.rank;
  const Word* theirs = OutboxOf(meeting.peers, 1 - rank, meeting.ticket);
  ForEachWordInBatches(
      {0, output.words()}, [&](int64_t word) { return Pair{input.Load(word), theirs[word]}; },
      [&](int64_t word, Pair loaded) {
        const Pair by_rank = rank == 0 ? loaded : Pair{loaded[1], loaded[0]};
        output.Store(word, FoldOffers(meeting, by_rank));
      });
}

// NaN in every floating type, so that a failed result cannot pass for a good one.
__device__ void Spoil(const Tensor& output, comm::Slice slice) {
  ForEachWord(slice, [&](int64_t word) { output.Store(word, {~0U, ~0U, ~0U, ~0U}); });
}

__global__ void __launch_bounds__(kThreads, 1)
    OneShotKernel(const __grid_constant__ Meeting meeting, Tensor input, Tensor output) {
  const comm::Slice all{0, output.words()};
  const bool began = MayBegin(meeting);
  if (began) Offer(meeting, input, all);
  if (!began || !RunRound(meeting, meeting.ticket)) {
    Spoil(output, all);
  } else if (meeting.peers.ranks == 2) {
    CombinePair(meeting, input, output);
  } else {
    ForEachWord(all, [&](int64_t i) { output.Store(i, CombineOffers(meeting, input, i)); });
  }
}

__device__ comm::Slice SliceOf(const Tensor& tensor, int rank, int ranks) {
  constexpr int64_t kWordsInALine = 8;
  return comm::SliceOf(tensor.words(), rank, ranks, kWordsInALine);
}

// A word of every peer's slice at a time, so that those trips overlap too.
__device__ void CollectResults(const PeerView& peers, Ticket ticket, const Tensor& output) {
  const int64_t longest = SliceOf(output, 0, peers.ranks).size;
  ForEachIndex(longest, [&](int64_t i) {
    const auto is_due = [&](int rank) {
      return rank != peers.rank && rank * longest + i < output.words();
    };
    std::array<Word, kMostPeers> results{};
#pragma unroll
    for (int rank = 0; rank < kMostPeers; ++rank) {
      if (is_due(rank)) results[rank] = OutboxOf(peers, rank, ticket)[rank * longest + i];
    }
#pragma unroll
    for (int rank = 0; rank < kMostPeers; ++rank) {
      if (is_due(rank)) output.Store(rank * longest + i, results[rank]);
    }
  });
}

// Returns whether both rounds were met.
__device__ bool RunTwoShot(const Meeting& meeting, const Tensor& input, const Tensor& output) {
  const PeerView& peers = meeting.peers;
#pragma unroll 1
  for (int rank = 0; rank < peers.ranks; ++rank) {
    if (rank != peers.rank) Offer(meeting, input, SliceOf(output, rank, peers.ranks));
  }
  if (!RunRound(meeting, meeting.ticket)) return false;

  const Ticket second = meeting.ticket + 1;
  ForEachWord(SliceOf(output, peers.rank, peers.ranks), [&](int64_t word) {
    const Word result = CombineOffers(meeting, input, word);
    OutboxOf(peers, peers.rank, second)[word] = result;
    output.Store(word, result);
  });
  if (!RunRound(meeting, second)) return false;

  CollectResults(peers, second, output);
  return true;
}

__global__ void __launch_bounds__(kThreads, 1)
    TwoShotKernel(const __grid_constant__ Meeting meeting, Tensor input, Tensor output) {
  if (MayBegin(meeting) && RunTwoShot(meeting, input, output)) return;
  const int ranks = meeting.peers.ranks;
#pragma unroll 1
  for (int rank = 0; rank < ranks; ++rank) Spoil(output, SliceOf(output, rank, ranks));
}

__global__ void __launch_bounds__(kThreads) MeetKernel(const __grid_constant__ Meeting meeting) {
  if (MayBegin(meeting) && RunRound(meeting, meeting.ticket)) RunRound(meeting, meeting.ticket + 1);
  if (ThreadIndex() == 0) SetCallInVendor(meeting.report, meeting.ticket);
}

__global__ void __launch_bounds__(kThreads) LeaveKernel(const __grid_constant__ PeerView peers) {
  // A rank that has given up has told the peers a better reason.
  const Flag<uint32_t> told(peers.mailboxes[peers.rank]->stopped[peers.rank]);
  if (ThreadIndex() != 0 || told.load(cuda::memory_order_relaxed) != 0) return;
  for (int peer = 0; peer < peers.ranks; ++peer) TellPeer(peers, peer, {Cause::kLeft, peers.rank});
}

Tensor TensorAt(const void* data, int64_t bytes) {
  return {static_cast<uint16_t*>(const_cast<void*>(data)), bytes / int64_t{sizeof(uint16_t)}};
}

}  // namespace

void PreloadMailboxKernels() {
  Preload(OneShotKernel);
  Preload(TwoShotKernel);
  Preload(MeetKernel);
  Preload(LeaveKernel);
}

void AllReduce(const Meeting& meeting, const void* input, Span output, Stream stream) {
  const bool once = meeting.call.route == comm::Route::kOneShot;
  const int64_t own_words = WordCount(output.bytes()) / (once ? 1 : meeting.peers.ranks);
  Launch(once ? OneShotKernel : TwoShotKernel, BlocksFor(own_words, meeting.peers.most_blocks),
         stream, meeting, TensorAt(input, output.bytes()), TensorAt(output.data, output.bytes()));
}

void Meet(const Meeting& meeting, Stream stream) { Launch(MeetKernel, 1, stream, meeting); }

void Leave(const PeerView& peers, Stream stream) { Launch(LeaveKernel, 1, stream, peers); }

}  // namespace paddle_ext::gpu
