"""The one validator, for saving, loading and `verify`. docs/security.md lists its rules."""

from pt2kit.checks.program import Checked, check_model

__all__ = ["Checked", "check_model"]
