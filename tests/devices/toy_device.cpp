// A device with two indices whose memory is the host's. It runs the paths of a GPU without one.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

namespace {
using namespace at;
using std::optional;
using Guard = c10::impl::FakeGuardImpl<DeviceType::PrivateUse1>;
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);

struct HostAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    void* memory = size ? malloc(size) : nullptr;
    return {memory, memory, &free, Guard().getDevice()};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} allocator;
REGISTER_ALLOCATOR(DeviceType::PrivateUse1, &allocator);

struct Hooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};
const int hooked = (RegisterPrivateUse1HooksInterface(new Hooks), 0);

Tensor toy_empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>,
                 optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor toy_empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype,
                         optional<Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys,
                                           c10::dtype_or_default(dtype));
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                       tensor.options().device(kCPU));
}

Tensor toy_copy(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

const Tensor& toy_resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat> format) {
  return native::resize_(tensor, sizes, format);
}

Tensor toy_resize_and_copy(const Tensor& from, const Tensor& to) {
  if (to.sizes() != from.sizes()) toy_resize(to, from.sizes(), {});
  return toy_copy(from, to, false);
}

Tensor& toy_set(Tensor& tensor, Storage storage) { return native::set_(tensor, storage); }

Tensor& toy_set_view(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes,
                     IntArrayRef strides) {
  return native::set_storage_cpu_(tensor, storage, offset, sizes, strides);
}

Tensor toy_as_strided(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides,
                      optional<int64_t> offset) {
  return native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

Tensor toy_view(const Tensor& tensor, IntArrayRef sizes) { return native::view(tensor, sizes); }

Tensor toy_alias(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  return native::_reshape_alias(tensor, sizes, strides);
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", toy_empty);
  m.impl("empty_strided", toy_empty_strided);
  m.impl("_copy_from", toy_copy);
  m.impl("_copy_from_and_resize", toy_resize_and_copy);
  m.impl("resize_", toy_resize);
  m.impl("set_.source_Storage", toy_set);
  m.impl("set_.source_Storage_storage_offset", toy_set_view);
  m.impl("as_strided", toy_as_strided);
  m.impl("view", toy_view);
  m.impl("_reshape_alias", toy_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
