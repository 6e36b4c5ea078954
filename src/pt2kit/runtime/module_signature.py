"""How a module is called: its parameters, the checks on them, and the form of its results."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pt2kit.checks import Checked
from pt2kit.limits import Trust
from pt2kit.objects.decode.containers import decode_tree
from pt2kit.objects.decode.values import decoder_without_data
from pt2kit.objects.devices import Placement
from pt2kit.objects.preconditions import preconditions_of
from pt2kit.runtime.inputs import InputChecker
from pt2kit.schema.model import Model
from pt2kit.syntax.escaping import is_variable

if TYPE_CHECKING:
    from pt2kit.archive.builds.generated_cpp import CompiledInput
    from pt2kit.runtime.rank_guard import Guard


def without_values(checked: Checked) -> Checked:
    """The program alone, since the records of its weights would keep the archive's file open."""
    model = checked.model
    bare = Model(model.name, model.program, where=model.where, writes=model.writes)
    return replace(checked, model=bare)


class ModuleSignature:
    """A module's checks and trees.

    `checked` has no weights. `compiled` says how a compiler has narrowed each tensor's sizes.
    """

    def __init__(
        self, checked: Checked, trust: Trust, compiled: Sequence[CompiledInput] = ()
    ) -> None:
        self.checked = checked
        self._trust = trust
        self._compiled = compiled
        decoder = decoder_without_data(Placement(), trust, checked.limits)
        self.guard: Guard | None = None
        if preconditions := preconditions_of(checked):
            from pt2kit.runtime import rank_guard

            self.guard = rank_guard.Guard(preconditions)
        self.check = InputChecker(checked, decoder, compiled)
        self.out_spec = decode_tree(checked.call.outputs, decoder, checked.model)

    def for_inspection(self) -> inspect.Signature:
        """The signature of ``forward``. A keyword that is no identifier goes to ``**``."""
        names = self.check.names
        parameter = inspect.Parameter
        count = next((at for at, name in enumerate(names) if not is_variable(name)), len(names))
        unused = "_" * max(map(len, names), default=0)
        parameters = [parameter(f"self{unused}", parameter.POSITIONAL_ONLY)]
        for place, name in enumerate(names[:count]):
            is_keyword = place >= self.check.positional_count
            kind = parameter.KEYWORD_ONLY if is_keyword else parameter.POSITIONAL_OR_KEYWORD
            parameters.append(parameter(name, kind))
        if count < len(names):
            rest = f"kwargs{unused}" if "kwargs" in names else "kwargs"
            parameters.append(parameter(rest, parameter.VAR_KEYWORD))
        return inspect.Signature(parameters)

    def __deepcopy__(self, memo: Any) -> ModuleSignature:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleSignature, (self.checked, self._trust, self._compiled)
