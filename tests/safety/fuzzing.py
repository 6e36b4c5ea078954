"""The modules of the fuzz folder, which is no package."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, folder := str(Path(__file__).parents[2] / "fuzz"))
try:
    mutate, targets, seeds = map(importlib.import_module, ("mutate", "targets", "seeds"))
finally:
    sys.path.remove(folder)
