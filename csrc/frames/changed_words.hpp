// The inner loop of the frame codec: which 8-byte words differ between two ranges of at most 64 words.
// The build targets the baseline instruction set; AVX2 is used if the CPU supports it at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(_MSC_VER)
#include <intrin.h>
#elif defined(__x86_64__)
#include <immintrin.h>
#define DQN_AVX2_DISPATCH
#endif

namespace dqn {

#ifdef DQN_AVX2_DISPATCH
__attribute__((target("avx2"))) inline std::uint64_t find_changed_words_avx2(const std::uint8_t* a,
                                                                             const std::uint8_t* b) {
  std::uint64_t equal = 0;
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const __m256i same = _mm256_cmpeq_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(a) + i),
                                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(b) + i));
    equal |= static_cast<std::uint64_t>(_mm256_movemask_pd(_mm256_castsi256_pd(same))) << (4 * i);
  }
  return ~equal;
}
#endif

// Bit i is set if word i differs.
inline std::uint64_t find_changed_words(const std::uint8_t* a, const std::uint8_t* b, std::size_t count) {
#ifdef DQN_AVX2_DISPATCH
  if (count == 64 && __builtin_cpu_supports("avx2")) return find_changed_words_avx2(a, b);
#endif
  std::uint64_t changed = 0;
  for (std::size_t i = count; i-- > 0;) changed = 2 * changed + (std::memcmp(a + 8 * i, b + 8 * i, 8) != 0);
  return changed;
}

inline std::size_t find_lowest_set_bit(std::uint64_t bits) {
#ifdef _MSC_VER
  unsigned long index;
  _BitScanForward64(&index, bits);
  return index;
#else
  return static_cast<std::size_t>(__builtin_ctzll(bits));
#endif
}

}  // namespace dqn
