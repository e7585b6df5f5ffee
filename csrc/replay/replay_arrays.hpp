// The arguments and results of ReplayBuffer's methods, as pointers to arrays that the caller owns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dqn {

// Arrays with one entry per env. Each frame is contiguous, and frames are `frame_stride` bytes apart.
struct Step {
  const std::uint8_t* frames;
  std::ptrdiff_t frame_stride;
  const std::uint8_t* actions;
  const float* rewards;
  const std::uint8_t* terminated;
  const std::uint8_t* first;
  const std::uint8_t* extras;
  // Null, or for each env null or the frame that its action led to before it was reset to `frames`.
  const std::uint8_t* const* final_frames;
  const std::uint8_t* final_extras;
};

// Contiguous arrays with one transition per env, including both of its stacks.
struct Transitions {
  const std::uint8_t* obs;
  const std::uint8_t* actions;
  const float* rewards;
  const std::uint8_t* next_obs;
  const std::uint8_t* terminated;
  const std::uint8_t* truncated;
};

// The stacks of one call: their memory layout, and how many threads may write them.
struct OutputOptions {
  bool channels_last;  // the stack axis is innermost in memory
  std::size_t max_threads;
};

// Contiguous arrays with one entry per transition.
struct Batch {
  std::uint8_t* obs;
  std::uint8_t* next_obs;
  std::uint8_t* actions;
  float* returns;
  float* discounts;
  float* weights;
  std::int64_t* ids;
  bool sequences;  // actions, returns, discounts and weights have n_step entries per transition
  std::int64_t n_step;
  double gamma;
  OutputOptions options;
};

// Contiguous output arrays for one of the extras.
struct ExtraBatch {
  std::uint8_t* at_obs;
  std::uint8_t* at_action;
  std::uint8_t* at_next_obs;
};

// The constness of a struct's arrays.
template <typename T>
using Input = const T*;
template <typename T>
using Output = T*;

// Contiguous arrays with one entry per step.
template <template <typename> class Pointer>
struct StepArrays {
  Pointer<std::uint8_t> actions;
  Pointer<float> rewards;
  Pointer<std::uint8_t> terminated;
};

// Contiguous arrays with `burn_in + length` steps per sequence, and one stack more.
struct SequenceBatch {
  std::uint8_t* obs;
  StepArrays<Output> steps;
  std::uint8_t* mask;
  std::size_t burn_in;  // the index of the requested transition in its sequence
  std::size_t length;
  OutputOptions options;
};

// `frames` and `extras` have one more entry than the episode has steps.
template <template <typename> class Pointer>
struct Episode {
  Pointer<std::uint8_t> frames;
  StepArrays<Pointer> steps;
  Pointer<std::uint8_t> truncated;
  Pointer<std::uint8_t> extras;
};

// The stored part of an episode.
struct EpisodeRange {
  std::int64_t first_id;  // of its first transition
  std::int64_t length;    // in transitions
  bool has_start;
  bool has_end;
};

}  // namespace dqn
