// This process's memory limits and usage, read from /proc and the cgroup files on Linux.
// A limit is omitted if its value or its usage cannot be read.
#pragma once

#include <filesystem>
#include <vector>

namespace dqn {

struct MemoryLimit {
  const char* name;  // completes "... is 1.2 GB"
  double bytes;
  double used;                 // by this process alone, excluding file-backed pages
  bool counts_virtual_memory;  // whether allocated memory counts before it is resident
};

// The limits of the machine and the cgroup are cached for one second.
std::vector<MemoryLimit> get_memory_limits();

// Reads every file relative to `root`, without caching.
std::vector<MemoryLimit> get_memory_limits(const std::filesystem::path& root);

}  // namespace dqn
