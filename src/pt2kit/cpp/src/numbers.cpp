// Python's arithmetic on bools, ints and floats. What Python would refuse, or would need more than
// 64 bits for, is an error.
#include <c10/util/safe_numerics.h>

#include <cmath>
#include <compare>
#include <cstdio>
#include <cstdlib>

#include "code.hpp"

namespace pt2kit::detail {
namespace {

constexpr double past_int64 = 0x1p63;

bool is_whole(const IValue& value) { return value.isInt() || value.isBool(); }
bool are_whole(Args args) { return is_whole(args[0]) && is_whole(args[1]); }
bool is_number(const IValue& value) { return is_whole(value) || value.isDouble(); }

int64_t whole(const IValue& value) {
  TORCH_CHECK_TYPE(is_whole(value), "expected an int, but got ", value.tagKind());
  return value.isInt() ? value.toInt() : value.toBool();
}

double real(const IValue& value) {
  return value.isDouble() ? value.toDouble() : static_cast<double>(whole(value));
}

void must_fit(bool fits) { TORCH_CHECK(fits, "an integer does not fit in 64 bits"); }
void must_divide(double divisor) { TORCH_CHECK(divisor != 0, "division by zero"); }

int64_t plus(int64_t a, int64_t b) {
  must_fit(b < 0 ? a >= INT64_MIN - b : a <= INT64_MAX - b);
  return a + b;
}

int64_t minus(int64_t a, int64_t b) {
  must_fit(b < 0 ? a <= INT64_MAX + b : a >= INT64_MIN + b);
  return a - b;
}

int64_t times(int64_t a, int64_t b) {
  int64_t product = 0;
  must_fit(!c10::mul_overflows(a, b, &product));
  return product;
}

int64_t integer(double number) {
  must_fit(number >= -past_int64 && number < past_int64);
  return static_cast<int64_t>(number);
}

// A C function returns NaN or infinity where Python raises.
double in_domain(double result, double a, double b = 0) {
  TORCH_CHECK_VALUE(std::isfinite(result) || !std::isfinite(a) || !std::isfinite(b),
                    "math domain or range error");
  return result;
}

template <int64_t (*on_ints)(int64_t, int64_t), typename OnReals>
IValue arithmetic(Args a, Bodies) {
  if (are_whole(a)) return on_ints(whole(a[0]), whole(a[1]));
  return OnReals()(real(a[0]), real(a[1]));
}

IValue true_divide(Args a, Bodies) {
  const auto is_exact = [](const IValue& n) { return integer(real(n)) == whole(n); };
  TORCH_CHECK(!are_whole(a) || (is_exact(a[0]) && is_exact(a[1])),
              "an integer is too large to be divided exactly");
  must_divide(real(a[1]));
  return real(a[0]) / real(a[1]);
}

// The quotient rounds down, so the remainder has the sign of the divisor.
std::pair<IValue, IValue> divide(Args args) {
  must_divide(real(args[1]));
  if (are_whole(args)) {
    const int64_t a = whole(args[0]), b = whole(args[1]);
    if (b == -1) return {minus(0, a), int64_t{0}};
    const bool is_off = a % b != 0 && (a < 0) != (b < 0);
    return {a / b - is_off, a % b + (is_off ? b : 0)};
  }
  const double a = real(args[0]), b = real(args[1]), rest = std::fmod(a, b);
  const bool is_off = rest != 0 && (rest < 0) != (b < 0);
  const double near = (a - rest) / b - is_off, below = std::floor(near);
  return {near == 0 ? std::copysign(0.0, a / b) : below + (near - below > 0.5),
          rest == 0 ? std::copysign(0.0, b) : rest + (is_off ? b : 0)};
}

IValue modulo(Args a, Bodies) {  // The quotient by -1 may not fit, and is not needed.
  return are_whole(a) && whole(a[1]) == -1 ? IValue(int64_t{0}) : divide(a).second;
}

int64_t whole_power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent; exponent >>= 1) {
    if (exponent & 1) result = times(result, base);
    if (exponent > 1) base = times(base, base);
  }
  return result;
}

