// Converts Python arguments to validated C++ values. Every error names the argument.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "replay/config.hpp"
#include "system/argument_checks.hpp"

namespace dqn::arguments {

namespace py = pybind11;

constexpr std::int64_t kMaxBatchSize = 1 << 24;
constexpr int kAligned = 0x100;  // NPY_ARRAY_ALIGNED
constexpr int kContiguousLayout = py::array::c_style | kAligned;

[[noreturn]] inline void throw_type_error(const char* name, const std::string& expected, py::handle actual) {
  throw py::type_error(std::string(name) + " must " + expected + ", got " + py::repr(actual).cast<std::string>());
}

inline std::int64_t parse_integer(const char* name, py::handle value) {
  const auto index = py::reinterpret_steal<py::object>(PyNumber_Index(value.ptr()));
  if (!index) {
    PyErr_Clear();
    throw_type_error(name, "be an integer", value);
  }
  int overflow = 0;
  const long long result = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow != 0) throw_invalid_argument(name, " does not fit in 64 bits");
  return result;
}

inline std::int64_t parse_integer(const char* name, py::handle value, std::int64_t minimum, std::int64_t maximum) {
  return require_range(name, parse_integer(name, value), minimum, maximum);
}

inline std::uint64_t parse_seed(py::handle value) {
  const std::int64_t seed = value.is_none() ? std::random_device()() : parse_integer("seed", value);
  if (seed < 0) throw_invalid_argument("seed must not be negative, got ", seed);
  return seed;
}

inline double parse_float(const char* name, py::handle value) {
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw_type_error(name, "be a number", value);
  }
  return result;
}

inline bool parse_bool(const char* name, py::handle value) {
  if (!py::isinstance<py::bool_>(value)) throw_type_error(name, "be True or False", value);
  return value.cast<bool>();
}

inline Shape parse_shape(const char* name, py::handle value) {
  if (!py::isinstance<py::tuple>(value) && !py::isinstance<py::list>(value))
    throw_type_error(name, "be a tuple", value);
  Shape lengths;
  for (const py::handle length : value) lengths.push_back(parse_integer(name, length));
  return lengths;
}

inline py::dtype to_numpy_dtype(DType dtype) {
  if (dtype == DType::kUint8) return py::dtype::of<std::uint8_t>();
  if (dtype == DType::kBool) return py::dtype::of<bool>();
  return dtype == DType::kFloat32 ? py::dtype::of<float>() : py::dtype::of<std::int64_t>();
}

inline DType parse_dtype(const char* name, const py::object& value, const std::vector<DType>& choices) {
  try {
    for (const DType choice : choices) {
      if (py::dtype::from_args(value).equal(to_numpy_dtype(choice))) return choice;
    }
  } catch (const py::error_already_set&) {  // not a dtype at all
  }
  std::string names;
  for (const DType choice : choices) {
    if (!names.empty()) names += choice == choices.back() ? " or " : ", ";
    names += py::str(to_numpy_dtype(choice)).cast<std::string>();
  }
  throw_invalid_argument(name, " must be ", names, ", got ", py::repr(value).cast<std::string>());
}

inline py::tuple to_tuple(const Shape& lengths) {
  py::tuple result(lengths.size());
  for (std::size_t i = 0; i < lengths.size(); ++i) result[i] = lengths[i];
  return result;
}

template <typename Lengths = std::initializer_list<std::int64_t>>
Shape join_shapes(const Lengths& outer, const Shape& inner) {
  Shape shape(outer.size() + inner.size());
  std::copy(inner.begin(), inner.end(), std::copy(outer.begin(), outer.end(), shape.begin()));
  return shape;
}

[[noreturn]] inline void throw_shape_error(const char* name, const Shape& expected, const py::array& actual) {
  throw_invalid_argument(name, " must have shape ", py::repr(to_tuple(expected)).cast<std::string>(), ", got ",
                         py::repr(actual.attr("shape")).cast<std::string>());
}

inline void require_shape(const char* name, const py::array& array, std::int64_t length, const Shape& item) {
  if (static_cast<std::size_t>(array.ndim()) != item.size() + 1 || array.shape()[0] != length ||
      !std::equal(item.begin(), item.end(), array.shape() + 1)) {
    throw_shape_error(name, join_shapes({length}, item), array);
  }
}

inline void require_shape(const char* name, const py::array& array, const Shape& shape) {
  if (!std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim())) {
    throw_shape_error(name, shape, array);
  }
}

inline void require_dtype(const char* name, const py::array& array, const py::dtype& expected) {
  if (!array.dtype().is(expected) && !array.dtype().equal(expected)) {
    throw_type_error(name, "have dtype " + py::str(expected).cast<std::string>(), array.dtype());
  }
}

inline py::array to_numpy_array(const char* name, const py::object& value) {
  if (py::isinstance<py::array>(value)) return py::reinterpret_borrow<py::array>(value);
  auto array = py::array::ensure(value);
  if (!array) throw_type_error(name, "be an array, or convert to one", py::type::of(value));
  return array;
}

template <typename T>
bool is_contiguous_array_of(const py::array& array) {
  return (array.flags() & kContiguousLayout) == kContiguousLayout && array.dtype().is(py::dtype::of<T>());
}

