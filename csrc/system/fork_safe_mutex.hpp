// A mutex that fork() acquires first. Otherwise a child could inherit it locked by a thread that does not exist in the
// child, together with the data that this thread had partly modified.
#pragma once

#include <mutex>

namespace dqn {

class ForkSafeMutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace dqn
