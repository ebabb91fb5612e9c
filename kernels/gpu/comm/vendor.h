#pragma once

#include <cstdint>

#include "kernels/base/span.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

// One group of the vendor's collective library, such as a non-blocking NCCL communicator. One
// thread at a time may be inside it, be that to poll or to abort.
//
// A call only begins to queue its work on `stream`. Until Poll returns true, nothing else may be
// queued there, and no call may follow. Pointers are in device memory, sizes are never 0, and
// buffers overlap only as NCCL's in-place forms do.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // ncclCommInitRankConfig, on the current device. It is the first call.
  virtual void Join() = 0;

  // These three get only float32, float64, int32 and int64. All ranks must receive the same bits.
  // ncclAllReduce with ncclSum.
  virtual void Sum(const void* input, Span output, Stream stream) = 0;
  // ncclReduceScatter with ncclSum: `input` is size() times as long as `output`.
  virtual void SumScatter(const void* input, Span output, Stream stream) = 0;
  // ncclReduce with ncclSum, in place.
  virtual void SumTo(Span values, int owner, Stream stream) = 0;

  // In one NCCL group: ncclSend of `bytes` to `owner`, and there ncclRecv from each rank r, itself
  // included, at output + r * bytes.
  virtual void Gather(const void* input, void* output, int64_t bytes, int owner, Stream stream) = 0;
  // ncclAllGather of `bytes` from each rank.
  virtual void AllGather(const void* input, void* output, int64_t bytes, Stream stream) = 0;
  // ncclBroadcast from the first rank, in place.
  virtual void Broadcast(void* buffer, int64_t bytes, Stream stream) = 0;
  // For each rank r, this one included, in one NCCL group: ncclSend of `bytes` at
  // input + r * input_stride, and ncclRecv at output + r * bytes.
  virtual void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                        Stream stream) = 0;

  // ncclCommGetAsyncError: whether the last call has been queued, which can take its peers. It
  // throws if that call or earlier work has failed.
  virtual bool Poll() = 0;
  // ncclCommAbort: ends work that waits for a peer, queued or not. It may wait for the device. It
  // comes only once, and nothing follows it.
  virtual void Abort() noexcept = 0;
};

}  // namespace paddle_ext::gpu
