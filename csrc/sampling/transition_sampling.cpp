// ReplayBuffer: sampling transitions and writing them to a batch.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "replay/replay_buffer.hpp"
#include "sampling/batch_partition.hpp"
#include "sampling/transition_writer.hpp"
#include "system/prefetch.hpp"
#include "system/thread_pool.hpp"

namespace dqn {

// ---- Selecting transitions

// SplitMix64: the same numbers on every platform, from one word of state.
double ReplayBuffer::sample_uniform() {
  std::uint64_t bits = random_state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

void ReplayBuffer::sample(std::size_t batch_size, double beta, const Batch& out) {
  require_range("beta", beta, 0.0, 1.0);
  if (transition_count_ == 0)
    throw_invalid_argument("cannot sample: the buffer is empty, or no transition has a complete n-step return");
  if (priorities_.total() == 0) throw_invalid_argument("cannot sample: all priorities are 0");

  // Prioritized sampling is stratified: one transition from each of batch_size equal segments of the total priority.
  const bool prioritized = config_.alpha > 0;
  std::vector<double> targets(batch_size);
  for (std::size_t i = 0; i < batch_size; ++i) {
    targets[i] = priorities_.total() * (prioritized ? (i + sample_uniform()) / batch_size : sample_uniform());
  }
  const std::vector<std::int64_t> slots = priorities_.find(std::move(targets));

  std::vector<float> weights(batch_size, 1.0f);
  if (prioritized) {
    double min_priority = std::numeric_limits<double>::infinity();
    for (const std::int64_t slot : slots) min_priority = std::min(min_priority, priorities_.leaf(slot));
    for (std::size_t i = 0; i < batch_size; ++i) {
      weights[i] = static_cast<float>(std::pow(min_priority / priorities_.leaf(slots[i]), beta));
    }
  }
  write_batch(slots, weights, out);
}

std::int64_t ReplayBuffer::update_priorities(const std::vector<std::int64_t>& ids, std::vector<double> priorities) {
  for (const std::int64_t id : ids) {
    if (id < 0 || id >= next_id()) throw_invalid_argument("ids contains ", id, ", which this buffer never issued");
    prefetch(&slots_[id % capacity_]);
    priorities_.prefetch_path(id % capacity_);
  }
  std::vector<double>& scaled_priorities = priorities;
  for (double& value : scaled_priorities) {
    if (require_range("priorities", value, 0.0, SumTree::kMaxValue) == 0) continue;  // pow(0, 0) would be 1
    value = std::pow(value, config_.alpha);
    if (value > SumTree::kMaxValue)
      throw_invalid_argument("priorities to the power alpha must not exceed ", SumTree::kMaxValue);
  }

  std::int64_t ignored = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::int64_t slot = ids[i] % capacity_;
    if (ids[i] < oldest_id() || slots_[slot].window == 0) {
      ++ignored;
    } else {
      priorities_.put(slot, scaled_priorities[i]);
      max_priority_ = std::max(max_priority_, scaled_priorities[i]);
    }
  }
  priorities_.refresh();
  return ignored;
}

std::vector<std::int64_t> ReplayBuffer::get_ids() const {
  std::vector<std::int64_t> ids;
  ids.reserve(transition_count_);
  for (std::int64_t id = oldest_id(); id < next_id(); ++id) {
    if (slots_[id % capacity_].window != 0) ids.push_back(id);
  }
  return ids;
}

std::vector<std::int64_t> ReplayBuffer::find_transition_slots(const std::vector<std::int64_t>& ids) const {
  std::vector<std::int64_t> slots;
  slots.reserve(ids.size());
  for (const std::int64_t id : ids) {
    if (id < 0 || id >= next_id()) throw_invalid_argument("ids contains ", id, ", which this buffer never issued");
    if (id < oldest_id() || slots_[id % capacity_].window == 0) {
      throw_invalid_argument("ids contains ", id,
                             ", which is evicted, an episode start, or has an incomplete n-step return");
    }
    slots.push_back(id % capacity_);
  }
  return slots;
}

// ---- Reading transitions

void ReplayBuffer::get(const std::vector<std::int64_t>& ids, const Batch& out) const {
  write_batch(find_transition_slots(ids), std::vector<float>(ids.size(), 1.0f), out);
}

void ReplayBuffer::get_extras(const std::vector<std::int64_t>& ids, std::int64_t n_step,
                              const std::vector<ExtraBatch>& out) const {
  const std::vector<std::int64_t> slots = find_transition_slots(ids);
  const auto get_slot_extras = [&](std::int64_t slot) { return &extras_[slot * extras_bytes_]; };
  std::size_t offset = 0;
  for (std::size_t k = 0; k < out.size(); ++k) {
    const std::size_t bytes = config_.extras[k].bytes();
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const std::int64_t last = shift_slot(slots[i], std::min<std::int64_t>(slots_[slots[i]].window, n_step) - 1);
      std::memcpy(out[k].at_obs + i * bytes, find_extras_after(shift_slot(slots[i], -1)) + offset, bytes);
      std::memcpy(out[k].at_action + i * bytes, get_slot_extras(slots[i]) + offset, bytes);
      std::memcpy(out[k].at_next_obs + i * bytes, get_slot_extras(last) + offset, bytes);
    }
    offset += bytes;
  }
}

