#include "kernels/gpu/workspace.h"

#include <algorithm>

#include "kernels/gpu/check.h"

namespace paddle_ext::gpu {

void* Workspace::ReserveBytes(int64_t bytes) {
  const int64_t begin = used_;
  used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (memory_.data == nullptr || used_ > memory_.bytes()) return nullptr;
  return static_cast<char*>(memory_.data) + begin;
}

void Workspace::Upload(Stream stream) const {
  if (used_ > memory_.bytes()) {
    Fail("the workspace has ", memory_.bytes(), " bytes, but ", used_, " are needed");
  }
  if (reinterpret_cast<uintptr_t>(memory_.data) % kAlignment != 0) {
    Fail("the workspace must be aligned to ", kAlignment, " bytes");
  }
  // CUDA takes a copy of pageable memory at once, and up to this size never waits for the stream.
  // Pinned memory would have to be left alone until the stream got there.
  constexpr size_t kLargestAsynchronousCopy = size_t{64} << 10;
  for (size_t at = 0; at < staged_.size(); at += kLargestAsynchronousCopy) {
    Check(cudaMemcpyAsync(static_cast<char*>(memory_.data) + at, &staged_[at],
                          std::min(kLargestAsynchronousCopy, staged_.size() - at),
                          cudaMemcpyHostToDevice, stream),
          "upload a table of tensors");
  }
}

}  // namespace paddle_ext::gpu
