// Carries file descriptors between the processes of a host. Failures throw.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>

namespace paddle_ext::gpu {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

// A Unix socket with no file. It never waits.
class Courier {
 public:
  // Any process can list the socket's name, so a delivery must also bear the secret.
  struct Address {
    std::array<uint32_t, 4> name;
    std::array<uint32_t, 4> secret;
  };

  Courier();

  const Address& address() const { return address_; }
  void Send(const Address& to, int sender, const Descriptor& descriptor) const;
  // What has been sent so far, by sender.
  std::map<int, Descriptor> Collect() const;

 private:
  Address address_{};
  Descriptor socket_;
};

}  // namespace paddle_ext::gpu
