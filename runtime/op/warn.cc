#include "runtime/op/warn.h"

#include <iostream>

namespace paddle_ext {
namespace {

void Print(const std::string& message) { std::cerr << "paddle_ext: " << message << '\n'; }

void (*warning_handler)(const std::string&) = Print;

}  // namespace

void Warn(const std::string& message) { warning_handler(message); }

void SetWarningHandler(void (*handler)(const std::string&)) { warning_handler = handler; }

}  // namespace paddle_ext
