// Serialization of a buffer to a file or to bytes in memory. System errors are thrown as std::system_error.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "replay/replay_buffer.hpp"

namespace dqn {

// Writes PATH.partial, and renames it to PATH once it is on the disk. A failure removes it.
void save_file(const ReplayBuffer& replay, const std::filesystem::path& path);
ReplayBuffer load_file(const std::filesystem::path& path);

std::string to_bytes(const ReplayBuffer& replay);
ReplayBuffer from_bytes(std::string_view bytes);

}  // namespace dqn
