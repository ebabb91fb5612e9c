#include "kernels/gpu/comm/vendor_route.h"

#include <algorithm>

#include "kernels/gpu/comm/launches.h"

namespace paddle_ext::gpu {
namespace {

using comm::Collective;
using comm::Kind;

class VendorCall {
 public:
  VendorCall(Watchdog* vendor, const Staging& staging, const Collective& call, const void* input,
             void* output, Stream stream)
      : vendor_(vendor),
        ranks_(vendor->size()),
        staging_(staging),
        call_(call),
        input_(static_cast<char*>(const_cast<void*>(input))),
        output_(static_cast<char*>(output)),
        stream_(stream) {}

  void AllReduce() const {
    if (VendorAddsAlike()) {
      vendor_->Call(&Vendor::Sum, input_, Output(0, call_.bytes()), stream_);
      FinishMean(call_.bytes());
      return;
    }
    // Up to this much, sending everything to everyone is worth the call that it saves.
    const int64_t few_bytes = std::min<int64_t>(staging_.part_bytes, (256 << 10) / ranks_);
    int64_t begin = 0;
    while (call_.bytes() - begin > std::max(few_bytes, ranks_ * kWordBytes)) {
      const int64_t even = (call_.bytes() - begin) / (ranks_ * kWordBytes) * kWordBytes;
      const int64_t part = std::min(even, staging_.part_bytes);
      const int64_t own = begin + vendor_->rank() * part;
      vendor_->Call(&Vendor::AllToAll, input_ + begin, part, staging_.incoming, part, stream_);
      CombineIncoming(own, part);
      vendor_->Call(&Vendor::AllGather, output_ + own, output_ + begin, part, stream_);
      begin += ranks_ * part;
    }
    ForEachChunk(begin, call_.bytes(), [&](int64_t at, int64_t bytes) {
      vendor_->Call(&Vendor::AllGather, input_ + at, staging_.incoming, bytes, stream_);
      CombineIncoming(at, bytes);
    });
  }

  void ReduceScatter() const {
    const Parts from = SplitInput();
    if (from.contiguous() && VendorAddsAlike()) {
      vendor_->Call(&Vendor::SumScatter, input_, Output(0, from.bytes), stream_);
      FinishMean(from.bytes);
      return;
    }
    ForEachChunk(0, from.bytes, [&](int64_t begin, int64_t bytes) {
      Scatter(from, begin, bytes);
      CombineIncoming(begin, bytes);
    });
  }

  void AllGather() const {
    const Parts to = JoinOutput(call_);
    if (to.contiguous()) {
      vendor_->Call(&Vendor::AllGather, input_, output_, to.bytes, stream_);
      return;
    }
    ForEachChunk(0, to.bytes, [&](int64_t begin, int64_t bytes) {
      vendor_->Call(&Vendor::AllGather, input_ + begin, staging_.incoming, bytes, stream_);
      UnpackParts(to, begin, bytes, staging_.incoming, stream_);
    });
  }

  void AllToAll() const {
    Collective piece = call_;
    piece.dims[call_.split_axis] /= ranks_;
    const Parts from = SplitInput();
    const Parts to = JoinOutput(piece);
    if (from.contiguous() && to.contiguous()) {
      vendor_->Call(&Vendor::AllToAll, input_, from.bytes, output_, from.bytes, stream_);
      return;
    }
    ForEachChunk(0, from.bytes, [&](int64_t begin, int64_t bytes) {
      Scatter(from, begin, bytes);
      UnpackParts(to, begin, bytes, staging_.incoming, stream_);
    });
  }

 private:
  bool VendorAddsAlike() const {
    if (SizeOf(call_.element) < 4) return false;
    return call_.reduction == Reduction::kSum ||
           (call_.reduction == Reduction::kMean && !IsInteger(call_.element));
  }

  Span Output(int64_t begin, int64_t bytes) const {
    return {output_ + begin, bytes / SizeOf(call_.element), call_.element};
  }

  Parts SplitInput() const {
    const int64_t bytes = call_.bytes() / ranks_;
    return {input_, ranks_, bytes, bytes / call_.Product(0, call_.split_axis)};
  }

  Parts JoinOutput(const Collective& piece) const {
    return {output_, ranks_, piece.bytes(), piece.bytes() / piece.Product(0, call_.concat_axis)};
  }

  template <typename Body>
  void ForEachChunk(int64_t begin, int64_t end, const Body& body) const {
    for (; begin < end; begin += staging_.part_bytes) {
      body(begin, std::min(staging_.part_bytes, end - begin));
    }
  }

  // Sends each rank a chunk of its part.
  void Scatter(const Parts& from, int64_t begin, int64_t bytes) const {
    if (from.contiguous()) {
      vendor_->Call(&Vendor::AllToAll, input_ + begin, from.bytes, staging_.incoming, bytes,
                    stream_);
      return;
    }
    PackParts(from, begin, bytes, staging_.outgoing, stream_);
    vendor_->Call(&Vendor::AllToAll, staging_.outgoing, bytes, staging_.incoming, bytes, stream_);
  }

  void CombineIncoming(int64_t begin, int64_t bytes) const {
    Combine(staging_.incoming, ranks_, Output(begin, bytes), call_.reduction, ranks_, stream_);
  }

  void FinishMean(int64_t bytes) const {
    if (call_.reduction != Reduction::kMean) return;
    Combine(output_, 1, Output(0, bytes), Reduction::kMean, ranks_, stream_);
  }

  Watchdog* vendor_;
  int ranks_;
  const Staging& staging_;
  const Collective& call_;
  char* input_;
  char* output_;
  Stream stream_;
};

}  // namespace

void RunThroughVendor(Watchdog* vendor, const Staging& staging, const Collective& call,
                      const void* input, void* output, Stream stream) {
  if (call.bytes() == 0) return;
  const VendorCall vendor_call(vendor, staging, call, input, output, stream);
  switch (call.kind) {
    case Kind::kAllReduce:
      vendor_call.AllReduce();
      break;
    case Kind::kReduceScatter:
      vendor_call.ReduceScatter();
      break;
    case Kind::kAllGather:
      vendor_call.AllGather();
      break;
    case Kind::kAllToAll:
      vendor_call.AllToAll();
      break;
    case Kind::kBroadcast:
      vendor->Call(&Vendor::Broadcast, output, call.bytes(), stream);
      break;
  }
}

}  // namespace paddle_ext::gpu
