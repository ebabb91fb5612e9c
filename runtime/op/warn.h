#pragma once

#include <string>

namespace paddle_ext {

// Becomes a RuntimeWarning in Python. Safe on any thread.
void Warn(const std::string& message);

void SetWarningHandler(void (*handler)(const std::string&));

}  // namespace paddle_ext
