"""A float checkpoint in the precision of the archive that it is put into."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from pt2kit.archive.sharing import Programs
from pt2kit.errors import Pt2Error, quote
from pt2kit.schema.values import Tensor
from pt2kit.tools.listing.literals import value_text
from pt2kit.tools.precision.codes import Encoder
from pt2kit.tools.precision.record import FLOATS, StoredWeight, read_record


def stored_weights(programs: Programs) -> dict[str, StoredWeight]:
    records = filter(None, (read_record(checked.model) for checked in programs.values()))
    return {name: stored for record in records for name, stored in record.weights.items()}


def encoded_like(
    stored: Mapping[str, StoredWeight],
    checkpoint: dict[str, Tensor],
    targets: dict[str, str],
    stack: ExitStack,
    label: str,
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the checkpoint and its targets, with codes and scales for each stored weight."""
    chosen = {name: target for name, target in targets.items() if target in stored}
    if not chosen:
        return checkpoint, targets
    encoder = Encoder(stack)
    tensors = {name: tensor for name, tensor in checkpoint.items() if name not in chosen}
    targets = {name: target for name, target in targets.items() if name not in chosen}
    for name, target in chosen.items():
        weight = stored[target]
        given = checkpoint[name]
        if given.dtype.name not in FLOATS or given.sizes != weight.sizes:
            raise Pt2Error(
                f"{label}: {quote(target)} is quantised from {weight.dtype}{list(weight.sizes)}, "
                f"and the checkpoint has {value_text(given)}.",
                "Convert the checkpoint, or export the model again.",
            )
        tensors |= zip(weight.names(name), encoder.parts(name, given, weight), strict=True)
        targets |= zip(weight.names(name), weight.names(target), strict=True)
    return tensors, targets
