"""``pt2kit inspect``, and what it prints for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from pt2kit.cli import options
from pt2kit.cli.terminal import Cell, Styled, say, say_json, say_table
from pt2kit.limits import TRUST_ALL, Limits
from pt2kit.tools.display import bytes_text, counted, range_text, shortened

if TYPE_CHECKING:
    from pt2kit.tools.inspect.overview import Overview
    from pt2kit.tools.inspect.summary import BuildInfo, ProgramInfo, ValueInfo


@click.command()
@click.argument("file", type=options.PATH)
@options.model
@click.option("--operators", "--ops", is_flag=True, help="List the operators, most used first.")
@click.option("--weights", is_flag=True, help="List the parameters, buffers and constants.")
@click.option("--members", is_flag=True, help="List the files in the archive.")
@click.option("--code", is_flag=True, help="Print the graph as readable code.")
@click.option("--canonical", is_flag=True, help="Print the text that the fingerprint hashes.")
@click.option("-a", "--all", "in_full", is_flag=True, help="Cut no list short in the summary.")
@options.as_json
@options.limits
def inspect(
    file: str, model: str | None, in_full: bool, as_json: bool, limits: Limits, **listings: bool
) -> None:
    """Say what an archive holds and needs. No weights are read."""
    from pt2kit.archive.reader import Reader
    from pt2kit.tools.inspect.overview import members_of, overview_of

    wanted = [name for name, is_wanted in listings.items() if is_wanted]
    with Reader(options.source(file), limits, TRUST_ALL) as reader:
        if wanted == ["members"] and not as_json:
            say_members(members_of(reader))  # Even if a program cannot be read.
            return
        found = overview_of(reader, model, code=listings["code"], canonical=listings["canonical"])
    if as_json:
        say_json(found)
    elif wanted:
        say_listings(found, wanted)
    else:
        say_summary(found, in_full)


Row = Sequence[Cell]
_MOST_ROWS = 6
_WIDEST_GUARD = 84


def say_summary(found: Overview, in_full: bool) -> None:
    def say_groups(groups: Mapping[str, Sequence[Row]]) -> None:
        table: list[Row] = []
        for label, rows in groups.items():
            if not in_full and len(rows) > _MOST_ROWS:
                more = f"and {len(rows) - _MOST_ROWS + 1} more (--all lists them)"
                rows = [*rows[: _MOST_ROWS - 1], [Styled(more, "dim")]]
            table += [[Styled("" if n else label, "dim"), *row] for n, row in enumerate(rows)]
        say_table(table, indent="  ")

    parts = [counted(len(found.programs), "program")]
    parts += [counted(len(found.builds), "compiled build")] * bool(found.builds)
    parts += [f"{bytes_text(found.shared_bytes)} saved by sharing weights"] * bool(
        found.shared_bytes
    )
    say(Styled(found.file, "bold"), f"  {', '.join([bytes_text(found.bytes), *parts])}")
    for program in found.programs:
        _say_heading("Program", program.name)
        say_groups(_program_rows(program, in_full))
    for build in found.builds:
        _say_heading("Compiled build", build.name)
        is_alone = all(program.name != build.name for program in found.programs)
        inputs = build.inputs if is_alone and build.inputs else ()
        say_groups({"inputs": list(map(_value_row, inputs)), **_build_rows(build)})
    if found.state:
        _say_heading("State", bytes_text(sum(one.bytes for one in found.state)))
        by_models: dict[str, list[Row]] = {}
        for one in found.state:
            label = f"{'shared by' if one.models[1:] else 'of'} {', '.join(one.models)}"
            row = [
                ", ".join(one.names),
                bytes_text(one.bytes),
                f"written by {', '.join(one.writers)}",
            ]
            by_models.setdefault(label, []).append(row)
        say_groups(by_models)
    if found.extra_files:
        say()
        extras = found.extra_files
        say_groups({"extra files": [[e.name, f"{bytes_text(e.bytes)} {e.type}"] for e in extras]})


def _say_heading(kind: str, name: str) -> None:
    say()
    say(f"{kind} ", Styled(name, "bold"))


def _program_rows(program: ProgramInfo, in_full: bool) -> dict[str, list[Row]]:
    version = program.torch_version
    exporter = f", exported by torch {version}" if version and version[0].isdigit() else ""
    guards = (text if in_full else shortened(text, _WIDEST_GUARD) for text in program.guards)
    nodes = counted(sum(program.operators.values()), "node")
    return {
        "format": [[f"torch {program.format} (schema {program.schema}){exporter}"]],
        "inputs": list(map(_value_row, program.inputs)),
        "outputs": list(map(_value_row, program.outputs)),
        "updates": [[name] for name in program.mutates],
        "ranges": [[r.name, range_text(r.min, r.max)] for r in program.ranges],
        "guards": [[text] for text in guards],
        "weights": [[text] for text in _weight_lines(program)],
        "graph": [[f"{nodes}, {counted(len(program.operators), 'operator')}"]],
        "needs": list(_need_rows(program)),
        "fingerprint": [[program.fingerprint]],
    }


def _value_row(value: ValueInfo) -> Row:
    device = "" if value.device in (None, "cpu") else f" on {value.device}"
    return value.name, Styled(value.type + device, "cyan")


def _weight_lines(program: ProgramInfo) -> Iterator[str]:
    if not program.weights:
        yield "none"
        return
    stored = bytes_text(program.weight_bytes)
    yield f"{counted(program.parameter_count, 'parameter')}, {stored} stored"
    kinds = Counter(weight.kind for weight in program.weights)
    dtypes = Counter(weight.dtype for weight in program.weights if weight.dtype)
    tensors = ", ".join(
        counted(n, kind.replace("parameter", "parameter tensor")) for kind, n in kinds.items()
    )
    yield tensors + (f" ({', '.join(name for name, _ in dtypes.most_common())})" if dtypes else "")
    if unused := [weight for weight in program.weights if not weight.is_used]:
        size = bytes_text(sum(weight.bytes for weight in unused if weight.shares_with is None))
        yield f"{len(unused):,} unused, of {size} (convert --drop-unused leaves them out)"
    for weight in program.weights:
        if weight.shares_with is not None:
            yield f"{weight.name} shares memory with {weight.shares_with}"


def _need_rows(program: ProgramInfo) -> Iterator[Row]:
    yield from ([Styled(f"trust in {name}", "red")] for name in program.needs_trust)
    needs = [need for need in program.requirements if need.name not in program.needs_trust]
    for need in sorted(needs, key=lambda need: need.kind != "pt2kit"):
        kind = "pt2kit, for" if need.kind == "pt2kit" else f"the {need.kind}"
        yield [Styled(f"{kind} {need.name}", "yellow")]
    if not program.needs_trust and not needs:
        yield [Styled("only torch: no trust, no custom operators, no pt2kit", "green")]


def _build_rows(build: BuildInfo) -> dict[str, list[Row]]:
    capability = build.compute_capability and f"compute capability {build.compute_capability}"
    vectors = (build.instruction_set or "").replace("INVALID_VEC_ISA", "no vector instructions")
    facts = (build.device, capability, build.platform, build.machine, vectors)
    compiler = f", compiled by torch {build.torch_version}" if build.torch_version else ""
    return {
        "runs on": [[", ".join(filter(None, facts)) or "not recorded"]],
        "native code": [[bytes_text(build.bytes) + compiler]],
        "needs": [[Styled("pt2kit, for shared weights", "yellow")]] * build.needs_pt2kit,
    }


def say_listings(found: Overview, wanted: Sequence[str]) -> None:
    for program in found.programs:
        if len(found.programs) > 1:
            _say_heading("Program", program.name)
        if "operators" in wanted:
            say_table(((f"{n:,}", name) for name, n in program.operators.items()), right=[0])
        if "weights" in wanted:
            say_table(_weight_rows(program), right=[3])
        for texts in (found.code, found.canonical):
            for line in texts[program.name].split("\n") if texts else ():
                say(Styled(line, "dim" if line.lstrip().startswith("#") else ""))
    if "members" in wanted:
        say_members(found.members)


def _weight_rows(program: ProgramInfo) -> Iterator[Row]:
    for weight in program.weights:
        kind = "object" if weight.shape is None else f"{weight.dtype}{list(weight.shape)}"
        notes = (
            weight.subclass and f"in a {weight.subclass}",
            weight.shares_with and f"shares memory with {weight.shares_with}",
            "" if weight.is_used else "unused",
        )
        size, note = bytes_text(weight.bytes), ", ".join(filter(None, notes))
        yield weight.name, weight.kind, Styled(kind, "cyan"), size, note


def say_members(members: Mapping[str, int]) -> None:
    say_table(((f"{size:,}", name) for name, size in members.items()), right=[0])
