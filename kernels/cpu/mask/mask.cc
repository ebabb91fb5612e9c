#include "kernels/cpu/mask/mask.h"

#include <array>
#include <cstring>

#include "kernels/base/errors.h"
#include "kernels/base/loops.h"
#include "kernels/mask/dropout.h"

namespace paddle_ext::cpu {
namespace {

using Flags = std::array<uint8_t, 8>;

constexpr std::array<Flags, 256> kFlagsOfByte = [] {
  std::array<Flags, 256> table{};
  for (size_t byte = 0; byte < table.size(); ++byte) {
    for (size_t bit = 0; bit < 8; ++bit) table[byte][bit] = (byte >> bit) & 1;
  }
  return table;
}();

uint8_t PackByte(const uint8_t* mask, int64_t count) {
  unsigned byte = 0;
  for (int64_t bit = 0; bit < count; ++bit) byte |= static_cast<unsigned>(mask[bit] != 0) << bit;
  return static_cast<uint8_t>(byte);
}

using Replay = mask::Replay</*kDivides=*/true>;

struct ReplayAndAdd {
  Replay replay;

  template <typename Real>
  PADDLE_EXT_INLINE void operator()(Real& out, Real x, bool kept, Real residual) const {
    Real dropped = 0;
    replay(dropped, x, kept);
    out = dropped + residual;
  }
};

template <typename Visitor>
void WithTypeOf(Span span, const Visitor& visit) {
  if (span.element == Element::kFloat32) {
    visit(static_cast<float*>(span.data));
  } else if (span.element == Element::kFloat64) {
    visit(static_cast<double*>(span.data));
  } else {
    Fail<TypeError>("the CPU replays a dropout only in float32 and float64");
  }
}

template <typename T>
const T* Like(const T* /*model*/, Span span) {
  return static_cast<const T*>(span.data);
}

}  // namespace

void PackMask(uint8_t* bits, const uint8_t* mask, int64_t size) {
  const int64_t whole = size / 8;
  for (int64_t i = 0; i < whole; ++i) bits[i] = PackByte(mask + 8 * i, 8);
  if (size % 8 != 0) bits[whole] = PackByte(mask + 8 * whole, size % 8);
}

void UnpackMask(uint8_t* mask, const uint8_t* bits, int64_t size) {
  const int64_t whole = size / 8;
  for (int64_t i = 0; i < whole; ++i) std::memcpy(mask + 8 * i, kFlagsOfByte[bits[i]].data(), 8);
  if (size % 8 != 0) std::memcpy(mask + 8 * whole, kFlagsOfByte[bits[whole]].data(), size % 8);
}

void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep, Machine machine) {
  WithTypeOf(to, [&](auto* out) {
    ForEachElement(machine, to.size, Replay(keep), out, Like(out, from), Bits{bits});
  });
}

void AddDropout(Span to, Span from, const uint8_t* bits, Span residual, float keep,
                Machine machine) {
  WithTypeOf(to, [&](auto* out) {
    ForEachElement(machine, to.size, ReplayAndAdd{Replay(keep)}, out, Like(out, from), Bits{bits},
                   Like(out, residual));
  });
}

}  // namespace paddle_ext::cpu
