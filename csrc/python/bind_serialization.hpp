// Saving, loading and pickling a ReplayBuffer.
#pragma once

#include <pybind11/stl/filesystem.h>

#include <memory>
#include <system_error>

#include "python/object_state.hpp"
#include "serialization/save_and_load.hpp"

namespace dqn::python {

// Invokes `call` with the native path, and converts system errors to OSError.
template <typename Call>
auto with_path(Object path, Call call) {
  std::filesystem::path native;
  try {
    native = path.cast<std::filesystem::path>();
  } catch (const py::cast_error&) {
    arg::throw_type_error("path", "be a str or os.PathLike", path);
  }
  const py::object name = py::module_::import("os").attr("fspath")(path);
  try {
    return call(native);
  } catch (const std::system_error& error) {
    const std::error_condition cause = error.code().default_error_condition();
    py::set_error(PyExc_OSError, py::make_tuple(cause.value(), cause.message(), name));
    throw py::error_already_set();
  } catch (const std::invalid_argument& error) {
    throw_invalid_argument("path ", py::repr(name).cast<std::string>(), " is not a valid replay file: ", error.what());
  }
}

inline std::unique_ptr<Replay> unpickle(Object state) {
  if (!py::isinstance<py::bytes>(state)) arg::throw_type_error("the pickled buffer", "be bytes", py::type::of(state));
  const auto bytes = static_cast<std::string_view>(py::bytes(state));
  try {
    const py::gil_scoped_release without_gil;
    return std::make_unique<Replay>(from_bytes(bytes));
  } catch (const std::invalid_argument& error) {
    throw_invalid_argument("the pickled buffer is invalid: ", error.what());
  }
}

inline void bind_serialization(py::class_<Replay>& replay) {
  replay.def(
      "save",
      [](Replay& self, Object path) {
        with_path(path, [&](const auto& file) { self.with_lock([&](auto& core) { save_file(core, file); }); });
      },
      "path"_a, "Write the buffer to a file. An existing file is replaced atomically.");
  replay.def_static(
      "load",
      [](Object path) {
        return with_path(path, [](const auto& file) {
          const py::gil_scoped_release without_gil;
          return std::make_unique<Replay>(load_file(file));
        });
      },
      "path"_a, "Read a saved buffer, with its priorities and random state.");
  const auto dump = [](Replay& self) { return py::bytes(self.with_lock([](auto& core) { return to_bytes(core); })); };
  define_pickling(replay, dump, unpickle);
}

}  // namespace dqn::python
