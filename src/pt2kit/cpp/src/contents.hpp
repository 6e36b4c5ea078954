// What an Archive and its Sessions have in common.
#pragma once

#include <mutex>
#include <shared_mutex>

#include "fast.hpp"
#include "plan.hpp"
#include "zip.hpp"

namespace pt2kit::detail {

struct Linked {
  Linked(const Plan::Entry& entry, std::string_view fast_code, const Options& options);
  // Takes the weights and then the checked inputs.
  Values run(Values inputs) const;

  const Plan::Entry& entry;
  Code checks, code;
  std::optional<FastCode> fast;
  // In one of the first plans, which took its inputs' layouts on trust, a step that relies on them.
  const Step* trusting_step = nullptr;
};

// Calls pass it side by side, and a change of weights closes it. That waits for the running calls
// and holds back new ones, which a shared mutex by itself would let in for ever.
class Gate {
 public:
  std::shared_lock<std::shared_mutex> enter() {
    const std::lock_guard turn(queue_);
    return std::shared_lock(mutex_);
  }
  std::unique_lock<std::shared_mutex> close() {
    const std::lock_guard turn(queue_);
    return std::unique_lock(mutex_);
  }

 private:
  std::mutex queue_;
  std::shared_mutex mutex_;
};

class Contents {
 public:
  Contents(std::string label, std::unique_ptr<ZipFile> zip, Options options);

  // The place of a program among `programs` and `linked`.
  size_t select(const std::string& name) const;
  std::string extra_file(const std::string& name);

  // Finds the operators and reads the weights, unless that was done.
  void load();
  // After `load`: the saved bytes of a storage, and a weight on the storages that `find` gives.
  const at::Tensor& saved(uint64_t storage) const { return storages_.at(storage); }
  IValue make_weight(const Plan::Use& use, const FindStorage& find) const;

  const std::string label;
  const Options options;
  std::optional<Plan> plan;
  std::vector<Program> programs;
  std::vector<std::string> extra_files;
  std::deque<Linked> linked;
  // By number, those of the loaded programs that are not state.
  std::map<uint64_t, IValue> weights;
  Gate gate;  // It is taken before the mutex of a state.
  std::set<const State*> sessions;
  std::mutex sessions_mutex;

 private:
  void read_plan();
  void read_fast_plan();
  void choose_programs();
  void refuse_parted_state() const;
  // Loads those of the archive's libraries whose operators are needed and missing.
  void load_libraries();
  // A sentence on where the operator that a refusal names came from, if that is recorded.
  std::string origin_in(std::string_view message);
  at::Tensor read_storage(uint64_t number);

  std::unique_ptr<ZipFile> zip_;
  std::mutex mutex_;
  std::string root_, plan_bytes_, fast_plan_bytes_;
  std::map<std::string_view, std::string_view> fast_codes_;  // By program.
  std::vector<const Plan::Entry*> chosen_;
  std::map<std::string, std::string> extra_members_;
  std::map<uint64_t, at::Tensor> storages_;
  uint64_t bytes_read_ = 0;
  bool is_loaded_ = false;
};

struct State {
  // With the values of `origin`, or else the saved ones.
  explicit State(std::shared_ptr<Contents> contents, const State* origin = nullptr);
  ~State();
  void restore(const State* origin);

  std::shared_ptr<Contents> contents;
  std::map<uint64_t, at::Tensor> storages;  // By number, this session's copies.
  std::vector<Values> weights;              // For each program, in the order that it takes them.
  std::vector<bool> has_state;              // For each program.
  std::vector<at::Tensor> tensors;          // Of the state, each once.
  std::vector<at::Tensor> first_inputs;     // Of the first call that gave the state a history.
  // Held by a reset, and by each call of a program that has state.
  mutable std::mutex mutex;
};

}  // namespace pt2kit::detail
