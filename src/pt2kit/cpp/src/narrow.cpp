#include "narrow.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace pt2kit::detail {
namespace {

// Whether the lower halves are all zero. If `to` is there, it gets the upper ones.
bool split_halves(const void* from, size_t count, uint16_t* to) {
  uint32_t lower = 0;
  for (size_t at = 0; at < count; ++at) {
    uint32_t bits;
    std::memcpy(&bits, static_cast<const char*>(from) + 4 * at, 4);
    lower |= bits & 0xffff;
    if (to) to[at] = bits >> 16;
  }
  return !lower;
}

// It owns the memory of the marked storages, so each copy goes when its weight does.
class Marked : public c10::Allocator {
 public:
  static Marked& all() {
    static auto* const marked = new Marked;  // Tensors may outlive any static object.
    return *marked;
  }

  bool has(const c10::StorageImpl& storage) const { return storage.allocator() == this; }

  void mark(c10::StorageImpl& storage) {
    void* data = const_cast<void*>(storage.data());
    {
      const std::lock_guard lock(mutex_);
      if (entries_.count(data)) return;
      entries_[data] = {storage.set_data_ptr({data, data, forget, c10::kCPU}), nullptr};
    }
    storage.set_allocator(this);
    c10::impl::cow::lazy_clone_storage(storage);
    const std::lock_guard lock(mutex_);
    entries_[data].copy = std::make_shared<Copy>();
  }

  std::shared_ptr<const uint16_t> copy_of(const c10::StorageImpl& storage) {
    if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) drop_copy(storage.data());
    std::unique_lock lock(mutex_);
    const auto found = entries_.find(storage.data());
    const std::shared_ptr<Copy> copy = found == entries_.end() ? nullptr : found->second.copy;
    lock.unlock();
    if (!copy) return nullptr;
    std::call_once(copy->is_made, [&] {
      copy->halves = allocate(storage.nbytes() / 2);
      auto* to = static_cast<uint16_t*>(copy->halves.get());
      if (!split_halves(storage.data(), storage.nbytes() / 4, to)) copy->halves.clear();
    });
    return {copy, static_cast<const uint16_t*>(copy->halves.get())};
  }

 private:
  struct Copy {
    std::once_flag is_made;
    c10::DataPtr halves;
  };
  struct Entry {
    c10::DataPtr memory;
    std::shared_ptr<Copy> copy;
  };

  c10::DataPtr allocate(size_t bytes) override { return c10::GetCPUAllocator()->allocate(bytes); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // torch asks this before it marks a storage. A mark of its own says nothing of earlier writes.
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    if (!c10::impl::cow::is_cow_data_ptr(data)) all().drop_copy(data.get());
    return c10::Allocator::is_simple_data_ptr(data);
  }

  void drop_copy(const void* data) {
    const std::lock_guard lock(mutex_);
    if (const auto found = entries_.find(data); found != entries_.end()) found->second.copy.reset();
  }

  // The memory is freed without the lock, since that may need Python's.
  static void forget(void* data) {
    std::unique_lock lock(all().mutex_);
    const auto entry = all().entries_.extract(data);
    lock.unlock();
  }

  std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
};

// Smaller weights stay in the cache.
constexpr size_t least_narrowed_bytes = 256 << 10;

bool is_whole_storage(const at::Tensor& weight) {
  return weight.is_contiguous() && weight.nbytes() == weight.storage().nbytes();
}

bool looks_exact(const at::Tensor& weight) {
  return weight.is_cpu() && weight.scalar_type() == at::kFloat && is_whole_storage(weight) &&
         weight.nbytes() >= least_narrowed_bytes &&
         split_halves(weight.const_data_ptr(), 256, nullptr);
}

}  // namespace

void allow_narrow_copies(const std::vector<at::Tensor>& weights) {
  std::vector<c10::StorageImpl*> storages;
  size_t total = 0;
  for (const at::Tensor& weight : weights) {
    if (!looks_exact(weight)) continue;
    storages.push_back(weight.storage().unsafeGetStorageImpl());
    if (Marked::all().has(*storages.back())) return;  // Another program has the same weights.
    total += weight.nbytes();
  }
  // A weight that was read from its file takes private memory already, where a mapped one takes
  // none. Copies of those may add a seventh.
  size_t allowed = total * 2 / 7;
  for (c10::StorageImpl* storage : storages) {
    const c10::DataPtr& data = storage->data_ptr();
    if (c10::impl::cow::is_cow_data_ptr(data)) continue;
    const size_t cost = data.get() == data.get_context() ? storage->nbytes() : 0;
    if (cost > allowed) continue;
    allowed -= cost;
    Marked::all().mark(*storage);
  }
}

std::shared_ptr<const uint16_t> narrow_copy(const at::Tensor& weight) {
  const c10::StorageImpl& storage = *weight.storage().unsafeGetStorageImpl();
  if (!Marked::all().has(storage) || !is_whole_storage(weight)) return nullptr;
  return Marked::all().copy_of(storage);
}

}  // namespace pt2kit::detail
