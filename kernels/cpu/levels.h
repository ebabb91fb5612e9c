// The sets of vector instructions that kernels are built for, and two ways to have code for each.
#pragma once

#include <cstdint>

namespace paddle_ext::cpu {

enum class VectorLevel : uint8_t { kBaseline, kAvx2, kAvx512 };

VectorLevel BestVectorLevel();

#ifdef __x86_64__
template <typename Body>
[[gnu::flatten, gnu::target("avx2")]] void WithAvx2(const Body& body) {
  body();
}

template <typename Body>
[[gnu::flatten, gnu::target("avx512f")]] void WithAvx512(const Body& body) {
  body();
}

#define PADDLE_EXT_OF_LEVEL(level, name)          \
  ((level) == VectorLevel::kAvx512 ? avx512::name \
   : (level) == VectorLevel::kAvx2 ? avx2::name   \
                                   : baseline::name)
#else
#define PADDLE_EXT_OF_LEVEL(level, name) baseline::name
#endif

// For plain C++ that the compiler vectorises: calls a copy of `body` that is compiled for `level`.
// GCC does not flatten below a function that is inlined by force, so the loop must not be in one.
template <typename Body>
[[gnu::flatten]] void AtLevel([[maybe_unused]] VectorLevel level, const Body& body) {
#ifdef __x86_64__
  if (level == VectorLevel::kAvx512) return WithAvx512(body);
  if (level == VectorLevel::kAvx2) return WithAvx2(body);
#endif
  body();
}

// For loops that are tuned with lanes.h. kernels/CMakeLists.txt builds their source once for each
// level, and it defines k<Table>, a struct of functions. <Table>Of(level) picks one.
#define PADDLE_EXT_TABLE_FOR_EACH_LEVEL(Table)                        \
  namespace baseline {                                                \
  extern const Table k##Table;                                        \
  }                                                                   \
  namespace avx2 {                                                    \
  extern const Table k##Table;                                        \
  }                                                                   \
  namespace avx512 {                                                  \
  extern const Table k##Table;                                        \
  }                                                                   \
  inline const Table& Table##Of([[maybe_unused]] VectorLevel level) { \
    return PADDLE_EXT_OF_LEVEL(level, k##Table);                      \
  }

}  // namespace paddle_ext::cpu
