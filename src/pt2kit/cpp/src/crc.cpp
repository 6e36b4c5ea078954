// CRC-32, at about the speed of memory where the processor can help.
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define PT2KIT_CARRYLESS
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace pt2kit::detail {
namespace {

// CRCs are polynomials over GF(2), with x**0 in the top bit.
constexpr uint32_t times_x(uint32_t polynomial, int power) {
  while (power--) polynomial = polynomial >> 1 ^ (polynomial & 1 ? 0xedb88320 : 0);
  return polynomial;
}

uint32_t by_words(uint32_t state, const char* data, size_t size) {
  // What a byte adds to the state when `row` more bytes follow it.
  static const auto table = [] {
    std::array<std::array<uint32_t, 256>, 8> made{};
    for (int row = 0; row < 8; ++row) {
      for (int byte = 0; byte < 256; ++byte) made[row][byte] = times_x(byte, 8 * (row + 1));
    }
    return made;
  }();
  for (uint64_t word = 0; size >= 8; data += 8, size -= 8) {
    std::memcpy(&word, data, 8);
#ifdef __ARM_FEATURE_CRC32
    state = __crc32d(state, word);
#else
    word ^= state;
    state = 0;
    for (int at = 0; at < 8; ++at) state ^= table[7 - at][word >> 8 * at & 0xff];
#endif
  }
  for (; size; ++data, --size) state = state >> 8 ^ table[0][(state ^ *data) & 0xff];
  return state;
}

#ifdef PT2KIT_CARRYLESS
constexpr size_t block = 64;

// Each block is multiplied on to the place of the next and added to it, until one is left.
__attribute__((target("pclmul"))) uint32_t by_blocks(uint32_t state, const char* data,
                                                     size_t size) {
  constexpr auto factor = [](int power) { return int64_t{times_x(1u << 31, power)} << 1; };
  constexpr int64_t high = factor(8 * block - 32), low = factor(8 * block + 32);
  const __m128i factors = _mm_set_epi64x(high, low);
  __m128i lanes[4], next[4];
  std::memcpy(lanes, data, block);
  lanes[0] ^= _mm_cvtsi32_si128(static_cast<int>(state));
  size_t done = block;
  for (; size - done >= block; done += block) {
    std::memcpy(next, data + done, block);
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) {
      lanes[at] = _mm_clmulepi64_si128(lanes[at], factors, 0x00) ^
                  _mm_clmulepi64_si128(lanes[at], factors, 0x11) ^ next[at];
    }
  }
  char last[block];
  std::memcpy(last, lanes, block);
  return by_words(by_words(0, last, block), data + done, size - done);
}
#endif

}  // namespace

uint32_t crc32(uint32_t crc, const char* data, size_t size) {
#ifdef PT2KIT_CARRYLESS
  if (size >= block && __builtin_cpu_supports("pclmul")) return ~by_blocks(~crc, data, size);
#endif
  return ~by_words(~crc, data, size);
}

}  // namespace pt2kit::detail
