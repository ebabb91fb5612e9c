// A word of a slice belongs to the same block on every rank, so blocks never wait for others of
// their own grid. They do wait for the peers', so a grid has at most a block a multiprocessor.
#include "kernels/gpu/comm/launches.h"
#include "kernels/gpu/comm/round.cuh"
#include "kernels/gpu/comm/words.cuh"

namespace paddle_ext::gpu {
namespace {

template <typename Operation>
struct Job {
  using Array = WordArray<typename Operation::Scalar>;

  Operation operation;
  Array input;
  Array output;
};

template <typename Body>
__device__ void ForEachWord(comm::Slice slice, const Body& body) {
  ForEachIndex(slice.size, [&](int64_t i) { body(slice.begin + i); });
}

template <typename Operation>
__device__ void Offer(const Meeting& meeting, const Job<Operation>& job, comm::Slice slice) {
  Word* outbox = OutboxOf(meeting.peers, meeting.peers.rank, meeting.ticket);
  ForEachWord(slice, [&](int64_t word) { outbox[word] = job.input.Load(word); });
}

template <typename Operation>
__device__ Word CombineOffers(const Meeting& meeting, const Job<Operation>& job, int64_t word) {
  const PeerView& peers = meeting.peers;
  const Word own = job.input.Load(word);
  return Fold(job.operation, peers.ranks, [&](int rank) {
    Word offer = own;
    if (rank != peers.rank) offer = OutboxOf(peers, rank, meeting.ticket)[word];
    return offer;
  });
}

// NaN in every floating type, so that a failed result cannot pass for a good one.
template <typename T>
__device__ void Spoil(const WordArray<T>& output, comm::Slice slice) {
  ForEachWord(slice, [&](int64_t word) { output.Store(word, {~0U, ~0U, ~0U, ~0U}); });
}

template <typename Operation>
__global__ void __launch_bounds__(kThreads, 1)
    OneShotKernel(const __grid_constant__ Meeting meeting, const Job<Operation> job) {
  const comm::Slice all{0, job.output.words()};
  if (!MayBegin(meeting)) return Spoil(job.output, all);
  Offer(meeting, job, all);
  if (!RunRound(meeting, meeting.ticket)) return Spoil(job.output, all);
  ForEachWord(all, [&](int64_t word) { job.output.Store(word, CombineOffers(meeting, job, word)); });
}

template <typename Operation>
__global__ void __launch_bounds__(kThreads, 1)
    TwoShotKernel(const __grid_constant__ Meeting meeting, const Job<Operation> job) {
  constexpr int64_t kWordsInALine = 8;
  const PeerView& peers = meeting.peers;
  const auto slice_of = [&](int rank) {
    return comm::SliceOf(job.output.words(), rank, peers.ranks, kWordsInALine);
  };
  const auto spoil = [&] {
    for (int rank = 0; rank < peers.ranks; ++rank) Spoil(job.output, slice_of(rank));
  };
  if (!MayBegin(meeting)) return spoil();
  for (int rank = 0; rank < peers.ranks; ++rank) {
    if (rank != peers.rank) Offer(meeting, job, slice_of(rank));
  }
  if (!RunRound(meeting, meeting.ticket)) return spoil();

  const Ticket second = meeting.ticket + 1;
  ForEachWord(slice_of(peers.rank), [&](int64_t word) {
    const Word result = CombineOffers(meeting, job, word);
    OutboxOf(peers, peers.rank, second)[word] = result;
    job.output.Store(word, result);
  });
  if (!RunRound(meeting, second)) return spoil();

  // Each rank starts on another peer, so that all links are busy.
  for (int step = 1; step < peers.ranks; ++step) {
    const int peer = (peers.rank + step) % peers.ranks;
    const Word* results = OutboxOf(peers, peer, second);
    ForEachWord(slice_of(peer), [&](int64_t word) { job.output.Store(word, results[word]); });
  }
}

__global__ void __launch_bounds__(kThreads) MeetKernel(const __grid_constant__ Meeting meeting) {
  if (MayBegin(meeting) && RunRound(meeting, meeting.ticket)) RunRound(meeting, meeting.ticket + 1);
}

__global__ void __launch_bounds__(kThreads) LeaveKernel(const __grid_constant__ PeerView peers) {
  // A rank that has given up has told the peers a better reason.
  const Flag<uint32_t> told(peers.mailboxes[peers.rank]->stopped[peers.rank]);
  if (ThreadIndex() != 0 || told.load(cuda::memory_order_relaxed) != 0) return;
  for (int peer = 0; peer < peers.ranks; ++peer) TellPeer(peers, peer, {Cause::kLeft, peers.rank});
}

template <typename Operation, typename T>
Job<Operation> JobOf(const Operation& operation, const void* input, WordArray<T> output) {
  return {operation, {static_cast<T*>(const_cast<void*>(input)), output.size}, output};
}

}  // namespace

void PreloadMailboxKernels() {
  VisitEveryOperation([](auto operation) {
    Preload(OneShotKernel<decltype(operation)>);
    Preload(TwoShotKernel<decltype(operation)>);
  });
  Preload(MeetKernel);
  Preload(LeaveKernel);
}

void OneShot(const Meeting& meeting, const void* input, Span output, Stream stream) {
  const PeerView& peers = meeting.peers;
  VisitOperation(output, meeting.call.reduction, peers.ranks, [&](auto operation, auto words) {
    Launch(OneShotKernel<decltype(operation)>, BlocksFor(words.words(), peers.most_blocks), stream,
           meeting, JobOf(operation, input, words));
  });
}

void TwoShot(const Meeting& meeting, const void* input, Span output, Stream stream) {
  const PeerView& peers = meeting.peers;
  VisitOperation(output, meeting.call.reduction, peers.ranks, [&](auto operation, auto words) {
    Launch(TwoShotKernel<decltype(operation)>,
           BlocksFor(words.words() / peers.ranks, peers.most_blocks), stream, meeting,
           JobOf(operation, input, words));
  });
}

void Meet(const Meeting& meeting, Stream stream) { Launch(MeetKernel, 1, stream, meeting); }

void Leave(const PeerView& peers, Stream stream) { Launch(LeaveKernel, 1, stream, peers); }

}  // namespace paddle_ext::gpu
