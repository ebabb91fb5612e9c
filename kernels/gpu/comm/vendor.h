#pragma once

#include <cstdint>
#include <string>

#include "kernels/gpu/stream.h"
#include "kernels/span.h"

namespace paddle_ext::gpu {

// One group of the vendor's collective library, such as an NCCL communicator. A call queues its
// work on `stream`, and throws if it cannot. It may block, as NCCL does to connect. Pointers are in
// device memory, sizes are never 0, and buffers overlap only as NCCL's in-place forms do.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // These two get only float32, float64, int32 and int64. All ranks must receive the same bits.
  // ncclAllReduce with ncclSum.
  virtual void Sum(const void* input, Span output, Stream stream) = 0;
  // ncclReduceScatter with ncclSum: `input` is size() times as long as `output`.
  virtual void SumScatter(const void* input, Span output, Stream stream) = 0;

  // ncclAllGather of `bytes` from each rank.
  virtual void AllGather(const void* input, void* output, int64_t bytes, Stream stream) = 0;
  // ncclBroadcast from the first rank, in place.
  virtual void Broadcast(void* buffer, int64_t bytes, Stream stream) = 0;
  // For each rank r, this one included, in one NCCL group: ncclSend of `bytes` at
  // input + r * input_stride, and ncclRecv at output + r * bytes.
  virtual void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                        Stream stream) = 0;

  // These two may come from another thread, during one of the calls above.
  // ncclCommGetAsyncError: what has gone wrong with queued work, or nothing. It does not block.
  virtual std::string AsyncError() = 0;
  // ncclCommAbort: ends work that waits for a peer, be it queued or a call that is blocked. It may
  // wait for the device. It comes only once, and no call follows it.
  virtual void Abort() noexcept = 0;
};

}  // namespace paddle_ext::gpu
