// A replay buffer's configuration and its limits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dqn {

enum class DType : std::int64_t { kUint8 = 0, kFloat32 = 1, kInt64 = 2, kBool = 3 };  // as written to files
using Shape = std::vector<std::int64_t>;

// A named value that is stored with each frame.
struct Extra {
  static constexpr std::int64_t kMaxNameLength = 64;

  std::string name;
  Shape shape;
  DType dtype;

  std::size_t bytes() const;
};

struct Config {
  static constexpr std::int64_t kMaxDimensions = 8;
  static constexpr std::int64_t kMaxExtras = 64;

  std::int64_t capacity;
  Shape frame_shape;
  DType dtype;
  std::int64_t stack;
  std::int64_t num_envs;
  std::int64_t n_step;
  double gamma;
  double alpha;
  Shape action_shape;
  DType action_dtype;
  Shape reward_shape;
  std::vector<Extra> extras;

  std::int64_t min_capacity() const { return num_envs * (stack + n_step); }

  // Sizes for one env's step. Each rejects a shape that is out of bounds.
  std::size_t frame_bytes() const;
  std::size_t action_bytes() const;
  std::size_t reward_count() const;
  std::size_t extras_bytes() const;  // all extras, packed without padding
};

// Returns `config` if every value is within its limits.
Config validate_config(Config config);

}  // namespace dqn
