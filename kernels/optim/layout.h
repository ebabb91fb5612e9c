// Where each parameter lies in the flat buffers, and which part of them a rank owns. InferMeta
// and the kernels both plan with this, so static shapes are exact.
// See docs/reference/optimizer.md.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace paddle_ext::optim {

struct ParamSpec {
  int64_t numel = 0;
  bool half = false;
  bool decayed = true;
};

// A half-open interval of elements, or of positions in the layout.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
};

// Empty, at the nearer end of `bounds`, when the two do not meet.
Range Clamp(Range range, Range bounds);

// One rank's share of one group of parameters.
struct Shard {
  Range elements;                // within the fp32 flat buffer
  Range positions;               // the parameters that it touches, padding included
  std::vector<int64_t> offsets;  // running sum of their pieces, from 0
};

// `offsets` are the padded starts of all parameters, and `group` is a range of their positions.
Shard PlanShard(const std::vector<int64_t>& offsets, Range group, int rank, int nranks);

struct Group {
  Range positions;
  int64_t size = 0;  // elements, with padding
  Shard shard;
  int64_t local_decayed = 0;
};

struct Layout {
  std::vector<int64_t> order;    // position -> index in the caller's list
  std::vector<int64_t> offsets;  // position -> start in the fp32 flat buffer, then its length
  Group fp32;
  Group half;

  int64_t shard_size() const { return fp32.shard.elements.size() + half.shard.elements.size(); }
  std::array<int64_t, 8> ParamInfo() const;
};

// Fields of one group in `param_info`; the half group's follow the fp32 group's.
enum InfoField : uint8_t { kFirstLocal, kLocalCount, kGroupCount, kLocalDecayed, kInfoFields };

// `alignment` is in bytes; zero or less picks the default.
Layout PlanLayout(const std::vector<ParamSpec>& params, int alignment, int rank, int nranks);

}  // namespace paddle_ext::optim
