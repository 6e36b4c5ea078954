#include "pool.hpp"

#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <utility>

namespace pt2kit::detail {

// It keeps the blocks that its latest call used, and no others.
class Pool {
 public:
  ~Pool() {
    for (const Block& block : blocks_) release(block.data);
  }

  // A block has its capacity just before its data.
  static void* make(size_t bytes) {
    char* start = static_cast<char*>(c10::alloc_cpu(bytes + c10::gAlignment));
    *reinterpret_cast<size_t*>(start) = bytes;
    return start + c10::gAlignment;
  }
  static void release(void* data) { c10::free_cpu(start_of(data)); }

  // The block that came back last is likeliest to be in the cache.
  void* take(size_t bytes, size_t most) {
    for (size_t at = blocks_.size(); at--;) {
      const Block block = blocks_[at];
      if (block.capacity < bytes || block.capacity > most) continue;
      blocks_.erase(blocks_.begin() + at);
      return block.data;
    }
    return make(bytes);
  }

  void give_back(void* data) {
    // Sizes that depend on data could otherwise fill it within one call.
    if (blocks_.size() == most_blocks) {
      release(blocks_.front().data);
      blocks_.erase(blocks_.begin());
    }
    blocks_.push_back({data, *static_cast<size_t*>(start_of(data)), true});
  }

  void end_call() {
    std::erase_if(blocks_, [](const Block& block) {
      if (!block.was_used) release(block.data);
      return !block.was_used;
    });
    for (Block& block : blocks_) block.was_used = false;
  }

 private:
  struct Block {
    void* data;
    size_t capacity;
    bool was_used;
  };
  static constexpr size_t most_blocks = 64;

  static void* start_of(void* data) { return static_cast<char*>(data) - c10::gAlignment; }

  std::vector<Block> blocks_;
};

namespace {

thread_local Pool* lent_pool = nullptr;

void give_back(void* data) { lent_pool ? lent_pool->give_back(data) : Pool::release(data); }

c10::DataPtr pooled(size_t bytes, size_t most) {
  void* data = lent_pool ? lent_pool->take(bytes, most) : Pool::make(bytes);
  return {data, data, give_back, c10::kCPU};
}

class PooledAllocator : public c10::Allocator {
  // A much larger block is not taken, since the caller may keep it as a result.
  c10::DataPtr allocate(size_t bytes) override { return pooled(bytes, bytes + bytes / 2); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

Pools::Pools() = default;
Pools::~Pools() = default;

Pools::Loan::Loan(Pools& owner) : owner_(owner) {
  const std::lock_guard lock(owner.mutex_);
  if (owner.idle_.empty()) owner.idle_.push_back(std::make_unique<Pool>());
  pool_ = std::move(owner.idle_.back());
  owner.idle_.pop_back();
  outer_ = std::exchange(lent_pool, pool_.get());
}

Pools::Loan::~Loan() {
  lent_pool = outer_;
  pool_->end_call();
  const std::lock_guard lock(owner_.mutex_);
  owner_.idle_.push_back(std::move(pool_));
}

c10::DataPtr pooled_scratch(size_t bytes) { return pooled(bytes, 16 * bytes); }

c10::Allocator* pooled_allocator() {
  static auto* const allocator = new PooledAllocator;  // Tensors may outlive any static object.
  return allocator;
}

}  // namespace pt2kit::detail
