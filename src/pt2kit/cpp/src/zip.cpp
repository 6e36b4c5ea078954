#include "zip.hpp"

#include <ATen/MapAllocator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <deque>

#include "text.hpp"

namespace pt2kit::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "archives are little-endian");

// The sizes of the fixed parts of a zip's records.
constexpr uint64_t local_size = 30, central_size = 46, end_size = 22;
constexpr uint64_t locator_size = 20, end64_size = 56;
constexpr uint64_t piece_size = 256 << 10;  // The CRC finds a piece still in the processor's cache.
constexpr uint64_t alignment = 64;
constexpr uint64_t encrypted_flags = 1 << 0 | 1 << 6;

std::string_view part(std::string_view record, uint64_t at, uint64_t size) {
  if (at > record.size() || size > record.size() - at) damaged("the zip index is cut short");
  return record.substr(at, size);
}

uint64_t field(std::string_view record, uint64_t at, size_t size) {
  uint64_t number = 0;
  std::memcpy(&number, part(record, at, size).data(), size);
  return number;
}

// Replaces each saturated number with the next one in the zip64 field.
void widen(std::string_view extra, std::initializer_list<uint64_t*> numbers) {
  for (uint64_t at = 0; at + 4 <= extra.size(); at += 4 + field(extra, at + 2, 2)) {
    if (field(extra, at, 2) != 1) continue;
    for (uint64_t next = at + 4; uint64_t* number : numbers) {
      if (*number == UINT32_MAX) *number = field(extra, std::exchange(next, next + 8), 8);
    }
    return;
  }
}

// Many tools write UTF-8 without setting the flag for it. The format's default is CP437.
std::string decode_name(const std::string& raw) {
  constexpr std::u16string_view upper_half =
      u"ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐"
      u"└┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u00a0";
  if (is_utf8(raw)) return raw;
  std::string name;
  for (const uint8_t byte : raw) name += utf8_of(byte < 128 ? byte : upper_half[byte - 128]);
  return name;
}

// As container/zip_format.py does. It is empty for a folder and for a desktop's litter.
std::string normalise_name(const std::string& raw) {
  std::string spelled = decode_name(raw), name, last;
  std::replace(spelled.begin(), spelled.end(), '\\', '/');
  bool is_litter = false, is_outside = spelled.find('\0') != spelled.npos;
  for (size_t start = 0, stop; start < spelled.size(); start = stop + 1) {
    stop = std::min(spelled.find('/', start), spelled.size());
    const std::string one = spelled.substr(start, stop - start);
    if (one.empty() || one == ".") continue;
    is_outside |= one == "..";
    is_litter |= one == "__MACOSX";
    name += (name.empty() ? "" : "/") + (last = one);
  }
  const bool is_folder = spelled.ends_with('/');
  const bool has_drive = name.size() > 1 && name[1] == ':' && std::isalpha(uint8_t(name[0]));
  if (is_outside || (!is_folder && (spelled.starts_with('/') || has_drive))) {
    damaged("the member name ", quote(spelled), " points outside the archive");
  }
  return is_folder || is_litter || last == ".DS_Store" || last.starts_with("._") ? "" : name;
}

}  // namespace

ZipFile::ZipFile(const std::filesystem::path& path, const Options& options)
    : verifies_(options.verify) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) {
    fail(Kind::no_plan,
         "is a folder. If it holds an unpacked archive, run: pt2kit convert --cpp FOLDER FILE");
  }
  stream_.rdbuf()->pubsetbuf(nullptr, 0);
  stream_.open(path, std::ios::binary | std::ios::ate);
  if (!stream_) fail(Kind::file, "cannot be opened (", std::strerror(errno), ").");
  size_ = stream_.tellg();
  if (options.sha256) {  // A file can change between a check and a read, and this copy cannot.
    mapping_ = std::make_shared<at::DataPtr>(c10::GetDefaultCPUAllocator()->allocate(size_));
    read(0, size_, static_cast<char*>(mapping_->get()));
  } else if (options.mmap && size_) {
    mapping_ = std::make_shared<at::DataPtr>(
        at::MapAllocator::makeDataPtr(label_of(path), 0, size_, nullptr));
  }
  if (mapping_) {
    image_ = static_cast<char*>(mapping_->get());
    stream_.close();
  }
  if (options.sha256) check_digest(*options.sha256);
  read_index(options.limits);
}

