"""Where each operator outside torch came from, as a program's notes record it."""

from __future__ import annotations

from typing import Final

import msgspec

from pt2kit.errors import quote
from pt2kit.schema import json_io
from pt2kit.schema.model import Model

#: The key in `ProgramNotes.values`, where any pt2kit keeps what it does not know.
OPERATOR_ORIGINS: Final = "operator_origins"
#: The namespaces that torch defines in Python. Their origin is not recorded.
IN_TORCHS_PYTHON: Final = ("export", "prims", "quantized_decomposed")


class OperatorOrigin(msgspec.Struct, frozen=True, array_like=True):
    """What the saving process could tell of one operator. What it could not is empty."""

    target: str
    #: Whether its schema and its kernel were both registered in C++.
    is_native: bool
    #: The one that registered it, its library or its fake.
    module: str
    distribution: str
    version: str
    #: Each by its path below the folder of its package, or else by its file name.
    libraries: list[str]

    def __str__(self) -> str:
        parts = [f"the library {quote(name)}" for name in self.libraries]
        if self.module:
            parts.append(f"the module {quote(self.module)}")
        if self.distribution:
            parts.append(f"the distribution {quote(f'{self.distribution} {self.version}')}")
        language = "C++" if self.is_native else "Python"
        return ", ".join(parts) or f"{language} code of the program that saved it"


def origins_of(model: Model) -> dict[str, OperatorOrigin]:
    """Return the recorded origins by target. torch's own saves record none."""
    notes = model.program.notes
    if notes is None or OPERATOR_ORIGINS not in notes.values:
        return {}
    origins = json_io.convert(notes.values[OPERATOR_ORIGINS], list[OperatorOrigin], model.where)
    return {origin.target: origin for origin in origins}
