// ReplayBuffer's constructor and configuration attributes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "python/object_state.hpp"

namespace dqn::python {

inline std::vector<Extra> parse_extras_spec(Object extras) {
  if (extras.is_none()) return {};
  if (!py::isinstance<py::dict>(extras)) arg::throw_type_error("extras", "be a dict of name: (shape, dtype)", extras);
  std::vector<Extra> spec;
  for (const auto [key, value] : py::dict(extras)) {
    if (!py::isinstance<py::str>(key)) arg::throw_type_error("extras", "have strings as names", key);
    const std::string label = "extras[" + py::repr(key).cast<std::string>() + "]";
    if (!py::isinstance<py::tuple>(value) || py::len(value) != 2) {
      arg::throw_type_error(label.c_str(), "be a tuple (shape, dtype)", value);
    }
    const auto pair = py::reinterpret_borrow<py::tuple>(value);
    spec.push_back({py::bytes(key.attr("encode")("utf-8", "surrogatepass")),
                    arg::parse_shape((label + "'s shape").c_str(), pair[0]),
                    arg::parse_dtype((label + "'s dtype").c_str(), pair[1],
                                     {DType::kUint8, DType::kBool, DType::kInt64, DType::kFloat32})});
  }
  return spec;
}

inline py::dict format_extras_spec(const std::vector<Extra>& extras) {
  py::dict spec;
  for (const Extra& extra : extras) {
    spec[extra.name.c_str()] = py::make_tuple(arg::to_tuple(extra.shape), arg::to_numpy_dtype(extra.dtype));
  }
  return spec;
}

inline std::unique_ptr<Replay> make_replay(Object capacity, Object frame_shape, Object dtype, Object stack,
                                           Object num_envs, Object n_step, Object gamma, Object alpha, Object seed,
                                           Object action_shape, Object action_dtype, Object reward_shape,
                                           Object extras) {
  Config config{arg::parse_integer("capacity", capacity),
                arg::parse_shape("frame_shape", frame_shape),
                arg::parse_dtype("dtype", dtype, {DType::kUint8, DType::kBool, DType::kFloat32}),
                arg::parse_integer("stack", stack),
                arg::parse_integer("num_envs", num_envs),
                arg::parse_integer("n_step", n_step),
                arg::parse_float("gamma", gamma),
                arg::parse_float("alpha", alpha),
                arg::parse_shape("action_shape", action_shape),
                arg::parse_dtype("action_dtype", action_dtype, {DType::kInt64, DType::kFloat32}),
                arg::parse_shape("reward_shape", reward_shape),
                parse_extras_spec(extras)};
  return std::make_unique<Replay>(ReplayBuffer(std::move(config), arg::parse_seed(seed)));
}

inline void bind_config(py::class_<Replay>& replay) {
  replay.def(py::init(&make_replay), "capacity"_a, "frame_shape"_a = py::make_tuple(84, 84), "dtype"_a = "uint8",
             py::kw_only(), "stack"_a = 1, "num_envs"_a = 1, "n_step"_a = 1, "gamma"_a = 0.99, "alpha"_a = 0.0,
             "seed"_a = py::none(), "action_shape"_a = py::tuple(), "action_dtype"_a = "int64",
             "reward_shape"_a = py::tuple(), "extras"_a = py::none());

  const auto bind_attribute = [&](const char* name, auto member, auto convert) {
    replay.def_property_readonly(name, [=](const Replay& self) { return convert(self.config().*member); });
  };
  const auto identity = [](auto value) { return value; };
  bind_attribute("capacity", &Config::capacity, identity);
  bind_attribute("frame_shape", &Config::frame_shape, arg::to_tuple);
  bind_attribute("dtype", &Config::dtype, arg::to_numpy_dtype);
  bind_attribute("stack", &Config::stack, identity);
  bind_attribute("num_envs", &Config::num_envs, identity);
  bind_attribute("n_step", &Config::n_step, identity);
  bind_attribute("gamma", &Config::gamma, identity);
  bind_attribute("alpha", &Config::alpha, identity);
  bind_attribute("action_shape", &Config::action_shape, arg::to_tuple);
  bind_attribute("action_dtype", &Config::action_dtype, arg::to_numpy_dtype);
  bind_attribute("reward_shape", &Config::reward_shape, arg::to_tuple);
  bind_attribute("extras", &Config::extras, format_extras_spec);
}

}  // namespace dqn::python
