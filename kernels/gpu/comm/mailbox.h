// The memory that each rank of a node shows to the others, for the rounds of protocol.h.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/comm/collective.h"
#include "kernels/comm/protocol.h"

namespace paddle_ext::gpu {

constexpr int kMostPeers = 8;
constexpr int kMostBlocks = 64;
constexpr int64_t kWordBytes = 16;  // the widest access

// Counts rounds from 1, and never wraps: the post of a block that only large calls use may be of
// any age, and must not be mistaken for a new one.
using Ticket = uint64_t;

struct alignas(128) Post {
  comm::Collective call;
  Ticket ticket;
};

// Peers write here, so that a rank spins on its own memory. Its two outboxes follow.
struct Mailbox {
  // By turn, block and sender. A block meets only the peers' blocks of the same index.
  std::array<std::array<std::array<Post, kMostPeers>, kMostBlocks>, comm::kTurns> posts;
  // The Verdict of each peer that will post no more.
  std::array<uint32_t, kMostPeers> stopped;
};

struct PeerView {
  std::array<Mailbox*, kMostPeers> mailboxes;
  int rank;
  int ranks;
  int most_blocks;  // that every rank's GPU can run at once
  int64_t outbox_bytes;
};

}  // namespace paddle_ext::gpu
