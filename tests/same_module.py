"""Compares `module()` of a loaded program with torch's own `module()` of the same program."""

import inspect
import re
import warnings

import torch
from support import describe_argument, describe_example
from torch.utils import _pytree as pytree

#: torch's hooks, but for the one that checks a call, only serve inputs that are modules.
HOOKS = re.compile(r"_forward_(pre_)?hooks")


def torchs_module(program, **options):
    return torch.export.ExportedProgram.module(program, **options)


def is_ours(module):
    return any(type(hook).__name__ == "CallCheck" for hook in module._forward_pre_hooks.values())


def outcome(call, *args, **kwargs):
    """The error that a call raises, or None."""
    try:
        call(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)
    return None


def describe_source(source, graphs):
    older = [describe_source(one, graphs) for one in source.from_node]
    graph = graphs.get(source.graph_id, "another")
    return source.name, source.target, source.pass_name, source.action, graph, older


def describe_nodes(module, program):
    def describe(key, value):
        if key == "from_node":
            return [describe_source(source, graphs) for source in value]
        return describe_example(value) if key == "val" else value

    graphs = {id(program.graph): "the program's", id(module.graph): "its own"}
    return [
        (
            (node.op, node.name, node.target, node.type),
            describe_argument((node.args, dict(node.kwargs))),
            sorted(user.name for user in node.users),
            [(key, describe(key, value)) for key, value in node.meta.items()],
            id(node.meta.get("val")),
        )
        for node in module.graph.nodes
    ]


def describe_attributes(module):
    def own(part):
        tables = (part._parameters, part._buffers)
        plain = {k: v for k, v in vars(part).items() if not HOOKS.match(k)}
        weights = {
            k: v for k, v in plain.items() if isinstance(v, torch.Tensor | torch.ScriptObject)
        }
        return (
            type(part).__name__,
            sorted(plain),
            [[(name, id(value)) for name, value in table.items()] for table in tables],
            {name: id(value) for name, value in weights.items()},
            part._non_persistent_buffers_set,
            part.training,
        )

    return [
        [(name, own(part)) for name, part in module.named_modules(remove_duplicate=False)],
        (module.meta, module.range_constraints, module.validate_inputs),
        (module._in_spec, module._out_spec, inspect.signature(module.forward)),
        (outcome(module.train), outcome(module.eval)),
    ]


def changed(leaf):
    """Values in place of an input, which are wrong for some programs and right for others."""
    if isinstance(leaf, torch.Tensor):
        for dim, size in enumerate(leaf.shape if not leaf.is_nested else ()):
            for other in (0, 1, 2, size - 1, size + 1, size * 2, 100_000):
                shape = (*leaf.shape[:dim], max(other, 0), *leaf.shape[dim + 1 :])
                yield torch.empty(shape, device="meta")
        yield torch.empty((), device="meta")
    elif isinstance(leaf, int | float | str):
        yield from (leaf * 2, leaf * 0, leaf * 1000, not leaf)
    yield None


def refusals(module, args, kwargs):
    """What the module says to calls of another structure, and its guards to other inputs."""
    found = [outcome(module, *args, 0, **kwargs), outcome(module, *args, **kwargs, unheard_of=0)]
    if guards := getattr(module, "_guards_fn", None):
        leaves = pytree.tree_leaves((args, kwargs))
        found.append(outcome(guards, *leaves))
        for at, leaf in enumerate(leaves[:8]):
            found += [outcome(guards, *leaves[:at], x, *leaves[at + 1 :]) for x in changed(leaf)]
    return found


def assert_same_module(program, **options):
    """Returns our module, or None if both fail alike. Call it before touching any metadata."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ours = program.module(**options)
        except Exception as error:
            assert outcome(torchs_module, program, **options) == (type(error), str(error))
            return None
        if not is_ours(ours):
            return ours
        torchs = torchs_module(program, **options)
    assert isinstance(ours, torch.fx.GraphModule) and ours.code == torchs.code
    for got, want in zip(
        describe_nodes(ours, program), describe_nodes(torchs, program), strict=True
    ):
        assert got == want, f"\n{got}\n!=\n{want}"
    for got, want in zip(describe_attributes(ours), describe_attributes(torchs), strict=True):
        assert got == want, f"\n{got}\n!=\n{want}"
    args, kwargs = program.example_inputs or ((None,) * 50, {})
    for got, want in zip(refusals(ours, args, kwargs), refusals(torchs, args, kwargs), strict=True):
        assert got == want, f"\n{got}\n!=\n{want}"
    return ours
