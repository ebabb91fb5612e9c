// Which processes can share memory, and whether one still lives.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace paddle_ext::comm {

// Plain data, which ranks send each other.
struct Process {
  std::array<char, 40> boot_id{};
  uint64_t network_namespace = 0;
  uint64_t pid_namespace = 0;
  uint64_t shared_device = 0;
  uint64_t user = 0;
  uint64_t pid = 0;
  uint64_t start_time = 0;  // tells it from a later process with the same id

  static Process Self(const std::string& shared_folder);

  bool OnSameHostAs(const Process& other) const;
  // Whether it is worth trying. Only a segment that both have mapped is proof.
  bool MayShareMemoryWith(const Process& other) const;
  // Of a process that may share memory with this one. Its children do not count.
  bool IsAlive() const;
};

}  // namespace paddle_ext::comm