IValue power(Args a, Bodies) {
  if (are_whole(a) && whole(a[1]) >= 0) return whole_power(whole(a[0]), whole(a[1]));
  return in_domain(std::pow(real(a[0]), real(a[1])), real(a[0]), real(a[1]));
}

int64_t shift_count(const IValue& value) {
  TORCH_CHECK_VALUE(whole(value) >= 0, "negative shift count");
  return std::min<int64_t>(whole(value), 64);
}

IValue shift_left(Args a, Bodies) {
  int64_t result = whole(a[0]);
  for (int64_t count = shift_count(a[1]); count; --count) result = times(result, 2);
  return result;
}

template <typename Operation>
IValue bitwise(Args a, Bodies) {
  const int64_t bits = Operation()(whole(a[0]), whole(a[1]));
  return a[0].isBool() && a[1].isBool() ? IValue(bits != 0) : IValue(bits);
}

// Exact also between an int and a float, of which neither can hold all of the other.
std::partial_ordering compare(const IValue& a, const IValue& b) {
  if (is_whole(a) && is_whole(b)) return whole(a) <=> whole(b);
  if (real(a) != real(b) || is_whole(a) == is_whole(b)) return real(a) <=> real(b);
  if (!is_whole(a)) return 0 <=> compare(b, a);
  return real(b) >= past_int64 ? std::partial_ordering::less : whole(a) <=> integer(real(b));
}

bool equal(const IValue& a, const IValue& b) {
  if (is_number(a) && is_number(b)) return compare(a, b) == 0;
  return !a.isTensor() && !b.isTensor() && a == b;
}

// With `promotes`, as torch.sym_max does: one float among the arguments makes a float.
template <int sign, bool promotes>
IValue extreme(Args args, Bodies) {
  IValue best = args[0];
  bool has_float = false;
  for (const IValue& one : args) {
    if (sign > 0 ? compare(one, best) > 0 : compare(one, best) < 0) best = one;
    has_float |= one.isDouble();
  }
  return promotes && has_float ? IValue(real(best)) : best;
}

template <double (*rounding)(double)>
IValue rounded(Args a, Bodies) {
  return is_whole(a[0]) ? whole(a[0]) : integer(rounding(real(a[0])));
}

double to_even(double number) { return number - std::remainder(number, 1.0); }

IValue round_to_digits(Args a, Bodies) {
  const int64_t digits = whole(a[1]);
  TORCH_CHECK_VALUE(digits >= 0, "round takes no negative number of digits here");
  if (is_whole(a[0])) return whole(a[0]);
  // Python too rounds the exact decimal value, which scaling by ten would not.
  char text[700];
  std::snprintf(text, sizeof text, "%.*f", static_cast<int>(std::min<int64_t>(digits, 350)),
                real(a[0]));
  return std::strtod(text, nullptr);
}

template <double (*function)(double)>
IValue math(Args a, Bodies) {
  const double number = real(a[0]), result = function(number);
  TORCH_CHECK_VALUE(!std::isnan(result) || std::isnan(number), "math domain error");
  return in_domain(result, number);
}

IValue negate(Args a, Bodies) {
  return is_whole(a[0]) ? IValue(minus(0, whole(a[0]))) : IValue(-real(a[0]));
}

IValue absolute(Args a, Bodies) {
  if (!is_whole(a[0])) return std::fabs(real(a[0]));
  return whole(a[0]) < 0 ? minus(0, whole(a[0])) : whole(a[0]);
}

// From sizes and then as many strides: whether they cover a block of memory once.
IValue is_dense(Args args, Bodies) {
  const size_t rank = args.size() / 2;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t at = 0; at < rank; ++at) axes.emplace_back(whole(args[rank + at]), whole(args[at]));
  std::sort(axes.begin(), axes.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : axes) {
    if (size != 1 && stride != expected) return int64_t{rank == 1 && size == 0};
    expected = times(expected, size);
  }
  return int64_t{1};
}

