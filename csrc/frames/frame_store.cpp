#include "frames/frame_store.hpp"

#include <algorithm>

namespace dqn {
namespace {

// The page size is a multiple of the keyframe size, so incompressible frames waste none of it. A page is a small
// fraction of the store, because the oldest and the newest page are each partly unused.
std::size_t get_keyframes_per_page(std::size_t keyframe_bytes, std::int64_t capacity_steps) {
  const std::size_t per_megabyte = (std::size_t{1} << 20) / keyframe_bytes;
  return std::max<std::size_t>(4, std::min<std::size_t>(capacity_steps / 256, per_megabyte));
}

}  // namespace

FrameStore::FrameStore(const DeltaCodec& codec, std::int64_t capacity_steps)
    : capacity_steps_(capacity_steps),
      keyframe_bytes_(codec.frame_bytes() + codec.tail_bytes()),
      page_bytes_(keyframe_bytes_ * get_keyframes_per_page(keyframe_bytes_, capacity_steps)) {}

void FrameStore::reserve(std::size_t count) {
  if (bytes_remaining_ >= count * keyframe_bytes_) return;  // no delta is larger than a keyframe
  const std::size_t pages = (count * keyframe_bytes_ + page_bytes_ - 1) / page_bytes_;
  max_free_pages_ = std::max(max_free_pages_, pages);
  while (free_pages_.size() < pages) {
    free_pages_.push_back({std::unique_ptr<std::uint8_t[]>(new std::uint8_t[page_bytes_]), 0, 0});
  }
}

// Deltas grow as frames diverge from the keyframe. A group's size per frame is lowest when it ends at the first delta
// above its mean. The limit on group_bytes_ replaces an outlier keyframe, such as a screen flash, whose deltas are all
// large and never above the mean.
bool FrameStore::needs_keyframe(std::size_t delta_size) const {
  return delta_size > bytes_remaining_ || delta_size * group_frames_ >= group_bytes_ ||
         group_bytes_ + delta_size > 8 * keyframe_bytes_;
}

std::uint8_t* FrameStore::write(const std::uint8_t* bytes, std::size_t size) {
  Page& page = pages_.back();
  std::uint8_t* const start = page.bytes.get() + (page_bytes_ - bytes_remaining_);
  std::memcpy(start, bytes, size);
  bytes_remaining_ -= size;
  page.resident_bytes = std::max(page.resident_bytes, page_bytes_ - bytes_remaining_);
  group_bytes_ += size;
  return start;
}

StoredFrame FrameStore::append(DeltaCodec& codec, const std::uint8_t* frame, std::int64_t step) {
  while (pages_.size() > 1 && pages_.front().last_step <= step - capacity_steps_) {
    if (free_pages_.size() == max_free_pages_) free_pages_.pop_front();
    free_pages_.splice(free_pages_.end(), pages_, pages_.begin());
  }

  std::size_t delta_size = keyframe_ ? codec.encode(keyframe_, frame) : 0;
  const std::uint8_t* delta = codec.delta();
  if (needs_keyframe(delta_size)) {
    if (bytes_remaining_ < keyframe_bytes_) {
      pages_.splice(pages_.end(), free_pages_, free_pages_.begin());
      bytes_remaining_ = page_bytes_;
    }
    group_frames_ = group_bytes_ = 0;
    keyframe_ = write(frame, codec.frame_bytes());
    delta_size = codec.tail_bytes();
    delta = frame + codec.frame_bytes() - delta_size;
  }
  const auto offset = write(delta, delta_size) - keyframe_;
  ++group_frames_;
  pages_.back().last_step = step;
  return {keyframe_, static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(delta_size)};
}

std::size_t FrameStore::nbytes() const {
  std::size_t total = 0;
  for (const Page& page : pages_) total += page.resident_bytes;
  for (const Page& page : free_pages_) total += page.resident_bytes;
  return total;
}

}  // namespace dqn
