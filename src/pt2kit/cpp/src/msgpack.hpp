// A reader of the part of MessagePack that plans use. It builds no tree, and allocates nothing.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "failures.hpp"

namespace pt2kit::detail {

class Reader {
 public:
  // A tag is a map of one entry, whose key says what its value is.
  enum class Type { nil, boolean, integer, real, text, bytes, array, tag };
  struct Token {
    Type type;
    int64_t number = 0;  // Or the bits of a real, or the length of an array.
    std::string_view text = {};
  };

  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  Token next() {
    const auto first = static_cast<uint8_t>(unsigned_of(1));
    if (first < 0x80 || first >= 0xe0) return {Type::integer, static_cast<int8_t>(first)};
    if (first == 0x81) return {Type::tag};
    if ((first & 0xf0) == 0x90) return array_of(first & 0x0f);
    if ((first & 0xe0) == 0xa0) return {Type::text, 0, take(first & 0x1f)};
    if (first == 0xc0) return {Type::nil};
    if (first == 0xc2 || first == 0xc3) return {Type::boolean, first & 1};
    if (first >= 0xc4 && first <= 0xc6) return {Type::bytes, 0, sized(first - 0xc4)};
    if (first >= 0xd9 && first <= 0xdb) return {Type::text, 0, sized(first - 0xd9)};
    if (first == 0xdc || first == 0xdd) return array_of(unsigned_of(2 << (first - 0xdc)));
    if (first == 0xcb) return {Type::real, static_cast<int64_t>(unsigned_of(8))};
    if (first < 0xcc || first > 0xd3) malformed();
    const int size = 1 << (first & 3), unused = 64 - 8 * size;
    const uint64_t bits = unsigned_of(size);
    if (first >= 0xd0) return {Type::integer, static_cast<int64_t>(bits << unused) >> unused};
    if (bits >> 63) malformed();
    return {Type::integer, static_cast<int64_t>(bits)};
  }

  bool boolean() { return expect(Type::boolean).number; }
  int64_t integer() { return expect(Type::integer).number; }
  double real() { return std::bit_cast<double>(expect(Type::real).number); }
  std::string_view text() { return expect(Type::text).text; }
  std::string_view bytes() { return expect(Type::bytes).text; }
  size_t array() { return expect(Type::array).number; }

  // A number from 0 to below `bound`.
  uint64_t index(uint64_t bound = INT64_MAX) {
    const auto number = static_cast<uint64_t>(integer());
    if (number >= bound) damaged("the plan refers to something that it does not have");
    return number;
  }

  // The start of an array with a fixed number of fields.
  void record(size_t fields) {
    if (array() != fields) malformed();
  }

  template <typename Read>
  auto list(const Read& read) {
    std::vector<decltype(read())> items;
    for (size_t count = array(); count; --count) items.push_back(read());
    return items;
  }

  void finish() const {
    if (!rest_.empty()) malformed();
  }

  [[noreturn]] static void malformed() { damaged("the plan is malformed"); }

 private:
  Token expect(Type type) {
    const Token token = next();
    if (token.type != type) malformed();
    return token;
  }

  std::string_view take(uint64_t size) {
    if (size > rest_.size()) malformed();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  uint64_t unsigned_of(size_t size) {
    uint64_t number = 0;
    for (const char byte : take(size)) number = number << 8 | static_cast<uint8_t>(byte);
    return number;
  }

  std::string_view sized(int width) { return take(unsigned_of(size_t{1} << width)); }

  Token array_of(uint64_t length) const {
    if (length > rest_.size()) malformed();  // Each item takes a byte at least.
    return {Type::array, static_cast<int64_t>(length)};
  }

  std::string_view rest_;
};

}  // namespace pt2kit::detail
