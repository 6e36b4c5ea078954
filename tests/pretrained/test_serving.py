"""Real models with a cache that several programs share. They are downloaded."""

import json
import runpy
import shutil
import subprocess
import wave
from pathlib import Path

import pytest
import torch
from support import import_or_skip, run_python

import pt2kit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The models .* share state")]
transformers = import_or_skip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
PROMPTS = ["Tell me about the Moon.", "Explain rain.", "Describe Paris.", "Write a long poem."]
SERVER = """
    import json, runpy, sys, pt2kit
    example, path, prompts = runpy.run_path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    alone, together = (example["run"](path, some) for some in (prompts[:1], prompts))

    def private():
        status = open("/proc/self/status").read()
        return int(status.split("RssAnon:")[1].split()[0]) << 10

    modules = pt2kit.load_modules(path, mmap=True)
    sessions = [modules.new_session() for _ in range(8)]  # These fill what the allocator has spare.
    before = private()
    sessions += [modules.new_session() for _ in range(8)]
    print(json.dumps([alone, together, (private() - before) / 8, "transformers" in sys.modules]))
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_smollm2_generates_as_eager_does_in_four_sessions(tmp_path):
    example, path = runpy.run_path(str(EXAMPLE)), tmp_path / "llm.pt2"
    example["package"](path)
    alone, together, cost, has_transformers = json.loads(
        run_python(SERVER, EXAMPLE, path, *PROMPTS)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["MODEL"])
    for prompt, (tokens, text) in zip([PROMPTS[0], *PROMPTS], alone + together, strict=True):
        chat = [{"role": "user", "content": prompt}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        eager = model.generate(**given, max_new_tokens=30, do_sample=False)
        assert tokens == eager[0, given["input_ids"].shape[1] :].tolist() and len(tokens) == 30
        print(repr(text))
    with pt2kit.open(path) as archive:
        state = sum(one.bytes for one in archive.state)
    print(f"A session adds {cost / 2**20:.1f} MiB for {state / 2**20:.1f} MiB of state")
    assert not has_transformers and 0.9 * state < cost < 1.2 * state


class Whisper(torch.nn.Module):
    """The encoder fills the cache of cross-attention, which the decoder only reads."""

    def __init__(self, model):
        super().__init__()
        self.model, config = model, model.config
        heads = config.decoder_attention_heads
        parts = []
        for length in (64, config.max_source_positions):
            parts.append(transformers.StaticCache(config=config, max_cache_len=length))
            parts[-1].early_initialization(1, heads, config.d_model // heads, torch.float32, "cpu")
        self.cache = transformers.EncoderDecoderCache(*parts)
        self.cache.is_updated = dict.fromkeys(range(config.decoder_layers), True)
        for number, layer in enumerate(layer for part in parts for layer in part.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{number}", getattr(layer, name), persistent=False)

    def forward(self, given):
        whisper, cross = self.model.model, self.cache.cross_attention_cache.layers
        if given.is_floating_point():
            heard = whisper.encoder(given).last_hidden_state
            for layer, cached in zip(whisper.decoder.layers, cross, strict=True):
                attention, shape = layer.encoder_attn, (1, -1, *cached.keys.shape[1::2])
                cached.keys.copy_(attention.k_proj(heard).view(shape).transpose(1, 2))
                cached.values.copy_(attention.v_proj(heard).view(shape).transpose(1, 2))
            return heard
        unused = torch.zeros(1, cross[0].keys.shape[2], self.model.config.d_model)
        hidden = whisper.decoder(
            given, encoder_hidden_states=unused, cache=self.cache, use_cache=True
        )
        return self.model.proj_out(hidden.last_hidden_state)[0, -1]


def spoken(text, path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        rate, data = file.getframerate(), bytearray(file.readframes(file.getnframes()))
    samples = torch.frombuffer(data, dtype=torch.int16)[None, None] / 32768
    return torch.nn.functional.interpolate(samples, scale_factor=16000 / rate, mode="linear")[0, 0]


@pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="needs espeak-ng to speak")
@torch.no_grad()
def test_whisper_transcribes_as_an_encoder_and_a_cached_decoder(tmp_path):
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    whisper, samples = (
        Whisper(model),
        {"encoder": torch.zeros(1, 80, 3000), "decoder": torch.tensor([[1]])},
    )
    programs = {key: torch.export.export(whisper, (sample,)) for key, sample in samples.items()}
    whisper.cache.self_attention_cache.reset()  # Exporting has advanced it.
    modules = pt2kit.load_modules(
        pt2kit.package_pt2(tmp_path / "a.pt2", exported_programs=programs)
    )
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    start, end = processor.tokenizer.convert_tokens_to_ids(start), model.config.eos_token_id
    for sentence, word in (
        ("Hello, how are you today?", "today"),
        ("Please open the door.", "door"),
    ):
        sound = spoken(sentence, tmp_path / "a.wav").numpy()
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        modules.reset()
        modules["encoder"](features)
        ours, eager = list(start), list(start)
        for token in start[:-1]:
            modules["decoder"](torch.tensor([[token]]))
        while ours[-1] != end and len(ours) < 40:
            ours.append(int(modules["decoder"](torch.tensor([ours[-1:]])).argmax()))
            logits = model(
                features, decoder_input_ids=torch.tensor([eager]), use_cache=False
            ).logits
            eager.append(int(logits[0, -1].argmax()))
        print(text := processor.tokenizer.decode(ours, skip_special_tokens=True))
        assert ours == eager and word in text.lower()
