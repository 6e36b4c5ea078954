// Memory that one call of the fast runtime leaves for the next.
//
// malloc gives large blocks back to the system, which must then clear them again page by page. A
// block comes back here only when its tensor is gone, so what a caller holds is never used again.
#pragma once

#include <c10/core/Allocator.h>

#include <memory>
#include <mutex>
#include <vector>

namespace pt2kit::detail {

class Pool;

// A pool for each call that runs at the same time.
class Pools {
 public:
  Pools();
  ~Pools();

  // While it lasts, `pooled_allocator` on this thread uses one of the pools.
  class Loan {
   public:
    explicit Loan(Pools& owner);
    ~Loan();

   private:
    Pools& owner_;
    std::unique_ptr<Pool> pool_;
    Pool* outer_;
  };

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Pool>> idle_;
};

c10::Allocator* pooled_allocator();
// Memory that goes back within its step, and so may be a far larger block that is idle.
c10::DataPtr pooled_scratch(size_t bytes);

}  // namespace pt2kit::detail
