// One env's frames, oldest first, in pages of equal size:
//
//   page: [keyframe][delta][delta][delta][keyframe][delta][delta]...
//
// A delta refers to the preceding keyframe in its own page. So a frame decodes in one pass, and a page
// is reused once its last frame is evicted, which keeps memory constant as the ring buffer wraps.
#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "frames/delta_codec.hpp"

namespace dqn {

struct StoredFrame {
  const std::uint8_t* keyframe;  // null for a frame of zeros, which is not stored
  std::uint32_t delta_offset;    // from the keyframe
  std::uint32_t delta_size;

  const std::uint8_t* delta() const { return keyframe + delta_offset; }
  bool operator==(const StoredFrame& other) const {
    return keyframe == other.keyframe && delta_offset == other.delta_offset && delta_size == other.delta_size;
  }
  void decode(const DeltaCodec& codec, std::uint8_t* frame) const {
    if (keyframe) return codec.decode(keyframe, delta(), delta_size, frame);
    std::memset(frame, 0, codec.frame_bytes());
  }
};

class FrameStore {
 public:
  FrameStore(const DeltaCodec& codec, std::int64_t capacity_steps);

  // Allocates the memory for the next `count` appends, so that they cannot fail.
  void reserve(std::size_t count);
  // Stores a frame of step `step`, and releases the frames of the steps up to step - capacity_steps.
  StoredFrame append(DeltaCodec& codec, const std::uint8_t* frame, std::int64_t step);

  std::size_t nbytes() const;

 private:
  struct Page {
    std::unique_ptr<std::uint8_t[]> bytes;
    std::size_t resident_bytes;
    std::int64_t last_step;
  };

  bool needs_keyframe(std::size_t delta_size) const;
  std::uint8_t* write(const std::uint8_t* bytes, std::size_t size);

  std::int64_t capacity_steps_;
  std::size_t keyframe_bytes_;  // a keyframe with its own delta, which is only a tail
  std::size_t page_bytes_;
  std::list<Page> pages_;
  std::list<Page> free_pages_;
  std::size_t max_free_pages_ = 1;   // the most pages that one reserve has allocated
  std::size_t bytes_remaining_ = 0;  // in the last page

  // The current keyframe, and the count and total size of the frames encoded against it.
  const std::uint8_t* keyframe_ = nullptr;
  std::size_t group_frames_ = 0;
  std::size_t group_bytes_ = 0;
};

}  // namespace dqn
