// ReplayBuffer: construction and adding.
#include "replay/replay_buffer.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace dqn {
namespace {

std::int64_t get_slot_count(const Config& config, double bytes_per_slot) {
  require_memory(config.capacity, bytes_per_slot);
  return config.capacity - config.capacity % config.num_envs;
}

void require_finite_floats(const char* name, std::int64_t env, const void* floats, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(float)) {
    float value;
    std::memcpy(&value, static_cast<const char*>(floats) + offset, sizeof(value));
    if (!std::isfinite(value))
      throw_invalid_argument(name, " must be finite as float32, got ", value, " for env ", env);
  }
}

bool are_bytes_equal(const std::uint8_t* a, const std::uint8_t* b, std::size_t size) {
  return std::memcmp(a, b, size) == 0;
}

}  // namespace

ReplayBuffer::ReplayBuffer(Config config, std::uint64_t seed)
    : config_(validate_config(std::move(config))),
      frame_bytes_(config_.frame_bytes()),
      action_bytes_(config_.action_bytes()),
      reward_count_(config_.reward_count()),
      extras_bytes_(config_.extras_bytes()),
      bytes_per_slot_(sizeof(Slot) + action_bytes_ + reward_count_ * sizeof(float) + extras_bytes_ +
                      SumTree::kBytesPerLeaf),
      capacity_(get_slot_count(config_, bytes_per_slot_)),
      capacity_steps_(capacity_ / config_.num_envs),
      codec_(frame_bytes_),
      entries_(config_.num_envs),
      slots_(capacity_),
      actions_(capacity_ * action_bytes_),
      rewards_(capacity_ * reward_count_),
      extras_(capacity_ * extras_bytes_),
      priorities_(capacity_),
      random_state_(seed) {
  for (std::int64_t env = 0; env < config_.num_envs; ++env) envs_.push_back({FrameStore(codec_, capacity_steps_), 0});
}

std::size_t ReplayBuffer::nbytes() const {
  constexpr std::size_t kMapEntryBytes = 96;  // approximate: its node, its bucket and the allocator's headers
  const std::size_t stack_entry_bytes = kMapEntryBytes + config_.stack * sizeof(StoredFrame);
  auto total = static_cast<std::size_t>(frame_count() * bytes_per_slot_);
  total += full_stacks_.size() * stack_entry_bytes + reset_stacks_.size() * (stack_entry_bytes + extras_bytes_);
  for (const Env& env : envs_) total += env.frames.nbytes();
  return total;
}

// ---- Input

void ReplayBuffer::require_finite_frames(const char* name, std::int64_t env, const std::uint8_t* frames,
                                         std::int64_t count) const {
  if (config_.dtype == DType::kFloat32) require_finite_floats(name, env, frames, count * frame_bytes_);
}

void ReplayBuffer::require_finite_action_and_reward(std::int64_t env, const std::uint8_t* actions,
                                                    const float* rewards) const {
  require_finite_floats("rewards", env, rewards + env * reward_count_, reward_count_ * sizeof(float));
  if (config_.action_dtype == DType::kFloat32) {
    require_finite_floats("actions", env, actions + env * action_bytes_, action_bytes_);
  }
}

void ReplayBuffer::add(const Step& step) {
  for (std::int64_t e = 0; e < config_.num_envs; ++e) {
    const std::uint8_t* const frame = step.frames + e * step.frame_stride;
    const std::uint8_t terminated = step.terminated[e] ? kTerminated : 0;
    require_finite_frames("frames", e, frame, 1);
    if (step.final_frames && step.final_frames[e]) {
      if (next_step_ == 0)
        throw_invalid_argument("final_frames cannot be given in the first add: no episode has started");
      if (!step.first[e]) throw_invalid_argument("first must be true for env ", e, ", which has a final frame");
      require_finite_frames("final_frames", e, step.final_frames[e], 1);
      entries_[e] = {step.final_frames[e], step.final_extras + e * extras_bytes_, terminated};
    } else {
      entries_[e] = {frame, step.extras + e * extras_bytes_, step.first[e] ? std::uint8_t{kFirst} : terminated};
    }
    if (entries_[e].flags & kFirst) continue;
    if (next_step_ == 0)
      throw_invalid_argument("first must be true for every env in the first add: it starts their episodes");
    require_finite_action_and_reward(e, step.actions, step.rewards);
  }

  append(step.actions, step.rewards);
  for (std::int64_t e = 0; step.final_frames && e < config_.num_envs; ++e) {
    if (step.final_frames[e]) start_episode(e, step.frames + e * step.frame_stride, 1, step.extras + e * extras_bytes_);
  }
}

