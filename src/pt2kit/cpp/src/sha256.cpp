// SHA-256 (FIPS 180-4), with the processor's own instructions on x86-64.
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(PT2KIT_PORTABLE_SHA256)
#include <cpuid.h>
#include <immintrin.h>
#define PT2KIT_SHA_INSTRUCTIONS
#endif

namespace pt2kit::detail {
namespace {

using Hash = std::array<uint32_t, 8>;

// The first 32 bits of the fraction of a root of each of the first primes.
template <size_t count>
std::array<uint32_t, count> root_fractions(double degree) {
  std::array<uint32_t, count> fractions;
  for (size_t number = 2, found = 0; found < count; ++number) {
    size_t divisor = 2;
    while (number % divisor) ++divisor;
    if (divisor < number) continue;
    fractions[found++] = static_cast<uint64_t>(std::ldexp(std::pow(number, 1 / degree), 32));
  }
  return fractions;
}

#ifdef PT2KIT_SHA_INSTRUCTIONS
__attribute__((target("sha,ssse3"))) void add_with_instructions(Hash& hash, std::string_view blocks,
                                                                const uint32_t* constants) {
  const __m128i big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
  __m128i abef = _mm_set_epi32(hash[0], hash[1], hash[4], hash[5]);
  __m128i cdgh = _mm_set_epi32(hash[2], hash[3], hash[6], hash[7]);
  for (; !blocks.empty(); blocks.remove_prefix(64)) {
    const __m128i old_abef = abef, old_cdgh = cdgh;
    __m128i words[16];
#pragma GCC unroll 16
    for (int at = 0; at < 16; ++at) {
      if (at < 4) {
        const auto* from = reinterpret_cast<const __m128i*>(blocks.data() + 16 * at);
        words[at] = _mm_shuffle_epi8(_mm_loadu_si128(from), big_endian);
      } else {
        const __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(words[at - 4], words[at - 3]),
                                          _mm_alignr_epi8(words[at - 1], words[at - 2], 4));
        words[at] = _mm_sha256msg2_epu32(sum, words[at - 1]);
      }
      const auto* added = reinterpret_cast<const __m128i*>(constants + 4 * at);
      const __m128i message = _mm_add_epi32(words[at], _mm_loadu_si128(added));
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, message);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(message, 8));
    }
    abef = _mm_add_epi32(abef, old_abef);
    cdgh = _mm_add_epi32(cdgh, old_cdgh);
  }
  const auto first = (__v4su)abef, second = (__v4su)cdgh;
  hash = {first[3], first[2], second[3], second[2], first[1], first[0], second[1], second[0]};
}
#endif

void add_blocks(Hash& hash, std::string_view blocks) {
  static const auto constants = root_fractions<64>(3);
#ifdef PT2KIT_SHA_INSTRUCTIONS
  if (unsigned a, b, c, d; __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA) {
    return add_with_instructions(hash, blocks, constants.data());
  }
#endif
  using std::rotr;
  for (; !blocks.empty(); blocks.remove_prefix(64)) {
    uint32_t words[64] = {};
    for (int at = 0; at < 64; ++at) words[at / 4] = words[at / 4] << 8 | uint8_t(blocks[at]);
    for (int at = 16; at < 64; ++at) {
      const uint32_t x = words[at - 15], y = words[at - 2];
      words[at] = words[at - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[at - 7] +
                  (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
    }
    Hash working = hash;
    for (int at = 0; at < 64; ++at) {
      const auto [a, b, c, d, e, f, g, h] = working;
      const uint32_t t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                          constants[at] + words[at];
      const uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      working = {t1 + t2, a, b, c, d + t1, e, f, g};
    }
    for (int at = 0; at < 8; ++at) hash[at] += working[at];
  }
}

}  // namespace

std::string sha256(std::string_view bytes) {
  Hash hash = root_fractions<8>(2);
  const size_t whole = bytes.size() / 64 * 64;
  add_blocks(hash, bytes.substr(0, whole));
  std::string last = std::string(bytes.substr(whole)) + '\x80';
  last.resize(last.size() <= 56 ? 56 : 120);
  for (int shift = 56; shift >= 0; shift -= 8) last += char(uint64_t{8} * bytes.size() >> shift);
  add_blocks(hash, last);
  std::string digits;
  for (const uint32_t word : hash) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15];
  }
  return digits;
}

}  // namespace pt2kit::detail
