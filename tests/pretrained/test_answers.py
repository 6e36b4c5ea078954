"""`check` and `compare` on pretrained models, which are downloaded."""

import contextlib
import random
import runpy
from pathlib import Path

import pytest
import torch
from support import import_or_skip

import pt2kit

pytestmark = pytest.mark.slow
aten = torch.ops.aten

OTHER_OPERATORS = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.add_.Tensor: aten.sub_.Tensor,
    aten.gelu.default: aten.silu.default,
    aten.relu.default: aten.gelu.default,
    aten.tanh.default: aten.sigmoid.default,
}
OTHER_ARGUMENTS = {
    aten.add.Tensor: ("alpha", 1.05),
    aten.add_.Tensor: ("alpha", 1.05),
    aten.batch_norm.default: ("eps", 1e-3),
    aten.gelu.default: ("approximate", "tanh"),
    aten.layer_norm.default: ("eps", 1e-2),
    aten.pow.Tensor_Scalar: ("exponent", 2),
    aten.scaled_dot_product_attention.default: ("scale", 0.1),
}


def exported(name, quantize=lambda module: None):
    import_or_skip("transformers")
    models = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "models.py"))
    module, args, shapes = models[name]()
    quantize(module)
    return torch.export.export(module, args, dynamic_shapes=shapes)


def module_of(node):
    return [*node.meta["nn_module_stack"].values()][-1][0]


def choose(program, targets, rng):
    nodes = (node for node in program.graph.nodes if node.target in targets and node.users)
    return rng.choice([node for node in nodes if node.meta["val"].is_floating_point()])


@contextlib.contextmanager
def with_weight(program, rng):
    """One element of one weight."""
    names = program.graph_signature.inputs_to_parameters
    node = rng.choice([node for node in program.graph.nodes if node.name in names and node.users])
    flat, at = program.state_dict[names[node.name]].data.view(-1), rng.randrange(1 << 30)
    before = flat[at % len(flat)].clone()
    flat[at % len(flat)] += rng.choice([0.01, 0.1, 1])
    yield module_of(next(iter(node.users)))
    flat[at % len(flat)] = before


@contextlib.contextmanager
def with_argument(program, rng):
    node = choose(program, OTHER_ARGUMENTS, rng)
    (name, value), before = OTHER_ARGUMENTS[node.target], (node.args, node.kwargs)
    position = [argument.name for argument in node.target._schema.arguments].index(name)
    node.update_arg(position, value) if position < len(node.args) else node.update_kwarg(
        name, value
    )
    yield module_of(node)
    node.args, node.kwargs = before


@contextlib.contextmanager
def with_operator(program, rng):
    node = choose(program, OTHER_OPERATORS, rng)
    before, node.target = node.target, OTHER_OPERATORS[node.target]
    yield module_of(node)
    node.target = before


@pytest.mark.parametrize("name", ["minilm", "resnet50", "distilgpt2"])
def test_compare_names_the_module_of_each_single_change(name, tmp_path):
    program, changed = exported(name), tmp_path / "changed.pt2"
    pt2kit.save(program, base := tmp_path / "base.pt2")
    table = torch.export.default_decompositions()
    if name == "distilgpt2":  # torch fails on the view that follows its decomposed attention.
        del table[aten.scaled_dot_product_attention.default]
    pt2kit.save(program.run_decompositions(table), decomposed := tmp_path / "decomposed.pt2")
    assert pt2kit.compare(base, decomposed)
    wrong, differing, beyond = [], 0, 0
    for seed in range(20):
        change = (with_weight, with_argument, with_operator)[seed % 3]
        with change(program, random.Random(seed)) as module:
            pt2kit.save(program, changed)
        plain = pt2kit.compare(base, changed)
        if not any(output.error for output in plain.outputs):
            continue
        differing, beyond = differing + 1, beyond + (not plain.ok)
        files = (decomposed, changed) if seed % 2 else (changed, decomposed)
        for found in (plain, pt2kit.compare(*files)):
            if found.first is None or found.first.module != module:
                wrong.append((seed, module, found.ok, found.first))
    print(f"{name}: {differing} changes alter the outputs, {beyond} beyond the tolerance")
    assert differing >= 15 and wrong == []


def test_the_layers_of_an_int8_model_are_ranked_by_their_own_error(tmp_path):
    quantization, modules = import_or_skip("torchao").quantization, []
    config = quantization.Int8WeightOnlyConfig()
    pt2kit.save(program := exported("minilm", modules.append), a := tmp_path / "float32.pt2")
    int8 = exported("minilm", lambda m: (quantization.quantize_(m, config), modules.append(m)))
    pt2kit.save(int8, b := tmp_path / "int8.pt2")
    errors, twins = {}, dict(modules[1].named_modules())

    def measure(name, inputs, want):
        got = twins[name](*inputs)
        errors[name] = ((want - got).norm() / max(want.norm(), got.norm())).item()

    for name, layer in modules[0].named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, *call, name=name: measure(name, *call))
    modules[0](*program.example_inputs[0])
    ranked = pt2kit.compare(a, b, trust=True).ranked
    assert [layer.module for layer in ranked] == sorted(errors, key=errors.get, reverse=True)
    assert [layer.added for layer in ranked] == pytest.approx(sorted(errors.values())[::-1], 1e-3)
