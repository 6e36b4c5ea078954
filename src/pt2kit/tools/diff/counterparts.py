"""Which value of one graph stands for which of another, so that two runs can be compared.

A decomposition turns one call of a torch function into many nodes, and they all keep its module and
its ``torch_fn``. So the calls are lined up, and then the values that leave them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise, takewhile
from typing import Final, NamedTuple

import msgspec

from pt2kit.checks import Checked
from pt2kit.checks.effects import is_assertion, is_in_place, is_measure
from pt2kit.schema.arguments import subgraphs_of
from pt2kit.schema.dtypes import DTYPE_BY_CODE, DTYPE_BY_NAME
from pt2kit.schema.program import Graph, Node, TensorMeta
from pt2kit.tools.diff.alignment import equal_pairs
from pt2kit.tools.listing.code import ModuleStacks
from pt2kit.tools.listing.flow import operands_of, refs_of
from pt2kit.tools.listing.graph import Body, Ref, Step, listing, subgraphs

_FRAME: Final = re.compile(
    r'File "(?!<eval_with_key>)(.*)", line (\d+).*(?:\n\s*(?!File ")(\S.*))?'
)
_IN_TORCH: Final = re.compile(r"(^|[/\\])torch[/\\](nn|_\w+)[/\\]")
_CASTS: Final = ("aten.to.", "aten._to_copy.", "aten.type_as.", "prims.convert_element_type.")
#: Relative errors: of values that have nothing to do with each other, and of none that matters.
_GROSS: Final = 0.1
_SLIGHT: Final = 1e-4


def nodes_in_order(graph: Graph) -> Iterator[Node]:
    """Yield the nodes as their results appear, so a subgraph's before the node that runs it."""
    for node in graph.nodes:
        for subgraph in subgraphs_of(node):
            yield from nodes_in_order(subgraph.graph)
        yield node


class Point(msgspec.Struct, eq=False):
    """A tensor that a node makes."""

    order: int  #: How many are made before it.
    ref: Ref
    step: Step
    module: str

    @property
    def dtypes_taken(self) -> list[str]:
        metas = (ref.meta for ref in refs_of(self.step))
        return [DTYPE_BY_CODE[meta.dtype].name for meta in metas if isinstance(meta, TensorMeta)]

    @property
    def is_exact_cast(self) -> bool:
        """Whether it only gives floats the dtype that they have, or a wider one."""
        meta = self.ref.meta
        taken = self.dtypes_taken
        if not (self.step.target.startswith(_CASTS) and taken and isinstance(meta, TensorMeta)):
            return False
        old = DTYPE_BY_NAME[taken[0]]
        new = DTYPE_BY_CODE[meta.dtype]
        is_wider = "float" in old.name and "float" in new.name and new.itemsize > old.itemsize
        return old == new or is_wider

    @property
    def source(self) -> str:
        """The innermost line of the model's code, such as ``model.py:12: return x + y``."""
        frames = _FRAME.findall(self.step.node.metadata.get("stack_trace", ""))
        frames = [frame for frame in frames if not _IN_TORCH.search(frame[0])] or frames
        return ":".join(frames[-1][:2]) + f": {frames[-1][2]}".rstrip(": ") if frames else ""


class _Unit(msgspec.Struct, eq=False):
    """The nodes that one call of a torch function has become."""

    module: str
    call: str
    steps: list[Step] = []
    points: list[Point] = []

    @property
    def function(self) -> str:
        """Its name, which is alike for ``torch.add``, ``Tensor.add_`` and ``aten.add.Tensor``."""
        parts = (self.call.partition(";")[2] or f"{self.steps[0].target}.").split(".")
        is_operator = not self.call or parts[0].startswith("OpOverload")
        return parts[min(1, len(parts) - 1) if is_operator else -1].strip("_")

    @property
    def code(self) -> str:
        return self.points[0].source.partition(": ")[2]


