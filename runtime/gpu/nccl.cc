#include "runtime/gpu/nccl.h"

#include <dlfcn.h>

#include <string>

#include "kernels/errors.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "runtime/gpu/nccl_api.h"

namespace paddle_ext {
namespace {

template <typename Function>
Function* Find(const char* name) {
  static void* const library = phi::dynload::GetNCCLDsoHandle();
  void* function = dlsym(library, name);
  if (function == nullptr) Fail<std::runtime_error>("NCCL 2.7 or newer is needed for ", name);
  return reinterpret_cast<Function*>(function);
}

#define PADDLE_EXT_FIND(name) decltype(name)* const name##_ = Find<decltype(name)>(#name)

ncclDataType_t TypeOf(Element element) {
  if (element == Element::kFloat32) return ncclFloat;
  if (element == Element::kFloat64) return ncclDouble;
  return element == Element::kInt32 ? ncclInt32 : ncclInt64;
}

class Nccl final : public gpu::Vendor {
 public:
  explicit Nccl(phi::distributed::NCCLCommContext* context)
      : rank_(context->GetRank()), size_(context->GetSize()), comm_(context->GetNcclComm()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void Sum(const void* input, Span output, gpu::Stream stream) override {
    Check(ncclAllReduce_(input, output.data, output.size, TypeOf(output.element), ncclSum, comm_,
                         stream));
  }
  void SumScatter(const void* input, Span output, gpu::Stream stream) override {
    Check(ncclReduceScatter_(input, output.data, output.size, TypeOf(output.element), ncclSum,
                             comm_, stream));
  }
  void AllGather(const void* input, void* output, int64_t bytes, gpu::Stream stream) override {
    Check(ncclAllGather_(input, output, bytes, ncclInt8, comm_, stream));
  }
  void Broadcast(void* buffer, int64_t bytes, gpu::Stream stream) override {
    Check(ncclBroadcast_(buffer, buffer, bytes, ncclInt8, /*root=*/0, comm_, stream));
  }

  void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                gpu::Stream stream) override {
    Check(ncclGroupStart_());
    // The group must be ended whatever happens, or it would swallow the thread's later calls.
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < size_ && result == ncclSuccess; ++peer) {
      const char* from = static_cast<const char*>(input) + peer * input_stride;
      char* to = static_cast<char*>(output) + peer * bytes;
      result = ncclSend_(from, bytes, ncclInt8, peer, comm_, stream);
      if (result == ncclSuccess) result = ncclRecv_(to, bytes, ncclInt8, peer, comm_, stream);
    }
    const ncclResult_t end = ncclGroupEnd_();
    Check(result != ncclSuccess ? result : end);
  }

  // Paddle's communicator is a blocking one, so it never answers ncclInProgress.
  std::string AsyncError() override {
    ncclResult_t error = ncclSuccess;
    const ncclResult_t result = ncclCommGetAsyncError_(comm_, &error);
    if (result != ncclSuccess) return Describe(result);
    return error == ncclSuccess ? "" : Describe(error);
  }
  void Abort() noexcept override { ncclCommAbort_(comm_); }

 private:
  std::string Describe(ncclResult_t result) const {
    return Concat("NCCL failed: ", ncclGetErrorString_(result),
                  ". Set NCCL_DEBUG=WARN to learn why");
  }
  void Check(ncclResult_t result) const {
    if (result != ncclSuccess) Fail<std::runtime_error>(Describe(result));
  }

  int rank_;
  int size_;
  ncclComm* comm_;
  PADDLE_EXT_FIND(ncclAllGather);
  PADDLE_EXT_FIND(ncclAllReduce);
  PADDLE_EXT_FIND(ncclBroadcast);
  PADDLE_EXT_FIND(ncclCommAbort);
  PADDLE_EXT_FIND(ncclCommGetAsyncError);
  PADDLE_EXT_FIND(ncclGetErrorString);
  PADDLE_EXT_FIND(ncclGroupEnd);
  PADDLE_EXT_FIND(ncclGroupStart);
  PADDLE_EXT_FIND(ncclRecv);
  PADDLE_EXT_FIND(ncclReduceScatter);
  PADDLE_EXT_FIND(ncclSend);
};

}  // namespace

std::unique_ptr<gpu::Vendor> MakeNccl(int group_id) {
  const auto& manager = phi::distributed::CommContextManager::GetInstance();
  const std::string key = std::to_string(group_id) + "/paddle_ext";
  if (!manager.Has(key)) {
    Fail("process group ", group_id, " has no NCCL communicator, which tensors on a GPU need. ",
         "Leave PADDLE_DISTRI_BACKEND unset. Before you run a loaded program, call ",
         "paddle_ext.collectives.synchronize(group) on every rank");
  }
  return std::make_unique<Nccl>(static_cast<phi::distributed::NCCLCommContext*>(manager.Get(key)));
}

}  // namespace paddle_ext
