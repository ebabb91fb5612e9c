// Carries file descriptors between the processes of a host. Failures throw.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <utility>

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }

 private:
  int number_;
};

// A Unix socket with no file. It never waits.
class DescriptorSocket {
 public:
  // Any process can list the socket's name, so a delivery must also bear the secret.
  struct Address {
    std::array<uint32_t, 4> name;
    std::array<uint32_t, 4> secret;
  };

  DescriptorSocket() : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
    Require(socket_.number() >= 0, "open a socket");
    std::random_device random;
    for (uint32_t& word : address_.name) word = random();
    for (uint32_t& word : address_.secret) word = random();
    const sockaddr_un name = NameOf(address_);
    Require(bind(socket_.number(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0,
            "name a socket");
  }

  const Address& address() const { return address_; }

  void Send(const Address& to, int sender, const Descriptor& descriptor) const {
    sockaddr_un name = NameOf(to);
    Message message;
    message.text = {to.secret, sender};
    message.header.msg_name = &name;
    message.header.msg_namelen = sizeof(name);
    auto* rights = reinterpret_cast<cmsghdr*>(message.control.data());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = descriptor.number();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    Require(sendmsg(socket_.number(), &message.header, MSG_NOSIGNAL) >= 0, "reach a peer's socket");
  }

  // What has been sent so far, by sender.
  std::map<int, Descriptor> Collect() const {
    std::map<int, Descriptor> delivered;
    while (true) {
      Message message;
      if (recvmsg(socket_.number(), &message.header, MSG_CMSG_CLOEXEC) < 0) break;
      const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
      if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
      for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
        int number = -1;
        std::memcpy(&number, CMSG_DATA(rights) + at, sizeof(number));
        Descriptor descriptor(number);  // NOLINT(misc-const-correctness): it is moved
        if (message.text.secret == address_.secret) {
          delivered.try_emplace(message.text.sender, std::move(descriptor));
        }
      }
    }
    Require(errno == EAGAIN, "read a socket");
    return delivered;
  }

 private:
  struct Message {
    Message() {
      header.msg_iov = &body;
      header.msg_iovlen = 1;
      header.msg_control = control.data();
      header.msg_controllen = control.size();
    }
    Message(const Message&) = delete;
    Message& operator=(const Message&) = delete;

    struct {
      std::array<uint32_t, 4> secret;
      int sender;
    } text{};
    iovec body{&text, sizeof(text)};
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
    msghdr header{};
  };

  static void Require(bool succeeded, const char* action) {
    if (!succeeded) Fail<std::runtime_error>("cannot ", action, ": ", std::strerror(errno));
  }

  // The leading zero makes it abstract: it ends with the socket.
  static sockaddr_un NameOf(const Address& address) {
    sockaddr_un name{AF_UNIX, {}};
    std::snprintf(&name.sun_path[1], sizeof(name.sun_path) - 1, "paddle_ext-%08x%08x%08x%08x",
                  address.name[0], address.name[1], address.name[2], address.name[3]);
    return name;
  }

  Address address_{};
  Descriptor socket_;
};

}  // namespace paddle_ext::gpu
