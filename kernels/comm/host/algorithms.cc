#include "kernels/comm/host/algorithms.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/comm/protocol.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::comm {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMostCached = 32 << 20;
constexpr int64_t kShortestStream = 16 << 10;

char* At(const void* data, int64_t offset) {
  return const_cast<char*>(static_cast<const char*>(data)) + offset;
}

void Copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

const cpu::Loops& Loops() {
  static const cpu::Loops& loops = cpu::Machine().loops();
  return loops;
}

template <typename Body>
void ForEachChunk(int64_t size, int64_t chunk, const Body& body) {
  for (int64_t begin = 0; begin == 0 || begin < size; begin += chunk) {
    body(begin, std::min(chunk, size - begin));
  }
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

// A tensor cut into a part for each rank. Cut along a later axis, a part is several runs of bytes.
class Parts {
 public:
  Parts(const void* data, int ranks, int64_t part_bytes, int64_t runs)
      : data_(data), ranks_(ranks), run_(part_bytes / std::max<int64_t>(runs, 1)), runs_(runs) {}

  // Null unless the part is one run.
  char* Contiguous(int part) const { return runs_ == 1 ? At(data_, part * run_) : nullptr; }

  void Read(int part, int64_t begin, int64_t bytes, void* to) const {
    ForEachRun(part, begin, bytes,
               [&](char* run, int64_t done, int64_t size) { Copy(At(to, done), run, size); });
  }
  void Write(int part, int64_t begin, int64_t bytes, const void* from) const {
    // What cannot stay in the caches anyway is written past them, which saves reading it first.
    const bool stream = run_ >= kShortestStream && run_ * runs_ * ranks_ > kMostCached;
    ForEachRun(part, begin, bytes, [&](char* run, int64_t done, int64_t size) {
      if (run != At(from, done)) (stream ? Loops().stream : Copy)(run, At(from, done), size);
    });
  }

 private:
  template <typename Body>
  void ForEachRun(int part, int64_t begin, int64_t bytes, const Body& body) const {
    if (bytes == 0) return;
    int64_t row = begin / run_;
    for (int64_t done = 0, skip = begin % run_; done < bytes; skip = 0, ++row) {
      const int64_t size = std::min(run_ - skip, bytes - done);
      body(At(data_, (row * ranks_ + part) * run_ + skip), done, size);
      done += size;
    }
  }

  const void* data_;
  int ranks_;
  int64_t run_;
  int64_t runs_;
};

Parts SplitInput(const Collective& call, int ranks, const void* input) {
  return {input, ranks, call.bytes() / ranks, call.Product(0, call.split_axis)};
}

// Sends each peer a chunk of its part, and returns that chunk of this rank's own.
const char* Scatter(Exchange* exchange, const Collective& call, const Parts& parts, int64_t begin,
                    int64_t bytes) {
  const int rank = exchange->rank();
  const char* own = parts.Contiguous(rank);
  if (own != nullptr) {
    own += begin;
  } else {
    parts.Read(rank, begin, bytes, exchange->Outbox(rank));
    own = exchange->Outbox(rank);
  }
  ForEachPeer(*exchange, [&](int peer) { parts.Read(peer, begin, bytes, exchange->Outbox(peer)); });
  exchange->Deliver(call, bytes);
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
    exchange->Deliver(call, slice(reduce.input, 0).bytes());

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
  const Parts parts = SplitInput(call, ranks, input);
  ForEachChunk(call.bytes() / ranks, exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    const char* own = Scatter(exchange, call, parts, begin, bytes);
    const Span result{At(output, begin), bytes / SizeOf(call.element), call.element};
    Combine(*exchange, own, result, nullptr, call.reduction, ranks);
  });
}

// NOLINTBEGIN(misc-const-correctness): Parts writes the output
void AllGather(Exchange* exchange, const Collective& call, const void* input, void* output) {
  const int rank = exchange->rank();
  const Parts parts(output, exchange->size(), call.bytes(), call.Product(0, call.concat_axis));
  ForEachChunk(call.bytes(), exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    Copy(exchange->CommonOutbox(), At(input, begin), bytes);
    exchange->Share(call, bytes);
    parts.Write(rank, begin, bytes, At(input, begin));
    ForEachPeer(*exchange,
                [&](int peer) { parts.Write(peer, begin, bytes, exchange->Inbox(peer)); });
  });
}

void AllToAll(Exchange* exchange, const Collective& call, const void* input, void* output) {
  const int ranks = exchange->size();
  Collective piece = call;
  piece.dims[call.split_axis] /= ranks;
  const Parts from = SplitInput(call, ranks, input);
  const Parts to(output, ranks, piece.bytes(), piece.Product(0, call.concat_axis));
  ForEachChunk(piece.bytes(), exchange->capacity(), [&](int64_t begin, int64_t bytes) {
    to.Write(exchange->rank(), begin, bytes, Scatter(exchange, call, from, begin, bytes));
    ForEachPeer(*exchange, [&](int peer) { to.Write(peer, begin, bytes, exchange->Inbox(peer)); });
  });
}

// NOLINTEND(misc-const-correctness)

void CopyOwnPart(const Collective& call, int rank, int ranks, const void* whole, void* part) {
  SplitInput(call, ranks, whole).Read(rank, 0, call.bytes() / ranks, part);
}

}  // namespace paddle_ext::comm
