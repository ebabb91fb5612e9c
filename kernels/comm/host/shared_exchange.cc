// Rounds through shared memory.
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>

#include "kernels/comm/host/exchange.h"
#include "kernels/comm/protocol.h"

namespace paddle_ext::comm {
namespace {

using std::chrono::microseconds;

constexpr int64_t kPage = 4096;

// Small enough for a chunk to stay in the cores' own caches from one round to the next.
int64_t CapacityFor(int ranks) { return std::max(kPage, (256 << 10) / ranks / kPage * kPage); }

// Two cache lines, since CPUs fetch them in pairs.
struct alignas(128) Post {
  std::atomic<Round> round;
  std::atomic<uint32_t> sleepers;
  Collective call;
};

// The first failure of any rank.
struct Failure {
  enum State : uint8_t { kNone, kWriting, kWritten };
  std::atomic<State> state;
  Round round;
  std::array<char, 1024> message;
};

// The segment holds the failure, then each rank's posts, then each rank's boxes.
int64_t ControlBytes(int ranks) {
  return kPage + (int64_t{sizeof(Post)} * kTurns * ranks + kPage - 1) / kPage * kPage;
}

// One for each peer, and a common outbox for each turn.
int BoxesOfEach(int ranks) { return ranks - 1 + kTurns; }

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void Futex(const std::atomic<Round>* word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, word, operation, value, timeout, nullptr, 0);
}

// Two ranks swap their pair of boxes with each delivery, so that each writes where it has just
// read. Between cores that share no cache, that is twice as fast as keeping a box to oneself.
class SharedExchange final : public Exchange {
 public:
  SharedExchange(int rank, std::vector<int> names, std::vector<Process> processes,
                 std::shared_ptr<Segment> segment, const Settings& settings)
      : Exchange(rank, std::move(names), CapacityFor(static_cast<int>(processes.size())), settings),
        processes_(std::move(processes)),
        segment_(std::move(segment)),
        failure_(*reinterpret_cast<Failure*>(segment_->data())),
        posts_(reinterpret_cast<Post*>(segment_->data() + kPage)),
        boxes_(segment_->data() + ControlBytes(size())) {}

  char* Outbox(int to) override {
    return to == rank() ? CommonBox(rank(), round_ + 1) : PairBox(rank(), to, !swapped_);
  }
  char* CommonOutbox() override { return Outbox(size() == 2 ? 1 - rank() : rank()); }
  const char* Inbox(int from) const override {
    return shared_ ? CommonBox(from, round_) : PairBox(from, rank(), swapped_);
  }

  void Abort(const std::string& message) override {
    auto none = Failure::kNone;
    if (!failure_.state.compare_exchange_strong(none, Failure::kWriting)) return;
    failure_.round = completed_ + 1;
    message.copy(failure_.message.data(), kLongestMessage);
    failure_.state.store(Failure::kWritten, std::memory_order_release);
  }

 protected:
  void RunRound(const Collective& call, const BytesFor& /*bytes*/, bool shared) override {
    ++round_;
    shared_ = shared && size() != 2;
    if (!shared_) swapped_ = !swapped_;
    Post& own = PostOf(rank());
    own.call = call;
    // Releases the outbox and the call. It is sequentially consistent, as is a sleeper's count, so
    // either the sleeper sees this round or we see the sleeper.
    own.round.store(round_);
    if (own.sleepers.load() != 0) Futex(&own.round, FUTEX_WAKE, INT_MAX, nullptr);

    if (!Spin()) Sleep();
    // A rank that comes too late finds all its peers' posts, but must fail as they did.
    if (HasFailed() && failure_.round == round_) throw PeerFailure(failure_.message.data());
    RequireSameCall(call);
    completed_ = round_;
  }

  const Collective& CallOf(int peer) const override { return PostOf(peer).call; }

 private:
  // Waking from sleep takes far longer than a small collective, so first poll for a moment. Most
  // of that yields the core, which the awaited rank may need.
  bool Spin() const {
    constexpr int kPolls = 64;
    constexpr microseconds kLongestSpin{500};
    for (int i = 0; i < kPolls; ++i) {
      if (FirstLate() == nullptr) return true;
      Relax();
    }
    const Clock::time_point end = Clock::now() + kLongestSpin;
    while (FirstLate() != nullptr) {
      if (Clock::now() > end) return false;
      sched_yield();
    }
    return true;
  }

  void Sleep() {
    constexpr timespec kNap{0, std::chrono::nanoseconds(kTick).count()};
    const Clock::time_point since = Clock::now();
    Clock::time_point next_check = since + kTick;
    while (Post* post = FirstLate()) {
      ++post->sleepers;
      if (const Round seen = post->round.load(); seen != round_) {
        Futex(&post->round, FUTEX_WAIT, seen, &kNap);
      }
      --post->sleepers;
      if (Clock::now() < next_check) continue;
      RequireHope(since);
      next_check = Clock::now() + kTick / 2;
    }
  }

  void RequireHope(Clock::time_point since) const {
    // In this order: a peer may finish the round and exit at any moment, but not while another is
    // late. And one that gives up says why before it exits.
    const std::vector<int> gone = PeersWhere([&](int peer) { return !processes_[peer].IsAlive(); });
    const bool failed = HasFailed();
    const std::vector<int> late = PeersWhere([&](int peer) { return !HasArrived(peer); });
    if (late.empty()) return;
    if (failed) throw PeerFailure(failure_.message.data());
    if (!gone.empty()) FailForGone(gone);
    RequirePatience(since, late);
  }

  // Acquires the peer's outbox and call.
  bool HasArrived(int peer) const {
    return PostOf(peer).round.load(std::memory_order_acquire) == round_;
  }
  Post* FirstLate() const {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank() && !HasArrived(peer)) return &PostOf(peer);
    }
    return nullptr;
  }
  bool HasFailed() const {
    return failure_.state.load(std::memory_order_acquire) == Failure::kWritten;
  }

  Post& PostOf(int member) const { return posts_[member * kTurns + TurnOf(round_)]; }
  char* Box(int owner, int index) const {
    return boxes_ + (owner * BoxesOfEach(size()) + index) * capacity();
  }
  char* PairBox(int from, int to, bool swapped) const {
    return swapped ? Box(to, from) : Box(from, to);
  }
  char* CommonBox(int from, Round round) const {
    return Box(from, TurnOf(round) == 0 ? from : size());
  }

  std::vector<Process> processes_;
  std::shared_ptr<Segment> segment_;
  Failure& failure_;
  Post* posts_;
  char* boxes_;
  Round round_ = kRoundBeforeFirst;
  Round completed_ = kRoundBeforeFirst;
  bool shared_ = false;
  bool swapped_ = false;
};

}  // namespace

int64_t SharedBytes(int ranks) {
  return ControlBytes(ranks) + CapacityFor(ranks) * ranks * BoxesOfEach(ranks);
}

std::unique_ptr<Exchange> MakeSharedExchange(int rank, std::vector<int> names,
                                             std::vector<Process> processes,
                                             std::shared_ptr<Segment> segment,
                                             const Settings& settings) {
  return std::make_unique<SharedExchange>(rank, std::move(names), std::move(processes),
                                          std::move(segment), settings);
}

}  // namespace paddle_ext::comm
