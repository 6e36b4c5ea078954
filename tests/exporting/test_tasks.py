"""Each task on a small random model, against transformers."""

import io
import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.shell import AWKWARD, command, error_of
from exporting.tiny import TEMPLATE, add_steps, text_model, transformers, write_json
from safetensors.torch import save_file
from support import mlp, run_python

import pt2kit
from pt2kit.errors import InputError, Pt2Error, UnsupportedError, UntrustedError
from pt2kit.exporting.preprocessing import image_steps
from pt2kit.tasks.pictures import open_picture, pixels_of

Image = pytest.importorskip("PIL.Image")
EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "Zoë flew to Kyōto."
HEADS = {"num_key_value_heads": 1, "head_dim": 8}


def exported(folder, **options):
    pt2kit.export(folder, folder / "a.pt2", **options)
    return pt2kit.Pipeline(pt2kit.load_modules(folder / "a.pt2"))


def assert_same_labels(ours, theirs):
    assert [one["label"] for one in ours] == [one["label"] for one in theirs]
    scores = [one["score"] for one in theirs]
    assert [one["score"] for one in ours] == pytest.approx(scores, abs=1e-5)


def picture(height, width):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (height, width, 3), np.uint8))


@torch.no_grad()
def test_an_embedding_has_the_models_own_steps(tmp_path):
    model, tokenizer = text_model(tmp_path, "BertModel")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense = {"in_features": 96, "out_features": 5, "bias": False, "activation_function": "Tanh"}
    add_steps(tmp_path, Pooling={"pooling_mode": modes}, Dense=dense, Normalize={})
    weight = torch.randn(5, 96) / 20
    save_file({"linear.weight": weight}, tmp_path / "Dense" / "model.safetensors")
    write_json(
        tmp_path / "sentence_bert_config.json", {"max_seq_length": 32, "do_lower_case": True}
    )
    prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nA model.")

    def expected(text):
        given = tokenizer(f"q: {text.lower()}", truncation=True, max_length=32, return_tensors="pt")
        rows = model(**given).last_hidden_state[0]
        places = torch.arange(1.0, len(rows) + 1)
        parts = [rows[0], rows.amax(0), rows.mean(0), rows.sum(0) / len(rows) ** 0.5]
        vector = (weight @ torch.cat([*parts, places @ rows / places.sum(), rows[-1]])).tanh()
        return pytest.approx((vector / vector.norm()).tolist(), abs=1e-5)

    pipeline = exported(tmp_path)
    assert pipeline(TEXT)["embedding"] == expected(TEXT)
    with pytest.raises(InputError, match="longer than the 32 tokens"):
        pipeline(TEXT * 9)
    module = pt2kit.load_module(tmp_path / "a.pt2")
    padded = tokenizer(["q: a", "q: a longer one"], padding=True, return_tensors="pt")
    assert module(**padded)[0].tolist() == expected("a")
    card = module.extra_files["card.json"]
    assert (card["source"], card["license"], card["task"]) == (tmp_path.name, "mit", "embedding")
    printed = command("run", tmp_path / "a.pt2", "--text", TEXT).out
    assert list(map(float, printed.split())) == expected(TEXT)


def test_text_classification_needs_no_transformers(tmp_path):
    labels = {0: "calm", 1: AWKWARD, 2: "loud"}
    model, tokenizer = text_model(tmp_path, "BertForSequenceClassification", id2label=labels)
    command("export", tmp_path, "-o", path := tmp_path / "a.pt2")
    code = """
        import sys, pt2kit
        sys.modules["transformers"] = None
        from pt2kit.cli import main
        assert main(["run", sys.argv[1], "--text", "One", "--pair", "Two", "--json"]) == 0
        assert pt2kit.check(sys.argv[1]).ok
    """
    (result,) = json.loads(run_python(code, path))["results"]
    theirs = transformers.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    assert_same_labels(result["labels"], theirs([{"text": "One", "text_pair": "Two"}])[0])
    printed = command("run", path, "--text", TEXT).out
    assert "calm" in printed and "\x1b" not in printed
    assert "longer than the 96 tokens" in error_of("run", path, "--text", "a" * 95)
    assert "not valid text" in error_of("run", path, "--text", "caf\udce9")
    assert "takes --text" in error_of("run", path, "--image", "a.png")
    assert "a plan for C++" in command("inspect", path).out


