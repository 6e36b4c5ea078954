// The functions of a plan that are neither operators nor arithmetic: containers, facts about
// tensors, control flow, and the methods of torchbind objects.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/function.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/stack.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <sstream>

#include "code.hpp"

namespace pt2kit::detail {
namespace {

Values joined(Args first, Args second) {
  Values both = first.vec();
  both.insert(both.end(), second.begin(), second.end());
  return both;
}

IValue item_at(Args a, Bodies) {
  if (a[0].isGenericDict()) return a[0].toGenericDict().at(a[1]);
  const Args items = items_of(a[0]);
  const int64_t index = a[1].toInt();
  return items.at(index < 0 ? index + items.size() : index);
}

// One tuple of two results, of which any that is no tuple counts as one item.
IValue splice(Args a, Bodies) {
  const auto spread = [](const IValue& one) { return one.isTuple() ? items_of(one) : Args(one); };
  return tuple_of(joined(spread(a[0]), spread(a[1])));
}

// A copy that lies in its storage as the tensor does, so that the same views fit both.
IValue clone_layout(Args a, Bodies) {
  const at::Tensor& tensor = a[0].toTensor();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const size_t span = at::detail::computeStorageNbytes(sizes, strides, 1, tensor.storage_offset());
  const at::Tensor storage = tensor.as_strided({static_cast<int64_t>(span)}, {1}, 0).clone();
  return storage.as_strided(sizes, strides, tensor.storage_offset());
}

// An input, its strides or None for contiguous ones, its storage offset or None, and its label.
// The result is the input itself if it lies so, and otherwise a copy that does.
IValue in_layout(Args a, Bodies) {
  const at::Tensor& tensor = a[0].toTensor();
  const int64_t offset = a[2].isNone() ? 0 : a[2].toInt();
  if (tensor.layout() != at::kStrided || !tensor.numel()) return tensor;
  const auto sizes = tensor.sizes();
  c10::DimVector strides = c10::contiguous_strides(sizes);
  bool fits = a[2].isNone() || tensor.storage_offset() == offset;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (!a[1].isNone()) strides[dim] = items_of(a[1]).at(dim).toInt();
    TORCH_CHECK_VALUE(strides[dim] >= 0 && offset >= 0, "a layout must not be negative");
    fits &= sizes[dim] == 1 || strides[dim] == tensor.stride(dim);
  }
  if (fits) return tensor;
  const size_t span = at::detail::computeStorageNbytes(sizes, strides, 1, offset);
  TORCH_CHECK_VALUE(span >= static_cast<size_t>(offset + tensor.numel()),
                    printable(a[3].toStringRef()), " must have the strides ", strides,
                    " of an expanded tensor, not ", tensor.strides());
  const at::Tensor memory = tensor.new_zeros({static_cast<int64_t>(span)});
  return memory.as_strided(sizes, strides, offset).copy_(tensor);
}

// An input, and what in_layout gave for it. A plan takes a custom operator to write to all its
// arguments, so an input that cannot be written to must be left alone if nothing has changed.
IValue write_back(Args a, Bodies) {
  const at::Tensor &tensor = a[0].toTensor(), &copy = a[1].toTensor();
  if (tensor.is_same(copy) || tensor.equal(copy)) return {};
  (tensor.requires_grad() && tensor.is_leaf() ? tensor.detach() : tensor).copy_(copy);
  return {};
}

// The addresses that a tensor certainly covers: all of a contiguous one, and the first of another.
std::pair<uintptr_t, uintptr_t> certain_span(const IValue& value) {
  if (!value.isTensor()) return {};
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.has_storage() || tensor.is_meta() || !tensor.numel()) return {};
  const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  return {start, start + (tensor.is_contiguous() ? tensor.nbytes() : 1)};
}

// Whether the first argument has no element in common with another, as far as that is certain.
IValue are_apart(Args a, Bodies) {
  const auto first = certain_span(a[0]);
  return std::none_of(a.begin() + 1, a.end(), [&](const IValue& value) {
    const auto other = certain_span(value);
    return first.first < other.second && other.first < first.second;
  });
}

