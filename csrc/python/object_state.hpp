// The C++ state of the Python objects, and the helpers that their methods share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <mutex>
#include <utility>
#include <vector>

#include "python/arguments.hpp"
#include "python/array_pool.hpp"
#include "replay/replay_buffer.hpp"
#include "system/fork_safe_mutex.hpp"

namespace dqn::python {

namespace py = pybind11;
namespace arg = dqn::arguments;
using namespace py::literals;
using Object = const py::object&;

// Calls run one at a time and without the GIL. The GIL is released before the mutex is acquired, so
// a thread that waits here blocks no other.
template <typename Core>
class Guarded {
 public:
  explicit Guarded(Core core) : core_(std::move(core)) {}

  template <typename Call>
  auto with_lock(Call call) {
    const py::gil_scoped_release without_gil;
    const std::lock_guard<ForkSafeMutex> lock(mutex_);
    return call(core_);
  }
  const Core& unlocked_view() const { return core_; }

 private:
  Core core_;
  ForkSafeMutex mutex_;
};

using Tree = Guarded<SumTree>;
struct Replay : Guarded<ReplayBuffer> {
  using Guarded::Guarded;
  const Config& config() const { return unlocked_view().config(); }

  ArrayPool batch_pool;
  ArrayPool sequence_pool;
};

template <typename T>
py::array_t<T> to_array(const std::vector<T>& items) {
  return py::array_t<T>(static_cast<py::ssize_t>(items.size()), items.data());
}

inline const std::uint8_t* get_bytes(const py::array& array) { return static_cast<const std::uint8_t*>(array.data()); }

// Appends a new array to `arrays`, and returns its memory.
inline std::uint8_t* append_array(py::list& arrays, DType dtype, const Shape& shape) {
  py::array array(arg::to_numpy_dtype(dtype), shape);
  arrays.append(array);
  return static_cast<std::uint8_t*>(array.mutable_data());
}

inline py::object define_named_tuple(py::module_& module, const char* name, const char* fields, const char* doc,
                                     Object defaults = py::none()) {
  py::object type = py::module_::import("collections")
                        .attr("namedtuple")(name, fields, "defaults"_a = defaults, "module"_a = "dqn_replay");
  type.attr("__doc__") = doc;
  module.attr(name) = type;
  return type;
}

// Supports pickle and copy. `dump` serializes an object's state, and `restore` deserializes it.
template <typename T, typename Dump, typename Restore>
void define_pickling(py::class_<T>& type, Dump dump, Restore restore) {
  const auto get_state = [dump](Object self) -> py::tuple {
    return py::make_tuple(dump(self.cast<T&>()), py::getattr(self, "__dict__", py::dict()));  // a subclass has one
  };
  const auto set_state = [restore](const py::tuple& state) {
    if (state.size() != 2) throw_invalid_argument("the pickled state must have 2 parts, got ", state.size());
    return std::make_pair(restore(py::object(state[0])), py::dict(state[1]));
  };
  type.def(py::pickle(get_state, set_state));
  // Protocols 0 and 1 would otherwise construct pybind11's base class, which aborts the interpreter.
  type.def("__reduce__", [](Object self) {
    const py::object new_object = py::module_::import("copyreg").attr("__newobj__");
    return py::make_tuple(new_object, py::make_tuple(py::type::of(self)), self.attr("__getstate__")());
  });
}

}  // namespace dqn::python
