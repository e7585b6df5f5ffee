#include "serialization/block_stream.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "system/argument_checks.hpp"

namespace dqn {
namespace {

constexpr std::size_t kBlockBytes = std::size_t{1} << 20;

// zlib's CRC-32, eight bytes at a time. kCrcTables[k][b] is the effect of byte b with k bytes after it.
constexpr auto kCrcTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> result{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t value = byte;
    for (auto& table : result) {
      for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ (value & 1 ? 0xedb88320 : 0);
      table[byte] = value;
    }
  }
  return result;
}();

std::uint32_t extend_crc(std::uint32_t crc, const std::vector<std::uint8_t>& bytes) {
  crc = ~crc;
  std::size_t offset = 0;
  for (; offset + 8 <= bytes.size(); offset += 8) {
    std::uint64_t word;
    std::memcpy(&word, &bytes[offset], sizeof(word));
    word ^= crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= kCrcTables[7 - k][(word >> (8 * k)) & 0xff];
  }
  for (; offset < bytes.size(); ++offset) crc = (crc >> 8) ^ kCrcTables[0][(crc ^ bytes[offset]) & 0xff];
  return ~crc;
}

}  // namespace

void BlockWriter::write(const void* bytes, std::size_t size) {
  for (auto source = static_cast<const std::uint8_t*>(bytes); size > 0;) {
    if (block_.size() == kBlockBytes) flush();
    const std::size_t chunk_size = std::min(size, kBlockBytes - block_.size());
    block_.insert(block_.end(), source, source + chunk_size);
    source += chunk_size;
    size -= chunk_size;
  }
}

void BlockWriter::flush() {
  const auto size = static_cast<std::uint32_t>(block_.size());
  crc_ = extend_crc(crc_, block_);
  sink_(&size, sizeof(size));
  sink_(block_.data(), size);
  sink_(&crc_, sizeof(crc_));
  block_.clear();
}

void BlockReader::read(void* bytes, std::size_t size) {
  for (auto destination = static_cast<std::uint8_t*>(bytes); size > 0;) {
    if (position_ == block_.size()) read_block();
    const std::size_t chunk_size = std::min(size, block_.size() - position_);
    std::memcpy(destination, &block_[position_], chunk_size);
    position_ += chunk_size;
    destination += chunk_size;
    size -= chunk_size;
  }
}

void BlockReader::read_block() {
  const auto read_exactly = [&](void* bytes, std::size_t size) {
    if (source_(bytes, size) != size) throw_invalid_argument("unexpected end of file");
  };
  std::uint32_t size, stored_crc;
  read_exactly(&size, sizeof(size));
  if (size == 0 || size > kBlockBytes)
    throw_invalid_argument("invalid block size ", size, ": corrupt data or another file format");
  block_.resize(size);
  read_exactly(block_.data(), size);
  read_exactly(&stored_crc, sizeof(stored_crc));
  crc_ = extend_crc(crc_, block_);
  if (crc_ != stored_crc) throw_invalid_argument("CRC mismatch");
  position_ = 0;
}

void BlockReader::require_end() {
  std::uint8_t byte;
  if (position_ != block_.size() || source_(&byte, 1) != 0)
    throw_invalid_argument("unexpected data after the last block");
}

}  // namespace dqn
