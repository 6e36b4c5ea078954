// The member pt2kit/plan.msgpack. docs/format.md describes it.
#pragma once

#include <pt2kit/pt2kit.hpp>

#include "values.hpp"

namespace pt2kit::detail {

// Its views point into the bytes that it was read from.
struct Plan {
  // A member that the plan was made from.
  struct Source {
    std::string_view member;
    uint64_t size, crc;
  };
  struct Storage {
    std::string_view member;
    uint64_t offset, size;
    std::string_view device;
    bool is_state;
  };
  struct Weight {
    std::string_view value;
    bool is_state;
  };
  // A weight as one program takes it.
  struct Use {
    std::string_view name, kind;
    uint64_t weight;
  };
  struct Entry {
    Program program;
    std::vector<Use> weights;
    std::string_view checks, code;
  };

  explicit Plan(std::string_view bytes);

  std::vector<Source> sources;
  std::vector<std::string_view> extra_folders;
  std::vector<Storage> storages;
  std::vector<Weight> weights;
  std::vector<Entry> entries;
};

// Where the one port of this name is. `what` is "inputs" or "outputs".
size_t place_of(const std::vector<Port>& ports, const std::string& name, const char* what);

}  // namespace pt2kit::detail
