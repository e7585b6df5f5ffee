// Argument checks that remain enabled in release builds.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace dqn {

// Throws std::invalid_argument (ValueError in Python) with the parts as its message.
template <typename... Parts>
[[noreturn]] void throw_invalid_argument(const Parts&... parts) {
  std::ostringstream message;
  message.precision(15);
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Returns the value if it lies in [low, high], which NaN never does.
template <typename T>
T require_range(const char* name, T value, T low, T high) {
  if (!(value >= low && value <= high)) {
    throw_invalid_argument(name, " must be between ", low, " and ", high, ", got ", value);
  }
  return value;
}

}  // namespace dqn
