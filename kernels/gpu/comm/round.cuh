// One round of protocol.h, between the blocks that have the same index on each rank.
#pragma once

#include <array>
#include <cuda/atomic>
#include <cuda/std/chrono>

#include "kernels/gpu/comm/launches.h"
#include "kernels/gpu/comm/words.cuh"

namespace paddle_ext::gpu {

// System scope: the other side is another GPU, or the host.
template <typename T>
using Flag = cuda::atomic_ref<T, cuda::thread_scope_system>;

constexpr int TurnOf(Ticket ticket) { return comm::TurnOf(static_cast<comm::Round>(ticket)); }

__device__ inline Word* OutboxOf(const PeerView& peers, int rank, Ticket ticket) {
  Word* outbox = reinterpret_cast<Word*>(peers.mailboxes[rank] + 1) +
                 TurnOf(ticket) * (peers.outbox_bytes / kWordBytes);
  __builtin_assume(__isGlobal(outbox));
  return outbox;
}

__device__ inline bool SameCall(const comm::Collective& a, const comm::Collective& b) {
  using Fields = std::array<uint64_t, sizeof(comm::Collective) / sizeof(uint64_t)>;
  const auto first = BitCast<Fields>(a);
  const auto second = BitCast<Fields>(b);
  uint64_t difference = 0;
  for (size_t i = 0; i < first.size(); ++i) difference |= first[i] ^ second[i];
  return difference == 0;
}

// Relaxed: only later kernels need to see it.
__device__ inline bool HasFailed(const ReportView& report) {
  return Flag<uint32_t>(*report.failed).load(cuda::memory_order_relaxed) != 0;
}

__device__ inline void MarkFailed(const ReportView& report) {
  Flag<uint32_t>(*report.failed).store(1, cuda::memory_order_relaxed);
}

__device__ inline bool IsCancelled(const ReportView& report) {
  return Flag<uint32_t>(report.host->cancelled).load(cuda::memory_order_relaxed) != 0;
}

// The watchdog times a call from here, so that work queued ahead of it does not count.
__device__ inline void SetCallInVendor(const ReportView& report, Ticket ticket) {
  Flag<uint64_t>(report.host->call_in_vendor).store(ticket, cuda::memory_order_relaxed);
}

__device__ inline void Announce(const ReportView& report, Verdict verdict) {
  MarkFailed(report);
  // Release: the host reads the calls once it has seen this.
  Flag<uint32_t>(report.host->verdict).store(verdict.Encode(), cuda::memory_order_release);
}

// Release: a peer that sees this must also see what this rank did post.
__device__ inline void TellPeer(const PeerView& peers, int peer, Verdict verdict) {
  Flag<uint32_t>(peers.mailboxes[peer]->stopped[peers.rank])
      .store(verdict.Encode(), cuda::memory_order_release);
}

__device__ inline Post& PostAt(const PeerView& peers, int receiver, int sender, Ticket ticket) {
  return peers.mailboxes[receiver]->posts[TurnOf(ticket)][BlockIndex()][sender];
}

__device__ inline int64_t Now() {
  namespace chrono = cuda::std::chrono;
  return chrono::duration_cast<chrono::nanoseconds>(chrono::system_clock::now().time_since_epoch())
      .count();
}

// By one thread for each peer.
__device__ inline Verdict PostAndWait(const Meeting& meeting, Ticket ticket, int peer) {
  const PeerView& peers = meeting.peers;
  Post& sent = PostAt(peers, peer, peers.rank, ticket);
  sent.call = meeting.call;
  // Release: it publishes the call and, after the block's barrier, what all its threads wrote.
  Flag<Ticket>(sent.ticket).store(ticket, cuda::memory_order_release);

  Post& received = PostAt(peers, peers.rank, peer, ticket);
  const Flag<uint32_t> stopped(peers.mailboxes[peers.rank]->stopped[peer]);
  // Acquire: it pairs with the release above, and the next barrier passes it on to the block.
  const auto arrived = [&] {
    return Flag<Ticket>(received.ticket).load(cuda::memory_order_acquire) == ticket;
  };
  constexpr int64_t kLookAtHostEveryNs = 1'000'000;
  int64_t next_look = kLookAtHostEveryNs;
  for (const int64_t start = Now(); !arrived(); __nanosleep(20)) {
    const uint32_t excuse = stopped.load(cuda::memory_order_acquire);
    if (excuse != 0 && !arrived()) return Verdict::Decode(excuse);
    const int64_t waited = Now() - start;
    if (waited > meeting.patience_ns) return {Cause::kTimeout, peers.rank, 1U << peer};
    if (waited < next_look) continue;
    if (IsCancelled(meeting.report)) return {Cause::kCancelled, peers.rank};
    next_look = waited + kLookAtHostEveryNs;
  }
  return {SameCall(received.call, meeting.call) ? Cause::kNone : Cause::kMismatch, peers.rank};
}

// By one thread, given what the block learned of each peer.
__device__ inline void GiveUp(const Meeting& meeting, Ticket ticket, const uint32_t* findings) {
  const PeerView& peers = meeting.peers;
  Verdict verdict{Cause::kMismatch, peers.rank};
  unsigned late = 0;
#pragma unroll 1
  for (int peer = 0; peer < peers.ranks; ++peer) {
    const Verdict found = Verdict::Decode(findings[peer]);
    if (found.cause == Cause::kCancelled) {  // the host knows why, and tells the peers
      MarkFailed(meeting.report);
      return;
    }
    if (found.cause == Cause::kTimeout || found.cause == Cause::kLeft) verdict = found;
    if (found.cause == Cause::kTimeout && found.rank == peers.rank) late |= found.late;
  }
  if (late != 0) verdict = {Cause::kTimeout, peers.rank, late};
  if (verdict.cause == Cause::kMismatch) {
    // Grids differ when calls do. Only the first block is sure to hear from every rank.
    if (BlockIndex() != 0) return;
#pragma unroll 1
    for (int peer = 0; peer < peers.ranks; ++peer) {
      meeting.report.calls[peer] =
          peer == peers.rank ? meeting.call : PostAt(peers, peers.rank, peer, ticket).call;
    }
  }
  Announce(meeting.report, verdict);
#pragma unroll 1
  for (int peer = 0; peer < peers.ranks; ++peer) TellPeer(peers, peer, verdict);
}

// By the whole block, once it has filled its share of the outbox. Returns whether it may read the
// same share of the peers' outboxes.
__device__ inline bool RunRound(const Meeting& meeting, Ticket ticket) {
  __shared__ std::array<uint32_t, kMostPeers> findings;
  const int peer = ThreadIndex();
  __syncthreads();  // the outbox is written
  Verdict found;
  if (peer < meeting.peers.ranks) {
    if (peer != meeting.peers.rank) found = PostAndWait(meeting, ticket, peer);
    findings[peer] = found.Encode();
  }
  const bool failed = __syncthreads_or(found.cause != Cause::kNone) != 0;
  if (failed && ThreadIndex() == 0) GiveUp(meeting, ticket, findings.data());
  return !failed;
}

// The same answer for the whole block. After a failure a rank must leave its outboxes alone, since
// a late peer may yet read them.
__device__ inline bool MayBegin(const Meeting& meeting) {
  return __syncthreads_or(ThreadIndex() == 0 && HasFailed(meeting.report)) == 0;
}

}  // namespace paddle_ext::gpu