// A condition, then the parts of the message for when it is false.
IValue require(Args a, Bodies) {
  if (truth_of(a[0])) return {};
  std::ostringstream message;
  for (const IValue& part : a.slice(1)) {
    if (part.isString()) {
      message << printable(part.toStringRef());
    } else if (part.isDouble()) {
      message << "the float " << part.toDouble();
    } else if (part.isTensor()) {
      message << (part.toTensor().defined() ? "a tensor" : "an undefined tensor");
    } else if (part.isScalar() || part.isNone()) {
      message << part;
    } else {
      message << "a " << part.tagKind();
    }
  }
  TORCH_CHECK_VALUE(false, message.str());
}

IValue cond(Args a, Bodies bodies) { return (*bodies[!truth_of(a[0])])(items_of(a[1]).vec()); }

IValue while_loop(Args a, Bodies bodies) {
  const Args others = items_of(a[1]);
  Values state = items_of(a[0]).vec();
  bool has_run = false;
  for (; truth_of((*bodies[0])(joined(state, others))); has_run = true) {
    state = items_of((*bodies[1])(joined(state, others))).vec();
  }
  for (IValue& value : state) {  // Results never alias the operands.
    if (!has_run && value.isTensor()) value = value.toTensor().clone();
  }
  return tuple_of(std::move(state));
}

// With nothing to carry, this is map.
IValue scan(Args a, Bodies bodies) {
  Values carried = items_of(a[0]).vec();
  std::vector<std::vector<at::Tensor>> scanned, columns;
  for (const IValue& tensor : items_of(a[1])) scanned.push_back(tensor.toTensor().unbind());
  TORCH_CHECK(!scanned.empty() && !scanned[0].empty(),
              "map and scan need at least one element along their first dimension");
  for (const auto& rows : scanned) {
    TORCH_CHECK_VALUE(rows.size() == scanned[0].size(), "the first dimensions differ");
  }
  for (size_t row = 0; row < scanned[0].size(); ++row) {
    Values inputs = carried;
    for (const auto& rows : scanned) inputs.emplace_back(rows[row]);
    const IValue result = (*bodies[0])(joined(inputs, items_of(a[2])));
    carried = items_of(result).slice(0, carried.size()).vec();
    const Args rest = items_of(result).slice(carried.size());
    columns.resize(rest.size());
    for (size_t at = 0; at < rest.size(); ++at) {
      if (!rest[at].isNone()) columns[at].push_back(rest[at].toTensor());
    }
  }
  for (const auto& column : columns) {
    carried.push_back(column.empty() ? IValue() : IValue(at::stack(column)));
  }
  return tuple_of(std::move(carried));
}

IValue with_grad_mode(Args a, Bodies bodies) {
  const at::AutoGradMode mode(truth_of(a[0]));
  return (*bodies[0])(a.slice(1).vec());
}

// The name of an operator, and the operands of its ATen form. The operator may have a backward of
// its own in Python, so a backward that reaches its results fails.
IValue operator_form(Args a, Bodies bodies) {
  IValue results = [&] {
    const at::NoGradGuard no_gradients;
    return (*bodies[0])(a.slice(1).vec());
  }();
  at::Tensor zero;  // With the history of each operand that has any.
  for (const IValue& operand : a) {
    if (!at::GradMode::is_enabled() || !operand.isTensor()) continue;
    if (!operand.toTensor().requires_grad()) continue;
    const at::Tensor none = operand.toTensor().unsqueeze(0).narrow(0, 0, 0).abs().sum();
    zero = zero.defined() ? zero.add(none) : none;
  }
  if (!zero.defined()) return results;
  zero.register_hook([name = printable(a[0].toStringRef())](const at::Tensor&) {
    TORCH_CHECK(false, "the operator ", name,
                " is written in Python, and its ATen form has no backward. Train it from Python.");
  });
  Values tied = items_of(results).vec();
  for (IValue& result : tied) {
    if (!result.isTensor()) continue;
    const at::Tensor tensor = result.toTensor();
    if (tensor.is_floating_point() || tensor.is_complex()) {
      result = tensor.sub(zero.to(tensor.options()));
    }
  }
  return tuple_of(tied);
}

