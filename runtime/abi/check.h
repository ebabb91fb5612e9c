#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <new>

namespace paddle_ext {

// Runs a constructor of Paddle's with room to spare. The members end where it stops writing.
template <typename T, typename... Arguments>
size_t BytesWritten(const Arguments&... arguments) {
  constexpr unsigned char kUntouched = 0xA5;
  alignas(T) std::array<unsigned char, 4 * sizeof(T)> memory;
  memory.fill(kUntouched);
  asm volatile("" : : "r"(memory.data()) : "memory");  // or the filling counts as a dead store
  auto* object = new (memory.data()) T(arguments...);
  asm volatile("" : : "r"(memory.data()) : "memory");
  const auto last = std::find_if(memory.rbegin(), memory.rend(),
                                 [](unsigned char byte) { return byte != kUntouched; });
  const size_t size = memory.rend() - last;
  object->~T();
  return size;
}

// Throws std::runtime_error unless Paddle's libraries lay a tensor out as its headers told us.
// Build options that the wheel does not record can change that.
void RequireSameTensorLayout();

}  // namespace paddle_ext
