#include "system/thread_pool.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "system/platform.hpp"

namespace dqn {
namespace {

struct Job {
  const std::function<void()>& work;
  std::atomic<std::size_t> active_threads = 0;
  std::exception_ptr error = nullptr;
};

// Workers usually finish sooner than a sleeping caller would wake, so the caller spins briefly first. Idle workers do
// not spin, which is slower when every core is busy.
void spin_until_finished(const Job& job, std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(40);
  while (std::chrono::steady_clock::now() < deadline) {
    if (job.active_threads == 0 && lock.try_lock()) return;
  }
  lock.lock();
}

class ThreadPool {
 public:
  void run(std::size_t worker_count, const std::function<void()>& work) {
    Job job{work};
    std::unique_lock<std::mutex> lock(mutex_);
    start_workers(worker_count);
    queue_.insert(queue_.end(), worker_count, &job);
    execute(job, lock, worker_count);
    queue_.erase(std::remove(queue_.begin(), queue_.end(), &job), queue_.end());
    spin_until_finished(job, lock);
    job_finished_.wait(lock, [&] { return job.active_threads == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  void start_workers(std::size_t worker_count) {
    try {
      for (; worker_count_ < worker_count; ++worker_count_) std::thread([this] { run_worker(); }).detach();
    } catch (const std::system_error&) {  // the process is at its thread limit, and fewer threads do the same work
    }
  }

  void run_worker() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (true) {
      job_queued_.wait(lock, [&] { return !queue_.empty(); });
      Job& job = *queue_.front();
      queue_.pop_front();
      execute(job, lock, 0);
      if (job.active_threads == 0) job_finished_.notify_all();
    }
  }

  // Releases `lock` for the duration of the work, so that the `wake_count` workers do not block on it.
  void execute(Job& job, std::unique_lock<std::mutex>& lock, std::size_t wake_count) {
    ++job.active_threads;
    lock.unlock();
    for (std::size_t i = 0; i < wake_count; ++i) job_queued_.notify_one();
    std::exception_ptr error;
    try {
      job.work();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    --job.active_threads;
    if (error) job.error = error;
  }

  std::mutex mutex_;
  std::condition_variable job_queued_;
  std::condition_variable job_finished_;
  std::deque<Job*> queue_;  // one entry for each worker that a job requests
  std::size_t worker_count_ = 0;
};

// A pool is never destroyed, because its workers run until the process exits. A forked child has none of its
// parent's threads, so it gets a new pool.
ThreadPool* pool = [] {
  register_fork_handlers(nullptr, nullptr, [] { pool = new ThreadPool; });
  return new ThreadPool;
}();

}  // namespace

void run_on_threads(std::size_t thread_count, const std::function<void()>& work) {
  if (thread_count <= 1) return work();
  pool->run(thread_count - 1, work);
}

}  // namespace dqn
