// The replay buffer: a ring buffer of frames from which stacked n-step transitions are sampled.
// docs/replay.md specifies the methods. The class is not thread-safe.
//
// All envs advance together. The frame that env e added at step t has the id t * num_envs + e,
// and is stored in slot id % capacity. A transition has the id of the frame that its action led to:
//
//   frames     t-4  t-3  t-2  t-1 | t   t+1  t+2        stack 4, window 3
//   obs        [----------------] |
//   rewards                       | r0  r1   r2
//   next_obs                  [-----------------]
//
// Where a stack is not the previous one shifted by one frame, a slot owns up to two stacks outside the ring.
// Its full stack is the observation that its action led to. Its reset stack is the observation that the env's next
// action was taken from, if that differs: so one step can end an episode and start the next.
//
// The methods are defined in replay_buffer.cpp (adding), sequences_and_episodes.cpp,
// sampling/transition_sampling.cpp and serialization/file_format.cpp.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "frames/delta_codec.hpp"
#include "frames/frame_store.hpp"
#include "replay/config.hpp"
#include "replay/replay_arrays.hpp"
#include "sampling/sum_tree.hpp"
#include "serialization/block_stream.hpp"
#include "system/zeroed_array.hpp"

namespace dqn {

class ReplayBuffer {
 public:
  ReplayBuffer(Config config, std::uint64_t seed);
  ReplayBuffer(ReplayBuffer&&) = default;

  // A call that throws std::invalid_argument has not modified the buffer.
  void add(const Step& step);
  void add_transitions(const Transitions& transitions);
  void add_episode(std::int64_t length, const Episode<Input>& episode);
  void reseed(std::uint64_t seed) { random_state_ = seed; }
  void sample(std::size_t batch_size, double beta, const Batch& out);
  // Returns how many ids were ignored because their transitions were evicted.
  std::int64_t update_priorities(const std::vector<std::int64_t>& ids, std::vector<double> priorities);

  std::vector<std::int64_t> get_ids() const;  // of all transitions that can be sampled, oldest first
  void get(const std::vector<std::int64_t>& ids, const Batch& out) const;
  void get_extras(const std::vector<std::int64_t>& ids, std::int64_t n_step, const std::vector<ExtraBatch>& out) const;
  void get_sequences(const std::vector<std::int64_t>& ids, const SequenceBatch& out) const;
  std::vector<EpisodeRange> find_episodes() const;  // oldest first
  void get_episode(const EpisodeRange& range, const Episode<Output>& out) const;

  void save(BlockWriter& file) const;
  static ReplayBuffer load(BlockReader& file);

  const Config& config() const { return config_; }
  std::int64_t transition_count() const { return transition_count_; }
  std::size_t nbytes() const;
  std::int64_t frame_count() const { return next_id() - oldest_id(); }
  std::int64_t usable_capacity() const { return capacity_; }
  double bytes_per_slot() const { return bytes_per_slot_; }

 private:
  enum Flag : std::uint8_t {  // as written to files
    kFirst = 1,
    kTerminated = 2,
    kTruncated = 8,  // the episode ends here, and returns bootstrap unless kTerminated is set
    kFullStack = 16,
    kResetStack = 32,
    kEpisodeBoundary = kTruncated | kResetStack,  // either one: the env's next transition starts an episode
  };
  struct Slot {
    StoredFrame frame;
    std::uint16_t depth;   // number of slots, ending with this one, that hold the next transition's obs
    std::uint16_t window;  // steps in this transition's n-step return, or 0 if it cannot be sampled
    std::uint8_t flags;
  };
  struct ResetStack {
    std::vector<StoredFrame> stack;
    std::vector<std::uint8_t> extras;
  };
  struct Env {
    FrameStore frames;
    std::int64_t pending_count;  // the newest transitions, whose n-step returns are incomplete
  };
  // The contents of one env's next slot.
  struct Entry {
    const std::uint8_t* frames;  // one frame, or a stack with kFullStack
    const std::uint8_t* extras;
    std::uint8_t flags;
  };

