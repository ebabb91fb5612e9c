// Stands in for a C++ function of Paddle's.
#pragma once

namespace paddle_ext {

// A function that libpaddle.so defines, and calls through its own table of imports.
class PaddleFunction {
 public:
  explicit PaddleFunction(const char* mangled_name);

  // `Function` has its parameters, after `this` if it is a method.
  template <typename Function>
  Function* Stock() const {
    return reinterpret_cast<Function*>(stock_);
  }

  // Paddle's calls go to `ours` from now on. False if this build has no such entry.
  template <typename Function>
  bool RedirectTo(Function* ours) const {
    return Write(reinterpret_cast<void*>(ours));
  }

 private:
  bool Write(void* address) const;

  void** slot_ = nullptr;
  void* stock_ = nullptr;
};

}  // namespace paddle_ext
