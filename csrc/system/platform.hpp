// Operating system calls that standard C++ lacks. All system-specific code is in platform.cpp.
#pragma once

#include <cstdio>
#include <filesystem>

namespace dqn {

double get_physical_memory_bytes();

// This process's resource limits, in bytes. Infinite where there is none.
double get_address_space_limit();
double get_data_limit();

// Like fopen in binary mode, for any native path. Null on failure, with errno set.
std::FILE* open_file(const std::filesystem::path& path, bool for_writing);

// Waits until the file's contents are on the disk. False on failure, with errno set.
bool flush_to_disk(std::FILE* file);

// pthread_atfork, on systems that have fork. A handler may be null.
using ForkHandler = void (*)();
void register_fork_handlers(ForkHandler before, ForkHandler in_parent, ForkHandler in_child);

}  // namespace dqn
