"""``node.meta`` to the text entries of torch's JSON, with exact values beside them."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from pt2kit.compat.generated_code import text_of
from pt2kit.errors import UnsupportedError, quote
from pt2kit.objects.classes import global_of
from pt2kit.objects.encode.values import ValueEncoder
from pt2kit.objects.operators import operator_name
from pt2kit.schema.arguments import json_float
from pt2kit.schema.json_io import is_json
from pt2kit.schema.program import Tagged
from pt2kit.schema.tagged import to_tagged
from pt2kit.syntax.module_stack import StackEntry, write_stack
from pt2kit.syntax.stack_traces import PathShortener

_RARE = frozenset({"source_fn_stack", "from_node", "custom", "quantization_tag"})
_NO_VALUES: Mapping[str, Tagged] = {}
#: FX numbers its generated files by how many the process has made.
_GENERATED = "<eval_with_key>."
_GENERATED_FILE = re.compile(re.escape(_GENERATED) + r"\d+")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


class MetadataEncoder:
    def __init__(self, encoder: ValueEncoder) -> None:
        self.encoder = encoder
        self._stacks: dict[tuple[Any, ...], tuple[str, Tagged]] = {}
        self._stack_entries: dict[tuple[Any, ...], StackEntry] = {}
        #: torch labels graphs and modules by address, which no two processes share.
        self._addresses: dict[Any, int] = {}
        self._generated_files: dict[str, str] = {}
        self._traces: dict[str, str] = {}
        self._shorten_paths = PathShortener(_file_of)

    def __call__(
        self, meta: Mapping[str, Any], name: str
    ) -> tuple[dict[str, str], Mapping[str, Tagged]]:
        """The text entries, and the exact values of those that text cannot hold."""
        text: dict[str, str] = {}
        exact = _NO_VALUES
        if stack := meta.get("nn_module_stack"):
            key = (*stack, *stack.values())
            text["nn_module_stack"], tagged = self._stacks.get(key) or self._stacks.setdefault(
                key, self._module_stack(stack)
            )
            if tagged is not None:
                exact = {"nn_module_stack": tagged}
        if trace := meta.get("stack_trace"):
            if trace not in self._traces:
                modules = text.get("nn_module_stack", "")
                self._traces[trace] = self._shorten_paths(self._renumber_files(trace), modules)
            text["stack_trace"] = self._traces[trace]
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
        known = self._stack_entries
        entries = [
            known.get(item) or known.setdefault(item, self._stack_entry(item[0], *item[1]))
            for item in stack.items()
        ]
        text, is_exact = write_stack(entries)
        return text, None if is_exact else to_tagged(
            {key: (path, cls) for key, path, cls in entries}
        )

    def _stack_entry(self, key: Any, path: str, cls: Any) -> StackEntry:
        if not isinstance(key, str) or key[:9].isdigit():
            address, at, call = str(key).partition("@")
            key = f"{self._renumbered(address) if len(address) > 8 else address}{at}{call}"
        return key, text_of(path), cls if isinstance(cls, str) else str(global_of(cls))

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
        if type(custom := meta.get("custom")) is dict and not custom:  # As export leaves it.
            text["custom"] = "{}"
        elif custom is not None:
            if not is_json(custom):
                exact["custom"] = to_tagged(self.encoder.data(custom, f"{where}, meta['custom']"))
            text["custom"] = json.dumps(_approximate(custom))
        if "quantization_tag" in meta:
            tag = meta["quantization_tag"]
            where = f"{where}, meta['quantization_tag']"
            try:
                json.dumps(tag)
            except (TypeError, ValueError) as error:
                raise UnsupportedError(
                    f"{where}: is not JSON-serialisable ({error}).", "Use a JSON value."
                ) from error
            exact["quantization_tag"] = to_tagged(self.encoder.data(tag, where))

    def _source(self, plain: dict[str, Any]) -> dict[str, Any]:
        graph = plain["graph_id"]
        return {
            **plain,
            "target": _ADDRESS.sub("", str(plain["target"])),
            "graph_id": graph if graph < 0 else self._renumbered(graph),
            "from_node": [self._source(item) for item in plain["from_node"]],
        }

    def _renumbered(self, address: Any) -> int:
        return self._addresses.setdefault(address, len(self._addresses) + 1)


def _file_of(module: str) -> object:
    """Read a module's file from its dict, since a lazy module would import on any attribute."""
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")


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
