"""Every place where the schema allows a string, found from its types."""

import json
from collections import defaultdict

import msgspec.inspect as types

_RECORDS = (types.StructType, types.TypedDictType)
_LISTS = (types.ListType, types.VarTupleType)
_ANY = types.AnyType()
_PLAIN = {types.IntType: 0, types.BoolType: False, types.FloatType: 0.0, types.StrType: "x"}


def _options(info):
    return info.types if isinstance(info, types.UnionType) else (info,)


def _inner(info):
    if isinstance(info, types.DictType):
        return (info.key_type, info.value_type)
    return (info.item_type,) if isinstance(info, _LISTS) else getattr(info, "item_types", ())


def _slot(record, field):
    return f"{record.cls.__name__}.{field.encode_name}"


def string_fields(*kinds):
    """The name of each field that can hold a string, itself or in its lists and dicts."""
    found, seen = set(), set()
    pending = [(types.type_info(kind), "") for kind in kinds]
    while pending:
        info, slot = pending.pop()
        for option in _options(info):
            if isinstance(option, (types.StrType, types.AnyType)):
                found.add(slot)
            elif isinstance(option, _RECORDS) and option.cls not in seen:
                seen.add(option.cls)
                pending += [(field.type, _slot(option, field)) for field in option.fields]
            pending += [(inner, slot) for inner in _inner(option)]
    return found


class Planter:
    """Makes copies of documents, each with `marker` in one place: `repeats` of each kind."""

    def __init__(self, marker, repeats):
        self.marker, self.repeats = marker, repeats
        self.replaced, self.made_up = defaultdict(set), set()

    def plant(self, value, info, trail=(), is_made_up=False):
        """Yield the fields that lead to a place, its old text, and `value` with the marker there.

        A field or a variant that the document lacks is made up, so a new one needs no example.
        """
        for option in _options(info):
            if isinstance(option, _RECORDS) and isinstance(value, dict):
                yield from self._record(value, option, trail, is_made_up)
            elif isinstance(value, str) and isinstance(option, (types.StrType, types.AnyType)):
                yield from self._text(value, trail, is_made_up)
            elif isinstance(value, list) and (_inner(option) or option == _ANY):
                kinds = getattr(option, "item_types", None) or [*_inner(option), _ANY][:1] * len(
                    value
                )
                for index, (item, kind) in enumerate(zip(value, kinds, strict=True)):
                    for *place, new in self.plant(item, kind, trail, is_made_up):
                        yield *place, [*value[:index], new, *value[index + 1 :]]
            elif isinstance(value, dict) and (isinstance(option, types.DictType) or option == _ANY):
                yield from self._mapping(value, option, trail, is_made_up)

    def _is_new(self, trail, text, is_made_up):
        texts = self.replaced[trail[-1:] if is_made_up else trail[-3:]]
        is_new = text not in texts and len(texts) < self.repeats
        texts.add(text)
        return is_new

    def _text(self, text, trail, is_made_up):
        if self._is_new(trail, text, is_made_up):
            yield trail, text, self.marker
        if text.startswith(("[", "{")):  # Tree specs and some metadata are JSON again.
            for *place, new in self.plant(json.loads(text), _ANY, _below(trail, "json")):
                yield *place, json.dumps(new)

    def _mapping(self, value, info, trail, is_made_up):
        key_type, kind = _inner(info) or (None, _ANY)
        for key, item in value.items():
            if isinstance(key_type, types.StrType) and self._is_new(
                place := _below(trail, "key"), key, is_made_up
            ):
                yield place, key, {self.marker if k == key else k: v for k, v in value.items()}
            is_labelled = info == _ANY or isinstance(kind, types.StrType)
            below = _below(trail, key) if is_labelled else trail
            for *place, new in self.plant(item, kind, below, is_made_up):
                yield *place, {**value, key: new}

    def _record(self, value, info, trail, is_made_up):
        is_union = isinstance(info, types.TypedDictType) or info.cls.__name__.startswith("Sym")
        for field in sorted(info.fields, key=lambda field: not value.get(field.encode_name)):
            name, below = field.encode_name, (*trail, _slot(info, field))
            item = value.get(name)
            if not item and below[-1] in self.made_up:
                continue
            if not item:
                self.made_up.add(below[-1])
            for *place, new in self.plant(
                item or _example(field.type), field.type, below, is_made_up or not item
            ):
                yield *place, {name: new} if is_union and not item else {**value, name: new}


def _below(trail, step):
    """Inside one field, places differ by their last few keys."""
    slot, *steps = trail[-1].split("/")
    return (*trail[:-1], "/".join([slot, *[*steps, step][-3:]]))


def _example(info, depth=0):
    options = [option for option in _options(info) if not isinstance(option, types.NoneType)]
    info = next((o for o in options if isinstance(o, types.StrType)), options[0])
    if isinstance(info, types.TypedDictType):
        return {info.fields[0].encode_name: _example(info.fields[0].type, depth + 1)}
    if isinstance(info, types.StructType):
        return {f.encode_name: _example(f.type, depth + 1) for f in info.fields if f.required}
    if isinstance(info, types.TupleType):
        return [_example(kind, depth + 1) for kind in info.item_types]
    if isinstance(info, types.DictType):
        key, kind = _inner(info)
        return (
            {}
            if depth and isinstance(kind, _RECORDS)
            else {str(_example(key)): _example(kind, depth + 1)}
        )
    if isinstance(info, _LISTS):
        return [_example(info.item_type, depth + 1)] if depth < 2 else []
    return info.values[0] if isinstance(info, types.LiteralType) else _PLAIN.get(type(info), "x")


def renamed(value, old, new):
    """`value` with `new` wherever `old` is a whole string or key, so that references still fit."""
    if isinstance(value, dict):
        return {(new if k == old else k): renamed(v, old, new) for k, v in value.items()}
    if isinstance(value, list):
        return [renamed(item, old, new) for item in value]
    if isinstance(value, str) and value != old and value.startswith(("[", "{")):
        return json.dumps(renamed(json.loads(value), old, new))
    return new if isinstance(value, str) and value == old else value
