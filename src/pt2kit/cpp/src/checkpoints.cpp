// A session's weights to and from a checkpoint, by the rules of `pt2kit weights`.
#include <c10/core/InferenceMode.h>

#include <cstring>

#include "contents.hpp"
#include "safetensors.hpp"
#include "text.hpp"

namespace pt2kit {
namespace detail {
namespace {

// A tensor as one program takes it.
struct Place {
  size_t program, at;
  const Plan::Use& use;
  at::Tensor tensor;
};

bool has_same_values(const at::Tensor& first, const at::Tensor& second) {
  if (first.is_same(second)) return true;
  if (first.dtype() != second.dtype() || first.sizes() != second.sizes()) return false;
  const at::Tensor a = row_major(first), b = row_major(second);
  return !a.nbytes() || !std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes());
}

// The parameters, buffers and `named` constants of one program, or else of all. Programs may share
// a name only for the same values.
std::vector<Place> places_in(const State& state, const std::string& program,
                             const StoredTensors& named = {}) {
  std::vector<Place> places;
  std::map<std::string_view, at::Tensor> firsts;
  for (size_t number = 0; number < state.weights.size(); ++number) {
    if (!program.empty() && number != state.contents->select(program)) continue;
    const auto& uses = state.contents->linked[number].entry.weights;
    for (size_t at = 0; at < uses.size(); ++at) {
      if (!state.weights[number][at].isTensor()) continue;
      const at::Tensor& tensor = state.weights[number][at].toTensor();
      if (uses[at].kind == "tensor_constant" && !named.count(std::string(uses[at].name))) continue;
      places.push_back({number, at, uses[at], tensor});
      if (!has_same_values(firsts.emplace(uses[at].name, tensor).first->second, tensor)) {
        fail(Kind::input, "The programs have different weights named ", quote(uses[at].name),
             ". Name one program.");
      }
    }
  }
  return places;
}

// Whether a state dict has it. The buffers that it lacks are stored among the constants.
bool is_persistent(const Contents& contents, const Plan::Use& use) {
  if (use.kind != "buffer") return use.kind == "parameter";
  std::string_view member;
  contents.make_weight(use, [&](uint64_t number) {
    member = contents.plan->storages[number].member;
    return contents.saved(number);
  });
  return !member.starts_with("data/constants/") && !member.starts_with("serialized_constants");
}

// An expanded tensor has one element for many places, and torch does not write to it.
at::Tensor without_repeats(at::Tensor tensor, const at::Tensor& like) {
  for (int64_t dim = 0; dim < like.dim(); ++dim) {
    if (!like.stride(dim) && like.size(dim)) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

// The new values by the number of their weight.
std::map<uint64_t, at::Tensor> read_values(SafetensorsFile& file, const Contents& contents,
                                           const std::vector<Place>& places) {
  std::map<uint64_t, at::Tensor> values;
  StoredTensors unknown = file.tensors;
  for (const Place& place : places) unknown.erase(std::string(place.use.name));
  if (!unknown.empty()) {
    fail(Kind::input, "The session has no weight ", quote(unknown.begin()->first),
         ". To rename or skip tensors, use: pt2kit weights replace");
  }
  std::set<std::pair<uint64_t, std::string_view>> seen;
  for (const Place& place : places) {
    const std::string name(place.use.name);
    if (!file.tensors.count(name) || !seen.emplace(place.use.weight, place.use.name).second)
      continue;
    const at::Tensor read = file.read(name, place.tensor);
    const at::Tensor& first = values.emplace(place.use.weight, read).first->second;
    const at::Tensor held = without_repeats(first, place.tensor).expand(read.sizes());
    if (!has_same_values(held, read)) {
      fail(Kind::input, quote(name), " is tied or expanded, and the file gives one element two ",
           "values. Keep one of a tied pair, or make them agree.");
    }
  }
  for (const Place& place : places) {
    if (!values.count(place.use.weight) && is_persistent(contents, place.use)) {
      fail(Kind::input, "The file lacks ", quote(place.use.name), ". Add it, or keep its old ",
           "values with: pt2kit weights replace --partial");
    }
  }
  return values;
}

void load_checkpoint(State& state, const std::filesystem::path& path, const std::string& program) {
  Contents& contents = *state.contents;
  const c10::InferenceMode ordinary(false);
  const at::NoGradGuard no_gradients;
  SafetensorsFile file(path, contents.options.limits);
  const std::vector<Place> places = [&] {
    const auto pass = contents.gate.enter();
    const std::lock_guard lock(state.mutex);
    return places_in(state, program, file.tensors);
  }();
  const auto values = read_values(file, contents, places);

  const auto alone = contents.gate.close();
  const std::lock_guard lock(contents.sessions_mutex);
  std::set<uint64_t> done;
  for (const Place& place : places) {
    if (!values.count(place.use.weight) || !done.insert(place.use.weight).second) continue;
    const auto overwrite = [&](const IValue& weight) {
      const at::Tensor& to = weight.toTensor();
      // libtorch 2.9 cannot copy every dtype of one byte.
      const auto bits = [&](const at::Tensor& tensor) {
        return without_repeats(to.itemsize() == 1 ? tensor.view(at::kByte) : tensor, to);
      };
      bits(to).copy_(bits(values.at(place.use.weight)));
    };
    if (contents.plan->weights[place.use.weight].is_state && place.use.kind == "parameter") {
      for (const State* each : contents.sessions) overwrite(each->weights[place.program][place.at]);
      overwrite(contents.make_weight(place.use, [&](uint64_t at) { return contents.saved(at); }));
    } else {
      overwrite(state.weights[place.program][place.at]);
    }
  }
}

void save_checkpoint(State& state, const std::filesystem::path& path, const std::string& program) {
  const auto pass = state.contents->gate.enter();
  const std::lock_guard lock(state.mutex);
  NamedTensors tensors;
  std::set<uint64_t> done;
  std::set<std::string_view> names;
  for (const Place& place : places_in(state, program)) {
    // Such as the cache of a conversation, which must not go out with the weights.
    const bool is_state = state.contents->plan->weights[place.use.weight].is_state;
    if (is_state && !is_persistent(*state.contents, place.use)) continue;
    if (done.insert(place.use.weight).second && names.insert(place.use.name).second) {
      tensors.emplace_back(place.use.name, place.tensor);
    }
  }
  write_safetensors(path, std::move(tensors));
}

}  // namespace
}  // namespace detail

void Session::save_weights(const std::filesystem::path& path, const std::string& program) const {
  detail::naming([&] { return detail::label_of(path); },
                 [&] { detail::save_checkpoint(*state_, path, program); });
}

void Session::load_weights(const std::filesystem::path& path, const std::string& program) {
  detail::naming([&] { return detail::label_of(path); },
                 [&] { detail::load_checkpoint(*state_, path, program); });
}

}  // namespace pt2kit
