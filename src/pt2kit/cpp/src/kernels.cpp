// Compiles the kernels once for each instruction set. Pragmas choose it and flags do not, so that
// no inline function of the standard library is compiled for a CPU that the user may lack.
#include "kernels/kernels.hpp"

#if defined(__clang__) || __GNUC__ >= 12
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define PT2KIT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define PT2KIT_BEGIN_TARGET(features) \
  PT2KIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PT2KIT_END_TARGET PT2KIT_PRAGMA(clang attribute pop)
#else
#define PT2KIT_BEGIN_TARGET(features) \
  PT2KIT_PRAGMA(GCC push_options) PT2KIT_PRAGMA(GCC target(features))
#define PT2KIT_END_TARGET PT2KIT_PRAGMA(GCC pop_options)
#endif

namespace pt2kit::kernels {
namespace {

namespace portable {
constexpr Size lanes = 4;
#ifdef __aarch64__
constexpr Size registers = 32;
#else
constexpr Size registers = 16;
#endif
#include "kernels/form.hpp"
}  // namespace portable

#ifdef __x86_64__
PT2KIT_BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr Size lanes = 8;
constexpr Size registers = 16;
#define PT2KIT_AVX2
#include "kernels/form.hpp"
#undef PT2KIT_AVX2
}  // namespace avx2
PT2KIT_END_TARGET

PT2KIT_BEGIN_TARGET("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma")
namespace avx512 {
constexpr Size lanes = 16;
constexpr Size registers = 32;
#define PT2KIT_AVX512
#include "kernels/form.hpp"
#undef PT2KIT_AVX512
}  // namespace avx512
PT2KIT_END_TARGET
#endif

}  // namespace

const Form* form_for([[maybe_unused]] InstructionSet most) {
#ifdef __x86_64__
  if (most == InstructionSet::avx512) return &avx512::form;
  if (most == InstructionSet::avx2) return &avx2::form;
#endif
  return &portable::form;
}

}  // namespace pt2kit::kernels
#else
const pt2kit::kernels::Form* pt2kit::kernels::form_for(InstructionSet) { return nullptr; }
#endif
