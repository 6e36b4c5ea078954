// From the bytes of a plan's code to routines that are bound to this libtorch's operators.
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <map>

#include "code.hpp"

namespace pt2kit::detail {
namespace {

// By operator, or by namespace with its colons. A test holds it equal to the Python loader's.
const std::map<std::string_view, const char*> needs_trust{
    {"aten::from_file", "reads or writes files"},
    {"aten::save", "reads or writes files"},
    {"debugprims::", "reads or writes files"},
    {"prim::rpc_async", "uses the network"},
    {"prim::rpc_sync", "uses the network"},
    {"prim::rpc_remote", "uses the network"},
    {"c10d::", "uses the network"},
    {"_c10d_functional::", "uses the network"},
    {"c10d_functional::", "uses the network"},
    {"_c10d_functional_autograd::", "uses the network"},
    {"symm_mem::", "uses the network"},
    {"_dtensor::", "uses the network"},
    {"inductor::", "handles raw memory"},
    {"aten::manual_seed", "changes the state of the process"},
    {"cuda::", "changes the state of the process"},
};

void require_trust(std::string_view name, const Options& options) {
  auto found = needs_trust.find(name);
  if (found == needs_trust.end()) found = needs_trust.find(name.substr(0, name.find("::") + 2));
  const auto& trust = options.trust;
  if (found != needs_trust.end() && std::find(trust.begin(), trust.end(), name) == trust.end()) {
    fail(Kind::untrusted, quote(name), " ", found->second,
         ". If you trust this file, add that name to the option trust.");
  }
}

// An entry of the plan's table. It is looked up at its first use, so that a refusal names a node.
struct Function {
  std::string_view name, overload;
  std::vector<std::string_view> arguments;  // An empty name stands for the next position.
  bool is_functional = false;

  const Builtin* builtin = nullptr;
  std::optional<c10::OperatorHandle> op;
  std::vector<std::optional<size_t>> sources;  // For each parameter, the argument that it gets.
};

const Builtin& find_builtin(std::string_view name) {
  for (const auto table : {number_builtins(), other_builtins(), fused_builtins()}) {
    for (const Builtin& builtin : table) {
      if (builtin.name == name) return builtin;
    }
  }
  fail(Kind::unsupported, "this pt2kit has no function ", quote(name), ". Use a newer one.");
}

void find_operator(Function& function, const Options& options) {
  require_trust(function.name, options);
  const c10::OperatorName name{std::string(function.name), std::string(function.overload)};
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op) {
    fail(Kind::unsupported, "the operator ", quote(c10::toString(name)), " is not registered. ",
         "Link or load the library that defines it, or save with libraries=True. If it is ",
         "torch's own, use a newer libtorch.");
  }
  const c10::FunctionSchema& schema = op->schema();
  const auto& parameters = schema.arguments();
  function.sources.resize(parameters.size());
  bool fits = !schema.is_vararg() && !schema.is_varret();
  for (size_t at = 0; fits && at < function.arguments.size(); ++at) {
    const std::string_view given = function.arguments[at];
    const size_t place = given.empty() ? at : schema.argumentIndexWithName(given).value_or(-1);
    fits = place < parameters.size() && !std::exchange(function.sources[place], at);
  }
  for (size_t at = 0; at < parameters.size(); ++at) {
    fits &= function.sources[at] || parameters[at].default_value();
  }
  if (!fits) {
    fail(Kind::unsupported, "its arguments do not fit ", schema,
         ". Use the release of libtorch that the program was exported with, or a newer one.");
  }
  function.op = op;
}

class Linker {
 public:
  Linker(std::string_view bytes, const Options& options, std::deque<Routine>& routines)
      : reader_(bytes), options_(options), routines_(routines) {}

  void link() {
    reader_.record(3);
    functions_ = reader_.list([&] { return function(); });
    constants_ = reader_.list([&] { return read_value(reader_, options_); });
    for (size_t count = reader_.array(); count; --count) routines_.push_back(routine());
    if (routines_.empty()) Reader::malformed();
    reader_.finish();
  }

 private:
  Function function() {
    Function read;
    reader_.record(4);
    read.name = reader_.text();
    read.overload = reader_.text();
    read.arguments = reader_.list([&] { return reader_.text(); });
    read.is_functional = reader_.boolean();
    return read;
  }

