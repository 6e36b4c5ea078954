"""The containers of real models, with their classes and without."""

import io
import warnings

import pytest
import torch
from support import import_or_skip, run_python, saved, stock_saved
from torch.export import Dim
from torch.utils import _pytree as pytree

import pt2kit

transformers = import_or_skip("transformers")


def cache_of(length):
    cache = transformers.DynamicCache()
    for layer in range(2):
        keys = torch.full((1, 2, length, 4), layer + 1.0)
        cache.update(keys, keys * 10, layer)
    return cache


class Prefill(torch.nn.Module):
    def forward(self, x):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(x + layer, x * 10, layer)
        return cache


class Decode(torch.nn.Module):
    def forward(self, x, cache):
        gain = 2 if cache.layers[1].keys.shape[2] % 4 == 0 else 3
        for layer in range(2):
            cache.update(x * gain, x, layer)
        return cache.layers[1].keys.sum(), cache


@pytest.fixture(scope="module")
def programs():
    from transformers.integrations.executorch import register_dynamic_cache_export_support

    if transformers.DynamicCache in pytree.SUPPORTED_NODES:  # An export has its own form of it.
        pytree._deregister_pytree_node(transformers.DynamicCache)
    register_dynamic_cache_export_support()
    x, length = torch.ones(1, 2, 4, 4), {2: Dim.AUTO}
    shapes = {"x": None, "cache": [[length] * 2] * 2}
    return {
        "prefill": torch.export.export(Prefill(), (x,), dynamic_shapes=(length,)),
        "decode": torch.export.export(Decode(), (x, cache_of(8)), dynamic_shapes=shapes),
    }


@pytest.mark.parametrize("strip", [False, True])
def test_a_dynamic_cache_loads_with_its_class(programs, strip):
    x = torch.ones(1, 2, 4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", pt2kit.Pt2Warning)
        data = saved(programs["decode"], strip=strip)
        program = pt2kit.load(io.BytesIO(data))
    for module in (program.module(), pt2kit.load_module(io.BytesIO(data))):
        total, cache = module(x, cache_of(12))
        assert total == Decode()(x, cache_of(12))[0] and cache.get_seq_length() == 16
        with pytest.raises(AssertionError):
            module(x, cache_of(13))
    if not strip:
        torch.testing.assert_close(
            *map(pytree.tree_leaves, (program.example_inputs, (x, cache_of(8))))
        )


def test_samples_that_cannot_be_rebuilt_safely_never_block_a_load(programs):
    with pytest.warns(pt2kit.Pt2Warning, match="sample inputs are left out.*DynamicLayer"):
        program = pt2kit.load(io.BytesIO(stock_saved(programs["decode"])))
    assert program.module()(torch.ones(1, 2, 4, 4), cache_of(12))[1].get_seq_length() == 16


WITHOUT_THE_CLASS = """
    import pickle, sys, torch, pt2kit
    path, again = sys.argv[1:]
    programs = pt2kit.load_pt2(path).exported_programs
    pt2kit.package_pt2(again, exported_programs=programs)
    for modules in (pt2kit.load_modules(path), {k: p.module() for k, p in programs.items()}):
        x = torch.ones(1, 2, 4, 4)
        total, cache = modules["decode"](x, modules["prefill"](torch.ones(1, 2, 8, 4)))
        print(int(total), int(modules["decode"](x, pickle.loads(pickle.dumps(cache)))[0]))
        try:
            modules["decode"](x, modules["prefill"](torch.ones(1, 2, 9, 4)))
        except AssertionError:
            print("refused")
    print("transformers" in sys.modules)
"""


def test_a_dynamic_cache_runs_without_its_class_and_keeps_its_guards(programs, tmp_path):
    path = pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=programs)
    output = run_python(WITHOUT_THE_CLASS, path, again := tmp_path / "again.pt2")
    assert output.split() == ["192", "256", "refused"] * 2 + ["False"]
    module = pt2kit.load(again, model="decode").module()
    assert module(torch.ones(1, 2, 4, 4), cache_of(8))[0] == 192


class Classifier(torch.nn.Module):
    def forward(self, x):
        return transformers.modeling_outputs.QuestionAnsweringModelOutput(start_logits=x + 1)


@pytest.mark.parametrize(("save", "unset"), [(saved, "end_logits"), (stock_saved, "loss")])
def test_a_model_output_stand_in_has_none_for_unset_fields_and_pickles(save, unset, tmp_path):
    (tmp_path / "a.pt2").write_bytes(save(torch.export.export(Classifier(), (torch.ones(2),))))
    write = """
        import pickle, sys, torch, pt2kit
        pickle.dump(pt2kit.load_module(sys.argv[1])(torch.ones(2)), open(sys.argv[2], "wb"))
    """
    read = """
        import pickle, sys
        out = pickle.load(open(sys.argv[1], "rb"))
        print(getattr(out, sys.argv[2]), out.start_logits.tolist(), list(out), hasattr(out, "typo"))
    """
    run_python(write, tmp_path / "a.pt2", tmp_path / "out")
    assert run_python(read, tmp_path / "out", unset) == "None [2.0, 2.0] ['start_logits'] False"


class Tag:
    def __eq__(self, other):
        return type(other) is type(self)

    __hash__ = object.__hash__


class Unit(Tag):
    pass


class Tagged:
    def __init__(self, x):
        self.x = x


pytree.register_pytree_node(
    Tagged,
    lambda tagged: ([tagged.x], [Tag(), Unit()]),
    lambda values, _: Tagged(*values),
    flatten_with_keys_fn=lambda tagged: ([(pytree.GetAttrKey("x"), tagged.x)], [Tag(), Unit()]),
)


def test_a_save_names_all_that_a_load_will_need_trust_for():
    class Net(torch.nn.Module):
        def forward(self, tagged):
            return torch.ops._c10d_functional.wait_tensor(tagged.x)

    program = torch.export.export(Net(), (Tagged(torch.ones(2)),))
    with pytest.warns(pt2kit.Pt2Warning, match="will need trust") as caught:
        data = saved(program)
    (remedy,) = (w.message.remedy for w in caught if "need trust" in str(w.message))
    names = {f"{__name__}.Tag", f"{__name__}.Unit", "_c10d_functional::wait_tensor"}
    assert remedy.options == {"trust": names}
    assert pt2kit.load_module(io.BytesIO(data), trust=names)(Tagged(torch.ones(2))).sum() == 2
    for name in names:
        with pytest.raises(pt2kit.errors.UntrustedError):
            pt2kit.load_module(io.BytesIO(data), trust=names - {name})
