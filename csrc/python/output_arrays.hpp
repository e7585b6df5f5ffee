// The arrays of a result: newly allocated, or those of `out` after validation.
#pragma once

#include <cstdint>
#include <vector>

#include "python/object_state.hpp"

namespace dqn::python {

class OutputArrays {
 public:
  // `type` is the result's named tuple, and `names` has "out." and the name of each of its fields.
  template <std::size_t kFieldCount>
  OutputArrays(py::handle type, const char* const (&names)[kFieldCount], Object out)
      : type_(type), names_(names), is_allocating_(out.is_none()) {
    if (!is_allocating_ && !(py::isinstance<py::tuple>(out) && py::len(out) == kFieldCount)) {
      const auto type_name = type.attr("__name__").cast<std::string>();
      arg::throw_type_error("out", "be a " + type_name + " of NumPy arrays", py::type::of(out));
    }
    arrays_ = is_allocating_ ? py::tuple(kFieldCount) : py::tuple(out);
    ranges_.reserve(kFieldCount);
  }

  // Whether the first field is channels-last. Its stack axis is `stack_axis`.
  bool is_channels_last(py::ssize_t stack_axis) const {
    return !is_allocating_ && arg::is_channels_last(arrays_[0], stack_axis);
  }

  // Each call returns the memory of the next field. `channels_axis` is the axis that must be innermost, or 0 for
  // C order. A new array comes from `pool` if there is one.
  template <typename T = std::uint8_t>
  T* take_field(DType type, const Shape& shape, ArrayPool* pool = nullptr, py::ssize_t channels_axis = 0) {
    const std::size_t index = ranges_.size();
    const py::dtype dtype = arg::to_numpy_dtype(type);
    if (is_allocating_) arrays_[index] = pool ? pool->make_array(dtype, shape) : py::array(dtype, shape);
    py::array array = arg::require_output_array(names_[index], arrays_[index], dtype, shape, channels_axis);

    const auto begin = reinterpret_cast<std::uintptr_t>(array.data());
    ranges_.push_back({begin, begin + array.nbytes()});
    require_no_overlap(index);
    return static_cast<T*>(array.mutable_data());
  }

  py::object get_result() const { return is_allocating_ ? type_(*arrays_) : py::object(arrays_); }

 private:
  struct AddressRange {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  void require_no_overlap(std::size_t index) const {
    for (std::size_t other = 0; other < index; ++other) {
      if (ranges_[index].begin < ranges_[other].end && ranges_[other].begin < ranges_[index].end) {
        throw_invalid_argument(names_[index], " must not overlap ", names_[other]);
      }
    }
  }

  py::handle type_;
  const char* const* names_;
  bool is_allocating_;
  py::tuple arrays_;
  std::vector<AddressRange> ranges_;  // of the fields taken so far
};

inline std::size_t parse_num_threads(Object num_threads) {
  constexpr std::int64_t kMaxThreads = 1024;
  return arg::parse_integer("num_threads", num_threads, 1, kMaxThreads);
}

}  // namespace dqn::python
