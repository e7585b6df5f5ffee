// How stacks of decoded frames are copied to an output array.
#pragma once

#include <cstdint>
#include <cstring>

#include "replay/config.hpp"
#include "sampling/interleave.hpp"
#include "sampling/streaming_stores.hpp"

namespace dqn {

class StackFormat {
 public:
  // `streaming` requests non-temporal stores.
  StackFormat(const Config& config, std::size_t frame_bytes, bool channels_last, bool streaming)
      : stack_(config.stack),
        frame_bytes_(frame_bytes),
        is_float_(config.dtype == DType::kFloat32),
        channels_last_(channels_last),
        streaming_(streaming && frame_bytes % kVectorBytes == 0) {}

  std::size_t stack() const { return stack_; }
  std::size_t stack_bytes() const { return stack_ * frame_bytes_; }
  // Whether a stack must be decoded into scratch memory, and not directly into the output array.
  bool requires_copy() const { return channels_last_ || streaming_; }

  void copy_stack(const std::uint8_t* source, std::uint8_t* destination) const {
    const bool streaming = streaming_ && reinterpret_cast<std::uintptr_t>(destination) % kVectorBytes == 0;
    if (streaming && !channels_last_) return stream_copy(source, stack_bytes(), destination);
    if (streaming && stack_ == 4 && !is_float_) return stream_interleave_4(source, frame_bytes_, destination);
    if (channels_last_) return interleave(source, stack_, frame_bytes_, is_float_, destination);
    std::memcpy(destination, source, stack_bytes());
  }

  // Each thread calls this after its last copy_stack.
  void finish_copies() const {
    if (streaming_) fence_streaming_stores();
  }

 private:
  std::size_t stack_;
  std::size_t frame_bytes_;
  bool is_float_;
  bool channels_last_;
  bool streaming_;
};

}  // namespace dqn
