#pragma once

struct _object;
using PyObject = _object;

namespace pt2kit::detail {

// Runs a program that changes nothing, and whose inputs and results are all tensors. It is called
// with the GIL. It returns the list of results, or False if the call needs the ordinary route.
PyObject* call_directly(PyObject* plan, PyObject* module, PyObject* leaves);

}  // namespace pt2kit::detail
