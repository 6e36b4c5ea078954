// A call of a module straight from Python's objects. Finding the weights in Python and converting
// them for torchbind would take longer than a small model does.
#include "direct.hpp"

#include <ATen/core/grad_mode.h>

#include "../fast.hpp"

// These belong to Python's stable ABI, so its headers are not needed.
extern "C" {
void Py_DecRef(PyObject*);
PyObject* PyObject_GenericGetAttr(PyObject*, PyObject*);
PyObject* PyObject_GetItem(PyObject*, PyObject*);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, intptr_t);
PyObject* PyList_New(intptr_t);
PyObject* PyList_GetItem(PyObject*, intptr_t);
int PyList_SetItem(PyObject*, intptr_t, PyObject*);
intptr_t PyList_Size(PyObject*);
char* PyBytes_AsString(PyObject*);
intptr_t PyBytes_Size(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyBool_FromLong(long);
void PyErr_Clear();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace pt2kit::detail {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// The fields of `DirectPlan` in runtime/direct.py.
struct DirectPlan {
  explicit DirectPlan(PyObject* tuple)
      : code(static_cast<const FastCode*>(PyLong_AsVoidPtr(PyTuple_GetItem(tuple, 0)))),
        wrap(reinterpret_cast<decltype(wrap)>(PyLong_AsVoidPtr(PyTuple_GetItem(tuple, 1)))),
        address_name(PyTuple_GetItem(tuple, 2)),
        tensor_type(PyTuple_GetItem(tuple, 3)),
        parameter_type(PyTuple_GetItem(tuple, 4)),
        keys(PyTuple_GetItem(tuple, 5)),
        sources(numbers_in(PyTuple_GetItem(tuple, 6))),
        weights(numbers_in(PyTuple_GetItem(tuple, 7))),
        has_state(PyObject_IsTrue(PyTuple_GetItem(tuple, 8))) {}

  static c10::ArrayRef<int32_t> numbers_in(PyObject* bytes) {
    return {reinterpret_cast<const int32_t*>(PyBytes_AsString(bytes)),
            PyBytes_Size(bytes) / sizeof(int32_t)};
  }

  // Adds an object to `tensors`, unless it is of another class or would record gradients.
  bool take(PyObject* object, Values& tensors) const {
    const Owned type(PyObject_Type(object));
    if (type.get() != tensor_type && type.get() != parameter_type) return false;
    const Owned address(PyObject_GenericGetAttr(object, address_name));
    if (!address) return false;
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address.get()));
    tensors.emplace_back(at::Tensor(Pointer::reclaim_copy(tensor)));
    return !(tensor->requires_grad() && at::GradMode::is_enabled());
  }

  const FastCode* code;
  PyObject* (*wrap)(const at::TensorBase&);
  PyObject *address_name, *tensor_type, *parameter_type, *keys;
  c10::ArrayRef<int32_t> sources, weights;
  bool has_state;
};

thread_local std::exception_ptr failure;

// A later call may write to the state, and must not change a result.
void copy_views(Values& results, Args weights) {
  for (IValue& result : results) {
    const auto holds_it = [&](const IValue& weight) {
      return result.toTensor().is_alias_of(weight.toTensor());
    };
    if (result.isTensor() && result.toTensor().defined() &&
        std::any_of(weights.begin(), weights.end(), holds_it)) {
      result = result.toTensor().clone();
    }
  }
}

bool find_inputs(const DirectPlan& plan, PyObject* module, PyObject* leaves, Values& inputs) {
  std::vector<Owned> found(plan.sources.size() + 1);
  for (size_t at = 0; at < plan.sources.size(); ++at) {
    const int32_t source = plan.sources[at];
    PyObject* key = PyTuple_GetItem(plan.keys, at);
    found[at + 1].reset(
        source >= 0 ? PyObject_GetItem(found[source].get(), key)
                    : PyObject_GenericGetAttr(~source ? found[~source].get() : module, key));
    if (!found[at + 1]) return false;
  }
  inputs.reserve(plan.code->input_count());
  for (const int32_t place : plan.weights) {
    if (!plan.take(found[place].get(), inputs)) return false;
  }
  for (intptr_t at = 0; at < PyList_Size(leaves); ++at) {
    if (!plan.take(PyList_GetItem(leaves, at), inputs)) return false;
  }
  const auto is_plain = [](const IValue& leaf) {
    return leaf.toTensor().is_contiguous() && !leaf.toTensor().storage_offset();
  };
  return plan.code->accepts(inputs) &&
         std::all_of(inputs.begin() + plan.weights.size(), inputs.end(), is_plain);
}

}  // namespace

void throw_direct_failure() {
  if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
}

PyObject* call_directly(PyObject* given, PyObject* module, PyObject* leaves) {
  const DirectPlan plan(given);
  Values inputs;  // It holds them until the GIL is back, which dropping the last reference takes.
  if (!find_inputs(plan, module, leaves, inputs)) {
    PyErr_Clear();
    return PyBool_FromLong(false);
  }
  std::optional<Values> results;
  void* thread = PyEval_SaveThread();
  try {
    results = (*plan.code)(inputs);
    if (plan.has_state) copy_views(*results, Args(inputs).slice(0, plan.weights.size()));
  } catch (const std::exception&) {
    results.reset();
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (!results) return PyBool_FromLong(true);
  Owned list(PyList_New(results->size()));
  for (size_t at = 0; list && at < results->size(); ++at) {
    const IValue& result = (*results)[at];
    PyObject* wrapped = plan.wrap(result.isTensor() ? result.toTensor() : at::Tensor());
    if (!wrapped) return nullptr;
    PyList_SetItem(list.get(), at, wrapped);
  }
  return list.release();
}

}  // namespace pt2kit::detail
