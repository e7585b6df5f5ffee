#include "sampling/sum_tree.hpp"

namespace dqn {

SumTree::SumTree(std::int64_t capacity)
    : capacity_(require_range<std::int64_t>("capacity", capacity, 1, kMaxCapacity)) {
  require_memory(capacity, kBytesPerLeaf);
  std::int64_t nodes = capacity;
  do {
    nodes = (nodes + kFanOut - 1) / kFanOut;
    levels_.emplace_back(nodes * kFanOut);
  } while (nodes > 1);
  levels_.emplace_back(1);
}

void SumTree::require_leaves(const std::vector<std::int64_t>& indices) const {
  for (const auto index : indices) require_range<std::int64_t>("indices", index, 0, capacity_ - 1);
}

void SumTree::set(const std::vector<std::int64_t>& indices, const std::vector<double>& values) {
  require_leaves(indices);
  for (const double value : values) require_range("values", value, 0.0, kMaxValue);
  for (std::size_t i = 0; i < indices.size(); ++i) put(indices[i], values[i]);
  refresh();
}

std::vector<double> SumTree::get(const std::vector<std::int64_t>& indices) const {
  require_leaves(indices);
  std::vector<double> values(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) values[i] = leaf(indices[i]);
  return values;
}

// Both traversals process the entire batch one level at a time, so that its cache misses overlap.

void SumTree::refresh() {
  for (std::size_t level = 1; level < levels_.size(); ++level) {
    std::size_t parents = 0;
    std::int64_t last_parent = -1;
    for (const std::int64_t node : dirty_nodes_) {
      const double* c = &levels_[level - 1][node * kFanOut];
      levels_[level][node] = ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]));
      dirty_nodes_[parents] = node / kFanOut;
      parents += node / kFanOut != last_parent;
      last_parent = node / kFanOut;
    }
    dirty_nodes_.resize(parents);
  }
  dirty_nodes_.clear();
}

std::vector<std::int64_t> SumTree::find(std::vector<double> prefix_sums) const {
  if (total() == 0) throw_invalid_argument("prefix_sums cannot be found: the tree's total is 0");
  for (const double x : prefix_sums) require_range("prefix_sums", x, 0.0, total());

  std::vector<std::int64_t> nodes(prefix_sums.size(), 0);
  for (std::size_t level = levels_.size() - 1; level-- > 0;) {
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const double* children = &levels_[level][nodes[i] * kFanOut];
      double before[kFanOut] = {0};
      std::int64_t child = 0;
      for (std::int64_t j = 1; j < kFanOut; ++j) {
        before[j] = before[j - 1] + children[j - 1];
        child += before[j] <= prefix_sums[i];
      }
      while (children[child] == 0) --child;  // x equals the node's total: use its last nonzero child
      prefix_sums[i] -= before[child];
      nodes[i] = nodes[i] * kFanOut + child;
      if (level > 0) prefetch(&levels_[level - 1][nodes[i] * kFanOut]);
    }
  }
  return nodes;
}

}  // namespace dqn
