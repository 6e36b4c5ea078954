#pragma once

struct _object;
using PyObject = _object;

namespace pt2kit::detail {

// Runs a program whose inputs and results are all tensors. It is called with the GIL. It returns
// the list of results, False if the call needs the ordinary route, or True if it has failed.
PyObject* call_directly(PyObject* plan, PyObject* module, PyObject* leaves);

// Throws what this thread's last direct call failed with. torchbind then makes it Python's.
void throw_direct_failure();

}  // namespace pt2kit::detail
