// Runs the programs of a PT2 archive with libtorch alone.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <pt2kit/options.hpp>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace pt2kit {

namespace detail {
class Contents;
struct State;
}  // namespace detail

// An input or an output. Those in lists, dicts and dataclasses come one by one, in order.
struct Port {
  std::string name;            // As in Python: "x", "batch['mask']", "output.logits".
  std::string kind;            // "tensor", "int", "float", "bool", "object" or "constant".
  std::string dtype;           // Of a tensor: "float32".
  std::vector<int64_t> sizes;  // Of a tensor, with -1 where the size varies.
  std::string description;     // For people: "float32[batch, 3]", or a constant's value.
};

struct Program {
  std::string name;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
using NamedValues = std::map<std::string, c10::IValue>;

// The threads that one call computes on, for every session and every thread of the process. It must
// be from 1 to 1,024.
void set_threads(int count);
int threads();

// The programs of an archive with one state between them. A copy is the same session.
class Session {
 public:
  // Checks the inputs and runs a program, in the thread's grad mode. Without a name it is the
  // only program, or else "model". Calls of programs with state take turns, and each ends
  // the autograd history of that state. Any others run side by side. No result lies in the state.
  std::vector<c10::IValue> run(std::vector<c10::IValue> inputs,
                               const std::string& program = "") const;
  // The same, with the inputs and the outputs under the names of their ports.
  NamedValues run_named(const NamedValues& inputs, const std::string& program = "") const;

  const Program& program(const std::string& name = "") const;

  // Gives the state its saved values again, once a running call has ended.
  void reset();
  // The same weights with a copy of the current state, once a running call has ended.
  Session fork() const;

  // Each tensor once, under its first name. What a program does not write to belongs to every
  // session of the archive, so training one trains them all.
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  NamedTensors named_state() const;  // Whatever a program writes to, even a constant.
  std::vector<at::Tensor> parameters() const;

  // Writes the parameters and buffers as safetensors: those of one program, or else of all. A tied
  // weight has its first name. The file appears only once it is whole, and never replaces a zip.
  // State that is not persistent is left out.
  void save_weights(const std::filesystem::path& path, const std::string& program = "") const;
  // Overwrites them from such a file, between calls, or changes nothing if it is refused. It
  // reaches every session of the archive, but for the buffers that are state.
  void load_weights(const std::filesystem::path& path, const std::string& program = "");

 private:
  friend class Archive;
  explicit Session(std::shared_ptr<detail::State> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::State> state_;
};

// An open archive. Any thread may use it, and its sessions may outlive it.
class Archive {
 public:
  // Reads the zip index and the plan, and no weight.
  explicit Archive(const std::filesystem::path& path, Options options = {});
  static Archive from_bytes(std::string bytes, Options options = {});

  const std::vector<Program>& programs() const;
  const Program& program(const std::string& name = "") const;

  const std::vector<std::string>& extra_files() const;
  std::string extra_file(const std::string& name) const;  // A JSON value comes as its text.

  // The first call finds the operators and reads the weights. Each later one copies the state.
  Session session() const;

 private:
  explicit Archive(std::shared_ptr<detail::Contents> contents) : contents_(std::move(contents)) {}
  std::shared_ptr<detail::Contents> contents_;
};

inline Session load(const std::filesystem::path& path, Options options = {}) {
  return Archive(path, std::move(options)).session();
}

}  // namespace pt2kit
