"""Every extension of torch's format that pt2kit can write, and those that one archive uses."""

import json
import zipfile

from pt2kit.archive.builds.build import BuildEntry, Interface
from pt2kit.archive.critical import WORDING
from pt2kit.schema.arguments import OUR_VARIANTS
from pt2kit.schema.manifest import GraphEntry, Manifest, ProgramEntry
from pt2kit.schema.program import Notes, ProgramNotes

_STRUCTS = (Manifest, ProgramEntry, GraphEntry, Notes, ProgramNotes, BuildEntry, Interface)
#: Only releases before 2.9 lack the first, and a file for those is refused instead. The second
#: comes only from converting an archive that torch 2.8 or earlier wrote.
_NO_RECIPE = ("output_kind", "pickled_storage")
ALL = {
    *(f"{struct.__name__}.{field}" for struct in _STRUCTS for field in struct.__struct_fields__),
    *(f"needs {code}" for code in WORDING if code not in _NO_RECIPE),
    *OUR_VARIANTS,
}


def used_by(path):
    with zipfile.ZipFile(path) as archive:
        ours = {
            name.partition("pt2kit/")[2]: json.loads(archive.read(name))
            for name in archive.namelist()
            if "pt2kit/" in name and name.endswith(".json")
        }
    manifest = ours["manifest.json"]
    programs = manifest.get("programs", {}).values()
    graphs = [graph for program in programs for graph in program.get("graphs", {}).values()]
    builds = manifest.get("builds", {}).values()
    parts = list(_objects(ours))
    instances = {
        Manifest: [manifest],
        ProgramEntry: programs,
        GraphEntry: graphs,
        BuildEntry: builds,
        Interface: [build.get("interface", {}) for build in builds],
        Notes: [o["notes"] for o in (*graphs, *parts) if "notes" in o and _is_graph(o)],
        ProgramNotes: [o["notes"] for o in parts if "notes" in o and not _is_graph(o)],
    }
    needs = [feature for program in programs for feature in program.get("needs", ())]
    return {
        *(f"{s.__name__}.{key}" for s, found in instances.items() for o in found for key in o),
        *(f"needs {feature['code']}" for feature in needs if manifest["format_version"] > 1),
        *(key for part in parts for key in part if key in OUR_VARIANTS),
    }


def _is_graph(owner):
    return "digest" not in owner and "graph_module" not in owner


def _objects(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _objects(item)
