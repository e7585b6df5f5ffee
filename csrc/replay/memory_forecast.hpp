// Estimates whether a replay buffer will fit in memory at its current growth rate.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "replay/replay_buffer.hpp"
#include "system/memory_limits.hpp"

namespace dqn {

struct Forecast {
  double nbytes;
  std::optional<std::string> shortage;
  std::int64_t capacity;  // a capacity that fits: the buffer's own, unless there is a shortage
};

// `frames` is the total number of frames that will have been added, summed over the envs.
Forecast forecast_memory(const ReplayBuffer& replay, std::int64_t frames, const std::vector<MemoryLimit>& limits);

}  // namespace dqn
