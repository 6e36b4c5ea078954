#include "values.hpp"

#include <ATen/ScalarOps.h>
#include <ATen/core/function.h>
#include <ATen/ops/_make_per_channel_quantized_tensor.h>
#include <ATen/ops/_make_per_tensor_quantized_tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/custom_class.h>

#include <map>

namespace pt2kit::detail {
namespace {

constexpr size_t max_rank = 64;

template <typename Value>
using Names = std::map<std::string, Value, std::less<>>;

const Names<at::ScalarType>& dtypes() {
  static const auto names = [] {
    Names<at::ScalarType> found;
    for (int code = 0; code < static_cast<int>(at::ScalarType::NumOptions); ++code) {
      const auto dtype = static_cast<at::ScalarType>(code);
      if (dtype != at::ScalarType::Undefined) found.emplace(c10::getDtypeNames(dtype).first, dtype);
    }
    return found;
  }();
  return names;
}

template <typename Value>
Value named(const Names<Value>& names, const char* what, std::string_view name) {
  const auto found = names.find(name);
  if (found == names.end()) {
    fail(Kind::unsupported, "this libtorch has no ", what, " ", quote(name), ". Use a newer one.");
  }
  return found->second;
}

// The bytes that a tensor declares, and those that its storage must have. Both stop at the most
// that 64 bits hold.
std::pair<uint64_t, uint64_t> bytes_needed(at::IntArrayRef sizes, at::IntArrayRef strides,
                                           uint64_t offset, uint64_t itemsize) {
  const auto times = [](uint64_t a, uint64_t b) { return b && a > ~0ull / b ? ~0ull : a * b; };
  uint64_t declared = itemsize, span = offset + 1;
  bool is_empty = false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    is_empty |= !sizes[dim];
    if (!sizes[dim]) continue;
    declared = times(declared, sizes[dim]);
    span += std::min<uint64_t>(times(sizes[dim] - 1, strides[dim]), ~span);
  }
  return {declared, is_empty ? 0 : times(span, itemsize)};
}

class ValueReader {
 public:
  ValueReader(Reader& reader, const Options& options, const FindStorage& storage)
      : reader_(reader), options_(options), storage_(storage) {}

  IValue value(uint64_t depth) {
    enforce("nesting", options_.limits.nesting, depth, "a value of the plan");
    const Reader::Token token = reader_.next();
    switch (token.type) {
      case Reader::Type::nil: return {};
      case Reader::Type::boolean: return token.number != 0;
      case Reader::Type::integer: return token.number;
      case Reader::Type::real: return std::bit_cast<double>(token.number);
      case Reader::Type::text:
      case Reader::Type::bytes: return std::string(token.text);
      case Reader::Type::array: return list_of(values(token.number, depth));
      case Reader::Type::tag: break;
    }
    return tagged(reader_.text(), depth);
  }

 private:
  Values values(size_t count, uint64_t depth) {
    Values items;
    while (items.size() < count) items.push_back(value(depth + 1));
    return items;
  }

  IValue tagged(std::string_view tag, uint64_t depth) {
    using Format = at::MemoryFormat;
    static const Names<Format> formats{{"contiguous_format", Format::Contiguous},
                                       {"channels_last", Format::ChannelsLast},
                                       {"channels_last_3d", Format::ChannelsLast3d},
                                       {"preserve_format", Format::Preserve}};
    static const Names<at::Layout> layouts{
        {"strided", at::kStrided},      {"sparse_coo", at::kSparse},
        {"sparse_csr", at::kSparseCsr}, {"sparse_csc", at::kSparseCsc},
        {"sparse_bsr", at::kSparseBsr}, {"sparse_bsc", at::kSparseBsc},
        {"_mkldnn", at::kMkldnn},       {"jagged", at::kJagged}};
    if (tag == "tuple") return tuple_of(values(reader_.array(), depth));
    if (tag == "dict") return dict_of(values(reader_.array(), depth));
    if (tag == "dtype") return dtype_named(reader_.text());
    if (tag == "layout") return named(layouts, "layout", reader_.text());
    if (tag == "memory_format") return named(formats, "memory format", reader_.text());
    if (tag == "device") return read_device(reader_, options_);
    if (tag == "complex") {
      reader_.record(2);
      const double real = reader_.real();
      return c10::complex<double>(real, reader_.real());
    }
    if (storage_ && tag == "tensor") return tensor();
    if (storage_ && tag == "quantized") return quantized(values(reader_.array(), depth));
    if (storage_ && tag == "object") return object(depth);
    Reader::malformed();
  }

