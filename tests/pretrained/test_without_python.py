"""Real models in C++ programs that have no Python in their process. They are downloaded."""

import runpy
from pathlib import Path

import pytest
import torch
from cpp.building import drive, execute, needs_cmake
from support import import_or_skip

import pt2kit

pytestmark = [
    pytest.mark.slow,
    needs_cmake,
    pytest.mark.filterwarnings("ignore:The models .* share state"),
]
transformers = import_or_skip("transformers")
ROOT = Path(__file__).parents[2]
MODELS = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))


def ids(*sizes):
    return torch.randint(5, 1000, sizes)


def padded():
    return ids(3, 13), (torch.arange(13) < torch.tensor([[13], [7], [10]])).long()


NEW_SIZES = {
    "minilm": padded,
    "distilgpt2": padded,
    "t5_small": lambda: (ids(3, 11), ids(3, 7)),
    "whisper_tiny": lambda: (torch.randn(1, 80, 3000), ids(1, 9)),
    "resnet50": lambda: (torch.randn(3, 3, 224, 224),),
}


def exported(name, path):
    module, args, shapes = MODELS[name]()
    pt2kit.save(torch.export.export(module, args, dynamic_shapes=shapes), path, cpp=True)
    torch.manual_seed(0)
    return module, NEW_SIZES[name]()


@pytest.mark.parametrize("name", NEW_SIZES)
def test_it_gives_eagers_answer_on_new_sizes(name, tmp_path):
    module, inputs = exported(name, path := tmp_path / "model.pt2")
    with torch.no_grad():
        got, want = drive(path, "run", *inputs, mmap=True)["output"], module(*inputs)
    print(f"{name}: the largest error is {(got - want).abs().max():.1e}")
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)


def test_a_training_step_of_minilm_matches_eager(tmp_path):
    module, inputs = exported("minilm", path := tmp_path / "model.pt2")
    got, before = (
        drive(path, "train", *inputs),
        module.state_dict()["model.embeddings.LayerNorm.bias"].clone(),
    )
    (output := module(*inputs)).square().mean().backward()
    torch.optim.SGD(module.parameters(), 1).step()
    trained = {name: one for name, one in module.named_parameters() if one.grad is not None}
    torch.testing.assert_close(got, {"output": output, **trained, "after": module(*inputs)})
    assert not torch.allclose(got["model.embeddings.LayerNorm.bias"], before, atol=1e-4)


def test_smollm2_generates_as_eager_does(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "generate.py"))
    example["package"](path := tmp_path / "llm.pt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["MODEL"])
    chat = [{"role": "user", "content": "Tell me about the Moon."}]
    given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = given["input_ids"][0].tolist()
    tokens = list(map(int, execute("generate", path, 30, *prompt).split()))
    print(repr(tokenizer.decode(tokens)))
    eager = model.generate(**given, max_new_tokens=30, do_sample=False)
    assert tokens == eager[0, len(prompt) :].tolist() and len(tokens) == 30
