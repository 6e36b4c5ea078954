"""What is recorded about a program. Changing this would change what the records promise."""

import dataclasses
import enum

import torch
from frozen.library import Scaled
from torch._subclasses.fake_tensor import FakeTensor


def plain(value):
    """Any result or argument, as JSON that is the same on every torch."""
    if isinstance(value, torch.fx.Node):
        return f"%{value.name}"
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, dict):
        return {repr(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, tuple):
        return {type(value).__name__: list(map(plain, value))}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: plain(vars(value))}
    if isinstance(value, torch.Generator):
        return f"Generator({value.initial_seed()})"
    return str(value) if isinstance(value, enum.Enum) else repr(value)


def _tensor(tensor):
    kind = f"{type(tensor).__name__} {tensor.dtype} {tensor.layout}"
    if isinstance(tensor, Scaled):
        return [kind, plain(tensor.inner), tensor.scale]
    if tensor.is_nested:
        return [kind, plain(list(tensor.unbind()))]
    if isinstance(tensor, FakeTensor):
        return f"{kind} {list(tensor.shape)}"
    values = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor.resolve_conj()
    return f"{kind} {values.tolist()}"


def nodes(module):
    found = []
    for node in module.graph.nodes:
        if node.name.startswith(("guard", "_assert_scalar")):
            continue  # A target without guards gets these in their place.
        entry = {"name": node.name, "call": str(plain([*node.args, dict(node.kwargs)]))}
        entry |= {key: plain(node.meta[key]) for key in _METADATA if node.meta.get(key)}
        if paths := [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]:
            entry["modules"] = paths
        attribute = getattr(module, node.target) if node.op == "get_attr" else None
        if isinstance(attribute, torch.fx.GraphModule):
            entry["graph"] = nodes(attribute)
        found.append(entry)
    return found


_METADATA = ("custom", "quantization_tag")


def _groups(weights, key):
    groups = {}
    for name, weight in weights.items():
        groups.setdefault(key(name, weight), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def observe(programs, inputs):
    """The weights, their sharing and the graphs; then the results of two calls on `inputs`."""
    weights = {
        f"{name}:{key}": weight
        for name, program in programs.items()
        for key, weight in sorted({**program.state_dict, **program.constants}.items())
    }
    ordinary = {k: w for k, w in weights.items() if type(w) in (torch.Tensor, torch.nn.Parameter)}
    record = {
        "weights": plain(weights),
        "one object": _groups(weights, lambda name, weight: (name.partition(":")[0], id(weight))),
        "one storage": _groups(ordinary, lambda _, weight: weight.untyped_storage().data_ptr()),
    }
    for name, program in programs.items():
        record[name] = {
            "nodes": nodes(program.graph_module),
            "custom": plain(program.graph_module.meta.get("custom")),
            "results": inputs and results(program.module(), inputs(program)),
        }
    return record


def results(module, args):
    return [plain(module(*args)) for _ in range(2)]
