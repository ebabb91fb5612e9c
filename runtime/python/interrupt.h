// Lets Ctrl-C end a kernel's wait.
#pragma once

#include <chrono>

namespace paddle_ext::python {

// Whether a wait that began at `since` should end. Safe on any thread.
bool IsInterrupted(std::chrono::steady_clock::time_point since);

// Throws what a signal's handler raised to end a wait, if anything. It needs the GIL.
void RaiseInterruption();

}  // namespace paddle_ext::python
