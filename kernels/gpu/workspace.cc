#include "kernels/gpu/workspace.h"

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {

void Workspace::Borrow(const Scratch& scratch, int64_t bytes) {
  const Span lent = scratch(bytes);
  if (lent.bytes() < bytes)
    Fail("the workspace has ", lent.bytes(), " bytes, but ", bytes, " are needed");
  if (reinterpret_cast<uintptr_t>(lent.data) % kAlignment != 0) {
    Fail("the workspace must be aligned to ", kAlignment, " bytes");
  }
  memory_ = static_cast<char*>(lent.data);
}

void* Workspace::ReserveBytes(int64_t bytes) {
  const int64_t begin = used_;
  used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  return memory_ != nullptr ? memory_ + begin : nullptr;
}

void Workspace::UploadStaged(Stream stream) const {
  if (staged_.empty()) return;
  RefuseGraphCapture("a launch over a list of tensors", stream);
  Upload(memory_, staged_.data(), static_cast<int64_t>(staged_.size()), stream);
}

}  // namespace paddle_ext::gpu
