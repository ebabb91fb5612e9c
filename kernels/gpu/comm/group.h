// A communicator over device memory. Including this needs no CUDA header.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/comm/communicator.h"
#include "kernels/gpu/comm/vendor.h"

namespace paddle_ext::gpu {

struct Meeting;

// The same on all ranks. Tensors of any size pass through these buffers in chunks.
struct GroupCapacity {
  int64_t outbox_bytes = 0;  // each of two; 0 fits the largest all-reduce of the thresholds
  int64_t staging_bytes = int64_t{16} << 20;  // each of two, around the vendor's calls
};

// Run only queues work. A peer that is late or makes another call is found by a kernel, which fills
// this and all later outputs with one bits (NaN). The next Run or Synchronize then throws,
// naming the peer, and the group refuses all further calls.
class GpuGroup final : public Communicator {
 public:
  // `names` are the members' ranks in the job. The group belongs to the current device, and
  // refuses calls on another. It connects on first use: only that call allocates and waits.
  GpuGroup(std::unique_ptr<Vendor> vendor, std::vector<int> names, comm::Settings* settings,
           Stream stream, GroupCapacity capacity = {});
  // Closes it, and drops any error.
  ~GpuGroup() override;

  int rank() const override { return vendor_->rank(); }
  int size() const override { return vendor_->size(); }

  void Run(const comm::Collective& call, const void* input, void* output) override;
  comm::Route Explain(const comm::Collective& call, std::string* reason) override;

  // For later calls of Run and Explain, and needed only during them. Calls keep their order across
  // streams, and the host does not wait.
  void SetStream(Stream stream);
  // Whether it has thrown for a failure, or is closed.
  bool HasGivenUp() const { return closed_ || !failure_.empty(); }
  // Waits for the group's calls. Unlike CUDA's own wait, it can be interrupted.
  void Synchronize();
  // Waits as Synchronize does, tells the peers that this rank has left, and stops the group's
  // thread. Then it throws any failure that has not been thrown yet. It may be repeated, and any
  // device may be current. All other calls are refused afterwards.
  void Close();

 private:
  struct Connection;

  template <typename Body>
  void Guard(const Body& body);
  void RequireOwnDevice() const;
  void Connect();
  comm::Route Choose(const comm::Collective& call, std::string* reason) const;
  void Dispatch(const comm::Collective& call, const void* input, void* output);
  void DispatchToPeers(const comm::Collective& call, const void* input, void* output);
  void DispatchToVendor(const comm::Collective& call, const void* input, void* output);
  Meeting NextMeeting(const comm::Collective& call, int rounds);
  void RequireNoAsyncError() const;
  void RequireNoReport() const;
  void Wait() const;
  void SayFarewell() noexcept;
  void Depart() noexcept;

  std::unique_ptr<Vendor> vendor_;
  Stream stream_;
  int device_;
  GroupCapacity capacity_;
  std::unique_ptr<Connection> connection_;
  bool closed_ = false;
};

// values /= ranks, as a mean does it. Of any element type but bytes.
void Divide(Span values, int ranks, Stream stream);

}  // namespace paddle_ext::gpu