// The device, the dtype or None, whether it is on, whether it caches or None, and the operands.
IValue with_autocast(Args a, Bodies bodies) {
  namespace autocast = at::autocast;
  const at::DeviceType device = convert(a[0], *c10::DeviceObjType::get()).toDevice().type();
  if (device == at::kMeta) return (*bodies[0])(a.slice(4).vec());
  const bool was_on = autocast::is_autocast_enabled(device);
  const bool was_caching = autocast::is_autocast_cache_enabled();
  const at::ScalarType old_dtype = autocast::get_autocast_dtype(device);
  const at::ScalarType dtype = a[1].isNone() ? old_dtype : a[1].toScalarType();
  const bool is_possible = device != at::kCPU || dtype == at::kBFloat16 || dtype == at::kHalf;
  const auto set = [&](bool is_on, at::ScalarType to, bool caches) {
    autocast::set_autocast_enabled(device, is_on);
    autocast::set_autocast_dtype(device, to);
    autocast::set_autocast_cache_enabled(caches);
  };
  set(truth_of(a[2]) && is_possible, dtype, a[3].isNone() ? was_caching : truth_of(a[3]));
  autocast::increment_nesting();
  const auto restore = c10::make_scope_exit([&] {
    if (autocast::decrement_nesting() == 0) autocast::clear_cache();
    set(was_on, old_dtype, was_caching);
  });
  return (*bodies[0])(a.slice(4).vec());
}

// The object, the name of the method, and its arguments.
IValue call_method(Args a, Bodies) {
  const std::string& name = a[1].toStringRef();
  const bool is_allowed = !name.starts_with("__") || name == "__len__" || name == "__getitem__" ||
                          name == "__setitem__" || name == "__contains__" || name == "__call__";
  auto* method = is_allowed ? a[0].toObjectRef().type()->findMethod(name) : nullptr;
  TORCH_CHECK(method, "the object has no method ", quote(name));
  const auto& parameters = method->getSchema().arguments();
  Values stack = joined(a.slice(0, 1), a.slice(2));
  for (size_t at = 1; at < std::min(stack.size(), parameters.size()); ++at) {
    stack[at] = convert(stack[at], *parameters[at].type(), parameters[at].N());
  }
  return (*method)(std::move(stack));  // This adds the defaults, and checks the count.
}

const Builtin other_table[] = {
    {"list", 0, Builtin::any, PT2KIT_IS(list_of(a))},
    {"tuple", 0, Builtin::any, PT2KIT_IS(tuple_of(a.vec()))},
    {"dict", 0, Builtin::any, PT2KIT_IS(dict_of(a))},
    {"getitem", 2, 2, item_at},
    {"splice", 2, 2, splice},
    {"require", 1, Builtin::any, require},
    {"is_tensor", 1, 1, PT2KIT_IS(a[0].isTensor() && a[0].toTensor().defined())},
    {"dim", 1, 1, PT2KIT_IS(a[0].toTensor().dim())},
    {"numel", 1, 1, PT2KIT_IS(a[0].toTensor().numel())},
    {"size", 2, 2, PT2KIT_IS(a[0].toTensor().size(a[1].toInt()))},
    {"stride", 2, 2, PT2KIT_IS(a[0].toTensor().stride(a[1].toInt()))},
    {"sizes", 1, 1, PT2KIT_IS(a[0].toTensor().sizes())},
    {"strides", 1, 1, PT2KIT_IS(a[0].toTensor().strides())},
    {"storage_offset", 1, 1, PT2KIT_IS(a[0].toTensor().storage_offset())},
    {"is_contiguous", 2, 2, PT2KIT_IS(a[0].toTensor().is_contiguous(a[1].toMemoryFormat()))},
    {"dtype", 1, 1, PT2KIT_IS(a[0].toTensor().scalar_type())},
    {"device", 1, 1, PT2KIT_IS(a[0].toTensor().device())},
    {"layout", 1, 1, PT2KIT_IS(a[0].toTensor().layout())},
    {"clone_layout", 1, 1, clone_layout},
    {"in_layout", 4, 4, in_layout},
    {"write_back", 2, 2, write_back},
    {"are_apart", 1, Builtin::any, are_apart},
    {"method", 2, Builtin::any, call_method},
    {"invoke", 0, Builtin::any, [](Args a, Bodies bodies) { return (*bodies[0])(a.vec()); }, 1},
    {"operator_form", 1, Builtin::any, operator_form, 1},
    {"cond", 2, 2, cond, 2},
    {"while_loop", 2, 2, while_loop, 2},
    {"scan", 3, 3, scan, 1},
    {"grad_mode", 1, Builtin::any, with_grad_mode, 1},
    {"autocast", 4, Builtin::any, with_autocast, 1},
};

}  // namespace

c10::ArrayRef<Builtin> other_builtins() { return other_table; }

}  // namespace pt2kit::detail