  Routine routine() {
    Routine made;
    reader_.record(3);
    made.input_count = reader_.index(UINT32_MAX);
    for (size_t count = reader_.array(); count; --count) {
      made.steps.push_back(step(made.input_count + made.steps.size()));
      for (const Routine* body : made.steps.back().bodies) {
        made.depth = std::max(made.depth, body->depth + 1);
      }
    }
    enforce("nesting", options_.limits.nesting, made.depth, "its subgraphs");
    made.result = operand(place(made.input_count + made.steps.size()));
    return made;
  }

  // A slot that is filled by now or, counting down from -1, a constant.
  int64_t place(uint64_t filled) {
    const int64_t number = reader_.integer();
    const uint64_t index = number < 0 ? ~number : number;
    if (index >= (number < 0 ? constants_.size() : filled)) Reader::malformed();
    return number;
  }

  Operand operand(int64_t place) const {
    return place < 0 ? Operand{constants_[~place]} : Operand{{}, place};
  }

  Step step(uint64_t filled) {
    Step made;
    reader_.record(5);
    Function& function = functions_[reader_.index(functions_.size())];
    const auto places = reader_.list([&] { return place(filled); });
    made.dead = reader_.list([&] { return reader_.index(filled + 1); });
    // Only earlier routines, so that none can call itself.
    made.bodies = reader_.list(
        [&]() -> const Routine* { return &routines_[reader_.index(routines_.size())]; });
    made.node = printable(reader_.text());
    naming([&] { return "node '" + made.node + "'"; }, [&] { bind(made, function, places); });
    mark_last_uses(made);
    return made;
  }

  void bind(Step& step, Function& function, const std::vector<int64_t>& places) {
    if (function.name.find("::") == std::string_view::npos) {
      if (!function.builtin) function.builtin = &find_builtin(function.name);
      const Builtin& builtin = *(step.builtin = function.builtin);
      const bool fits = places.size() >= builtin.least && places.size() <= builtin.most;
      if (!fits || step.bodies.size() != builtin.bodies) Reader::malformed();
      for (const int64_t place : places) step.operands.push_back(operand(place));
      return;
    }
    if (!function.op) find_operator(function, options_);
    if (places.size() != function.arguments.size()) Reader::malformed();
    step.op = function.op;
    step.is_functional = function.is_functional;
    const auto& parameters = step.op->schema().arguments();
    for (size_t at = 0; at < parameters.size(); ++at) {
      const auto source = function.sources[at];
      step.operands.push_back(source ? argument(places[*source], parameters[at])
                                     : Operand{*parameters[at].default_value()});
    }
  }

  Operand argument(int64_t place, const c10::Argument& parameter) {
    Operand made = operand(place);
    const c10::Type& type = *parameter.type();
    // A number that becomes a tensor must be a new one each time if it may be written or returned.
    if (place >= 0 || (parameter.alias_info() && !made.constant.isNone())) {
      const bool is_optional = type.kind() == c10::TypeKind::OptionalType;
      const c10::Type& wanted = is_optional ? *type.containedTypes()[0] : type;
      made.takes_tensor = wanted.kind() == c10::TypeKind::TensorType;
      made.parameter = &parameter;
      return made;
    }
    const auto key = std::tuple(place, &type, parameter.N());
    if (!converted_.count(key)) converted_[key] = convert(made.constant, type, parameter.N());
    return {converted_[key]};
  }

  // Such a value is moved to the stack, which saves counting its references.
  static void mark_last_uses(Step& step) {
    std::sort(step.dead.begin(), step.dead.end());
    std::vector<bool> is_moved(step.dead.size());
    for (auto operand = step.operands.rbegin(); operand != step.operands.rend(); ++operand) {
      const auto slot = static_cast<uint64_t>(operand->slot);
      const size_t at =
          std::lower_bound(step.dead.begin(), step.dead.end(), slot) - step.dead.begin();
      if (at < step.dead.size() && step.dead[at] == slot && !is_moved[at]) {
        is_moved[at] = operand->is_last_use = true;
      }
    }
  }

  Reader reader_;
  const Options& options_;
  std::deque<Routine>& routines_;
  std::vector<Function> functions_;
  Values constants_;
  std::map<std::tuple<int64_t, const c10::Type*, std::optional<int32_t>>, IValue> converted_;
};

}  // namespace

Code::Code(std::string_view bytes, const Options& options) {
  const c10::InferenceMode ordinary(false);  // Autograd may have to save a constant.
  Linker(bytes, options, routines_).link();
}

}  // namespace pt2kit::detail
