"""Changes to JSON that keep it JSON. Most changes to its bytes would stop at the tokenizer."""

from __future__ import annotations

import copy
import json
import random
from typing import Any

_ODD: tuple[Any, ...] = (None, True, -1, 0, 1, 2, 5, 7, 8, 2**64, 0.5, "", "x", "[]", [], {}, [[]])


def places(document: Any) -> list[tuple[Any, Any]]:
    """Every list or object in `document`, once with each of its indices or keys."""
    found: list[tuple[Any, Any]] = []
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, (dict, list)):
            for key in value if isinstance(value, dict) else range(len(value)):
                found.append((value, key))
                pending.append(value[key])
    return found


def mutate_json(text: bytes | str, rng: random.Random) -> str | None:
    """None if `text` is not JSON with something inside it."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not (spots := places(document)):
        return None
    (holder, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
    value, move = holder[key], rng.randrange(6)
    if isinstance(value, str) and (inner := mutate_json(value, rng)) and move:
        holder[key] = inner
    elif move == 0:
        del holder[key]
    elif move == 1:
        holder[key] = copy.deepcopy(rng.choice(_ODD))
    elif move == 2 and isinstance(holder, list):
        holder.append(copy.deepcopy(value))
    elif move == 2:
        holder[str(other_key)] = holder.pop(key)
    elif move == 3:
        holder[key] = copy.deepcopy(other[other_key])
    else:
        # A value from a like place passes the typed decoder, and so reaches the checks.
        alike = [place[name] for place, name in spots if name == key]
        holder[key] = copy.deepcopy(rng.choice(alike))
    return json.dumps(document, separators=(",", ":"))
