"""All that a program needs trust for in this process, with what only torch can tell."""

from __future__ import annotations

from contextlib import suppress

from pt2kit.checks.allowed_operators import trust_name
from pt2kit.checks.allowed_values import NOT_DATA
from pt2kit.checks.program import SAMPLES, Checked
from pt2kit.errors import NotRegisteredError
from pt2kit.limits import TRUST_ALL, Needs
from pt2kit.objects.classes import needs_trust
from pt2kit.objects.operators import find_operator, reason_for_trust
from pt2kit.syntax.pickle_calls import TORCHBIND


def trust_needs(checked: Checked) -> Needs:
    """Sample inputs never block a load, so what only they need is left out."""
    usage, where = checked.usage, checked.model.where
    needs = {name: need for name, need in usage.trust.items() if not need[1].endswith(SAMPLES)}
    for name, place in usage.classes.items():
        if place != SAMPLES and not name.startswith(TORCHBIND) and needs_trust(name):
            needs.setdefault(name, (NOT_DATA, f"{where}: {place}"))
    for target, place in usage.targets.items():
        with suppress(NotRegisteredError):
            if reason := reason_for_trust(target, find_operator(target, TRUST_ALL, where)):
                needs.setdefault(trust_name(target), (reason, f"{where}: {place}"))
    return needs