// In a large buffer every transition is a cache miss. So transitions are processed in groups, and each pass over a
// group prefetches the memory that the next pass reads.
void ReplayBuffer::write_batch(const std::vector<std::int64_t>& slots, const std::vector<float>& weights,
                               const Batch& out) const {
  const std::int64_t stack = config_.stack;
  const std::int64_t oldest_slot = get_step_slot(oldest_step_);
  const std::size_t total_bytes = slots.size() * 2 * stack_bytes();
  BatchPartition partition(slots.size(), total_bytes, out.options.max_threads);
  const StackFormat format(config_, frame_bytes_, out.options.channels_last, partition.should_stream());
  std::vector<float> discounts(out.n_step + 1, 1.0f);
  for (std::int64_t k = 1; k <= out.n_step; ++k) discounts[k] = static_cast<float>(std::pow(out.gamma, k));

  run_on_threads(partition.thread_count(), [&] {
    TransitionWriter writer(codec_, format, out.n_step);
    std::vector<StoredFrame> frames(partition.group_size() * 2 * stack);
    for (BatchPartition::Group group; partition.take_group(group);) {
      for (std::size_t i = group.begin; i < group.end; ++i) {
        for (std::int64_t k = -stack; k < out.n_step; ++k) prefetch(&slots_[shift_slot(slots[i], k)]);
        for (std::int64_t k = 0; k < out.n_step; ++k) prefetch(&rewards_[shift_slot(slots[i], k) * reward_count_]);
        prefetch(&actions_[slots[i] * action_bytes_]);
      }
      for (std::size_t i = group.begin; i < group.end; ++i) {
        const std::int64_t window = std::min<std::int64_t>(slots_[slots[i]].window, out.n_step);
        StoredFrame* const obs = &frames[(i - group.begin) * 2 * stack];
        find_stack_after(shift_slot(slots[i], -1), stack, obs);
        find_next_obs(shift_slot(slots[i], window - 1), obs + stack);
        write_steps(slots[i], window, weights[i], discounts.data(), i, out);
        out.ids[i] = oldest_id() + (slots[i] - oldest_slot) + (slots[i] < oldest_slot ? capacity_ : 0);
      }
      const std::size_t offset = group.begin * stack_bytes();
      writer.write(frames.data(), group.end - group.begin, out.obs + offset, out.next_obs + offset);
    }
    format.finish_copies();
  });
}

// The action, return, discount and weight of the window's first step, or for sequences of each of its steps.
// `discounts[k]` is gamma^k.
void ReplayBuffer::write_steps(std::int64_t slot, std::int64_t window, float weight, const float* discounts,
                               std::size_t index, const Batch& out) const {
  const std::int64_t length = out.sequences ? out.n_step : 1;
  const bool terminated = slots_[shift_slot(slot, window - 1)].flags & kTerminated;
  for (std::int64_t k = 0; k < length; ++k) {
    const std::size_t offset = index * length + k;
    const bool in_window = k < window;
    if (in_window) {
      std::memcpy(out.actions + offset * action_bytes_, &actions_[shift_slot(slot, k) * action_bytes_], action_bytes_);
    } else {
      std::memset(out.actions + offset * action_bytes_, 0, action_bytes_);
      std::fill_n(out.returns + offset * reward_count_, reward_count_, 0.0f);
    }
    out.weights[offset] = in_window ? weight : 0.0f;
    out.discounts[offset] = in_window && !terminated ? discounts[window - k] : 0.0f;
  }
  for (std::size_t r = 0; r < reward_count_; ++r) {
    double sum = 0;
    for (std::int64_t k = window - 1; k >= 0; --k) {
      sum = rewards_[shift_slot(slot, k) * reward_count_ + r] + out.gamma * sum;
      if (k < length) out.returns[(index * length + k) * reward_count_ + r] = static_cast<float>(sum);
    }
  }
}

// The newest `count` frames of the obs of the transition after `slot`.
void ReplayBuffer::find_stack_after(std::int64_t slot, std::int64_t count, StoredFrame* frames) const {
  for (; count > 0; slot = shift_slot(slot, -1)) {
    const std::uint8_t flags = slots_[slot].flags;
    if (flags & (kResetStack | kFullStack)) {
      const std::vector<StoredFrame>& stack =
          flags & kResetStack ? reset_stacks_.at(slot).stack : full_stacks_.at(slot);
      std::copy(stack.end() - count, stack.end(), frames);
      return;
    }
    frames[--count] = slots_[slot].frame;
    if (flags & kFirst) break;
  }
  std::fill_n(frames, count, StoredFrame{});
}

// The stack that the action in `slot` led to.
void ReplayBuffer::find_next_obs(std::int64_t slot, StoredFrame* frames) const {
  if (slots_[slot].flags & kFullStack) {
    std::copy_n(full_stacks_.at(slot).begin(), config_.stack, frames);
  } else {
    find_stack_after(shift_slot(slot, -1), config_.stack - 1, frames);
    frames[config_.stack - 1] = slots_[slot].frame;
  }
}

// The extras of the obs of the transition after `slot`.
const std::uint8_t* ReplayBuffer::find_extras_after(std::int64_t slot) const {
  return slots_[slot].flags & kResetStack ? reset_stacks_.at(slot).extras.data() : &extras_[slot * extras_bytes_];
}

}  // namespace dqn
