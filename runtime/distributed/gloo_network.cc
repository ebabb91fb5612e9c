// Paddle's own Gloo collectives give up after a fixed 30 s, cannot be interrupted, do not say which
// rank failed, and abort the process when sizes differ. Plain messages on the same connections have
// none of those faults.
#include "runtime/distributed/gloo_network.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "kernels/base/errors.h"
#include "kernels/comm/host/settings.h"
#include "paddle/phi/core/distributed/collective/process_group.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"

// The wheel exports Gloo but leaves its headers out. The linker checks these functions' parameters.
// NOLINTBEGIN(misc-use-internal-linkage)
namespace gloo {
namespace transport {

class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};

namespace tcp {
class UnboundBuffer : public transport::UnboundBuffer {
 public:
  ~UnboundBuffer() override;
  void send(int rank, uint64_t slot, size_t offset, size_t bytes);
  void recv(int rank, uint64_t slot, size_t offset, size_t bytes);
  // False if aborted. A timeout would close all of the group's connections.
  bool waitSend(int* rank, std::chrono::milliseconds timeout);
  bool waitRecv(int* rank, std::chrono::milliseconds timeout);
  void abortWaitSend();
  void abortWaitRecv();
};
}  // namespace tcp
}  // namespace transport

class Context {
 public:
  virtual ~Context();
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data, size_t bytes);

  int rank;
  int size;
};

}  // namespace gloo
// NOLINTEND(misc-use-internal-linkage)

namespace paddle_ext {
namespace {

using Buffer = gloo::transport::tcp::UnboundBuffer;

// The members of Paddle's GlooCommContext, whose header needs Gloo's.
struct GlooCommContext : phi::distributed::CommContext {
  std::shared_ptr<gloo::Context> gloo;
};

// Ends the waits that are registered with it, every tick.
class Ticker {
 public:
  static Ticker& Instance() {
    static auto* const ticker = new Ticker;  // its thread outlives static destructors
    return *ticker;
  }

  // `wait` must not throw.
  template <typename Wait>
  void During(const Wait& wait, std::function<void()> end_wait) {
    std::unique_lock lock(mutex_);
    const auto place = waits_.insert(waits_.end(), std::move(end_wait));
    lock.unlock();
    wait();
    lock.lock();
    waits_.erase(place);
  }

 private:
  Ticker() {
    std::thread([this] {
      for (;;) {
        std::this_thread::sleep_for(comm::kTick);
        const std::scoped_lock lock(mutex_);
        for (const auto& end_wait : waits_) end_wait();
      }
    }).detach();
  }

  std::mutex mutex_;
  std::list<std::function<void()>> waits_;
};

// Sending or receiving. Gloo reports a closed connection by throwing.
class Direction {
 public:
  Direction(gloo::Context* context, Span memory, bool sends)
      : buffer_(static_cast<Buffer*>(
            context->createUnboundBuffer(memory.data, memory.bytes()).release())),
        sends_(sends) {}

  void Start(int peer, uint64_t slot, int64_t offset, int64_t bytes) {
    pending_ = true;
    Try([&] { (*buffer_.*(sends_ ? &Buffer::send : &Buffer::recv))(peer, slot, offset, bytes); });
  }

  bool Await() {
    const auto wait = [this] { Try([&] { pending_ = !Wait(); }); };
    Ticker::Instance().During(wait, [this] { EndWait(); });
    return !pending_;
  }

  // A wait that is ended beforehand returns at once, but still throws.
  bool IsLost() {
    if (!pending_) return false;
    EndWait();
    Try([&] { Wait(); });
    return lost_;
  }

 private:
  static constexpr std::chrono::hours kNever{24 * 365};

  bool Wait() {
    return sends_ ? buffer_->waitSend(nullptr, kNever) : buffer_->waitRecv(nullptr, kNever);
  }
  void EndWait() { sends_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); }

  template <typename Action>
  void Try(const Action& action) {
    try {
      if (!lost_) action();
    } catch (const std::exception&) {
      lost_ = true;
    }
  }

  std::unique_ptr<Buffer> buffer_;
  bool sends_;
  bool pending_ = false;
  bool lost_ = false;
};

class GlooChannel final : public comm::Channel {
 public:
  GlooChannel(gloo::Context* context, int peer, uint64_t slot, Span outgoing, Span incoming)
      : peer_(peer),
        slot_(slot),
        room_(incoming.bytes()),
        sending_(context, outgoing, /*sends=*/true),
        receiving_(context, incoming, /*sends=*/false) {}

  void Send(int64_t offset, int64_t bytes) override { sending_.Start(peer_, slot_, offset, bytes); }
  void Receive() override { receiving_.Start(peer_, slot_, 0, room_); }
  bool AwaitSent() override { return sending_.Await(); }
  bool AwaitReceived() override { return receiving_.Await(); }
  bool IsLost() override { return sending_.IsLost() || receiving_.IsLost(); }

 private:
  int peer_;
  uint64_t slot_;
  int64_t room_;
  Direction sending_;
  Direction receiving_;
};

class GlooNetwork final : public comm::Network {
 public:
  GlooNetwork(std::shared_ptr<gloo::Context> context, std::vector<int> members, int tag)
      : context_(std::move(context)), members_(std::move(members)), tag_(tag) {}

  int rank() const override {
    const auto own = std::find(members_.begin(), members_.end(), context_->rank);
    return static_cast<int>(own - members_.begin());
  }
  int size() const override { return static_cast<int>(members_.size()); }

  std::unique_ptr<comm::Channel> Open(int peer, uint8_t lane, Span outgoing,
                                      Span incoming) override {
    // The top byte names the kind of collective. Gloo's and Paddle's kinds are all small numbers.
    const uint64_t slot = uint64_t{0xE5} << 56 | uint64_t{tag_} << 8 | lane;
    return std::make_unique<GlooChannel>(context_.get(), members_[peer], slot, outgoing, incoming);
  }

 private:
  std::shared_ptr<gloo::Context> context_;
  std::vector<int> members_;
  uint32_t tag_;
};

}  // namespace

bool HasProcessGroups() { return phi::distributed::ProcessGroupMapFromGid::getInstance()->has(0); }

int SizeOfGlooGroup(int group_id) {
  const auto* group = phi::distributed::ProcessGroupMapFromGid::getInstance()->get(group_id);
  if (group == nullptr) {
    Fail("there is no process group with id ", group_id,
         ". Call paddle.distributed.init_parallel_env() first, before paddle.enable_static()");
  }
  if (group->GetBackendName() != "GLOO") {
    Fail("process group ", group_id, " uses ", group->GetBackendName(),
         ", but tensors on the CPU need Gloo. Move the tensor to the GPU, or set ",
         "PADDLE_DISTRI_BACKEND=gloo");
  }
  return group->GetSize();
}

std::unique_ptr<comm::Network> MakeGlooNetwork(int group_id, const std::vector<int>& members,
                                               int tag) {
  SizeOfGlooGroup(group_id);
  const auto* context = static_cast<const GlooCommContext*>(
      phi::distributed::CommContextManager::GetInstance().Get(std::to_string(group_id)));
  if (context->gloo->rank != context->GetRank() || context->gloo->size != context->GetSize()) {
    Fail<std::runtime_error>("this Paddle lays out its Gloo groups in a way we do not know");
  }
  return std::make_unique<GlooNetwork>(context->gloo, members, tag);
}

}  // namespace paddle_ext
