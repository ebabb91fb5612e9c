#include "kernels/gpu/comm/vendor_route.h"

#include <algorithm>

#include "kernels/gpu/comm/launches.h"

namespace paddle_ext::gpu {
namespace {

using comm::Collective;
using comm::Kind;
using comm::Parts;

struct VendorCall {
  Watchdog* vendor;
  const Staging& staging;
  const Collective& call;
  const char* input;
  char* output;
  Stream stream;
  int ranks = vendor->size();

  void AllReduce() const {
    if (VendorAddsAlike()) {
      vendor->Call(&Vendor::Sum, input, Output(0, call.bytes()), stream);
      FinishMean(call.bytes());
      return;
    }
    // Up to this much, sending everything to everyone is worth the call that it saves.
    const int64_t few_bytes = std::min<int64_t>(staging.part_bytes, (256 << 10) / ranks);
    int64_t begin = 0;
    while (call.bytes() - begin > std::max(few_bytes, ranks * kWordBytes)) {
      const int64_t even = (call.bytes() - begin) / (ranks * kWordBytes) * kWordBytes;
      const int64_t part = std::min(even, staging.part_bytes);
      const int64_t own = begin + vendor->rank() * part;
      vendor->Call(&Vendor::AllToAll, input + begin, part, staging.incoming, part, stream);
      CombineIncoming(own, part);
      vendor->Call(&Vendor::AllGather, output + own, output + begin, part, stream);
      begin += ranks * part;
    }
    ForEachChunk(begin, call.bytes(), [&](int64_t at, int64_t bytes) {
      vendor->Call(&Vendor::AllGather, input + at, staging.incoming, bytes, stream);
      CombineIncoming(at, bytes);
    });
  }

  void ReduceScatter() const {
    const Parts from = Parts::Split(call, ranks, input);
    if (from.contiguous() && VendorAddsAlike()) {
      vendor->Call(&Vendor::SumScatter, input, Output(0, from.bytes), stream);
      FinishMean(from.bytes);
      return;
    }
    ForEachChunk(0, from.bytes, [&](int64_t begin, int64_t bytes) {
      Scatter(from, begin, bytes);
      CombineIncoming(begin, bytes);
    });
  }

  void Reduce() const {
    const int owner = call.owner;
    const bool owns = vendor->rank() == owner;
    if (VendorAddsAlike()) {
      vendor->Call(&Vendor::SumTo, Output(0, call.bytes()), owner, stream);
      if (owns) FinishMean(call.bytes());
      return;
    }
    ForEachChunk(0, call.bytes(), [&](int64_t begin, int64_t bytes) {
      vendor->Call(&Vendor::Gather, input + begin, staging.incoming, bytes, owner, stream);
      if (owns) CombineIncoming(begin, bytes);
    });
  }

  void AllGather() const {
    const Parts to = Parts::Joined(call, ranks, output);
    if (to.contiguous()) {
      vendor->Call(&Vendor::AllGather, input, output, to.bytes, stream);
      return;
    }
    ForEachChunk(0, to.bytes, [&](int64_t begin, int64_t bytes) {
      vendor->Call(&Vendor::AllGather, input + begin, staging.incoming, bytes, stream);
      MoveParts(to, begin, bytes, staging.incoming, /*packing=*/false, stream);
    });
  }

  void AllToAll() const {
    const Parts from = Parts::Split(call, ranks, input);
    const Parts to = Parts::Joined(call, ranks, output);
    if (from.contiguous() && to.contiguous()) {
      vendor->Call(&Vendor::AllToAll, input, from.bytes, output, from.bytes, stream);
      return;
    }
    ForEachChunk(0, from.bytes, [&](int64_t begin, int64_t bytes) {
      Scatter(from, begin, bytes);
      MoveParts(to, begin, bytes, staging.incoming, /*packing=*/false, stream);
    });
  }

 private:
  bool VendorAddsAlike() const {
    if (SizeOf(call.element) < 4) return false;
    return call.reduction == Reduction::kSum ||
           (call.reduction == Reduction::kMean && !IsInteger(call.element));
  }

  Span Output(int64_t begin, int64_t bytes) const {
    return {output + begin, bytes / SizeOf(call.element), call.element};
  }

  template <typename Body>
  void ForEachChunk(int64_t begin, int64_t end, const Body& body) const {
    for (; begin < end; begin += staging.part_bytes) {
      body(begin, std::min(staging.part_bytes, end - begin));
    }
  }

  // Sends each rank a chunk of its part.
  void Scatter(const Parts& from, int64_t begin, int64_t bytes) const {
    if (from.contiguous()) {
      vendor->Call(&Vendor::AllToAll, input + begin, from.bytes, staging.incoming, bytes, stream);
      return;
    }
    MoveParts(from, begin, bytes, staging.outgoing, /*packing=*/true, stream);
    vendor->Call(&Vendor::AllToAll, staging.outgoing, bytes, staging.incoming, bytes, stream);
  }

  void CombineIncoming(int64_t begin, int64_t bytes) const {
    Combine(staging.incoming, ranks, Output(begin, bytes), call.reduction, ranks, stream);
  }

  void FinishMean(int64_t bytes) const {
    if (call.reduction != Reduction::kMean) return;
    Combine(output, 1, Output(0, bytes), Reduction::kMean, ranks, stream);
  }
};

}  // namespace

void RunThroughVendor(Watchdog* vendor, const Staging& staging, const Collective& call,
                      const void* input, void* output, Stream stream) {
  if (call.bytes() == 0) return;
  const VendorCall run{
      vendor, staging, call, static_cast<const char*>(input), static_cast<char*>(output), stream};
  if (call.kind == Kind::kAllReduce) run.AllReduce();
  if (call.kind == Kind::kReduceScatter) run.ReduceScatter();
  if (call.kind == Kind::kReduce) run.Reduce();
  if (call.kind == Kind::kAllGather) run.AllGather();
  if (call.kind == Kind::kAllToAll) run.AllToAll();
  if (call.kind == Kind::kBroadcast) vendor->Call(&Vendor::Broadcast, output, call.bytes(), stream);
}

}  // namespace paddle_ext::gpu
