// The lossless frame codec. A delta transforms a keyframe into another frame of the same size:
//
//   [gap: 1 byte | word: 8 bytes] ... [tail]
//
// Each entry advances `gap` words from the previous entry (initially from word 0) and replaces that word.
// The tail is the frame's last (size % 8) bytes, after its last complete word.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace dqn {

class DeltaCodec {
 public:
  explicit DeltaCodec(std::size_t frame_bytes);

  std::size_t frame_bytes() const { return frame_bytes_; }
  std::size_t tail_bytes() const { return frame_bytes_ % kWordBytes; }

  // Returns the delta's size. Its bytes are at delta() until the next call.
  std::size_t encode(const std::uint8_t* keyframe, const std::uint8_t* frame);
  const std::uint8_t* delta() const { return delta_.data(); }

  void decode(const std::uint8_t* keyframe, const std::uint8_t* delta, std::size_t size, std::uint8_t* frame) const;

  // Whether decode would stay inside the frame; for deltas read from a file.
  bool is_valid(const std::uint8_t* delta, std::size_t size) const;

 private:
  static constexpr std::size_t kWordBytes = 8;
  static constexpr std::size_t kEntryBytes = 1 + kWordBytes;
  static constexpr std::size_t kMaxGap = 255;

  std::size_t frame_bytes_;
  std::vector<std::uint64_t> changed_;  // one bit per word
  std::vector<std::uint8_t> delta_;
};

}  // namespace dqn
