// A state of one's own over an archive's weights, and the calls that use it.
#include <ATen/Parallel.h>
#include <ATen/core/function.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "contents.hpp"

namespace pt2kit {
namespace detail {
namespace {

// An object or a quantized tensor of `from`, for its fork `to`. The storages do not hold all of it.
IValue copy_for_fork(const IValue& value, const State& from, const State& to) {
  if (!value.isObject()) return value.deepcopy();
  const c10::ClassTypePtr type = value.toObjectRef().type();
  const IValue held = type->getMethod("__getstate__")({value});
  IValue::HashIdentityIValueMap copies;  // A view of other state stays one.
  held.visit([&](const IValue& part) {
    for (const auto& [number, bytes] : from.storages) {
      if (!part.isTensor() || !part.toTensor().defined()) break;
      const at::Tensor& old = part.toTensor();
      if (!old.has_storage() || !old.is_alias_of(bytes)) continue;
      copies[part] = at::empty({0}, old.options())
                         .set_(to.storages.at(number).storage(), old.storage_offset(), old.sizes(),
                               old.strides());
    }
    return false;
  });
  const IValue made = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
  type->getMethod("__setstate__")({made, held.deepcopy(copies)});
  return made;
}

}  // namespace

State::State(std::shared_ptr<Contents> loaded, const State* origin) : contents(std::move(loaded)) {
  for (const Linked& program : contents->linked) {
    const auto& uses = program.entry.weights;
    has_state.push_back(std::any_of(uses.begin(), uses.end(), [&](const Plan::Use& use) {
      return contents->plan->weights[use.weight].is_state;
    }));
    weights.emplace_back(uses.size());
    for (size_t at = 0; at < uses.size(); ++at) {
      if (!contents->plan->weights[uses[at].weight].is_state) {
        weights.back()[at] = contents->weights.at(uses[at].weight);
      }
    }
  }
  const auto pass = contents->gate.enter();
  restore(origin);
  const std::lock_guard lock(contents->sessions_mutex);
  contents->sessions.insert(this);
}

State::~State() {
  const std::lock_guard lock(contents->sessions_mutex);
  contents->sessions.erase(this);
}

// The storages keep their addresses. The tensors on them are new, and so have no history.
void State::restore(const State* origin) {
  const std::lock_guard lock(origin ? origin->mutex : mutex);  // No one else has a new fork yet.
  const c10::InferenceMode ordinary(false);
  for (const auto& [number, own] : storages) own.copy_(contents->saved(number));
  if (origin) {
    for (const auto& [number, bytes] : origin->storages) storages[number] = bytes.clone();
  }
  const FindStorage find = [&](uint64_t number) {
    const at::Tensor& saved = contents->saved(number);
    if (!contents->plan->storages[number].is_state) return saved;
    if (!storages.count(number)) storages[number] = saved.clone();
    return storages[number];
  };
  std::map<uint64_t, IValue> own;
  tensors.clear();
  first_inputs.clear();
  for (size_t program = 0; program < weights.size(); ++program) {
    const auto& uses = contents->linked[program].entry.weights;
    for (size_t at = 0; at < uses.size(); ++at) {
      const uint64_t number = uses[at].weight;
      if (!contents->plan->weights[number].is_state) continue;
      if (!own.count(number)) {
        own[number] = contents->make_weight(uses[at], find);
        if (origin && (!own[number].isTensor() || own[number].toTensor().is_quantized())) {
          own[number] = copy_for_fork(origin->weights[program][at], *origin, *this);
        }
        if (own[number].isTensor()) tensors.push_back(own[number].toTensor());
      }
      weights[program][at] = own[number];
    }
  }
}

namespace {

using Tensors = std::vector<at::Tensor>;

// In a struct, autograd does not take the tensors for inputs.
struct Ends {
  Tensors tensors;
};

// Takes the place of the history of tensors, and leaves their values and versions alone. Its inputs
// are sources that the history led to, or torch::autograd::grad would skip it.
struct Cut : torch::autograd::Function<Cut> {
  static Tensors forward(torch::autograd::AutogradContext* context, const Ends& ends,
                         at::TensorList sources) {
    context->set_materialize_grads(false);
    context->saved_data["inputs"] = static_cast<int64_t>(sources.size() + 1);
    return ends.tensors;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    for (const at::Tensor& gradient : gradients) {
      // Zeros arrive when the call has overwritten the state, and nothing is lost then.
      if (gradient.defined() && gradient.any().item<bool>()) {
        fail(Kind::unsupported, "Backward has reached state that a finished call left, whose ",
             "history is not kept. Reset the session before each call that is differentiated.");
      }
    }
    return Tensors(context->saved_data["inputs"].toInt());
  }
};

void cut(Tensors tensors, Tensors sources) {
  const c10::InferenceMode ordinary(false);
  const at::AutoGradMode with_gradients(true);
  sources.push_back(at::empty({0}).requires_grad_());  // There may be no other source.
  Cut::apply(Ends{std::move(tensors)}, at::TensorList(sources));
}

// A parameter that is trained is written to only with gradients off, and stays a leaf.
bool can_have_history(const at::Tensor& tensor) {
  const bool is_inexact = tensor.is_floating_point() || tensor.is_complex();
  return is_inexact && !(tensor.is_leaf() && tensor.requires_grad());
}

bool is_among(const at::Tensor& tensor, const Tensors& others) {
  return tensor.has_storage() && std::any_of(others.begin(), others.end(), [&](const auto& other) {
           return tensor.is_alias_of(other);
         });
}

// Makes the tensors on one storage views of one base, so that autograd sees a write through each.
void make_true_views(Values& inputs, const std::vector<size_t>& places) {
  std::map<const c10::StorageImpl*, std::vector<size_t>> by_storage;
  for (const size_t at : places) {
    by_storage[inputs[at].toTensor().storage().unsafeGetStorageImpl()].push_back(at);
  }
  for (const auto& [storage, group] : by_storage) {
    const at::Tensor first = inputs[group[0]].toTensor();
    const bool are_views = std::all_of(group.begin(), group.end(), [&](size_t at) {
      const at::Tensor& one = inputs[at].toTensor();
      return can_have_history(one) && one.dtype() == first.dtype() && !one.is_conj() &&
             !one.is_neg();
    });
    if (group.size() < 2 || !are_views) continue;
    const at::Tensor base = first.detach();  // It counts writes together with that tensor.
    base.set_data(at::empty({0}, first.options()).set_(first.storage()));
    if (first.requires_grad()) cut({base}, {first});
    for (const size_t at : group) {
      const at::Tensor own = inputs[at].toTensor();
      inputs[at] = base.as_strided(own.sizes(), own.strides(), own.storage_offset());
    }
  }
}

// Leaves no history on the storages of `changed`. `given` has the call's inputs that need
// gradients.
void end_history(State& state, const Tensors& changed, const Tensors& given) {
  if (changed.empty()) return;
  Tensors ends;
  for (const at::Tensor& tensor : state.tensors) {
    if (can_have_history(tensor) && is_among(tensor, changed)) ends.push_back(tensor);
  }
  // To keep the inputs of every call would be to grow again. Those of the first are the prompt.
  if (state.first_inputs.empty()) state.first_inputs = given;
  Tensors sources = given;
  sources.insert(sources.end(), state.first_inputs.begin(), state.first_inputs.end());
  for (const auto& [number, weight] : state.contents->weights) {
    if (weight.isTensor() && weight.toTensor().requires_grad())
      sources.push_back(weight.toTensor());
  }
  cut(std::move(ends), std::move(sources));
}

// A call that leaves no history on the state, and whose results the next cannot change.
Values run_on_state(State& state, size_t program, Values inputs) {
  const std::lock_guard lock(state.mutex);
  const Linked& linked = state.contents->linked[program];
  Tensors given;
  for (const IValue& input : inputs) {
    if (input.isTensor() && input.toTensor().requires_grad()) given.push_back(input.toTensor());
  }
  inputs.insert(inputs.begin(), state.weights[program].begin(), state.weights[program].end());
  std::vector<size_t> places;
  for (size_t at = 0; at < linked.entry.weights.size(); ++at) {
    const bool is_state = state.contents->plan->weights[linked.entry.weights[at].weight].is_state;
    if (is_state && inputs[at].isTensor()) places.push_back(at);
  }
  if (at::GradMode::is_enabled()) make_true_views(inputs, places);
  Tensors used;
  std::vector<std::decay_t<decltype(used[0].grad_fn())>> nodes;
  for (const size_t at : places) {
    used.push_back(inputs[at].toTensor());
    nodes.push_back(used.back().grad_fn());
  }
  const auto finish = [&] {
    Tensors changed;
    for (size_t at = 0; at < used.size(); ++at) {
      if (used[at].grad_fn() != nodes[at]) changed.push_back(used[at]);
    }
    end_history(state, changed, given);
  };
  Values outputs;
  try {
    outputs = linked.run(std::move(inputs));
    for (IValue& output : outputs) {
      if (output.isTensor() && is_among(output.toTensor(), used))
        output = output.toTensor().clone();
    }
  } catch (...) {
    finish();
    throw;
  }
  finish();
  return outputs;
}

NamedTensors weights_of_kind(const State& state, std::string_view kind) {
  const std::lock_guard lock(state.mutex);
  NamedTensors found;
  std::unordered_set<uint64_t> seen;
  std::unordered_set<std::string_view> names;
  for (size_t program = 0; program < state.weights.size(); ++program) {
    const Plan::Entry& entry = state.contents->linked[program].entry;
    for (size_t at = 0; at < entry.weights.size(); ++at) {
      const Plan::Use& use = entry.weights[at];
      const IValue& value = state.weights[program][at];
      const bool is_state = state.contents->plan->weights[use.weight].is_state;
      if (kind == "state" ? !is_state : use.kind != kind) continue;
      if (!value.isTensor() || !seen.insert(use.weight).second) continue;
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

void check_layout(const Port& port, const IValue& input, const Step& trusting) {
  if (!input.isTensor() || !input.toTensor().defined() || input.toTensor().layout() != at::kStrided)
    return;
  if (!input.toTensor().is_contiguous() || input.toTensor().storage_offset()) {
    fail(Kind::input, printable(port.name),
         " must be contiguous and first in its storage, since node '", trusting.node,
         "' has fixed strides, and this old plan does not know the layout that they ",
         "are for. Pass a copy, or make the plan again with: pt2kit convert --cpp FILE FILE");
  }
}

std::string names_of(const std::vector<Port>& ports) {
  std::string names;
  for (const Port& port : ports) names += (names.empty() ? "" : ", ") + port.name;
  return printable(names);
}

void check_inputs(const Linked& linked, const Values& inputs) {
  const Program& program = linked.entry.program;
  if (inputs.size() != program.inputs.size()) {
    fail(Kind::input, "The program ", quote(program.name), " takes (", names_of(program.inputs),
         "), but was given ", inputs.size(), " inputs. Pass each of them once, with the ",
         "tensors of a dict or a list one by one.");
  }
  for (size_t at = 0; at < inputs.size(); ++at) {
    check_dtype(program.inputs[at], inputs[at]);
    if (linked.trusting_step) check_layout(program.inputs[at], inputs[at], *linked.trusting_step);
  }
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

constexpr int most_threads = 1024;  // OpenMP ends the process if it cannot start one.
std::atomic<int> wanted_threads = 0;

// OpenMP and MKL keep the number for each thread that calls them.
void follow_threads() {
  thread_local int applied = 0;
  const int wanted = wanted_threads;
  if (std::exchange(applied, wanted) != wanted) at::set_num_threads(wanted);
}

}  // namespace

size_t place_of(const std::vector<Port>& ports, const std::string& name, const char* what) {
  const auto is_named = [&](const Port& port) { return port.name == name; };
  if (std::count_if(ports.begin(), ports.end(), is_named) != 1) {
    fail(Kind::input, quote(name), " does not name one of the ", what, " (", names_of(ports), ").");
  }
  return std::find_if(ports.begin(), ports.end(), is_named) - ports.begin();
}

}  // namespace detail

void set_threads(int count) {
  if (count < 1 || count > detail::most_threads) {
    detail::fail(Error::Kind::input, "The number of threads must be from 1 to ",
                 detail::most_threads, ", not ", count, ".");
  }
  at::set_num_threads(detail::wanted_threads = count);
}

int threads() {
  detail::follow_threads();
  return at::get_num_threads();
}

std::vector<c10::IValue> Session::run(std::vector<c10::IValue> inputs,
                                      const std::string& program) const {
  const size_t at = state_->contents->select(program);
  const detail::Linked& linked = state_->contents->linked[at];
  detail::follow_threads();
  const auto pass = state_->contents->gate.enter();
  detail::check_inputs(linked, inputs);
  std::vector<at::ScalarType> dtypes;
  for (const c10::IValue& input : inputs) {
    dtypes.push_back(input.isTensor() ? input.toTensor().scalar_type() : at::ScalarType::Undefined);
  }
  detail::Values outputs;
  try {
    if (state_->has_state[at]) {
      outputs = detail::run_on_state(*state_, at, std::move(inputs));
    } else {
      inputs.insert(inputs.begin(), state_->weights[at].begin(), state_->weights[at].end());
      outputs = linked.run(std::move(inputs));
    }
  } catch (c10::Error& error) {
    detail::blame_dtypes(linked.entry.program, dtypes, error);
    throw;
  }
  if (outputs.size() != linked.entry.program.outputs.size()) detail::Reader::malformed();
  return outputs;
}

NamedValues Session::run_named(const NamedValues& inputs, const std::string& name) const {
  const Program& ports = program(name);
  for (const auto& input : inputs) detail::place_of(ports.inputs, input.first, "inputs");
  detail::Values values;
  for (const Port& port : ports.inputs) {
    if (!inputs.count(port.name)) {
      detail::fail(Error::Kind::input, "The input ", detail::quote(port.name), " is missing.");
    }
    values.push_back(inputs.at(port.name));
  }
  values = run(std::move(values), name);
  NamedValues outputs;
  for (size_t at = 0; at < values.size(); ++at) outputs[ports.outputs[at].name] = values[at];
  return outputs;
}

const Program& Session::program(const std::string& name) const {
  return state_->contents->programs[state_->contents->select(name)];
}

void Session::reset() {
  const auto pass = state_->contents->gate.enter();
  state_->restore(nullptr);
}

Session Session::fork() const {
  return Session(std::make_shared<detail::State>(state_->contents, state_.get()));
}

NamedTensors Session::named_parameters() const {
  return detail::weights_of_kind(*state_, "parameter");
}

NamedTensors Session::named_buffers() const { return detail::weights_of_kind(*state_, "buffer"); }

NamedTensors Session::named_state() const { return detail::weights_of_kind(*state_, "state"); }

std::vector<at::Tensor> Session::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

}  // namespace pt2kit
