#include "kernels/comm/host/process.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <sstream>

#include "kernels/base/errors.h"

namespace paddle_ext::comm {
namespace {

// Empty on failure, with errno set.
std::string ReadSmallFile(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  std::array<char, 1024> text{};
  const ssize_t size = read(file, text.data(), text.size());
  const int error = errno;
  close(file);
  errno = error;
  return {text.data(), size > 0 ? static_cast<size_t>(size) : 0};
}

struct stat Stat(const std::string& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  return status;
}

// A number of /proc/<pid>/stat from the third on, counted as proc(5) does.
uint64_t Field(const std::string& status, int number) {
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string field;
  for (int i = 3; i <= number; ++i) fields >> field;
  return std::strtoull(field.c_str(), nullptr, 10);
}

constexpr int kFlagsField = 9;
constexpr int kStartTimeField = 22;
// Set before a process gives back its memory, which can take seconds, and kept by its zombie.
constexpr uint64_t kExitingFlag = 4;

}  // namespace

Process Process::Self(const std::string& shared_folder) {
  Process self;
  ReadSmallFile("/proc/sys/kernel/random/boot_id").copy(self.boot_id.data(), self.boot_id.size());
  self.network_namespace = Stat("/proc/self/ns/net").st_ino;
  self.pid_namespace = Stat("/proc/self/ns/pid").st_ino;
  self.shared_device = Stat(shared_folder).st_dev;
  self.user = geteuid();
  const std::string status = ReadSmallFile("/proc/self/stat");
  self.pid = std::strtoull(status.c_str(), nullptr, 10);  // as /proc knows it
  self.start_time = Field(status, kStartTimeField);
  return self;
}

bool Process::OnSameHostAs(const Process& other) const {
  return boot_id == other.boot_id && network_namespace == other.network_namespace;
}

bool Process::MayShareMemoryWith(const Process& other) const {
  return boot_id == other.boot_id && pid_namespace == other.pid_namespace &&
         shared_device == other.shared_device && user == other.user;
}

bool Process::IsAlive() const {
  const std::string status = ReadSmallFile(Concat("/proc/", pid, "/stat"));
  // Running out of file descriptors says nothing about the peer.
  if (status.empty()) return errno != ENOENT && errno != ESRCH;
  return Field(status, kStartTimeField) == start_time &&
         (Field(status, kFlagsField) & kExitingFlag) == 0;
}

}  // namespace paddle_ext::comm
