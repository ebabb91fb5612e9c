// A communicator over device memory. Including this needs no CUDA header.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/comm/communicator.h"
#include "kernels/comm/host/settings.h"
#include "kernels/comm/router.h"
#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

// Which all-reduces take our own kernels, when the ranks can map each other's memory.
comm::Thresholds GpuThresholds(int ranks);

// The same on all ranks. Tensors of any size pass through these buffers in chunks.
struct GroupCapacity {
  int64_t outbox_bytes = 0;  // each of two; 0 fits the largest all-reduce of the thresholds
  int64_t staging_bytes = int64_t{16} << 20;  // each of two, around the vendor's calls
};

// Run only queues work. A peer that is late or makes another call is found by a kernel, which fills
// this and all later outputs with one bits (NaN). The next Run, ThrowIfFailed or Synchronize then
// throws, naming the peer, and the group refuses all further calls.
class GpuGroup final : public Communicator {
 public:
  // `names` are the members' ranks in the job. It connects on first use, on the device that is
  // current then: only that call allocates and waits.
  GpuGroup(std::unique_ptr<Vendor> vendor, std::vector<int> names, comm::Settings* settings,
           Stream stream, GroupCapacity capacity = {});
  // Waits for the stream, which must still exist.
  ~GpuGroup() override;

  int rank() const override { return vendor_->rank(); }
  int size() const override { return vendor_->size(); }

  void Run(const comm::Collective& call, const void* input, void* output) override;
  // The route that `call` would take. Collective only if the group has not connected yet.
  comm::Route Explain(const comm::Collective& call, std::string* reason);

  // For later calls. Calls must not overtake each other, so a change waits for the old stream.
  void SetStream(Stream stream);
  // About the calls that have run so far. Does not wait.
  void ThrowIfFailed();
  // Whether it has thrown for a failure.
  bool HasGivenUp() const { return !failure_.empty(); }
  // Waits for the stream. Unlike CUDA's own wait, it has a deadline and can be interrupted.
  void Synchronize();

 private:
  struct Connection;

  template <typename Body>
  void Guard(const Body& body);
  void Connect();
  comm::Route Choose(const comm::Collective& call, std::string* reason) const;
  void Dispatch(const comm::Collective& call, const void* input, void* output);
  void RequireNoReport() const;
  void Wait() const;
  void SayFarewell() const noexcept;

  std::unique_ptr<Vendor> vendor_;
  std::vector<int> names_;
  comm::Settings* settings_;
  Stream stream_;
  GroupCapacity capacity_;
  std::unique_ptr<Connection> connection_;

  std::atomic<bool> busy_{false};
  std::string failure_;
};

// values /= ranks, as a mean does it. Of any element type but bytes.
void Divide(Span values, int ranks, Stream stream);

}  // namespace paddle_ext::gpu
