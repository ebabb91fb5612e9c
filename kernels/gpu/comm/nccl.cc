#include "kernels/gpu/comm/nccl.h"

#include <dlfcn.h>

#include <climits>
#include <cstring>
#include <utility>

#include "kernels/base/errors.h"
#include "kernels/gpu/comm/nccl_api.h"

namespace paddle_ext::gpu {
namespace {

template <typename Function>
Function* Find(void* library, const char* name) {
  void* function = dlsym(library, name);
  if (function == nullptr) Fail<std::runtime_error>("NCCL 2.19 or newer is needed for ", name);
  return reinterpret_cast<Function*>(function);
}

#define PADDLE_EXT_FIND(name) decltype(name)* const name##_ = Find<decltype(name)>(library_, #name)

bool IsError(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

void Require(void* library, ncclResult_t result) {
  if (!IsError(result)) return;
  const auto describe = Find<decltype(ncclGetErrorString)>(library, "ncclGetErrorString");
  Fail<std::runtime_error>("NCCL failed: ", describe(result), ". Set NCCL_DEBUG=WARN to learn why");
}

// Before 2.19, an abort does not wait for a call that another thread has left unfinished.
void RequireVersion(void* library) {
  int version = 0;
  Require(library, Find<decltype(ncclGetVersion)>(library, "ncclGetVersion")(&version));
  if (version < 21900) {
    Fail<std::runtime_error>("NCCL 2.19 or newer is needed, but Paddle has loaded version ",
                             version);
  }
}

// NCCL allows an abort only of a non-blocking communicator, and with no thread inside a call.
ncclConfig_t NonBlocking() {
  ncclConfig_t config{};
  config.size = offsetof(ncclConfig_t, netName) + sizeof(config.netName);
  config.magic = 0xCAFEBEEF;
  config.version = 21700;
  config.blocking = 0;
  config.cgaClusterSize = config.minCTAs = config.maxCTAs = INT_MIN;  // left to NCCL
  return config;
}

ncclDataType_t TypeOf(Element element) {
  if (element == Element::kFloat32) return ncclFloat;
  if (element == Element::kFloat64) return ncclDouble;
  return element == Element::kInt32 ? ncclInt32 : ncclInt64;
}

class Nccl final : public Vendor {
 public:
  Nccl(void* library, const ncclUniqueId& id, int rank, int size)
      : library_(library), id_(id), rank_(rank), size_(size) {}
  // ncclCommDestroy could wait for the peers.
  ~Nccl() override { Abort(); }
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void Join() override {
    ncclConfig_t config = NonBlocking();
    Check(ncclCommInitRankConfig_(&comm_, size_, id_, rank_, &config));
  }

  void Sum(const void* input, Span output, Stream stream) override {
    Check(ncclAllReduce_(input, output.data, output.size, TypeOf(output.element), ncclSum, comm_,
                         stream));
  }
  void SumScatter(const void* input, Span output, Stream stream) override {
    Check(ncclReduceScatter_(input, output.data, output.size, TypeOf(output.element), ncclSum,
                             comm_, stream));
  }
  void SumTo(Span values, int owner, Stream stream) override {
    Check(ncclReduce_(values.data, values.data, values.size, TypeOf(values.element), ncclSum, owner,
                      comm_, stream));
  }
  void AllGather(const void* input, void* output, int64_t bytes, Stream stream) override {
    Check(ncclAllGather_(input, output, bytes, ncclInt8, comm_, stream));
  }
  void Broadcast(void* buffer, int64_t bytes, Stream stream) override {
    Check(ncclBroadcast_(buffer, buffer, bytes, ncclInt8, /*root=*/0, comm_, stream));
  }

  void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                Stream stream) override {
    Check(ncclGroupStart_());
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < size_ && !IsError(result); ++peer) {
      const char* from = static_cast<const char*>(input) + peer * input_stride;
      char* to = static_cast<char*>(output) + peer * bytes;
      result = ncclSend_(from, bytes, ncclInt8, peer, comm_, stream);
      if (!IsError(result)) result = ncclRecv_(to, bytes, ncclInt8, peer, comm_, stream);
    }
    EndGroup(result);
  }

  void Gather(const void* input, void* output, int64_t bytes, int owner, Stream stream) override {
    Check(ncclGroupStart_());
    ncclResult_t result = ncclSend_(input, bytes, ncclInt8, owner, comm_, stream);
    for (int peer = 0; rank_ == owner && peer < size_ && !IsError(result); ++peer) {
      char* to = static_cast<char*>(output) + peer * bytes;
      result = ncclRecv_(to, bytes, ncclInt8, peer, comm_, stream);
    }
    EndGroup(result);
  }

  bool Poll() override {
    ncclResult_t state = ncclSuccess;
    Check(ncclCommGetAsyncError_(comm_, &state));
    Check(state);
    if (state != ncclSuccess) return false;
    // Before 2.26.2, only a further call clears what the last one left in its thread, which would
    // crash that thread's next call on any other communicator, Paddle's included.
    int count = 0;
    Check(ncclCommCount_(comm_, &count));
    return true;
  }
  void Abort() noexcept override {
    if (comm_ != nullptr) ncclCommAbort_(std::exchange(comm_, nullptr));
  }

 private:
  void Check(ncclResult_t result) const { Require(library_, result); }

  // A group must be ended whatever happens, or it would swallow the thread's later calls.
  void EndGroup(ncclResult_t so_far) const {
    const ncclResult_t end = ncclGroupEnd_();
    Check(IsError(so_far) ? so_far : end);
  }

  void* library_;
  ncclUniqueId id_;
  int rank_;
  int size_;
  ncclComm* comm_ = nullptr;
  PADDLE_EXT_FIND(ncclAllGather);
  PADDLE_EXT_FIND(ncclAllReduce);
  PADDLE_EXT_FIND(ncclBroadcast);
  PADDLE_EXT_FIND(ncclCommAbort);
  PADDLE_EXT_FIND(ncclCommCount);
  PADDLE_EXT_FIND(ncclCommGetAsyncError);
  PADDLE_EXT_FIND(ncclCommInitRankConfig);
  PADDLE_EXT_FIND(ncclGroupEnd);
  PADDLE_EXT_FIND(ncclGroupStart);
  PADDLE_EXT_FIND(ncclRecv);
  PADDLE_EXT_FIND(ncclReduce);
  PADDLE_EXT_FIND(ncclReduceScatter);
  PADDLE_EXT_FIND(ncclSend);
};

}  // namespace

std::string MakeNcclId(void* library) {
  ncclUniqueId id{};
  Require(library, Find<decltype(ncclGetUniqueId)>(library, "ncclGetUniqueId")(&id));
  return {reinterpret_cast<const char*>(&id), sizeof(id)};
}

std::unique_ptr<Vendor> MakeNccl(void* library, const std::string& id, int rank, int size) {
  RequireVersion(library);
  ncclUniqueId parsed{};
  if (id.size() != sizeof(parsed)) {
    Fail("an id of NCCL's has ", sizeof(parsed), " bytes, got ", id.size());
  }
  std::memcpy(&parsed, id.data(), sizeof(parsed));
  return std::make_unique<Nccl>(library, parsed, rank, size);
}

}  // namespace paddle_ext::gpu
