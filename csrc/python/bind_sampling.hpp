// The methods of ReplayBuffer that read transitions and update their priorities.
#pragma once

#include <cstdint>
#include <vector>

#include "python/output_arrays.hpp"

namespace dqn::python {

// The keyword arguments that sample and get share.
struct BatchArguments {
  Object out;
  Object sequences;
  Object n_step;
  Object gamma;
  Object num_threads;
};

inline std::int64_t parse_n_step(Object n_step, const Config& config) {
  return n_step.is_none() ? config.n_step : arg::parse_integer("n_step", n_step, 1, config.n_step);
}

inline double parse_gamma(Object gamma, const Config& config) {
  return gamma.is_none() ? config.gamma : require_range("gamma", arg::parse_float("gamma", gamma), 0.0, 1.0);
}

// Calls `fill` to write a Batch of `batch_size` transitions, into new arrays or those of `out`.
template <typename Fill>
py::object make_batch(Replay& replay, py::handle batch_type, std::int64_t batch_size, const BatchArguments& arguments,
                      Fill fill) {
  static constexpr const char* kNames[] = {"out.obs",       "out.next_obs", "out.actions", "out.returns",
                                           "out.discounts", "out.weights",  "out.ids"};
  const Config& config = replay.config();
  const bool sequences = arg::parse_bool("sequences", arguments.sequences);
  const std::int64_t n_step = parse_n_step(arguments.n_step, config);
  const Shape steps = sequences ? Shape{batch_size, n_step} : Shape{batch_size};
  const Shape obs_shape = arg::join_shapes({batch_size, config.stack}, config.frame_shape);

  OutputArrays arrays(batch_type, kNames, arguments.out);
  const bool channels_last = arrays.is_channels_last(1);
  const Batch batch{arrays.take_field(config.dtype, obs_shape, &replay.batch_pool, channels_last ? 1 : 0),
                    arrays.take_field(config.dtype, obs_shape, &replay.batch_pool, channels_last ? 1 : 0),
                    arrays.take_field(config.action_dtype, arg::join_shapes(steps, config.action_shape)),
                    arrays.take_field<float>(DType::kFloat32, arg::join_shapes(steps, config.reward_shape)),
                    arrays.take_field<float>(DType::kFloat32, steps),
                    arrays.take_field<float>(DType::kFloat32, steps),
                    arrays.take_field<std::int64_t>(DType::kInt64, {batch_size}),
                    sequences,
                    n_step,
                    parse_gamma(arguments.gamma, config),
                    {channels_last, parse_num_threads(arguments.num_threads)}};
  replay.with_lock([&](auto& core) { fill(core, batch); });
  return arrays.get_result();
}

inline py::dict get_extras(Replay& replay, py::handle extra_type, Object ids, Object n_step) {
  const std::vector<std::int64_t> transition_ids = arg::parse_ids(ids);
  const std::int64_t max_window = parse_n_step(n_step, replay.config());
  py::dict result;
  std::vector<ExtraBatch> out;
  for (const Extra& extra : replay.config().extras) {
    py::list fields;
    const Shape shape = arg::join_shapes({static_cast<std::int64_t>(transition_ids.size())}, extra.shape);
    const auto add_field = [&] { return append_array(fields, extra.dtype, shape); };
    out.push_back({add_field(), add_field(), add_field()});  // a braced list is evaluated in order
    result[extra.name.c_str()] = extra_type(*fields);
  }
  replay.with_lock([&](auto& core) { core.get_extras(transition_ids, max_window, out); });
  return result;
}

inline std::int64_t update_priorities(Replay& replay, Object ids, Object priorities) {
  const auto transition_ids = arg::parse_vector<std::int64_t>("ids", ids);
  auto values = arg::parse_vector<double>("priorities", priorities, transition_ids.size());
  return replay.with_lock([&](auto& core) { return core.update_priorities(transition_ids, std::move(values)); });
}

inline void reseed(Replay& replay, Object seed) {
  const std::uint64_t state = arg::parse_seed(seed);
  replay.with_lock([&](auto& core) { core.reseed(state); });
}

inline void bind_sampling(py::module_& module, py::class_<Replay>& replay) {
  const py::object batch_type =
      define_named_tuple(module, "Batch", "obs next_obs actions returns discounts weights ids",
                         "Sampled transitions. Their target is returns + discounts * value(next_obs).");
  const py::object extra_type =
      define_named_tuple(module, "Extra", "at_obs at_action at_next_obs",
                         "The values added with the newest frame of obs, with the action, and with that of next_obs.");

  const auto sample = [batch_type](Replay& self, Object batch_size, Object beta, Object out, Object sequences,
                                   Object n_step, Object gamma, Object num_threads) {
    const std::int64_t count = arg::parse_integer("batch_size", batch_size, 1, arg::kMaxBatchSize);
    const double exponent = arg::parse_float("beta", beta);
    const auto fill = [&](ReplayBuffer& core, const Batch& batch) { core.sample(count, exponent, batch); };
    return make_batch(self, batch_type, count, {out, sequences, n_step, gamma, num_threads}, fill);
  };
  const auto get = [batch_type](Replay& self, Object ids, Object out, Object sequences, Object n_step, Object gamma,
                                Object num_threads) {
    const std::vector<std::int64_t> transition_ids = arg::parse_ids(ids);
    const auto fill = [&](ReplayBuffer& core, const Batch& batch) { core.get(transition_ids, batch); };
    return make_batch(self, batch_type, transition_ids.size(), {out, sequences, n_step, gamma, num_threads}, fill);
  };
  replay.def("sample", sample, "batch_size"_a, "beta"_a = 0.4, py::kw_only(), "out"_a = py::none(),
             "sequences"_a = false, "n_step"_a = py::none(), "gamma"_a = py::none(), "num_threads"_a = 1,
             "Sample a Batch with replacement, into new arrays or those of `out`.\n"
             "`n_step` and `gamma` override the buffer's. `sequences` returns each step of the n-step window.");
  replay.def("get", get, "ids"_a, py::kw_only(), "out"_a = py::none(), "sequences"_a = false, "n_step"_a = py::none(),
             "gamma"_a = py::none(), "num_threads"_a = 1,
             "The Batch of these transitions, with weights of 1. The random state is unchanged.");
  replay.def(
      "get_extras",
      [extra_type](Replay& self, Object ids, Object n_step) { return get_extras(self, extra_type, ids, n_step); },
      "ids"_a, py::kw_only(), "n_step"_a = py::none(), "An Extra for each name, for these transitions.");
  replay.def(
      "ids", [](Replay& self) { return to_array(self.with_lock([](auto& core) { return core.get_ids(); })); },
      "The ids of the len(self) transitions, oldest first.");
  replay.def("__len__",
             [](Replay& self) { return self.with_lock([](auto& core) { return core.transition_count(); }); });
  replay.def("update_priorities", &update_priorities, "ids"_a, "priorities"_a,
             "Set raw priorities (the buffer applies alpha). Returns the number of evicted ids, which are ignored.");
  replay.def("reseed", &reseed, "seed"_a, "Restart the sampling generator from `seed`, or from a random seed if None.");
}

}  // namespace dqn::python
