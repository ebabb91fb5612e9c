// Order between streams, for code that is built without CUDA's headers. Failures throw.
#pragma once

#include <memory>

#include "kernels/gpu/stream.h"

struct CUevent_st;

namespace paddle_ext::gpu {

// A place in a stream of the current device. It stays valid when that stream is destroyed.
class Event {
 public:
  Event();

  // Moves it to the end of what `stream` holds now.
  void Record(Stream stream);
  // Later work on `stream` waits for it. The host does not.
  void Precede(Stream stream) const;
  bool IsReached() const;

 private:
  struct Destroy {
    void operator()(CUevent_st* event) const;
  };

  std::unique_ptr<CUevent_st, Destroy> event_;
};

}  // namespace paddle_ext::gpu
