// pt2kit.h in terms of pt2kit.hpp. No exception leaves it.
#include <ATen/DLConvertor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <pt2kit/pt2kit.h>
#include <pt2kit/pt2kit.hpp>

#include <deque>

#include "values.hpp"

struct pt2kit_archive {
  pt2kit::Archive archive;
  std::vector<pt2kit_program> programs = {};
  std::deque<std::vector<pt2kit_port>> ports = {};
};

struct pt2kit_session {
  pt2kit::Session session;
  std::vector<std::string> parameter_names = {};
};

struct pt2kit_value {
  c10::IValue value;
};

namespace {

namespace inner = pt2kit::detail;

thread_local std::string last_error;
thread_local bool records_gradients = false;

template <typename Action>
pt2kit_status guarded(const Action& action) noexcept {
  try {
    action();
    return PT2KIT_OK;
  } catch (const pt2kit::Error& error) {
    last_error = error.what();
    return static_cast<pt2kit_status>(error.kind());
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return PT2KIT_FAILED;
}

template <typename Thing>
Thing* given(Thing* pointer) {
  if (!pointer) inner::fail(inner::Kind::input, "An argument is NULL that must not be.");
  return pointer;
}

// The handle is NULL after a failure, so that a caller can free it either way.
template <typename Handle, typename Make>
pt2kit_status create(Handle** out, const Make& make) {
  return guarded([&] {
    *given(out) = nullptr;
    *out = new Handle{make()};
  });
}

const c10::IValue& of_kind(const pt2kit_value* handle, std::string_view kind) {
  if (pt2kit_kind(given(handle)) != kind) {
    inner::fail(inner::Kind::input, "The value is of kind ", pt2kit_kind(handle), ", not ", kind,
                ".");
  }
  return handle->value;
}

const at::Tensor& tensor_of(const pt2kit_value* handle) {
  return of_kind(handle, "tensor").toTensor();
}

at::ScalarType dtype_of(const char* name) try {
  return inner::dtype_named(name);
} catch (const pt2kit::Error&) {
  inner::fail(inner::Kind::input, inner::quote(name), " is no dtype. Use torch's name, such as ",
              "float32 or int64.");
}

std::vector<std::string> texts_of(const char* const* list) {
  std::vector<std::string> texts;
  while (list && *list) texts.emplace_back(*list++);
  return texts;
}

pt2kit::Options options_of(const pt2kit_options& from) {
  pt2kit::Options options;
  if (from.device) options.device = c10::Device(from.device);
  options.mmap = from.mmap;
  options.fast = from.fast;
  options.verify = !from.skip_crcs;
  options.programs = texts_of(from.programs);
  options.trust = texts_of(from.trust);
  return options;
}

const pt2kit_port* add_ports(pt2kit_archive& handle, const std::vector<pt2kit::Port>& ports) {
  std::vector<pt2kit_port>& made = handle.ports.emplace_back();
  for (const pt2kit::Port& port : ports) {
    made.push_back({port.name.c_str(), port.kind.c_str(), port.dtype.c_str(), port.sizes.data(),
                    port.sizes.size(), port.description.c_str()});
  }
  return made.data();
}

const char* text_at(const std::vector<std::string>& texts, size_t index) {
  return index < texts.size() ? texts[index].c_str() : nullptr;
}

}  // namespace

const char* pt2kit_last_error() { return last_error.c_str(); }

pt2kit_status pt2kit_open(const char* path, const pt2kit_options* options, pt2kit_archive** out) {
  return create(out, [&] {
    const std::filesystem::path file(reinterpret_cast<const char8_t*>(given(path)));
    pt2kit_archive made{pt2kit::Archive(file, options_of(options ? *options : pt2kit_options{}))};
    for (const pt2kit::Program& one : made.archive.programs()) {
      made.programs.push_back({one.name.c_str(), add_ports(made, one.inputs), one.inputs.size(),
                               add_ports(made, one.outputs), one.outputs.size()});
    }
    return made;
  });
}

void pt2kit_archive_free(pt2kit_archive* archive) { delete archive; }

const pt2kit_program* pt2kit_program_at(const pt2kit_archive* archive, size_t index) {
  return archive && index < archive->programs.size() ? &archive->programs[index] : nullptr;
}

const char* pt2kit_extra_file_at(const pt2kit_archive* archive, size_t index) {
  return archive ? text_at(archive->archive.extra_files(), index) : nullptr;
}

pt2kit_status pt2kit_extra_file(const pt2kit_archive* archive, const char* name,
                                pt2kit_value** out) {
  return create(out, [&] { return given(archive)->archive.extra_file(given(name)); });
}

pt2kit_status pt2kit_session_new(const pt2kit_archive* archive, pt2kit_session** out) {
  return create(out, [&] {
    pt2kit_session made{given(archive)->archive.session()};
    for (const auto& named : made.session.named_parameters()) {
      made.parameter_names.push_back(named.first);
    }
    return made;
  });
}

pt2kit_status pt2kit_session_reset(pt2kit_session* session) {
  return guarded([&] { given(session)->session.reset(); });
}

void pt2kit_session_free(pt2kit_session* session) { delete session; }

pt2kit_status pt2kit_run(const pt2kit_session* session, const char* program,
                         pt2kit_value* const* inputs, size_t input_count, pt2kit_value** outputs,
                         size_t output_count) {
  return guarded([&] {
    for (size_t at = 0; at < output_count; ++at) given(outputs)[at] = nullptr;
    const std::string name = program ? program : "";
    // Before the call, which may change the state.
    if (const size_t due = given(session)->session.program(name).outputs.size();
        due != output_count) {
      inner::fail(inner::Kind::input, "The program has ", due, " outputs, not ", output_count, ".");
    }
    inner::Values values;
    for (size_t at = 0; at < input_count; ++at) {
      values.push_back(given(inputs)[at] ? inputs[at]->value : c10::IValue());
    }
    const at::AutoGradMode mode(records_gradients);
    values = session->session.run(std::move(values), name);
    for (size_t at = 0; at < output_count; ++at) outputs[at] = new pt2kit_value{values[at]};
  });
}

pt2kit_status pt2kit_from_buffer(void* data, const char* dtype, const int64_t* sizes, size_t rank,
                                 pt2kit_value** out) {
  return create(out, [&] {
    const at::IntArrayRef shape(rank ? given(sizes) : nullptr, rank);
    const auto type = at::dtype(dtype_of(given(dtype))).device(at::kCPU);
    return at::from_blob(c10::multiply_integers(shape) ? given(data) : data, shape, type);
  });
}

pt2kit_status pt2kit_from_dlpack(DLManagedTensor* tensor, pt2kit_value** out) {
  return create(out, [&] { return at::fromDLPack(given(tensor)); });
}

pt2kit_status pt2kit_from_int(int64_t number, pt2kit_value** out) {
  return create(out, [&] { return number; });
}

pt2kit_status pt2kit_from_float(double number, pt2kit_value** out) {
  return create(out, [&] { return number; });
}

pt2kit_status pt2kit_from_bool(int truth, pt2kit_value** out) {
  return create(out, [&] { return truth != 0; });
}

pt2kit_status pt2kit_from_string(const char* text, pt2kit_value** out) {
  return create(out, [&] { return std::string(given(text)); });
}

void pt2kit_value_free(pt2kit_value* value) { delete value; }

const char* pt2kit_kind(const pt2kit_value* handle) {
  if (!handle || handle->value.isNone()) return "none";
  const c10::IValue& value = handle->value;
  if (value.isTensor()) return "tensor";
  if (value.isInt()) return "int";
  if (value.isDouble()) return "float";
  if (value.isBool()) return "bool";
  return value.isString() ? "string" : "other";
}

pt2kit_status pt2kit_shape(const pt2kit_value* tensor, const char** dtype, const int64_t** sizes,
                           size_t* rank) {
  return guarded([&] {
    if (dtype) *dtype = inner::name_of(tensor_of(tensor).scalar_type());
    if (sizes) *sizes = tensor_of(tensor).sizes().data();
    if (rank) *rank = tensor_of(tensor).dim();
  });
}

pt2kit_status pt2kit_to_string(const pt2kit_value* value, const char** text, size_t* size) {
  return guarded([&] {
    const std::string& content = of_kind(value, "string").toStringRef();
    *given(text) = content.c_str();
    if (size) *size = content.size();
  });
}

pt2kit_status pt2kit_to_buffer(const pt2kit_value* tensor, const char* dtype, void* data,
                               size_t size) {
  return guarded([&] {
    const at::Tensor source = tensor_of(tensor).detach();
    const char* actual = inner::name_of(source.scalar_type());
    if (std::string_view(given(dtype)) != actual || size != source.nbytes()) {
      inner::fail(inner::Kind::input, "The tensor has ", source.nbytes(), " bytes of ", actual,
                  ", not ", size, " of ", dtype, ".");
    }
    const auto type = source.options().device(at::kCPU);
    if (size) at::from_blob(given(data), source.sizes(), type).copy_(source);
  });
}

pt2kit_status pt2kit_to_dlpack(const pt2kit_value* tensor, DLManagedTensor** out) {
  return guarded([&] {  // DLPack has no flags for a conjugate or a negative view.
    *given(out) = at::toDLPack(tensor_of(tensor).detach().resolve_conj().resolve_neg());
  });
}

pt2kit_status pt2kit_to_int(const pt2kit_value* value, int64_t* out) {
  return guarded([&] {
    const bool is_bool = given(value)->value.isBool();
    *given(out) = is_bool ? value->value.toBool() : of_kind(value, "int").toInt();
  });
}

pt2kit_status pt2kit_to_float(const pt2kit_value* value, double* out) {
  return guarded([&] { *given(out) = of_kind(value, "float").toDouble(); });
}

pt2kit_status pt2kit_to_device(const pt2kit_value* tensor, const char* device, pt2kit_value** out) {
  return create(out, [&] { return tensor_of(tensor).to(c10::Device(given(device))); });
}

void pt2kit_record_gradients(int is_on) { records_gradients = is_on; }

pt2kit_status pt2kit_require_gradient(pt2kit_value* tensor) {
  return guarded([&] { tensor_of(tensor).requires_grad_(); });
}

const char* pt2kit_parameter_at(const pt2kit_session* session, size_t index) {
  return session ? text_at(session->parameter_names, index) : nullptr;
}

pt2kit_status pt2kit_parameter(const pt2kit_session* session, const char* name,
                               pt2kit_value** out) {
  return create(out, [&] {
    for (const auto& named : given(session)->session.named_parameters()) {
      if (named.first == given(name)) return named.second;
    }
    inner::fail(inner::Kind::input, "There is no parameter ", inner::quote(given(name)), ".");
  });
}

pt2kit_status pt2kit_backward(const pt2kit_value* output, const pt2kit_value* gradient) {
  return guarded([&] {
    if (!tensor_of(output).requires_grad()) {
      inner::fail(inner::Kind::input, "The output has no gradient. Call ",
                  "pt2kit_record_gradients(1) before pt2kit_run.");
    }
    tensor_of(output).backward(gradient ? tensor_of(gradient) : at::Tensor());
  });
}

pt2kit_status pt2kit_take_gradient(pt2kit_value* tensor, pt2kit_value** out) {
  return create(out, [&] {
    const at::Tensor gradient = std::exchange(tensor_of(tensor).mutable_grad(), at::Tensor());
    return gradient.defined() ? c10::IValue(gradient) : c10::IValue();
  });
}

pt2kit_status pt2kit_assign(pt2kit_value* tensor, const pt2kit_value* source) {
  return guarded([&] {
    const at::Tensor &to = tensor_of(tensor), &from = tensor_of(source);
    if (to.sizes() != from.sizes()) {
      inner::fail(inner::Kind::input, "The sizes are ", from.sizes(), ", not ", to.sizes(), ".");
    }
    const at::NoGradGuard no_gradients;
    to.copy_(from);
  });
}
