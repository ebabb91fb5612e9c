#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "kernels/base/span.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// Lays out arrays in device memory that the caller provides. Without memory it only adds up sizes.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 16;

  Workspace() = default;
  explicit Workspace(Span memory) : memory_(memory) {}

  template <typename T>
  T* Reserve(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kAlignment);
    return static_cast<T*>(ReserveBytes(count * static_cast<int64_t>(sizeof(T))));
  }

  // An array that holds `values` after Upload. Stage before reserving, to upload no gaps.
  template <typename T>
  const T* Stage(const std::vector<T>& values) {
    const int64_t begin = used_;
    const T* array = Reserve<T>(static_cast<int64_t>(values.size()));
    if (array != nullptr && !values.empty()) {
      staged_.resize(used_);
      std::memcpy(&staged_[begin], values.data(), values.size() * sizeof(T));
    }
    return array;
  }

  int64_t bytes() const { return used_; }
  // Throws if the memory is too small or misaligned.
  void RequireRoom() const;
  // Requires that too. Does not wait for the stream.
  void Upload(Stream stream) const;

 private:
  void* ReserveBytes(int64_t bytes);

  Span memory_;
  int64_t used_ = 0;
  std::vector<char> staged_;
};

}  // namespace paddle_ext::gpu
