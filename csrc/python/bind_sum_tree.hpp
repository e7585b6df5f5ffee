// The class SumTree.
#pragma once

#include <memory>
#include <numeric>
#include <vector>

#include "python/object_state.hpp"

namespace dqn::python {

inline std::vector<std::int64_t> get_leaf_indices(const SumTree& tree) {
  std::vector<std::int64_t> indices(tree.capacity());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

inline py::object get_leaf_values(Tree& tree) {
  return to_array(tree.with_lock([](auto& core) { return core.get(get_leaf_indices(core)); }));
}

inline std::unique_ptr<Tree> restore_tree(Object leaves) {
  const auto values = arg::parse_vector<double>("the pickled leaves", leaves);
  SumTree tree(values.size());
  tree.set(get_leaf_indices(tree), values);
  return std::make_unique<Tree>(std::move(tree));
}

inline void bind_sum_tree(py::module_& module) {
  py::class_<Tree> tree(module, "SumTree", "Non-negative leaves, all 0 at first, with a fast search by prefix sum.");
  tree.def(py::init([](Object capacity) {
             return std::make_unique<Tree>(SumTree(arg::parse_integer("capacity", capacity)));
           }),
           "capacity"_a);
  tree.def(
      "set",
      [](Tree& self, Object indices, Object values) {
        const auto leaves = arg::parse_vector<std::int64_t>("indices", indices);
        const auto leaf_values = arg::parse_vector<double>("values", values, leaves.size());
        self.with_lock([&](auto& core) { core.set(leaves, leaf_values); });
      },
      "indices"_a, "values"_a, "Set leaves. Of duplicate indices the last wins.");
  tree.def(
      "get",
      [](Tree& self, Object indices) {
        const auto leaves = arg::parse_vector<std::int64_t>("indices", indices);
        return to_array(self.with_lock([&](auto& core) { return core.get(leaves); }));
      },
      "indices"_a, "The values of these leaves.");
  tree.def(
      "find",
      [](Tree& self, Object prefix_sums) {
        auto targets = arg::parse_vector<double>("prefix_sums", prefix_sums);
        return to_array(self.with_lock([&](auto& core) { return core.find(std::move(targets)); }));
      },
      "prefix_sums"_a,
      "For each x in [0, total], the first leaf whose cumulative sum exceeds x; never one of value 0.");
  tree.def_property_readonly("total",
                             [](Tree& self) { return self.with_lock([](auto& core) { return core.total(); }); });
  tree.def_property_readonly("capacity", [](const Tree& self) { return self.unlocked_view().capacity(); });
  define_pickling(tree, get_leaf_values, restore_tree);
}

}  // namespace dqn::python
