#include "replay/config.hpp"

#include <algorithm>
#include <set>

#include "sampling/sum_tree.hpp"
#include "system/argument_checks.hpp"

namespace dqn {
namespace {

constexpr std::int64_t kMaxItemBytes = std::int64_t{1} << 26;  // of one frame, action, reward or extra

std::size_t get_item_bytes(const char* name, const Shape& shape, DType dtype) {
  if (shape.size() > Config::kMaxDimensions)
    throw_invalid_argument(name, " has more than ", Config::kMaxDimensions, " dimensions");
  std::int64_t bytes = dtype == DType::kInt64 ? 8 : dtype == DType::kFloat32 ? 4 : 1;
  for (const std::int64_t length : shape) {
    bytes *= require_range<std::int64_t>(name, length, 1, kMaxItemBytes);
    if (bytes > kMaxItemBytes) throw_invalid_argument(name, " exceeds ", kMaxItemBytes, " bytes");
  }
  return static_cast<std::size_t>(bytes);
}

void validate_extras(const std::vector<Extra>& extras) {
  if (extras.size() > Config::kMaxExtras) throw_invalid_argument("extras has more than ", Config::kMaxExtras, " names");
  std::set<std::string> names;
  for (const Extra& extra : extras) {
    const std::string& name = extra.name;
    const bool printable = std::all_of(name.begin(), name.end(), [](char c) { return c >= ' ' && c <= '~'; });
    if (name.empty() || name.size() > Extra::kMaxNameLength || !printable || !names.insert(name).second) {
      throw_invalid_argument("extras must have distinct names of 1 to ", Extra::kMaxNameLength,
                             " printable ASCII characters");
    }
    if (extra.dtype < DType::kUint8 || extra.dtype > DType::kBool)
      throw_invalid_argument("extras has an unknown dtype");
  }
}

}  // namespace

std::size_t Extra::bytes() const { return get_item_bytes(("extras['" + name + "']'s shape").c_str(), shape, dtype); }

std::size_t Config::frame_bytes() const { return get_item_bytes("frame_shape", frame_shape, dtype); }
std::size_t Config::action_bytes() const { return get_item_bytes("action_shape", action_shape, action_dtype); }

std::size_t Config::reward_count() const {
  return get_item_bytes("reward_shape", reward_shape, DType::kFloat32) / sizeof(float);
}

std::size_t Config::extras_bytes() const {
  std::size_t total = 0;
  for (const Extra& extra : extras) total += extra.bytes();
  return total;
}

Config validate_config(Config config) {
  if (config.dtype != DType::kUint8 && config.dtype != DType::kBool && config.dtype != DType::kFloat32) {
    throw_invalid_argument("dtype must be uint8, bool or float32");
  }
  if (config.action_dtype != DType::kInt64 && config.action_dtype != DType::kFloat32) {
    throw_invalid_argument("action_dtype must be int64 or float32");
  }
  require_range<std::int64_t>("stack", config.stack, 1, 65535);
  require_range<std::int64_t>("num_envs", config.num_envs, 1, 65535);
  require_range<std::int64_t>("n_step", config.n_step, 1, 65535);
  require_range("gamma", config.gamma, 0.0, 1.0);
  require_range("alpha", config.alpha, 0.0, 10.0);
  const std::int64_t minimum = config.min_capacity();
  if (config.capacity < minimum) {
    throw_invalid_argument("capacity must be at least num_envs * (stack + n_step) = ", minimum, ", got ",
                           config.capacity);
  }
  require_range("capacity", config.capacity, minimum, SumTree::kMaxCapacity);
  validate_extras(config.extras);
  return config;
}

}  // namespace dqn
