// Saving and loading a ReplayBuffer, in the format that docs/replay.md specifies.
//
// A file stores the added steps, not the buffer's index. Loading adds them again, so a file
// cannot produce a state that add could not, and the format is independent of the layout in memory.
#include <algorithm>
#include <array>
#include <utility>

#include "replay/replay_buffer.hpp"

namespace dqn {
namespace {

using Magic = std::array<char, 8>;
constexpr Magic kMagic = {'D', 'Q', 'N', 'R', 'E', 'P', 'L', 'Y'};
constexpr std::int64_t kFormatVersion = 2;
constexpr std::int64_t kMaxStep = std::int64_t{1} << 46;  // so that no id overflows

// ---- Configuration

void write_shape(BlockWriter& file, const Shape& shape) {
  file.write(static_cast<std::int64_t>(shape.size()));
  for (const std::int64_t length : shape) file.write(length);
}

std::int64_t read_count(BlockReader& file, const char* name, std::int64_t maximum) {
  return require_range<std::int64_t>(name, file.read<std::int64_t>(), 0, maximum);
}

Shape read_shape(BlockReader& file) {
  Shape shape(read_count(file, "shape rank", Config::kMaxDimensions));
  for (std::int64_t& length : shape) length = file.read<std::int64_t>();
  return shape;
}

void write_config(BlockWriter& file, const Config& config) {
  for (const std::int64_t count : {config.capacity, config.stack, config.num_envs, config.n_step}) file.write(count);
  file.write(config.gamma);
  file.write(config.alpha);
  file.write(config.dtype);
  file.write(config.action_dtype);
  for (const Shape* shape : {&config.frame_shape, &config.action_shape, &config.reward_shape}) {
    write_shape(file, *shape);
  }
  file.write(static_cast<std::int64_t>(config.extras.size()));
  for (const Extra& extra : config.extras) {
    file.write(static_cast<std::int64_t>(extra.name.size()));
    file.write(extra.name.data(), extra.name.size());
    file.write(extra.dtype);
    write_shape(file, extra.shape);
  }
}

Config read_config(BlockReader& file, std::int64_t version) {
  Config config;
  for (std::int64_t* count : {&config.capacity, &config.stack, &config.num_envs, &config.n_step}) {
    *count = file.read<std::int64_t>();
  }
  config.gamma = file.read<double>();
  config.alpha = file.read<double>();
  config.dtype = file.read<DType>();
  config.action_dtype = file.read<DType>();
  for (Shape* shape : {&config.frame_shape, &config.action_shape, &config.reward_shape}) *shape = read_shape(file);
  if (version == 1) return config;
  config.extras.resize(read_count(file, "extras count", Config::kMaxExtras));
  for (Extra& extra : config.extras) {
    extra.name.resize(read_count(file, "extras name length", Extra::kMaxNameLength));
    file.read(extra.name.data(), extra.name.size());
    extra.dtype = file.read<DType>();
    extra.shape = read_shape(file);
  }
  return config;
}

// ---- One env's frames. Each is preceded by a byte with these two flags, whose other bits are the slot's flags.

constexpr std::uint8_t kNewKeyframe = 4;
constexpr std::uint8_t kZeros = 64;

class FrameWriter {
 public:
  FrameWriter(BlockWriter& file, std::size_t frame_bytes) : file_(file), frame_bytes_(frame_bytes) {}

  void write(const StoredFrame& frame, std::uint8_t flags) {
    const std::uint8_t kind = !frame.keyframe ? kZeros : frame.keyframe != keyframe_ ? kNewKeyframe : 0;
    file_.write(static_cast<std::uint8_t>(flags | kind));
    if (kind == kZeros) return;
    if (kind == kNewKeyframe) file_.write(frame.keyframe, frame_bytes_);
    file_.write(frame.delta_size);
    file_.write(frame.delta(), frame.delta_size);
    keyframe_ = frame.keyframe;
  }

  void write(const std::vector<StoredFrame>& stack, std::uint8_t flags) {
    for (const StoredFrame& frame : stack) write(frame, std::exchange(flags, 0));
  }

 private:
  BlockWriter& file_;
  std::size_t frame_bytes_;
  const std::uint8_t* keyframe_ = nullptr;
};

class FrameReader {
 public:
  FrameReader(BlockReader& file, const DeltaCodec& codec) : file_(file), codec_(codec) {}

  // Reads `count` frames, the first of which has the flags `first_byte`. `frames` grows only as data is read.
  void read(std::uint8_t first_byte, std::int64_t count, std::vector<std::uint8_t>& frames) {
    const std::size_t frame_bytes = codec_.frame_bytes();
    for (std::int64_t i = 0; i < count; ++i) {
      const std::uint8_t kind = i == 0 ? first_byte : file_.read<std::uint8_t>();
      if (frames.size() < (i + 1) * frame_bytes) frames.resize((i + 1) * frame_bytes);
      read_frame(kind, &frames[i * frame_bytes]);
    }
  }

 private:
  void read_frame(std::uint8_t kind, std::uint8_t* frame) {
    if (kind & kZeros) return StoredFrame{}.decode(codec_, frame);
    if (kind & kNewKeyframe) {
      keyframe_.resize(codec_.frame_bytes());
      file_.read(keyframe_.data(), keyframe_.size());
    }
    if (keyframe_.empty()) throw_invalid_argument("delta without a keyframe");
    const auto size = require_range<std::size_t>("delta size", file_.read<std::uint32_t>(), 0, 2 * keyframe_.size());
    if (delta_.size() <= size) delta_.resize(size + 1);
    file_.read(delta_.data(), size);
    if (!codec_.is_valid(delta_.data(), size)) throw_invalid_argument("delta exceeds the frame size");
    codec_.decode(keyframe_.data(), delta_.data(), size, frame);
  }

