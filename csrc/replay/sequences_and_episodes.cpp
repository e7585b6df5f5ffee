// ReplayBuffer: sequences of consecutive steps, and entire episodes.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "replay/replay_buffer.hpp"
#include "sampling/batch_partition.hpp"
#include "sampling/sequence_writer.hpp"
#include "system/thread_pool.hpp"

namespace dqn {

// Whether the frame `id` is stored and was reached by an action, and not by a reset.
bool ReplayBuffer::is_transition(std::int64_t id) const {
  return id < next_id() && !(slots_[id % capacity_].flags & kFirst);
}

// How many transitions, up to `max_length`, follow one another in one episode from the transition `first_id`.
std::int64_t ReplayBuffer::count_episode_steps(std::int64_t first_id, std::int64_t max_length) const {
  std::int64_t length = 1;
  for (std::int64_t id = first_id; length < max_length; id += config_.num_envs, ++length) {
    if (slots_[id % capacity_].flags & kEpisodeBoundary || !is_transition(id + config_.num_envs)) break;
  }
  return length;
}

// How many transitions, up to `max_count`, precede the sampleable transition in `slot` in its episode. Their n-step
// returns are complete, so a window of 0 marks a reset observation or an evicted obs. The oldest step always has one.
std::int64_t ReplayBuffer::count_earlier_steps(std::int64_t slot, std::int64_t max_count) const {
  std::int64_t count = 0;
  for (; count < max_count; ++count) {
    slot = shift_slot(slot, -1);
    if (slots_[slot].window == 0 || slots_[slot].flags & kEpisodeBoundary) break;
  }
  return count;
}

// Copies the actions, rewards and terminations of `count` consecutive steps, to the entries from `out_index` on.
void ReplayBuffer::copy_steps(std::int64_t slot, std::int64_t count, const StepArrays<Output>& out,
                              std::size_t out_index) const {
  for (std::size_t i = out_index; i < out_index + count; ++i, slot = shift_slot(slot, 1)) {
    std::memcpy(out.actions + i * action_bytes_, &actions_[slot * action_bytes_], action_bytes_);
    std::copy_n(&rewards_[slot * reward_count_], reward_count_, out.rewards + i * reward_count_);
    out.terminated[i] = (slots_[slot].flags & kTerminated) != 0;
  }
}

// ---- Sequences

void ReplayBuffer::get_sequences(const std::vector<std::int64_t>& ids, const SequenceBatch& out) const {
  const std::vector<std::int64_t> slots = find_transition_slots(ids);
  const std::size_t total_length = out.burn_in + out.length;
  const std::size_t sequence_bytes = (total_length + 1) * stack_bytes();
  BatchPartition partition(ids.size(), ids.size() * sequence_bytes, out.options.max_threads);
  const StackFormat format(config_, frame_bytes_, out.options.channels_last, partition.should_stream());

  std::fill_n(out.steps.actions, ids.size() * total_length * action_bytes_, 0);
  std::fill_n(out.steps.rewards, ids.size() * total_length * reward_count_, 0.0f);
  std::fill_n(out.steps.terminated, ids.size() * total_length, 0);
  std::fill_n(out.mask, ids.size() * total_length, 0);
  run_on_threads(partition.thread_count(), [&] {
    SequenceWriter writer(codec_, format);
    std::vector<StoredFrame> frames(config_.stack);
    for (BatchPartition::Group group; partition.take_group(group);) {
      for (std::size_t i = group.begin; i < group.end; ++i) {
        const std::int64_t earlier_count = count_earlier_steps(slots[i], out.burn_in);
        const std::int64_t first_slot = shift_slot(slots[i], -earlier_count);
        const std::size_t step_count = earlier_count + count_episode_steps(ids[i], out.length);
        const std::size_t leading_padding = out.burn_in - earlier_count;
        const std::size_t trailing_padding = total_length - leading_padding - step_count;

        const std::size_t out_index = i * total_length + leading_padding;
        copy_steps(first_slot, step_count, out.steps, out_index);
        std::fill_n(out.mask + out_index, step_count, 1);

        std::uint8_t* const sequence = out.obs + i * sequence_bytes;
        std::uint8_t* const obs = sequence + leading_padding * stack_bytes();
        std::fill(sequence, obs, std::uint8_t{0});
        find_stack_after(shift_slot(first_slot, -1), config_.stack, frames.data());
        writer.write(frames, obs);
        for (std::size_t step = 0; step < step_count; ++step) {
          find_next_obs(shift_slot(first_slot, step), frames.data());
          writer.write(frames, obs + (step + 1) * stack_bytes());
        }
        std::memset(obs + (step_count + 1) * stack_bytes(), 0, trailing_padding * stack_bytes());
      }
    }
    format.finish_copies();
  });
}

// ---- Episodes

std::vector<EpisodeRange> ReplayBuffer::find_episodes() const {
  std::vector<EpisodeRange> episodes;
  const std::int64_t first_candidate = oldest_id() + config_.num_envs;  // the oldest step has no obs before it
  for (std::int64_t id = first_candidate; id < next_id(); ++id) {
    const bool has_start = slots_[(id - config_.num_envs) % capacity_].flags & (kFirst | kEpisodeBoundary);
    if (!is_transition(id) || !(has_start || id < first_candidate + config_.num_envs)) continue;
    const std::int64_t length = count_episode_steps(id, capacity_steps_);
    const std::int64_t last_id = id + (length - 1) * config_.num_envs;
    const bool has_end = last_id + config_.num_envs < next_id() || slots_[last_id % capacity_].flags & kEpisodeBoundary;
    episodes.push_back({id, length, has_start, has_end});
  }
  return episodes;
}

void ReplayBuffer::get_episode(const EpisodeRange& range, const Episode<Output>& out) const {
  if (range.first_id - config_.num_envs < oldest_id()) {
    throw std::runtime_error("the next episode was evicted by an add during iterate_episodes");
  }
  const std::int64_t first_slot = range.first_id % capacity_;
  copy_steps(first_slot, range.length, out.steps, 0);
  std::fill_n(out.truncated, range.length, 0);
  out.truncated[range.length - 1] = range.has_end && !out.steps.terminated[range.length - 1];

  StoredFrame first_frame;
  find_stack_after(shift_slot(first_slot, -1), 1, &first_frame);
  first_frame.decode(codec_, out.frames);
  std::copy_n(find_extras_after(shift_slot(first_slot, -1)), extras_bytes_, out.extras);
  for (std::int64_t step = 1; step <= range.length; ++step) {
    const std::int64_t slot = shift_slot(first_slot, step - 1);
    slots_[slot].frame.decode(codec_, out.frames + step * frame_bytes_);
    std::copy_n(&extras_[slot * extras_bytes_], extras_bytes_, out.extras + step * extras_bytes_);
  }
}

void ReplayBuffer::add_episode(std::int64_t length, const Episode<Input>& episode) {
  if (config_.num_envs != 1) throw_invalid_argument("add_episode requires num_envs=1, got ", config_.num_envs);
  if (length >= capacity_) {
    throw_invalid_argument("episode.frames has ", length + 1, " frames, which exceeds capacity ", capacity_);
  }
  const StepArrays<Input>& steps = episode.steps;
  require_finite_frames("episode.frames", 0, episode.frames, length + 1);
  for (std::int64_t step = 0; step < length; ++step) {
    require_finite_action_and_reward(0, steps.actions + step * action_bytes_, steps.rewards + step * reward_count_);
    if (episode.truncated[step] && step != length - 1) {
      throw_invalid_argument("episode.truncated must be false before the last step, got true at step ", step);
    }
  }

  entries_[0] = {episode.frames, episode.extras, kFirst};
  append(steps.actions, steps.rewards);  // the action and reward of a first frame are never read
  for (std::int64_t step = 0; step < length; ++step) {
    const int flags = (steps.terminated[step] ? kTerminated : 0) | (step == length - 1 ? kTruncated : 0);
    entries_[0] = {episode.frames + (step + 1) * frame_bytes_, episode.extras + (step + 1) * extras_bytes_,
                   static_cast<std::uint8_t>(flags)};
    append(steps.actions + step * action_bytes_, steps.rewards + step * reward_count_);
  }
}

}  // namespace dqn
