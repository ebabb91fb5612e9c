// Applies a function of kernels/cpu/vector_math.h to the raw numbers on standard input, which are
// all of x and then all of y. Arguments: its name, and 4 for floats or 8 for doubles.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#ifndef PADDLE_EXT_VECTOR_LEVEL
#define PADDLE_EXT_VECTOR_LEVEL baseline
#endif

#include "kernels/cpu/vector_math.h"

namespace {

using namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL;

template <typename Real, typename V>
void Apply(const std::string& name) {
  const std::map<std::string, V (*)(V, V)> functions{
      {"exp", [](V x, V /*y*/) { return Exp(x); }},
      {"log", [](V x, V /*y*/) { return Log(x); }},
      {"log1p", [](V x, V /*y*/) { return Log1p(x); }},
      {"tanh", [](V x, V /*y*/) { return Tanh(x); }},
      {"sigmoid", [](V x, V /*y*/) { return Sigmoid(x); }},
      {"erf", [](V x, V /*y*/) { return Erf(x); }},
      {"sin", [](V x, V /*y*/) { return Sin(x); }},
      {"cos", [](V x, V /*y*/) { return Cos(x); }},
      {"pow", [](V x, V y) { return Pow(x, y); }}};
  const auto function = functions.at(name);
  std::vector<Real> numbers;
  for (Real number = 0; std::fread(&number, sizeof(number), 1, stdin) == 1;) {
    numbers.push_back(number);
  }
  const auto size = static_cast<int64_t>(numbers.size() / 2);
  Real* x = numbers.data();
  ForEachVec<Real>(size, [&](Cursor c) { c.Store(x, function(c.Load(x), c.Load(x + size))); });
  std::fwrite(x, sizeof(Real), size, stdout);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape,misc-const-correctness): it is main
int main(int /*count*/, char** arguments) {
  if (arguments[2][0] == '4') {
    Apply<float, Vec>(arguments[1]);
  } else {
    Apply<double, Doubles>(arguments[1]);
  }
}