ZipFile::ZipFile(std::string bytes, const Options& options)
    : verifies_(options.verify),
      size_(bytes.size()),
      bytes_(std::move(bytes)),
      image_(bytes_.data()) {
  if (options.sha256) check_digest(*options.sha256);
  read_index(options.limits);
}

void ZipFile::check_digest(const std::string& given) {
  std::string wanted = lowercase(given);
  std::erase_if(wanted, [](uint8_t c) { return std::isspace(c); });
  if (wanted.starts_with("sha256:")) wanted.erase(0, 7);
  if (wanted.size() != 64 || wanted.find_first_not_of("0123456789abcdef") != wanted.npos) {
    fail(Kind::input, "sha256 must be 64 hexadecimal digits, not ", quote(given), ".");
  }
  if (const std::string found = sha256({image_, size_}); found != wanted) {
    fail(Kind::wrong_file, "its SHA-256 is ", found, ", not ", wanted,
         ". Download it again. If it was replaced on purpose, pass the new digest.");
  }
}

void ZipFile::read_index(const Limits& limits) {
  const uint64_t reach = std::min(size_, end64_size + locator_size + end_size + UINT16_MAX);
  const std::string tail = read(size_ - reach, reach);  // A comment may follow the end record.
  // Any other beginning is passed over: a truncated archive often ends with a zip that it holds.
  for (size_t at = reach < end_size ? 0 : reach - end_size + 1; at--;) {
    if (tail.compare(at, 4, "PK\5\6") != 0) continue;
    uint64_t count = field(tail, at + 10, 2), size = field(tail, at + 12, 4);
    uint64_t offset = field(tail, at + 16, 4), end = at;
    if (at >= locator_size + end64_size && tail.compare(at - locator_size, 4, "PK\6\7") == 0 &&
        tail.compare(at - locator_size - end64_size, 4, "PK\6\6") == 0) {
      end = at - locator_size - end64_size;
      count = field(tail, end + 32, 8), size = field(tail, end + 40, 8);
      offset = field(tail, end + 48, 8);
    }
    end += size_ - reach;
    if (size > end || offset != end - size) continue;
    enforce("members", limits.members, count, "the zip index");
    enforce("json_bytes", limits.json_bytes, size, "the zip index");
    return add_members(read(offset, size), count, offset);
  }
  damaged("is not a zip file, or is cut short");
}

void ZipFile::add_members(std::string_view index, uint64_t count, uint64_t end) {
  std::vector<std::pair<Member*, uint64_t>> stored_sizes;
  std::deque<Member> litter;
  std::set<std::string> names;  // Case is ignored, as torch's reader ignores it.
  for (; count; --count) {
    if (!index.starts_with("PK\1\2")) damaged("the zip index is damaged");
    const uint64_t name_size = field(index, 28, 2), extra_size = field(index, 30, 2);
    Member found{std::string(part(index, central_size, name_size))};
    uint64_t stored = field(index, 20, 4);
    found.crc = field(index, 16, 4), found.size = field(index, 24, 4);
    found.header = field(index, 42, 4);
    widen(part(index, central_size + name_size, extra_size), {&found.size, &stored, &found.header});
    // Some tools call an empty member deflated.
    const bool is_plain = !found.size || (!field(index, 10, 2) && stored == found.size);
    found.is_stored = is_plain && !(field(index, 8, 2) & encrypted_flags);
    const std::string name = normalise_name(found.name);
    if (!name.empty() && !names.insert(lowercase(name)).second) {
      damaged("two members are named ", quote(name), ", ignoring case");
    }
    Member& kept = name.empty() ? litter.emplace_back() : members_[name];
    stored_sizes.emplace_back(&(kept = std::move(found)), stored);
    const uint64_t length = central_size + name_size + extra_size + field(index, 32, 2);
    index.remove_prefix(part(index, 0, length).size());
  }
  if (!index.empty()) damaged("the zip index disagrees with its count of members");
  std::sort(stored_sizes.begin(), stored_sizes.end(),
            [](const auto& a, const auto& b) { return a.first->header > b.first->header; });
  for (const auto& [member, stored] : stored_sizes) {
    if (member->header >= end || stored > end - member->header) {
      damaged(quote(member->name), " overlaps the next member or the index");
    }
    member->limit = std::exchange(end, member->header);
  }
  for (Member& skipped : litter) {  // One flipped bit can make a member's name look like litter.
    skipped.size = 0;
    start_of(skipped);
  }
}

