"""A loaded script as the interpreter needs it: objects, their methods, and named weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from pt2kit.compat.pytrees import pytree
from pt2kit.compat.torchscript import hooks_of, members_of, methods_of
from pt2kit.torchscript.graphs import ScriptBlock, read_block


@dataclasses.dataclass(frozen=True)
class WeightName:
    """Stands for a tensor of the script, which each trace replaces with its own fake one."""

    name: str


@dataclasses.dataclass(eq=False)
class Instance:
    """A module, or an object of one of the script's classes."""

    attributes: dict[str, Any]
    #: The prefix of its weights' names.
    path: str = ""


class ScriptModel:
    """The methods that were asked for, and all that they can reach."""

    def __init__(self, native: Any, methods: list[str], device: torch.device) -> None:
        self.device = device
        #: Every tensor by name. Those that the script's state dict has come first.
        self.weights: dict[str, torch.Tensor] = {}
        #: The attributes of each module by its path. A submodule is an `Instance` without any.
        self.attributes: dict[str, dict[str, Any]] = {}
        self._natives: dict[str, Any] = {}
        self._names: dict[object, WeightName] = {}
        self._add_module(native, "")
        self.persistent = set(self.weights)
        for path, module in self._natives.items():
            children = {
                key: Instance({}, f"{path}{key}.") for key in members_of(module, "children")
            }
            self.attributes[path] = children | {
                key: self.named(value, path + key)
                for key, value in members_of(module, "attributes").items()
                if key not in children
            }
        #: The value of each constant that is one integer, as a traced file has in its sizes.
        self.integers: dict[WeightName, int] = {}
        self.graphs: dict[str, ScriptBlock] = {}
        before, after = hooks_of(native) if "forward" in methods else ([], [])
        self.hooks_before = list(map(self._read, before))
        self.hooks_after = list(map(self._read, after))
        for name in methods:
            self.graphs[name] = self._read(methods_of(native)[name])

    def _add_module(self, native: Any, path: str) -> None:
        self._natives[path] = native
        parameters = members_of(native, "parameters")
        for key, tensor in (parameters | members_of(native, "buffers")).items():
            if tensor is None:
                continue
            own = tensor.detach()
            if key in parameters:
                own = torch.nn.Parameter(own, tensor.requires_grad)
            first = self._names.setdefault(_identity(tensor), WeightName(path + key))
            self.weights[path + key] = self.weights.get(first.name, own)
        for key, child in members_of(native, "children").items():
            self._add_module(child, f"{path}{key}.")

    def _read(self, method: Any) -> ScriptBlock:
        graph = read_block(method.inlined_graph, self._constant)
        # What inlining leaves is a call through an interface, which any module may answer.
        for name in {step.detail for step in graph.walk() if step.kind == "prim::CallMethod"}:
            for path, native in self._natives.items():
                if path and path + name not in self.graphs and name in methods_of(native):
                    self.graphs[path + name] = graph  # Ends the recursion.
                    self.graphs[path + name] = self._read(methods_of(native)[name])
        return graph

    def _constant(self, value: Any) -> Any:
        named = self.named(value, "constant")
        if isinstance(value, torch.Tensor) and value.dtype == torch.int64 and not value.dim():
            self.integers[named] = int(value)
        return named

    def named(self, value: Any, name: str) -> Any:
        """`value` with a `WeightName` for each tensor. New ones are named after `name`."""

        def name_of(tensor: torch.Tensor) -> WeightName:
            if (key := _identity(tensor)) not in self._names:
                self._names[key] = self.add_weight(name, tensor.detach())
            return self._names[key]

        return pytree.tree_map_only(torch.Tensor, name_of, value)

    def add_weight(self, wanted: str, tensor: torch.Tensor) -> WeightName:
        """Add a tensor that the state dict does not list, under a name that is free."""
        name = wanted
        number = 0
        while name in self.weights or f"{name}." in self._natives:
            number += 1
            name = f"{wanted}_{number}"
        self.weights[name] = tensor
        return WeightName(name)

    def new_module(self) -> torch.nn.Module:
        """A module without a ``forward`` that holds the weights under their names."""
        root = torch.nn.Module()
        for name, tensor in self.weights.items():
            *path, key = name.split(".")
            owner = root
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = getattr(owner, part)
            if isinstance(tensor, torch.nn.Parameter):
                owner.register_parameter(key, tensor)
            else:
                owner.register_buffer(key, tensor, persistent=name in self.persistent)
        return root


def _identity(tensor: torch.Tensor) -> object:
    """The same for each Python object of one tensor, as an LSTM's list of its weights has."""
    if tensor.layout != torch.strided or not tensor.numel():
        return object()
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
