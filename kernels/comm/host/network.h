// Messages between the ranks of a group, which somebody else has connected.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/base/span.h"

namespace paddle_ext::comm {

// Messages to and from one peer, in order. Nothing here throws, and nothing waits for long.
class Channel {
 public:
  virtual ~Channel() = default;

  // Starts to send these bytes of the outgoing buffer.
  virtual void Send(int64_t offset, int64_t bytes) = 0;
  // Starts to receive one message, of any size that fits, into the incoming buffer.
  virtual void Receive() = 0;

  // Whether it has finished. They wait for about kTick at most.
  virtual bool AwaitSent() = 0;
  virtual bool AwaitReceived() = 0;
  // Whether something that was started never will finish, because the connection has closed.
  virtual bool IsLost() = 0;
};

class Network {
 public:
  virtual ~Network() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Channels of different lanes do not mix. The buffers must outlive it.
  virtual std::unique_ptr<Channel> Open(int peer, uint8_t lane, Span outgoing, Span incoming) = 0;
};

}  // namespace paddle_ext::comm
