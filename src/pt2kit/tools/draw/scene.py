"""A program as boxes: one for each input, node and output, grouped by the calls of modules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Final

from pt2kit.checks import Checked
from pt2kit.syntax.module_stack import StackEntry
from pt2kit.tools.display import printable, shortened
from pt2kit.tools.draw.boxes import Box, Placed, Scene, SceneValue, boxes_in, caption, connect, nest
from pt2kit.tools.draw.facts import WeightSizes, ranges_of
from pt2kit.tools.draw.grid import arrange
from pt2kit.tools.draw.outline import outline
from pt2kit.tools.draw.overlay import Overlay, add_up_shares, show_readings
from pt2kit.tools.listing.code import ModuleStacks
from pt2kit.tools.listing.flow import Operand, bookkeeping_of, is_number, operands_of, refs_of
from pt2kit.tools.listing.graph import Body, Ref, Step, Term, listing, subgraphs, term_text
from pt2kit.tools.listing.shapes import readable_shapes
from pt2kit.tools.precision.folding import folded
from pt2kit.tools.precision.record import read_record

_KINDS: Final = {
    "compute": r"linear|.*conv.*\dd|convolution|b?mm|add[b]?mm|baddbmm|matmul|einsum|.*attention.*"
    r"|embedding.*|lstm|gru",
    "norm": r".*_norm.*|.*softmax|.*_pool\dd.*|mean",
    "activation": r".*elu6?|silu|sigmoid|tanh|mish|hard.*|softplus|glu",
    "layout": r"view|reshape|permute|transpose|t|(un)?squeeze|(un)?flatten|expand|slice|select"
    r"|contiguous|split.*|chunk|unbind|cat|stack|to|_to_copy|clone|detach|alias|dropout",
}
_LINE_WIDTH: Final = 38
_MOST_LINES: Final = 5
#: Deeper modules are not told apart, so that no archive can exhaust the stack.
_DEEPEST: Final = 24


def build_scene(
    title: str,
    programs: Mapping[str, Checked],
    *,
    is_outlined: bool,
    overlays: Mapping[str, Overlay] = {},
) -> Scene:
    scene = Scene(printable(title), Box("programs", ""), [], [])
    traces: dict[str, int] = {}
    for name, checked in programs.items():
        drawer = _Drawer(scene, traces, overlays.get(name) or Overlay(checked, {}))
        scene.root.children.append(whole := drawer.program(name))
        if is_outlined:
            outline(whole)
        drawer.sizes.show(whole, scene.values)
        add_up_shares(whole)
    if len(programs) == 1:
        (scene.root,) = scene.root.children
    scene.traces = [printable(text, keep="\n") for text in traces]
    connect(scene)
    arrange(scene.root)
    for box in boxes_in(scene.root):
        caption(box, scene)
    return scene


class _Drawer:
    def __init__(self, scene: Scene, traces: dict[str, int], overlay: Overlay) -> None:
        checked = overlay.checked
        self.overlay = overlay
        self.values = scene.values
        self.traces = traces
        self.sizes = WeightSizes(checked)
        self.record = read_record(checked.model)
        self.checked = folded(checked)
        self.readings = overlay.by_node(n for graph in self.checked.graphs() for n in graph.nodes)
        self.shapes = readable_shapes(self.checked)
        self.stacks = ModuleStacks(self.checked)
        self.numbers: dict[Ref | Body, int] = {}
        #: Values that are written in the box that takes them, and have no edge.
        self.inline: set[Ref | Body] = set()

    def program(self, name: str) -> Box:
        checked, body = self.checked, listing(self.checked)
        labels = {body.inputs[given.position]: given.label for given in checked.user_inputs}
        boxes = [self.input(ref, labels.get(ref)) for ref in body.inputs if not ref.weight]
        boxes += self.steps(body, [], _DEEPEST)
        outputs = sorted(checked.outputs, key=lambda output: not output.is_for_caller)
        boxes += [self.output(o.label, [body.outputs[o.position]]) for o in outputs]
        whole = Box("group", _line(name), name=printable(name), cls="program", children=boxes)
        whole.facts = [*self.overlay.details, *self.sizes.facts()]
        whole.ranges = ranges_of(self.shapes)
        return whole

    def steps(self, body: Body, outer: list[StackEntry], levels: int) -> list[Box]:
        """The modules below those of `outer` are nested up to `levels` deep."""
        quiet, around = bookkeeping_of(body), set(outer)
        self.inline.update(ref for ref in body.inputs if ref.weight is not None)
        self.inline.update(ref for step in quiet for ref in step.results)
        placed: list[Placed] = []
        for step in (step for step in body.steps if step not in quiet):
            stack = self.stacks.of(step)
            own = [entry for entry in stack if entry not in around][:levels]
            is_known = bool(stack or step.node.metadata.get("torch_fn"))
            # A step of unknown place may be put as deep as its neighbours.
            left = levels - len(own) if is_known else levels // 2
            parts = [self.subgraph(step, inner, left) for inner in subgraphs(step)]
            placed += [Placed(box, own if is_known else None) for box in (*parts, self.node(step))]
        boxes = nest(placed, outer[-1][1] if outer else "")
        if checks := [self.node(step, is_wired=False) for step in body.steps if step in quiet]:
            boxes.append(Box("checks", "sizes and checks", children=checks))
        return boxes

    def subgraph(self, step: Step, body: Body, levels: int) -> Box:
        operands = operands_of(step, body)
        for ref, (outer, is_same) in operands.items():
            if is_same and outer.weight is not None:
                ref.weight, self.numbers[ref] = outer.weight, self.number(outer)
        boxes = [self.operand(ref, operands.get(ref)) for ref in body.inputs if not ref.weight]
        boxes += self.steps(body, self.stacks.of(step), levels)
        last = self.output("return", body.outputs)
        last.outputs = last.results = [self.number(body)]
        return Box("group", _line(body.name), cls="subgraph", children=[*boxes, last])

    def input(self, ref: Ref, label: str | None = None) -> Box:
        label = label or ref.name
        box = Box("input", _line(label), name=printable(label), results=[self.number(ref)])
        if ref.meta is None and label != ref.name:
            box.lines = [_line(f"= {ref.name}")]  # A constant.
        box.outputs = list(box.results)
        return box

    def operand(self, ref: Ref, operand: Operand | None) -> Box:
        box = self.input(ref)
        if operand is not None:
            box.args, box.inputs = [("", [self.number(operand.outer)])], self.edges([operand.outer])
            box.lines = [
                _line(f"{'is' if operand.is_same else 'from'} {self.inlined(operand.outer)}")
            ]
        return box

    def output(self, label: str, terms: list[Term]) -> Box:
        box = Box("output", _line(label), name=printable(label))
        box.args = [("", self.spelled(term)) for term in terms]
        box.inputs = self.edges(token for term in terms for token in term)
        if not box.inputs:
            box.lines = [_line(", ".join(term_text(term, self.inlined) for term in terms))]
        if reading := self.overlay.outputs.get(label):
            show_readings(box, [reading])
            error = f"{reading.error:.1e}".replace("e-0", "e-") if reading.error else "0"
            box.lines.append(f"relative error {error}")
        return box

    def node(self, step: Step, is_wired: bool = True) -> Box:
        title, stack = _short_name(step.target), self.stacks.of(step)
        box = Box(kind_of(step.target), _line(title), self.lines(step), name=printable(step.name))
        box.target, box.module = printable(step.target), printable(stack[-1][1] if stack else "")
        box.args = [(printable(name), self.spelled(term)) for name, term in step.args]
        box.results = [self.number(ref) for ref in step.results]
        if is_wired:
            box.inputs, box.outputs = self.edges(step.tokens()), list(box.results)
        if trace := step.node.metadata.get("stack_trace"):
            box.trace = self.traces.setdefault(trace, len(self.traces))
        if readings := self.readings[id(step.node.outputs)]:
            show_readings(box, readings)
        return box

    def lines(self, step: Step) -> list[str]:
        """The weights that a step takes, then its other arguments that no edge brings."""
        stack = self.stacks.of(step)
        own = f"{stack[-1][1]}." if stack else ""
        lines = [
            f"{_tail(ref.weight.removeprefix(own))} {short_type(self.type_of(ref))}"
            for ref in refs_of(step)
            if ref.weight is not None
        ]
        literals = [
            term_text(term, self.inlined)
            for _, term in step.args
            if all(isinstance(t, str) or (t in self.inline and not _weight(t)) for t in term)
        ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more weights"]
        return [_line(line) for line in (*lines, ", ".join(literals)) if line]

    def type_of(self, ref: Ref) -> str:
        """Spell a value's type, and for a weight in a smaller precision that."""
        text = self.shapes.type_of(ref)
        if self.record is None or ref.weight not in self.record.weights:
            return text
        return self.record.label(ref.weight) + text[text.find("[") :]

    def inlined(self, token: Ref | Body) -> str:
        if isinstance(token, Ref) and is_number(token):
            return self.shapes.number(token.meta)  # type: ignore[arg-type]
        return _weight(token) or token.name

    def edges(self, tokens: Iterable[str | Ref | Body]) -> list[int]:
        wired = (t for t in tokens if not isinstance(t, str) and t not in self.inline)
        return list(dict.fromkeys(map(self.number, wired)))

    def spelled(self, term: Term) -> list[str | int]:
        return [printable(t) if isinstance(t, str) else self.number(t) for t in term]

    def number(self, token: Ref | Body) -> int:
        if token not in self.numbers:
            self.numbers[token] = len(self.values)
            kind = self.type_of(token) if isinstance(token, Ref) else "graph"
            name = printable(_weight(token) or token.name)
            self.values.append(SceneValue(name, short_type(printable(kind)), bool(_weight(token))))
        return self.numbers[token]


def short_type(text: str) -> str:
    """``f32[2, 3]`` for ``float32[2, 3]``."""
    return re.sub(r"^(bf|f|i|u|c)(?:loat|nt|int|omplex)(?=\d)", r"\1", text)


def kind_of(target: str) -> str:
    name = _short_name(target.removeprefix("torch.ops."))
    kinds = (kind for kind, names in _KINDS.items() if re.fullmatch(f"({names})_?", name))
    return next(kinds, "node")


def _short_name(target: str) -> str:
    parts = target.split(".")
    if parts[0] in ("aten", "higher_order", "_operator") and len(parts) > 1:
        return parts[1]
    return target.removesuffix(".default")


def _tail(path: str) -> str:
    """A weight with its owner, such as ``query.bias``."""
    return ".".join(path.split(".")[-2:])


def _weight(token: Ref | Body) -> str | None:
    return token.weight if isinstance(token, Ref) else None


def _line(text: str) -> str:
    return shortened(printable(text), _LINE_WIDTH)
