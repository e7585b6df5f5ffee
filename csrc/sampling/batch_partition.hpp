// Divides a batch into groups of consecutive entries, which any number of threads take in turn.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

namespace dqn {

class BatchPartition {
 public:
  struct Group {
    std::size_t begin;
    std::size_t end;
  };

  // `total_bytes` is the size of the batch's observations.
  BatchPartition(std::size_t batch_size, std::size_t total_bytes, std::size_t max_threads)
      : batch_size_(batch_size),
        thread_count_(std::min({max_threads, total_bytes / kMinBytesPerThread, batch_size})),
        should_stream_(total_bytes >= kMinStreamingBytes || thread_count_ > 1),
        group_size_(std::clamp<std::size_t>(
            thread_count_ > 1 ? batch_size / (thread_count_ * kGroupsPerThread) : batch_size, 1, kMaxGroupSize)) {}

  std::size_t thread_count() const { return thread_count_; }
  std::size_t group_size() const { return group_size_; }
  // Whether to use non-temporal stores: the output exceeds a core's cache, or several cores write it.
  bool should_stream() const { return should_stream_; }

  // Returns false if every group has been taken. Thread-safe.
  bool take_group(Group& group) {
    group.begin = next_index_.fetch_add(group_size_);
    group.end = std::min(group.begin + group_size_, batch_size_);
    return group.begin < batch_size_;
  }

 private:
  static constexpr std::size_t kMinStreamingBytes = 4 << 20;
  static constexpr std::size_t kMinBytesPerThread = 256 << 10;  // takes longer to write than a worker takes to wake
  static constexpr std::size_t kGroupsPerThread = 8;            // so that the threads finish at about the same time
  static constexpr std::size_t kMaxGroupSize = 32;              // so that a group's prefetches stay in the cache

  std::size_t batch_size_;
  std::size_t thread_count_;
  bool should_stream_;
  std::size_t group_size_;
  std::atomic<std::size_t> next_index_ = 0;
};

}  // namespace dqn
