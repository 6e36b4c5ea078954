"""``pt2kit record``, ``check`` and ``compare``, which run models and so need torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import TYPE_CHECKING, Any

import click

from pt2kit.cli import options, running
from pt2kit.cli.failures import FINDINGS
from pt2kit.cli.terminal import Cell, Styled, progress_bar, say, say_json, say_table
from pt2kit.limits import Limits
from pt2kit.tools.display import counted

if TYPE_CHECKING:
    from pt2kit.container import File
    from pt2kit.replay.checking import CheckReport, OutputCheck
    from pt2kit.replay.comparing import Comparison, Divergence, NodeInfo

_MOST_ROWS = 12
#: What may as well be one number with a decimal comma. ``0,0`` and ``0,1e-5`` are plainly two.
_DECIMAL_COMMA = re.compile(r"(?!0,0$|0,[1-9][eE])\d+,\d+(?:[eE][-+]?\d+)?")


def _to_tolerances(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    for bounds in (item.rpartition("=")[2].strip() for item in given):
        if _DECIMAL_COMMA.fullmatch(bounds):
            rtol, atol = map(float, bounds.split(","))
            raise click.BadParameter(
                f"{bounds} is ambiguous. Write {bounds.replace(',', '.')} for one number, "
                f"or {rtol},{atol} for RTOL,ATOL."
            )
    try:
        found = {
            dtype: tuple(map(float, bounds.split(",")))
            for dtype, _, bounds in (item.rpartition("=") for item in given)
        }
    except ValueError:
        raise click.BadParameter(
            "Give RTOL or RTOL,ATOL, such as 1e-3 or float16=0.02,0.01."
        ) from None
    if "" in found and given[1:]:
        raise click.BadParameter("Give one tolerance, or several as DTYPE=RTOL.")
    if len(found) < len(given):
        raise click.BadParameter("Give each dtype only once.")
    return found.get("", found)


def _to_pair(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    if given[2:]:
        raise click.BadParameter("Give it once for both sides, or twice for A and then B.")
    return given if given[1:] else given[0] if given else None


_tolerances = click.option(
    "--tolerance",
    "tolerances",
    metavar="[DTYPE=]RTOL[,ATOL]",
    multiple=True,
    callback=_to_tolerances,
    help="How far floating-point outputs may be off. With DTYPE= it may be repeated.",
)
_in_full = click.option("-a", "--all", "in_full", is_flag=True, help="Cut no list short.")


@click.command()
@click.argument("file", type=options.PATH)
@running.inputs
@click.option("--samples", is_flag=True, help="Add the sample inputs.")
@click.option(
    "--from",
    "origin",
    metavar="ARCHIVE",
    type=options.PATH,
    help="Add another archive's examples, with the answers that it has.",
)
@click.option("--replace", is_flag=True, help="Drop the examples that are there.")
@options.in_place
@running.runtime
@running.device
@running.ignore_machine
@running.imports
@options.model
@options.trust
@options.limits
def record(
    file: str,
    inputs: tuple[str, ...],
    samples: bool,
    origin: str | None,
    replace: bool,
    output: str | None,
    imports: tuple[str, ...],
    limits: Limits,
    **settings: Any,
) -> None:
    """Record calls and their answers in an archive, for `pt2kit check` to replay.

    With -i it adds one call. Otherwise it records the answers of the examples that are there
    again, and gives a model that has none its sample inputs.
    """
    if bool(inputs) + samples + (origin is not None) > 1:
        raise click.UsageError("Give only one of --input, --samples and --from.")
    src = options.source(file)
    dst = options.destination(output or file)
    with running.torch_with(imports), progress_bar("Recording", is_bytes=False) as progress:
        from pt2kit.replay.recording import record_archive

        examples = _maker(inputs, dst, limits) or samples or None
        examples = examples if origin is None else options.source(origin)
        settings |= {"is_replacing": replace, "limits": limits, "progress": progress}
        counts = record_archive(src, dst, examples, **settings)
    if (output or file) != options.STANDARD:
        listed = (f"{counted(count, 'example')} of {name}" for name, count in counts.items())
        say(f"{output or file}: has {', '.join(listed)}")


def _maker(inputs: tuple[str, ...], output: File | None, limits: Limits) -> Any:
    from pt2kit.cli.one_call import example_of

    given = running.read_inputs(inputs, output, limits)
    return (lambda loading, model: [example_of(loading, model, given)]) if inputs else None


@click.command()
@click.argument("file", type=options.PATH)
@running.runtime
@running.device
@_tolerances
@running.ignore_machine
@running.imports
@options.model
@options.pin
@options.trust
@_in_full
@options.as_json
@options.limits
def check(
    file: str, imports: tuple[str, ...], in_full: bool, as_json: bool, **settings: Any
) -> int:
    """Replay the recorded examples. Exits with 1 if an answer differs, or none is recorded."""
    with running.torch_with(imports), progress_bar("Checking", is_bytes=False) as progress:
        from pt2kit.api import answers

        settings = options.with_signature(settings)
        report = answers.check(options.source(file), progress=progress, **settings)
    if as_json:
        say_json(report)
    else:
        _say_check(report, in_full)
    return 0 if report.ok else FINDINGS


def _say_check(report: CheckReport, in_full: bool) -> None:
    say(f"{report.file}: ", Styled("ok", "green") if report.ok else Styled("failed", "red"))
    _say_problems(report.problems)
    _say_outputs(report.outputs + report.state, in_full)
    for recorded in report.recorded_with:
        now = report.checked_with
        changes = [
            f"{key} {text} (now {now[key]})" if key in now else f"{key} {text}"
            for key, text in recorded.items()
            if now.get(key) != text
        ]
        if changes:
            say(Styled("  recorded with: ", "dim"), ", ".join(changes))
    _say_notes(report.notes)


def _say_problems(problems: Sequence[str]) -> None:
    for problem in problems:
        say(Styled("  problem: ", "red"), problem)


def _say_outputs(outputs: Sequence[OutputCheck], in_full: bool) -> None:
    worst = sorted(outputs, key=lambda output: (output.ok, -output.error))[:_MOST_ROWS]
    shown = outputs if in_full or len(outputs) <= _MOST_ROWS else worst
    say_table(map(_output_row, shown), indent="  ")
    _say_rest(len(outputs) - len(shown))


def _output_row(output: OutputCheck) -> list[Cell]:
    if output.index is not None:
        found = (
            f"off by {output.error:.3g} at {list(output.index)}: "
            f"{output.actual}, not {output.expected}"
        )
        if output.ok:
            found += f" (relative error {output.relative:.2g})"
        else:
            found += f" ({output.beyond:,} of {output.elements:,} beyond tolerance)"
    else:
        found = "equal" if output.ok else f"{output.actual}, not {output.expected}"
    mark = Styled("ok", "green") if output.ok else Styled("differs", "red")
    return [
        mark,
        f"{output.model} #{output.example}",
        output.name,
        Styled(output.type, "cyan"),
        found,
    ]


def _say_rest(count: int) -> None:
    if count:
        say(Styled(f"  and {count:,} more (--all lists them)", "dim"))


def _say_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(Styled("  note: ", "yellow"), note)


@click.command()
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH, required=False)
@running.inputs
@options.output("Also write the graph page of A, coloured by error.")
@click.option(
    "--runtime",
    type=running.RUNTIME,
    multiple=True,
    default=["python"],
    callback=_to_pair,
    help="As for run. Given twice, it is that of A and then of B.",
)
@click.option(
    "--device", metavar="DEVICE", multiple=True, callback=_to_pair, help="Where to run, likewise."
)
@click.option(
    "-m", "--model", metavar="NAME", multiple=True, callback=_to_pair, help="Which model, likewise."
)
@_tolerances
@running.ignore_machine
@running.imports
@options.trust
@_in_full
@options.as_json
@options.limits
def compare(
    a: str,
    b: str | None,
    inputs: tuple[str, ...],
    output: str | None,
    tolerances: Any,
    imports: tuple[str, ...],
    in_full: bool,
    as_json: bool,
    limits: Limits,
    **settings: Any,
) -> int:
    """Run A and B, or A twice, on the same inputs and name the first place where they diverge.

    Without -i it uses the recorded examples, or else the sample inputs. Exits with 1 if the
    outputs or the state differ, or one side lacks a model.
    """
    if output is not None and not output.lower().endswith((".html", ".htm")):
        raise click.UsageError(f"{output!r} must end in .html.")
    with running.torch_with(imports), progress_bar("Comparing", is_bytes=False) as progress:
        from pt2kit.replay.comparing import compare_files
        from pt2kit.replay.distance import Tolerances

        first = options.source(a)
        second = None if b is None else options.source(b)
        examples = _maker(inputs, output, limits)
        settings |= {"tolerances": Tolerances(tolerances), "limits": limits, "progress": progress}
        found = compare_files(first, second, examples, page=output, **settings)
    if as_json:
        say_json(found)
    else:
        _say_comparison(found, in_full)
    return 0 if found.ok else FINDINGS


def _say_comparison(found: Comparison, in_full: bool) -> None:
    verdict = Styled("the outputs agree", "green") if found.ok else Styled("they differ", "red")
    say(f"{found.a} and {found.b}: ", verdict)
    _say_problems(found.problems)
    _say_outputs(found.outputs + found.state, in_full)
    _say_notes(found.notes)
    for side, node in (("A", found.nan_in_a), ("B", found.nan_in_b)):
        if node is not None:
            _say_node(f"The first NaN of {side}", node, [])
    if (first := found.first) is None:
        return
    rows = []
    if first.only_in:
        rows.append(["only in", first.only_in.upper()])
    if (other := first.other) is not None:
        if (first.node, first.operator) != (other.node, other.operator):
            rows.append(["node in B", f"{other.node} ({other.operator})"])
        if other.source not in ("", first.source):
            rows.append(["source in B", other.source])
    if first.weights:
        rows.append(["weights", f"{', '.join(first.weights)} changed"])
    heading = "Within the tolerance, they diverge most" if found.ok else "They first diverge"
    rows += [["adds", f"{first.added:.1e}"]]
    _say_node(f"{heading} in {found.model} #{found.example}", first, rows)
    if in_full or not found.ok:
        _say_layers(found, first, in_full)


def _say_node(heading: str, node: NodeInfo, more: list[list[str]]) -> None:
    say()
    say(Styled(heading, "bold"))
    rows = [
        ["module", node.module or "the model itself"],
        ["node", f"{node.node} ({node.operator})"],
    ]
    if node.source:
        rows.append(["source", node.source])
    rows += more
    say_table(([Styled(label, "dim"), text] for label, text in rows), indent="  ")


def _say_layers(found: Comparison, first: Divergence, in_full: bool) -> None:
    layers = found.layers
    ranked = found.ranked
    if not in_full:
        # Evenly spaced, from the first place to the end.
        before = dropwhile(lambda x: x.module != first.module or x.added < first.added, layers)
        count = min(_MOST_ROWS, len(rest := tuple(before) or layers))
        layers = tuple(rest[n * (len(rest) - 1) // max(count - 1, 1)] for n in range(count))
    _say_table("The relative error, layer by layer, at the node of each that adds most", layers)
    _say_rest(len(found.layers) - len(layers))
    if ranked[1:]:
        shown = ranked if in_full else ranked[:_MOST_ROWS]
        _say_table("The layers by the error that each adds", shown)
        _say_rest(len(ranked) - len(shown))


def _say_table(heading: str, layers: Sequence[Divergence]) -> None:
    say()
    say(Styled(heading, "bold"))
    rows: list[list[Cell]] = [
        [Styled(name, "dim") for name in ("error", "added", "module", "node")]
    ]
    for layer in layers:
        numbers = (f"{number:.1e}" if number else "0" for number in (layer.error, layer.added))
        rows.append([*numbers, layer.module, layer.node])
    say_table(rows, indent="  ")
