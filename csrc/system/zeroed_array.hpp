// Large arrays whose pages become resident only when written.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#include "system/argument_checks.hpp"
#include "system/platform.hpp"
#include "system/prefetch.hpp"

namespace dqn {

// With overcommit, an oversized allocation succeeds and the process is killed later, so check its size first.
inline void require_memory(std::int64_t capacity, double bytes_per_item) {
  const double required_bytes = static_cast<double>(capacity) * bytes_per_item;
  const double physical_bytes = get_physical_memory_bytes();
  if (required_bytes > physical_bytes) {
    throw_invalid_argument("capacity ", capacity, " requires at least ",
                           static_cast<std::int64_t>(required_bytes / 1e9), " GB, and this machine has ",
                           static_cast<std::int64_t>(physical_bytes / 1e9), " GB");
  }
}

// Zero-filled, and aligned to a cache line.
template <typename T>
class ZeroedArray {
 public:
  explicit ZeroedArray(std::size_t count) : block_(std::calloc(count * sizeof(T) + kCacheLine, 1)) {
    if (!block_) throw std::bad_alloc();
    void* start = block_.get();
    std::size_t allocated_bytes = count * sizeof(T) + kCacheLine;
    items_ = static_cast<T*>(std::align(kCacheLine, count * sizeof(T), start, allocated_bytes));
  }

  T& operator[](std::size_t index) { return items_[index]; }
  const T& operator[](std::size_t index) const { return items_[index]; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };

  std::unique_ptr<void, Free> block_;
  T* items_;
};

}  // namespace dqn