Member& ZipFile::member(const std::string& name) {
  const auto found = members_.find(name);
  if (found == members_.end()) damaged("the member ", quote(name), " is missing");
  if (!found->second.is_stored) {
    fail(Kind::no_plan, quote(name), " is compressed or encrypted, as a zip tool leaves it. ",
         "Write the archive again with: pt2kit convert --cpp FILE FILE");
  }
  return found->second;
}

uint64_t ZipFile::start_of(const Member& member) {
  const std::string header = read(member.header, local_size + member.name.size());
  const uint64_t start = member.header + header.size() + field(header, 28, 2);
  if (!header.starts_with("PK\3\4") || !header.ends_with(member.name) ||
      field(header, 26, 2) != member.name.size() || start + member.size > member.limit) {
    damaged("the header of ", quote(member.name), " disagrees with the zip index");
  }
  return start;
}

// Without `out`, it only checks.
void ZipFile::read_checked(Member& member, uint64_t start, char* out) {
  if (!out && (!verifies_ || member.has_passed)) return;
  std::string scratch(out || image_ ? 0 : piece_size, '\0');
  uint32_t crc = 0;
  for (uint64_t done = 0; done < member.size; done += piece_size) {
    const uint64_t size = std::min(piece_size, member.size - done);
    char* piece = out ? out + done : image_ ? image_ + start + done : scratch.data();
    if (out || !image_) read(start + done, size, piece);
    if (verifies_) crc = crc32(crc, piece, size);
  }
  if (verifies_ && crc != member.crc) {
    damaged(quote(member.name), ": the data is damaged, since its CRC is not the recorded one");
  }
  member.has_passed = true;
}

std::string ZipFile::text(Member& member) {
  const uint64_t start = start_of(member);
  std::string content(member.size, '\0');
  read_checked(member, start, content.data());
  return content;
}

at::Tensor ZipFile::bytes(Member& member, uint64_t offset, uint64_t size) {
  if (offset > member.size || size > member.size - offset) {
    damaged(quote(member.name), " has ", member.size, " bytes, and the plan asks for others");
  }
  const uint64_t start = start_of(member);
  const auto length = static_cast<int64_t>(size);
  const auto type = at::dtype(at::kByte).device(at::kCPU);
  // Weights that were only equal lie at one place, and a write to one must not reach the other.
  if (mapping_ && size && (start + offset) % alignment == 0 &&
      mapped_.insert(start + offset).second) {
    read_checked(member, start, nullptr);
    return at::from_blob(image_ + start + offset, {length}, [held = mapping_](void*) {}, type);
  }
  const at::Tensor copy = at::empty({length}, type);
  auto* out = static_cast<char*>(copy.data_ptr());
  read_checked(member, start, size == member.size ? out : nullptr);
  if (size != member.size) read(start + offset, size, out);
  return copy;
}

void ZipFile::read(uint64_t offset, uint64_t size, char* out) {
  if (offset > size_ || size > size_ - offset) damaged("is cut short");
  if (image_) {
    std::copy_n(image_ + offset, size, out);
  } else if (stream_.clear(); !stream_.seekg(offset).read(out, size)) {
    fail(Kind::file, "cannot be read, or was shortened while it was open.");
  }
}

std::string ZipFile::read(uint64_t offset, uint64_t size) {
  std::string content(size, '\0');
  read(offset, size, content.data());
  return content;
}

}  // namespace pt2kit::detail
