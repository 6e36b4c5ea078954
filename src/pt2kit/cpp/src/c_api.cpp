// pt2kit.h in terms of pt2kit.hpp. No exception leaves it.
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <pt2kit/pt2kit.h>
#include <pt2kit/pt2kit.hpp>

#include <charconv>
#include <cstring>
#include <deque>
#include <set>

#include "lent_memory.hpp"
#include "plan.hpp"

namespace pt2kit::detail {

// The programs as C sees them. They point into the archive's own.
struct Listing {
  std::vector<pt2kit_program> programs;
  std::deque<std::vector<pt2kit_port>> ports;
};

}  // namespace pt2kit::detail

struct pt2kit_archive {
  pt2kit::Archive archive;
  std::shared_ptr<pt2kit::detail::Listing> listing;
};

struct pt2kit_session {
  pt2kit::Session session;
  std::shared_ptr<pt2kit::detail::Listing> listing;
  std::vector<std::string> parameter_names, buffer_names, state_names;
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
  } catch (...) {
    last_error = "An operator threw something that is no exception.";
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

c10::Device device_of(const char* name) try {
  return c10::Device(given(name));
} catch (const c10::Error&) {
  inner::fail(inner::Kind::input, inner::quote(name), " is no device, such as cpu or cuda:0.");
}

std::filesystem::path path_of(const char* text) {
  return reinterpret_cast<const char8_t*>(given(text));
}

void apply_setting(pt2kit::Options& options, std::string_view name, const char* value) {
  const auto number = [&](uint64_t most = UINT64_MAX) {
    uint64_t read = 0;
    const auto [stop, error] = std::from_chars(value, value + std::strlen(value), read);
    if (error != std::errc() || *stop || read > most) {
      inner::fail(inner::Kind::input, "The setting ", name, " must be a number from 0 to ", most,
                  ", not ", inner::quote(value), ".");
    }
    return read;
  };
  // clang-format off
  if (name == "device") options.device = device_of(value);
  else if (name == "mmap") options.mmap = number(1);
  else if (name == "verify") options.verify = number(1);
  else if (name == "fast") options.fast = number(1);
  else if (name == "programs") options.programs.push_back(value);
  else if (name == "trust") options.trust.push_back(value);
  else if (name == "sha256") options.sha256 = value;
  else if (name == "limits.members") options.limits.members = number();
  else if (name == "limits.json_bytes") options.limits.json_bytes = number();
  else if (name == "limits.nesting") options.limits.nesting = number();
  else if (name == "limits.inflation_ratio") options.limits.inflation_ratio = number();
  else if (name == "limits.tensor_bytes") options.limits.tensor_bytes = number();
  else inner::fail(inner::Kind::input, "There is no setting ", inner::quote(name),
                   ". Use a field of Options in options.hpp, such as verify or limits.members.");
  // clang-format on
}

pt2kit::Options options_of(const pt2kit_setting* settings, size_t count) {
  pt2kit::Options options;
  std::set<std::string_view> seen;
  for (size_t at = 0; at < count; ++at) {
    const std::string_view name = given(given(settings)[at].name);
    apply_setting(options, name, given(settings[at].value));
    if (!seen.insert(name).second && name != "programs" && name != "trust") {
      inner::fail(inner::Kind::input, "The setting ", name, " is given twice. Keep one.");
    }
  }
  return options;
}

pt2kit::Options options_of(const pt2kit_options& from) {
  pt2kit::Options options;
  if (from.device) options.device = device_of(from.device);
  options.mmap = from.mmap;
  options.verify = !from.skip_crcs;
  for (auto* name = from.programs; name && *name; ++name) options.programs.push_back(*name);
  for (auto* name = from.trust; name && *name; ++name) options.trust.push_back(*name);
  return options;
}

pt2kit_archive archive_handle(const pt2kit::Archive& archive) {
  const auto listing = std::make_shared<inner::Listing>();
  const auto add = [&](const std::vector<pt2kit::Port>& ports) {
    std::vector<pt2kit_port>& made = listing->ports.emplace_back();
    for (const pt2kit::Port& port : ports) {
      made.push_back({port.name.c_str(), port.kind.c_str(), port.dtype.c_str(), port.sizes.data(),
                      port.sizes.size(), port.description.c_str()});
    }
    return made.data();
  };
  for (const pt2kit::Program& one : archive.programs()) {
    listing->programs.push_back({one.name.c_str(), add(one.inputs), one.inputs.size(),
                                 add(one.outputs), one.outputs.size()});
  }
  return {archive, listing};
}

const pt2kit_program* listed(const pt2kit::Program& program, const inner::Listing& listing) {
  return &*std::find_if(
      listing.programs.begin(), listing.programs.end(),
      [&](const pt2kit_program& one) { return one.name == program.name.c_str(); });
}

// `origin` is the handle of an archive or of another session.
pt2kit_session session_handle(const pt2kit::Session& session, const auto* origin) {
  const auto names = [](const pt2kit::NamedTensors& tensors) {
    std::vector<std::string> found;
    for (const auto& named : tensors) found.push_back(named.first);
    return found;
  };
  return {session, origin->listing, names(session.named_parameters()),
          names(session.named_buffers()), names(session.named_state())};
}

at::Tensor find_tensor(const pt2kit::NamedTensors& tensors, const char* name, const char* what) {
  for (const auto& named : tensors) {
    if (named.first == given(name)) return named.second;
  }
  inner::fail(inner::Kind::input, "There is no ", what, " ", inner::quote(given(name)),
              ". pt2kit_parameter_at, pt2kit_buffer_at and pt2kit_state_at list the names.");
}

std::string or_empty(const char* text) { return text ? text : ""; }

c10::IValue or_none(const pt2kit_value* handle) { return handle ? handle->value : c10::IValue(); }

// DLPack has no flags for a conjugate or a negative view.
at::Tensor lendable(const pt2kit_value* tensor) {
  return tensor_of(tensor).detach().resolve_conj().resolve_neg();
}

pt2kit_status backward_from(const pt2kit_value* output, const pt2kit_value* gradient,
                            bool keeps_graph) {
  return guarded([&] {
    if (!tensor_of(output).requires_grad()) {
      inner::fail(inner::Kind::input, "The output has no gradient. Call ",
                  "pt2kit_record_gradients(1) before pt2kit_run, and open without fast.");
    }
    tensor_of(output).backward(gradient ? tensor_of(gradient) : at::Tensor(), keeps_graph);
  });
}

const char* text_at(const std::vector<std::string>& texts, size_t index) {
  return index < texts.size() ? texts[index].c_str() : nullptr;
}

}  // namespace

