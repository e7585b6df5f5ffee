// The Python module dqn_replay. Its signatures are in dqn_replay-stubs/__init__.pyi.
// The bindings are headers, so that pybind11 is compiled only once.
#include "python/bind_adding.hpp"
#include "python/bind_config.hpp"
#include "python/bind_episodes.hpp"
#include "python/bind_memory.hpp"
#include "python/bind_sampling.hpp"
#include "python/bind_serialization.hpp"
#include "python/bind_sum_tree.hpp"

PYBIND11_MODULE(dqn_replay, module) {
  using namespace dqn::python;
  module.doc() = "A compressed frame replay buffer and a sum-tree. NumPy in, NumPy out.";
  py::class_<Replay> replay(module, "ReplayBuffer",
                            "A ring buffer of losslessly compressed frames that yields stacked n-step transitions.");
  bind_config(replay);
  bind_adding(replay);
  bind_sampling(module, replay);
  bind_episodes(module, replay);
  bind_memory(module, replay);
  bind_serialization(replay);
  bind_sum_tree(module);
}