class Dataflow:
    """The tensors of a program in order, and the units that make them."""

    def __init__(self, checked: Checked) -> None:
        self.checked = checked
        self._stacks = ModuleStacks(checked)
        self._positions = {id(node): n for n, node in enumerate(nodes_in_order(checked.graph))}
        self.points: list[Point] = []
        #: By the position of the node in `nodes_in_order` and the name of the value.
        self.by_place: dict[tuple[int, str], Point] = {}
        self._by_ref: dict[Ref, Point] = {}
        self.units: list[_Unit] = []
        self._steps: list[Step] = []
        self._users: defaultdict[Ref, list[Step]] = defaultdict(list)
        self._returned: set[Ref] = set()
        self.body = listing(checked)
        self._read(self.body)

    def _read(self, body: Body) -> None:
        units: dict[object, _Unit] = {}
        for step in body.steps:
            for inner in subgraphs(step):
                for ref, (outer, is_same) in operands_of(step, inner).items():
                    ref.weight = outer.weight if is_same else None
                self._read(inner)
            self._steps.append(step)
            if not (is_assertion(step.node.target) or is_measure(step.node.target)):
                for ref in refs_of(step):
                    self._users[ref].append(step)
            if tensors := [ref for ref in step.results if isinstance(ref.meta, TensorMeta)]:
                stack = self._stacks.of(step)
                call = step.node.metadata.get("torch_fn", "")
                key = (*stack[-1:], call) if call and not subgraphs(step) else step
                if key not in units:
                    units[key] = _Unit(stack[-1][1] if stack else "", call)
                    self.units.append(units[key])
                self._add(units[key], step, tensors)
        self._returned.update(t for term in body.outputs for t in term if isinstance(t, Ref))

    def _add(self, unit: _Unit, step: Step, tensors: list[Ref]) -> None:
        unit.steps.append(step)
        for ref in tensors:
            self.points.append(point := Point(len(self.points), ref, step, unit.module))
            self.by_place[self._positions[id(step.node)], ref.name] = point
            self._by_ref[ref] = point
            unit.points.append(point)

    def leaving(self, unit: _Unit) -> list[Point]:
        own = set(unit.steps)
        return [
            point
            for point in unit.points
            if point.ref in self._returned or not own.issuperset(self._users[point.ref])
        ]

    def entering(self, unit: _Unit) -> list[Point | None]:
        """The tensors that it takes, with None for an input of the graph."""
        own = {point.ref for point in unit.points}
        refs = dict.fromkeys(ref for step in unit.steps for ref in refs_of(step) if ref not in own)
        return [self._by_ref.get(ref) for ref in refs if isinstance(ref.meta, TensorMeta)]

    def results(self) -> dict[str, Point | None]:
        """What the caller gets, by label. None is for what no node makes, or is no tensor."""
        found: dict[str, Point | None] = {}
        for output in self.checked.outputs:
            if output.is_for_caller:
                token, *more = self.body.outputs[output.position]
                is_value = isinstance(token, Ref) and not more
                found[output.label] = self._by_ref.get(token) if is_value else None  # type: ignore[arg-type]
        return found

    def first_lone_before(self, last: Point, paired: set[Point]) -> list[Point]:
        """Where the run of nodes without counterparts that ends in `last` begins, if earlier."""
        run = set[Point]()
        waiting = [last]
        while waiting:
            if (point := waiting.pop()) not in paired and point not in run:
                run.add(point)
                waiting += [self._by_ref[r] for r in refs_of(point.step) if r in self._by_ref]
        return sorted(run - {last}, key=lambda point: point.order)[:1]

    def is_only_user(self, unit: _Unit, point: Point) -> bool:
        users = self._users[point.ref]
        return bool(users) and set(unit.steps).issuperset(users)

    def undone(self, errors: Mapping[Point, float]) -> set[Point]:
        """The values that differ grossly and to no effect, as under a mask or in scratch memory."""
        measured = {point.ref: error for point, error in errors.items()}
        reaching = {*self._returned}
        for step in reversed(self._steps):
            if is_in_place(step.node.target):
                reaching.update(step.results)
            if any(ref in reaching and measured.get(ref, 1) > _SLIGHT for ref in step.results):
                reaching.update(refs_of(step))
        return {p for p, error in errors.items() if error > _GROSS and p.ref not in reaching}


