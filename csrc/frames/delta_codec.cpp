#include "frames/delta_codec.hpp"

#include <algorithm>

#include "frames/changed_words.hpp"

namespace dqn {

DeltaCodec::DeltaCodec(std::size_t frame_bytes)
    : frame_bytes_(frame_bytes),
      changed_((frame_bytes / kWordBytes + 63) / 64),
      delta_((frame_bytes / kWordBytes + 1) * kEntryBytes) {}

std::size_t DeltaCodec::encode(const std::uint8_t* keyframe, const std::uint8_t* frame) {
  // The comparison is a separate pass, so that mispredicted branches below do not stall its loads.
  const std::size_t words = frame_bytes_ / kWordBytes;
  for (std::size_t start = 0; start < words; start += 64) {
    const std::size_t count = std::min<std::size_t>(64, words - start);
    changed_[start / 64] = find_changed_words(keyframe + start * kWordBytes, frame + start * kWordBytes, count);
  }

  std::uint8_t* out = delta_.data();
  std::size_t position = 0;
  const auto write_entry = [&](std::size_t index) {
    out[0] = static_cast<std::uint8_t>(index - position);
    std::memcpy(out + 1, frame + index * kWordBytes, kWordBytes);
    out += kEntryBytes;
    position = index;
  };
  for (std::size_t start = 0; start < words; start += 64) {
    for (std::uint64_t bits = changed_[start / 64]; bits != 0; bits &= bits - 1) {
      const std::size_t index = start + find_lowest_set_bit(bits);
      while (index - position > kMaxGap) write_entry(position + kMaxGap);  // filler entry: an unchanged word
      write_entry(index);
    }
  }
  std::memcpy(out, frame + words * kWordBytes, tail_bytes());
  return static_cast<std::size_t>(out - delta_.data()) + tail_bytes();
}

void DeltaCodec::decode(const std::uint8_t* keyframe, const std::uint8_t* delta, std::size_t size,
                        std::uint8_t* frame) const {
  const std::size_t tail = tail_bytes();
  const std::uint8_t* const entries_end = delta + size - tail;
  std::memcpy(frame, keyframe, frame_bytes_ - tail);
  if (tail != 0) std::memcpy(frame + frame_bytes_ - tail, entries_end, tail);
  for (; delta != entries_end; delta += kEntryBytes) {
    frame += delta[0] * kWordBytes;
    std::memcpy(frame, delta + 1, kWordBytes);
  }
}

bool DeltaCodec::is_valid(const std::uint8_t* delta, std::size_t size) const {
  if (size % kEntryBytes != tail_bytes()) return false;
  std::size_t position = 0;
  for (std::size_t entry = 0; entry + kEntryBytes <= size; entry += kEntryBytes) {
    position += delta[entry];
    if (position >= frame_bytes_ / kWordBytes) return false;
  }
  return true;
}

}  // namespace dqn
