"""``pt2kit inspect``, and what it prints for people."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import click

from pt2kit.cli import options
from pt2kit.cli.failures import report_warning
from pt2kit.cli.terminal import Cell, Styled, say, say_json, say_table
from pt2kit.limits import TRUST_ALL, Limits
from pt2kit.tools.display import bytes_text, counted, range_text, shortened

if TYPE_CHECKING:
    from pt2kit.tools.inspect.builds import BuildInfo
    from pt2kit.tools.inspect.overview import Overview
    from pt2kit.tools.inspect.summary import ProgramInfo, ValueInfo, WeightInfo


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
    """Say what an archive holds and needs. No weights are read.

    The summary has each program's format, inputs, outputs, ranges, guards, weights and fingerprint,
    the state and the builds, and what loading needs. --members works even if a program cannot be
    read.
    """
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
#: The entries of a build's metadata that say what it runs on.
_MACHINE_KEYS = {
    f"AOTI_{key}" for key in ("DEVICE_KEY", "PLATFORM", "MACHINE", "CPU_ISA", "COMPUTE_CAPABILITY")
}


def _say_groups(groups: Mapping[str, Sequence[Row]], in_full: bool, hint: str = "--all") -> None:
    table: list[Row] = []
    for label, rows in groups.items():
        if not in_full and len(rows) > _MOST_ROWS:
            more = f"and {len(rows) - _MOST_ROWS + 1} more ({hint} lists them)"
            rows = [*rows[: _MOST_ROWS - 1], [Styled(more, "dim")]]
        table += [[Styled("" if n else label, "dim"), *row] for n, row in enumerate(rows)]
    say_table(table, indent="  ")


def say_verified_build(build: BuildInfo) -> None:
    """Describe a build, without its needs, which the report has already listed."""
    say("  compiled build ", Styled(build.name, "bold"), ", without its program")
    groups = _interface_rows(build) | _build_rows(build)
    del groups["needs"]
    _say_groups({f"  {label}": rows for label, rows in groups.items()}, False, "inspect --all")


def say_summary(found: Overview, in_full: bool) -> None:
    from pt2kit.archive import paths

    say_groups = functools.partial(_say_groups, in_full=in_full)
    parts = [counted(len(found.programs), "program")]
    if found.builds:
        parts.append(counted(len(found.builds), "compiled build"))
    if paths.PLAN in found.members:
        parts.append("a plan for C++")
    if found.shared_bytes:
        parts.append(f"{bytes_text(found.shared_bytes)} saved by sharing weights")
    say(Styled(found.file, "bold"), f"  {', '.join([bytes_text(found.bytes), *parts])}")
    sharing = dict.fromkeys(found.may_share_state, "may share (the archive does not say)")
    sharing |= {name: "shares" for one in found.state if one.models[1:] for name in one.models}
    for program in found.programs:
        _say_heading("Program", program.name)
        say_groups(_program_rows(program, in_full, sharing=sharing.get(program.name)))
    for build in found.builds:
        _say_heading("Compiled build", build.name)
        is_alone = all(program.name != build.name for program in found.programs)
        say_groups((_interface_rows(build) if is_alone else {}) | _build_rows(build))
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
    if found.libraries:
        say()
        say_groups({"native code": [[name, f"for {where}"] for name, where in found.libraries]})
    if found.examples:
        say()
        calls = [[name, counted(n, "recorded call")] for name, n in found.examples.items()]
        say_groups({"examples": calls})
    if found.extra_files:
        say()
        extras = found.extra_files
        say_groups({"extra files": [[e.name, f"{bytes_text(e.bytes)} {e.type}"] for e in extras]})


def _say_heading(kind: str, name: str) -> None:
    say()
    say(f"{kind} ", Styled(name, "bold"))


def _program_rows(
    program: ProgramInfo, in_full: bool, *, sharing: str | None
) -> dict[str, list[Row]]:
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
        "weights": _weight_totals(program.weights, program.parameter_count, program.weight_bytes),
        "graph": [[f"{nodes}, {counted(len(program.operators), 'operator')}"]],
        "runs on": [[f"rank {one.rank} of {one.world_size}"] for one in [program.ranks] if one],
        "needs": list(_need_rows(program, sharing=sharing)),
        "fingerprint": [[program.fingerprint]],
    }


def _value_row(value: ValueInfo) -> Row:
    device = "" if value.device in (None, "cpu") else f" on {value.device}"
    return value.name, Styled(value.type + device, "cyan")


def _weight_totals(weights: Sequence[WeightInfo], count: int, size: int | None) -> list[Row]:
    """Sum up the weights in a few rows. `size` is None if their values are not stored."""
    if not weights:
        return [["none"]]
    stored = "no values stored" if size is None else f"{bytes_text(size)} stored"
    kinds = Counter(weight.kind for weight in weights)
    dtypes = Counter(weight.precision or weight.dtype for weight in weights if weight.dtype)
    tensors = ", ".join(
        counted(n, kind.replace("parameter", "parameter tensor")) for kind, n in kinds.items()
    )
    unused = [weight for weight in weights if not weight.is_used]
    waste = bytes_text(sum(weight.bytes for weight in unused if weight.shares_with is None))
    advice = f"{len(unused):,} unused, of {waste} (convert --drop-unused leaves them out)"
    return [
        [f"{counted(count, 'parameter')}, {stored}"],
        [tensors + (f" ({', '.join(name for name, _ in dtypes.most_common())})" if dtypes else "")],
        *[[advice]] * bool(unused),
        *([f"{w.name} shares memory with {w.shares_with}"] for w in weights if w.shares_with),
    ]


def _need_rows(program: ProgramInfo, *, sharing: str | None) -> Iterator[Row]:
    yield from ([Styled(f"trust in {name}", "red")] for name in program.needs_trust)
    needs = [need for need in program.requirements if need.name not in program.needs_trust]
    for need in sorted(needs, key=lambda need: need.kind != "pt2kit"):
        kind = "pt2kit, for" if need.kind == "pt2kit" else f"the {need.kind}"
        yield [Styled(f"{kind} {need.name}{need.origin and f', from {need.origin}'}", "yellow")]
    if sharing is not None:
        yield [Styled(f"pt2kit.load_modules, for the state that it {sharing}", "yellow")]
    elif not program.needs_trust and not needs:
        yield [Styled("only torch: no trust, no custom operators, no pt2kit", "green")]


def _interface_rows(build: BuildInfo) -> dict[str, list[Row]]:
    """Describe the inputs, outputs and weights of a build that has no program."""
    unknown: list[Row] = [["not recorded"]]
    own = [weight for weight in build.weights or () if weight.shares_with is None]
    count = sum(math.prod(w.shape or ()) for w in own if w.kind == "parameter")
    size = sum(weight.bytes for weight in own) if build.has_weights else None
    return {
        "inputs": unknown if build.inputs is None else list(map(_value_row, build.inputs)),
        "outputs": unknown if build.outputs is None else list(map(_value_row, build.outputs)),
        "ranges": [[r.name, range_text(r.min, r.max)] for r in build.ranges],
        "guards": [[text] for text in build.guards],
        "weights": unknown if build.weights is None else _weight_totals(build.weights, count, size),
    }


def _build_rows(build: BuildInfo) -> dict[str, list[Row]]:
    capability = build.compute_capability and f"compute capability {build.compute_capability}"
    vectors = (build.instruction_set or "").replace("INVALID_VEC_ISA", "no vector instructions")
    facts = (build.device, capability, build.platform, build.machine, vectors)
    compiler = f", compiled by torch {build.torch_version}" if build.torch_version else ""
    needs = [f"the {need.kind} {need.name}" for need in build.requirements]
    if build.needs_pt2kit:
        needs.append("pt2kit, for shared weights")
    return {
        "runs on": [[", ".join(filter(None, facts)) or "not recorded"]],
        "native code": [[bytes_text(build.bytes) + compiler]],
        "metadata": [[*item] for item in build.metadata.items() if item[0] not in _MACHINE_KEYS],
        "needs": [[Styled(need, "yellow")] for need in needs],
    }


def say_listings(found: Overview, wanted: Sequence[str]) -> None:
    builds = [b for b in found.builds if all(b.name != p.name for p in found.programs)]
    has_several = len(found.programs) + len(builds) > 1
    for program in found.programs:
        if has_several:
            _say_heading("Program", program.name)
        if "operators" in wanted:
            say_table(((f"{n:,}", name) for name, n in program.operators.items()), right=[0])
        if "weights" in wanted:
            say_table(_weight_rows(program.weights), right=[3])
        for texts in filter(None, (found.code, found.canonical)):
            for line in texts[program.name].split("\n"):
                say(Styled(line, "dim" if line.lstrip().startswith("#") else ""))
    for build in builds:
        if has_several and ("operators" in wanted or "weights" in wanted):
            _say_heading("Compiled build", build.name)
        if "operators" in wanted:
            say_table([need.name] for need in build.requirements if need.kind == "operator")
        if "weights" in wanted:
            say_table(_weight_rows(build.weights or ()), right=[3])
        if "code" in wanted or "canonical" in wanted:
            report_warning(f"{build.name} is compiled code, with no graph.")
    if "members" in wanted:
        say_members(found.members)


def _weight_rows(weights: Sequence[WeightInfo]) -> Iterator[Row]:
    for weight in weights:
        dtype = weight.precision or weight.dtype or "opaque"
        kind = "object" if weight.shape is None else f"{dtype}{list(weight.shape)}"
        notes = (
            weight.subclass and f"in a {weight.subclass}",
            weight.shares_with and f"shares memory with {weight.shares_with}",
            "" if weight.is_used else "unused",
        )
        size = bytes_text(weight.bytes)
        note = ", ".join(filter(None, notes))
        yield weight.name, weight.kind, Styled(kind, "cyan"), size, note


def say_members(members: Mapping[str, int]) -> None:
    say_table(((f"{size:,}", name) for name, size in members.items()), right=[0])
