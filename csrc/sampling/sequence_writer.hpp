// Decodes consecutive stacks into an output array. The frames that a stack shares with the previous one are not decoded
// again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "frames/frame_store.hpp"
#include "sampling/stack_format.hpp"
#include "system/zeroed_array.hpp"

namespace dqn {

class SequenceWriter {
 public:
  SequenceWriter(const DeltaCodec& codec, const StackFormat& format)
      : codec_(codec),
        format_(format),
        scratch_(format.requires_copy() ? 2 * format.stack_bytes() : 0),
        previous_frames_(format.stack()) {}

  void write(const std::vector<StoredFrame>& frames, std::uint8_t* destination) {
    const std::size_t frame_bytes = codec_.frame_bytes();
    const bool is_shifted = window_ && std::equal(frames.begin(), frames.end() - 1, previous_frames_.begin() + 1);
    const std::size_t overlap = is_shifted ? frames.size() - 1 : 0;

    // In scratch_, the window advances over the shared frames, and they move only when it wraps around.
    std::uint8_t* window = format_.requires_copy() ? &scratch_[0] : destination;
    if (overlap > 0 && format_.requires_copy() && window_ < &scratch_[format_.stack_bytes()]) {
      window = window_ + frame_bytes;
    } else if (overlap > 0) {
      std::memcpy(window, window_ + frame_bytes, overlap * frame_bytes);
    }
    for (std::size_t i = overlap; i < frames.size(); ++i) frames[i].decode(codec_, window + i * frame_bytes);
    if (format_.requires_copy()) format_.copy_stack(window, destination);
    window_ = window;
    std::copy(frames.begin(), frames.end(), previous_frames_.begin());
  }

 private:
  const DeltaCodec& codec_;
  const StackFormat& format_;
  ZeroedArray<std::uint8_t> scratch_;
  std::vector<StoredFrame> previous_frames_;
  std::uint8_t* window_ = nullptr;  // the decoded previous_frames_
};

}  // namespace dqn
