// A libFuzzer target for all that C++ reads: an archive or safetensors if the input starts as one,
// else a plan. fuzz/plan.py builds and runs it.
#include "contents.hpp"
#include "safetensors.hpp"

#include <ATen/ops/zeros.h>
#include <unistd.h>

#include <cstdio>

namespace {

using namespace pt2kit::detail;

pt2kit::Options small_options() {
  pt2kit::Options options;
  options.verify = false;  // Or no change would get past its CRC.
  options.fast = true;
  options.limits.tensor_bytes = 1 << 20;
  return options;
}

// The path of a temporary file, which holds the bytes until the next call.
std::string as_file(std::string_view bytes) {
  static const int file = fileno(std::tmpfile());
  if (ftruncate(file, 0) || pwrite(file, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return "/dev/fd/" + std::to_string(file);
}

// The size chooses the way in, so that no byte of the archive is spent on that.
void read_archive(std::string_view bytes) {
  pt2kit::Options options = small_options();
  if (bytes.size() % 8 == 0) options.sha256 = sha256(bytes);
  options.mmap = bytes.size() % 3 == 1;
  const auto archive = bytes.size() % 3 ? pt2kit::Archive(as_file(bytes), options)
                                        : pt2kit::Archive::from_bytes(std::string(bytes), options);
  for (const std::string& name : archive.extra_files()) archive.extra_file(name);
  archive.session().fork().reset();
}

void read_plan(std::string_view bytes) {
  const pt2kit::Options options = small_options();
  const Plan plan(bytes);
  for (const Plan::Entry& entry : plan.entries) {
    const Linked linked(entry, "", options);
  }
  for (const Plan::Weight& weight : plan.weights) {
    Reader reader(weight.value);
    read_value(reader, options, [](uint64_t) { return at::zeros({256}, at::kByte); });
  }
}

// The header ends at the first NUL. A length in the input would be wrong after most changes.
void read_safetensors(std::string_view bytes) {
  const uint64_t size = std::min(bytes.find('\0'), bytes.size() + bytes.size() % 2);
  const std::string length(reinterpret_cast<const char*>(&size), sizeof size);
  SafetensorsFile file(as_file(length + std::string(bytes)), {});
  for (const auto& [name, stored] : file.tensors) file.read(name, at::zeros({2}));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    if (bytes.starts_with("PK")) {
      read_archive(bytes);
    } else if (bytes.starts_with("{")) {
      read_safetensors(bytes);
    } else {
      naming([] { return "the plan"; }, [&] { read_plan(bytes); });
    }
  } catch (const pt2kit::Error&) {  // Any other exception is a failure.
  }
  return 0;
}
