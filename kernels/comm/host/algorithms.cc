#include "kernels/comm/host/algorithms.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/comm/host/parts.h"
#include "kernels/comm/protocol.h"

namespace paddle_ext::comm {
namespace {

constexpr int64_t kCacheLine = 64;

template <typename Body>
void ForEachChunk(int64_t size, int64_t chunk, const Body& body) {
  for (int64_t begin = 0; begin == 0 || begin < size; begin += chunk) {
    body(begin, std::min(chunk, size - begin));
  }
}

// The body gets a function from a rank to that chunk of its piece, which is empty past its end.
template <typename Body>
void ForEachChunkOf(const std::vector<Span>& pieces, int64_t chunk_bytes, const Body& body) {
  int64_t longest = 0;
  for (const Span& piece : pieces) longest = std::max(longest, piece.size);
  ForEachChunk(longest, chunk_bytes / SizeOf(pieces[0].element), [&](int64_t begin, int64_t size) {
    body([&](int rank) {
      const int64_t start = std::min(begin, pieces[rank].size);
      return pieces[rank].Part(start, std::min(size, pieces[rank].size - start));
    });
  });
}

// Skips this rank, and starts each rank on another peer.
template <typename Body>
void ForEachPeer(const Exchange& exchange, const Body& body) {
  for (int step = 1; step < exchange.size(); ++step) {
    body((exchange.rank() + step) % exchange.size());
  }
}

// Combines `own` and the inboxes in rank order.
void Combine(const Exchange& exchange, const void* own, Span output, void* copy,
             Reduction reduction, int ranks) {
  thread_local std::vector<const void*> sources;
  sources.assign(exchange.size(), own);
  ForEachPeer(exchange, [&](int peer) { sources[peer] = exchange.Inbox(peer); });
  Loops().combine({sources.data(), exchange.size(), output, copy, reduction, ranks});
}

// Sends each peer a chunk of its part, and returns that chunk of this rank's own.
const char* Scatter(Exchange* exchange, const Collective& call, const Parts& parts, int64_t begin,
                    int64_t bytes) {
  const int rank = exchange->rank();
  const char* own =
      parts.contiguous() ? At(parts.data, rank * parts.run + begin) : exchange->Outbox(rank);
  if (!parts.contiguous()) Read(parts, rank, begin, bytes, exchange->Outbox(rank));
  ForEachPeer(*exchange,
              [&](int peer) { Read(parts, peer, begin, bytes, exchange->Outbox(peer)); });
  exchange->Deliver(call, [bytes](int /*peer*/) { return bytes; });
  return own;
}

}  // namespace

void OneShot(Exchange* exchange, const Collective& call, const Reduce& reduce) {
  const int64_t width = SizeOf(reduce.output.element);
  ForEachChunk(reduce.output.size, exchange->capacity() / width, [&](int64_t begin, int64_t size) {
    const char* own = At(reduce.input, begin * width);
    Copy(exchange->CommonOutbox(), own, size * width);
    exchange->Share(call, size * width);
    Combine(*exchange, own, reduce.output.Part(begin, size), nullptr, reduce.reduction,
            reduce.ranks);
  });
}

void TwoShot(Exchange* exchange, const Collective& call, const Reduce& reduce) {
  const int rank = exchange->rank();
  const int64_t width = SizeOf(reduce.output.element);
  const int64_t chunk = exchange->capacity() / width * exchange->size();
  ForEachChunk(reduce.output.size, chunk, [&](int64_t begin, int64_t size) {
    const auto slice = [&](const void* data, int owner) {
      const Slice part = SliceOf(size, owner, exchange->size(), kCacheLine / width);
      return Span{At(data, (begin + part.begin) * width), part.size, reduce.output.element};
    };
    ForEachPeer(*exchange, [&](int peer) {
      const Span from = slice(reduce.input, peer);
      Copy(exchange->Outbox(peer), from.data, from.bytes());
    });
    exchange->Deliver(call, [&](int peer) { return slice(reduce.input, peer).bytes(); });

    const Span own = slice(reduce.output.data, rank);
    Combine(*exchange, slice(reduce.input, rank).data, own, exchange->CommonOutbox(),
            reduce.reduction, reduce.ranks);
    exchange->Share(call, own.bytes());
    ForEachPeer(*exchange, [&](int peer) {
      const Span to = slice(reduce.output.data, peer);
      Copy(to.data, exchange->Inbox(peer), to.bytes());
    });
  });
}

void AllReduceOverNetwork(Exchange* exchange, const Collective& call, const Reduce& reduce) {
  // One-shot saves a round, but beyond two ranks it sends more.
  constexpr int64_t kBytesWorthARound = 128 << 10;
  const bool once = reduce.output.bytes() * (exchange->size() - 2) <= kBytesWorthARound;
  once ? OneShot(exchange, call, reduce) : TwoShot(exchange, call, reduce);
}

void Broadcast(Exchange* exchange, const Collective& call, Span buffer) {
  const bool is_root = exchange->rank() == 0;
  ForEachChunk(buffer.bytes(), exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    if (is_root) Copy(exchange->CommonOutbox(), At(buffer.data, begin), bytes);
    exchange->Share(call, is_root ? bytes : 0);
    if (!is_root) Copy(At(buffer.data, begin), exchange->Inbox(0), bytes);
  });
}

