#include "safetensors.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <charconv>
#include <cstdio>
#include <cstring>
#include <random>

#include "text.hpp"

#ifndef _WIN32
#include <unistd.h>
#endif

namespace pt2kit::detail {
namespace {

[[noreturn]] void unsound(std::string_view problem = "its header is malformed") {
  fail(Kind::damaged, "is not a sound safetensors file: ", problem, ". Pass one whole file of ",
       "weights, and not an archive, a torch.save checkpoint or an index of shards.");
}

// libtorch installs no JSON parser.
struct JsonReader {
  char peek() {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n"), rest.size()));
    return rest.empty() ? '\0' : rest[0];
  }

  std::string_view take(size_t size) {
    if (size > rest.size()) unsound();
    return std::exchange(rest, rest.substr(size)).substr(0, size);
  }

  bool accept(char mark) { return peek() == mark && take(1)[0]; }

  void expect(char mark) {
    if (!accept(mark)) unsound();
  }

  std::string_view word() {
    if (!peek()) unsound();
    return take(rest.find_first_of(" \t\r\n,]}", 1));
  }

  static int64_t natural(std::string_view digits, int base = 10) {
    int64_t number = 0;
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, number, base);
    if (error != std::errc() || stop != end || number < 0) unsound();
    return number;
  }

  char32_t escaped() {
    const size_t place = std::string_view("\"\\/bfnrtu").find(take(1));
    if (place > 8) unsound();
    if (place < 8) return "\"\\/\b\f\n\r\t"[place];
    const char32_t code = natural(take(4), 16);
    if (code < 0xd800 || code >= 0xdc00 || !rest.starts_with("\\u")) return code;
    return 0x10000 + ((code & 0x3ff) << 10 | (natural(take(6).substr(2), 16) & 0x3ff));
  }

  std::string text() {
    expect('"');
    std::string read;
    for (char c; (c = take(1)[0]) != '"';)
      read += c == '\\' ? utf8_of(escaped()) : std::string(1, c);
    return read;
  }

  // Calls `read` for each item of an array, or for each value of an object with its key.
  void items(char open, const std::function<void(const std::string&)>& read) {
    const char close = open == '{' ? '}' : ']';
    expect(open);
    if (accept(close)) return;
    do {
      const std::string key = open == '{' ? text() : "";
      if (open == '{') expect(':');
      read(key);
    } while (accept(','));
    expect(close);
  }

  void skip(const Limits& limits, uint64_t depth = 1) {
    enforce("nesting", limits.nesting, depth, "its header");
    if (const char first = peek(); first == '{' || first == '[') {
      items(first, [&](const std::string&) { skip(limits, depth + 1); });
    } else if (first == '"') {
      text();
    } else {
      word();
    }
  }

  std::string_view rest;
};

std::string json_text(const std::string& text) {
  std::string quoted = "\"";
  for (const uint8_t c : text) {
    char escape[8];
    std::snprintf(escape, sizeof escape, c < ' ' || c == '"' || c == '\\' ? "\\u%04x" : "%c", c);
    quoted += escape;
  }
  return quoted + '"';
}

// The dtype and the shape by which the format describes a weight.
StoredTensor stored_form(const std::string& name, const at::Tensor& weight) {
  // clang-format off
  static const std::map<std::string_view, std::string> codes{
      {"bool", "BOOL"}, {"uint8", "U8"}, {"uint16", "U16"}, {"uint32", "U32"}, {"uint64", "U64"},
      {"int8", "I8"}, {"int16", "I16"}, {"int32", "I32"}, {"int64", "I64"}, {"complex64", "C64"},
      {"bfloat16", "BF16"}, {"float16", "F16"}, {"float32", "F32"}, {"float64", "F64"},
      {"float8_e4m3fn", "F8_E4M3"}, {"float8_e4m3fnuz", "F8_E4M3FNUZ"}, {"float8_e5m2", "F8_E5M2"},
      {"float8_e5m2fnuz", "F8_E5M2FNUZ"}, {"float8_e8m0fnu", "F8_E8M0"}, {"float4_e2m1fn_x2", "F4"}};
  // clang-format on
  const auto found = codes.find(name_of(weight.scalar_type()));
  if (found == codes.end() || weight.is_meta() || (found->second == "F4" && !weight.dim())) {
    fail(Kind::unsupported, "safetensors cannot hold ", quote(name), ", which is ",
         name_of(weight.scalar_type()), " on ", weight.device(), ". Copy the tensors one by one.");
  }
  StoredTensor form{found->second, weight.sizes().vec(), {}};
  if (form.dtype == "F4") form.shape.back() *= 2;  // torch keeps two in each element.
  return form;
}

std::string header_of(const NamedTensors& tensors) {
  std::string json = R"({"__metadata__":{"format":"pt"})";
  uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const StoredTensor form = stored_form(name, tensor);
    const uint64_t start = std::exchange(end, end + tensor.nbytes());
    std::ostringstream entry;
    entry.imbue(std::locale::classic());  // The application's may group digits.
    entry << ',' << json_text(name) << R"(:{"dtype":")" << form.dtype << R"(","shape":)"
          << at::IntArrayRef(form.shape) << R"(,"data_offsets":[)" << start << ',' << end << "]}";
    json += entry.str();
  }
  json += '}';
  json.resize((json.size() + 7) / 8 * 8, ' ');
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + json;
}

