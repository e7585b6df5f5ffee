// Decodes stored frames into a batch's obs and next_obs. In a large buffer no frame is in the cache, so each
// transition's frames are prefetched while the previous transition is written.
#pragma once

#include <cstdint>

#include "frames/delta_codec.hpp"
#include "frames/frame_store.hpp"
#include "sampling/stack_format.hpp"
#include "system/zeroed_array.hpp"

namespace dqn {

class TransitionWriter {
 public:
  // In most transitions, next_obs is obs shifted by `n_step` frames.
  TransitionWriter(const DeltaCodec& codec, const StackFormat& format, std::size_t n_step);

  // `frames` holds, for each transition, the frames of its obs and then those of its next_obs.
  void write(const StoredFrame* frames, std::size_t count, std::uint8_t* obs, std::uint8_t* next_obs);

 private:
  void write_transition(const StoredFrame* frames, const StoredFrame* prefetched_frames, std::uint8_t* obs,
                        std::uint8_t* next_obs);
  void prefetch_parts(const StoredFrame* frames, std::size_t begin, std::size_t end) const;

  const DeltaCodec& codec_;
  const StackFormat& format_;
  std::size_t frame_bytes_;
  std::size_t stack_;
  std::size_t expected_overlap_;       // frames in both of a transition's stacks
  bool staged_;                        // whether stacks are assembled in scratch_
  ZeroedArray<std::uint8_t> scratch_;  // the distinct frames of one transition
};

}  // namespace dqn
