"""A module on a compiled build, with the methods that torch's own runner has."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from pt2kit.archive.builds.build import Interface
from pt2kit.compat.eager import ordinary_tensors
from pt2kit.errors import InputError, UnsupportedError, quote, warn
from pt2kit.objects.views import (
    is_ordinary,
    like,
    map_inner_tensors,
    memory_of,
    named_inner_tensors,
)
from pt2kit.runtime.aoti.compiled_runtime import COMPILE_AGAIN, CompiledRuntime, refuse_weight
from pt2kit.runtime.aoti.tensor_layout import can_overwrite, overwrite, same_bits
from pt2kit.runtime.module import ProgramModule


class CompiledModel(ProgramModule):
    """A `ProgramModule` on a build, with the methods of torch's ``AOTICompiledModel``."""

    _runtime: CompiledRuntime
    _interface: Interface | None

    @property
    def loader(self) -> Any:
        """torch's ``AOTIModelPackageLoader``, which checks nothing."""
        return self._runtime.loader(self._slots.read(self))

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

        The values are copied to where the weights lie, as a captured CUDA graph requires. A call
        in another thread has either all the old weights or all the new.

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
        runtime, copies = self._runtime, self._runtime.facts.copies
        # Given under the name of its copy, a weight is on the device of that.
        by_copy = {copies[name] for name in copies.keys() & constants_map.keys()}
        sharers: list[Any] = self._family.sharers(self)
        with (
            self._family.paused(),
            ordinary_tensors(),
            torch.no_grad(),
            contextlib.ExitStack() as turns,
        ):
            for fqn, tensor in given.items():
                may_move = (allow_h2d_copy and tensor.is_cpu) or fqn in by_copy
                runtime.check(fqn, tensor, user_managed, may_move and not user_managed)
            # In one order, so that two updates cannot wait for each other.
            compiled = [module for module in sharers if isinstance(module, CompiledModel)]
            for other in sorted((module._runtime for module in compiled), key=id):
                for turn in other.turns():
                    turns.enter_context(turn)
            if user_managed:
                self._replace({fqn: tensor.detach() for fqn, tensor in given.items()})
            else:
                self._copy_in(given)
            for module in compiled:
                module._runtime.follow(module._slots.read(module))
        self._family.follow()

    def _siblings(self) -> list[Any]:
        """This program in all its sessions."""
        return [module for module in self._family.members() if module._slots is self._slots]

    def _copy_in(self, given: Mapping[str, torch.Tensor]) -> None:
        """Overwrite state, and each weight that only the modules being updated have."""
        runtime, family, values = self._runtime, self._family, self._slots.read(self)
        olds = dict(zip(runtime.facts.sources, runtime.tensors(values), strict=True))
        state = set[int]().union(*map(memory_of, family.state_of(self).values()))
        others = (m._slots.read(m) for m in set(family.members()) - set(family.sharers(self)))
        taken = set[int]().union(*(memory_of(value) for held in others for value in held))
        targets = {
            fqn: old
            for fqn, old in olds.items()
            if fqn in given and can_overwrite(old, given[fqn])
            if memory_of(old) & state or (family.owns(old) and not memory_of(old) & taken)
        }
        uses = Counter(key for old in targets.values() for key in memory_of(old))
        # A tensor that lies in the old weights is set aside before any of them changes.
        ready = {
            fqn: t
            if fqn in targets and memory_of(t).isdisjoint(uses)
            else runtime.converted(fqn, t)
            for fqn, t in given.items()
        }
        for fqn, old in targets.items():
            overwrite(old, ready[fqn])
        moved = {fqn: tensor for fqn, tensor in ready.items() if fqn not in targets}
        for fqn, old in targets.items():
            (key,) = memory_of(old)
            # Views of one storage that were given different values for an element go apart.
            if uses[key] > 1 and key not in state and not same_bits(old, ready[fqn]):
                moved[fqn] = runtime.converted(fqn, ready[fqn])
        family.own(moved.values())
        self._replace(moved)
        runtimes = [module._runtime for module in self._siblings() if module._runtime.is_captured]
        if names := [fqn for fqn in moved if any(r.reads_memory_of(fqn) for r in runtimes)]:
            warn(
                f"The weights {quote(names, 400)} have moved, since their memory was not this "
                "model's alone.",
                "Capture any CUDA graph again. Later updates leave them where they now are.",
            )

    def _replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """The family says which other programs get them. State stays shared with all."""
        runtime, family, values = self._runtime, self._family, self._slots.read(self)
        state, new, absent = family.state_of(self), {}, {}
        for fqn, old in zip(runtime.facts.sources, runtime.tensors(values), strict=True):
            if fqn not in tensors:
                continue
            slot = runtime.facts.sources[fqn][0]
            if old is None:
                absent[slot] = self._as_weight(slot, tensors[fqn])
            else:
                new[id(old)] = like(old, tensors[fqn])
        whole = [map_inner_tensors(value, lambda t: new.get(id(t), t)) for value in values]
        changed = {at: (old, whole[at]) for at, old in enumerate(values) if whole[at] is not old}
        family.substitute(changed.values(), family.sharers(self))
        family.substitute((changed[at] for at in changed if at in state), family.members())
        self._fill_absent(absent)

    def _as_weight(self, slot: int, tensor: torch.Tensor) -> torch.Tensor:
        is_parameter = self._slots.weights[slot].kind == "parameter"
        return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    def _fill_absent(self, absent: Mapping[int, torch.Tensor]) -> None:
        """Give every session the weights that it had none for, and its own copy of any state."""
        written = {at for at in absent if self._slots.weights[at].name in self._runtime.written}
        for module in self._siblings() if absent else ():
            own = {at: absent[at].clone() for at in written if module is not self}
            self._slots.write(module, {**absent, **own})

    def _by_fqn(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not isinstance(given, Mapping):
            raise TypeError(f"constants_map must be a dict of tensors, not {quote(given)}")
        known, tensors = self._interface, dict[str, torch.Tensor]()
        for whole, value in given.items():
            for name, tensor in named_inner_tensors(whole, value).items():
                fqn = known.aliases.get(name, name) if known else name
                fqn = self._runtime.facts.copies.get(fqn, fqn)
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
        runtime, given = self._runtime, {*tensors, *self._runtime.facts.copies}
        absent = {fqn: c for fqn, c in runtime.facts.expected.items() if fqn not in given}
        if self._interface:
            for name in self._interface.inside:
                self._refuse_name(name)
            optional = set(self._interface.optional)
        else:
            optional = {fqn for fqn, c in absent.items() if c is None or not c.is_parameter}
        optional -= set(runtime.missing(runtime.tensors(self._slots.read(self))))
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
            raise UnsupportedError(problem, remedy)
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
            key = prefix + self._slots.paths[slot]
            if values[slot] is None and key in state_dict and fqn not in runtime.facts.copies:
                with ordinary_tensors():
                    given = state_dict[key]
                    runtime.check(fqn, given, False, may_move=getattr(given, "is_cpu", False))
                    absent[slot] = self._as_weight(slot, runtime.converted(fqn, given))
        self._family.own(absent.values())
        self._fill_absent(absent)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self._runtime.has_hidden_state and self._runtime.has_run:
            raise UnsupportedError(
                f"{self._runtime.where}: its code holds buffers or objects that its calls may have "
                "changed, and that a copy cannot take over.",
                'Copy it before its first call, or load its program with runtime="python".',
            )
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._family.own(self._slots.read(self))


def _are_equal(a: Any, b: Any) -> bool:
    is_alike = is_ordinary(a) and is_ordinary(b) and (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and same_bits(a, b)
