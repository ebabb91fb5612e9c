// How a kernel tells the host, and its peers, that a collective has failed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/comm/collective.h"
#include "kernels/gpu/memory.h"
#include "kernels/gpu/stream.h"

namespace paddle_ext::gpu {

enum class Cause : uint8_t { kNone, kMismatch, kTimeout, kLeft };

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

// Where kernels write.
struct ReportView {
  uint32_t* verdict;        // on the host
  comm::Collective* calls;  // on the host: each rank's, before a verdict of mismatch
  uint32_t* failed;         // on the device, where later kernels can afford to look
};

class Report {
 public:
  Report(int ranks, Stream stream);

  ReportView view() const;
  bool failed() const;
  // Empty unless a kernel has failed. `names` are the members' ranks in the job.
  std::string Read(int rank, const std::vector<int>& names) const;

 private:
  Pinned<uint32_t> verdict_;
  Pinned<comm::Collective> calls_;
  DeviceMemory failed_;
};

}  // namespace paddle_ext::gpu