const char* pt2kit_last_error() { return last_error.c_str(); }

pt2kit_status pt2kit_set_threads(int count) {
  return guarded([&] { pt2kit::set_threads(count); });
}

int pt2kit_threads() { return pt2kit::threads(); }

pt2kit_status pt2kit_open_file(const char* path, const pt2kit_setting* settings, size_t count,
                               pt2kit_archive** out) {
  return create(out, [&] {
    return archive_handle(pt2kit::Archive(path_of(path), options_of(settings, count)));
  });
}

pt2kit_status pt2kit_open_bytes(const void* bytes, size_t size, const pt2kit_setting* settings,
                                size_t count, pt2kit_archive** out) {
  return create(out, [&] {
    std::string copy(size ? static_cast<const char*>(given(bytes)) : "", size);
    return archive_handle(
        pt2kit::Archive::from_bytes(std::move(copy), options_of(settings, count)));
  });
}

pt2kit_status pt2kit_open(const char* path, const pt2kit_options* options, pt2kit_archive** out) {
  return create(out, [&] {
    return archive_handle(
        pt2kit::Archive(path_of(path), options_of(options ? *options : pt2kit_options{})));
  });
}

void pt2kit_archive_free(pt2kit_archive* archive) { delete archive; }

pt2kit_status pt2kit_archive_program(const pt2kit_archive* archive, const char* name,
                                     const pt2kit_program** out) {
  return guarded([&] {
    const pt2kit::Program& program = given(archive)->archive.program(or_empty(name));
    *given(out) = listed(program, *archive->listing);
  });
}

const pt2kit_program* pt2kit_program_at(const pt2kit_archive* archive, size_t index) {
  return archive && index < archive->listing->programs.size() ? &archive->listing->programs[index]
                                                              : nullptr;
}

