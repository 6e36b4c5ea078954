// The operator libraries that an archive carries. objects/libraries.py has the same rules.
#include <ATen/DynamicLibrary.h>
#include <torch/csrc/api/include/torch/version.h>

#include <algorithm>
#include <cstdlib>

#include "contents.hpp"
#include "text.hpp"

#ifndef _WIN32
#include <unistd.h>
#endif

namespace pt2kit::detail {
namespace {

std::string this_platform() {
#if defined(_WIN32)
  const char* system = "win32";
#elif defined(__APPLE__)
  const char* system = "darwin";
#else
  const char* system = "linux";
#endif
#if defined(__x86_64__) || defined(_M_X64)
  const char* processor = "x86_64";
#elif defined(__aarch64__) || defined(_M_ARM64)
  const char* processor = "aarch64";
#else
  const char* processor = "unknown";
#endif
  return c10::str(system, "-", processor, "-torch", TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR);
}

// From a folder of our own, under a name that the archive has not chosen.
void load_library(const std::string& name, const std::string& bytes) {
  std::error_code failure;
  std::string folder = (std::filesystem::temp_directory_path(failure) / "pt2kit-XXXXXX").string();
#ifdef _WIN32
  const bool is_made =
      !failure && _mktemp(folder.data()) && std::filesystem::create_directory(folder, failure);
#else
  const bool is_made = !failure && mkdtemp(folder.data());
#endif
  const std::string path = folder + "/operators.so";
  std::string problem = "it cannot be written to a temporary folder";
  if (is_made && std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size()).flush()) {
    try {
      at::DynamicLibrary(path.c_str(), nullptr, /*leak_handle=*/true);
      problem.clear();
    } catch (const c10::Error& error) {
      problem = printable(error.msg());
    }
  }
  if (is_made) std::filesystem::remove_all(folder, failure);
  if (!problem.empty()) {
    fail(Kind::unsupported, "its library ", quote(name), " cannot be loaded (", problem,
         "). Install what it needs, or set TMPDIR to a folder that allows code to run.");
  }
}

}  // namespace

void Contents::load_libraries() {
  const std::string start = root_ + "pt2kit/libraries/", platform = this_platform();
  auto& members = zip_->members();
  auto at = members.lower_bound(start);
  if (at == members.end() || !at->first.starts_with(start)) return;

  static std::mutex process_mutex;
  const std::lock_guard lock(process_mutex);
  std::set<std::string> served;  // torch ends the process if a second library defines a namespace.
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    served.insert(op.name.substr(0, op.name.find("::")));
  }
  std::map<std::string, Member*> usable;  // By name.
  std::map<std::string, std::string>
      refusals;  // By namespace. Empty if one of its libraries suits.
  for (; at != members.end() && at->first.starts_with(start); ++at) {
    const std::string path = at->first.substr(start.size());
    const size_t first = path.find('/'), second = path.find('/', first + 1);
    if (second == std::string::npos) continue;
    const std::string space = path.substr(first + 1, second - first - 1);
    const std::string name = path.substr(second + 1);
    const auto calls_it = [&](const Plan::Entry* entry) {
      return entry->code.find(space + "::") != std::string_view::npos;
    };
    if (served.count(space) || std::none_of(chosen_.begin(), chosen_.end(), calls_it)) continue;
    if (path.substr(0, first) == platform) {
      usable[name] = &at->second;
      refusals[space].clear();
    } else {
      refusals.emplace(space, quote(name) + " is for " + quote(path.substr(0, first)));
    }
  }
  for (const auto& [space, refusal] : refusals) {
    if (refusal.empty()) continue;
    fail(Kind::unsupported, "its library ", refusal, ", and this is ", quote(platform),
         ". Link a build of it for this platform, or save the archive again here.");
  }
  for (const auto& [name, member] : usable) {
    if (std::count(options.trust.begin(), options.trust.end(), "libraries/" + name)) continue;
    fail(Kind::untrusted, quote("libraries/" + name), " is native code with operators of the ",
         "program. If you trust this file, add that name to the option trust.");
  }
  for (const auto& [name, member] : usable) load_library(name, zip_->text(*member));
}

std::string Contents::origin_in(std::string_view message) {
  const auto found = zip_->members().find(root_ + "pt2kit/plan.msgpack.origins");
  if (found == zip_->members().end()) return "";
  enforce("json_bytes", options.limits.json_bytes, found->second.size, "the origins");
  const std::string bytes = zip_->text(found->second);
  Reader in(bytes);
  for (size_t count = in.array(); count; --count) {
    in.record(2);
    const std::string_view name = in.text(), origin = in.text();
    if (message.find(quote(name)) != message.npos) return " It is from " + printable(origin) + ".";
  }
  return "";
}

}  // namespace pt2kit::detail
