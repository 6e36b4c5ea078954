// The errors of the library, and the options of opening an archive.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace pt2kit {

// A refusal of a file or of a call's inputs. An operator that fails throws torch's c10::Error.
class Error : public std::runtime_error {
 public:
  // The numbers are those of pt2kit_status.
  enum class Kind {
    file = 1,        // The system cannot read or write it.
    damaged,         // It is no archive, or contradicts itself.
    no_plan,         // It has no plan, or a stale one.
    unsupported,     // This libtorch lacks an operator, a class, a dtype or a device.
    untrusted,       // It names an operator that needs Options::trust.
    limit,           // It is past one of the Limits.
    input,           // The arguments of the call are wrong.
    wrong_file = 9,  // It does not have the digest in Options::sha256.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

// Caps on what an archive may ask of the reader, as in pt2kit.Limits.
struct Limits {
  uint64_t members = 1'000'000;
  uint64_t json_bytes = uint64_t{1} << 30;  // In the zip index, and in the plan.
  uint64_t nesting = 100;
  uint64_t inflation_ratio = 200;  // Bytes of weights for each byte of the file, past 64 MiB.
  uint64_t tensor_bytes = uint64_t{1} << 40;
};

struct Options {
  // Where the programs run. By default, on the devices that they were saved for.
  std::optional<c10::Device> device;
  // Map the weights instead of copying them. Writes stay private to the process.
  bool mmap = false;
  // Check the CRC of everything that is read.
  bool verify = true;
  // Run the programs as runtime="fast" does in Python. Parameters then need no gradients, and a
  // call whose inputs do runs the ordinary plan.
  bool fast = false;
  // The programs to load. By default, all. Those that share state must be named together.
  std::vector<std::string> programs;
  // Operators to allow that read files, use the network or the like, such as "aten::from_file",
  // and the archive's libraries that may be loaded, such as "libraries/torchvision/_C.so".
  std::vector<std::string> trust;
  Limits limits;
  // The digest that the whole file must have, as sha256sum prints it. The file is then read once,
  // into the memory that the weights stay in, and is not mapped.
  std::optional<std::string> sha256;
};

}  // namespace pt2kit
