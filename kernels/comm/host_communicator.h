#pragma once

#include "kernels/comm/communicator.h"

namespace paddle_ext {

// The base of transports over host memory that can only sum float32 and float64.
class HostCommunicator : public Communicator {
 public:
  void AllReduceMean(Span buffer) override;
};

}  // namespace paddle_ext
