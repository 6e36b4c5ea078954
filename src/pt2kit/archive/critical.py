"""Critical features: what stock torch would misread, and the stub that it is given instead."""

from __future__ import annotations

from typing import Any, Final

from msgspec.structs import replace

from pt2kit.archive import paths
from pt2kit.archive.layouts.raw import is_opaque
from pt2kit.archive.stock_form import Lowered
from pt2kit.checks.program import Checked
from pt2kit.errors import UnsupportedError, quote
from pt2kit.schema import program as schema
from pt2kit.schema.arguments import ASSERT_SCALAR
from pt2kit.schema.dtypes import LAYOUTS
from pt2kit.schema.manifest import Feature
from pt2kit.schema.model import Model
from pt2kit.schema.values import (
    Fake,
    Global,
    ScriptObject,
    Storage,
    Tensor,
    is_importable,
    lacks_data,
    tensors_in,
    walk,
)
from pt2kit.syntax.treespec import flat_specs
from pt2kit.versions.features import Gap, gaps
from pt2kit.versions.releases import SINCE, Release, nearest_release

#: The code of each feature, which an archive stores, to its wording, which only people read.
WORDING: Final = {
    "argument_form": "argument of kind {}",
    "argument_kind": "argument kind {}",
    "container": "container {}",
    "dtype": "dtype {}",
    "function": "function {}",
    "input_form": "input of kind {}",
    "layout": "layout {}",
    "local_class": "local class {}",
    "opaque_object": "opaque object",
    "operator": "operator {}",
    "output_form": "output of kind {}",
    "output_kind": "output kind {}",
    "pickled_storage": "updates to a storage that is shared by tensors that need a pickle",
    "result_form": "result that torch's schema has no form for",
    "size_function": "size function {}",
    "split_storage": "updates to a storage that is shared across dtypes or tables",
    "tensor_without_data": "tensor without data",
    "untyped_guards": "guards on inputs whose class cannot be pickled",
    "weights_in_build": "weights inside a compiled build",
}
#: Of a program that torch's members leave out altogether.
IN_BUILD: Final = Feature("weights_in_build")
#: Finding these takes the live program, so a conversion carries them over. It finds others anew.
_CARRIED: Final = ("untyped_guards", "split_storage", "pickled_storage")


def wording(feature: Feature) -> str:
    return WORDING[feature.code].format(feature.detail)


def refuse_unknown_features(features: list[Feature], where: str) -> None:
    for feature in features:
        if feature.code not in WORDING:
            problem = f"needs {quote(feature.code)}, which this pt2kit does not know"
            raise UnsupportedError(f"{where}: {problem}.", "Upgrade pt2kit.")


def critical_features(checked: Checked, lowered: Lowered, release: Release) -> dict[Feature, Gap]:
    model, usage = checked.model, checked.usage
    found = {feature: Gap("the program") for feature in model.needs if feature.code in _CARRIED}
    # Only a live program has the schemas of custom operators, so a save has the last word.
    is_live, is_raw = checked.schemas is not None, release.layout == "raw"
    is_judged_now = is_live or (
        is_raw and nearest_release(model.program.torch_version).layout != "raw"
    )
    if is_judged_now and (split := _on_split_storages(model)) and split & checked.written:
        found[Feature("split_storage" if is_live else "pickled_storage")] = Gap("the weights")
    found |= lowered.gaps | gaps(release, replace(usage, variants=lowered.variants))
    for name in sorted(usage.our_trees):
        found[Feature("container", name)] = Gap("the inputs or outputs")
    found |= {Feature("layout", LAYOUTS[n]): Gap("a tensor") for n in usage.layouts if n < 0}
    for table, name, value in model.entries():
        if type(value) is Tensor and value.is_plain and value.storage is not None:
            continue
        is_object = table == "constants" and is_opaque(value) and not isinstance(value, Fake)
        if is_object and not release.has("opaque objects"):
            found.setdefault(Feature("opaque_object"), Gap(repr(name), SINCE["opaque objects"]))
        for part in walk(value):
            if isinstance(part, Fake) or (isinstance(part, Tensor) and lacks_data(part)):
                found.setdefault(Feature("tensor_without_data"), Gap(repr(name)))
            elif isinstance(part, Global) and not is_importable(part):
                found.setdefault(Feature("local_class", str(part)), Gap(repr(name)))
    return found


def _on_split_storages(model: Model) -> set[str]:
    """The weights that stock torch would load apart from others with which they share memory.

    It keeps a storage whole only within one table and one dtype, and never for a pickled tensor.
    """
    forms: dict[Storage, dict[object, list[str]]] = {}
    for table, name, value in model.entries():
        is_raw = type(value) is Tensor and value.is_plain and value.dtype.number is not None
        for tensor in tensors_in(value):
            if tensor.storage is not None:
                form = (table, tensor.dtype if is_raw else name)
                forms.setdefault(tensor.storage, {}).setdefault(form, []).append(name)
    split = (by_form for by_form in forms.values() if len(by_form) > 1)
    shared = {name for by_form in split for names in by_form.values() for name in names}
    # Nothing tells whether a torchbind method writes, and torch itself saves such objects apart.
    return shared - {name for _, name, value in model.entries() if isinstance(value, ScriptObject)}


def stub(program: schema.Program, features: list[Feature]) -> schema.Program:
    """A program that stock torch parses and then refuses with our words.

    The assertion is for readers that ignore ``verifiers``, such as the native runtime.
    """
    message = paths.NEEDS_PT2KIT + ", ".join(map(wording, features))
    arguments = [
        schema.NamedArgument("self", {"as_bool": False}, schema.POSITIONAL),
        schema.NamedArgument("assert_msg", {"as_string": message}, schema.POSITIONAL),
    ]
    node = schema.Node(ASSERT_SCALAR, arguments, [], {}, None, "refuse")
    graph = schema.Graph([], [], [node], {}, {}, {}, False, {}, {})
    calls = [schema.CallEntry("", schema.CallSignature([], [], *flat_specs(0, 0)))]
    module = schema.GraphModule(graph, schema.Signature([], []), calls)
    nothing: dict[str, Any] = {"range_constraints": {}, "guards_code": [], "notes": None}
    return replace(program, graph_module=module, verifiers=[message], **nothing)
