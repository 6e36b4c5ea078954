// Opening an archive, and loading what all its sessions share.
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "contents.hpp"
#include "text.hpp"

namespace pt2kit {
namespace detail {
namespace {

constexpr std::string_view plan_member = "pt2kit/plan.msgpack";
constexpr std::string_view fast_plan_member = "pt2kit/plan.msgpack.fast";
constexpr int64_t fast_plan_version = 2;
constexpr uint64_t free_inflation = 64 << 20;
constexpr const char* add_plan = " with: pt2kit convert --cpp FILE FILE";
constexpr const char* export_it =
    " Export the model, and save it with pt2kit.save(program, file, cpp=True).";

// The folder that holds the archive's members, with its slash. An extra file may be named like one.
std::string root_of(ZipFile& zip) {
  std::multimap<size_t, std::string> roots;  // By depth.
  bool is_script = false;
  for (const auto& [name, member] : zip.members()) {
    const size_t start = name.rfind('/') + 1;
    const std::string file = name.substr(start);
    is_script |= file == "constants.pkl";
    if (file == "archive_format" || file == "serialized_exported_program.json") {
      roots.emplace(std::count(name.begin(), name.end(), '/'), name.substr(0, start));
    }
  }
  if (roots.empty() && is_script) {
    fail(Kind::no_plan, "is a TorchScript file, not a PT2 archive.", export_it,
         " Without the model, run: pt2kit convert SRC DST --inputs x.npy");
  }
  if (roots.empty()) fail(Kind::damaged, "is a zip file, but no PT2 archive.", export_it);
  const auto& [depth, root] = *roots.begin();
  if (roots.count(depth) > 1) damaged("holds several archives");
  if (!zip.members().count(root + std::string(plan_member))) {
    fail(Kind::no_plan, "has no plan for C++. Add one", add_plan);
  }
  return root;
}

}  // namespace

Linked::Linked(const Plan::Entry& planned, std::string_view fast_code, const Options& options)
    : entry(planned), checks(planned.checks, options), code(planned.code, options) {
  const size_t inputs = entry.program.inputs.size();
  if (checks.input_count() != inputs || code.input_count() != entry.weights.size() + inputs) {
    Reader::malformed();
  }
  if (!fast_code.empty()) fast.emplace(fast_code, options);
}

Values Linked::run(Values inputs) const {
  const auto records_gradient = [](const IValue& input) {
    return input.isTensor() && input.toTensor().requires_grad() && at::GradMode::is_enabled();
  };
  const bool is_fast =
      fast && fast->accepts(inputs) && std::none_of(inputs.begin(), inputs.end(), records_gradient);
  return is_fast ? (*fast)(std::move(inputs)) : code(std::move(inputs));
}

Contents::Contents(std::string name, std::unique_ptr<ZipFile> zip, Options given)
    : label(std::move(name)), options(std::move(given)), zip_(std::move(zip)) {
  read_plan();
  if (options.fast && (!options.device || options.device->is_cpu())) read_fast_plan();
  choose_programs();
  for (const std::string_view folder : plan->extra_folders) {
    const std::string start = root_ + std::string(folder);
    auto& members = zip_->members();
    for (auto at = members.lower_bound(start); at != members.end(); ++at) {
      if (!at->first.starts_with(start)) break;
      extra_members_[at->first.substr(start.size())] = at->first;
    }
  }
  for (const auto& [file, member] : extra_members_) extra_files.push_back(file);
}

void Contents::read_plan() {
  root_ = root_of(*zip_);
  Member& member = zip_->member(root_ + std::string(plan_member));
  enforce("json_bytes", options.limits.json_bytes, member.size, "the plan");
  plan.emplace(plan_bytes_ = zip_->text(member));
  if (plan->extra_folders.size() > 8) Reader::malformed();  // Each is a pass over the members.
  for (const Plan::Source& source : plan->sources) {
    const auto found = zip_->members().find(root_ + std::string(source.member));
    if (found == zip_->members().end() || found->second.size != source.size ||
        found->second.crc != source.crc) {
      fail(Kind::no_plan, "its plan is stale, since ", quote(source.member),
           " was changed after it was made. Make it again", add_plan);
    }
  }
}

// The ordinary code gives the same results, so whatever stands in the way is only warned of.
void Contents::read_fast_plan() {
  if (!has_kernels()) {
    TORCH_WARN("The option fast does nothing, since its kernels need GCC 12 or Clang.");
    return;
  }
  const uint64_t plan_crc = zip_->member(root_ + std::string(plan_member)).crc;
  const auto found = zip_->members().find(root_ + std::string(fast_plan_member));
  if (found != zip_->members().end()) {
    enforce("json_bytes", options.limits.json_bytes, found->second.size, "the fast plan");
    Reader in(fast_plan_bytes_ = zip_->text(found->second));
    const size_t fields = in.array();
    if (in.integer() == fast_plan_version && in.index() == plan_crc) {
      if (fields != 3) Reader::malformed();
      for (size_t count = in.array(); count; --count) {
        in.record(2);
        const std::string_view program = in.text();
        fast_codes_[program] = in.bytes();
      }
      return in.finish();
    }
  }
  TORCH_WARN(label, ": has no fast plan of this pt2kit, so the option fast does nothing. Add one",
             add_plan);
}

void Contents::choose_programs() {
  const auto& wanted = options.programs;
  for (const Plan::Entry& entry : plan->entries) {
    if (wanted.empty() || std::count(wanted.begin(), wanted.end(), entry.program.name)) {
      chosen_.push_back(&entry);
      programs.push_back(entry.program);
    }
  }
  for (const std::string& name : wanted) select(name);
  if (chosen_.size() < plan->entries.size()) refuse_parted_state();
}

void Contents::refuse_parted_state() const {
  struct FirstStorage {
    uint64_t number;
  };
  // Views of one storage are one state. An object without tensors goes by its own number.
  const auto identity = [&](const Plan::Use& use) -> std::pair<bool, uint64_t> {
    try {
      make_weight(use, [](uint64_t number) -> at::Tensor { throw FirstStorage{number}; });
    } catch (const FirstStorage& found) {
      return {true, found.number};
    } catch (const std::exception&) {  // Loading it says what is wrong, if it is loaded.
    }
    return {false, use.weight};
  };
  std::map<std::pair<bool, uint64_t>, const Plan::Entry*> holders;
  const std::set<const Plan::Entry*> chosen(chosen_.begin(), chosen_.end());
  for (const Plan::Entry& entry : plan->entries) {
    for (const Plan::Use& use : entry.weights) {
      if (!plan->weights[use.weight].is_state) continue;
      const Plan::Entry* first = holders.emplace(identity(use), &entry).first->second;
      if (chosen.count(first) != chosen.count(&entry)) {
        fail(Kind::input, "The programs ", quote(first->program.name), " and ",
             quote(entry.program.name), " share the state ", quote(use.name),
             ". Name both in the option programs, or take one out with: "
             "pt2kit convert --no-share-state --model");
      }
    }
  }
}

size_t Contents::select(const std::string& name) const {
  if (name.empty() && programs.size() == 1) return 0;
  for (size_t at = 0; at < programs.size(); ++at) {
    if (programs[at].name == (name.empty() ? "model" : name)) return at;
  }
  std::string held;
  for (const Plan::Entry& entry : plan->entries) held += " " + quote(entry.program.name);
  fail(Kind::input, name.empty() ? "Name a program" : "No program " + quote(name) + " is loaded",
       ". The archive has:", held, ".");
}

std::string Contents::extra_file(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto found = extra_members_.find(name);
  if (found == extra_members_.end()) fail(Kind::input, "has no extra file ", quote(name), ".");
  return zip_->text(zip_->member(found->second));
}

void Contents::load() {
  const std::lock_guard lock(mutex_);
  if (is_loaded_) return;
  linked.clear();
  load_libraries();
  try {
    for (const Plan::Entry* entry : chosen_) {  // Before any weight is read.
      naming([&] { return "program " + quote(entry->program.name); },
             [&] { linked.emplace_back(*entry, fast_codes_[entry->program.name], options); });
    }
  } catch (const Error& error) {
    fail(error.kind(), error.what(), origin_in(error.what()));
  }
  if (!zip_->members().count(root_ + std::string(fast_plan_member))) {  // All later ones have that.
    for (Linked& program : linked) program.trusting_step = program.code.step_with_fixed_strides();
  }
  std::set<uint64_t> seen;
  for (const Plan::Entry* entry : chosen_) {
    for (const Plan::Use& use : entry->weights) {
      if (!seen.insert(use.weight).second) continue;
      // State is made too, which reads its storages and proves its ranges.
      IValue made = make_weight(use, [&](uint64_t number) { return read_storage(number); });
      if (!plan->weights[use.weight].is_state) weights[use.weight] = std::move(made);
    }
  }
  for (const Linked& program : linked) {
    if (!program.fast) continue;
    Values own;
    for (const Plan::Use& use : program.entry.weights) {
      own.push_back(weights.count(use.weight) ? weights[use.weight] : IValue());
    }
    program.fast->narrow(own);
  }
  is_loaded_ = true;
}

IValue Contents::make_weight(const Plan::Use& use, const FindStorage& find) const {
  return naming([&] { return "weight " + quote(use.name); },
                [&] {
                  Reader reader(plan->weights[use.weight].value);
                  IValue made = read_value(reader, options, find);
                  reader.finish();
                  if (options.fast && made.isTensor()) made.toTensor().set_requires_grad(false);
                  return made;
                });
}

at::Tensor Contents::read_storage(uint64_t number) {
  if (number >= plan->storages.size()) Reader::malformed();
  if (storages_.count(number)) return storages_[number];
  const Plan::Storage& storage = plan->storages[number];
  Member& member = zip_->member(root_ + std::string(storage.member));
  bytes_read_ += std::min(storage.size, member.size);  // Many storages may name one member.
  if (bytes_read_ > free_inflation) {
    enforce("inflation_ratio", options.limits.inflation_ratio, bytes_read_ / zip_->size(),
            "the weights");
  }
  Reader device_reader(storage.device);
  const c10::Device device = read_device(device_reader, options);
  const at::Tensor bytes = zip_->bytes(member, storage.offset, storage.size);
  try {
    return storages_[number] = bytes.to(device);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    fail(Kind::unsupported, "it is for the device ", device,
         ", which this libtorch cannot use. Name one that it has in the option device.");
  }
}

}  // namespace detail

namespace {

template <typename Source>
std::shared_ptr<detail::Contents> open(const std::string& label, Source source, Options options) {
  return detail::naming([&] { return label; },
                        [&] {
                          auto zip = std::make_unique<detail::ZipFile>(std::move(source), options);
                          return std::make_shared<detail::Contents>(label, std::move(zip), options);
                        });
}

}  // namespace

Archive::Archive(const std::filesystem::path& path, Options options)
    : contents_(open(detail::label_of(path), path, std::move(options))) {}

Archive Archive::from_bytes(std::string bytes, Options options) {
  return Archive(open("The archive in memory", std::move(bytes), std::move(options)));
}

const std::vector<Program>& Archive::programs() const { return contents_->programs; }

const Program& Archive::program(const std::string& name) const {
  return contents_->programs[contents_->select(name)];
}

const std::vector<std::string>& Archive::extra_files() const { return contents_->extra_files; }

std::string Archive::extra_file(const std::string& name) const {
  return detail::naming([&] { return contents_->label; },
                        [&] { return contents_->extra_file(name); });
}

Session Archive::session() const {
  const c10::InferenceMode ordinary(false);  // Weights outlast the mode that they were read in.
  return detail::naming([&] { return contents_->label; },
                        [&] {
                          contents_->load();
                          return Session(std::make_shared<detail::State>(contents_));
                        });
}

}  // namespace pt2kit
