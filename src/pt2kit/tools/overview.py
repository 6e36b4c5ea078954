"""A whole archive as one record, for ``inspect``."""

from __future__ import annotations

import msgspec

from pt2kit.archive.reader import Reader
from pt2kit.checks import check_model
from pt2kit.collector import paused_collector
from pt2kit.schema.values import tensors_in
from pt2kit.tools.canonical import Canonical
from pt2kit.tools.code import code_lines
from pt2kit.tools.extra import ExtraInfo, list_extras
from pt2kit.tools.opening import BuildInfo, builds_of, members_of
from pt2kit.tools.requirements import NotedTrust
from pt2kit.tools.summary import ProgramInfo, summarise


class Overview(msgspec.Struct, omit_defaults=True):
    file: str
    bytes: int
    programs: list[ProgramInfo]
    shared_bytes: int
    """What storing equal weights once for all programs saves."""
    builds: list[BuildInfo]
    extra_files: list[ExtraInfo]
    members: dict[str, int]
    code: dict[str, str] = {}
    canonical: dict[str, str] = {}


def describe(reader: Reader, model: str | None, *, code: bool, canonical: bool) -> Overview:
    builds = [build for build in builds_of(reader) if model in (None, build.name)]
    is_only_build = model is not None and builds and model not in reader.model_names
    names = reader.model_names if model is None else [] if is_only_build else [reader.choose(model)]
    size, extras = reader.container.size, list_extras(reader)
    found = Overview(reader.label, size, [], 0, builds, extras, members_of(reader))
    seen: set[object] = set()
    with paused_collector():
        for name in names:
            trust = NotedTrust()
            checked = check_model(reader.model(name), reader.limits, trust)
            found.programs.append(summarise(checked, trust.refused))
            tensors = (t for _, _, value in checked.model.entries() for t in tensors_in(value))
            payloads = {tensor.storage.data for tensor in tensors if tensor.storage}
            found.shared_bytes += sum(payload.size for payload in payloads if payload in seen)
            seen |= payloads
            if code:
                found.code[name] = "\n".join(code_lines(checked))
            if canonical:
                found.canonical[name] = Canonical(checked).text().removesuffix("\n")
    return found
