"""Package a chat model with its tokenizer, then serve it without transformers.

    python examples/generate.py package llm.pt2
    python examples/generate.py run llm.pt2 "What is the capital of France?" "Name three fruits."

Packaging needs transformers, and downloads the model. Running needs only tokenizers.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import tokenizers
import torch

import pt2kit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
PROMPT = "{prompt}"


class WithCache(torch.nn.Module):
    """From new tokens to the logits of the next one. The cache counts the tokens so far."""

    def __init__(self, model, context):
        from transformers import StaticCache

        super().__init__()
        self.model, config = model, model.config
        self.cache = StaticCache(config=config, max_cache_len=context)
        shape = 1, config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(*shape, model.dtype, model.device)
        for number, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{number}", getattr(layer, name), persistent=False)

    def forward(self, tokens):
        # The cache goes by position, since releases of transformers differ in its name.
        output = self.model(tokens, None, None, self.cache, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1]


def export(model, context=CONTEXT):
    """Two programs of one module, so they have the same weights and the same cache."""
    module = WithCache(model, context).eval()
    length = torch.export.Dim("length", min=1, max=context - 1)
    prompt, token = torch.ones(1, 8, dtype=torch.int64), torch.ones(1, 1, dtype=torch.int64)
    with torch.no_grad():
        programs = {
            "prefill": torch.export.export(module, (prompt,), dynamic_shapes=({1: length},)),
            "decode": torch.export.export(module, (token,)),
        }
    module.cache.reset()  # Exporting has really advanced its count of tokens.
    return programs


def package(path, compiled=False):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": PROMPT}]
    settings = {
        "template": tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
        "end": tokenizer.eos_token_id,
        "context": CONTEXT,
    }
    files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), "settings.json": settings}
    if compiled:
        options = {"package_path": path, "extra_files": files, "share_weights": True}
        pt2kit.aoti_compile_and_package(export(model), **options)
    else:
        pt2kit.package_pt2(
            path, exported_programs=export(model), extra_files=files, strip=True, cpp=True
        )


@torch.no_grad()
def generate(session, tokens, count, end=None):
    """Greedily, from an empty cache."""
    session.reset()
    found = [int(session["prefill"](torch.tensor([tokens])).argmax())]
    while len(found) < count and found[-1] != end:
        found.append(int(session["decode"](torch.tensor([found[-1:]])).argmax()))
    return found


def run(path, prompts, count=30):
    """The tokens and the text of each answer. Each prompt gets a session and a thread."""
    with pt2kit.open(path) as archive:
        files = archive.extra_files
    tokenizer, settings = (
        tokenizers.Tokenizer.from_str(files["tokenizer.json"]),
        files["settings.json"],
    )
    modules = pt2kit.load_modules(path, runtime="auto", mmap=True)

    def answer(prompt):
        tokens = tokenizer.encode(settings["template"].replace(PROMPT, prompt)).ids
        room = min(count, settings["context"] - len(tokens))
        found = generate(modules.new_session(), tokens, room, settings["end"])
        return found, tokenizer.decode(found)

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(answer, prompts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["package", "run"])
    parser.add_argument("path")
    parser.add_argument("prompts", nargs="*", default=["Tell me about the Moon."])
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--compile", action="store_true", help="also package AOTInductor builds")
    options = parser.parse_args()
    if options.action == "package":
        package(options.path, options.compile)
    else:
        for _, text in run(options.path, options.prompts, options.tokens):
            print(text)
