"""Rebuild the tables of ATen operators in ``src/pt2kit/versions`` from real torch releases.

    python scripts/operator_table.py PYTHON [PYTHON ...]

For ``operators.json``, give one interpreter for each target release, in any order. With none,
the running torch's operators are added to ``aliasing.json`` and ``tags.json``.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

from pt2kit.versions.aten import aliasing_of_schema
from pt2kit.versions.releases import OLDEST_TARGET, RELEASES, find_release

TABLE = Path(__file__).parents[1] / "src/pt2kit/versions/operators.json"
PROBE = """
import json, torch
signatures = {
    f"{schema.name[6:]}.{schema.overload_name or 'default'}": " ".join(
        argument.name + "=" * argument.has_default_value() for argument in schema.arguments
    )
    for schema in torch._C._jit_get_all_schemas()
    if schema.name.startswith("aten::")
}
print(json.dumps([torch.__version__, signatures]))
"""


def probe(python: str) -> tuple[str, dict[str, str]]:
    version, signatures = json.loads(subprocess.check_output([python, "-c", PROBE]))
    return find_release(version).name, signatures


def tabulate(releases: dict[str, dict[str, str]]) -> dict[str, dict[str, object]]:
    stable: dict[str, object] = {}
    changed: dict[str, object] = {}
    for operator in sorted(set().union(*releases.values())):
        history: dict[str, str | None] = {}
        previous = None
        for release, signatures in releases.items():
            if signatures.get(operator) != previous:
                previous = history[release] = signatures.get(operator)
        if list(history) == [OLDEST_TARGET.name]:
            name, _, overload = operator.partition(".")
            stable[name] = f"{stable.get(name, '')} {overload}".strip()
        else:
            changed[operator] = history
    return {"stable": stable, "changed": changed}


def add_aliasing() -> None:
    import torch

    path = TABLE.with_name("aliasing.json")
    groups = {key: set(names.split()) for key, names in json.loads(path.read_bytes()).items()}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::") and any(aliasing := aliasing_of_schema(schema)):
            operator = f"{schema.name[6:]}.{schema.overload_name or 'default'}"
            for names in groups.values():
                names.discard(operator)
            groups.setdefault(";".join(map(" ".join, aliasing)), set()).add(operator)
    table = {key: " ".join(sorted(names)) for key, names in sorted(groups.items()) if names}
    path.write_text(json.dumps(table, indent=0) + "\n", encoding="utf-8")


def add_tags() -> None:
    import torch

    path = TABLE.with_name("tags.json")
    seeded = set(json.loads(path.read_bytes())["nondeterministic_seeded"].split())
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("aten::"):
            _, _, tags = torch._C._get_operation_overload(schema.name, schema.overload_name)
            if torch.Tag.nondeterministic_seeded in tags:
                seeded.add(f"{schema.name[6:]}.{schema.overload_name or 'default'}")
    table = {"nondeterministic_seeded": " ".join(sorted(seeded))}
    path.write_text(json.dumps(table, indent=0) + "\n", encoding="utf-8")


def main(pythons: list[str]) -> None:
    found = dict(map(probe, pythons))
    targets = [row.name for row in RELEASES if row.number >= OLDEST_TARGET.number]
    if missing := [name for name in targets if name not in found]:
        sys.exit(f"No interpreter has torch {', '.join(missing)}.")
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
        + "\n}"
        for title, rows in tabulate({name: found[name] for name in targets}).items()
    )
    TABLE.write_text("{" + ",\n".join(sections) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1:])
    else:
        add_aliasing()
        add_tags()