void ReduceScatter(Exchange* exchange, const Collective& call, const void* input, void* output) {
  const int ranks = exchange->size();
  const Parts parts = Parts::Split(call, ranks, input);
  ForEachChunk(call.bytes() / ranks, exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    const char* own = Scatter(exchange, call, parts, begin, bytes);
    const Span result{At(output, begin), bytes / SizeOf(call.element), call.element};
    Combine(*exchange, own, result, nullptr, call.reduction, ranks);
  });
}

// NOLINTBEGIN(misc-const-correctness): Parts writes the output
void AllGather(Exchange* exchange, const Collective& call, const void* input, void* output) {
  const int rank = exchange->rank();
  const Parts parts = Parts::Joined(call, exchange->size(), output);
  ForEachChunk(call.bytes(), exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    Copy(exchange->CommonOutbox(), At(input, begin), bytes);
    exchange->Share(call, bytes);
    Write(parts, rank, begin, bytes, At(input, begin));
    ForEachPeer(*exchange,
                [&](int peer) { Write(parts, peer, begin, bytes, exchange->Inbox(peer)); });
  });
}

void AllToAll(Exchange* exchange, const Collective& call, const void* input, void* output) {
  const int ranks = exchange->size();
  const Parts from = Parts::Split(call, ranks, input);
  const Parts to = Parts::Joined(call, ranks, output);
  ForEachChunk(from.bytes, exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    Write(to, exchange->rank(), begin, bytes, Scatter(exchange, call, from, begin, bytes));
    ForEachPeer(*exchange, [&](int peer) { Write(to, peer, begin, bytes, exchange->Inbox(peer)); });
  });
}

// NOLINTEND(misc-const-correctness)

void ReduceScatterUneven(Exchange* exchange, const Collective& call,
                         const std::vector<Span>& pieces, Reduction reduction, int ranks) {
  ForEachChunkOf(pieces, exchange->capacity(), [&](const auto& chunk_of) {
    ForEachPeer(*exchange, [&](int peer) {
      Copy(exchange->Outbox(peer), chunk_of(peer).data, chunk_of(peer).bytes());
    });
    exchange->Deliver(call, [&](int peer) { return chunk_of(peer).bytes(); });
    const Span own = chunk_of(exchange->rank());
    Combine(*exchange, own.data, own, nullptr, reduction, ranks);
  });
}

void ReduceTo(Exchange* exchange, const Collective& call, Span values, int owner, int ranks) {
  std::vector<Span> pieces(exchange->size(), values.Part(0, 0));
  pieces[owner] = values;
  ReduceScatterUneven(exchange, call, pieces, call.reduction, ranks);
}

void ReduceOverNetwork(Exchange* exchange, const Collective& call, Span values, int owner,
                       int ranks) {
  const int size = exchange->size();
  // Partial sums of the other types would be rounded, or overflow.
  if (size == 2 || SizeOf(values.element) < 4 || IsInteger(values.element)) {
    ReduceTo(exchange, call, values, owner, ranks);
    return;
  }
  const int rank = exchange->rank();
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;
  const int place = (previous + size - owner) % size;  // in the chain, which ends at the owner
  const int64_t most = exchange->capacity() / SizeOf(values.element);
  const int64_t chunks = (values.size + most - 1) / most;
  const auto chunk = [&](int64_t index, bool takes_part) {
    if (!takes_part || index < 0 || index >= chunks) return values.Part(0, 0);
    return values.Part(index * most, std::min(most, values.size - index * most));
  };
  const bool divides_later = rank != owner && call.reduction == Reduction::kMean;
  for (int64_t round = 0; round < chunks + size - 2; ++round) {
    const Span sent = chunk(round - place, rank != owner);
    Copy(exchange->Outbox(next), sent.data, sent.bytes());
    exchange->Deliver(call, [&](int peer) { return peer == next ? sent.bytes() : 0; });
    const Span own = chunk(round - place + 1, place > 0);
    const std::array<const void*, 2> terms{exchange->Inbox(previous), own.data};
    Loops().combine(
        {terms.data(), 2, own, nullptr, divides_later ? Reduction::kSum : call.reduction, ranks});
  }
}

void AllGatherUneven(Exchange* exchange, const Collective& call, const std::vector<Span>& pieces) {
  ForEachChunkOf(pieces, exchange->capacity(), [&](const auto& chunk_of) {
    const Span own = chunk_of(exchange->rank());
    Copy(exchange->CommonOutbox(), own.data, own.bytes());
    exchange->Share(call, own.bytes());
    ForEachPeer(*exchange, [&](int peer) {
      Copy(chunk_of(peer).data, exchange->Inbox(peer), chunk_of(peer).bytes());
    });
  });
}

}  // namespace paddle_ext::comm
