#include "kernels/gpu/comm/group.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

#include "kernels/gpu/comm/launches.h"
#include "kernels/gpu/comm/peers.h"
#include "kernels/gpu/comm/vendor_route.h"
#include "kernels/gpu/comm/watchdog.h"
#include "kernels/gpu/runtime.h"

namespace paddle_ext::gpu {
namespace {

using comm::Collective;
using comm::Kind;
using comm::Route;

constexpr int64_t kMegabyte = 1'000'000;

int64_t WholeWords(int64_t bytes) { return (bytes + kWordBytes - 1) / kWordBytes * kWordBytes; }

int64_t OutputBytes(const Collective& call, int ranks) {
  if (call.kind == Kind::kAllGather) return call.bytes() * ranks;
  return call.kind == Kind::kReduceScatter ? call.bytes() / ranks : call.bytes();
}

// The bytes of the output that this rank supplies in place. A failure leaves them good, and they
// may be the only copy of its shard of the weights.
comm::Slice SuppliedInPlace(const Collective& call, int rank, const void* input, void* output) {
  const int64_t begin = rank * call.bytes();
  const bool supplies =
      call.kind == Kind::kAllGather || (call.kind == Kind::kBroadcast && rank == 0);
  return {begin, supplies && input == static_cast<char*>(output) + begin ? call.bytes() : 0};
}

// Which all-reduces take our own kernels, when the ranks can map each other's memory. These were
// published for kernels of the same design on NVLink, and have not been measured with ours.
comm::Thresholds GpuThresholds(int ranks) {
  if (ranks == 2) return {16 * kMegabyte, 16 * kMegabyte};
  if (ranks == 4) return {kMegabyte - 1, 8 * kMegabyte};
  if (ranks == 6 || ranks == 8) return {kMegabyte / 2 - 1, 8 * kMegabyte};
  return {0, 0};
}

void RequireValid(const Collective& call, int ranks) {
  if (call.reduces() && call.element == Element::kByte) Fail<TypeError>("bytes cannot be reduced");
  if (call.splits() && (call.split_axis >= call.ndim || call.dims[call.split_axis] % ranks != 0)) {
    Fail(Name(call.kind), " cannot split axis ", +call.split_axis, " among ", ranks, " ranks");
  }
}

}  // namespace

struct GpuGroup::Connection {
  Connection(Vendor* vendor, const comm::Settings* settings, int64_t staging_bytes, Stream stream)
      : report(vendor->size(), stream), watchdog(vendor, &report, settings) {
    const int ranks = vendor->size();
    constexpr int64_t kLeastPart = 256;  // holds a call, and what ranks exchange to connect
    const int64_t part = WholeWords(std::max(staging_bytes / ranks, kLeastPart));
    memory = AllocateDevice(2 * part * ranks);
    staging = {memory.get(), memory.get() + part * ranks, part};
  }

