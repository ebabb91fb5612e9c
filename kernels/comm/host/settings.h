#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "kernels/comm/callers.h"
#include "kernels/comm/collective.h"

namespace paddle_ext::comm {

using Clock = std::chrono::steady_clock;

// How often a wait looks up to see whether it should end.
constexpr std::chrono::milliseconds kTick{50};

// What all groups of a process have in common. Any thread may change the atomic parts.
struct Settings {
  std::atomic<double> timeout_seconds{30 * 60};
  std::atomic<std::optional<Route>> forced_route{std::nullopt};
  std::atomic<bool> warned_of_fallback{false};

  std::string shared_folder = "/dev/shm";
  void (*warn)(const std::string& message) = nullptr;
  // Whether the user wants a wait that began at `since` to end.
  bool (*interrupted)(Clock::time_point since) = nullptr;
  std::function<Caller()> caller = [] { return Caller{}; };
};

}  // namespace paddle_ext::comm