  at::Tensor tensor() {
    reader_.record(8);
    const int64_t number = reader_.integer();  // Negative for a tensor on meta.
    const at::ScalarType dtype = dtype_named(reader_.text());
    const auto natural = [&] { return static_cast<int64_t>(reader_.index(uint64_t{1} << 62)); };
    const auto sizes = reader_.list(natural), strides = reader_.list(natural);
    const int64_t offset = natural();
    if (sizes.size() != strides.size() || sizes.size() > max_rank || c10::isQIntType(dtype)) {
      damaged("its dtype, sizes and strides do not fit each other");
    }
    const auto [declared, extent] = bytes_needed(sizes, strides, offset, c10::elementSize(dtype));
    enforce("tensor_bytes", options_.limits.tensor_bytes, std::max(declared, extent), "its size");
    at::Tensor made;
    if (number < 0) {
      made = at::empty_strided(sizes, strides, at::dtype(dtype).device(at::kMeta));
    } else {
      const at::Tensor bytes = storage_(number);
      if (extent > bytes.nbytes()) {
        damaged("it needs ", extent, " bytes, but its storage has ", bytes.nbytes());
      }
      made = at::empty({0}, bytes.options().dtype(dtype));
      made.set_(bytes.storage(), offset, sizes, strides);
    }
    made.set_requires_grad(reader_.boolean());
    made._set_conj(reader_.boolean());
    made._set_neg(reader_.boolean());
    return made;
  }

  // The integers, then a scale and a zero point, or tensors of those and their axis.
  static at::Tensor quantized(const Values& parts) {
    if (parts.size() != 3 && parts.size() != 4) Reader::malformed();
    for (const IValue& part : parts) {
      // These two calls copy, and an expanded tensor would ask for any amount of memory.
      if (part.isTensor() && !part.toTensor().is_non_overlapping_and_dense()) Reader::malformed();
    }
    const at::Tensor& integers = parts[0].toTensor();
    if (parts.size() == 3) {
      return at::_make_per_tensor_quantized_tensor(integers, parts[1].toDouble(), parts[2].toInt());
    }
    const at::Tensor &scales = parts[1].toTensor(), &zeros = parts[2].toTensor();
    const int64_t axis = parts[3].toInt();
    if (axis < 0 || scales.numel() != integers.size(axis)) Reader::malformed();
    return at::_make_per_channel_quantized_tensor(integers, scales, zeros, axis);
  }

  IValue object(uint64_t depth) {
    reader_.record(2);
    const std::string name(reader_.text());
    const c10::ClassTypePtr type = torch::getCustomClass(name);
    auto* restore = type ? type->findMethod("__setstate__") : nullptr;
    if (!restore) {
      fail(Kind::unsupported, "the torchbind class ", quote(name),
           " is not registered with def_pickle. Link or load its library first.");
    }
    const IValue made = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
    Values stack{made, convert(value(depth + 1), *restore->getSchema().arguments().at(1).type())};
    restore->run(stack);
    return made;
  }

  Reader& reader_;
  const Options& options_;
  const FindStorage& storage_;
};

bool is_sequence(const IValue& value) { return value.isList() || value.isTuple(); }

IValue convert_list(const IValue& value, const c10::TypePtr& item, std::optional<int32_t> length) {
  c10::impl::GenericList list(item);
  if (length && !is_sequence(value)) {
    list.resize(*length, convert(value, *item));
    return list;
  }
  const c10::ArrayRef<IValue> items = items_of(value);
  list.reserve(items.size());
  for (const IValue& one : items) list.push_back(convert(one, *item));
  return list;
}

}  // namespace

