// Memory that the ranks of one host share. It has no name, so nobody else can open it and the
// kernel frees it with its last user, however they end.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace paddle_ext::comm {

class Segment {
 public:
  // What a process of the same user needs to open it.
  struct Ticket {
    uint64_t descriptor = 0;
    uint64_t device = 0;
    uint64_t inode = 0;
  };

  // Zeroed. Both throw std::runtime_error if the memory cannot be had.
  static std::shared_ptr<Segment> Create(const std::string& folder, int64_t bytes);
  static std::shared_ptr<Segment> Open(uint64_t creator_pid, const Ticket& ticket, int64_t bytes);

  Segment() = default;
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  char* data() const { return data_; }
  Ticket ticket() const;
  // Voids the ticket.
  void Seal();

 private:
  void Map(int64_t bytes);

  int descriptor_ = -1;
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace paddle_ext::comm
