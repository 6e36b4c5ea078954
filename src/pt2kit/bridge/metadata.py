"""``node.meta`` to and from the text entries of torch's JSON, with exact values beside them."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from pt2kit.archive.extras import is_json
from pt2kit.bridge import compat
from pt2kit.bridge.build import Builder
from pt2kit.bridge.classes import find_imported, global_of
from pt2kit.bridge.describe import Describer
from pt2kit.bridge.module_paths import path_reader, text_of
from pt2kit.bridge.operators import operator_name
from pt2kit.checks.operators import split_operator
from pt2kit.errors import UnsupportedError, quote, warn
from pt2kit.schema.program import Tagged
from pt2kit.schema.tagged import to_tagged
from pt2kit.schema.unions import json_float
from pt2kit.schema.values import Global
from pt2kit.syntax.module_stack import awkward_paths, read_stack, write_stack

_RARE = frozenset({"source_fn_stack", "from_node", "custom", "quantization_tag"})
_NO_VALUES: Mapping[str, Tagged] = {}
#: FX numbers its generated files by how many the process has made.
_GENERATED = "<eval_with_key>."
_GENERATED_FILE = re.compile(re.escape(_GENERATED) + r"\d+")


class MetadataEncoder:
    def __init__(self, describe: Describer) -> None:
        self.describe = describe
        self._stacks: dict[tuple[Any, ...], tuple[str, Tagged]] = {}
        #: torch labels graphs and modules by address, which no two processes share.
        self._addresses: dict[Any, int] = {}
        self._generated_files: dict[str, str] = {}

    def __call__(
        self, meta: Mapping[str, Any], name: str
    ) -> tuple[dict[str, str], Mapping[str, Tagged]]:
        """The text entries, and the exact values of those that text cannot hold."""
        text: dict[str, str] = {}
        exact = _NO_VALUES
        if trace := meta.get("stack_trace"):
            text["stack_trace"] = trace if _GENERATED not in trace else self._renumber_files(trace)
        if stack := meta.get("nn_module_stack"):
            key = (*stack, *stack.values())
            text["nn_module_stack"], tagged = self._stacks.get(key) or self._stacks.setdefault(
                key, self._module_stack(stack)
            )
            if tagged is not None:
                exact = {"nn_module_stack": tagged}
        if function := meta.get("torch_fn"):
            text["torch_fn"] = ";".join(function)
        if not _RARE.isdisjoint(meta):
            exact = dict(exact)
            self._rare(meta, f"Node {quote(name)}" if name else "The graph", text, exact)
        return text, exact

    def _renumber_files(self, trace: str) -> str:
        files = self._generated_files
        return _GENERATED_FILE.sub(
            lambda found: files.setdefault(found[0], f"{_GENERATED}{len(files)}"), trace
        )

    def _module_stack(self, stack: Mapping[str, Any]) -> tuple[str, Tagged]:
        entries = []
        for key, (path, cls) in stack.items():
            if not isinstance(key, str) or key[:9].isdigit():
                address, at, call = str(key).partition("@")
                key = f"{self._renumbered(address) if len(address) > 8 else address}{at}{call}"
            class_name = cls if isinstance(cls, str) else str(global_of(cls))
            entries.append((key, text_of(path), class_name))
        text, is_exact = write_stack(entries)
        return text, None if is_exact else to_tagged(
            {key: (path, cls) for key, path, cls in entries}
        )

    def _rare(
        self, meta: Mapping[str, Any], where: str, text: dict[str, str], exact: dict[str, Tagged]
    ) -> None:
        if stack := meta.get("source_fn_stack"):
            pairs = [(name, fn if isinstance(fn, str) else operator_name(fn)) for name, fn in stack]
            fields = [
                [field.replace(",", "_").replace(";", "_") for field in pair] for pair in pairs
            ]
            text["source_fn_stack"] = ";".join(map(",".join, fields))
        if (sources := meta.get("from_node")) is not None:
            plain = [self._source(item.to_dict()) for item in sources if hasattr(item, "to_dict")]
            text["from_node"] = msgspec.json.encode(plain).decode()
        if (custom := meta.get("custom")) is not None:
            if not is_json(custom):
                exact["custom"] = to_tagged(self.describe.data(custom, f"{where}, meta['custom']"))
            text["custom"] = json.dumps(_approximate(custom))
        if "quantization_tag" in meta:
            tag, where = meta["quantization_tag"], f"{where}, meta['quantization_tag']"
            try:
                json.dumps(tag)
            except (TypeError, ValueError) as error:
                raise UnsupportedError(
                    f"{where}: is not JSON-serialisable ({error}). Use a JSON value."
                ) from error
            exact["quantization_tag"] = to_tagged(self.describe.data(tag, where))

    def _source(self, plain: dict[str, Any]) -> dict[str, Any]:
        graph = plain["graph_id"]
        return {
            **plain,
            "graph_id": graph if graph < 0 else self._renumbered(graph),
            "from_node": [self._source(item) for item in plain["from_node"]],
        }

    def _renumbered(self, address: Any) -> int:
        return self._addresses.setdefault(address, len(self._addresses) + 1)


def _approximate(value: Any) -> Any:
    """The nearest strict JSON, for stock torch."""
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else json.dumps(_approximate(key)).strip('"'): _approximate(
                item
            )
            for key, item in value.items()
        }
    if isinstance(value, (set, frozenset)):
        return sorted(map(_approximate, value), key=repr)
    if isinstance(value, (list, tuple)):
        return list(map(_approximate, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json_float(value)
    return value if value is None or isinstance(value, (int, float, str)) else str(value)


class MetadataDecoder:
    def __init__(self, builder: Builder, module_paths: set[str], where: str) -> None:
        self.builder, self.where = builder, where
        self.awkward, self.path = awkward_paths(module_paths), path_reader(module_paths)
        self._parsed: dict[tuple[str, str], Any] = {}

    def __call__(self, text: Mapping[str, str], exact: Mapping[str, Tagged]) -> dict[str, Any]:
        meta: dict[str, Any] = {}
        for key, entry in text.items():
            if not entry:
                continue
            if key == "stack_trace":
                meta[key] = entry
            elif key == "torch_fn":
                meta[key] = tuple(entry.split(";"))
            elif key == "custom":
                meta[key] = json.loads(entry)
            elif key in ("nn_module_stack", "source_fn_stack", "from_node"):
                if (key, entry) not in self._parsed:
                    self._parsed[key, entry] = getattr(self, f"_{key}")(entry)
                if (parsed := self._parsed[key, entry]) is not None:
                    meta[key] = parsed.copy()
        for key, tagged in exact.items():
            if key == "nn_module_stack":
                stack = self.builder.tagged(tagged, self.where).items()
                meta[key] = {str(name): (self.path(path), str(cls)) for name, (path, cls) in stack}
            elif key in ("custom", "quantization_tag"):
                meta[key] = self.builder.tagged(tagged, self.where)
        return meta

    def _nn_module_stack(self, text: str) -> dict[str, tuple[str, str]]:
        return {key: (self.path(path), cls) for key, path, cls in read_stack(text, self.awkward)}

    def _source_fn_stack(self, text: str) -> list[tuple[str, Any]]:
        pairs = (entry.partition(",") for entry in text.split(";"))
        return [(name, _torch_object(target) or target) for name, _, target in pairs]

    def _from_node(self, text: str) -> list[Any] | None:
        try:
            plain = json.loads(text)
            return plain and [compat.node_source(item) for item in plain if item is not None]
        except (ValueError, TypeError, AttributeError, AssertionError, RecursionError):
            warn(f"{self.where}: a node's from_node metadata is damaged, and is left out.")
            return None


def _torch_object(name: str) -> Any:
    """Quantizers match on these objects. They are only found here, never imported or called."""
    if (parts := split_operator(name)) is not None:
        if parts[0] == "higher_order":
            return compat.find_higher_order(parts[1])
        overload = compat.find_overload(parts[0], parts[1], parts[2] or "default")
        return overload if overload is None or parts[2] else overload.overloadpacket
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] in ("torch", "_operator", "math") and module in sys.modules:
        found = find_imported(Global(module, attribute))
        return found if callable(found) and not isinstance(found, torch.Tensor) else None
    return None
