// How code that knows nothing of Paddle reports bad input. The runtime adds the op's name and
// turns these into Python's ValueError and TypeError.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace paddle_ext {

class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  text << std::boolalpha;
  (text << ... << parts);
  return text.str();
}

template <typename Error = std::invalid_argument, typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw Error(Concat(parts...));
}

}  // namespace paddle_ext