void ReplayBuffer::add_transitions(const Transitions& transitions) {
  if (extras_bytes_ != 0) throw_invalid_argument("add_transitions does not support a buffer with extras: use add");
  const std::size_t bytes = stack_bytes();
  const std::size_t newest = bytes - frame_bytes_;  // byte offset of a stack's newest frame
  for (std::int64_t e = 0; e < config_.num_envs; ++e) {
    require_finite_frames("obs", e, transitions.obs + e * bytes, config_.stack);
    require_finite_frames("next_obs", e, transitions.next_obs + e * bytes, config_.stack);
    require_finite_action_and_reward(e, transitions.actions, transitions.rewards);
  }

  if (frame_count() == 0) {
    for (std::int64_t e = 0; e < config_.num_envs; ++e)
      entries_[e] = {transitions.obs + e * bytes + newest, nullptr, kFirst};
    append(transitions.actions, transitions.rewards);
  }
  for (std::int64_t e = 0; e < config_.num_envs; ++e) {
    const std::uint8_t* const obs = transitions.obs + e * bytes;
    const std::uint8_t* const next_obs = transitions.next_obs + e * bytes;
    if (!continues_from(e, obs)) start_episode(e, obs, config_.stack, nullptr);
    const bool slides = are_bytes_equal(obs + frame_bytes_, next_obs, newest);
    const int flags = (transitions.terminated[e] ? kTerminated : 0) | (transitions.truncated[e] ? kTruncated : 0) |
                      (slides ? 0 : kFullStack);
    entries_[e] = {slides ? next_obs + newest : next_obs, nullptr, static_cast<std::uint8_t>(flags)};
  }
  append(transitions.actions, transitions.rewards);
}

// Whether `stack` equals the stored obs of the env's next transition.
bool ReplayBuffer::continues_from(std::int64_t env, const std::uint8_t* stack) const {
  std::vector<StoredFrame> stored(config_.stack);
  find_stack_after(get_step_slot(next_step_ - 1) + env, config_.stack, stored.data());
  std::vector<std::uint8_t> frame(frame_bytes_);
  for (std::int64_t i = 0; i < config_.stack; ++i) {
    stored[i].decode(codec_, frame.data());
    if (!are_bytes_equal(frame.data(), stack + i * frame_bytes_, frame_bytes_)) return false;
  }
  return true;
}

// ---- Storage. Each method allocates before it modifies anything, so std::bad_alloc leaves a consistent buffer.

