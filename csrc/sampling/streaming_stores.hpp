// Non-temporal stores. They write a cache line without reading it from memory first, and evict nothing from the cache.
// x86-64 has them in its baseline instruction set. On other architectures these are ordinary stores.
#pragma once

#include <cstdint>
#include <cstring>

#include "sampling/interleave.hpp"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#define DQN_STREAMING_STORES
#endif

namespace dqn {

// Destination addresses and sizes must be multiples of this.
constexpr std::size_t kVectorBytes = 16;

#ifdef DQN_STREAMING_STORES

inline __m128i load_vector(const std::uint8_t* source) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
}

inline void stream_copy(const std::uint8_t* source, std::size_t size, std::uint8_t* destination) {
  for (std::size_t offset = 0; offset < size; offset += kVectorBytes) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(destination + offset), load_vector(source + offset));
  }
}

// Interleaves four frames of one-byte elements.
inline void stream_interleave_4(const std::uint8_t* source, std::size_t frame_bytes, std::uint8_t* destination) {
  auto* output = reinterpret_cast<__m128i*>(destination);
  for (const std::uint8_t* const end = source + frame_bytes; source != end; source += kVectorBytes) {
    const __m128i frame_0 = load_vector(source);
    const __m128i frame_1 = load_vector(source + frame_bytes);
    const __m128i frame_2 = load_vector(source + 2 * frame_bytes);
    const __m128i frame_3 = load_vector(source + 3 * frame_bytes);
    const __m128i low_01 = _mm_unpacklo_epi8(frame_0, frame_1);
    const __m128i low_23 = _mm_unpacklo_epi8(frame_2, frame_3);
    const __m128i high_01 = _mm_unpackhi_epi8(frame_0, frame_1);
    const __m128i high_23 = _mm_unpackhi_epi8(frame_2, frame_3);
    _mm_stream_si128(output++, _mm_unpacklo_epi16(low_01, low_23));
    _mm_stream_si128(output++, _mm_unpackhi_epi16(low_01, low_23));
    _mm_stream_si128(output++, _mm_unpacklo_epi16(high_01, high_23));
    _mm_stream_si128(output++, _mm_unpackhi_epi16(high_01, high_23));
  }
}

// Orders this thread's non-temporal stores before its later stores, such as the release of a lock.
inline void fence_streaming_stores() { _mm_sfence(); }

#else

inline void stream_copy(const std::uint8_t* source, std::size_t size, std::uint8_t* destination) {
  std::memcpy(destination, source, size);
}

inline void stream_interleave_4(const std::uint8_t* source, std::size_t frame_bytes, std::uint8_t* destination) {
  interleave(source, 4, frame_bytes, false, destination);
}

inline void fence_streaming_stores() {}

#endif

}  // namespace dqn
