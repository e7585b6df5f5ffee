// Allocates the arrays for sampled stacks. The system allocator tends to return blocks this large to the
// kernel, and faulting them in again takes longer than filling them. So the memory of arrays that
// Python has freed is reused. Every call requires the GIL.
#pragma once

#include <pybind11/numpy.h>

#include <cmath>
#include <memory>
#include <vector>

#include "replay/config.hpp"
#include "system/argument_checks.hpp"
#include "system/platform.hpp"

namespace dqn {

class ArrayPool {
 public:
  pybind11::array make_array(const pybind11::dtype& dtype, const Shape& shape) {
    const pybind11::ssize_t bytes = count_bytes(dtype, shape);
    while (!free_blocks_->empty() && free_blocks_->back().size() != bytes) free_blocks_->pop_back();
    auto lease =
        std::make_unique<Lease>(Lease{free_blocks_->empty() ? Block(bytes) : free_blocks_->back(), free_blocks_});
    if (!free_blocks_->empty()) free_blocks_->pop_back();

    void* const memory = lease->block.mutable_data();
    const pybind11::capsule owner(lease.get(), [](void* pointer) {
      const std::unique_ptr<Lease> expired(static_cast<Lease*>(pointer));
      const auto free_blocks = expired->free_blocks.lock();
      if (free_blocks && free_blocks->size() < kMaxFreeBlocks) free_blocks->push_back(expired->block);
    });
    lease.release();
    return pybind11::array(dtype, shape, memory, owner);
  }

 private:
  using Block = pybind11::array_t<std::uint8_t>;
  struct Lease {
    Block block;
    std::weak_ptr<std::vector<Block>> free_blocks;
  };
  static constexpr std::size_t kMaxFreeBlocks = 2;  // one batch's obs and next_obs

  static pybind11::ssize_t count_bytes(const pybind11::dtype& dtype, const Shape& shape) {
    static const double physical_bytes = get_physical_memory_bytes();
    auto bytes = static_cast<double>(dtype.itemsize());  // the product can exceed 64 bits
    for (const std::int64_t length : shape) bytes *= static_cast<double>(length);
    if (bytes > physical_bytes) {
      throw_invalid_argument("obs for a batch of ", shape[0], " requires ", std::ceil(bytes / 1e9),
                             " GB, which exceeds physical memory");
    }
    return static_cast<pybind11::ssize_t>(bytes);
  }

  std::shared_ptr<std::vector<Block>> free_blocks_ = std::make_shared<std::vector<Block>>();
};

}  // namespace dqn
