#include "kernels/comm/host/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "kernels/base/errors.h"

namespace paddle_ext::comm {
namespace {

template <typename... Parts>
[[noreturn]] void FailWith(int error, const Parts&... parts) {
  throw std::system_error(error, std::generic_category(), Concat(parts...));
}

int OpenNameless(const std::string& folder) {
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor >= 0 || errno != EOPNOTSUPP) return descriptor;
  // Some sandboxes lack O_TMPFILE. There the file has a name for a moment, while it is empty.
  std::string path = folder + "/paddle_ext-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named >= 0) unlink(path.c_str());
  return named;
}

}  // namespace

std::shared_ptr<Segment> Segment::Create(const std::string& folder, int64_t bytes) {
  auto segment = std::make_shared<Segment>();
  segment->descriptor_ = OpenNameless(folder);
  if (segment->descriptor_ < 0) FailWith(errno, "cannot make a file in ", folder);
  // Reserved now: touching a page that a full folder cannot supply is a SIGBUS.
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(segment->descriptor_, 0, bytes);
  if (error != 0) FailWith(error, "cannot reserve ", bytes >> 10, " KiB in ", folder);
  segment->Map(bytes);
  return segment;
}

std::shared_ptr<Segment> Segment::Open(uint64_t creator_pid, const Ticket& ticket, int64_t bytes) {
  const std::string path = Concat("/proc/", creator_pid, "/fd/", ticket.descriptor);
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) FailWith(errno, "cannot reach ", path);
  if (status.st_dev != ticket.device || status.st_ino != ticket.inode || status.st_size != bytes) {
    Fail<std::runtime_error>(path, " is not the shared segment");
  }
  auto segment = std::make_shared<Segment>();
  segment->descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (segment->descriptor_ < 0) FailWith(errno, "cannot open ", path);
  segment->Map(bytes);
  return segment;
}

Segment::~Segment() {
  Seal();
  if (data_ != nullptr) munmap(data_, bytes_);
}

Segment::Ticket Segment::ticket() const {
  struct stat status{};
  fstat(descriptor_, &status);
  return {static_cast<uint64_t>(descriptor_), status.st_dev, status.st_ino};
}

void Segment::Seal() {
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = -1;
}

void Segment::Map(int64_t bytes) {
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor_, 0);
  if (data == MAP_FAILED) FailWith(errno, "cannot map the shared segment");
  madvise(data, bytes, MADV_DONTFORK);  // a data loader's workers must not keep it alive
  data_ = static_cast<char*>(data);
  bytes_ = bytes;
}

}  // namespace paddle_ext::comm
