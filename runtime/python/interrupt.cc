// Lets Ctrl-C end a kernel's wait.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/python/bindings.h"

namespace paddle_ext::python {
namespace {

using Clock = std::chrono::steady_clock;

// The main thread can run Python's handlers. One that does not raise lets the wait go on.
bool RunHandlers() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return false;
  RaiseLater(py::error_already_set());  // since the exception cannot pass through an executor
  return true;
}

std::atomic<Clock::rep> last_signal;
std::atomic<void (*)(int)> pythons_handler;

void NoteSignal(int number) {
  last_signal = Clock::now().time_since_epoch().count();
  pythons_handler.load()(number);
}

// Again at every call, because signal.signal replaces it.
void ListenForCtrlC() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  struct sigaction action{};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if (handler == NoteSignal || handler == SIG_DFL || handler == SIG_IGN) return;
  if ((action.sa_flags & SA_SIGINFO) != 0) return;  // somebody else's, not Python's
  pythons_handler = handler;
  action.sa_handler = NoteSignal;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

bool IsInterrupted(Clock::time_point since) {
  if (syscall(SYS_gettid) == getpid()) return RunHandlers();
  // On an executor's thread, no handler can run until the wait ends. The program's own may mean to
  // finish the step and save, so only a wait that outlasts the signal by this long is ended.
  constexpr std::chrono::seconds kGrace{1};
  ListenForCtrlC();
  const Clock::time_point signal{Clock::duration(last_signal.load())};
  return signal > since && Clock::now() > signal + kGrace;
}

void RaiseLater(py::error_already_set error) {
  const auto raise = [](void* held) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(held))->restore();
    return -1;
  };
  auto* held = new py::error_already_set(std::move(error));
  if (Py_AddPendingCall(raise, held) != 0) delete held;
}

void RaiseInterruption() {
  if (Py_MakePendingCalls() != 0) throw py::error_already_set();
}

}  // namespace paddle_ext::python
