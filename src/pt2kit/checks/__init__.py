"""The one validator, for saving, loading and `verify`. docs/security.md lists its rules."""

from pt2kit.checks.program import Checked, check_model
from pt2kit.checks.signature import Input, Output

__all__ = ["Checked", "Input", "Output", "check_model"]
