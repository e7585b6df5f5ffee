#include "system/memory_limits.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>

#include "system/platform.hpp"

namespace dqn {
namespace {

namespace fs = std::filesystem;

constexpr double kUnknown = std::numeric_limits<double>::infinity();

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// The number that follows a label. "max", a missing label and a missing file are all unknown.
double parse_number_after(const std::string& label, const std::string& text) {
  const std::size_t found = text.find(label);
  if (found == std::string::npos) return kUnknown;
  const char* const start = text.c_str() + found + label.size();
  char* end = nullptr;
  const auto number = static_cast<double>(std::strtoull(start, &end, 10));
  return end == start ? kUnknown : number;
}

double parse_kilobytes_after(const std::string& label, const std::string& text) {
  return 1024 * parse_number_after(label, text);
}

bool has_memory_controller(const std::string& controllers) {
  return ("," + controllers + ",").find(",memory,") != std::string::npos;
}

// The directories of this process's memory cgroups and of their ancestors, as far up as they are mounted.
std::vector<fs::path> find_cgroup_directories(const fs::path& root) {
  fs::path version_1_group;
  fs::path version_2_group;
  for (const std::string& line : split(read_text(root / "proc/self/cgroup"), '\n')) {
    const std::vector<std::string> fields = split(line, ':');  // number:controllers:group
    if (fields.size() < 3) continue;
    const std::string group = line.substr(fields[0].size() + fields[1].size() + 2);
    if (fields[1].empty()) version_2_group = group;
    if (has_memory_controller(fields[1])) version_1_group = group;
  }

  std::vector<fs::path> directories;
  for (const std::string& line : split(read_text(root / "proc/self/mountinfo"), '\n')) {
    const std::vector<std::string> fields = split(line, ' ');  // _ _ _ group mount_point ... - type source options
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && !(type == "cgroup" && has_memory_controller(fields.back()))) continue;
    const fs::path below_mount = (type == "cgroup2" ? version_2_group : version_1_group).lexically_relative(fields[3]);
    if (below_mount.empty() || *below_mount.begin() == "..") continue;
    directories.push_back(root / fs::path(fields[4]).relative_path());
    for (const fs::path& name : below_mount) directories.push_back(directories.back() / name);
  }
  return directories;
}

struct SystemLimits {
  double machine;
  double cgroup;
};

SystemLimits read_system_limits(const fs::path& root) {
  const std::vector<fs::path> directories = find_cgroup_directories(root);
  const auto read_min_limit = [&](const char* file) {
    double limit = kUnknown;
    for (const fs::path& directory : directories)
      limit = std::min(limit, parse_number_after("", read_text(directory / file)));
    return limit;
  };
  const std::string meminfo = read_text(root / "proc/meminfo");
  const double swap = parse_kilobytes_after("SwapTotal:", meminfo);
  const double version_1 =
      std::min(read_min_limit("memory.limit_in_bytes") + swap, read_min_limit("memory.memsw.limit_in_bytes"));
  const double version_2 = read_min_limit("memory.max") + std::min(swap, read_min_limit("memory.swap.max"));
  return {parse_kilobytes_after("MemTotal:", meminfo) + swap, std::min(version_1, version_2)};
}

std::vector<MemoryLimit> read_usage(const fs::path& root, const SystemLimits& system) {
  const std::string status = read_text(root / "proc/self/status");
  const double anonymous_bytes = parse_kilobytes_after("RssAnon:", status) + parse_kilobytes_after("VmSwap:", status);
  const MemoryLimit candidates[] = {
      {"the machine's memory, with its swap,", system.machine, anonymous_bytes, false},
      {"the cgroup's limit", system.cgroup, anonymous_bytes, false},
      {"the process's limit (ulimit -v)", get_address_space_limit(), parse_kilobytes_after("VmSize:", status), true},
      {"the process's limit (ulimit -d)", get_data_limit(), parse_kilobytes_after("VmData:", status), true}};
  std::vector<MemoryLimit> known;
  for (const MemoryLimit& limit : candidates) {
    if (std::isfinite(limit.bytes) && std::isfinite(limit.used)) known.push_back(limit);
  }
  return known;
}

}  // namespace

std::vector<MemoryLimit> get_memory_limits(const fs::path& root) { return read_usage(root, read_system_limits(root)); }

std::vector<MemoryLimit> get_memory_limits() {
  using Clock = std::chrono::steady_clock;
  thread_local SystemLimits system;
  thread_local Clock::time_point expiry_time = Clock::time_point::min();
  if (Clock::now() > expiry_time) {
    system = read_system_limits("/");
    expiry_time = Clock::now() + std::chrono::seconds(1);
  }
  return read_usage("/", system);
}

}  // namespace dqn
