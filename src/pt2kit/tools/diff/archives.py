"""`diff`: what changed between two archives, whichever releases wrote them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from pt2kit.archive.compiler_folders import without_folders
from pt2kit.archive.paths import EXECUTORCH
from pt2kit.archive.reader import Reader
from pt2kit.archive.sharing import Programs
from pt2kit.checks import Checked
from pt2kit.container import File, Payload
from pt2kit.container.read_plan import read_ahead
from pt2kit.container.urls import CacheDir, StorageOptions, bind_urls
from pt2kit.errors import quote
from pt2kit.limits import DEFAULT_LIMITS, TRUST_ALL, Limits, Progress
from pt2kit.tools.dense import elements_in
from pt2kit.tools.diff.difference import Difference, DifferenceKind, compare_tables
from pt2kit.tools.diff.graph import compare_graphs
from pt2kit.tools.diff.weights import (
    WeightTable,
    bytes_to_compare,
    compare_files,
    compare_weights,
    values_to_compare,
)
from pt2kit.tools.listing.canonical import Canonical
from pt2kit.tools.listing.shapes import Shapes, readable_shapes
from pt2kit.tools.precision.folding import folded
from pt2kit.tools.precision.record import read_record
from pt2kit.tools.rewrite.extra import extra_type


def diff(
    a: File,
    b: File,
    *,
    model: str | None = None,
    weights: bool = True,
    limits: Limits = DEFAULT_LIMITS,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    cache_dir: CacheDir = None,
) -> list[Difference]:
    """List what changed from the archive `a` to `b`. The list is empty if nothing did.

    It compares signatures, ranges, guards, graphs, weights, the sharing of state, builds and extra
    files. The names of nodes and symbols, node metadata, sample inputs and the format do not count.
    Graphs are compared as they are: two releases may trace one model to different nodes, and
    converting for torch 2.8 or earlier may turn guards into nodes.

    Args:
        model: Compare only this program. An archive with just one needs no such name.
        weights: False compares only the weights' names, dtypes and shapes, and reads no data.
    """
    a, b = bind_urls(a, b, storage_options=storage_options, cache_dir=cache_dir)
    with Reader(a, limits, TRUST_ALL) as first, Reader(b, limits, TRUST_ALL) as second:
        found: list[Difference] = []
        tables: list[tuple[str, WeightTable, WeightTable]] = []
        pairs = _program_names(first, second, model)
        programs = (dict[str, Checked](), dict[str, Checked]())
        for old, new in pairs:
            if old is None or new is None:
                found.append(_only_in_one("program", old or new or "", is_new=old is None))
                continue
            programs[0][old] = first.program(old, samples=False)
            programs[1][new] = second.program(new, samples=False)
            before = Canonical(folded(programs[0][old]))
            after = Canonical(folded(programs[1][new]))
            found += _of_model(old, _compare_programs(before, after))
            tables.append(
                (old, _weights(before, programs[0][old]), _weights(after, programs[1][new]))
            )
        if model is None:
            found += _compare_builds(first, second, tables)
        builds = [
            (name, name)
            for name in first.build_files
            if name in second.build_files and model is None
        ]
        found += _compare_state((first, second), [*pairs, *builds], programs)
        on_bytes = _counter(progress, tables) if weights else None
        compared = (
            [row for _, *pair in tables for row in values_to_compare(*pair)] if weights else []
        )
        with (
            read_ahead(elements_in(old for old, _ in compared)),
            read_ahead(elements_in(new for _, new in compared)),
        ):
            for name, *pair in tables:
                found += _of_model(name, compare_weights(pair[0], pair[1], on_bytes))
        if model is None:
            found += compare_files("extra", _other_files(first), _other_files(second))
            found += _compare_extra_types(first, second)
    return found


def _weights(form: Canonical, stored: Checked) -> WeightTable:
    """List the weights that the layers compute with, each with its precision."""
    table = form.weights()
    if form.checked is not stored and (record := read_record(stored.model)) is not None:
        for name in record.weights:
            role, value = table[name]
            table[name] = f"{role} in {record.label(name)}, read as", value
    return table


def _program_names(a: Reader, b: Reader, model: str | None) -> list[tuple[str | None, str | None]]:
    """The pairs to compare. The layouts before torch 2.8 hold one program, and not its name."""
    old = a.select(None, "program")
    new = b.select(None, "program")
    if model is not None:
        is_known = model in old or model in new
        first, second = (
            reader.select_one(None if is_known and len(reader.program_names) == 1 else model)
            for reader in (a, b)
        )
        return [(first, second)]
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    names = dict.fromkeys([*old, *new])
    return [(name if name in old else None, name if name in new else None) for name in names]


def _only_in_one(kind: DifferenceKind, name: str, *, is_new: bool) -> Difference:
    what = "an exported program" if kind == "program" else "compiled code"
    return Difference(kind, name, None if is_new else what, what if is_new else None, name)


def _of_model(name: str, found: Iterable[Difference]) -> list[Difference]:
    return [replace(difference, model=name) for difference in found]


def _compare_programs(a: Canonical, b: Canonical) -> Iterator[Difference]:
    shown = [form.respelled(readable_shapes(form.checked)).signature() for form in (a, b)]
    for found in compare_tables("signature", a.signature(), b.signature()):
        before, after = (table.get(found.place) for table in shown)
        yield found if before == after else replace(found, before=before, after=after)
    a_sizes = _by_place(a)
    b_sizes = _by_place(b)
    yield from compare_tables("range", _ranges(a_sizes), _ranges(b_sizes))
    guards = [dict.fromkeys(form.guards(), "checked") for form in (a_sizes, b_sizes)]
    yield from compare_tables("guard", *guards)
    yield from compare_graphs(a.body, b.body)


def _compare_state(
    readers: Sequence[Reader], pairs: list[tuple[Any, Any]], programs: Sequence[Programs]
) -> Iterator[Difference]:
    """Which other weights a write to each one reaches, among the models that both have."""
    pairs = [pair for pair in dict.fromkeys(pairs) if None not in pair]
    everywhere = set(readers[0].select(None)) & set(readers[1].select(None))
    sharers: list[dict[tuple[str, str], set[tuple[str, str]]]] = [{}, {}]
    for side, reader in enumerate(readers):
        partners = (
            name for group in reader.sharing_groups() for name in group if name in everywhere
        )
        names = {**{name: name for name in partners}, **{pair[side]: pair[0] for pair in pairs}}
        for one in reader.state(names, programs[side]):
            weights = {(names[model], name) for model, name in one.weights}
            for weight in weights:
                sharers[side].setdefault(weight, set()).update(weights - {weight})
    compared = {old for old, _ in pairs}
    for model, name in sorted(sharers[0].keys() | sharers[1].keys()):
        texts = [
            ", ".join(f"{quote(n)} of {quote(m)}" for m, n in sorted(table.get((model, name), ())))
            for table in sharers
        ]
        if model in compared and texts[0] != texts[1]:
            before, after = (f"shared with {text}" if text else "not shared" for text in texts)
            yield Difference("state", name, before, after, model)


def _by_place(form: Canonical) -> Canonical:
    """Spell each symbol of the inputs as in ``x.size(0)``, which both programs can mean."""
    names = {symbol: origin.place for symbol, origin in form.origins.items()}
    return form.respelled(Shapes(form.checked, names))


def _ranges(form: Canonical) -> dict[str, str]:
    return {form.shapes.expression(size): text for size, text in form.ranges()}


def _compare_builds(
    a: Reader, b: Reader, tables: list[tuple[str, WeightTable, WeightTable]]
) -> Iterator[Difference]:
    """Compare the builds' files, and add the weights of those that both have to `tables`."""
    before, after = ({name: r.build(name) for name in r.build_files} for r in (a, b))
    for name in {**before, **after}:
        if name not in before or name not in after:
            yield _only_in_one("build", name, is_new=name in after)
            continue
        pair = before[name], after[name]
        files = (without_folders(build.files, build.library) | build.objects for build in pair)
        yield from _of_model(name, compare_files("build", *files))
        old, new = ({key: ("compiled", t) for key, t in build.weights.items()} for build in pair)
        tables.append((name, old, new))


def _counter(
    progress: Progress | None, tables: list[tuple[str, WeightTable, WeightTable]]
) -> Callable[[int], None]:
    done = 0
    total = sum(bytes_to_compare(old, new) for _, old, new in tables)

    def on_bytes(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress(done, total)

    return on_bytes


def _other_files(reader: Reader) -> dict[str, Payload]:
    members = reader.directory.members.items()
    executorch = {name: member for name, member in members if name.startswith(EXECUTORCH)}
    return {**reader.extra_members, **executorch}


def _compare_extra_types(a: Reader, b: Reader) -> Iterator[Difference]:
    """Compare what the extra files load as: text, bytes or a JSON value."""
    names = [name for name in a.extra_members if name in b.extra_members]
    before, after = ({f"{n}, type": extra_type(reader, n) for n in names} for reader in (a, b))
    return compare_tables("extra", before, after)
