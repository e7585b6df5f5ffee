#include "system/platform.hpp"

#include <cmath>

#ifdef _WIN32
#include <io.h>
#include <windows.h>
#else
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

namespace dqn {

#ifdef _WIN32

double get_physical_memory_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof(status);
  GlobalMemoryStatusEx(&status);
  return static_cast<double>(status.ullTotalPhys);
}

double get_address_space_limit() { return HUGE_VAL; }
double get_data_limit() { return HUGE_VAL; }

std::FILE* open_file(const std::filesystem::path& path, bool for_writing) {
  return _wfopen(path.c_str(), for_writing ? L"wb" : L"rb");
}

bool flush_to_disk(std::FILE* file) { return std::fflush(file) == 0 && _commit(_fileno(file)) == 0; }

void register_fork_handlers(ForkHandler, ForkHandler, ForkHandler) {}

#else

double get_physical_memory_bytes() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
}

static double get_soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  const bool limited = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited ? static_cast<double>(limit.rlim_cur) : HUGE_VAL;
}

double get_address_space_limit() { return get_soft_limit(RLIMIT_AS); }
double get_data_limit() { return get_soft_limit(RLIMIT_DATA); }

std::FILE* open_file(const std::filesystem::path& path, bool for_writing) {
  return std::fopen(path.c_str(), for_writing ? "wb" : "rb");
}

bool flush_to_disk(std::FILE* file) { return std::fflush(file) == 0 && fsync(fileno(file)) == 0; }

void register_fork_handlers(ForkHandler before, ForkHandler in_parent, ForkHandler in_child) {
  pthread_atfork(before, in_parent, in_child);
}

#endif

}  // namespace dqn
