// The stages of RunInStages.
#include <algorithm>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/comm/host/algorithms.h"
#include "kernels/comm/host/parts.h"

namespace paddle_ext::comm {
namespace {

// This many elements pass through all stages at a time, so that no rank waits for long without a
// sign of life, and the stages need little room.
constexpr int64_t kChunk = int64_t{1} << 20;

// Room for a chunk of some element type.
class Staging {
 public:
  Staging(int64_t size, Element element) : memory_(size * SizeOf(element)), element_(element) {}

  Span First(int64_t size) { return {memory_.data(), size, element_}; }

 private:
  std::vector<char> memory_;
  Element element_;
};

// A staged chunk holds an equal piece of every rank's part, island by island. So what an island
// sends or receives is contiguous, however its ranks are numbered.
class Seating {
 public:
  explicit Seating(const Connections& connections)
      : islands_(connections.islands), seats_(connections.topology.ranks) {
    int next = 0;
    for (const std::vector<int>& island : islands_) {
      for (const int rank : island) {
        seats_[rank] = next++;
        if (rank == connections.everyone->rank()) home_ = &island;
      }
    }
  }

  Span OfRank(Span chunk, int rank) const { return Seats(chunk, seats_[rank], 1); }
  Span OfHome(Span chunk) const { return OfIsland(chunk, *home_); }
  Span BeforeHome(Span chunk) const { return Seats(chunk, 0, seats_[home_->front()]); }
  Span AfterHome(Span chunk) const {
    const int first = seats_[home_->back()] + 1;
    return Seats(chunk, first, seats_.size() - first);
  }

  std::vector<Span> OfNeighbours(Span chunk) const {
    std::vector<Span> pieces(home_->size());
    std::transform(home_->begin(), home_->end(), pieces.begin(),
                   [&](int rank) { return OfRank(chunk, rank); });
    return pieces;
  }
  std::vector<Span> OfIslands(Span chunk) const {
    std::vector<Span> pieces(islands_.size());
    std::transform(islands_.begin(), islands_.end(), pieces.begin(),
                   [&](const std::vector<int>& island) { return OfIsland(chunk, island); });
    return pieces;
  }

 private:
  Span OfIsland(Span chunk, const std::vector<int>& island) const {
    return Seats(chunk, seats_[island.front()], island.size());
  }
  Span Seats(Span chunk, int first, size_t count) const {
    const int64_t piece = chunk.size / static_cast<int64_t>(seats_.size());
    return chunk.Part(first * piece, static_cast<int64_t>(count) * piece);
  }

  const std::vector<std::vector<int>>& islands_;
  std::vector<int> seats_;
  const std::vector<int>* home_ = nullptr;
};

struct Stages {
  const Connections& connections;
  const Collective& call;
  Exchange* island = connections.island.get();
  Exchange* leaders = connections.leaders.get();
  int own_rank = connections.everyone->rank();
  int ranks = connections.topology.ranks;

  void AllReduce(Span input, Span output) const {
    Staging wide(IsHalf() ? std::min(kChunk, input.size) : 0, Element::kFloat32);
    for (int64_t begin = 0; begin < input.size; begin += kChunk) {
      const int64_t size = std::min(kChunk, input.size - begin);
      const Span sums = IsHalf() ? wide.First(size) : output.Part(begin, size);
      const void* partial = ReduceAtHome(input.Part(begin, size), sums);
      if (leaders != nullptr) {
        AllReduceOverNetwork(leaders, call, {partial, sums, call.reduction, ranks});
      }
      TellHome(sums);
      Store(output.Part(begin, size), sums);
    }
  }

  void ReduceToOwner(Span values) const {
    const auto has = [](int rank) {
      return [rank](const std::vector<int>& ranks_there) {
        return std::find(ranks_there.begin(), ranks_there.end(), rank) != ranks_there.end();
      };
    };
    const auto& islands = connections.islands;
    const auto target = std::find_if(islands.begin(), islands.end(), has(call.owner));
    Staging wide(IsHalf() ? std::min(kChunk, values.size) : 0, Element::kFloat32);
    for (int64_t begin = 0; begin < values.size; begin += kChunk) {
      const Span chunk = values.Part(begin, std::min(kChunk, values.size - begin));
      const Span sums = IsHalf() ? wide.First(chunk.size) : chunk;
      ReduceAtHome(chunk, sums);
      if (leaders != nullptr) {
        ReduceOverNetwork(leaders, call, sums, static_cast<int>(target - islands.begin()), ranks);
      }
      if (has(own_rank)(*target)) TellHome(sums);
      if (own_rank == call.owner) Store(chunk, sums);
    }
  }

