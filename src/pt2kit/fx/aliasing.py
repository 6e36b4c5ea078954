"""Whether a program could tell that two of its weights no longer share memory.

Stock torch keeps a storage whole only within one table and one dtype. That is harmless unless
the program writes to it.
"""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.export import ExportedProgram

from pt2kit.objects.operators import operator_schema
from pt2kit.schema.model import Model
from pt2kit.schema.values import Storage, Tensor, tensors_in

#: They update their running statistics without saying so in their schemas.
_WRITE_UNDECLARED = ("batch_norm", "instance_norm")


def writes_to_split_storage(program: ExportedProgram, model: Model) -> bool:
    names = _names_on_split_storages(model)
    return bool(names) and may_write(program, names)


def may_write(program: ExportedProgram, names: set[str]) -> bool:
    """Whether the program may write to one of the weights with these names."""
    signature = program.graph_signature
    if any(
        spec.target in names and "MUTATION" in spec.kind.name for spec in signature.output_specs
    ):
        return True
    inputs = program.graph.find_nodes(op="placeholder")
    tainted = {
        node
        for node, spec in zip(inputs, signature.input_specs, strict=False)
        if spec.target in names
    }
    return _writes(program.graph_module, tainted)


def _names_on_split_storages(model: Model) -> set[str]:
    forms: dict[Storage, dict[object, list[str]]] = {}
    for table, name, value in model.entries():
        is_raw = type(value) is Tensor and value.is_plain and value.dtype.number is not None
        for tensor in tensors_in(value):
            if tensor.storage is not None:
                form = (table, tensor.dtype) if is_raw else (table, name)
                forms.setdefault(tensor.storage, {}).setdefault(form, []).append(name)
    split = (by_form for by_form in forms.values() if len(by_form) > 1)
    return {name for by_form in split for names in by_form.values() for name in names}


def _writes(module: fx.GraphModule, tainted: set[fx.Node]) -> bool:
    """Follow views of the `tainted` nodes, and look for an operator that writes to one."""
    for node in module.graph.nodes:
        if node.op != "call_function" or tainted.isdisjoint(node.all_input_nodes):
            continue
        schema = operator_schema(node.target)
        if schema is None:
            for attribute in (n for n in node.all_input_nodes if n.op == "get_attr"):
                inner: Any = getattr(module, attribute.target, None)
                is_graph = isinstance(inner, fx.GraphModule)
                if is_graph and _writes(inner, set(inner.graph.find_nodes(op="placeholder"))):
                    return True
            tainted.add(node)
        elif _writes_argument(node, schema, tainted):
            return True
        elif any(result.alias_info is not None for result in schema.returns):
            tainted.add(node)
    return False


def _writes_argument(node: fx.Node, schema: Any, tainted: set[fx.Node]) -> bool:
    for index, parameter in enumerate(schema.arguments):
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        is_statistic = "running" in parameter.name and schema.name.endswith(_WRITE_UNDECLARED)
        if is_written or is_statistic:
            arg = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
            if not tainted.isdisjoint(arg if isinstance(arg, (list, tuple)) else (arg,)):
                return True
    return False
