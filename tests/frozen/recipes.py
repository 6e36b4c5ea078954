"""The programs behind the frozen archives, and the inputs on which their results are recorded.

A recipe runs once, when `make.py` freezes it. Only its `inputs` are used again. Every number is
exact in binary, so that no result depends on the processor.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from frozen.library import Answer, Backwards, Gain, Labelled, Mode, Pair, Scaled
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.utils import _pytree as pytree

import pt2kit


class Recipe(NamedTuple):
    build: Callable  #: Gives a program, or several by name.
    inputs: Callable | None  #: From the program to its arguments. None if it cannot run.
    options: dict  #: For ``package_pt2``.
    since: tuple = (2, 9)  #: The first torch that has what the program computes with.
    as_if: str | None = None  #: Saved as under this torch, which cannot read the program.
    is_compiled: bool = False  #: The options are then for ``aoti_compile_and_package``.
    is_merged: bool = False  #: Each program is saved apart.


RECIPES = {}
OPS = torch.ops.frozen


def ramp(count=4):
    return torch.arange(float(count))


def recipe(
    inputs=lambda program: (ramp(),),
    since=(2, 9),
    as_if=None,
    is_compiled=False,
    is_merged=False,
    **options,
):
    def add(build):
        made = Recipe(build, inputs, options, since, as_if, is_compiled, is_merged)
        RECIPES[build.__name__] = made
        return build

    return add


class Net(torch.nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def export(function, x=None, dim=None, **attributes):
    shapes = None if dim is None else (dim,)
    args = (ramp() if x is None else x,)
    return torch.export.export(Net(function, **attributes), args, dynamic_shapes=shapes)


def weight():
    return torch.nn.Parameter(ramp() + 1)


# Advisory: stock torch reads these too.


@recipe(extra_files={"a.txt": "text", "b.bin": b"\x00\xff", "c.json": {"k": [1, 2.5]}})
def shared_weights():
    tied = weight()
    return {
        "first": export(lambda m, x: x * m.a + m.b, a=tied, b=tied),
        "second": export(lambda m, x: x - m.a, a=tied),
        "copy": export(lambda m, x: x + m.a, a=weight()),
    }


@recipe(lambda program: (ramp(6),))
def metadata():
    layers = torch.nn.ModuleDict({"a,b;c": torch.nn.ReLU()})
    program = export(lambda m, x: m.layers["a,b;c"](x - 2), dim={0: Dim("batch")}, layers=layers)
    first, *_, last, _ = program.graph.nodes
    first.meta["custom"] = {"role": "input"}
    last.meta["custom"] = {"range": (0, math.inf), 3: b"x"}
    last.meta["quantization_tag"] = "int8"
    program.graph_module.meta["custom"] = {"shape": (1, 2)}
    return program


@recipe()
def exact_calls():
    def function(m, x):
        first, rest = OPS.halves(x)
        return torch.cat((first, *rest)), x.split(4)[0], torch.unsafe_split(x, 2)[1]

    program = export(function)
    (cat,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    cat.args = (tuple(cat.args[0]),)
    cat.prepend(program.graph.find_nodes(op="call_function", target=operator.getitem)[-1].args[0])
    (output,) = program.graph.find_nodes(op="output")
    output.name, output.args = "result", (list(output.args[0]),)
    return program


@recipe()
def subgraphs():
    def function(m, x):
        with torch.no_grad():
            x = x + 1
        return torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: x - 3, (x,))

    program = export(function)
    (cond,) = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
    cond.args[1].name = "renamed"
    cond.args = (*cond.args[:3], (*cond.args[3], 3))
    for attribute in cond.args[1:3]:
        branch = getattr(program.graph_module, attribute.target)
        x, step, _ = branch.graph.nodes
        with branch.graph.inserting_after(x):
            count = branch.graph.placeholder("count")
        count.meta["val"], step.args = 3, (x, count)
        branch.recompile()
    program.graph_module.recompile()
    return program


@recipe()
def output_context():
    return export(lambda m, x: Labelled(x + 1, ("a", 1)))


@recipe()
def subclass():
    return export(lambda m, x: x * m.w, w=torch.nn.Parameter(Scaled(ramp(), 2.0), False))


def _guarded():
    net = lambda m, x: x.reshape(2, -1).sum(0) * m.a[0] + m.b[1]  # noqa: E731
    tied = weight()
    return export(net, ramp(8), {0: Dim.AUTO}, a=tied, b=tied)


for _target in ("2.6", "2.7", "2.8"):
    RECIPES[f"target_{_target.replace('.', '_')}"] = Recipe(
        _guarded, lambda program: (ramp(6),), {"target": _target}
    )


# Critical: stock torch refuses these.


@recipe()
def arguments():
    def function(m, x):
        y = OPS.affine(OPS.lookup(x, {1: 0.5, 2: 4.0}), (2, 0.5))
        y, flag = OPS.flagged(y)
        return torch._foreach_add([y * flag, x], [0.5, 2])

    return export(function)


@recipe(lambda program: ((ramp(), Mode.UP),))
def constants():
    return export(lambda m, x: (x[0] + x[1].value, "done"), (ramp(), Mode.UP))


@recipe(lambda program: ({(0, 1): Pair(ramp(), ramp() * 2)},))
def containers():
    return export(lambda m, x: Pair(*reversed(x[0, 1])), {(0, 1): Pair(ramp(), ramp())})


@recipe(lambda program: (ramp(25),))
def size_functions():
    def function(m, x):
        return x.new_ones(math.ceil(torch.sym_sqrt(x.shape[0]))), round(x.shape[0] / 4)

    return export(function, ramp(9), {0: Dim.DYNAMIC})


@recipe()
def inline_values():
    def function(m, x):
        shift = lambda x: x + torch.tensor([1.0, 2.0, 3.0, 4.0])  # noqa: E731
        return torch.cond(x.sum() > 0, shift, lambda x: x * 2, (x,))

    program = export(function)
    graph = program.graph
    (output,) = graph.find_nodes(op="output")
    (result,) = output.args[0]
    with graph.inserting_before(output):
        device = graph.call_function(torch.ops.prim.device.default, (result,))
        moved = graph.call_function(torch.ops.aten.to.device, (result, device, torch.float32))
        whole = graph.call_function(operator.getitem, (moved, slice(0, 4, None)))
    device.meta["val"] = torch.device("cpu")
    moved.meta["val"] = whole.meta["val"] = result.meta["val"]
    output.args = ((whole,),)
    program.graph_signature.output_specs[0].arg.name = whole.name
    program.graph_module.recompile()
    return program


@recipe(as_if="2.9.1")
def newer_argument_kind():
    return export(lambda m, x: OPS.total(x, [[1, 2], [3]]))


@recipe(as_if="2.9.1", since=(2, 10))
def newer_operator():
    return export(lambda m, x: (torch.ops.higher_order.print("frozen"), x + 1)[1])


@recipe(as_if="2.9.1", since=(2, 13))
def opaque_object():
    generator = torch.Generator().manual_seed(7)
    return export(lambda m, x: x + torch.randint(3, 4, (4,), generator=m.g), g=generator)


@recipe()
def jagged_layout():
    return export(lambda m, x: OPS.laid_out(x, torch.jagged))


@recipe()
def local_class():
    return export(lambda m, x: x * m.w, w=Gain(ramp()))


@recipe()
def dtypes():
    bits = torch.arange(4, dtype=torch.uint8).view(torch.bits8)
    return export(lambda m, x: x + m.bits.view(torch.uint8), bits=bits)


@recipe()
def weights_of_a_critical_program():
    weights = {
        "bits": torch.arange(4, dtype=torch.uint8).view(torch.bits8),
        "conjugate": torch.complex(ramp(), ramp()).conj(),
        "scaled": torch.nn.Parameter(Scaled(ramp(), 2.0), False),
        "strided": ramp(9)[1::2],
    }

    def function(m, x):
        return x * m.scaled + m.conjugate + m.strided + m.bits.view(torch.uint8)

    return export(function, **weights)


@recipe()
def split_storage():
    base = torch.zeros(4)
    net = Net(lambda m, x: (m.all.add_(x), m.head + 0)[1], head=base[:2])
    net.register_buffer("all", base)
    return torch.export.export(net, (ramp(),))


@recipe(None)
def fake_weights():
    with FakeTensorMode(allow_non_fake_inputs=True):
        return export(lambda m, x: x * m.w, torch.empty(4), w=torch.nn.Parameter(torch.empty(4)))


@recipe(lambda program: pytree.tree_unflatten([ramp(6)], program.call_spec.in_spec)[0])
def local_container():
    @dataclasses.dataclass
    class Batch:
        values: torch.Tensor

    torch.export.register_dataclass(Batch, serialized_type_name="frozen.Batch")
    return export(lambda m, x: x.values.reshape(2, -1), Batch(ramp(8)), [{0: Dim.AUTO}])


@recipe(lambda program: (Backwards(ramp(1), ramp() * 2),))
def fields_and_sample_order():
    return export(lambda m, x: Answer(best=x.first - x.second), Backwards(ramp(1), ramp() + 1))


@recipe()
def custom_operator():
    return export(lambda m, x: OPS.laid_out(x * m.w, torch.strided), w=torch.nn.Parameter(ramp()))


# Compiled builds.


@recipe(
    lambda program: (ramp(48).reshape(3, 16),),
    is_compiled=True,
    inductor_configs={"always_keep_tensor_constants": False},  # So `small` is inside the code.
)
def build_with_program():
    def function(m, x):
        return x * m.a + m.b + m.constant * m.small, x.shape[0]

    tied, spare = (torch.nn.Parameter(ramp(16) + offset) for offset in (1, 2))
    weights = {"a": tied, "b": tied, "spare": spare, "constant": ramp(16) * 2}
    net = Net(function, **weights)
    net.register_buffer("small", torch.tensor(2.0))
    return torch.export.export(net, (torch.ones(2, 16),), dynamic_shapes=({0: Dim("rows", max=9)},))


@recipe(lambda program: (ramp(16),), is_compiled=True, share_weights=True)
def builds_that_share():
    shared = torch.nn.Parameter(ramp(16) + 1)
    return {
        "add": export(lambda m, x: x + m.w, ramp(16), w=shared),
        "multiply": export(lambda m, x: x * m.w, ramp(16), w=shared),
    }


@recipe(None, is_compiled=True)
def builds_with_state():
    def step(amount):
        net = Net(lambda m, x: torch.nn.functional.dropout(m.total.add_(amount) * x, 0.5, False))
        net.register_buffer("total", total)
        return torch.export.export(net, (ramp(16),))

    total = torch.zeros(16)
    return {"one": step(1), "ten": step(10)}


@recipe(None, is_merged=True)
def state_that_looks_shared():
    nets = {name: Net(lambda m, x: m.total.add_(x) + 0) for name in ("first", "second")}
    for net in nets.values():
        net.register_buffer("total", torch.zeros(4))
    return {name: torch.export.export(net, (ramp(),)) for name, net in nets.items()}


@recipe(
    None,
    examples=[
        pt2kit.Example(([ramp(), Pair(ramp() + 1, 2 * ramp()), "fast"],), seed=seed)
        for seed in (1, 2)
    ],
)
def recorded_examples():
    def function(m, given):
        x, pair, mode = given
        return {"y": m.total.add_(x.add_(1)) * pair[0] + pair[1], "rest": (None, 3, mode)}

    net = Net(function)
    net.register_buffer("total", torch.zeros(4))
    return torch.export.export(net, ([ramp(), Pair(ramp(), ramp()), "fast"],))


@recipe(None, examples=[pt2kit.Example((ramp() + step,)) for step in range(2)])
def examples_with_state():
    net = Net(lambda m, x: (m.cache[8:12].add_(x), m.count.add_(1), x * 2)[2])
    net.register_buffer("cache", torch.zeros(2048))
    net.register_buffer("count", torch.zeros(2))
    return torch.export.export(net, (ramp(),))


# Plans for C++.


@recipe(lambda program: ((ramp(6).view(2, 3),) * 2,), cpp=True)
def plan_with_input_checks():
    sample = ramp(6).view(2, 3)
    return export(lambda m, x: x[0].view(6) * x[1].view(6) + torch.arange(6) / 2, (sample, sample))


@recipe(lambda program: ((ramp(12).reshape(6, 2), 3, "fast"),), cpp=True, extra_files={"a": "b"})
def plan():
    def function(m, given):
        x, count, _ = given
        with torch.no_grad():
            m.total.add_(m.w.sum())
        pairs = x[::3].to(torch.float64) * m.row + (x.shape[0] - 10) // count
        chosen = torch.cond(m.total > 20, lambda t: t + 1, lambda t: t - 0.5, (pairs,))
        return (
            chosen[:, : m.w[2].long().item()],
            torch.ones(2, device="cpu") * m.total,
            x.shape[0] / 4,
        )

    net = Net(function, w=torch.nn.Parameter(ramp(6)))
    net.row = net.w.detach()[5:]
    net.register_buffer("total", torch.zeros(()))
    shapes = ({0: 3 * Dim("thirds", min=2, max=9)}, Dim.DYNAMIC, None)
    args = ramp(18).reshape(9, 2), 4, "fast"
    return torch.export.export(net, (args,), dynamic_shapes=(shapes,))


@recipe(cpp=True)
def plan_with_forms():
    import torch.ao.quantization.fx._decomposed

    ops, scheme = torch.ops.quantized_decomposed, (0.5, 1, 0, 5, torch.uint8)
    return export(
        lambda m, x: ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *scheme), *scheme)
    )


@recipe(cpp=True, target="2.8")
def plan_with_pickled_weights():
    return export(lambda m, x: x * m.a + m.b, a=torch.nn.Parameter(ramp() + 1), b=ramp(8)[1::2])


def switched(m, index, x, choose):
    def counted(t):
        m.total.add_(1)
        return t + m.total

    branches = (
        lambda t: t * m.scale,
        lambda t: t.view(6).flip(0).view(2, 3) + 1,
        lambda t: (torch.arange(6) / 2).view(2, 3),
        counted,
        lambda t: t - m.total,
    )
    return choose(index, branches, (x,))


@recipe(lambda program: ((torch.tensor(1), ramp(6).view(2, 3)),), since=(2, 14))
def switch():
    from torch._higher_order_ops.switch import switch as choose

    net = Net(lambda m, args: switched(m, *args, choose))
    net.register_buffer("total", torch.zeros(3))
    net.register_buffer("scale", torch.full((3,), 2.0))
    with torch.no_grad():
        return torch.export.export(net, ((torch.tensor(0), ramp(6).view(2, 3)),))