class Counterparts(msgspec.Struct, eq=False):
    a: Point
    b: Point
    #: Whether the same operators make both, so that even another shape is a true difference.
    is_sure: bool
    #: Those that each side takes on its way from the values before.
    weights: tuple[list[str], list[str]]
    #: The one of the two that a node without a counterpart makes. The other goes to the same place.
    lone: Point | None = None
    #: What such nodes of each side feed into the two, where nothing can be paired with it.
    lone_inputs: tuple[list[Point], list[Point]] = ([], [])

    @property
    def is_exact_cast(self) -> bool:
        points = (self.a, self.b) if self.lone is None else (self.lone,)
        return all(point.is_exact_cast for point in points)


class _Span(NamedTuple):
    a: range
    b: range


def counterparts(a: Dataflow, b: Dataflow) -> list[Counterparts]:
    """Pair the values of two graphs. Only a run can choose among several candidates."""
    prefixes = module_prefixes(a, b)
    keys: list[Callable[[_Unit], str]] = [
        lambda unit: f"{unit.call or unit.function}|{unit.code}",
        lambda unit: f"{unit.function}|{unit.code}",
        lambda unit: unit.function,
    ]
    gaps = [_Span(range(len(a.units)), range(len(b.units)))]
    pairs = list[tuple[int, int]]()

    def modules(span: _Span) -> Iterator[list[tuple[str, _Unit]]]:
        for flow, places, prefix in zip((a, b), span, prefixes, strict=True):
            units = flow.units[places.start : places.stop]
            yield [(f"{unit.module}.".removeprefix(prefix), unit) for unit in units]

    for key in keys:
        spans = gaps
        gaps = []
        for span in spans:
            left, right = ([f"{path}|{key(unit)}" for path, unit in side] for side in modules(span))
            found = [(span.a[i], span.b[j]) for i, j in equal_pairs(left, right)]
            pairs += found
            gaps += _gaps(span, found)
    for span in gaps:  # An operator was exchanged for another, or for several.
        left, right = ([path for path, _ in side] for side in modules(span))
        if left == right:
            pairs += zip(*span, strict=True)
        else:
            lasts = [_last_of_runs(side) for side in (left, right)]
            found = equal_pairs([left[i] for i in lasts[0]], [right[j] for j in lasts[1]])
            pairs += [(span.a[lasts[0][i]], span.b[lasts[1][j]]) for i, j in found]
    matched = [{pair[side] for pair in pairs} for side in (0, 1)]
    values = []
    for i, j in sorted(pairs):
        values += _values_of(a, a.units[i], b, b.units[j])
        # A norm may have been folded into the convolution before it.
        if _may_be_folded(a, i, matched[0]):
            values += _values_of(a, a.units[i + 1], b, b.units[j])
        if _may_be_folded(b, j, matched[1]):
            values += _values_of(a, a.units[i], b, b.units[j + 1])
    paired = {p for i, j in pairs for unit in (a.units[i], b.units[j]) for p in unit.points}
    values += _around_lone_nodes(a, b, pairs, paired, values)
    return values + _at_lone_ends(a, b, paired, values)


def _around_lone_nodes(
    a: Dataflow,
    b: Dataflow,
    units: list[tuple[int, int]],
    paired: set[Point],
    values: list[Counterparts],
) -> list[Counterparts]:
    """Pair what two counterparts take, which shows a node that one side lacks."""
    known = {(value.a, value.b) for value in values}
    found = []
    by_point = {value.a: value for value in values}
    for i, j in units:
        left = a.entering(a.units[i])
        right = b.entering(b.units[j])
        lone = [[p for p in side if p is not None and p not in paired] for side in (left, right)]
        facing = list(zip(left, right, strict=True)) if len(left) == len(right) else []
        for x, y in facing:
            if x is not None and y is not None and not paired.issuperset((x, y)):
                lone = [[p for p in side if p not in (x, y)] for side in lone]
                if (x, y) not in known:
                    known.add((x, y))
                    found.append(Counterparts(x, y, False, ([], []), y if x in paired else x))
        for point in (point for point in a.units[i].points if point in by_point):
            by_point[point].lone_inputs = lone[0], lone[1]
    return found


