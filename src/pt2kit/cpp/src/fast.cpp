#include "fast.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "narrow.hpp"

namespace pt2kit::detail {
namespace {

thread_local KeptTables* running_tables = nullptr;
constexpr size_t most_table_bytes = 4 << 20;
constexpr size_t most_tables = 64;

bool has_same_bytes(const at::Tensor& given, const at::Tensor& copy) {
  return given.is_contiguous() && given.sizes() == copy.sizes() &&
         std::memcmp(given.const_data_ptr(), copy.const_data_ptr(), copy.nbytes()) == 0;
}

size_t bytes_in(const IValue& results) {
  size_t bytes = 0;
  for (const IValue& result : items_of(results)) {
    if (result.isTensor()) bytes += result.toTensor().storage().nbytes();
  }
  return bytes;
}

bool is_under_a_mode() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return !keys.excluded_.isSupersetOf(c10::autocast_dispatch_keyset) ||
         !c10::default_included_set.isSupersetOf(keys.included_);
}

bool is_ordinary(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet special({Key::Python, Key::Functionalize, Key::ZeroTensor,
                                         Key::Conjugate, Key::Negative, Key::FuncTorchBatched,
                                         Key::FuncTorchGradWrapper});
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has_any(special) && !tensor._fw_grad(0).defined();
}

}  // namespace

// Weights are compared by content, since a write through `data` or NumPy leaves no other trace.
IValue KeptTables::get(const Routine& routine, Args inputs) {
  std::vector<int64_t> sizes;
  for (const IValue& input : inputs) {
    if (!input.isTensor()) sizes.push_back(input.toInt());
  }
  std::unique_lock lock(mutex_);
  bool has_changed = !weights_ || weights_->size() != inputs.size();
  for (size_t at = 0; !has_changed && at < inputs.size(); ++at) {
    if (!inputs[at].isTensor()) continue;
    has_changed = !has_same_bytes(inputs[at].toTensor(), (*weights_)[at].toTensor());
  }
  for (auto entry = entries_.begin(); !has_changed && entry != entries_.end(); ++entry) {
    if (entry->sizes != sizes) continue;
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->results;
  }
  if (has_changed) {
    Values copies;
    for (const IValue& input : inputs) {
      copies.push_back(input.isTensor() ? input.toTensor().clone() : IValue());
    }
    weights_ = std::make_shared<const Values>(std::move(copies));
    entries_.clear();
    bytes_ = 0;
  }
  const std::shared_ptr<const Values> weights = weights_;
  lock.unlock();

  // A result may be a view of a weight, so it is made from the copies.
  Values own = *weights;
  for (size_t at = 0; at < inputs.size(); ++at) {
    if (!inputs[at].isTensor()) own[at] = inputs[at];
  }
  const IValue results = routine(std::move(own));
  const size_t bytes = bytes_in(results);

  lock.lock();
  if (weights != weights_ || bytes > most_table_bytes) return results;
  entries_.push_front({std::move(sizes), results, bytes});
  for (bytes_ += bytes; bytes_ > most_table_bytes || entries_.size() > most_tables;) {
    bytes_ -= entries_.back().bytes;
    entries_.pop_back();
  }
  return results;
}

FastCode::FastCode(std::string_view bytes, const Options& options) {
  Reader in(bytes);
  in.record(5);
  code_.emplace(in.bytes(), options);
  const auto place = [&] { return in.index(code_->input_count()); };
  expected_ = in.list([&] {
    in.record(5);
    return Expected{place(), dtype_named(in.text()), read_device(in, options),
                    in.list([&] { return in.integer(); }), in.boolean()};
  });
  written_ = in.list(place);
  narrowable_ = in.list(place);
  is_plain_aten_ = in.boolean();
  in.finish();
}

bool FastCode::accepts(Args inputs) const {
  if (inputs.size() != input_count() || is_under_a_mode()) return false;
  for (const Expected& expected : expected_) {
    if (!inputs[expected.place].isTensor()) return false;
    const at::Tensor& tensor = inputs[expected.place].toTensor();
    if (!tensor.defined() || tensor.scalar_type() != expected.dtype || !is_ordinary(tensor)) {
      return false;
    }
    if (expected.must_be_contiguous && !tensor.is_contiguous()) return false;
    const c10::Device device = tensor.device();
    const bool has_any_index = device.is_cpu() || !expected.device.has_index();
    if (has_any_index ? device.type() != expected.device.type() : device != expected.device) {
      return false;
    }
    const auto fits = [](int64_t wanted, int64_t size) {
      return wanted < 0 ? size >= ~wanted : size == wanted;
    };
    const at::IntArrayRef sizes = tensor.sizes();
    if (!std::equal(expected.sizes.begin(), expected.sizes.end(), sizes.begin(), sizes.end(),
                    fits)) {
      return false;
    }
  }
  return true;
}

Values FastCode::operator()(Values inputs) const {
  const at::NoGradGuard no_gradients;
  // Inference mode would do the same, but its results could not be written to.
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
  if (is_plain_aten_) {
    for (const uint64_t place : written_) {
      if (inputs[place].isTensor()) inputs[place].toTensor().unsafeGetTensorImpl()->bump_version();
    }
    below_autograd.emplace();
  }
  const Pools::Loan memory(pools_);
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(running_tables, &tables_)] { running_tables = outer; });
  return (*code_)(std::move(inputs));
}

void FastCode::narrow(Args weights) const {
  std::vector<at::Tensor> chosen;
  for (const uint64_t place : narrowable_) {
    if (place < weights.size() && weights[place].isTensor() &&
        is_ordinary(weights[place].toTensor())) {
      chosen.push_back(weights[place].toTensor());
    }
  }
  allow_narrow_copies(chosen);
}

IValue FastCode::kept(Args inputs, Bodies bodies) {
  const auto can_be_compared = [](const IValue& input) {
    return input.isInt() || (input.toTensor().is_cpu() && input.toTensor().is_contiguous());
  };
  if (!running_tables || !std::all_of(inputs.begin(), inputs.end(), can_be_compared)) {
    return (*bodies[0])(inputs.vec());
  }
  const c10::InferenceMode ordinary(false);  // The tables outlast the mode of this call.
  const at::NoGradGuard no_gradients;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return running_tables->get(*bodies[0], inputs);
}

}  // namespace pt2kit::detail
