"""One command for each pretrained model, against its own library. The models are downloaded."""

import json
import sys

import numpy as np
import pytest
import torch
from cli.shell import command
from support import import_or_skip, run_python

pytestmark = pytest.mark.slow
transformers = import_or_skip("transformers")

TEXTS = [
    "Angela Merkel met engineers from Siemens in São Paulo on Tuesday.",
    "How many people live in Berlin?",
    "Berlin had 3.7 million registered inhabitants, which makes it Germany's largest city.",
    "Hi",
]
RECEIVER = """
    import sys
    sys.modules.update(transformers=None, timm=None, torchvision=None)
    import pt2kit
    from pt2kit.cli import main
    assert pt2kit.check(sys.argv[1]).ok
    assert main(["run", *sys.argv[1:], "--json"]) == 0
"""


@pytest.fixture
def answers(name, tmp_path):
    def export_and_run(flag, values, *options):
        command("export", name, "-o", tmp_path / "a.pt2")
        arguments = [part for value in values for part in (flag, value)]
        return json.loads(run_python(RECEIVER, tmp_path / "a.pt2", *arguments, *options))["results"]

    return export_and_run


def assert_close(ours, theirs):
    print(
        f"The largest difference is {np.abs(np.subtract(ours, theirs)).max():.1e}", file=sys.stderr
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def assert_same_labels(ours, theirs, key="label"):
    assert [one["label"] for one in ours] == [one[key] for one in theirs]
    assert_close([one["score"] for one in ours], [one["score"] for one in theirs])


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings(name, answers):
    library = pytest.importorskip("sentence_transformers")
    texts = [*TEXTS, " ".join(TEXTS * 4)]
    ours = [one["embedding"] for one in answers("--text", texts)]
    assert_close(ours, library.SentenceTransformer(name, device="cpu").encode(texts))


@pytest.mark.parametrize("name", ["cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_reranking(name, answers):
    library = pytest.importorskip("sentence_transformers")
    documents = [*TEXTS, " ".join(TEXTS * 4)]
    ours = [one["score"] for one in answers("--text", [TEXTS[1], *documents])]
    pairs = [(TEXTS[1], document) for document in documents]
    assert_close(ours, library.CrossEncoder(name, device="cpu").predict(pairs))


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"])
def test_text_classification(name, answers):
    theirs = transformers.pipeline("text-classification", name, top_k=None)(TEXTS)
    for ours, expected in zip(answers("--text", TEXTS), theirs, strict=True):
        assert_same_labels(ours["labels"], expected)


@pytest.mark.parametrize("name", ["dslim/bert-base-NER"])
def test_token_classification(name, answers):
    theirs = transformers.pipeline("ner", name, aggregation_strategy="simple")(TEXTS[:3])
    for ours, expected in zip(answers("--text", TEXTS[:3]), theirs, strict=True):
        assert_same_labels(ours["entities"], expected, "entity_group")
        spans = [
            [(one["start"], one["end"]) for one in side] for side in (ours["entities"], expected)
        ]
        assert spans[0] == spans[1]


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"]
)
def test_image_classification(name, answers):
    photographs = pytest.importorskip("sklearn.datasets").load_sample_images().filenames
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = transformers.pipeline("image-classification", name, image_processor=processor)
    for ours, path in zip(answers("--image", photographs), photographs, strict=True):
        assert_same_labels(ours["labels"][:5], theirs(str(path)))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_generation(name, answers):
    found = answers("--text", TEXTS[:2], "--max-tokens", 40)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, ours in zip(TEXTS[:2], found, strict=True):
        given = tokenizer(text, return_tensors="pt")
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            given = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
        tokens = model.generate(**given, max_new_tokens=40, do_sample=False)
        expected = tokens[0, given["input_ids"].shape[1] :].tolist()
        assert ours["tokens"] == expected
        assert ours["text"] == tokenizer.decode(expected, skip_special_tokens=True)
