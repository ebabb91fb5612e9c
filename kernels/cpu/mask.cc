#include "kernels/cpu/mask.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/base/errors.h"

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

// It selects with integers of T's width, which vectorises where a branch would be a coin toss.
template <typename T, typename Word>
void Replay(T* to, const T* from, const uint8_t* bits, int64_t size, T keep) {
  std::array<uint8_t, 1024> mask{};
  constexpr auto kChunk = static_cast<int64_t>(mask.size());
  for (int64_t begin = 0; begin < size; begin += kChunk) {
    const int64_t count = std::min(kChunk, size - begin);
    UnpackMask(mask.data(), bits + begin / 8, count);
    for (int64_t i = 0; i < count; ++i) {
      const T scaled = from[begin + i] / keep;
      Word word = 0;
      std::memcpy(&word, &scaled, sizeof(word));
      word &= -static_cast<Word>(mask[i]);
      std::memcpy(to + begin + i, &word, sizeof(word));
    }
  }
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

void ReplayDropout(Span to, Span from, const uint8_t* bits, float keep) {
  if (to.element == Element::kFloat32) {
    Replay<float, uint32_t>(static_cast<float*>(to.data), static_cast<const float*>(from.data),
                            bits, to.size, keep);
  } else if (to.element == Element::kFloat64) {
    Replay<double, uint64_t>(static_cast<double*>(to.data), static_cast<const double*>(from.data),
                             bits, to.size, keep);
  } else {
    Fail<TypeError>("the CPU replays a dropout only in float32 and float64");
  }
}

}  // namespace paddle_ext::cpu
