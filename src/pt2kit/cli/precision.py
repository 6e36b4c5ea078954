"""The options and the report of a smaller precision, for ``convert`` and ``export``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli.terminal import say
from pt2kit.tools.display import bytes_text

if TYPE_CHECKING:
    from pt2kit.tools.precision.shrinking import PrecisionReport


def precision_options(command: Callable[..., Any]) -> Callable[..., Any]:
    precision = click.option(
        "--precision",
        type=click.Choice(["bfloat16", "int8", "int8-dynamic", "int4"]),
        help="Store the layers' weights so. The result is run, to measure its error.",
    )
    keep = click.option(
        "--keep",
        metavar="LAYER",
        multiple=True,
        help="A layer or weight that keeps its precision, or a glob pattern. May be repeated.",
    )
    max_error = click.option(
        "--max-error",
        type=click.FloatRange(0),
        metavar="E",
        help="The relative error of an output to accept. By default it suits the precision.",
    )
    return precision(keep(max_error(command)))


def say_report(report: PrecisionReport | None, *, err: bool) -> None:
    if report is None:
        return
    counts = Counter(report.weights.values()).most_common()
    say("Weights: ", ", ".join(f"{count:,} in {coding}" for coding, count in counts), err=err)
    if report.error is not None:
        say(f"Relative error: up to {report.error:.2g}, in {report.output}", err=err)
    before = report.bytes_before
    after = report.bytes_after
    say(f"Size: {bytes_text(before)} to {bytes_text(after)} ({after / before:.0%})", err=err)
