"""How far an archive in a smaller precision is from its original, and which layers are to blame."""

from __future__ import annotations

import math
import tempfile
import warnings

from pt2kit.archive.examples import counts_by_model
from pt2kit.archive.reader import Reader
from pt2kit.errors import MismatchError, Pt2Error, Pt2Warning, Remedy, quote
from pt2kit.objects.loading import REPLAY_MMAP, Loading, LoadOptions
from pt2kit.plans.unused_nodes import without_unused_nodes
from pt2kit.replay.checking import check_archive, error_of
from pt2kit.replay.comparing import compare_sides
from pt2kit.replay.distance import Tolerances
from pt2kit.replay.recording import sample_recordings
from pt2kit.replay.sides import Side
from pt2kit.schema.examples import with_tolerances
from pt2kit.tools.precision.shrinking import Measured
from pt2kit.tools.rewrite.contents import Contents, write_contents


def measure(reader: Reader, contents: Contents, max_error: float) -> Measured | None:
    """Replay the examples on `contents`, and the sample inputs of each model that has none."""
    options = LoadOptions(map_location="cpu", mmap=REPLAY_MMAP)
    original = Loading(reader, options)
    recorded = counts_by_model(contents.recordings)
    with tempfile.TemporaryFile() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Pt2Warning)  # The real archive gives those that matter.
        try:
            samples = sample_recordings(
                original, [n for n in contents.programs if n not in recorded]
            )
            recordings = [with_tolerances(one, []) for one in (*contents.recordings, *samples)]
            if not recordings:
                return None
            write_contents(Contents(contents.programs, recordings=recordings), file)
            file.flush()
            file.raw.name = "The result"  # type: ignore[attr-defined]
            result = Loading(Reader(file, reader.limits, reader.trust), options)
            with result.reader:
                return _measured(original, result, max_error)
        except MismatchError:
            raise
        except Pt2Error as error:
            if math.isinf(max_error):
                return None
            problem = f"{error.problem} So the error of the result cannot be measured."
            unmeasured = Remedy(
                "{} Or pass {max_error} to do without.", error.remedy, max_error=math.inf
            )
            raise type(error)(problem, unmeasured) from error


def _measured(original: Loading, result: Loading, max_error: float) -> Measured:
    report = check_archive(result, None, "python", Tolerances())
    if report.problems:
        raise Pt2Error(" ".join(report.problems))
    worst = max(report.outputs or report.state, key=error_of)
    error = error_of(worst)
    output = f"{worst.name} of example {worst.example} of {quote(worst.model)}"
    if error <= max_error:
        in_order = sorted(report.outputs + report.state, key=error_of)
        return Measured(error, output, {(c.model, c.example): error_of(c) for c in in_order})
    problem = (
        f"{original.reader.label}: the result is far off, so nothing is written. Its {output} has "
        f"a relative error of {error:.3g}, where {max_error:g} is allowed."
    )
    sides = (
        Side(original.with_new_memory(), worst.model, "python"),
        Side(result.with_new_memory(), worst.model, "python"),
    )
    comparison = compare_sides(sides)
    if max(map(error_of, comparison.outputs + comparison.state)) <= min(max_error, error / 2):
        raise MismatchError(
            f"{problem} But the original does not give its recorded answers either.",
            "Record them again with pt2kit record.",
        )
    costs: dict[str, float] = {}
    # Export keeps layers whose results nothing uses, such as BERT's pooler.
    needed = without_unused_nodes(result.reader.program(worst.model, samples=False))
    live = {node.name for graph in needed.graphs() for node in graph.nodes}
    ranked = [layer for layer in comparison.ranked if (layer.other or layer).node in live]
    changed = [layer for layer in ranked if layer.weights]
    # A weight that was only cast does not count as changed.
    for layer in changed or [layer for layer in ranked if layer.module]:
        costs.setdefault(layer.module or layer.weights[0], layer.added)
    names = list(costs)[:3]
    listed = ", ".join(f"{quote(name)} ({costs[name]:.2g})" for name in names)
    accepted = math.inf if math.isinf(error) else float(f"{error * 1.06:.2g}")
    raise MismatchError(
        f"{problem} The layers that add most are {listed or 'not known'}.",
        Remedy(
            "Pass {keep} to leave them as they are, or {max_error} to accept it.",
            keep=names or None,
            max_error=accepted,
        ),
    )