IValue read_value(Reader& reader, const Options& options, const FindStorage& storage) {
  return ValueReader(reader, options, storage).value(0);
}

c10::Device read_device(Reader& reader, const Options& options) {
  reader.record(2);
  const std::string saved(reader.text());
  const bool follows_option = reader.boolean();
  return follows_option && options.device ? *options.device : c10::Device(saved);
}

at::ScalarType dtype_named(std::string_view name) { return named(dtypes(), "dtype", name); }

const char* name_of(at::ScalarType dtype) {
  for (const auto& [name, known] : dtypes()) {
    if (known == dtype) return name.c_str();
  }
  return "undefined";
}

IValue convert(IValue value, const c10::Type& type, std::optional<int32_t> length) {
  using c10::TypeKind;
  const auto inner = [&](size_t at) -> const c10::TypePtr& { return type.containedTypes()[at]; };
  const auto scalar = [&] { return value.isTensor() ? value.toTensor().item() : value.toScalar(); };
  const bool is_numeric = value.isScalar() || value.isTensor();
  switch (type.kind()) {
    case TypeKind::TensorType:
      if (value.isNone()) return at::Tensor();
      if (value.isScalar()) return at::native::wrapped_scalar_tensor(value.toScalar());
      if (value.isTensor()) return value;
      break;
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      if (value.isInt()) return value;
      if (is_numeric && scalar().isIntegral(true)) return scalar().toLong();
      break;
    case TypeKind::FloatType:
    case TypeKind::SymFloatType:
      if (is_numeric) return scalar().toDouble();
      break;
    case TypeKind::BoolType:
    case TypeKind::SymBoolType:
      if (is_numeric) return scalar().toBool();
      break;
    case TypeKind::ComplexType:
      if (is_numeric) return scalar().toComplexDouble();
      break;
    case TypeKind::NumberType:
      if (is_numeric) return scalar();
      break;
    case TypeKind::DeviceObjType:
      if (value.isString()) return c10::Device(value.toStringRef());
      if (value.isDevice()) return value;
      break;
    case TypeKind::StringType:
      if (value.isDevice()) return value.toDevice().str();
      if (value.isString()) return value;
      break;
    case TypeKind::OptionalType:
      return value.isNone() ? value : convert(std::move(value), *inner(0), length);
    case TypeKind::ListType: return convert_list(value, inner(0), length);
    case TypeKind::TupleType: {
      Values items = items_of(value).vec();
      if (items.size() != type.containedTypes().size()) break;
      for (size_t at = 0; at < items.size(); ++at) items[at] = convert(items[at], *inner(at));
      return tuple_of(std::move(items));
    }
    case TypeKind::DictType: {
      c10::impl::GenericDict dict(inner(0), inner(1));
      for (const auto& entry : value.toGenericDict()) {
        dict.insert(convert(entry.key(), *inner(0)), convert(entry.value(), *inner(1)));
      }
      return dict;
    }
    case TypeKind::AnyType: return value;
    default:
      if (value.type()->isSubtypeOf(type)) return value;
  }
  TORCH_CHECK_TYPE(false, "expected ", type.repr_str(), ", but got ", value.tagKind());
}

c10::ArrayRef<IValue> items_of(const IValue& sequence) {
  TORCH_CHECK_TYPE(is_sequence(sequence), "expected a list, but got ", sequence.tagKind());
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

IValue list_of(c10::ArrayRef<IValue> items) {
  c10::impl::GenericList list(c10::AnyType::get());
  list.reserve(items.size());
  for (const IValue& item : items) list.push_back(item);
  return list;
}

IValue tuple_of(Values items) { return c10::ivalue::Tuple::create(std::move(items)); }

IValue dict_of(c10::ArrayRef<IValue> keys_and_values) {
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (size_t at = 0; at < keys_and_values.size(); at += 2) {
    const IValue& key = keys_and_values[at];
    TORCH_CHECK_TYPE(key.isString() || key.isInt(), "a key must be a string or an int");
    dict.insert_or_assign(key, keys_and_values.at(at + 1));
  }
  return dict;
}

}  // namespace pt2kit::detail
