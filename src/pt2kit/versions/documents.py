"""The JSON of a program or a manifest, from any release, as the newest typed form.

The upgrade steps are imported on first use, since recent files need none of them.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Final

from pt2kit.errors import CorruptArchiveError, UnsupportedError
from pt2kit.gc_pause import paused_gc
from pt2kit.limits import Limits
from pt2kit.schema import json_io
from pt2kit.schema.manifest import FORMAT_VERSIONS, Feature, Manifest
from pt2kit.schema.program import Program
from pt2kit.versions.newer import refuse_unknown_keys
from pt2kit.versions.releases import NEWEST, OLDEST_RAW, schema_of

#: Format version 1 stored a phrase for each critical feature. This says how each began, and its
#: code. It describes files that exist, so it never changes.
_PHRASES_OF_VERSION_1: Final = {
    "guards on inputs whose class cannot be pickled": "untyped_guards",
    "updates to a storage that is shared across dtypes or tables": "split_storage",
    "updates to a storage that is shared by tensors that need a pickle": "pickled_storage",
    "weights inside a compiled build": "weights_in_build",
    "result that torch's schema has no form for": "result_form",
    "opaque object": "opaque_object",
    "tensor without data": "tensor_without_data",
    "argument of kind ": "argument_form",
    "input of kind ": "input_form",
    "output of kind ": "output_form",
    "argument kind ": "argument_kind",
    "output kind ": "output_kind",
    "size function ": "size_function",
    "local class ": "local_class",
    **{f"{word} ": word for word in ("dtype", "operator", "function", "container", "layout")},
}


@paused_gc()
def read_program(text: bytes, limits: Limits, where: str) -> tuple[Program, dict[str, bytes]]:
    """The program, and the ``torch.save`` files that torch 2.1 kept inside its JSON."""
    program = json_io.try_decode(text, Program)
    if program is not None and OLDEST_RAW.schema <= schema_of(program) <= NEWEST.schema:
        return program, {}
    from pt2kit.versions.upgrade.steps import upgrade

    document = json_io.plain_json(text, where)
    if not isinstance(document, dict):
        raise CorruptArchiveError(f"{where}: is not a program.")
    schema, literals = upgrade(document, limits, where)
    if schema <= NEWEST.schema:
        with suppress(CorruptArchiveError):
            return json_io.convert(document, Program, where), literals
    refuse_unknown_keys(document, Program, document.get("torch_version"), schema, where)
    return json_io.convert(document, Program, where), literals


def read_manifest(text: bytes, where: str) -> Manifest:
    manifest = json_io.try_decode(text, Manifest)
    if manifest is not None and manifest.format_version in FORMAT_VERSIONS:
        return manifest
    match document := json_io.plain_json(text, where):
        case {"format_version": int(version)} if version not in FORMAT_VERSIONS:
            raise UnsupportedError(
                f"{where}: has format version {version}, and this pt2kit reads up to version "
                f"{FORMAT_VERSIONS[-1]}.",
                "Upgrade pt2kit.",
            )
        case {"format_version": 1, "programs": dict(programs)}:
            for entry in programs.values():
                if isinstance(entry, dict) and isinstance(entry.get("needs"), list):
                    entry["needs"] = [_feature_of(str(phrase)) for phrase in entry["needs"]]
    return json_io.convert(document, Manifest, where)


def _feature_of(phrase: str) -> Feature:
    for start, code in _PHRASES_OF_VERSION_1.items():
        if phrase == start or (start.endswith(" ") and phrase.startswith(start)):
            return Feature(code, phrase.removeprefix(start))
    return Feature(phrase)  # Reading the program that needs it will refuse it by name.
