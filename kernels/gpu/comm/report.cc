#include "kernels/gpu/comm/report.h"

#include "kernels/base/errors.h"
#include "kernels/gpu/convert.h"

namespace paddle_ext::gpu {

using comm::Collective;

Report::Report(int ranks, Stream stream)
    : host_(MakePinned<HostWords>()),
      calls_(static_cast<Collective*>(AllocatePinned(ranks * sizeof(Collective)))),
      failed_(AllocateDevice(sizeof(uint32_t))) {
  Zero({failed_.get(), sizeof(uint32_t), Element::kByte}, stream);
}

ReportView Report::view() const {
  return {host_.get(), calls_.get(), reinterpret_cast<uint32_t*>(failed_.get())};
}

bool Report::failed() const { return __atomic_load_n(&host_->verdict, __ATOMIC_RELAXED) != 0; }

uint64_t Report::call_in_vendor() const {
  return __atomic_load_n(&host_->call_in_vendor, __ATOMIC_RELAXED);
}

// Sequentially consistent: it must be visible before the flag with which the vendor aborts.
void Report::Cancel() { __atomic_store_n(&host_->cancelled, 1, __ATOMIC_SEQ_CST); }

std::string Report::Read(int rank, const std::vector<int>& names) const {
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

}  // namespace paddle_ext::gpu