def test_token_classification_joins_tokens_as_transformers_does(tmp_path):
    labels = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC"]))
    model, tokenizer = text_model(tmp_path, "RobertaForTokenClassification", id2label=labels)
    options = {"tokenizer": tokenizer, "aggregation_strategy": "simple"}
    theirs = transformers.pipeline("token-classification", model, **options)(TEXT)
    pipeline = exported(tmp_path)
    ours = pipeline(TEXT)["entities"]
    assert_same_labels(ours, [{**one, "label": one["entity_group"]} for one in theirs])
    assert ours and [one["text"] for one in ours] == [TEXT[o["start"] : o["end"]] for o in theirs]
    pipeline("a" * 92)  # Its positions start at 2.
    with pytest.raises(InputError, match="94 tokens"):
        pipeline("a" * 93)


def test_a_reranker_scores_each_document(tmp_path):
    model, tokenizer = text_model(tmp_path, "BertForSequenceClassification", num_labels=1)
    assert exported(tmp_path).task == "reranking"
    texts = ["--text", "Query", "--text", "One", "--text", TEXT]
    results = command("run", tmp_path / "a.pt2", *texts, "--json").json["results"]
    pairs = tokenizer(["Query"] * 2, ["One", TEXT], padding=True, return_tensors="pt")
    expected = model(**pairs).logits.sigmoid()[:, 0].tolist()
    assert [one["score"] for one in results] == pytest.approx(expected, abs=1e-5)
    assert "a query and a document" in error_of("run", tmp_path / "a.pt2", *texts[:2])


def test_image_classification(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=7)
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.9)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pipeline = exported(tmp_path)
    theirs = transformers.pipeline("image-classification", model, image_processor=processor)
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(50, 81).save(tmp_path / "turned.jpg", exif=turned)
    picture(20, 9).convert("LA").save(tmp_path / "grey.png")
    for path in (tmp_path / "turned.jpg", tmp_path / "grey.png"):
        assert_same_labels(pipeline(path)["labels"], theirs(str(path), top_k=7))
    printed = command("run", tmp_path / "a.pt2", "--image", "-", stdin=path.read_bytes()).out
    assert printed.split()[1::2] == [one["label"] for one in theirs(str(path))]
    assert "cannot be read" in error_of("run", tmp_path / "a.pt2", "--image", tmp_path / "a.pt2")
    with pytest.raises(InputError, match="would be resized"):
        pipeline(Image.new("RGB", (1, 200_000)))
    client = runpy.run_path(str(EXAMPLES / "serve.py"))["create_app"](
        tmp_path / "a.pt2"
    ).test_client()
    upload = {"image": (io.BytesIO(path.read_bytes()), "a.png")}
    assert client.post("/answer", data=upload).json == pipeline(path)


