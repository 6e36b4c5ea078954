// Text as UTF-8.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <filesystem>
#include <string>

namespace pt2kit::detail {

inline std::string utf8_of(char32_t code) {
  if (code < 0x80) return std::string(1, code);
  std::string bytes(code < 0x800 ? 2 : code < 0x10000 ? 3 : 4, '\0');
  for (size_t at = bytes.size(); --at; code >>= 6) bytes[at] = 0x80 | (code & 0x3f);
  bytes[0] = 0xff00 >> bytes.size() | code;
  return bytes;
}

inline bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const int ones = std::countl_one<uint8_t>(text[0]);
    const std::string_view bytes = text.substr(0, std::max(ones, 1));
    char32_t code = bytes[0] & 0x7f >> ones;
    for (const char byte : bytes.substr(1)) code = code << 6 | (byte & 0x3f);
    if (code > 0x10ffff || (code >= 0xd800 && code < 0xe000) || utf8_of(code) != bytes)
      return false;
    text.remove_prefix(bytes.size());
  }
  return true;
}

inline std::string lowercase(std::string text) {
  for (char& c : text) c += c >= 'A' && c <= 'Z' ? 'a' - 'A' : 0;
  return text;
}

inline std::string label_of(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

}  // namespace pt2kit::detail
