#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

#include "kernels/base/errors.h"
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
    if (const std::vector<char>& staged = arrays.staged_; !staged.empty()) {
      RefuseGraphCapture("a launch over a list of tensors", stream);
      Upload(arrays.memory_, staged.data(), static_cast<int64_t>(staged.size()), stream);
    }
    return result;
  }

  template <typename T>
  T* Reserve(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T> && alignof(T) <= kAlignment);
    const int64_t begin = used_;
    used_ += (count * int64_t{sizeof(T)} + kAlignment - 1) / kAlignment * kAlignment;
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + begin) : nullptr;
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

  void Borrow(const Scratch& scratch, int64_t bytes) {
    const Span lent = scratch(bytes);
    if (lent.bytes() < bytes) {
      Fail("the workspace has ", lent.bytes(), " bytes, but ", bytes, " are needed");
    }
    if (reinterpret_cast<uintptr_t>(lent.data) % kAlignment != 0) {
      Fail("the workspace must be aligned to ", +kAlignment, " bytes");
    }
    memory_ = static_cast<char*>(lent.data);
  }

  char* memory_ = nullptr;
  int64_t used_ = 0;
  std::vector<char> staged_;
};

}  // namespace paddle_ext::gpu
