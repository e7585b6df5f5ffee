#include "system/fork_safe_mutex.hpp"

#include <unordered_set>

#include "system/platform.hpp"

namespace dqn {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<ForkSafeMutex*> members;
};

void lock_all();
void unlock_all();

// Never destroyed, because a member can outlive the static destructors.
Registry& registry = *[] {
  register_fork_handlers(lock_all, unlock_all, unlock_all);
  return new Registry;
}();

void lock_all() {
  registry.mutex.lock();
  for (ForkSafeMutex* const member : registry.members) member->lock();
}

void unlock_all() {
  for (ForkSafeMutex* const member : registry.members) member->unlock();
  registry.mutex.unlock();
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  registry.members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard<std::mutex> lock(registry.mutex);
  registry.members.erase(this);
}

}  // namespace dqn
