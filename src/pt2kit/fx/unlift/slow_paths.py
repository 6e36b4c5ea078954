"""Says why ``module()`` leaves some or all of its work to torch."""

from __future__ import annotations

import logging


class LeftToTorch(Exception):
    """Hands work to torch, which would do more here, or warn, or raise. The text says why."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise LeftToTorch(otherwise)


def log_slow_path(work: str, reason: object) -> None:
    logging.getLogger("pt2kit").info("module() lets torch %s, which is slower: %s.", work, reason)