  Report report;
  Watchdog watchdog;
  DeviceMemory memory;
  Staging staging{};
  std::unique_ptr<Peers> peers;
  comm::Router router;
  Ticket next_ticket = 1;
  // The caller's stream may be destroyed once a call has returned, so these two outlast it.
  Event queued;                                // follows all of the group's work
  OwnedStream farewell_stream = MakeStream();  // last, so that it ends before memory is unmapped
  bool said_farewell = false;
};

GpuGroup::GpuGroup(std::unique_ptr<Vendor> vendor, std::vector<int> names, comm::Settings* settings,
                   Stream stream, GroupCapacity capacity)
    : Communicator(std::move(names), settings),
      vendor_(std::move(vendor)),
      stream_(stream),
      device_(CurrentDevice()),
      capacity_(capacity) {
  if (static_cast<int>(names_.size()) != size()) {
    Fail("a group of ", size(), " ranks got ", names_.size(), " names");
  }
  if (capacity_.outbox_bytes <= 0) {
    capacity_.outbox_bytes = std::max(GpuThresholds(size()).two_shot, kMegabyte);
  }
}

GpuGroup::~GpuGroup() {
  try {
    Close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is nobody to tell
  }
}

void GpuGroup::Run(const Collective& call, const void* input, void* output) {
  const std::scoped_lock lock(use_);
  RequireOwnDevice();
  RequireValid(call, size());
  RefuseGraphCapture("a collective", stream_);
  Collective routed = callers_.Sign(call, settings_->caller());
  Guard([&] { Connect(); });
  routed.route = Choose(call, nullptr);
  Guard([&] { Dispatch(routed, input, output); });
}

Route GpuGroup::Explain(const Collective& call, std::string* reason) {
  const std::scoped_lock lock(use_);
  RequireOwnDevice();
  Guard([&] { Connect(); });
  return Choose(call, reason);
}

void GpuGroup::SetStream(Stream stream) {
  const std::scoped_lock lock(use_);
  RequireOwnDevice();
  stream_ = stream;
}

void GpuGroup::Synchronize() {
  const std::scoped_lock lock(use_);
  Guard([&] { Wait(); });
}

void GpuGroup::Close() {
  const std::scoped_lock lock(use_);
  if (closed_) return;
  try {
    if (failure_.empty()) Guard([&] { Wait(); });
  } catch (const std::exception&) {
    Depart();
    throw;
  }
  Depart();
}

// Any error ends the group, as its ranks may no longer be at the same call.
template <typename Body>
void GpuGroup::Guard(const Body& body) {
  if (closed_) Fail<std::runtime_error>("the group cannot be used after it has been closed");
  RequireNoFailure();
  try {
    RequireNoReport();
    body();
  } catch (const std::exception& error) {
    failure_ = error.what();
    if (connection_) connection_->watchdog.Abort();
    SayFarewell();
    throw;
  }
}

void GpuGroup::RequireOwnDevice() const {
  if (const int device = CurrentDevice(); device != device_) {
    Fail("this group's collectives run on GPU ", device_, ", but it was called on GPU ", device,
         ". Keep each rank's tensors on one GPU");
  }
}

void GpuGroup::Connect() {
  if (connection_) return;
  PreloadMailboxKernels();
  PreloadStagingKernels();
  connection_ =
      std::make_unique<Connection>(vendor_.get(), settings_, capacity_.staging_bytes, stream_);
  connection_->watchdog.Call(&Vendor::Join);
  const Staging& staging = connection_->staging;
  const auto gather = [&](const void* own, void* all, int64_t bytes) {
    // Guarded here too: unwinding frees memory, which would wait for a vendor that is stuck.
    Guard([&] {
      Upload(staging.outgoing, own, bytes, stream_);
      connection_->watchdog.Call(&Vendor::AllGather, staging.outgoing, staging.incoming, bytes,
                                 stream_);
      connection_->queued.Record(stream_);
      Wait();
    });
    Download(all, staging.incoming, bytes * size(), stream_);
  };
  connection_->peers =
      std::make_unique<Peers>(rank(), names_, WholeWords(capacity_.outbox_bytes), gather, stream_);
  connection_->router = {connection_->peers->topology, GpuThresholds(size())};
  connection_->queued.Record(stream_);
}

Route GpuGroup::Choose(const Collective& call, std::string* reason) const {
  const std::optional<Route> forced = settings_->forced_route;
  const Route route = connection_->router.Choose(call, forced, reason);
  const auto vendor_because = [reason](const char* text) {
    if (reason != nullptr) *reason = text;
    return Route::kPaddle;
  };
  if (forced == Route::kPaddle || !connection_->peers->mapped()) return route;
  if (call.kind != Kind::kAllReduce) {
    return vendor_because("on GPUs, only all_reduce has kernels of its own");
  }
  if (!forced && connection_->router.thresholds.two_shot == 0) {
    return vendor_because("our kernels are chosen only for 2, 4, 6 or 8 GPUs");
  }
  return route;
}

void GpuGroup::Dispatch(const Collective& call, const void* input, void* output) {
  Connection& connection = *connection_;
  const auto spoil_if_failed = [&] {
    SpoilIfFailed(output, OutputBytes(call, size()), SuppliedInPlace(call, rank(), input, output),
                  connection.report.view(), stream_);
  };
  // Even if the stream looks the same: a new one can have the address of one that was destroyed.
  connection.queued.Precede(stream_);
  try {
    if (call.route == Route::kPaddle) {
      DispatchToVendor(call, input, output);
      spoil_if_failed();
    } else {
      DispatchToPeers(call, input, output);
    }
  } catch (const std::exception&) {  // with part of the output written
    connection.watchdog.Abort();
    spoil_if_failed();
    connection.queued.Record(stream_);
    throw;
  }
  connection.queued.Record(stream_);
  RequireNoAsyncError();  // which may be all that ended an unfinished call
}

void GpuGroup::DispatchToPeers(const Collective& call, const void* input, void* output) {
  const int64_t width = SizeOf(call.element);
  const int64_t chunk = connection_->peers->view.outbox_bytes / width;
  for (int64_t begin = 0; begin == 0 || begin < call.size(); begin += chunk) {
    const void* from = static_cast<const char*>(input) + begin * width;
    const Span to =
        Span{output, call.size(), call.element}.Part(begin, std::min(chunk, call.size() - begin));
    gpu::AllReduce(NextMeeting(call, call.route == Route::kOneShot ? 1 : 2), from, to, stream_);
  }
}

// The vendor compares nothing. Where there are mailboxes, ranks meet even if their routes differ.
void GpuGroup::DispatchToVendor(const Collective& call, const void* input, void* output) {
  const Staging& staging = connection_->staging;
  Watchdog* vendor = &connection_->watchdog;
  const Meeting meeting = NextMeeting(call, 2);
  if (connection_->peers->mapped()) {
    Meet(meeting, stream_);
  } else {
    EnterVendor(meeting.report, meeting.ticket, stream_);
    Upload(staging.outgoing, &call, sizeof(call), stream_);
    vendor->Call(&Vendor::AllGather, staging.outgoing, staging.incoming, sizeof(call), stream_);
    CompareCalls(reinterpret_cast<Collective*>(staging.incoming), size(), meeting.report, stream_);
  }
  RunThroughVendor(vendor, staging, call, input, output, stream_);
}

Meeting GpuGroup::NextMeeting(const Collective& call, int rounds) {
  Connection& connection = *connection_;
  constexpr double kForEver = 1e18;
  const double patience = std::min(settings_->timeout_seconds * 1e9, kForEver);
  const Ticket ticket = std::exchange(connection.next_ticket, connection.next_ticket + rounds);
  return {call, connection.peers->view, connection.report.view(), ticket,
          static_cast<int64_t>(patience)};
}

void GpuGroup::RequireNoAsyncError() const {
  const std::string error = connection_->watchdog.AsyncError();
  if (!error.empty()) Fail<std::runtime_error>(error);
}

void GpuGroup::RequireNoReport() const {
  if (!connection_) return;
  RequireNoAsyncError();
  const std::string failure = connection_->report.Read(rank(), names_);
  if (!failure.empty()) Fail<std::runtime_error>(failure);
}

void GpuGroup::Wait() const {
  if (!connection_) return;
  WaitForPeers(*settings_, [&] {
    const bool reached = connection_->queued.IsReached();
    RequireNoReport();
    return reached;
  });
}

void GpuGroup::SayFarewell() noexcept {
  if (!connection_ || !connection_->peers || !connection_->peers->mapped()) return;
  if (std::exchange(connection_->said_farewell, true)) return;
  try {
    const DeviceScope scope(device_);
    Stream stream = connection_->farewell_stream.get();
    connection_->queued.Precede(stream);
    Leave(connection_->peers->view, stream);
    connection_->queued.Record(stream);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers time out instead
  }
}

void GpuGroup::Depart() noexcept {
  closed_ = true;
  if (!connection_) return;
  connection_->watchdog.Stop();  // at exit, it would read pinned memory that CUDA has freed
  SayFarewell();
  // The process may end next. All work has finished or is cancelled, so this is short.
  const auto deadline = comm::Clock::now() + kGrace;
  try {
    while (!connection_->queued.IsReached() && comm::Clock::now() < deadline) {
      std::this_thread::sleep_for(kNap);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers time out instead
  }
}

void Divide(Span values, int ranks, Stream stream) {
  if (values.size > 0) Combine(values.data, 1, values, Reduction::kMean, ranks, stream);
}

}  // namespace paddle_ext::gpu
