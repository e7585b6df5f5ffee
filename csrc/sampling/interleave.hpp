// Transposes a stack of frames, (stack, items), to (items, stack). That is the channels-last layout
// of fast convolutions, and it costs far less here, while the frames are in cache, than in PyTorch.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace dqn {

template <std::size_t kItemBytes, typename Count>
void interleave_items(const std::uint8_t* __restrict source, Count stack, std::size_t frame_bytes,
                      std::uint8_t* __restrict destination) {
  for (std::size_t offset = 0; offset < frame_bytes; offset += kItemBytes) {
    for (std::size_t frame = 0; frame < stack; ++frame) {
      for (std::size_t byte = 0; byte < kItemBytes; ++byte) {
        destination[offset * stack + frame * kItemBytes + byte] = source[frame * frame_bytes + offset + byte];
      }
    }
  }
}

inline void interleave(const std::uint8_t* source, std::size_t stack, std::size_t frame_bytes, bool is_float,
                       std::uint8_t* destination) {
  if (is_float) return interleave_items<sizeof(float)>(source, stack, frame_bytes, destination);
  // A constant count lets the compiler use vector shuffles.
  if (stack == 4)
    return interleave_items<1>(source, std::integral_constant<std::size_t, 4>(), frame_bytes, destination);
  if (stack == 3)
    return interleave_items<1>(source, std::integral_constant<std::size_t, 3>(), frame_bytes, destination);
  interleave_items<1>(source, stack, frame_bytes, destination);
}

}  // namespace dqn
