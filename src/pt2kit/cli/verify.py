"""``pt2kit verify`` and ``pt2kit diff``, whose exit status is an answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options
from pt2kit.cli.failures import ERROR, FINDINGS, report_error, spell, text_of_error
from pt2kit.cli.inspect import say_verified_build
from pt2kit.cli.terminal import Styled, progress_bar, say, say_json
from pt2kit.errors import Pt2Error
from pt2kit.limits import Limits, Trust
from pt2kit.tools.display import counted

if TYPE_CHECKING:
    from pt2kit.tools.diff.difference import Difference
    from pt2kit.tools.verify.findings import Report

_MOST_OF_A_KIND = 20


@click.command()
@click.argument("files", metavar="FILE...", type=options.PATH, nargs=-1, required=True)
@click.option(
    "--strict",
    is_flag=True,
    help="Also fail for a warning, or if loading needs more than torch: custom operators, "
    "classes, native code or pt2kit. --trust allows these by name.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print only the files that fail.")
@options.pin
@options.trust
@options.as_json
@options.limits
def verify(
    files: tuple[str, ...],
    strict: bool,
    quiet: bool,
    trust: bool | set[str],
    as_json: bool,
    limits: Limits,
    **settings: Any,
) -> int:
    """Check that archives are intact and safe to load. Exits with 1 if any is not.

    `pt2kit.verify` has the rules, and `pt2kit.Finding` the kinds of finding.
    """
    from pt2kit.container.pinning import pin_of
    from pt2kit.tools.verify.findings import Verification

    settings = options.with_signature(settings)
    status, reports = 0, list[object]()
    for file in files:
        try:
            with progress_bar("Verifying") as progress:
                verification = Verification(options.source(file), Trust(trust), spell)
                report = verification.run(
                    strict, limits, progress, pin_of(**settings, progress=progress)
                )
        except Pt2Error as error:
            report_error(error)
            reports.append({"file": file, "ok": False, "error": text_of_error(error)})
            status = ERROR
            continue
        reports.append(report)
        status = max(status, 0 if report.ok else FINDINGS)
        if not as_json and not (quiet and report.ok):
            _say_report(report)
    if as_json:
        say_json(reports)
    return status


def _say_report(report: Report) -> None:
    failed = Styled(counted(len(report.findings), "finding"), "red")
    say(f"{report.file}: ", Styled("ok", "green") if report.ok else failed)
    for finding in report.findings:
        say(Styled(f"  {finding.kind}: ", "red"), finding.message)
    for warning in report.warnings:
        say(Styled("  warning: ", "yellow"), warning)
    for need in report.requirements:
        details = Styled(f" ({need.place}){need.origin and f': {need.origin}'}", "dim")
        say(Styled(f"  needs {need.kind}: ", "dim"), need.name, details)
    for build in report.builds:
        say_verified_build(build)


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@options.model
@click.option("--no-weights", is_flag=True, help="Compare the weights' shapes, not their values.")
@click.option("-a", "--all", "in_full", is_flag=True, help="List every difference, however many.")
@options.as_json
@options.limits
def diff(
    a: str,
    b: str,
    model: str | None,
    no_weights: bool,
    in_full: bool,
    as_json: bool,
    limits: Limits,
) -> int:
    """Say what changed from A to B. Exits with 1 if anything did.

    For a weight it gives the number of elements that changed, and the largest change. `pt2kit.diff`
    says what counts.
    """
    from pt2kit.tools.diff import archives as tool

    with progress_bar("Comparing") as progress:
        files = options.source(a), options.source(b)
        found = tool.diff(
            *files, model=model, weights=not no_weights, limits=limits, progress=progress
        )
    if as_json:
        say_json({"same": not found, "differences": found})
        return FINDINGS if found else 0
    groups: dict[tuple[str | None, str], list[Difference]] = {}
    for difference in found:
        groups.setdefault((difference.model, difference.kind), []).append(difference)
    for (name, kind), group in groups.items():
        say(Styled(kind, "bold"), "" if name is None or kind == "program" else f" of {name}")
        shown = group if in_full else group[:_MOST_OF_A_KIND]
        for difference in shown:
            _say_difference(difference)
        if len(shown) < len(group):
            say(Styled(f"  and {len(group) - len(shown):,} more (--all lists them)", "dim"))
    say(counted(len(found), "difference") if found else "no differences")
    return FINDINGS if found else 0


def _say_difference(difference: Difference) -> None:
    place, before, after = difference.place, difference.before, difference.after
    if before is None:
        say(Styled(f"  + {place}: {after}", "green"))
    elif after is None:
        say(Styled(f"  - {place}: {before}", "red"))
    elif before != after:
        say(f"  ~ {place}: ", Styled(before, "red"), " -> ", Styled(after, "green"))
    if (found := difference.deviation) is not None:
        say(
            f"  ~ {place}: {found.changed:,} of {counted(found.elements, 'element')} changed, "
            f"by at most {found.largest:.3g} at {list(found.index)}: ",
            *(Styled(found.before, "red"), " -> ", Styled(found.after, "green")),
        )
