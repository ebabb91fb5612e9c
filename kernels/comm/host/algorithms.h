// The collectives as rounds of an exchange. A message of any length goes in chunks, and an empty
// one still takes a round, in which the ranks compare their calls.
#pragma once

#include <vector>

#include "kernels/comm/collective.h"
#include "kernels/comm/host/connections.h"

namespace paddle_ext::comm {

// `call` is only shown to the peers in these four, so they can be stages of a larger collective.
// `input` may be the output. A mean divides by `ranks`.
struct Reduce {
  const void* input;
  Span output;
  Reduction reduction;
  int ranks;
};
void OneShot(Exchange* exchange, const Collective& call, const Reduce& reduce);
void TwoShot(Exchange* exchange, const Collective& call, const Reduce& reduce);
// Whichever of the two costs less where every byte and every round is slow.
void AllReduceOverNetwork(Exchange* exchange, const Collective& call, const Reduce& reduce);
void Broadcast(Exchange* exchange, const Collective& call, Span buffer);

void ReduceScatter(Exchange* exchange, const Collective& call, const void* input, void* output);
void AllGather(Exchange* exchange, const Collective& call, const void* input, void* output);
void AllToAll(Exchange* exchange, const Collective& call, const void* input, void* output);

// Stages again, in place. Rank r ends with the reduction of pieces[r], or supplies it. The pieces
// have one element type, and any sizes.
void ReduceScatterUneven(Exchange* exchange, const Collective& call,
                         const std::vector<Span>& pieces, Reduction reduction, int ranks);
void AllGatherUneven(Exchange* exchange, const Collective& call, const std::vector<Span>& pieces);

// Likewise, with one piece that is not empty.
void ReduceTo(Exchange* exchange, const Collective& call, Span values, int owner, int ranks);
// The same where each link is slow. Partial sums pass from rank to rank, so that the owner receives
// one rank's bytes and not everybody's. They overwrite the others' values.
void ReduceOverNetwork(Exchange* exchange, const Collective& call, Span values, int owner,
                       int ranks);

// Any collective but an all-to-all, across hosts. Each island reduces or gathers, their first ranks
// do so over the network, and each tells its island. So a host sends what one rank would.
void RunInStages(const Connections& connections, const Collective& call, const void* input,
                 void* output);

}  // namespace paddle_ext::comm
