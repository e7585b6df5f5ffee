// A sum-tree with eight children per node, so that a node's children fill one cache line
// and a million leaves are seven levels deep.
//
//   level 2 (root)                     [36]
//   level 1           [28                |  8  0 0 0 0 0 0]
//   level 0 (leaves)  [0 1 2 3 4 5 6 7]  [8 0 0 0 0 0 0 0]
//
// Node i of a level is the sum of nodes 8i to 8i+7 of the level below. It is always recomputed
// from them, never adjusted by a difference, so rounding errors do not accumulate.
#pragma once

#include <cstdint>
#include <vector>

#include "system/prefetch.hpp"
#include "system/zeroed_array.hpp"

namespace dqn {

class SumTree {
 public:
  static constexpr std::int64_t kMaxCapacity = std::int64_t{1} << 40;
  static constexpr double kMaxValue = 1e290;  // a full tree of these still has a finite total
  static constexpr double kBytesPerLeaf = sizeof(double) * 8.0 / 7.0;

  explicit SumTree(std::int64_t capacity);

  std::int64_t capacity() const { return capacity_; }
  double total() const { return levels_.back()[0]; }

  // These validate the entire batch before they modify the tree. O(log capacity) per item.
  void set(const std::vector<std::int64_t>& indices, const std::vector<double>& values);
  std::vector<double> get(const std::vector<std::int64_t>& indices) const;
  // For each x, the first leaf whose cumulative sum exceeds x, and never a leaf of value 0.
  std::vector<std::int64_t> find(std::vector<double> prefix_sums) const;

  // Unchecked access for the replay buffer: put any number of leaves, then refresh the sums once.
  double leaf(std::int64_t index) const { return levels_[0][index]; }
  void put(std::int64_t index, double value) {
    levels_[0][index] = value;
    if (dirty_nodes_.empty() || dirty_nodes_.back() != index / kFanOut) dirty_nodes_.push_back(index / kFanOut);
  }
  void refresh();
  // Prefetches a leaf and its parent. The levels above them are small enough to stay in the cache.
  void prefetch_path(std::int64_t index) const {
    prefetch(&levels_[0][index]);
    prefetch(&levels_[1][index / kFanOut]);
  }

 private:
  static constexpr std::int64_t kFanOut = 8;

  void require_leaves(const std::vector<std::int64_t>& indices) const;

  std::int64_t capacity_;
  std::vector<ZeroedArray<double>> levels_;  // leaves first
  std::vector<std::int64_t> dirty_nodes_;    // nodes of level 1 whose leaves have changed
};

}  // namespace dqn
