"""What stock torch would misread in a model, and the stub that it is given instead."""

from __future__ import annotations

import json
from typing import Any

from pt2kit.archive import paths
from pt2kit.archive.layouts import pickled, raw
from pt2kit.archive.stock_form import Lowered
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema import program as schema
from pt2kit.schema.dtypes import LAYOUTS
from pt2kit.schema.model import Model, Usage
from pt2kit.schema.values import Fake, Global, Tensor, Value, is_importable, lacks_data, walk
from pt2kit.versions.features import gaps
from pt2kit.versions.releases import Release

_OPAQUE_OBJECTS_SINCE = (2, 13)
#: Only the encoder can see these, so a conversion carries them over. It finds the others anew.
_CARRIED = ("guards on inputs whose class", "updates to a storage that is shared")
#: How the name of each critical feature begins. tests/frozen has an archive of each that we write.
CRITICAL_KINDS = (
    *_CARRIED,
    *("argument of kind", "input of kind", "output of kind", "result that"),
    *("argument kind", "output kind", "dtype", "operator", "function", "size function"),
    *("container", "layout", "opaque object", "tensor without data", "local class"),
)


def refuse_unknown_needs(needs: list[str], where: str) -> None:
    for feature in needs:
        if not feature.startswith(CRITICAL_KINDS):
            raise UnsupportedError(
                f"{where}: needs {quote(feature)}, which this pt2kit does not know. Upgrade pt2kit."
            )


def find_needs(model: Model, usage: Usage, lowered: Lowered, release: Release) -> dict[str, str]:
    """Each critical feature, with the first place that uses it."""
    carried = (feature for feature in model.needs if feature.startswith(_CARRIED))
    needs = dict.fromkeys(carried, "the program") | lowered.needs
    if release.layout == "raw" and pickled.may_update_split_storage(model):
        needs["updates to a storage that is shared by tensors that need a pickle"] = "the weights"
    lacking = gaps(
        release,
        variants=lowered.variants,
        dtypes=usage.dtypes.keys(),
        targets=usage.targets.keys(),
        functions=usage.functions.keys(),
    )
    places = {**usage.variants, **usage.targets, **usage.functions}
    places |= {str(code): place for code, place in usage.dtypes.items()}
    needs |= {phrase: places.get(key, "an argument") for key, phrase in lacking.items()}
    needs |= {f"container {name}": "the inputs or outputs" for name in sorted(usage.our_trees)}
    needs |= {f"layout {LAYOUTS[code]}": "a tensor" for code in usage.layouts if code < 0}
    for table, name, value in model.entries():
        if type(value) is not Tensor or not value.is_plain or value.storage is None:
            for feature in _needs_of_value(table, value, release):
                needs.setdefault(feature, f"{name!r}")
    return needs


def _needs_of_value(table: str, value: Value, release: Release) -> list[str]:
    found = []
    is_opaque = table == "constants" and raw.is_opaque(value) and not isinstance(value, Fake)
    if is_opaque and release.number < _OPAQUE_OBJECTS_SINCE:
        found.append("opaque object")
    for part in walk(value):
        if isinstance(part, Fake) or (isinstance(part, Tensor) and lacks_data(part)):
            found.append("tensor without data")
        elif isinstance(part, Global) and not is_importable(part):
            found.append(f"local class {part}")
    return found


def stub(program: schema.Program, needs: list[str]) -> schema.Program:
    """A program that stock torch parses and then refuses with our words.

    The assertion is for readers that ignore ``verifiers``, such as the native runtime.
    """
    message = paths.NEEDS_PT2KIT + ", ".join(needs)
    arguments = [
        schema.NamedArgument("self", {"as_bool": False}, schema.POSITIONAL),
        schema.NamedArgument("assert_msg", {"as_string": message}, schema.POSITIONAL),
    ]
    node = schema.Node("torch.ops.aten._assert_scalar.default", arguments, [], {}, None, "refuse")
    graph = schema.Graph([], [], [node], {}, {}, {}, False, {}, {})
    no_inputs = _tree("tuple", "null", _tree("tuple", "null"), _tree("dict", "[]"))
    trees = json.dumps([1, no_inputs]), json.dumps([1, _tree("tuple", "null")])
    calls = [schema.CallEntry("", schema.CallSignature([], [], *trees))]
    return schema.Program(
        schema.GraphModule(graph, schema.Signature([], []), calls),
        program.opset_version,
        {},
        program.schema_version,
        [message],
        program.torch_version,
        [],
    )


def _tree(kind: str, context: str, *children: Any) -> dict[str, Any]:
    return {"type": f"builtins.{kind}", "context": context, "children_spec": children}
