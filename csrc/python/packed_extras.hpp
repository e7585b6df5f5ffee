// Converts between a dict of arrays and the core's form of extras: consecutive records that each pack every extra.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "python/object_state.hpp"

namespace dqn::python {

inline py::dict parse_extras_dict(const char* name, Object extras, const Config& config) {
  if (extras.is_none()) return py::dict();
  if (!py::isinstance<py::dict>(extras)) arg::throw_type_error(name, "be a dict", py::type::of(extras));
  for (const py::handle key : extras) {
    const auto has_key = [&](const Extra& extra) { return key.equal(py::str(extra.name)); };
    if (std::none_of(config.extras.begin(), config.extras.end(), has_key)) {
      throw_invalid_argument(name, " has ", py::repr(key).cast<std::string>(),
                             ", which is not one of this buffer's extras");
    }
  }
  return extras;
}

// Overwrites the extras that `values` contains, in each of the `record_count` records of `packed`.
inline void pack_extras(const char* name, const py::dict& values, const Config& config, std::int64_t record_count,
                        std::vector<std::uint8_t>& packed) {
  const std::size_t record_bytes = packed.size() / record_count;
  std::size_t offset = 0;
  for (const Extra& extra : config.extras) {
    const std::size_t bytes = extra.bytes();
    if (values.contains(extra.name)) {
      const std::string label = name + ("['" + extra.name + "']");
      const py::array array =
          arg::parse_batch(label.c_str(), values[extra.name.c_str()], extra.dtype, record_count, extra.shape);
      for (std::int64_t i = 0; i < record_count; ++i) {
        std::memcpy(&packed[i * record_bytes + offset], get_bytes(array) + i * bytes, bytes);
      }
    }
    offset += bytes;
  }
}

// Requires every one of the buffer's extras.
inline std::vector<std::uint8_t> parse_extras(const char* name, Object extras, const Config& config,
                                              std::int64_t record_count) {
  if (extras.is_none() && config.extras.empty()) return {};
  const py::dict values = parse_extras_dict(name, extras, config);
  for (const Extra& extra : config.extras) {
    if (!values.contains(extra.name)) throw_invalid_argument(name, " is missing '", extra.name, "'");
  }
  std::vector<std::uint8_t> packed(record_count * config.extras_bytes());
  pack_extras(name, values, config, record_count, packed);
  return packed;
}

inline py::dict unpack_extras(const std::vector<std::uint8_t>& packed, const Config& config,
                              std::int64_t record_count) {
  const std::size_t record_bytes = config.extras_bytes();
  py::dict values;
  std::size_t offset = 0;
  for (const Extra& extra : config.extras) {
    const std::size_t bytes = extra.bytes();
    py::array array(arg::to_numpy_dtype(extra.dtype), arg::join_shapes({record_count}, extra.shape));
    auto* const destination = static_cast<std::uint8_t*>(array.mutable_data());
    for (std::int64_t i = 0; i < record_count; ++i) {
      std::memcpy(destination + i * bytes, &packed[i * record_bytes + offset], bytes);
    }
    values[extra.name.c_str()] = array;
    offset += bytes;
  }
  return values;
}

}  // namespace dqn::python