// Appends one slot per env, from entries_.
void ReplayBuffer::append(const std::uint8_t* actions, const float* rewards) {
  const std::int64_t step = next_step_;
  const std::int64_t base = get_step_slot(step);
  for (std::int64_t e = 0; e < config_.num_envs; ++e) {
    const bool is_full_stack = entries_[e].flags & kFullStack;
    envs_[e].frames.reserve(is_full_stack ? config_.stack : 1);
    if (is_full_stack) full_stacks_[base + e].resize(config_.stack);
  }

  ++next_step_;
  if (step - oldest_step_ == capacity_steps_) {
    for (std::int64_t e = 0; e < config_.num_envs; ++e) evict(base + e);
    ++oldest_step_;
  }
  std::memcpy(&actions_[base * action_bytes_], actions, config_.num_envs * action_bytes_);
  std::memcpy(&rewards_[base * reward_count_], rewards, config_.num_envs * reward_count_ * sizeof(float));

  for (std::int64_t e = 0; e < config_.num_envs; ++e) {
    const Entry& entry = entries_[e];
    Env& env = envs_[e];
    Slot& slot = slots_[base + e];
    if (slot.flags & kResetStack) reset_stacks_.erase(base + e);
    if (entry.flags & kFullStack) {
      std::vector<StoredFrame>& stack = full_stacks_.at(base + e);
      store_frames(env, entry.frames, config_.stack, stack);
      slot.frame = stack.back();
    } else {
      if (slot.flags & kFullStack) full_stacks_.erase(base + e);
      slot.frame = env.frames.append(codec_, entry.frames, step);
    }
    if (extras_bytes_ != 0) std::memcpy(&extras_[(base + e) * extras_bytes_], entry.extras, extras_bytes_);
    slot.flags = entry.flags;

    const std::int64_t previous = shift_slot(base + e, -1);
    const bool is_oldest_step = step == oldest_step_;  // a loaded file may start in mid-episode
    const std::int64_t depth = is_oldest_step ? config_.stack : slots_[previous].depth + 1;
    slot.depth = static_cast<std::uint16_t>(slot.flags & (kFirst | kFullStack) ? 1 : std::min(depth, config_.stack));
    if (slot.flags & kFirst) {
      finalize_transitions(env, previous, step - 1, 0);
    } else if (!is_oldest_step) {
      ++env.pending_count;
      finalize_transitions(env, base + e, step, slot.flags & (kTerminated | kTruncated) ? 0 : config_.n_step - 1);
    }
  }
  priorities_.refresh();
}

// Ends the env's episode at its newest slot, and makes `frames`, zero-padded, the obs of its next transition.
void ReplayBuffer::start_episode(std::int64_t env, const std::uint8_t* frames, std::int64_t count,
                                 const std::uint8_t* extras) {
  const std::int64_t slot = get_step_slot(next_step_ - 1) + env;
  envs_[env].frames.reserve(count);
  ResetStack& reset_stack =
      reset_stacks_[slot] = {std::vector<StoredFrame>(config_.stack), {extras, extras + extras_bytes_}};
  store_frames(envs_[env], frames, count, reset_stack.stack);
  slots_[slot].flags |= kResetStack;
  slots_[slot].depth = 1;
  finalize_transitions(envs_[env], slot, next_step_ - 1, 0);
  priorities_.refresh();
}

// Stores the last `count` frames of a stack of the newest step. Zero frames and repeated frames use no memory.
void ReplayBuffer::store_frames(Env& env, const std::uint8_t* frames, std::int64_t count,
                                std::vector<StoredFrame>& stack) {
  StoredFrame* const stored = stack.data() + (config_.stack - count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::uint8_t* const frame = frames + i * frame_bytes_;
    if (frame[0] == 0 && are_bytes_equal(frame, frame + 1, frame_bytes_ - 1)) {
      stored[i] = {};
    } else if (i > 0 && are_bytes_equal(frame, frame - frame_bytes_, frame_bytes_)) {
      stored[i] = stored[i - 1];
    } else {
      stored[i] = env.frames.append(codec_, frame, next_step_ - 1);
    }
  }
}

// Removes the transitions whose obs includes a frame of `slot`. The slot's own transition was removed earlier.
void ReplayBuffer::evict(std::int64_t slot) {
  for (std::int64_t distance = 1; distance <= config_.stack && slots_[slot].depth >= distance; ++distance) {
    slot = shift_slot(slot, 1);
    if (slots_[slot].window == 0) continue;
    slots_[slot].window = 0;
    priorities_.put(slot, 0);
    --transition_count_;
  }
}

// Completes the n-step returns of the env's oldest pending transitions at `last_slot`, so that they can be sampled.
void ReplayBuffer::finalize_transitions(Env& env, std::int64_t last_slot, std::int64_t last_step,
                                        std::int64_t remaining_count) {
  for (; env.pending_count > remaining_count; --env.pending_count) {
    const std::int64_t transition_slot = shift_slot(last_slot, 1 - env.pending_count);
    const std::int64_t transition_step = last_step + 1 - env.pending_count;
    if (transition_step - slots_[shift_slot(transition_slot, -1)].depth < oldest_step_) continue;  // obs was evicted
    slots_[transition_slot].window = static_cast<std::uint16_t>(env.pending_count);
    priorities_.put(transition_slot, max_priority_);
    ++transition_count_;
  }
}

}  // namespace dqn
