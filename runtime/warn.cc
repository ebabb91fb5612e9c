#include "runtime/warn.h"

#include <iostream>

namespace paddle_ext {
namespace {

void (*warning_handler)(const std::string&) = [](const std::string& message) {
  std::cerr << "paddle_ext: " << message << '\n';
};

}  // namespace

void Warn(const std::string& message) { warning_handler(message); }

void SetWarningHandler(void (*handler)(const std::string&)) { warning_handler = handler; }

}  // namespace paddle_ext