const Builtin number_table[] = {
    {"add", 2, 2, arithmetic<plus, std::plus<>>},
    {"sub", 2, 2, arithmetic<minus, std::minus<>>},
    {"mul", 2, 2, arithmetic<times, std::multiplies<>>},
    {"truediv", 2, 2, true_divide},
    {"floordiv", 2, 2, PT2KIT_IS(divide(a).first)},
    {"mod", 2, 2, modulo},
    {"pow", 2, 2, power},
    {"neg", 1, 1, negate},
    {"pos", 1, 1, PT2KIT_IS(is_whole(a[0]) ? IValue(whole(a[0])) : IValue(real(a[0])))},
    {"abs", 1, 1, absolute},
    {"and", 2, 2, bitwise<std::bit_and<>>},
    {"or", 2, 2, bitwise<std::bit_or<>>},
    {"xor", 2, 2, bitwise<std::bit_xor<>>},
    {"invert", 1, 1, PT2KIT_IS(~whole(a[0]))},
    {"lshift", 2, 2, shift_left},
    {"rshift", 2, 2, PT2KIT_IS(whole(a[0]) >> std::min<int64_t>(shift_count(a[1]), 63))},
    {"eq", 2, 2, PT2KIT_IS(equal(a[0], a[1]))},
    {"ne", 2, 2, PT2KIT_IS(!equal(a[0], a[1]))},
    {"lt", 2, 2, PT2KIT_IS(compare(a[0], a[1]) < 0)},
    {"le", 2, 2, PT2KIT_IS(compare(a[0], a[1]) <= 0)},
    {"gt", 2, 2, PT2KIT_IS(compare(a[0], a[1]) > 0)},
    {"ge", 2, 2, PT2KIT_IS(compare(a[0], a[1]) >= 0)},
    {"not", 1, 1, PT2KIT_IS(!truth_of(a[0]))},
    {"ite", 3, 3, PT2KIT_IS(truth_of(a[0]) ? a[1] : a[2])},
    {"max", 2, Builtin::any, extreme<1, false>},
    {"min", 2, Builtin::any, extreme<-1, false>},
    {"sym_max", 2, 2, extreme<1, true>},
    {"sym_min", 2, 2, extreme<-1, true>},
    {"float", 1, 1, PT2KIT_IS(real(a[0]))},
    {"trunc", 1, 1, rounded<::trunc>},
    {"floor", 1, 1, rounded<::floor>},
    {"ceil", 1, 1, rounded<::ceil>},
    {"round", 1, 1, rounded<to_even>},
    {"round_to_digits", 2, 2, round_to_digits},
    {"isnan", 1, 1, PT2KIT_IS(std::isnan(real(a[0])))},
    {"isinf", 1, 1, PT2KIT_IS(std::isinf(real(a[0])))},
    {"is_int", 1, 1, PT2KIT_IS(is_whole(a[0]))},
    {"is_dense", 0, Builtin::any, is_dense},
    {"sqrt", 1, 1, math<::sqrt>},
    {"exp", 1, 1, math<::exp>},
    {"log", 1, 1, math<::log>},
    {"log2", 1, 1, math<::log2>},
    {"sin", 1, 1, math<::sin>},
    {"cos", 1, 1, math<::cos>},
    {"tan", 1, 1, math<::tan>},
    {"sinh", 1, 1, math<::sinh>},
    {"cosh", 1, 1, math<::cosh>},
    {"tanh", 1, 1, math<::tanh>},
    {"asin", 1, 1, math<::asin>},
    {"acos", 1, 1, math<::acos>},
    {"atan", 1, 1, math<::atan>},
};

}  // namespace

c10::ArrayRef<Builtin> number_builtins() { return number_table; }

bool truth_of(const IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : real(value) != 0;
}

}  // namespace pt2kit::detail
