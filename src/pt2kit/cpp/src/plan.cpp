#include "plan.hpp"

namespace pt2kit::detail {
namespace {

constexpr int64_t plan_version = 1;

// The fields of a braced list are read in order, where a function's arguments would not be.
std::vector<Port> read_ports(Reader& in) {
  const auto text = [&] { return std::string(in.text()); };
  return in.list([&] {
    in.record(5);
    return Port{text(), text(), text(), in.list([&] { return in.integer(); }), text()};
  });
}

}  // namespace

Plan::Plan(std::string_view bytes) {
  Reader in(bytes);
  const size_t fields = in.array();
  if (const int64_t version = in.integer(); version != plan_version) {
    fail(Kind::unsupported, "its plan has version ", version, ", and this library reads version ",
         plan_version, ". Build with a newer pt2kit.");
  }
  if (fields != 6) Reader::malformed();
  sources = in.list([&] {
    in.record(3);
    return Source{in.text(), in.index(), in.index()};
  });
  extra_folders = in.list([&] { return in.text(); });
  storages = in.list([&] {
    in.record(5);
    return Storage{in.text(), in.index(), in.index(), in.bytes(), in.boolean()};
  });
  weights = in.list([&] {
    in.record(2);
    return Weight{in.bytes(), in.boolean()};
  });
  const auto use = [&] {
    in.record(3);
    return Use{in.text(), in.text(), in.index(weights.size())};
  };
  entries = in.list([&] {
    in.record(6);
    Program program{std::string(in.text()), read_ports(in), read_ports(in)};
    return Entry{std::move(program), in.list(use), in.bytes(), in.bytes()};
  });
  in.finish();
}

}  // namespace pt2kit::detail
