// A libFuzzer target for all that C++ reads: an archive or a safetensors header if the input starts
// as one, else a plan. fuzz/plan.py builds and runs it.
#include "contents.hpp"
#include "safetensors.hpp"

#include <ATen/ops/zeros.h>

namespace {

using namespace pt2kit::detail;

pt2kit::Options small_options() {
  pt2kit::Options options;
  options.verify = false;  // Or no change would get past its CRC.
  options.fast = true;
  options.limits.tensor_bytes = 1 << 20;
  return options;
}

void read_archive(std::string_view bytes) {
  pt2kit::Options options = small_options();
  if (bytes.size() % 8 == 0) options.sha256 = sha256(bytes);
  const auto archive = pt2kit::Archive::from_bytes(std::string(bytes), options);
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

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  try {
    if (bytes.starts_with("PK")) {
      read_archive(bytes);
    } else if (bytes.starts_with("{")) {
      parse_safetensors_header(bytes, {});
    } else {
      naming([] { return "the plan"; }, [&] { read_plan(bytes); });
    }
  } catch (const pt2kit::Error&) {  // Any other exception is a failure.
  }
  return 0;
}
