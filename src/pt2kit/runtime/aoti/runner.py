"""A module on a compiled build, with the methods that torch's own runner has."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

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
from pt2kit.runtime.family import substitute
from pt2kit.runtime.holders import family_of
from pt2kit.runtime.module import ProgramModule, state_of_module
from pt2kit.runtime.state import ModuleState, alive


class CompiledModel(ProgramModule):
    """Runs a build as a `ProgramModule`, with the methods of torch's ``AOTICompiledModel``.

    The code reads the module's own tensors, so a write through ``.data`` counts as in eager code.
    Its parameters need no gradient, so it can be a frozen part of a model in training. Its memory
    is given back as soon as it is dropped.

    If torch compiled weights into the code and they are not found to be the program's, as after
    freezing, every call runs the program, and loading warns of that. Weights that lie only inside
    the library can be replaced but not read: ``state_dict()`` raises, and a copy starts from the
    packaged values. After the first call, a copy is refused if the code has state that cannot be
    read, such as a torchbind object.

    A build without its program takes the non-tensor inputs of its first call and no others. Unless
    pt2kit compiled it, all its weights but the parameters count as state. One with no weights needs
    `load_constants` first, and those of torch 2.6 and 2.7 take no new ones.
    """

    @property
    def loader(self) -> Any:
        """torch's ``AOTIModelPackageLoader``, which checks nothing."""
        own = state_of_module(self)
        return _runtime_of(own).loader(own.weights())

    def get_metadata(self) -> dict[str, str]:
        """Return the build's metadata: torch's entries, and those that its author added."""
        return _runtime_of(state_of_module(self)).code.metadata()

    def get_constant_fqns(self) -> list[str]:
        """Return the names of the weights that the code reads."""
        return list(_runtime_of(state_of_module(self)).facts.expected)

    def load_constants(
        self,
        constants_map: Mapping[str, torch.Tensor],
        *,
        check_full_update: bool,
        user_managed: bool = False,
        allow_h2d_copy: bool = False,
    ) -> None:
        """Replace weights by name: all that are given or, if one does not fit, none.

        The values are copied to where the weights lie, as a captured CUDA graph requires. A call in
        another thread has either all the old weights or all the new.

        An earlier ``state_dict()`` sees the new values too, so clone it to keep the old. Memory
        that another build, another process or the caller also has is never overwritten, so such a
        weight moves at its first update. A weight that was compiled into the code is refused. Among
        the runners of `load_pt2`, only this one's weights change.

        Args:
            constants_map: Such as the model's ``state_dict()``.
            check_full_update: Refuse a map that leaves out a weight.
            user_managed: Use the tensors themselves, so that later writes to them take effect.
            allow_h2d_copy: Take CPU tensors for a model on another device.
        """
        if user_managed and allow_h2d_copy:
            raise ValueError("allow_h2d_copy makes a copy, which user_managed forbids")
        update = _Update(self)
        given = update.by_fqn(constants_map)
        if check_full_update:
            update.check_full(given)
        copies = update.facts.copies
        # Given under the name of its copy, a weight is on the device of that.
        by_copy = {copies[name] for name in copies.keys() & constants_map.keys()}
        for fqn, tensor in given.items():
            may_move = (allow_h2d_copy and tensor.is_cpu) or fqn in by_copy
            with ordinary_tensors():
                update.runtime.check(fqn, tensor, user_managed, may_move and not user_managed)
        update.apply(given, user_managed=user_managed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own = state_of_module(self)
        pairs = zip(own.slots.weights, own.weights(), strict=True)
        if hidden := [w.name for w, value in pairs if value is None and not w.is_constant]:
            problem = f"{own.runtime.where}: the values of {quote(hidden, 400)} cannot be read."
            remedy = "Package the build with its program, or with its weights outside the library."
            raise UnsupportedError(problem, remedy)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        update = _Update(self)
        update.refuse_changes_inside(state_dict, prefix)
        update.take_absent(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        runtime = _runtime_of(state_of_module(self))
        if runtime.has_hidden_state and runtime.has_run:
            raise UnsupportedError(
                f"{runtime.where}: its code holds buffers or objects that its calls may have "
                "changed, and that a copy cannot take over.",
                'Copy it before its first call, or load its program with runtime="python".',
            )
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        family_of(self).own(state_of_module(self).weights())


def _runtime_of(state: ModuleState) -> CompiledRuntime:
    assert isinstance(state.runtime, CompiledRuntime)  # It is that of a `CompiledModel`.
    return state.runtime


class _Update:
    """One change to the weights of a build."""

    def __init__(self, module: CompiledModel) -> None:
        self.own = state_of_module(module)
        self.family = family_of(module)
        self.runtime = _runtime_of(self.own)
        self.facts = self.runtime.facts

    def by_fqn(self, given: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors under the names that the code has for them."""
        if not isinstance(given, Mapping):
            raise TypeError(f"constants_map must be a dict of tensors, not {quote(given)}")
        known = self.facts.interface
        tensors: dict[str, torch.Tensor] = {}
        for whole, value in given.items():
            for name, tensor in named_inner_tensors(whole, value).items():
                fqn = known.aliases.get(name, name) if known else name
                fqn = self.facts.copies.get(fqn, fqn)
                if not is_ordinary(tensor) or (name != whole and whole in self.facts.expected):
                    refuse_weight(
                        whole, f"must be a plain dense tensor, not a {type(value).__name__}"
                    )
                if known and name in known.unused:
                    continue
                if fqn not in self.facts.expected:
                    self._refuse_name(name)
                first = tensors.setdefault(fqn, tensor)
                if first is not tensor and not _are_equal(first, tensor):
                    refuse_weight(name, "is tied to another weight, which was given other values")
        return tensors

    def check_full(self, tensors: Mapping[str, torch.Tensor]) -> None:
        known = self.facts.interface
        given = {*tensors, *self.facts.copies}
        absent = {fqn: c for fqn, c in self.facts.expected.items() if fqn not in given}
        if known:
            for name in known.inside:
                self._refuse_name(name)
            optional = set(known.optional)
        else:
            optional = {fqn for fqn, c in absent.items() if c is None or not c.is_parameter}
        optional -= set(self.runtime.missing(self.runtime.tensors(self.own.weights())))
        if required := [fqn for fqn in absent if fqn not in optional]:
            raise InputError(
                f"The weights {quote(required, 400)} were not given.",
                "Add them, or pass check_full_update=False to replace only some.",
            )
        buffers = [fqn for fqn, c in absent.items() if c is None or c.is_buffer]
        if buffers and not known:  # They may be the ones that no state_dict() has.
            warn(f"The weights {quote(buffers, 400)} were not given, and keep their values.")

    def apply(self, given: Mapping[str, torch.Tensor], *, user_managed: bool) -> None:
        """Put checked tensors in place, while no build that has them runs."""
        with (
            self.family.paused(),
            ordinary_tensors(),
            torch.no_grad(),
            contextlib.ExitStack() as turns,
        ):
            sharers = self.family.sharers(self.own)
            compiled = [one for one in sharers if isinstance(one.runtime, CompiledRuntime)]
            # In one order, so that two updates cannot wait for each other.
            for runtime in sorted(map(_runtime_of, compiled), key=id):
                for turn in runtime.turns():
                    turns.enter_context(turn)
            if user_managed:
                self._replace({fqn: tensor.detach() for fqn, tensor in given.items()})
            else:
                self._copy_in(given)
            for member in alive(compiled):
                member.runtime.follow(member.weights())
        self.family.follow()

    def refuse_changes_inside(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Refuse other values for a weight that is inside the code."""
        inside = set(self.facts.interface.inside if self.facts.interface else ())
        if not inside:
            return
        held = self.own.named_weights()
        for key, value in state_dict.items():
            whole = key.removeprefix(prefix)
            ours = named_inner_tensors(whole, held.get(whole))
            for name, tensor in named_inner_tensors(whole, value).items():
                if name in inside and not _are_equal(ours.get(name), tensor):
                    self._refuse_name(name)

    def take_absent(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Copy the weights that only the library has had, which torch would pass over."""
        values = self.own.weights()
        absent = {}
        for fqn, source in self.facts.sources.items():
            key = prefix + self.own.slots.paths[source.slot]
            if values[source.slot] is None and key in state_dict and fqn not in self.facts.copies:
                with ordinary_tensors():
                    given = state_dict[key]
                    self.runtime.check(fqn, given, False, may_move=getattr(given, "is_cpu", False))
                    absent[source.slot] = self.runtime.converted(fqn, given)
        self.family.own(absent.values())
        self._fill_absent(absent)

    def _tensors(self, weights: list[Any]) -> dict[str, Any]:
        return dict(zip(self.facts.sources, self.runtime.tensors(weights), strict=True))

    def _copy_in(self, given: Mapping[str, torch.Tensor]) -> None:
        """Overwrite state, and each weight that only the modules being updated have."""
        family = self.family
        state = memory_of(*self.own.state_values().values())
        sharers = set(family.sharers(self.own))
        others = (member.weights() for member in family.members() if member not in sharers)
        taken = memory_of(*(value for weights in others for value in weights))
        targets = {
            fqn: old
            for fqn, old in self._tensors(self.own.weights()).items()
            if fqn in given and can_overwrite(old, given[fqn])
            if memory_of(old) & state or (family.owns(old) and not memory_of(old) & taken)
        }
        uses = Counter(key for old in targets.values() for key in memory_of(old))
        ready = dict(given)
        for fqn, tensor in given.items():
            # A tensor that lies in the old weights is set aside before any of them changes.
            if fqn not in targets or not memory_of(tensor).isdisjoint(uses):
                ready[fqn] = self.runtime.converted(fqn, tensor)
        for fqn, old in targets.items():
            overwrite(old, ready[fqn])
        moved = {fqn: tensor for fqn, tensor in ready.items() if fqn not in targets}
        for fqn, old in targets.items():
            (key,) = memory_of(old)
            # Views of one storage that were given different values for an element go apart.
            if uses[key] > 1 and key not in state and not same_bits(old, ready[fqn]):
                moved[fqn] = self.runtime.converted(fqn, ready[fqn])
        family.own(moved.values())
        self._replace(moved)
        captured = [one for one in map(_runtime_of, family.siblings(self.own)) if one.is_captured]
        if names := [fqn for fqn in moved if any(one.reads_memory_of(fqn) for one in captured)]:
            warn(
                f"The weights {quote(names, 400)} have moved, since their memory was not this "
                "model's alone.",
                "Capture any CUDA graph again. Later updates leave them where they now are.",
            )

    def _replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Give the module these tensors, and its sharers too. State stays shared with all."""
        values = self.own.weights()
        new = {}
        absent = {}
        for fqn, old in self._tensors(values).items():
            if fqn in tensors and old is None:
                absent[self.facts.sources[fqn].slot] = tensors[fqn]
            elif fqn in tensors:
                new[id(old)] = like(old, tensors[fqn])
        whole = [map_inner_tensors(value, lambda t: new.get(id(t), t)) for value in values]
        changed = {at: (old, whole[at]) for at, old in enumerate(values) if whole[at] is not old}
        substitute(changed.values(), self.family.sharers(self.own))
        state = [pair for slot, pair in changed.items() if slot in self.own.state_slots]
        substitute(state, self.family.members())
        self._fill_absent(absent)

    def _fill_absent(self, absent: Mapping[int, torch.Tensor]) -> None:
        """Give every session the weights that it had none for, and its own copy of any state."""
        for slot, tensor in absent.items():
            weight = self.own.slots.weights[slot]
            if weight.kind == "parameter":
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            for member in self.family.siblings(self.own):
                is_copied = member is not self.own and weight.name in self.facts.written
                member.write({slot: tensor.clone() if is_copied else tensor})

    def _refuse_name(self, name: str) -> NoReturn:
        known = self.facts.interface
        if known and name in known.inside:
            problem = "is inside the compiled code, where it cannot be replaced"
            raise UnsupportedError(f"The weight {quote(name)} {problem}.", COMPILE_AGAIN)
        hint = "" if known else " If it is small, it may be inside the code."
        names = quote(list(self.facts.expected), 400)
        raise InputError(
            f"The compiled code has no weight {quote(name)}. It has {names}.{hint}",
            COMPILE_AGAIN if hint else "",
        )


def _are_equal(a: Any, b: Any) -> bool:
    is_alike = is_ordinary(a) and is_ordinary(b) and (a.dtype, a.shape) == (b.dtype, b.shape)
    return is_alike and same_bits(a, b)