const char* pt2kit_extra_file_at(const pt2kit_archive* archive, size_t index) {
  return archive ? text_at(archive->archive.extra_files(), index) : nullptr;
}

pt2kit_status pt2kit_extra_file(const pt2kit_archive* archive, const char* name,
                                pt2kit_value** out) {
  return create(out, [&] { return given(archive)->archive.extra_file(given(name)); });
}

pt2kit_status pt2kit_session_new(const pt2kit_archive* archive, pt2kit_session** out) {
  return create(out, [&] { return session_handle(given(archive)->archive.session(), archive); });
}

pt2kit_status pt2kit_session_fork(const pt2kit_session* session, pt2kit_session** out) {
  return create(out, [&] { return session_handle(given(session)->session.fork(), session); });
}

pt2kit_status pt2kit_session_reset(pt2kit_session* session) {
  return guarded([&] { given(session)->session.reset(); });
}

void pt2kit_session_free(pt2kit_session* session) { delete session; }

pt2kit_status pt2kit_session_program(const pt2kit_session* session, const char* name,
                                     const pt2kit_program** out) {
  return guarded([&] {
    const pt2kit::Program& program = given(session)->session.program(or_empty(name));
    *given(out) = listed(program, *session->listing);
  });
}

pt2kit_status pt2kit_run(const pt2kit_session* session, const char* program,
                         pt2kit_value* const* inputs, size_t input_count, pt2kit_value** outputs,
                         size_t output_count) {
  return guarded([&] {
    for (size_t at = 0; at < output_count; ++at) given(outputs)[at] = nullptr;
    const std::string name = or_empty(program);
    // Before the call, which may change the state.
    if (const size_t due = given(session)->session.program(name).outputs.size();
        due != output_count) {
      inner::fail(inner::Kind::input, "The program has ", due, " outputs, not ", output_count, ".");
    }
    inner::Values values;
    for (size_t at = 0; at < input_count; ++at) values.push_back(or_none(given(inputs)[at]));
    const at::AutoGradMode mode(records_gradients);
    values = session->session.run(std::move(values), name);
    for (size_t at = 0; at < output_count; ++at) outputs[at] = new pt2kit_value{values[at]};
  });
}

pt2kit_status pt2kit_run_named(const pt2kit_session* session, const char* program,
                               const char* const* input_names, pt2kit_value* const* inputs,
                               size_t input_count, const char* const* output_names,
                               pt2kit_value** outputs, size_t output_count) {
  return guarded([&] {
    for (size_t at = 0; at < output_count; ++at) given(outputs)[at] = nullptr;
    const auto& ports = given(session)->session.program(or_empty(program)).outputs;
    for (size_t at = 0; at < output_count; ++at) {  // Before the call, which may change the state.
      inner::place_of(ports, given(given(output_names)[at]), "outputs");
    }
    pt2kit::NamedValues values;
    for (size_t at = 0; at < input_count; ++at) {
      if (!values.emplace(given(given(input_names)[at]), or_none(given(inputs)[at])).second) {
        inner::fail(inner::Kind::input, "The input ", inner::quote(input_names[at]),
                    " is given twice.");
      }
    }
    const at::AutoGradMode mode(records_gradients);
    values = session->session.run_named(values, or_empty(program));
    for (size_t at = 0; at < output_count; ++at)
      outputs[at] = new pt2kit_value{values.at(output_names[at])};
  });
}

const char* pt2kit_parameter_at(const pt2kit_session* session, size_t index) {
  return session ? text_at(session->parameter_names, index) : nullptr;
}

pt2kit_status pt2kit_parameter(const pt2kit_session* session, const char* name,
                               pt2kit_value** out) {
  return create(out, [&] {
    return find_tensor(given(session)->session.named_parameters(), name, "parameter");
  });
}

const char* pt2kit_buffer_at(const pt2kit_session* session, size_t index) {
  return session ? text_at(session->buffer_names, index) : nullptr;
}

pt2kit_status pt2kit_buffer(const pt2kit_session* session, const char* name, pt2kit_value** out) {
  return create(
      out, [&] { return find_tensor(given(session)->session.named_buffers(), name, "buffer"); });
}

