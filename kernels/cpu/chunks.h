// The CPU's side of kernels/base/loops.h. Arrays are taken in chunks that fit the first cache,
// where half types are widened, so that the compiler sees a plain loop over floats.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/base/operands.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::cpu {

constexpr int kChunk = 512;

// Elements [at, at + count) of an operand. An output is complete after Finish.
template <typename Operand, typename = void>
class Chunk;

template <typename T>
class Chunk<T*, std::enable_if_t<sizeof(T) != 2>> {
 public:
  Chunk(const Loops& /*loops*/, T* array, int64_t at, int /*count*/) : values_(array + at) {}

  std::conditional_t<std::is_const_v<T>, RealOf<T>, T&> operator[](int i) { return values_[i]; }
  void Finish() {}

 private:
  T* values_;
};

template <typename Half>
class Chunk<Half*, std::enable_if_t<sizeof(Half) == 2>> {
 public:
  Chunk(const Loops& loops, Half* array, int64_t at, int count)
      : loops_(loops), stored_{const_cast<Stored*>(array + at), count, kElement} {
    if constexpr (kIsInput) loops_.scale(Widened(), stored_, 1);
  }

  std::conditional_t<std::is_const_v<Half>, float, float&> operator[](int i) { return values_[i]; }
  void Finish() {
    if constexpr (!kIsInput) loops_.scale(stored_, Widened(), 1);
  }

 private:
  using Stored = std::remove_const_t<Half>;
  static_assert(std::is_same_v<Stored, Float16> || std::is_same_v<Stored, BFloat16>);
  static constexpr bool kIsInput = std::is_const_v<Half>;
  static constexpr Element kElement =
      std::is_same_v<Stored, Float16> ? Element::kFloat16 : Element::kBFloat16;

  Span Widened() { return {values_.data(), stored_.size, Element::kFloat32}; }

  alignas(64) std::array<float, kChunk> values_;
  const Loops& loops_;
  Span stored_;
};

template <>
class Chunk<Bits> {
 public:
  Chunk(const Loops& /*loops*/, Bits bits, int64_t at, int count) {
    for (int i = 0; i < count; i += 8) {
      // Eight copies of the byte, each of which keeps another bit.
      const uint64_t flags = bits.bytes[(at + i) / 8] * 0x0101010101010101U & 0x8040201008040201U;
      std::memcpy(&flags_[i], &flags, sizeof(flags));
    }
  }

  bool operator[](int i) const { return flags_[i] != 0; }
  void Finish() {}

 private:
  alignas(64) std::array<uint8_t, kChunk> flags_;
};

// Calls body(count, chunks...) over [begin, end), compiled for the machine's vector level.
template <typename Body, typename... Operands>
void ForEachChunk(Machine machine, int64_t begin, int64_t end, const Body& body,
                  Operands... operands) {
  AtLevel(machine.vector_level, [&] {
    const Loops& loops = machine.loops();
    for (int64_t at = begin; at < end; at += kChunk) {
      const int count = static_cast<int>(std::min<int64_t>(kChunk, end - at));
      body(count, Chunk<Operands>(loops, operands, at, count)...);
    }
  });
}

template <typename Function, typename... Operands>
void MapChunks(Machine machine, int64_t begin, int64_t end, const Function& given,
               Operands... operands) {
  const auto map = [&](int count, auto&&... chunks) {
    const Function function = given;  // so that the compiler knows that no output overlaps it
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
    for (int i = 0; i < count; ++i) function(chunks[i]...);
    (chunks.Finish(), ...);
  };
  ForEachChunk(machine, begin, end, map, operands...);
}

// See ForEachRow.
struct Row {
  int64_t index;
  int64_t begin;
  int64_t width;
  Machine machine;

  template <typename Function, typename... Operands>
  void Map(const Function& function, Operands... operands) const {
    MapChunks(machine, 0, width, function, operands...);
  }

  // Element i goes to lane i % 16 at every vector level. Each chunk starts afresh, which keeps the
  // rounding errors of a long row small.
  template <typename Real, typename Combine, typename Term, typename... Types>
  Real Reduce(Real neutral, const Combine& combine, const Term& term,
              const Types*... inputs) const {
    constexpr int kLanes = 16;
    std::array<Real, kLanes> totals;
    totals.fill(neutral);
    const auto add = [&](int count, auto&&... chunks) {
      std::array<Real, kLanes> lanes;
      lanes.fill(neutral);
      const auto add_run = [&](int at, int size) {
#pragma GCC unroll 1  // or it is unrolled before it can be vectorised
        for (int i = 0; i < size; ++i) lanes[i] = combine(lanes[i], term(chunks[at + i]...));
      };
      int at = 0;
      for (; at + kLanes <= count; at += kLanes) add_run(at, kLanes);
      add_run(at, count - at);
      for (int i = 0; i < kLanes; ++i) totals[i] = combine(totals[i], lanes[i]);
    };
    ForEachChunk(machine, 0, width, add, inputs...);
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) totals[i] = combine(totals[i], totals[i + half]);
    }
    return totals[0];
  }

  template <typename Term, typename... Types>
  auto Sum(const Term& term, const Types*... inputs) const {
    using Real = decltype(term(RealOf<Types>{}...));
    return Reduce(Real{0}, [](Real a, Real b) { return a + b; }, term, inputs...);
  }

  template <typename T>
  void Store(T* to, RealOf<T> value) const {
    Chunk<T*> chunk(machine.loops(), to, 0, 1);
    chunk[0] = value;
    chunk.Finish();
  }
};

}  // namespace paddle_ext::cpu