def _at_lone_ends(
    a: Dataflow, b: Dataflow, paired: set[Point], values: list[Counterparts]
) -> list[Counterparts]:
    """Pair what the two return, which alone shows a last step that one side lacks."""
    left = a.results()
    right = b.results()
    if len(left) != len(right):
        return []
    others = [right[label] for label in left] if left.keys() == right.keys() else right.values()
    known = {(value.a, value.b) for value in values}
    found = []
    for x, y in zip(left.values(), others, strict=True):
        if x is None or y is None or paired.issuperset((x, y)) or (x, y) in known:
            continue
        known.add((x, y))
        earlier = a.first_lone_before(x, paired), b.first_lone_before(y, paired)
        found.append(Counterparts(x, y, True, ([], []), y if x in paired else x, earlier))
    return found


def module_prefixes(a: Dataflow, b: Dataflow) -> tuple[str, str]:
    """What to take off the paths of each, if one model was exported inside a wrapper."""

    def choices(flow: Dataflow) -> dict[str, set[str]]:
        paths = {f"{unit.module}." for unit in flow.units if unit.module}
        levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
        parts = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        prefixes = ("".join(f"{part}." for part in parts[:n]) for n in range(len(parts) + 1))
        return {prefix: {path.removeprefix(prefix) for path in paths} for prefix in prefixes}

    left = choices(a)
    right = choices(b)
    pairs = ((own, other) for own in left for other in right)
    return max(pairs, key=lambda pair: len(left[pair[0]] & right[pair[1]]))


def _gaps(span: _Span, found: list[tuple[int, int]]) -> Iterator[_Span]:
    ends = (span.a.start - 1, span.b.start - 1), *found, (span.a.stop, span.b.stop)
    spans = (_Span(range(i + 1, k), range(j + 1, m)) for (i, j), (k, m) in pairwise(ends))
    return (gap for gap in spans if gap.a and gap.b)


def _last_of_runs(paths: list[str]) -> list[int]:
    return [at for at, path in enumerate(paths) if paths[at + 1 : at + 2] != [path]]


def _may_be_folded(flow: Dataflow, at: int, matched: set[int]) -> bool:
    if at + 1 in matched or at + 1 == len(flow.units):
        return False
    points = flow.leaving(flow.units[at])
    following = flow.units[at + 1]
    is_fed = len(points) == 1 and flow.is_only_user(following, points[0])
    return is_fed and bool(_weights(following.steps))


def _values_of(a: Dataflow, own: _Unit, b: Dataflow, other: _Unit) -> list[Counterparts]:
    def form(unit: _Unit) -> list[str]:
        return [point.step.target for point in unit.points]

    if form(own) == form(other):
        pairs = zip(own.points, other.points, strict=True)
        return [
            Counterparts(x, y, True, (_weights([x.step]), _weights([y.step]))) for x, y in pairs
        ]
    left = a.leaving(own)
    right = b.leaving(other)
    ranks = ([str(len(p.ref.meta.sizes)) for p in side] for side in (left, right))  # type: ignore[union-attr]
    weights = _weights(own.steps), _weights(other.steps)
    return [Counterparts(left[i], right[j], False, weights) for i, j in equal_pairs(*ranks)]


def _weights(steps: list[Step]) -> list[str]:
    """List the weights that `steps` read. A node that runs a subgraph only passes them on."""
    refs = (ref for step in steps if not subgraphs(step) for ref in refs_of(step))
    return list(dict.fromkeys(ref.weight for ref in refs if ref.weight is not None))
