// Software prefetch hints. They are no-ops on compilers without a prefetch intrinsic.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(_MSC_VER) && defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace dqn {

constexpr std::size_t kCacheLine = 64;

inline void prefetch([[maybe_unused]] const void* address) {
#if defined(__GNUC__)
  __builtin_prefetch(address);
  asm volatile("");  // otherwise GCC treats a function that only prefetches as pure, and removes its calls
#elif defined(_MSC_VER) && defined(_M_X64)
  _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0);
#endif
}

inline void prefetch(const std::uint8_t* start, std::size_t size) {
  for (std::size_t offset = 0; offset < size; offset += kCacheLine) prefetch(start + offset);
}

}  // namespace dqn
