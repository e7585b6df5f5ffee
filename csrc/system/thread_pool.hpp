// The process's worker threads. They start on first use and block on a condition variable while idle.
#pragma once

#include <cstddef>
#include <functional>

namespace dqn {

// Calls `work` on the calling thread and on up to `thread_count - 1` workers, and returns when every call has returned.
// A worker that has not started when the caller's own call returns is skipped, so `work` must take its tasks from a
// shared counter. An exception from any of the calls is rethrown.
void run_on_threads(std::size_t thread_count, const std::function<void()>& work);

}  // namespace dqn
