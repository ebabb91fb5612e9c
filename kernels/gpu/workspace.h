#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

#include "kernels/base/span.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// Lends so many bytes of device memory, aligned to 16. It need hold nothing, and is free again for
// whatever is queued after the call that asked. A call asks once at most, before it queues
// anything.
using Scratch = std::function<Span(int64_t bytes)>;

// Lays out a call's arrays in scratch memory.
class Workspace {
 public:
  // Calls lay_out(workspace) twice, first only to add up the sizes. Uploads what it has staged,
  // without waiting for the stream, and returns its result.
  template <typename LayOut>
  static auto Build(const Scratch& scratch, Stream stream, const LayOut& lay_out) {
    Workspace sizes;
    lay_out(&sizes);
    Workspace arrays;
    arrays.Borrow(scratch, sizes.used_);
    const auto result = lay_out(&arrays);
    arrays.UploadStaged(stream);
    return result;
  }

  template <typename T>
  T* Reserve(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kAlignment);
    return static_cast<T*>(ReserveBytes(count * static_cast<int64_t>(sizeof(T))));
  }

  // An array that will hold `values`. Stage before reserving, to upload no gaps.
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

 private:
  static constexpr int64_t kAlignment = 16;

  void Borrow(const Scratch& scratch, int64_t bytes);
  void* ReserveBytes(int64_t bytes);
  void UploadStaged(Stream stream) const;

  char* memory_ = nullptr;
  int64_t used_ = 0;
  std::vector<char> staged_;
};

}  // namespace paddle_ext::gpu