const char* pt2kit_state_at(const pt2kit_session* session, size_t index) {
  return session ? text_at(session->state_names, index) : nullptr;
}

pt2kit_status pt2kit_state(const pt2kit_session* session, const char* name, pt2kit_value** out) {
  return create(out,
                [&] { return find_tensor(given(session)->session.named_state(), name, "state"); });
}

pt2kit_status pt2kit_save_weights(const pt2kit_session* session, const char* path,
                                  const char* program) {
  return guarded([&] { given(session)->session.save_weights(path_of(path), or_empty(program)); });
}

pt2kit_status pt2kit_load_weights(pt2kit_session* session, const char* path, const char* program) {
  return guarded([&] { given(session)->session.load_weights(path_of(path), or_empty(program)); });
}

pt2kit_status pt2kit_from_buffer(void* data, const char* dtype, const int64_t* sizes, size_t rank,
                                 pt2kit_value** out) {
  return create(out, [&] {
    const at::ScalarType type = dtype_of(given(dtype));
    inner::check_lent_layout(data, type, rank, sizes, nullptr);
    return at::from_blob(data, at::IntArrayRef(sizes, rank), at::dtype(type).device(at::kCPU));
  });
}

pt2kit_status pt2kit_from_dlpack(DLManagedTensor* tensor, pt2kit_value** out) {
  const auto owner = inner::take_over(tensor);
  return create(out, [&] { return inner::tensor_on(given(tensor)->dl_tensor, owner); });
}

pt2kit_status pt2kit_from_dlpack_versioned(DLManagedTensorVersioned* tensor, pt2kit_value** out) {
  const auto owner = inner::take_over(tensor);
  return create(out, [&] {
    if (given(tensor)->version.major != 1) {  // Only its deleter is then where we expect it.
      inner::fail(inner::Kind::unsupported, "The tensor is of DLPack ", tensor->version.major,
                  ". Ask its producer for version 1.");
    }
    constexpr uint64_t known = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    if (tensor->flags & ~known && tensor->dl_tensor.dtype.bits < 8) {
      inner::fail(inner::Kind::unsupported, "The tensor's elements are padded. Pack them.");
    }
    const at::Tensor lent = inner::tensor_on(tensor->dl_tensor, owner);
    return tensor->flags & DLPACK_FLAG_BITMASK_READ_ONLY ? lent.clone() : lent;
  });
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
    if (size && inner::is_aligned(given(data), source.scalar_type())) {
      at::from_blob(data, source.sizes(), type).copy_(source);
    } else if (size) {
      std::memcpy(data, at::empty(source.sizes(), type).copy_(source).const_data_ptr(), size);
    }
  });
}

pt2kit_status pt2kit_to_dlpack(const pt2kit_value* tensor, DLManagedTensor** out) {
  return guarded([&] {
    *given(out) = nullptr;
    *out = at::toDLPack(lendable(tensor));
  });
}

pt2kit_status pt2kit_to_dlpack_versioned(const pt2kit_value* tensor,
                                         DLManagedTensorVersioned** out) {
  return guarded([&] {
    *given(out) = nullptr;
    *out = at::toDLPackVersioned(lendable(tensor));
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
  return create(out, [&] { return tensor_of(tensor).to(device_of(device)); });
}

void pt2kit_record_gradients(int is_on) { records_gradients = is_on; }

pt2kit_status pt2kit_require_gradient(pt2kit_value* tensor) {
  return guarded([&] { tensor_of(tensor).requires_grad_(); });
}

pt2kit_status pt2kit_backward(const pt2kit_value* output, const pt2kit_value* gradient) {
  return backward_from(output, gradient, false);
}

pt2kit_status pt2kit_backward_keeping_graph(const pt2kit_value* output,
                                            const pt2kit_value* gradient) {
  return backward_from(output, gradient, true);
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
    if (!c10::canCast(from.scalar_type(), to.scalar_type())) {
      inner::fail(inner::Kind::input, "The tensor is ", inner::name_of(to.scalar_type()),
                  ", which cannot hold ", inner::name_of(from.scalar_type()),
                  ". Convert the source first.");
    }
    const at::NoGradGuard no_gradients;
    to.copy_(from);
  });
}
