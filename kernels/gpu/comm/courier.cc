#include "kernels/gpu/comm/courier.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>

#include "kernels/base/errors.h"

namespace paddle_ext::gpu {
namespace {

void Require(bool succeeded, const char* action) {
  if (!succeeded) Fail<std::runtime_error>("cannot ", action, ": ", std::strerror(errno));
}

// The leading zero makes it abstract: it ends with the socket.
sockaddr_un NameOf(const Courier::Address& address) {
  sockaddr_un name{AF_UNIX, {}};
  std::snprintf(&name.sun_path[1], sizeof(name.sun_path) - 1, "paddle_ext-%08x%08x%08x%08x",
                address.name[0], address.name[1], address.name[2], address.name[3]);
  return name;
}

struct Letter {
  Letter() {
    header.msg_iov = &body;
    header.msg_iovlen = 1;
    header.msg_control = enclosure.data();
    header.msg_controllen = enclosure.size();
  }
  Letter(const Letter&) = delete;
  Letter& operator=(const Letter&) = delete;

  struct {
    std::array<uint32_t, 4> secret;
    int sender;
  } text{};
  iovec body{&text, sizeof(text)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> enclosure{};
  msghdr header{};
};

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Courier::Courier() : socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  Require(socket_.number() >= 0, "open a socket");
  std::random_device random;
  for (uint32_t& word : address_.name) word = random();
  for (uint32_t& word : address_.secret) word = random();
  const sockaddr_un name = NameOf(address_);
  Require(bind(socket_.number(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0,
          "name a socket");
}

void Courier::Send(const Address& to, int sender, const Descriptor& descriptor) const {
  sockaddr_un name = NameOf(to);
  Letter letter;
  letter.text = {to.secret, sender};
  letter.header.msg_name = &name;
  letter.header.msg_namelen = sizeof(name);
  auto* rights = reinterpret_cast<cmsghdr*>(letter.enclosure.data());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.number();
  std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  Require(sendmsg(socket_.number(), &letter.header, MSG_NOSIGNAL) >= 0, "reach a peer's socket");
}

std::map<int, Descriptor> Courier::Collect() const {
  std::map<int, Descriptor> delivered;
  while (true) {
    Letter letter;
    if (recvmsg(socket_.number(), &letter.header, MSG_CMSG_CLOEXEC) < 0) break;
    const cmsghdr* rights = CMSG_FIRSTHDR(&letter.header);
    if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights) + at, sizeof(number));
      Descriptor descriptor(number);  // NOLINT(misc-const-correctness): it is moved
      if (letter.text.secret == address_.secret) {
        delivered.try_emplace(letter.text.sender, std::move(descriptor));
      }
    }
  }
  Require(errno == EAGAIN, "read a socket");
  return delivered;
}

}  // namespace paddle_ext::gpu
