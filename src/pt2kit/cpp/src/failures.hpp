// The wording of refusals.
#pragma once

#include <c10/util/StringUtil.h>
#include <pt2kit/options.hpp>

#include <string>
#include <string_view>

namespace pt2kit::detail {

using Kind = Error::Kind;

// Archive text made fit for a message: without control characters, and cut if it is long.
inline std::string printable(std::string_view text) {
  constexpr size_t width = 400;
  std::string shown(text.substr(0, width));
  for (char& c : shown) c = static_cast<unsigned char>(c) < ' ' || c == '\x7f' ? '?' : c;
  return text.size() > width ? shown + "..." : shown;
}

inline std::string quote(std::string_view text) { return "'" + printable(text) + "'"; }

template <typename... Parts>
[[noreturn]] void fail(Kind kind, const Parts&... parts) {
  throw Error(kind, c10::str(parts...));
}

template <typename... Parts>
[[noreturn]] void damaged(const Parts&... parts) {
  fail(Kind::damaged, parts..., ". Restore the file from a good copy, or save it again.");
}

inline void enforce(const char* limit, uint64_t allowed, uint64_t amount, std::string_view what) {
  if (amount > allowed) {
    fail(Kind::limit, what, ": ", amount, " is past the limit ", limit, "=", allowed,
         ". If the file is sound, raise it in Options::limits.");
  }
}

// Runs `action`, and puts the result of `place` before the message of any refusal.
template <typename Place, typename Action>
decltype(auto) naming(const Place& place, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(error.kind(), place(), ": ", error.what());
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    fail(Kind::unsupported, place(), ": ", printable(error.msg()));
  }
}

}  // namespace pt2kit::detail
