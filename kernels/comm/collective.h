// One call of a collective. Ranks show theirs to each other, and go on only if all are equal.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/base/span.h"

namespace paddle_ext::comm {

enum class Kind : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kBroadcast,
  kReduce
};
enum class Route : uint8_t { kOneShot, kTwoShot, kHierarchical, kPaddle };
// NOLINTNEXTLINE(performance-enum-size): it fills the room beside `owner`
enum class Purpose : uint16_t { kProgram, kOptimizer };

struct Collective {
  static constexpr int kMostDims = 9;  // as in Paddle

  Kind kind = Kind::kAllReduce;
  Element element = Element::kByte;
  Reduction reduction = Reduction::kSum;
  Route route = Route::kOneShot;  // set by the communicator
  uint8_t ndim = 0;
  uint8_t split_axis = 0;   // along which reduce_scatter and all_to_all cut the input
  uint8_t concat_axis = 0;  // along which all_gather and all_to_all join the output
  uint8_t gradient_of = 0;  // in a backward pass, the mark of the call that it differentiates
  Purpose purpose = Purpose::kProgram;
  uint16_t owner = 0;   // the rank that gets the result of a reduce, which works in place
  uint32_t thread = 0;  // set by the communicator, as in callers.h
  std::array<int64_t, kMostDims> dims{};  // of the input

  // On a flat input.
  static Collective Of(Kind kind, Span input, Reduction reduction = Reduction::kSum) {
    Collective call{kind, input.element, reduction};
    call.ndim = 1;
    call.dims[0] = input.size;
    return call;
  }

  bool reduces() const {
    return kind == Kind::kAllReduce || kind == Kind::kReduceScatter || kind == Kind::kReduce;
  }
  bool splits() const { return kind == Kind::kReduceScatter || kind == Kind::kAllToAll; }

  int64_t Product(int first_axis, int end_axis) const {
    int64_t product = 1;
    for (int axis = first_axis; axis < end_axis; ++axis) product *= dims[axis];
    return product;
  }
  int64_t size() const { return Product(0, ndim); }
  int64_t bytes() const { return size() * SizeOf(element); }

  bool operator==(const Collective& other) const {
    return std::memcmp(this, &other, sizeof(other)) == 0;
  }
};
static_assert(std::has_unique_object_representations_v<Collective>, "compared as bytes");

// A tensor cut into a part for each rank. Cut along a later axis, a part is several runs of bytes.
struct Parts {
  char* data;
  int ranks;
  int64_t bytes;  // of a part
  int64_t run;

  // The input of a call that splits it.
  static Parts Split(const Collective& call, int ranks, const void* input) {
    return Of(input, ranks, call.bytes() / ranks, call.Product(0, call.split_axis));
  }
  // The output of an all_gather or an all_to_all.
  static Parts Joined(Collective call, int ranks, const void* output) {
    if (call.splits()) call.dims[call.split_axis] /= ranks;
    return Of(output, ranks, call.bytes(), call.Product(0, call.concat_axis));
  }

  bool contiguous() const { return run == bytes; }

 private:
  static Parts Of(const void* data, int ranks, int64_t bytes, int64_t runs) {
    return {static_cast<char*>(const_cast<void*>(data)), ranks, bytes, runs > 0 ? bytes / runs : 0};
  }
};

// As Python spells them.
const char* Name(Kind kind);
const char* Name(Reduction reduction);
const char* Name(Route route);

// From those names. They throw for any other text.
Element ParseElement(const std::string& name);
Kind ParseKind(const std::string& name);
Reduction ParseReduction(const std::string& name);
Route ParseRoute(const std::string& name);

// "rank 1", or "rank 1 and rank 3".
std::string ListRanks(const std::vector<int>& ranks);

// Blames the ranks that differ from the most common call. `names` are their ranks in the job.
std::string DescribeMismatch(const std::vector<Collective>& calls, const std::vector<int>& names);

}  // namespace paddle_ext::comm
