#include "serialization/save_and_load.hpp"

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "system/platform.hpp"

namespace dqn {
namespace {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

}  // namespace

void save_file(const ReplayBuffer& replay, const std::filesystem::path& path) {
  const std::filesystem::path partial_path = std::filesystem::path(path) += ".partial";
  File file(open_file(partial_path, true));
  require_success(file != nullptr);
  try {
    BlockWriter writer(
        [&](const void* bytes, std::size_t size) { require_success(std::fwrite(bytes, 1, size, file.get()) == size); });
    replay.save(writer);
    require_success(flush_to_disk(file.get()));
    require_success(std::fclose(file.release()) == 0);
    std::filesystem::rename(partial_path, path);
  } catch (...) {
    file.reset();
    std::error_code ignored;
    std::filesystem::remove(partial_path, ignored);
    throw;
  }
}

ReplayBuffer load_file(const std::filesystem::path& path) {
  const File file(open_file(path, false));
  require_success(file != nullptr);
  const auto source = [&](void* bytes, std::size_t size) {
    const std::size_t bytes_read = std::fread(bytes, 1, size, file.get());
    require_success(!std::ferror(file.get()));
    return bytes_read;
  };
  BlockReader reader(source, std::filesystem::file_size(path));
  return ReplayBuffer::load(reader);
}

std::string to_bytes(const ReplayBuffer& replay) {
  std::string result;
  result.reserve(replay.nbytes());
  BlockWriter writer(
      [&](const void* bytes, std::size_t size) { result.append(static_cast<const char*>(bytes), size); });
  replay.save(writer);
  return result;
}

ReplayBuffer from_bytes(std::string_view bytes) {
  const auto source = [&](void* destination, std::size_t size) {
    const std::size_t bytes_read = bytes.copy(static_cast<char*>(destination), size);
    bytes.remove_prefix(bytes_read);
    return bytes_read;
  };
  BlockReader reader(source, bytes.size());
  return ReplayBuffer::load(reader);
}

}  // namespace dqn
