// ReplayBuffer.get_sequences, iterate_episodes and add_episode.
#pragma once

#include <cstdint>
#include <vector>

#include "python/output_arrays.hpp"
#include "python/packed_extras.hpp"

namespace dqn::python {

inline py::object get_sequences(Replay& replay, py::handle sequences_type, Object ids, Object length, Object burn_in,
                                Object out, Object num_threads) {
  static constexpr const char* kNames[] = {"out.obs", "out.actions", "out.rewards", "out.terminated", "out.mask"};
  const Config& config = replay.config();
  const std::vector<std::int64_t> transition_ids = arg::parse_ids(ids);
  const std::size_t forward_count = arg::parse_integer("length", length, 1, arg::kMaxBatchSize);
  const std::size_t burn_in_count = arg::parse_integer("burn_in", burn_in, 0, arg::kMaxBatchSize);
  const auto step_count = static_cast<std::int64_t>(burn_in_count + forward_count);
  const auto batch_size = static_cast<std::int64_t>(transition_ids.size());
  const Shape steps = {batch_size, step_count};
  const Shape obs_shape = arg::join_shapes({batch_size, step_count + 1, config.stack}, config.frame_shape);

  OutputArrays arrays(sequences_type, kNames, out);
  const bool channels_last = arrays.is_channels_last(2);
  const SequenceBatch batch{arrays.take_field(config.dtype, obs_shape, &replay.sequence_pool, channels_last ? 2 : 0),
                            {arrays.take_field(config.action_dtype, arg::join_shapes(steps, config.action_shape)),
                             arrays.take_field<float>(DType::kFloat32, arg::join_shapes(steps, config.reward_shape)),
                             arrays.take_field(DType::kBool, steps)},
                            arrays.take_field(DType::kBool, steps),
                            burn_in_count,
                            forward_count,
                            {channels_last, parse_num_threads(num_threads)}};
  replay.with_lock([&](auto& core) { core.get_sequences(transition_ids, batch); });
  return arrays.get_result();
}

inline py::object get_episode(Replay& replay, py::handle episode_type, const EpisodeRange& range) {
  const Config& config = replay.config();
  py::list fields;
  const auto add_field = [&](DType dtype, std::int64_t length, const Shape& item_shape) {
    return append_array(fields, dtype, arg::join_shapes({length}, item_shape));
  };
  std::vector<std::uint8_t> extras((range.length + 1) * config.extras_bytes());
  const Episode<Output> episode{
      add_field(config.dtype, range.length + 1, config.frame_shape),
      {add_field(config.action_dtype, range.length, config.action_shape),
       reinterpret_cast<float*>(add_field(DType::kFloat32, range.length, config.reward_shape)),
       add_field(DType::kBool, range.length, {})},
      add_field(DType::kBool, range.length, {}),
      extras.data()};
  replay.with_lock([&](auto& core) { core.get_episode(range, episode); });
  fields.append(range.has_start && range.has_end);
  fields.append(unpack_extras(extras, config, range.length + 1));
  return episode_type(*fields);
}

inline py::object iterate_episodes(Object self, Object episode_type) {
  auto ranges = self.cast<Replay&>().with_lock([](auto& core) { return core.find_episodes(); });
  const py::cpp_function get_next([self, episode_type, ranges = std::move(ranges), index = std::size_t{0}]() mutable {
    if (index == ranges.size()) return py::object(py::none());
    return get_episode(self.cast<Replay&>(), episode_type, ranges[index++]);
  });
  return py::module_::import("builtins").attr("iter")(get_next, py::none());
}

inline void add_episode(Replay& replay, py::handle episode_type, Object episode) {
  if (!py::isinstance(episode, episode_type)) arg::throw_type_error("episode", "be an Episode", py::type::of(episode));
  const Config& config = replay.config();
  const py::array all_frames = arg::to_numpy_array("episode.frames", episode.attr("frames"));
  const std::int64_t frame_count = all_frames.ndim() > 0 ? all_frames.shape(0) : 0;
  if (frame_count < 2) throw_invalid_argument("episode.frames must have at least 2 frames, got ", frame_count);
  const std::int64_t length = frame_count - 1;

  const py::array frames = arg::require_exact_array("episode.frames", all_frames, config.dtype,
                                                    arg::join_shapes({frame_count}, config.frame_shape));
  const py::array actions =
      arg::parse_batch("episode.actions", episode.attr("actions"), config.action_dtype, length, config.action_shape);
  const py::array rewards =
      arg::parse_batch<float>("episode.rewards", episode.attr("rewards"), length, config.reward_shape);
  const py::array terminated = arg::parse_batch<bool>("episode.terminated", episode.attr("terminated"), length);
  const py::array truncated = arg::parse_batch<bool>("episode.truncated", episode.attr("truncated"), length);
  const std::vector<std::uint8_t> extras = parse_extras("episode.extras", episode.attr("extras"), config, frame_count);
  const Episode<Input> arrays{get_bytes(frames),
                              {get_bytes(actions), static_cast<const float*>(rewards.data()), get_bytes(terminated)},
                              get_bytes(truncated),
                              extras.data()};
  replay.with_lock([&](auto& core) { core.add_episode(length, arrays); });
}

inline void bind_episodes(py::module_& module, py::class_<Replay>& replay) {
  const py::object sequences_type = define_named_tuple(
      module, "Sequences", "obs actions rewards terminated mask",
      "Consecutive steps. Where mask is false the episode has no such stored step, and the data is zero.");
  const py::object episode_type =
      define_named_tuple(module, "Episode", "frames actions rewards terminated truncated complete extras",
                         "The steps of one episode. frames and each of the extras have one more entry than actions.",
                         py::make_tuple(true, py::none()));
  replay.def(
      "get_sequences",
      [sequences_type](Replay& self, Object ids, Object length, Object burn_in, Object out, Object num_threads) {
        return get_sequences(self, sequences_type, ids, length, burn_in, out, num_threads);
      },
      "ids"_a, "length"_a, py::kw_only(), "burn_in"_a = 0, "out"_a = py::none(), "num_threads"_a = 1,
      "The Sequences of `length` steps that start at these transitions, with every observation.\n"
      "`burn_in` earlier steps are prepended, so each transition is at index `burn_in` of `burn_in + length` steps.\n"
      "Steps outside the episode or the stored frames are zero, and their mask is false.");
  replay.def(
      "iterate_episodes", [episode_type](Object self) { return iterate_episodes(self, episode_type); },
      "Yield each stored Episode, oldest first.");
  replay.def(
      "add_episode", [episode_type](Replay& self, Object episode) { add_episode(self, episode_type, episode); },
      "episode"_a, "Add an Episode to a buffer with num_envs=1.");
}

}  // namespace dqn::python
