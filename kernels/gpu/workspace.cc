#include "kernels/gpu/workspace.h"

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {

void* Workspace::ReserveBytes(int64_t bytes) {
  const int64_t begin = used_;
  used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (memory_.data == nullptr || used_ > memory_.bytes()) return nullptr;
  return static_cast<char*>(memory_.data) + begin;
}

void Workspace::RequireRoom() const {
  if (used_ > memory_.bytes()) {
    Fail("the workspace has ", memory_.bytes(), " bytes, but ", used_, " are needed");
  }
  if (reinterpret_cast<uintptr_t>(memory_.data) % kAlignment != 0) {
    Fail("the workspace must be aligned to ", kAlignment, " bytes");
  }
}

void Workspace::Upload(Stream stream) const {
  RequireRoom();
  RefuseGraphCapture("a launch over a list of tensors", stream);
  gpu::Upload(memory_.data, staged_.data(), static_cast<int64_t>(staged_.size()), stream);
}

}  // namespace paddle_ext::gpu
