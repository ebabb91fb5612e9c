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
  const auto replay = [&](auto zero) {
    using T = decltype(zero);
    ForEachElement(machine, to.size, mask::Replay</*kDivides=*/true>(keep),
                   static_cast<T*>(to.data), static_cast<const T*>(from.data), Bits{bits});
  };
  if (to.element == Element::kFloat32) {
    replay(float{});
  } else if (to.element == Element::kFloat64) {
    replay(double{});
  } else {
    Fail<TypeError>("the CPU replays a dropout only in float32 and float64");
  }
}

}  // namespace paddle_ext::cpu
