#include "runtime/op/from_python.h"

#include <iostream>

namespace paddle_ext {
namespace {

void Print(const std::string& message) { std::cerr << "paddle_ext: " << message << '\n'; }

void (*warning_handler)(const std::string&) = Print;

}  // namespace

TensorSlots& TheTensorSlots() {
  static auto* const slots = new TensorSlots;  // statics outlive Paddle's allocators
  return *slots;
}

void Warn(const std::string& message) { warning_handler(message); }

void SetWarningHandler(void (*handler)(const std::string&)) { warning_handler = handler; }

}  // namespace paddle_ext
