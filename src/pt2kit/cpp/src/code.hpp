// The executable part of a plan: routines, each a flat list of steps over numbered slots.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <deque>
#include <unordered_map>

#include "values.hpp"

namespace pt2kit::detail {

class Routine;
using Args = c10::ArrayRef<IValue>;
using Bodies = c10::ArrayRef<const Routine*>;

// A function of the plan that is no operator of torch's.
struct Builtin {
  static constexpr size_t any = SIZE_MAX;
  std::string_view name;
  size_t least, most;  // Arguments.
  IValue (*call)(Args, Bodies);
  size_t bodies = 0;
};
// The call of a builtin that is one expression in its arguments `a`.
#define PT2KIT_IS(expression) [](Args a, Bodies) -> IValue { return expression; }

c10::ArrayRef<Builtin> number_builtins();
c10::ArrayRef<Builtin> other_builtins();
c10::ArrayRef<Builtin> fused_builtins();
bool truth_of(const IValue& value);

struct Operand {
  IValue constant;
  int64_t slot = -1;  // Negative for a constant.
  bool is_last_use = false;
  bool takes_tensor = false;
  const c10::Argument* parameter = nullptr;  // If the value must be converted on each call.
};

struct Step {
  std::optional<c10::OperatorHandle> op;
  bool is_functional = false;  // The operator gets copies of what it writes to, and returns them.
  const Builtin* builtin = nullptr;
  std::vector<Operand> operands;
  std::vector<const Routine*> bodies;
  std::vector<uint64_t> dead;  // The slots to clear afterwards.
  std::string node;
};

// While it lasts, the steps that this thread runs add their seconds to it, by their node.
class Timings {
 public:
  Timings();
  ~Timings();

  std::unordered_map<std::string, double> seconds;
};

// Its inputs fill the first slots, and each step fills the next. Calls share no state.
class Routine {
 public:
  IValue operator()(Values inputs) const;

  uint64_t input_count = 0;
  uint64_t depth = 1;
  std::vector<Step> steps;
  Operand result;
};

class Code {
 public:
  // Proves every index, finds every operator and binds its arguments. It runs nothing.
  Code(std::string_view bytes, const Options& options);
  Code(const Code&) = delete;
  Code& operator=(const Code&) = delete;

  // The results of the last routine, which is the program.
  Values operator()(Values inputs) const;
  uint64_t input_count() const { return routines_.back().input_count; }
  // A step that finds elements by strides which the graph holds, or null.
  const Step* step_with_fixed_strides() const;

 private:
  std::deque<Routine> routines_;
};

}  // namespace pt2kit::detail
