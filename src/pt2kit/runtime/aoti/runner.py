"""A module on a compiled build, with the methods that torch's own runner has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.build import Interface
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import InputError, UnsupportedError, quote, warn
from pt2kit.objects.views import is_ordinary, like, map_inner_tensors, named_inner_tensors
from pt2kit.runtime.aoti.compiled_runtime import COMPILE_AGAIN, CompiledRuntime, refuse_weight
from pt2kit.runtime.aoti.tensor_layout import same_bits
from pt2kit.runtime.module import ProgramModule


class CompiledModel(ProgramModule):
    """A `ProgramModule` on a build, with the methods of torch's ``AOTICompiledModel``."""

    _runtime: CompiledRuntime
    _interface: Interface | None

    @property
    def loader(self) -> Any:
        """torch's ``AOTIModelPackageLoader``, which checks nothing."""
        if not self._runtime.missing(weights := self._slots.read(self)):
            self._runtime.bind(weights)
        return self._runtime.code.loader

    def get_metadata(self) -> dict[str, str]:
        return self._runtime.code.metadata()

    def get_constant_fqns(self) -> list[str]:
        return list(self._runtime.facts.expected)

    def load_constants(
        self,
        constants_map: Mapping[str, torch.Tensor],
        *,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """Replace weights by name: all that are given or, if one does not fit, none.

        Args:
            constants_map: Such as the model's ``state_dict()``.
            check_full_update: Refuse a map that leaves out a weight.
            user_managed: Use the tensors themselves, so that later writes to them take effect.
            allow_h2d_copy: Take CPU tensors for a model on another device.
        """
        if user_managed and allow_h2d_copy:
            raise ValueError("allow_h2d_copy makes a copy, which user_managed forbids")
        given = self._by_fqn(constants_map)
        if check_full_update:
            self._check_full(given)
        with ordinary_tensors(), torch.no_grad():
            fitted = self._runtime.fitted
            ready = {fqn: fitted(fqn, t, user_managed, allow_h2d_copy) for fqn, t in given.items()}
            self._replace(ready, user_managed)

    def _replace(self, ready: Mapping[str, torch.Tensor], is_user_managed: bool) -> None:
        """State is overwritten where it lies, since other modules have it too."""
        runtime, family, values = self._runtime, self._family, self._slots.read(self)
        state, new, absent = family.state_of(self), {}, {}
        for fqn, old in zip(runtime.facts.sources, runtime.tensors(values), strict=True):
            if fqn not in ready:
                continue
            slot = runtime.facts.sources[fqn][0]
            if old is None:
                absent[slot] = self._as_weight(slot, ready[fqn])
            elif slot in state and not is_user_managed:
                old.copy_(ready[fqn])
            else:
                new[id(old)] = like(old, ready[fqn])
        whole = [map_inner_tensors(value, lambda t: new.get(id(t), t)) for value in values]
        changed = {at: (old, whole[at]) for at, old in enumerate(values) if whole[at] is not old}
        copies = [module for module in family.members() if module._slots is self._slots]
        family.substitute(changed.values(), copies)
        family.substitute((changed[at] for at in changed if at in state), family.members())
        self._fill_absent(absent)

    def _as_weight(self, slot: int, tensor: torch.Tensor) -> torch.Tensor:
        is_parameter = self._slots.weights[slot].kind == "parameter"
        return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    def _fill_absent(self, absent: Mapping[int, torch.Tensor]) -> None:
        """Give every session the weights that it had none for, and its own copy of any state."""
        written = {at for at in absent if self._slots.weights[at].name in self._runtime.written}
        for module in self._family.members() if absent else ():
            if module._slots is self._slots:
                own = {at: absent[at].clone() for at in written if module is not self}
                self._slots.write(module, {**absent, **own})

    def _by_fqn(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not isinstance(given, Mapping):
            raise TypeError(f"constants_map must be a dict of tensors, not {quote(given)}")
        known, tensors = self._interface, dict[str, torch.Tensor]()
        for whole, value in given.items():
            for name, tensor in named_inner_tensors(whole, value).items():
                fqn = known.aliases.get(name, name) if known else name
                if not is_ordinary(tensor) or (name != whole and whole in self.get_constant_fqns()):
                    refuse_weight(
                        whole, f"must be a plain dense tensor, not a {type(value).__name__}"
                    )
                if known and name in known.unused:
                    continue
                if fqn not in self._runtime.facts.expected:
                    self._refuse_name(name)
                first = tensors.setdefault(fqn, tensor)
                if first is not tensor and not _are_equal(first, tensor):
                    refuse_weight(name, "is tied to another weight, which was given other values")
        return tensors

    def _refuse_name(self, name: str) -> NoReturn:
        if self._interface and name in self._interface.inside:
            problem = "is inside the compiled code, where it cannot be replaced"
            raise UnsupportedError(f"The weight {quote(name)} {problem}.", COMPILE_AGAIN)
        hint = "" if self._interface else " If it is small, it may be inside the code."
        known = quote(self.get_constant_fqns(), 400)
        raise InputError(
            f"The compiled code has no weight {quote(name)}. It has {known}.{hint}",
            COMPILE_AGAIN if hint else "",
        )

    def _check_full(self, tensors: Mapping[str, torch.Tensor]) -> None:
        absent = {fqn: c for fqn, c in self._runtime.facts.expected.items() if fqn not in tensors}
        if self._interface:
            for name in self._interface.inside:
                self._refuse_name(name)
            optional = set(self._interface.optional)
        else:
            optional = {fqn for fqn, c in absent.items() if c is None or not c.is_parameter}
        optional -= set(self._runtime.missing(self._slots.read(self)))
        if required := [fqn for fqn in absent if fqn not in optional]:
            raise InputError(
                f"The weights {quote(required, 400)} were not given.",
                "Add them, or pass check_full_update=False to replace only some.",
            )
        buffers = [fqn for fqn, c in absent.items() if c is None or c.is_buffer]
        if buffers and not self._interface:  # They may be the ones that no state_dict() has.
            warn(f"The weights {quote(buffers, 400)} were not given, and keep their values.")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        pairs = zip(self._slots.weights, self._slots.read(self), strict=True)
        if hidden := [w.name for w, value in pairs if value is None and not w.is_constant]:
            problem = f"{self._runtime.where}: the values of {quote(hidden, 400)} cannot be read."
            remedy = "Package the build with its program, or with its weights outside the library."
            if not prefix:
                raise UnsupportedError(problem, remedy)
            warn(f"{problem} The state dict leaves them out.", remedy)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        runtime, values, absent = self._runtime, self._slots.read(self), {}
        held = {
            weight.name: value for weight, value in zip(self._slots.weights, values, strict=True)
        }
        inside = set(self._interface.inside if self._interface else ())
        for whole, value in state_dict.items() if inside else ():
            whole = whole.removeprefix(prefix)
            ours = named_inner_tensors(whole, held.get(whole))
            for name, tensor in named_inner_tensors(whole, value).items():
                if name in inside and not _are_equal(ours.get(name), tensor):
                    self._refuse_name(name)
        for fqn, (slot, _) in runtime.facts.sources.items():
            if values[slot] is None and (key := prefix + self._slots.paths[slot]) in state_dict:
                with ordinary_tensors():
                    tensor = runtime.fitted(fqn, state_dict[key], in_place=False, may_move=True)
                absent[slot] = self._as_weight(slot, tensor)
        self._fill_absent(absent)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._runtime.has_hidden_state:
            warn(
                f"{self._runtime.where}: its library holds buffers or objects, which start from "
                "their packaged values in a copy.",
                "Package the build with its program, if a copy must carry on from this one.",
            )
        return super().__reduce_ex__(protocol)


def _are_equal(a: Any, b: Any) -> bool:
    is_alike = is_ordinary(a) and is_ordinary(b) and (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and same_bits(a, b)
