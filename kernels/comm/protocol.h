// How ranks that share buffers take turns, on any device.
//
// A collective is a sequence of rounds. In each, a rank fills its outbox, posts the round's number
// and its call, waits until every peer has posted the same number, and reads their outboxes.
//
// Each rank has two outboxes and two posts, used in turn. It writes to the first again only after
// it has seen every peer post the second, which a peer does only once it has read the first. So a
// fast rank cannot lap a slow one, and no round needs a barrier at its end.
//
// One-shot all-reduce is one round: all ranks share their input, and each combines all of it in
// rank order. Two-shot is two: each rank combines one slice, and then shares the result.
#pragma once

#include <cstdint>

namespace paddle_ext::comm {

// A post holds this round's number or the one two before, so rounds are only compared for equality
// and may wrap. They start just short of wrapping, so that every job exercises it.
using Round = uint32_t;
constexpr Round kRoundBeforeFirst = static_cast<Round>(-64);

constexpr int kTurns = 2;
constexpr int TurnOf(Round round) { return static_cast<int>(round % kTurns); }

struct Slice {
  int64_t begin;
  int64_t size;
};

// The part of `size` elements that `rank` combines in two-shot. It starts at a multiple of
// `alignment` elements, and may be empty.
constexpr Slice SliceOf(int64_t size, int rank, int nranks, int64_t alignment) {
  const int64_t even = (size + nranks * alignment - 1) / (nranks * alignment) * alignment;
  const int64_t begin = rank * even < size ? rank * even : size;
  return {begin, even < size - begin ? even : size - begin};
}

}  // namespace paddle_ext::comm