@pytest.mark.parametrize("kind", ["ViT", "DeiT", "Bit", "Levit", "MobileNetV2", "ConvNext", "Beit"])
def test_the_steps_give_a_preprocessors_pixels(kind):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")()
    steps = image_steps(processor)
    for one in (picture(211, 640), picture(99, 37)):
        expected = processor(one, return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(pixels_of(one, steps), expected)


def test_no_steps_are_made_up_for_a_preprocessor_that_does_more():
    assert image_steps(transformers.MobileViTImageProcessorPil()) is None  # It swaps the channels.


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A model whose window is shorter than its cache of 64."""
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = text_model(
        folder,
        "MistralForCausalLM",
        template=TEMPLATE,
        sliding_window=8,
        eos_token_id=None,
        **HEADS,
    )
    model.generation_config.repetition_penalty = 1.3
    model.generation_config.save_pretrained(folder)

    def greedy(text, count, **options):
        messages = [{"role": "user", "content": text}]
        given = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**given, max_new_tokens=count, do_sample=False, **options)
        new = tokens[0, given["input_ids"].shape[1] :].tolist()
        return new, tokenizer.decode(new, skip_special_tokens=True)

    return exported(folder, context=64), folder / "a.pt2", greedy


def test_replies_are_transformers_greedy_ones_in_any_thread(chat):
    pipeline, path, greedy = chat
    prompts = ["", " padded ", TEXT, "{{ 1 + 1 }}"]
    with ThreadPoolExecutor(4) as threads:
        replies = [pipeline.reply(prompt, 30) for prompt in prompts]
        texts = list(threads.map("".join, replies))
    for prompt, reply, text in zip(prompts, replies, texts, strict=True):
        assert (reply.tokens, text) == greedy(prompt, 30) and not reply.is_complete
    assert pt2kit.check(path).ok
    with pytest.raises(InputError, match="No tools"):
        pipeline.reply([{"role": "tool", "content": ""}])


def test_a_reply_stops_at_an_end_token(chat, tmp_path):
    _, path, greedy = chat
    tokens, _ = greedy("Hi", 5)
    card = pt2kit.load_modules(path).extra_files["card.json"] | {"end_tokens": tokens[-1:]}
    pt2kit.set_extra(path, tmp_path / "b.pt2", "card.json", json.dumps(card))
    (result,) = command("run", tmp_path / "b.pt2", "--text", "Hi", "--json").json["results"]
    assert result["is_complete"] and result["tokens"] == tokens[: tokens.index(tokens[-1]) + 1]


def test_an_overrun_of_the_cache_is_told_as_that(chat):
    _, path, _ = chat
    assert "no room for a reply in the cache of 64" in error_of("run", path, "--text", "a" * 56)
    result = command("run", path, "--text", "a" * 40, status=2)
    assert (
        result.out.strip() and "filled the cache of 64" in result.err and "--context" in result.err
    )
    command("run", path, "--text", "a" * 55, "--max-tokens", 1)
    session = pt2kit.load_modules(path)
    session["prefill"](input_ids=torch.ones(1, 63, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="overrun the cache of 64"):
        session["prefill"](input_ids=torch.ones(1, 2, dtype=torch.int64))
    assert session["decode"].cumulative_length_0 == 63


def test_the_examples_generate_and_serve(chat, tmp_path):
    _, path, greedy = chat
    plain = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    pt2kit.set_extra(path, tmp_path / "b.pt2", "chat_template.jinja", plain)
    answers = runpy.run_path(str(EXAMPLES / "generate.py"))["run"](
        tmp_path / "b.pt2", ["A", "B"], 9
    )
    assert answers == [greedy(prompt, 9, repetition_penalty=1.0) for prompt in "AB"]
    client = runpy.run_path(str(EXAMPLES / "serve.py"))["create_app"](path).test_client()
    assert client.post("/reply", data={"text": "A", "max_tokens": 9}).text == greedy("A", 9)[1]
    assert "filled the cache" in client.post("/reply", data={"text": "A"}).text
    assert client.post("/reply", data={"text": "A" * 99}).status_code == 400


def test_a_model_without_a_template_continues_the_text(tmp_path):
    model, tokenizer = text_model(tmp_path, "GPT2LMHeadModel")
    given = tokenizer("a", return_tensors="pt")
    expected = model.generate(**given, max_new_tokens=20, do_sample=False)[0, 1:].tolist()
    pipeline = exported(tmp_path)
    reply = pipeline.reply("a", 20)
    assert "".join(reply) == tokenizer.decode(expected, skip_special_tokens=True)
    with pytest.raises(InputError, match="no tokens"):
        pipeline.reply("")
    with pytest.raises(InputError, match="only 96 positions"):
        exported(tmp_path, context=97)


def test_what_would_be_a_guess_is_refused(tmp_path):
    text_model(tmp_path, "BertModel")
    with pytest.raises(UnsupportedError, match="no known task.*task="):
        exported(tmp_path)
    with pytest.raises(UnsupportedError, match="classifier.bias.*would be random"):
        exported(tmp_path, task="text-classification")
    add_steps(tmp_path, LSTM={})
    with pytest.raises(UnsupportedError, match="step that pt2kit does not know.*LSTM"):
        exported(tmp_path)
    assert not (tmp_path / "a.pt2").exists()
    pt2kit.save(mlp(), tmp_path / "a.pt2")
    with pytest.raises(Pt2Error, match="no extra file 'card.json'"):
        pt2kit.Pipeline(pt2kit.load_modules(tmp_path / "a.pt2"))


def test_remote_code_is_not_run_unasked(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UntrustedError, match="trust_remote_code=True"):
        exported(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_picture_of_16_bits_is_not_clipped():
    shades = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray(shades.astype(np.uint16) * 257).save(file := io.BytesIO(), "PNG")
    assert (np.asarray(open_picture(file)) == shades[..., None]).all()
    with pytest.raises(InputError, match="32-bit numbers"):
        open_picture(Image.fromarray(shades.astype(np.float32)))
