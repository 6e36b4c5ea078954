// The loop that runs a routine.
#include <chrono>

#include "code.hpp"

namespace pt2kit::detail {
namespace {

thread_local Timings* running_timings = nullptr;

IValue cloned(const IValue& value) {
  if (value.isTensor()) return value.toTensor().clone();
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, cloned(list.get(at)));
  return list;
}

// The operator's results, or None, followed by the new values of what it writes to.
IValue call_functionally(const c10::OperatorHandle& op, Values& stack) {
  Values written;
  for (size_t at = 0; at < stack.size(); ++at) {
    const c10::AliasInfo* alias = op.schema().arguments()[at].alias_info();
    if (alias && alias->isWrite()) written.push_back(stack[at] = cloned(stack[at]));
  }
  op.callBoxed(stack);
  if (stack.empty()) stack.emplace_back();
  stack.insert(stack.end(), written.begin(), written.end());
  return tuple_of(stack);
}

IValue call(const Step& step, Values& stack) {
  if (step.builtin) return step.builtin->call(stack, step.bodies);
  if (step.is_functional) return call_functionally(*step.op, stack);
  step.op->callBoxed(stack);
  if (stack.size() == 1) return std::move(stack[0]);
  return stack.empty() ? IValue() : tuple_of(stack);
}

void push(const Operand& operand, Values& slots, Values& stack) {
  if (operand.is_last_use) {
    stack.push_back(std::move(slots[operand.slot]));
  } else {
    stack.push_back(operand.slot < 0 ? operand.constant : slots[operand.slot]);
  }
  if (IValue& value = stack.back();
      operand.parameter && !(operand.takes_tensor && value.isTensor())) {
    value = convert(std::move(value), *operand.parameter->type(), operand.parameter->N());
  }
}

}  // namespace

Timings::Timings() { running_timings = this; }
Timings::~Timings() { running_timings = nullptr; }

IValue Routine::operator()(Values slots) const {
  TORCH_CHECK(slots.size() == input_count, "a graph takes ", input_count, " inputs, not ",
              slots.size());
  slots.reserve(input_count + steps.size());
  Values stack;
  Timings* const timings = running_timings;
  using Clock = std::chrono::steady_clock;
  for (const Step& step : steps) {
    const Clock::time_point start = timings ? Clock::now() : Clock::time_point();
    try {
      for (const Operand& operand : step.operands) push(operand, slots, stack);
      slots.push_back(call(step, stack));
    } catch (c10::Error& error) {
      if (!step.node.empty()) error.add_context("in node '" + step.node + "'");
      throw;
    }
    stack.clear();
    for (const uint64_t slot : step.dead) slots[slot] = IValue();
    if (timings && step.bodies.empty()) {
      const std::chrono::duration<double> taken = Clock::now() - start;
      timings->seconds[step.node] += taken.count();
    }
  }
  return result.slot < 0 ? result.constant : slots[result.slot];
}

const Step* Code::step_with_fixed_strides() const {
  for (const Routine& routine : routines_) {
    for (const Step& step : routine.steps) {
      const std::string_view name = step.op ? std::string_view(step.op->schema().name()) : "";
      if (name.starts_with("aten::as_strided") || name.starts_with("aten::_reshape_alias"))
        return &step;
    }
  }
  return nullptr;
}

Values Code::operator()(Values inputs) const {
  Values results = items_of(routines_.back()(std::move(inputs))).vec();
  for (IValue& result : results) {
    if (result.isTensor() && !result.toTensor().defined()) result = IValue();
  }
  return results;
}

}  // namespace pt2kit::detail
