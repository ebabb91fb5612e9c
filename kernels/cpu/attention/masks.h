// Reads an attention's masks row by row, and finds the keys that a tile of queries can leave out.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/attention/problem.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

// A tile is this many queries of one head, with all the keys that they can see.
constexpr int64_t kTileQueries = 64;

constexpr int64_t TileCount(int64_t queries) { return (queries + kTileQueries - 1) / kTileQueries; }

struct Keys {
  int64_t begin;  // a multiple of 16
  int64_t end;

  int64_t size() const { return end - begin; }
};

// A slice is one [queries, keys] matrix of the mask, which heads and batch items may share.
class AttentionMasks {
 public:
  AttentionMasks(const attention::Problem& problem, Machine machine);

  // What is added to a query's scores for `keys`, or null. `scratch` has room for those.
  const float* Added(int64_t slice, int64_t query, Keys keys, float* scratch) const;
  // Puts `value` where a boolean mask forbids the key. `row` starts at the first of `keys`.
  void Fill(int64_t slice, int64_t query, Keys keys, float value, float* row) const;

  // The runs of keys that may have any weight, if no score exceeds `bound` in size. There is at
  // least one. An infinite bound gives all keys. It allocates nothing if `runs` has room for
  // MostRuns().
  void FindRuns(int64_t slice, int64_t tile, float bound, std::vector<Keys>* runs) const;
  int64_t MostRuns() const { return blocks_ + 1; }

 private:
  int64_t Offset(int64_t slice, int64_t query) const;
  void Measure(int64_t slice, int64_t tile, float* scratch);

  const attention::Problem& problem_;
  Machine machine_;
  int64_t blocks_;             // of 16 keys
  int64_t tiles_;              // 1 if all are alike, and 0 without a mask
  std::vector<float> causal_;  // zeros and then masked scores, of which each row is a window
  // For each slice, tile and block: how near the masks let a key come to the best of its row.
  std::vector<float> nearest_;
};

}  // namespace paddle_ext::cpu
