// How the kernels, the host and the peers tell each other that a collective has failed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/base/errors.h"
#include "kernels/comm/collective.h"
#include "kernels/gpu/convert.h"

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
  Report(int ranks, Stream stream)
      : calls_(static_cast<comm::Collective*>(AllocatePinned(ranks * sizeof(comm::Collective)))) {
    Zero({failed_.get(), sizeof(uint32_t), Element::kByte}, stream);
  }

  ReportView view() const {
    return {host_.get(), calls_.get(), reinterpret_cast<uint32_t*>(failed_.get())};
  }
  bool failed() const { return __atomic_load_n(&host_->verdict, __ATOMIC_RELAXED) != 0; }
  uint64_t call_in_vendor() const {
    return __atomic_load_n(&host_->call_in_vendor, __ATOMIC_RELAXED);
  }

  // Kernels stop waiting for peers, and spoil what the vendor has left. Sequentially consistent: it
  // must be visible before the flag with which the vendor aborts.
  void Cancel() { __atomic_store_n(&host_->cancelled, 1, __ATOMIC_SEQ_CST); }

  // Empty unless a kernel has failed. `names` are the members' ranks in the job.
  std::string Read(int rank, const std::vector<int>& names) const {
    const Verdict verdict = Verdict::Decode(__atomic_load_n(&host_->verdict, __ATOMIC_ACQUIRE));
    switch (verdict.cause) {
      case Cause::kNone:
      case Cause::kCancelled:  // never announced, as the host knows why
        return "";
      case Cause::kMismatch:
        return comm::DescribeMismatch({calls_.get(), calls_.get() + names.size()}, names);
      case Cause::kLeft:
        return Concat("rank ", names[verdict.rank], " has failed or exited");
      case Cause::kTimeout:
        break;
    }
    std::vector<int> late;
    for (size_t peer = 0; peer < names.size(); ++peer) {
      if ((verdict.late >> peer & 1) != 0) late.push_back(names[peer]);
    }
    return Concat(verdict.rank == rank ? "" : Concat("rank ", names[verdict.rank], " gave up: "),
                  "timed out waiting for ", comm::ListRanks(late),
                  " (collectives.set_timeout changes the limit)");
  }

 private:
  Pinned<HostWords> host_ = MakePinned<HostWords>();
  Pinned<comm::Collective> calls_;
  DeviceMemory failed_ = AllocateDevice(sizeof(uint32_t));
};

}  // namespace paddle_ext::gpu
