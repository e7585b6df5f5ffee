// A byte stream whose blocks are verified before they are parsed:
//
//   [size: uint32][payload: 1 byte to 1 MiB][CRC-32 of all payloads so far: uint32] ...
//
// Corruption is thrown as std::invalid_argument.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace dqn {

class BlockWriter {
 public:
  using Sink = std::function<void(const void* bytes, std::size_t size)>;
  explicit BlockWriter(Sink sink) : sink_(std::move(sink)) {}

  void write(const void* bytes, std::size_t size);
  template <typename T>
  void write(T value) {
    write(&value, sizeof(value));
  }
  void flush();  // call it once, after the last write

 private:
  Sink sink_;
  std::vector<std::uint8_t> block_;
  std::uint32_t crc_ = 0;
};

class BlockReader {
 public:
  using Source = std::function<std::size_t(void* bytes, std::size_t size)>;  // returns the bytes read
  BlockReader(Source source, std::uintmax_t size) : source_(std::move(source)), size_(size) {}

  std::uintmax_t size() const { return size_; }  // of the entire stream
  void read(void* bytes, std::size_t size);
  template <typename T>
  T read() {
    T value;
    read(&value, sizeof(value));
    return value;
  }
  void require_end();

 private:
  void read_block();

  Source source_;
  std::uintmax_t size_;
  std::vector<std::uint8_t> block_;
  std::size_t position_ = 0;
  std::uint32_t crc_ = 0;
};

}  // namespace dqn