// A contiguous array of T. Casts within a dtype kind and from any real kind to float.
template <typename T>
py::array convert_array(const char* name, const py::object& value) {
  constexpr bool is_bool = std::is_same_v<T, bool>;
  constexpr bool floating = std::is_floating_point_v<T>;
  const py::array array = to_numpy_array(name, value);
  if (is_contiguous_array_of<T>(array)) return array;
  const py::dtype actual_dtype = array.dtype();
  if (array.size() != 0 && !std::strchr(is_bool ? "b" : floating ? "biuf" : "iu", actual_dtype.kind())) {
    throw_type_error(name,
                     is_bool    ? "contain booleans"
                     : floating ? "contain real numbers"
                                : "contain integers",
                     actual_dtype);
  }
  return py::array_t<T, kContiguousLayout | py::array::forcecast>(array);
}

template <typename T>
py::array parse_batch(const char* name, const py::object& value, std::int64_t count, const Shape& item = {}) {
  py::array array = convert_array<T>(name, value);
  require_shape(name, array, count, item);
  return array;
}

// A contiguous array, which must have this dtype already.
inline py::array require_exact_array(const char* name, const py::object& value, DType type, const Shape& shape) {
  const py::array array = to_numpy_array(name, value);
  require_dtype(name, array, to_numpy_dtype(type));
  require_shape(name, array, shape);
  return array.flags() & py::array::c_style ? array : py::array(array.attr("copy")("C"));
}

inline py::array parse_batch(const char* name, const py::object& value, DType type, std::int64_t count,
                             const Shape& item) {
  if (type == DType::kInt64) return parse_batch<std::int64_t>(name, value, count, item);
  if (type == DType::kFloat32) return parse_batch<float>(name, value, count, item);
  if (type == DType::kBool) return parse_batch<bool>(name, value, count, item);
  return require_exact_array(name, value, type, join_shapes({count}, item));  // a conversion to uint8 could wrap around
}

template <typename From>
std::vector<float> cast_to_floats(const py::array& array) {
  const auto* items = static_cast<const From*>(array.data());
  std::vector<float> floats(array.size());
  std::transform(items, items + floats.size(), floats.begin(), [](From x) { return static_cast<float>(x); });
  return floats;
}

// The common reward dtypes are cast here, because NumPy's cast would take a fifth of the time of an add.
inline std::vector<float> parse_rewards(const py::object& value, const Config& config) {
  const py::array array = to_numpy_array("rewards", value);
  require_shape("rewards", array, config.num_envs, config.reward_shape);
  if (is_contiguous_array_of<double>(array)) return cast_to_floats<double>(array);
  if (is_contiguous_array_of<std::int32_t>(array)) return cast_to_floats<std::int32_t>(array);
  return cast_to_floats<float>(convert_array<float>("rewards", array));
}

// Returns a copy, which no other thread can modify between its validation and its use.
template <typename T>
std::vector<T> parse_vector(const char* name, const py::object& value, std::int64_t length = -1) {
  const py::array array = convert_array<T>(name, value);
  require_shape(name, array, length < 0 ? array.size() : length, {});
  const auto* items = static_cast<const T*>(array.data());
  return {items, items + array.size()};
}

inline std::vector<std::int64_t> parse_ids(const py::object& value) {
  auto ids = parse_vector<std::int64_t>("ids", value);
  if (ids.size() > kMaxBatchSize)
    throw_invalid_argument("ids must have at most ", kMaxBatchSize, " entries, got ", ids.size());
  return ids;
}

// Frames are not copied if each is contiguous, as in obs[:, -1].
inline py::array parse_frames(const py::object& value, const Config& config) {
  const py::array array = to_numpy_array("frames", value);
  require_dtype("frames", array, to_numpy_dtype(config.dtype));
  require_shape("frames", array, config.num_envs, config.frame_shape);
  py::ssize_t stride = array.itemsize();
  for (py::ssize_t axis = array.ndim() - 1; axis > 0; stride *= array.shape()[axis--]) {
    if (array.strides()[axis] != stride) return array.attr("copy")("C");
  }
  return array;
}

// Whether `value` is an array that is not C-contiguous, but would be with `stack_axis` moved to the end.
inline bool is_channels_last(py::handle value, py::ssize_t stack_axis) {
  if (!py::isinstance<py::array>(value)) return false;
  const auto array = py::reinterpret_borrow<py::array>(value);
  if (array.ndim() < stack_axis + 2 || (array.flags() & py::array::c_style)) return false;
  if (array.strides()[stack_axis] != array.itemsize()) return false;
  py::ssize_t stride = array.itemsize() * array.shape()[stack_axis];
  for (py::ssize_t axis = array.ndim() - 1; axis >= 0; --axis) {
    if (axis == stack_axis || array.shape()[axis] == 1) continue;
    if (array.strides()[axis] != stride) return false;
    stride *= array.shape()[axis];
  }
  return true;
}

// An output array is written in place, so it is never converted. `channels_axis` is 0 for C order.
inline py::array require_output_array(const char* name, py::handle value, const py::dtype& type, const Shape& shape,
                                      py::ssize_t channels_axis) {
  if (!py::isinstance<py::array>(value)) throw_type_error(name, "be a NumPy array", py::type::of(value));
  const auto array = py::reinterpret_borrow<py::array>(value);
  require_dtype(name, array, type);
  require_shape(name, array, shape);
  const bool has_layout =
      channels_axis ? is_channels_last(array, channels_axis) : (array.flags() & py::array::c_style) != 0;
  if (!has_layout || !(array.flags() & kAligned) || !array.writeable()) {
    throw_invalid_argument(name, " must be writable, aligned and ",
                           channels_axis ? "channels-last like out.obs" : "C-contiguous");
  }
  return array;
}

}  // namespace dqn::arguments
