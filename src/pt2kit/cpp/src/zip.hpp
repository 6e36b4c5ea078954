// A zip file of stored members. libtorch's own reader neither checks CRCs nor tells them.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "failures.hpp"

namespace pt2kit::detail {

uint32_t crc32(uint32_t crc, const char* data, size_t size);
// As hexadecimal digits.
std::string sha256(std::string_view bytes);

struct Member {
  std::string name;  // As its headers spell it.
  bool is_stored = false;
  uint32_t crc = 0;
  uint64_t size = 0;
  uint64_t header = 0;  // The offset of its local header.
  uint64_t limit = 0;   // Where the next header, or the index, begins.
  bool has_passed = false;
};

// One thread at a time may use it.
class ZipFile {
 public:
  ZipFile(const std::filesystem::path& path, const Options& options);
  ZipFile(std::string bytes, const Options& options);

  uint64_t size() const { return size_; }
  // By their normalised names, without folders and litter.
  std::map<std::string, Member>& members() { return members_; }
  Member& member(const std::string& name);

  std::string text(Member& member);
  // A range of a member as a tensor of bytes, which is mapped if the options and the file allow.
  at::Tensor bytes(Member& member, uint64_t offset, uint64_t size);

 private:
  void check_digest(const std::string& given);
  void read_index(const Limits& limits);
  void add_members(std::string_view index, uint64_t count, uint64_t end);
  uint64_t start_of(const Member& member);
  void read_checked(Member& member, uint64_t start, char* out);
  void read(uint64_t offset, uint64_t size, char* out);
  std::string read(uint64_t offset, uint64_t size);

  bool verifies_;
  uint64_t size_ = 0;
  std::ifstream stream_;
  std::shared_ptr<at::DataPtr> mapping_;  // Or the private copy of a pinned file.
  std::set<uint64_t> mapped_;             // The offsets that a tensor has taken.
  std::string bytes_;
  char* image_ = nullptr;  // The whole file, if it is mapped or in memory.
  std::map<std::string, Member> members_;
};

}  // namespace pt2kit::detail