  void ReduceScatter(const Parts& input, Span output) const {
    const Seating seating(connections);
    const int64_t width = SizeOf(call.element);
    const int64_t most = LongestPiece(output.size);
    Staging own(most * ranks, call.element);
    Staging wide(IsHalf() ? most * ranks : 0, Element::kFloat32);
    for (int64_t begin = 0; begin < output.size; begin += most) {
      const int64_t size = std::min(most, output.size - begin);
      const Span chunk = own.First(size * ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        Read(input, rank, begin * width, size * width, seating.OfRank(chunk, rank).data);
      }
      const Span sums = IsHalf() ? wide.First(chunk.size) : chunk;
      ReduceAtHome(chunk, sums);
      if (leaders != nullptr) {
        ReduceScatterUneven(leaders, call, seating.OfIslands(sums), call.reduction, ranks);
      }
      TellHome(seating.OfHome(sums));
      Store(output.Part(begin, size), seating.OfRank(sums, own_rank));
    }
  }

  void AllGather(Span input, const Parts& output) const {
    const Seating seating(connections);
    const int64_t most = LongestPiece(input.size);
    Staging all(most * ranks, call.element);
    for (int64_t begin = 0; begin < input.size; begin += most) {
      const Span own = input.Part(begin, std::min(most, input.size - begin));
      const Span chunk = all.First(own.size * ranks);
      Copy(seating.OfRank(chunk, own_rank).data, own.data, own.bytes());
      if (island != nullptr) AllGatherUneven(island, call, seating.OfNeighbours(chunk));
      if (leaders != nullptr) AllGatherUneven(leaders, call, seating.OfIslands(chunk));
      TellHome(seating.BeforeHome(chunk));
      TellHome(seating.AfterHome(chunk));
      for (int rank = 0; rank < ranks; ++rank) {
        Write(output, rank, begin * SizeOf(own.element), own.bytes(),
              seating.OfRank(chunk, rank).data);
      }
    }
  }

  // The group's first rank is also the first of the leaders.
  void Broadcast(Span buffer) const {
    for (int64_t begin = 0; begin < buffer.size; begin += kChunk) {
      const Span chunk = buffer.Part(begin, std::min(kChunk, buffer.size - begin));
      if (leaders != nullptr) comm::Broadcast(leaders, call, chunk);
      TellHome(chunk);
    }
  }

 private:
  // Their partial sums are float32.
  bool IsHalf() const { return SizeOf(call.element) == 2; }

  int64_t LongestPiece(int64_t part) const {
    return std::min(std::max<int64_t>(kChunk / ranks, 1), part);
  }

  // Returns where the island's result is: in `sums`, unless it is just `own`.
  const void* ReduceAtHome(Span own, Span sums) const {
    if (IsHalf()) Loops().scale(sums, own, 1);
    const void* input = IsHalf() ? sums.data : own.data;
    if (island == nullptr) return input;
    const bool is_mean = call.reduction == Reduction::kMean;
    TwoShot(island, call, {input, sums, is_mean ? Reduction::kSum : call.reduction, 1});
    return sums.data;
  }

  void TellHome(Span leaders_copy) const {
    if (island == nullptr || leaders_copy.size == 0) return;
    try {
      comm::Broadcast(island, call, leaders_copy);
    } catch (const PeerFailure&) {
      throw;
    } catch (const std::runtime_error& error) {
      if (leaders != nullptr) throw;
      // This deadline may pass just before the leader's, which would have named the real cause.
      Fail<std::runtime_error>(error.what(),
                               ". This host's first rank may itself be waiting for another host");
    }
  }

  void Store(Span output, Span sums) const {
    IsHalf() ? Loops().scale(output, sums, 1) : Copy(output.data, sums.data, sums.bytes());
  }
};

}  // namespace

void RunInStages(const Connections& connections, const Collective& call, const void* input,
                 void* output) {
  const Stages stages{connections, call};
  const int ranks = connections.topology.ranks;
  const Span from{const_cast<void*>(input), call.size(), call.element};
  const Span to{output, call.size(), call.element};
  if (call.kind == Kind::kAllReduce) {
    stages.AllReduce(from, to);
  } else if (call.kind == Kind::kReduceScatter) {
    stages.ReduceScatter(Parts::Split(call, ranks, input), to.Part(0, call.size() / ranks));
  } else if (call.kind == Kind::kReduce) {
    stages.ReduceToOwner(to);
  } else if (call.kind == Kind::kAllGather) {
    stages.AllGather(from, Parts::Joined(call, ranks, output));
  } else {
    stages.Broadcast(to);
  }
}

}  // namespace paddle_ext::comm
