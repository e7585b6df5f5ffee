#include "sampling/transition_writer.hpp"

#include <algorithm>

#include "system/prefetch.hpp"

namespace dqn {
namespace {

// Stacks up to this size are assembled in the L1 cache and then copied. Larger ones would be evicted from it.
constexpr std::size_t kMaxStagedBytes = 32 * 1024;
// Per frame. The hardware prefetcher continues a longer read.
constexpr std::size_t kMaxPrefetchBytes = 1024;

}  // namespace

TransitionWriter::TransitionWriter(const DeltaCodec& codec, const StackFormat& format, std::size_t n_step)
    : codec_(codec),
      format_(format),
      frame_bytes_(codec.frame_bytes()),
      stack_(format.stack()),
      expected_overlap_(stack_ - std::min(stack_, n_step)),
      staged_(format.requires_copy() || (expected_overlap_ > 0 && format.stack_bytes() <= kMaxStagedBytes)),
      scratch_(staged_ ? 2 * format.stack_bytes() : 0) {}

void TransitionWriter::write(const StoredFrame* frames, std::size_t count, std::uint8_t* obs, std::uint8_t* next_obs) {
  // Prefetching both ends of every frame first overlaps their TLB misses.
  for (const StoredFrame* frame = frames; frame != frames + count * 2 * stack_; ++frame) {
    if (!frame->keyframe) continue;
    prefetch(frame->keyframe);
    prefetch(frame->keyframe + frame_bytes_ / 2);
    prefetch(frame->keyframe + frame_bytes_ - 1);
    prefetch(frame->delta());
  }
  const std::size_t stack_bytes = format_.stack_bytes();
  for (std::size_t index = 0; index < count; ++index, frames += 2 * stack_) {
    const StoredFrame* const prefetched_frames =
        index + 1 < count && frame_bytes_ > kCacheLine ? frames + 2 * stack_ : nullptr;
    write_transition(frames, prefetched_frames, obs + index * stack_bytes, next_obs + index * stack_bytes);
  }
}

void TransitionWriter::write_transition(const StoredFrame* frames, const StoredFrame* prefetched_frames,
                                        std::uint8_t* obs, std::uint8_t* next_obs) {
  const StoredFrame* const next_frames = frames + stack_;
  const bool has_expected_overlap = std::equal(next_frames - expected_overlap_, next_frames, next_frames);
  const std::size_t overlap = has_expected_overlap ? expected_overlap_ : 0;
  std::uint8_t* const staged_obs = staged_ ? &scratch_[0] : obs;
  std::uint8_t* const staged_next_obs = staged_ ? staged_obs + (stack_ - overlap) * frame_bytes_ : next_obs;

  for (std::size_t i = 0; i < stack_; ++i) {
    prefetch_parts(prefetched_frames, i, i + 1);
    frames[i].decode(codec_, staged_obs + i * frame_bytes_);
  }
  for (std::size_t i = overlap; i < stack_; ++i) {
    prefetch_parts(prefetched_frames, stack_ + i, stack_ + i + 1);
    next_frames[i].decode(codec_, staged_next_obs + i * frame_bytes_);
  }
  prefetch_parts(prefetched_frames, stack_, stack_ + overlap / 2);
  if (staged_) format_.copy_stack(staged_obs, obs);
  prefetch_parts(prefetched_frames, stack_ + overlap / 2, stack_ + overlap);
  if (staged_) return format_.copy_stack(staged_next_obs, next_obs);
  std::memcpy(next_obs, obs + (stack_ - overlap) * frame_bytes_, overlap * frame_bytes_);
}

// A transition's frames usually share one keyframe. Part i is frame i's delta and an equal fraction of its keyframe:
// prefetching the entire keyframe at once would stall the CPU.
void TransitionWriter::prefetch_parts(const StoredFrame* frames, std::size_t begin, std::size_t end) const {
  if (!frames) return;
  const std::size_t part_bytes = std::min(frame_bytes_ / (2 * stack_), kMaxPrefetchBytes);
  for (std::size_t i = begin; i < end; ++i) {
    if (!frames[i].keyframe) continue;
    if (i < stack_ || i >= stack_ + expected_overlap_) prefetch(frames[i].delta(), frames[i].delta_size);
    prefetch(frames[i].keyframe + i * part_bytes, part_bytes);
  }
}

}  // namespace dqn