  // The slot of the same env, `steps` later (or earlier), for |steps| <= capacity_steps_.
  std::int64_t shift_slot(std::int64_t slot, std::int64_t steps) const {
    slot += steps * config_.num_envs;
    return slot < 0 ? slot + capacity_ : slot >= capacity_ ? slot - capacity_ : slot;
  }
  std::int64_t get_step_slot(std::int64_t step) const { return step % capacity_steps_ * config_.num_envs; }
  std::int64_t oldest_id() const { return oldest_step_ * config_.num_envs; }
  std::int64_t next_id() const { return next_step_ * config_.num_envs; }
  std::size_t stack_bytes() const { return config_.stack * frame_bytes_; }

  void require_finite_frames(const char* name, std::int64_t env, const std::uint8_t* frames, std::int64_t count) const;
  void require_finite_action_and_reward(std::int64_t env, const std::uint8_t* actions, const float* rewards) const;
  void append(const std::uint8_t* actions, const float* rewards);
  void start_episode(std::int64_t env, const std::uint8_t* frames, std::int64_t count, const std::uint8_t* extras);
  void store_frames(Env& env, const std::uint8_t* frames, std::int64_t count, std::vector<StoredFrame>& stack);
  bool continues_from(std::int64_t env, const std::uint8_t* stack) const;
  void evict(std::int64_t slot);
  void finalize_transitions(Env& env, std::int64_t last_slot, std::int64_t last_step, std::int64_t remaining_count);

  void find_stack_after(std::int64_t slot, std::int64_t count, StoredFrame* frames) const;
  void find_next_obs(std::int64_t slot, StoredFrame* frames) const;
  const std::uint8_t* find_extras_after(std::int64_t slot) const;
  std::vector<std::int64_t> find_transition_slots(const std::vector<std::int64_t>& ids) const;
  double sample_uniform();
  void write_batch(const std::vector<std::int64_t>& slots, const std::vector<float>& weights, const Batch& out) const;
  void write_steps(std::int64_t slot, std::int64_t window, float weight, const float* discounts, std::size_t index,
                   const Batch& out) const;

  bool is_transition(std::int64_t id) const;
  std::int64_t count_episode_steps(std::int64_t first_id, std::int64_t max_length) const;
  std::int64_t count_earlier_steps(std::int64_t slot, std::int64_t max_count) const;
  void copy_steps(std::int64_t slot, std::int64_t count, const StepArrays<Output>& out, std::size_t out_index) const;

  void load_steps(BlockReader& file, std::int64_t count);

  Config config_;
  std::size_t frame_bytes_;
  std::size_t action_bytes_;
  std::size_t reward_count_;
  std::size_t extras_bytes_;
  double bytes_per_slot_;        // excluding the frame data
  std::int64_t capacity_;        // rounded down to a multiple of num_envs
  std::int64_t capacity_steps_;  // capacity_ / num_envs

  DeltaCodec codec_;
  std::vector<Env> envs_;
  std::vector<Entry> entries_;  // one per env, for the next append
  ZeroedArray<Slot> slots_;
  ZeroedArray<std::uint8_t> actions_;
  ZeroedArray<float> rewards_;
  ZeroedArray<std::uint8_t> extras_;
  SumTree priorities_;  // priority^alpha for each transition that can be sampled, else 0
  std::unordered_map<std::int64_t, std::vector<StoredFrame>> full_stacks_;  // by slot
  std::unordered_map<std::int64_t, ResetStack> reset_stacks_;               // by slot

  std::int64_t oldest_step_ = 0;
  std::int64_t next_step_ = 0;
  std::int64_t transition_count_ = 0;
  double max_priority_ = 1;
  std::uint64_t random_state_;
};

}  // namespace dqn