  BlockReader& file_;
  const DeltaCodec& codec_;
  std::vector<std::uint8_t> keyframe_;
  std::vector<std::uint8_t> delta_;
};

}  // namespace

// ---- The buffer

void ReplayBuffer::save(BlockWriter& file) const {
  file.write(kMagic);
  file.write(kFormatVersion);
  write_config(file, config_);
  file.write(random_state_);
  file.write(oldest_step_);
  file.write(next_step_);
  file.write(max_priority_);

  const std::int64_t envs = config_.num_envs;
  std::vector<FrameWriter> writers(envs, FrameWriter(file, frame_bytes_));
  for (std::int64_t step = oldest_step_; step < next_step_; ++step) {
    const std::int64_t base = get_step_slot(step);
    file.write(&actions_[base * action_bytes_], envs * action_bytes_);
    file.write(&rewards_[base * reward_count_], envs * reward_count_ * sizeof(float));
    file.write(&extras_[base * extras_bytes_], envs * extras_bytes_);
    for (std::int64_t e = 0; e < envs; ++e) {
      const Slot& slot = slots_[base + e];
      if (slot.flags & kFullStack) {
        writers[e].write(full_stacks_.at(base + e), slot.flags);
      } else {
        writers[e].write(slot.frame, slot.flags);
      }
    }
    for (std::int64_t e = 0; e < envs; ++e) {
      if (!(slots_[base + e].flags & kResetStack)) continue;
      const ResetStack& reset_stack = reset_stacks_.at(base + e);
      writers[e].write(reset_stack.stack, 0);
      file.write(reset_stack.extras.data(), extras_bytes_);
    }
  }
  for (std::int64_t id = oldest_id(); id < next_id(); ++id) file.write(priorities_.leaf(id % capacity_));
  file.flush();
}

ReplayBuffer ReplayBuffer::load(BlockReader& file) {
  if (file.read<Magic>() != kMagic) throw_invalid_argument("invalid magic number");
  const auto version = file.read<std::int64_t>();
  if (version < 1 || version > kFormatVersion) {
    throw_invalid_argument("unsupported format version ", version, ": this release reads versions 1 to ",
                           kFormatVersion);
  }
  Config config = read_config(file, version);
  ReplayBuffer replay(std::move(config), file.read<std::uint64_t>());
  const auto oldest = read_count(file, "oldest step", kMaxStep);
  const auto next = require_range("next step", file.read<std::int64_t>(), oldest, oldest + replay.capacity_steps_);
  const double max_priority = require_range("maximum priority", file.read<double>(), 1.0, SumTree::kMaxValue);
  replay.oldest_step_ = replay.next_step_ = oldest;
  if (next > oldest) replay.load_steps(file, next - oldest);

  for (std::int64_t id = replay.oldest_id(); id < replay.next_id(); ++id) {
    const std::int64_t slot = id % replay.capacity_;
    const double maximum = replay.slots_[slot].window == 0 ? 0 : max_priority;
    replay.priorities_.put(slot, require_range("priority", file.read<double>(), 0.0, maximum));
  }
  replay.priorities_.refresh();
  replay.max_priority_ = max_priority;
  file.require_end();
  return replay;
}

void ReplayBuffer::load_steps(BlockReader& file, std::int64_t count) {
  const std::size_t envs = envs_.size();
  if (envs * (frame_bytes_ + action_bytes_ + reward_count_ + extras_bytes_) > file.size())
    throw_invalid_argument("unexpected end of file");
  std::vector<FrameReader> readers(envs, FrameReader(file, codec_));
  std::vector<std::vector<std::uint8_t>> frames(envs);
  std::vector<std::uint8_t> bytes(envs);
  std::vector<std::uint8_t> actions(envs * action_bytes_);
  std::vector<float> rewards(envs * reward_count_);
  std::vector<std::uint8_t> extras(envs * extras_bytes_);
  const auto read_frames = [&](std::size_t env, std::uint8_t first_byte, bool is_full_stack) {
    if (is_full_stack && static_cast<double>(envs) * stack_bytes() > get_physical_memory_bytes()) {
      throw_invalid_argument("the stacks of one step exceed physical memory");
    }
    readers[env].read(first_byte, is_full_stack ? config_.stack : 1, frames[env]);
    return frames[env].data();
  };

  for (std::int64_t step = 0; step < count; ++step) {
    file.read(actions.data(), actions.size());
    file.read(rewards.data(), rewards.size() * sizeof(float));
    file.read(extras.data(), extras.size());
    for (std::size_t e = 0; e < envs; ++e) {
      bytes[e] = file.read<std::uint8_t>();
      const std::uint8_t flags = bytes[e] & kFirst ? kFirst : bytes[e] & (kTerminated | kTruncated | kFullStack);
      entries_[e] = {read_frames(e, bytes[e], flags & kFullStack), extras.data() + e * extras_bytes_, flags};
      require_finite_frames("frames", e, entries_[e].frames, flags & kFullStack ? config_.stack : 1);
      if (flags & kFirst) continue;
      if (next_step_ == 0) throw_invalid_argument("step 0 does not start an episode in every env");
      require_finite_action_and_reward(e, actions.data(), rewards.data());
    }
    append(actions.data(), rewards.data());
    for (std::size_t e = 0; e < envs; ++e) {
      if (!(bytes[e] & kResetStack)) continue;
      const std::uint8_t* const stack = read_frames(e, file.read<std::uint8_t>(), true);
      require_finite_frames("frames", e, stack, config_.stack);
      file.read(extras.data(), extras_bytes_);
      start_episode(e, stack, config_.stack, extras.data());
    }
  }
}

}  // namespace dqn
