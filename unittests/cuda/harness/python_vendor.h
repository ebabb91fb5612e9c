// A stand-in for a non-blocking NCCL communicator, which ends the process if its contract is
// broken.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <thread>
#include <utility>

#include "kernels/comm/host/settings.h"
#include "kernels/gpu/comm/vendor.h"
#include "kernels/gpu/stream.h"
#include "unittests/cuda/harness/bindings.h"
#include "unittests/cuda/harness/device.h"

namespace harness {

// Forwards to a Python object, but only at a later poll. If that is `stuck`, a call hangs the
// stream until it is aborted, as NCCL does when its peers make another call or none. It may also
// have a `fault`:
// - "late_error": the same, and later polls report it.
// - "unanswered": a call is never queued, as when NCCL connects to a peer that is absent.
// - "blocking": a call takes 2.5 s to return, as it can with NCCL_COMM_BLOCKING=1.
class PythonVendor final : public gpu::Vendor {
 public:
  // Makes an abort last, as NCCL's does while any kernel runs.
  static inline std::atomic<bool> aborts_are_held{false};

  explicit PythonVendor(py::object target) : target_(std::move(target)) {}

  int rank() const override { return target_.attr("rank").cast<int>(); }
  int size() const override { return target_.attr("size").cast<int>(); }

  void Join() override {
    const Visit visit(this);
    Expect(!std::exchange(joined_, true), "it was joined twice");
    Begin([] {});
  }
  void Sum(const void* input, Span output, Stream stream) override {
    Forward("sum", stream, Of(input), Of(output.data), output.size, DtypeOf(output));
  }
  void SumScatter(const void* input, Span output, Stream stream) override {
    Forward("sum_scatter", stream, Of(input), Of(output.data), output.size, DtypeOf(output));
  }
  void SumTo(Span values, int owner, Stream stream) override {
    Forward("sum_to", stream, Of(values.data), values.size, DtypeOf(values), owner);
  }
  void Gather(const void* input, void* output, int64_t bytes, int owner, Stream stream) override {
    Forward("gather", stream, Of(input), Of(output), bytes, owner);
  }
  void AllGather(const void* input, void* output, int64_t bytes, Stream stream) override {
    Forward("all_gather", stream, Of(input), Of(output), bytes);
  }
  void Broadcast(void* buffer, int64_t bytes, Stream stream) override {
    Forward("broadcast", stream, Of(buffer), bytes);
  }
  void AllToAll(const void* input, int64_t input_stride, void* output, int64_t bytes,
                Stream stream) override {
    Forward("all_to_all", stream, Of(input), input_stride, Of(output), bytes);
  }

  bool Poll() override {
    const Visit visit(this);
    if (!unqueued_) {
      if (broken_) throw std::runtime_error("the network is down");
      return true;
    }
    if (fault_ == "unanswered" || !std::exchange(polled_, true)) return false;
    Expect(std::this_thread::get_id() == caller_, "a caller left its call unfinished");
    std::exchange(unqueued_, nullptr)();
    return true;
  }

  void Abort() noexcept override {
    const Visit visit(this);
    __atomic_store_n(aborted_.get(), 1, __ATOMIC_RELAXED);
    const auto limit = comm::Clock::now() + std::chrono::minutes(1);
    while (aborts_are_held) {
      Expect(comm::Clock::now() < limit, "an abort was held for a minute");
      std::this_thread::sleep_for(comm::kTick);
    }
  }

 private:
  class Visit {
   public:
    explicit Visit(PythonVendor* vendor) : inside_(&vendor->inside_) {
      // Relaxed, so as to hide no race from ThreadSanitizer.
      Expect(!inside_->exchange(true, std::memory_order_relaxed), "two threads are inside it");
      Expect(__atomic_load_n(vendor->aborted_.get(), __ATOMIC_RELAXED) == 0,
             "it was used after its abort");
    }
    ~Visit() { inside_->store(false, std::memory_order_relaxed); }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;

   private:
    std::atomic<bool>* inside_;
  };

  // The group might drop an exception.
  static void Expect(bool holds, const char* breach) {
    if (holds) return;
    std::fprintf(stderr, "the vendor was misused: %s\n", breach);
    std::terminate();
  }

  static Address Of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
  static std::string DtypeOf(Span span) {
    return (IsInteger(span.element) ? "int" : "float") + std::to_string(8 * SizeOf(span.element));
  }

  void Begin(std::function<void()> queue) {
    Expect(joined_ && !unqueued_, "a call came before it was ready");
    fault_ = py::getattr(target_, "fault", py::str()).cast<std::string>();
    unqueued_ = std::move(queue);
    caller_ = std::this_thread::get_id();
    polled_ = false;
  }

  template <typename... Arguments>
  void Forward(const char* name, Stream stream, const Arguments&... arguments) {
    const Visit visit(this);
    Begin([=] {
      broken_ = fault_ == "late_error";
      if (broken_ || target_.attr("stuck").cast<bool>()) {
        Hang(aborted_.get(), stream);
      } else {
        target_.attr(name)(Of(stream), arguments...);
      }
    });
    if (fault_ != "unanswered" && fault_ != "blocking") return;
    gpu::Synchronize(stream);  // the emulator's GPUs run only while the host waits for them
    if (fault_ == "blocking") std::this_thread::sleep_for(std::chrono::milliseconds(2500));
  }

  py::object target_;
  gpu::Pinned<int> aborted_ = gpu::MakePinned<int>();
  std::atomic<bool> inside_{false};
  bool joined_ = false;
  bool broken_ = false;

  // Of the latest call.
  std::function<void()> unqueued_;
  std::string fault_;
  std::thread::id caller_;
  bool polled_ = false;
};

}  // namespace harness
