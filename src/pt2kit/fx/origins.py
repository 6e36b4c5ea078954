"""Which save each loaded program came from, so that saving it again claims no more than that."""

from __future__ import annotations

import weakref
from typing import Final

from torch.export import ExportedProgram

from pt2kit.schema.model import Save

#: Loaded programs have separate state where their archive did not say whether they share it.
SAVES: Final = weakref.WeakKeyDictionary[ExportedProgram, Save | None]()
