"""Whether a build computes what the program of its name does, with that program's weights.

By default torch compiles small weights into the code and gives plain attributes numbers for
names. The program may have other values for those than the compiler saw.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final

import torch

from pt2kit.archive.builds.build import LITERAL, CheckedBuild
from pt2kit.archive.builds.weights import baked_weights, digest_of, has_original_names
from pt2kit.checks import Checked
from pt2kit.errors import quote
from pt2kit.runtime.aoti.baked_weights import WeightSource, has_values, literals_in, sources_in
from pt2kit.runtime.aoti.cache import Library
from pt2kit.runtime.aoti.constant_inputs import number_not_in
from pt2kit.runtime.weight_slots import Slot
from pt2kit.schema.arguments import names_taken
from pt2kit.schema.program import SymFloat, SymInt
from pt2kit.syntax.sizes import symbols_in

_MOST_INLINED: Final = 8


class Pairing:
    """Compares a build with its program, of whose `known` weights the code is handed `taken`."""

    def __init__(
        self,
        build: CheckedBuild,
        program: Checked,
        known: Mapping[Slot, Any],
        taken: Collection[str],
    ) -> None:
        assert build.code is not None and build.interface is not None
        self._build = build
        self._code = build.code
        self._interface = build.interface
        self._program = program
        self._values = list(known.values())
        self._sources = sources_in(known, self._values)
        accounted = {*taken, *self._interface.aliases, *self._interface.unused}
        others = [name for name in self._sources if name not in accounted]
        #: Those that have an effect, and that the code does not read from the module.
        self._baked = {name: self._sources[name] for name in self._with_an_effect(others)}

    def _read_twice(self, taken: Collection[str]) -> list[str]:
        """The `taken` weights that freezing may have kept for one use and folded for another."""
        program = self._program
        aliases = self._interface.aliases
        if has_original_names(self._code, program.model):
            return []
        reads = Counter(name for node in program.graph.nodes for name in names_taken(node))
        by_weight = Counter[str]()
        for name, given in program.weight_inputs.items():
            if name not in program.written:
                by_weight[aliases.get(name, name)] += reads[given.name]
        return [name for name in taken if by_weight[name] > 1]

    def watched(self, taken: Collection[str]) -> dict[str, WeightSource]:
        """The weights that the code could not wholly follow a change to."""
        return self._baked | {name: self._sources[name] for name in self._read_twice(taken)}

    def _with_an_effect(self, names: list[str]) -> list[str]:
        names = [name for name in names if not name.rpartition(".")[2].startswith(LITERAL)]
        if not names or not has_original_names(self._code, self._program.model):
            return names
        # Without freezing, the compiler drops a larger parameter or buffer only as dead code.
        inside = set(self._interface.inside)
        return [
            name
            for name in names
            if name not in inside or _can_be_inlined(self._sources[name].pick(self._values))
        ]

    def doubt(self, held: Iterable[torch.Tensor], library: Library) -> str | None:
        """Why the code may give other results than the program. `held` are its own constants."""
        program = self._program
        digest = self._interface.compiled_values
        if self._build.holds_program:
            return None
        if digest is not None and digest == digest_of(baked_weights(self._build, program.model)):
            return None
        for given in program.user_inputs:
            number = given.description
            if not isinstance(number, SymInt | SymFloat) or number.as_expr is None:
                continue
            if symbols_in(program.sizes[number.as_expr.expr_str]):
                return f"the code has a fixed value for the input {given.label}, which may vary"
        constants = {
            given.label: given.arg.get("as_float", given.arg.get("as_int"))
            for given in program.user_inputs
            if given.kind == "constant_input"
        }
        if (label := number_not_in(library, constants)) is not None:
            return f"the code may have another value for the input {label} than the program"
        # The compiler takes a tensor of one element for a constant, even if the program changes it.
        stuck = [
            c.fqn for c in self._code.constants if c.use == "only writes" and set(c.sizes) <= {1}
        ]
        if stuck := stuck or [name for name in self._baked if name in program.written]:
            return f"the code may not read the state {quote(stuck[0])} that the program has"
        literals = literals_in(library.sources()) if self._baked else set()
        unproven = {name: source.pick(self._values) for name, source in self._baked.items()}
        for name, tensor in list(unproven.items()):
            if _can_be_inlined(tensor) and literals.issuperset(tensor.flatten().tolist()):
                del unproven[name]
        if not unproven:
            return None
        for constant in held:
            unproven = {name: t for name, t in unproven.items() if not has_values(t, constant)}
        if unproven:
            return (
                f"the code may have other values for {quote(list(unproven), 300)} than the program"
            )
        return None


def _can_be_inlined(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 or (tensor.dim() == 1 and tensor.numel() <= _MOST_INLINED)
