// ReplayBuffer.nbytes and forecast.
#pragma once

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "python/object_state.hpp"
#include "replay/memory_forecast.hpp"

namespace dqn::python {

inline void bind_memory(py::module_& module, py::class_<Replay>& replay) {
  replay.def_property_readonly("nbytes",
                               [](Replay& self) { return self.with_lock([](auto& core) { return core.nbytes(); }); });

  const py::object forecast_type =
      define_named_tuple(module, "Forecast", "nbytes shortage capacity",
                         "A buffer's projected size, why it will not fit (or None), and a capacity that fits.");
  const auto forecast = [forecast_type](Replay& self, Object frames, const std::vector<MemoryLimit>& limits) {
    const std::int64_t count = arg::parse_integer("frames", frames);
    const Forecast result = self.with_lock([&](auto& core) { return forecast_memory(core, count, limits); });
    return forecast_type(py::int_(py::float_(result.nbytes)), result.shortage, result.capacity);
  };
  replay.def(
      "forecast", [forecast](Replay& self, Object frames) { return forecast(self, frames, get_memory_limits()); },
      "frames"_a, "Estimate the size after a total of `frames` frames, and report a memory limit that it exceeds.");
  replay.def(
      "_forecast_under",
      [forecast](Replay& self, const std::filesystem::path& root, Object frames) {
        return forecast(self, frames, get_memory_limits(root));
      },
      "For tests: forecast, with the system files read from another root directory.");
}

}  // namespace dqn::python
