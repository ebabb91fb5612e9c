// How the kernels, the host and the peers tell each other that a collective has failed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/comm/collective.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

enum class Cause : uint8_t { kNone, kMismatch, kTimeout, kLeft, kCancelled };

// One word, so that nobody sees half of it. Zero while all is well.
struct Verdict {
  Cause cause = Cause::kNone;
  int rank = 0;       // that gave up
  unsigned late = 0;  // a bit for each rank that it was waiting for

  constexpr uint32_t Encode() const {
    return late << 16 | rank << 8 | static_cast<unsigned>(cause);
  }
  static constexpr Verdict Decode(uint32_t word) {
    return {static_cast<Cause>(word & 0xFF), static_cast<int>(word >> 8 & 0xFF), word >> 16};
  }
};

// On the host, where a kernel pays a trip over the bus for each look.
struct HostWords {
  uint32_t verdict;
  uint32_t cancelled;       // by the host
  uint64_t call_in_vendor;  // the ticket of the call whose vendor's work the GPU is at, or 0
};

// What kernels use.
struct ReportView {
  HostWords* host;
  comm::Collective* calls;  // on the host: each rank's, before a verdict of mismatch
  uint32_t* failed;         // on the device, where later kernels can afford to look
};

class Report {
 public:
  Report(int ranks, Stream stream);

  ReportView view() const;
  bool failed() const;
  uint64_t call_in_vendor() const;
  // Kernels stop waiting for peers, and spoil what the vendor has left.
  void Cancel();
  // Empty unless a kernel has failed. `names` are the members' ranks in the job.
  std::string Read(int rank, const std::vector<int>& names) const;

 private:
  Pinned<HostWords> host_;
  Pinned<comm::Collective> calls_;
  DeviceMemory failed_;
};

}  // namespace paddle_ext::gpu
