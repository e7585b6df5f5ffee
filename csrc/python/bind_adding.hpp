// ReplayBuffer.add and add_transitions.
#pragma once

#include <string>
#include <vector>

#include "python/packed_extras.hpp"

namespace dqn::python {

// The last frames and extras of the episodes that ended in a step.
struct FinalObservations {
  std::vector<py::array> arrays;  // keeps `frames` alive
  std::vector<const std::uint8_t*> frames;
  std::vector<std::uint8_t> extras;
};

// `frames` has a frame or None for each env, or is one array whose entries are used where `first` is true.
inline FinalObservations parse_final_observations(Object frames, Object extras, const Step& step,
                                                  const Config& config) {
  if (frames.is_none()) throw_invalid_argument("final_extras cannot be given without final_frames");
  const bool is_dense = py::isinstance<py::array>(frames) && py::array(frames).dtype().kind() != 'O';
  if (!PySequence_Check(frames.ptr()) || (py::isinstance<py::array>(frames) && py::array(frames).ndim() == 0)) {
    arg::throw_type_error("final_frames", "be a sequence with a frame or None for each env", py::type::of(frames));
  }
  if (py::len(frames) != static_cast<std::size_t>(config.num_envs)) {
    throw_invalid_argument("final_frames must have an entry for each of ", config.num_envs, " envs, got ",
                           py::len(frames));
  }

  FinalObservations final_observations;
  final_observations.frames.resize(config.num_envs);
  for (std::int64_t e = 0; e < config.num_envs; ++e) {
    const py::object frame = is_dense && !step.first[e] ? py::none() : py::object(frames[py::int_(e)]);
    if (frame.is_none()) continue;
    const std::string name = "final_frames[" + std::to_string(e) + "]";
    final_observations.arrays.push_back(
        arg::require_exact_array(name.c_str(), frame, config.dtype, config.frame_shape));
    final_observations.frames[e] = get_bytes(final_observations.arrays.back());
  }
  final_observations.extras.assign(step.extras, step.extras + config.num_envs * config.extras_bytes());
  pack_extras("final_extras", parse_extras_dict("final_extras", extras, config), config, config.num_envs,
              final_observations.extras);
  return final_observations;
}

inline void add(Replay& replay, Object frames, Object actions, Object rewards, Object terminated, Object first,
                Object extras, Object final_frames, Object final_extras) {
  const Config& config = replay.config();
  const py::array frame_array = arg::parse_frames(frames, config);
  const py::array action_array =
      arg::parse_batch("actions", actions, config.action_dtype, config.num_envs, config.action_shape);
  const std::vector<float> reward_values = arg::parse_rewards(rewards, config);
  const py::array terminated_array = arg::parse_batch<bool>("terminated", terminated, config.num_envs);
  const py::array first_array = arg::parse_batch<bool>("first", first, config.num_envs);
  const std::vector<std::uint8_t> packed_extras = parse_extras("extras", extras, config, config.num_envs);
  Step step{get_bytes(frame_array),
            frame_array.strides()[0],
            get_bytes(action_array),
            reward_values.data(),
            get_bytes(terminated_array),
            get_bytes(first_array),
            packed_extras.data(),
            nullptr,
            nullptr};

  FinalObservations final_observations;
  if (!final_frames.is_none() || !final_extras.is_none()) {
    final_observations = parse_final_observations(final_frames, final_extras, step, config);
    step.final_frames = final_observations.frames.data();
    step.final_extras = final_observations.extras.data();
  }
  replay.with_lock([&](auto& core) { core.add(step); });
}

inline void add_transitions(Replay& replay, Object obs, Object actions, Object rewards, Object next_obs,
                            Object terminated, Object truncated) {
  const Config& config = replay.config();
  const Shape stacks = arg::join_shapes({config.num_envs, config.stack}, config.frame_shape);
  const py::array obs_array = arg::require_exact_array("obs", obs, config.dtype, stacks);
  const py::array action_array =
      arg::parse_batch("actions", actions, config.action_dtype, config.num_envs, config.action_shape);
  const std::vector<float> reward_values = arg::parse_rewards(rewards, config);
  const py::array next_obs_array = arg::require_exact_array("next_obs", next_obs, config.dtype, stacks);
  const py::array terminated_array = arg::parse_batch<bool>("terminated", terminated, config.num_envs);
  const py::array truncated_array = arg::parse_batch<bool>("truncated", truncated, config.num_envs);
  const Transitions transitions{get_bytes(obs_array),      get_bytes(action_array),     reward_values.data(),
                                get_bytes(next_obs_array), get_bytes(terminated_array), get_bytes(truncated_array)};
  replay.with_lock([&](auto& core) { core.add_transitions(transitions); });
}

inline void bind_adding(py::class_<Replay>& replay) {
  replay.def("add", &add, "frames"_a, "actions"_a, "rewards"_a, "terminated"_a, "first"_a, py::kw_only(),
             "extras"_a = py::none(), "final_frames"_a = py::none(), "final_extras"_a = py::none(),
             "Record, for each env, that `actions` led to `rewards` and `frames`, or that `frames` starts an episode.\n"
             "With same-step autoreset, `final_frames` holds what the actions of the envs that were reset led to.");
  replay.def("add_transitions", &add_transitions, "obs"_a, "actions"_a, "rewards"_a, "next_obs"_a, "terminated"_a,
             "truncated"_a,
             "Record one transition for each env, with both of its stacks. Stacks are stored losslessly.");
}

}  // namespace dqn::python
