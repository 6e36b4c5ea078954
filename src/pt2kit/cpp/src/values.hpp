// A plan's constants and weights as IValues, and IValues as the types that operators declare.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>

#include "msgpack.hpp"

namespace pt2kit::detail {

using c10::IValue;
using Values = std::vector<IValue>;

// Gives the bytes of a storage by its number. Only weights have one, and so may hold tensors.
using FindStorage = std::function<at::Tensor(uint64_t)>;

IValue read_value(Reader& reader, const Options& options, const FindStorage& storage = nullptr);
c10::Device read_device(Reader& reader, const Options& options);

at::ScalarType dtype_named(std::string_view name);
const char* name_of(at::ScalarType dtype);

// What Python does when it passes `value` to an operator. `length` is the 2 of `int[2]`.
IValue convert(IValue value, const c10::Type& type, std::optional<int32_t> length = {});

c10::ArrayRef<IValue> items_of(const IValue& sequence);
IValue list_of(c10::ArrayRef<IValue> items);
IValue tuple_of(Values items);
IValue dict_of(c10::ArrayRef<IValue> keys_and_values);

}  // namespace pt2kit::detail
