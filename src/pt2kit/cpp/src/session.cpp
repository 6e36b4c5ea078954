// A state of one's own over an archive's weights, and the calls that use it.
#include <c10/core/InferenceMode.h>

#include <unordered_set>

#include "contents.hpp"

namespace pt2kit {
namespace detail {

State::State(std::shared_ptr<Contents> loaded) : contents(std::move(loaded)) { reset(); }

// The storages keep their addresses. The tensors on them are new, and so have no history.
void State::reset() {
  const c10::InferenceMode ordinary(false);
  for (const auto& [number, own] : storages) own.copy_(contents->saved(number));
  const FindStorage find = [&](uint64_t number) {
    const at::Tensor& saved = contents->saved(number);
    if (!contents->plan->storages[number].is_state) return saved;
    if (!storages.count(number)) storages[number] = saved.clone();
    return storages[number];
  };
  std::map<uint64_t, IValue> own;
  std::vector<Values> fresh;
  for (const Linked& program : contents->linked) {
    Values& taken = fresh.emplace_back();
    for (const Plan::Use& use : program.entry.weights) {
      const bool is_state = contents->plan->weights[use.weight].is_state;
      if (is_state && !own.count(use.weight)) own[use.weight] = contents->make_weight(use, find);
      taken.push_back((is_state ? own : contents->weights).at(use.weight));
    }
  }
  weights = std::move(fresh);
}

namespace {

NamedTensors weights_of_kind(const State& state, std::string_view kind) {
  NamedTensors found;
  std::unordered_set<uint64_t> seen;
  std::unordered_set<std::string_view> names;
  for (size_t program = 0; program < state.weights.size(); ++program) {
    const Plan::Entry& entry = state.contents->linked[program].entry;
    for (size_t at = 0; at < entry.weights.size(); ++at) {
      const Plan::Use& use = entry.weights[at];
      const IValue& value = state.weights[program][at];
      if (use.kind != kind || !value.isTensor() || !seen.insert(use.weight).second) continue;
      const std::string owner = names.insert(use.name).second ? "" : entry.program.name + ":";
      found.emplace_back(owner + std::string(use.name), value.toTensor());
    }
  }
  return found;
}

// Whether they are widths of one kind. A model tells pixels from floats by their kind.
bool is_same_kind(at::ScalarType a, at::ScalarType b) {
  if (at::isFloatingType(a)) return at::isFloatingType(b);
  if (at::isComplexType(a)) return at::isComplexType(b);
  const bool are_integers = at::isIntegralType(a, false) && at::isIntegralType(b, false);
  return are_integers ? at::isSignedType(a) == at::isSignedType(b) : a == b;
}

void check_dtype(const Port& port, const IValue& input) {
  if (port.dtype.empty() || !input.isTensor() || !input.toTensor().defined()) return;
  const at::ScalarType given = input.toTensor().scalar_type();
  if (!is_same_kind(dtype_named(port.dtype), given)) {
    fail(Kind::input, printable(port.name), " must be ", port.dtype, ", not ", name_of(given),
         ". Convert it as the model expects, or export the model for that dtype.");
  }
}

void check_inputs(const Linked& linked, const Values& inputs) {
  const Program& program = linked.entry.program;
  if (inputs.size() != program.inputs.size()) {
    std::string names;
    for (const Port& port : program.inputs) names += (names.empty() ? "" : ", ") + port.name;
    fail(Kind::input, "The program ", quote(program.name), " takes (", printable(names),
         "), but was given ", inputs.size(), " inputs. Pass each of them once, with the ",
         "tensors of a dict or a list one by one.");
  }
  for (size_t at = 0; at < inputs.size(); ++at) check_dtype(program.inputs[at], inputs[at]);
  try {
    linked.checks(inputs);
  } catch (const c10::Error& error) {
    const std::string place = error.context().empty() ? "" : " " + error.context().back();
    fail(Kind::input, error.msg(), place,
         ". Pass inputs like those it was exported for, or export it again.");
  }
}

// Operators promote other widths as in eager code, so one is only a suspect once a call has failed.
void blame_dtypes(const Program& program, const std::vector<at::ScalarType>& given,
                  c10::Error& error) {
  for (size_t at = 0; at < given.size(); ++at) {
    const Port& port = program.inputs[at];
    if (given[at] != at::ScalarType::Undefined && port.dtype != name_of(given[at])) {
      error.add_context(c10::str("the input ", printable(port.name), " is ", name_of(given[at]),
                                 ", and was exported as ", printable(port.dtype)));
    }
  }
}

}  // namespace
}  // namespace detail

std::vector<c10::IValue> Session::run(std::vector<c10::IValue> inputs,
                                      const std::string& program) const {
  const size_t at = state_->contents->select(program);
  const detail::Linked& linked = state_->contents->linked[at];
  detail::check_inputs(linked, inputs);
  std::vector<at::ScalarType> dtypes;
  for (const c10::IValue& input : inputs) {
    dtypes.push_back(input.isTensor() ? input.toTensor().scalar_type() : at::ScalarType::Undefined);
  }
  inputs.insert(inputs.begin(), state_->weights[at].begin(), state_->weights[at].end());
  detail::Values outputs;
  try {
    outputs = linked.code(std::move(inputs));
  } catch (c10::Error& error) {
    detail::blame_dtypes(linked.entry.program, dtypes, error);
    throw;
  }
  if (outputs.size() != linked.entry.program.outputs.size()) detail::Reader::malformed();
  return outputs;
}

const Program& Session::program(const std::string& name) const {
  return state_->contents->programs[state_->contents->select(name)];
}

void Session::reset() { state_->reset(); }

NamedTensors Session::named_parameters() const {
  return detail::weights_of_kind(*state_, "parameter");
}

NamedTensors Session::named_buffers() const { return detail::weights_of_kind(*state_, "buffer"); }

std::vector<at::Tensor> Session::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

}  // namespace pt2kit