StoredTensors parse_header(std::string_view json, const Limits& limits) {
  JsonReader in{json};
  StoredTensors found;
  in.items('{', [&](const std::string& name) {
    if (name == "__metadata__") return in.skip(limits);
    enforce("members", limits.members, found.size() + 1, "its header");
    StoredTensor one;
    in.items('{', [&](const std::string& key) {
      if (key == "dtype") {
        one.dtype = in.text();
      } else if (key == "shape" || key == "data_offsets") {
        auto& numbers = key == "shape" ? one.shape : one.offsets;
        in.items('[', [&](const std::string&) { numbers.push_back(in.natural(in.word())); });
      } else {
        in.skip(limits);
      }
    });
    if (one.offsets.size() != 2 || !found.emplace(name, std::move(one)).second) unsound();
  });
  if (in.peek()) unsound();
  return found;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path, const Limits& limits)
    : stream_(path, std::ios::binary | std::ios::ate) {
  if (!stream_) fail(Kind::file, "cannot be opened (", std::strerror(errno), ").");
  const uint64_t file_size = stream_.tellg();
  uint64_t size = 0;
  stream_.seekg(0).read(reinterpret_cast<char*>(&size), sizeof size);
  if (!stream_ || size > file_size - start_) unsound("it has no header");
  enforce("json_bytes", limits.json_bytes, size, "its header");
  std::string json(size, '\0');
  stream_.read(json.data(), size);
  tensors = parse_header(json, limits);
  start_ += size;
}

at::Tensor SafetensorsFile::read(const std::string& name, const at::Tensor& weight) {
  const StoredTensor &stored = tensors.at(name), wanted = stored_form(name, weight);
  if (stored.dtype != wanted.dtype || stored.shape != wanted.shape) {
    fail(Kind::input, quote(name), " is ", wanted.dtype, at::IntArrayRef(wanted.shape),
         ", and the file has ", printable(c10::str(stored.dtype, at::IntArrayRef(stored.shape))),
         ". Convert the checkpoint, or export the model again.");
  }
  const at::Tensor values = at::empty(weight.sizes(), weight.options().device(at::kCPU));
  const int64_t size = values.nbytes();
  stream_.seekg(start_ + stored.offsets[0]).read(static_cast<char*>(values.data_ptr()), size);
  if (!stream_ || stored.offsets[1] - stored.offsets[0] != size) {
    unsound("the data of " + quote(name) + " is cut short, or does not fit its shape");
  }
  return values;
}

at::Tensor row_major(const at::Tensor& tensor) {
  return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
}

void write_safetensors(const std::filesystem::path& path, NamedTensors tensors) {
  namespace fs = std::filesystem;
  // The widest elements come first, so that every tensor is aligned.
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return a.second.itemsize() > b.second.itemsize();
  });
  const std::string header = header_of(tensors);
  std::error_code ignored, error;
  const fs::file_status old = fs::status(path, ignored);
  char magic[5] = {};
  if (fs::is_regular_file(old)) std::ifstream(path, std::ios::binary).read(magic, 4);
  if (fs::exists(old) && (!fs::is_regular_file(old) || !std::strcmp(magic, "PK\3\4"))) {
    fail(Kind::input, "is an archive, a folder or a device. Name another file for the weights.");
  }
  const fs::path target = fs::exists(old) ? fs::canonical(path) : path;  // A link stays one.
  const fs::path draft =
      target.parent_path() / (".pt2kit-" + std::to_string(std::random_device()()));
  const auto check = [&](bool is_done) {
    if (is_done) return;
    fail(Kind::file, "cannot be written (", error ? error.message() : std::strerror(errno), ").");
  };
  std::unique_ptr<FILE, int (*)(FILE*)> out(std::fopen(draft.string().c_str(), "wbx"), std::fclose);
  check(out != nullptr);
  const auto clean_up = c10::make_scope_exit([&] {
    out.reset();
    fs::remove(draft, ignored);
  });
  if (fs::exists(old)) fs::permissions(draft, old.permissions(), ignored);
  check(std::fwrite(header.data(), header.size(), 1, out.get()));
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor dense = row_major(tensor);
    check(!dense.nbytes() || std::fwrite(dense.const_data_ptr(), dense.nbytes(), 1, out.get()));
  }
  check(std::fflush(out.get()) == 0);
#ifndef _WIN32
  check(fsync(fileno(out.get())) == 0);
#endif
  check(std::fclose(out.release()) == 0);
  fs::rename(draft, target, error);
  check(!error);
}

}  // namespace pt2kit::detail
