#include "replay/memory_forecast.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>

namespace dqn {
namespace {

// The compression ratio changes as an agent learns. So the projected growth is ignored below kMinSampleFrames and
// discounted above it, until the free memory falls below the headroom.
constexpr double kMinSampleFrames = 10'000;
constexpr double kGrowthDiscount = 0.7;
// The headroom covers a checkpoint, and the frames that are added before the next forecast.
constexpr double kHeadroomBytes = 64e6;
constexpr double kHeadroomFrames = 500;
// A suggested capacity uses at most this fraction of the available memory.
constexpr double kSuggestedFraction = 0.7;

std::string format_gigabytes(double bytes, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << bytes / 1e9 << " GB";
  return text.str();
}

std::string format_shortage(double replay_bytes, double required_bytes, const MemoryLimit& limit) {
  int decimals = 1;
  while (decimals < 4 && std::min(replay_bytes, required_bytes - limit.bytes) < std::pow(10, 9 - decimals)) ++decimals;
  return "estimated replay buffer size is " + format_gigabytes(replay_bytes, decimals) +
         ", so this process will need " + format_gigabytes(required_bytes, decimals) + ", and " + limit.name + " is " +
         format_gigabytes(limit.bytes, decimals);
}

// To two significant digits.
std::int64_t round_down(double count) {
  std::int64_t unit = 1;
  while (count / unit >= 100) unit *= 10;
  return static_cast<std::int64_t>(count / unit) * unit;
}

}  // namespace

Forecast forecast_memory(const ReplayBuffer& replay, std::int64_t frames, const std::vector<MemoryLimit>& limits) {
  if (frames < 0) throw_invalid_argument("frames must not be negative, got ", frames);
  const Config& config = replay.config();
  const auto frame_count = static_cast<double>(replay.frame_count());
  const auto nbytes = static_cast<double>(replay.nbytes());
  const double index_bytes_per_frame = replay.bytes_per_slot();

  // Each env's first frame is a keyframe, and is excluded from the mean frame size.
  const double first_keyframe_bytes = static_cast<double>(config.num_envs) * config.frame_bytes();
  const double later_frames = frame_count - config.num_envs;
  const double data_bytes_per_frame =
      later_frames > 0 ? (nbytes - frame_count * index_bytes_per_frame - first_keyframe_bytes) / later_frames : 0;
  const double bytes_per_frame = index_bytes_per_frame + data_bytes_per_frame;
  const double remaining_frames = std::min(frames, replay.usable_capacity()) - frame_count;
  Forecast result{frames == 0 ? 0 : nbytes + remaining_frames * bytes_per_frame, std::nullopt, config.capacity};
  if (remaining_frames <= 0) return result;

  const double headroom = kHeadroomBytes + kHeadroomFrames * bytes_per_frame;
  double min_available = std::numeric_limits<double>::infinity();  // for the buffer, under any limit
  double max_excess = 0;
  for (const MemoryLimit& limit : limits) {
    const double preallocated_per_frame = limit.counts_virtual_memory ? index_bytes_per_frame : 0;
    const double growth = remaining_frames * (bytes_per_frame - preallocated_per_frame);
    const double free_bytes = limit.bytes - limit.used;
    min_available = std::min(min_available,
                             free_bytes + nbytes + (replay.usable_capacity() - frame_count) * preallocated_per_frame);

    const double growth_factor = free_bytes < headroom ? 1 : frame_count >= kMinSampleFrames ? kGrowthDiscount : 0;
    if (growth_factor * growth > std::max(free_bytes, 0.0) && growth - free_bytes > max_excess) {
      max_excess = growth - free_bytes;
      result.shortage = format_shortage(result.nbytes, limit.used + growth, limit);
    }
  }
  if (result.shortage) {
    const double available = std::max({min_available - headroom, min_available / 2, 0.0});
    result.capacity = std::max(round_down(kSuggestedFraction * available / bytes_per_frame), config.min_capacity());
  }
  return result;
}

}  // namespace dqn
