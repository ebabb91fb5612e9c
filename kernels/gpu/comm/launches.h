// The collectives' kernels, one launch each.
#pragma once

#include <cstdint>

#include "kernels/gpu/comm/mailbox.h"
#include "kernels/gpu/comm/report.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// What a kernel needs to meet its peers.
struct Meeting {
  comm::Collective call;
  PeerView peers;
  ReportView report;
  Ticket ticket;        // of its first round
  int64_t patience_ns;  // for each round
};

// So that no launch waits for a kernel that is waiting for a peer.
void PreloadMailboxKernels();
void PreloadStagingKernels();

// all_reduce.cu: through the mailboxes. The output fits in an outbox, and may be the input.
// It takes one round or two, as the call's route says.
void AllReduce(const Meeting& meeting, const void* input, Span output, Stream stream);
// Two rounds, which only compare the calls. After one, a late rank would not know that its peers
// had posted and then given up. Then it does what EnterVendor does.
void Meet(const Meeting& meeting, Stream stream);
// Ends the peers' waits for rounds that this rank has not posted.
void Leave(const PeerView& peers, Stream stream);

// staging.cu: around the vendor's calls.
// Combines `count` arrays that lie one after another. A mean divides by `ranks`.
void Combine(const void* arrays, int count, Span output, Reduction reduction, int ranks,
             Stream stream);

// Between bytes [begin, begin + bytes) of every part, and `packed`, where they follow each other.
void MoveParts(const comm::Parts& parts, int64_t begin, int64_t bytes, char* packed, bool packing,
               Stream stream);

// Starts the watchdog's clock for the vendor's work that follows. SpoilIfFailed stops it.
void EnterVendor(ReportView report, Ticket ticket, Stream stream);
// Reports a mismatch unless all `calls` are equal.
void CompareCalls(const comm::Collective* calls, int ranks, ReportView report, Stream stream);
void SpoilIfFailed(void* output, int64_t bytes, comm::Slice spared, ReportView report,
                   Stream stream);

}  // namespace paddle_ext::gpu
