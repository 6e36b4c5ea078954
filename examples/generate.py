"""Export a chat model, then answer several prompts at once without transformers.

    python examples/generate.py package llm.pt2
    python examples/generate.py run llm.pt2 "What is the capital of France?" "Name three fruits."

`pt2kit.Pipeline` does this for one prompt. Here the prompts share the work on their common start.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import tokenizers
import torch
from jinja2.sandbox import ImmutableSandboxedEnvironment

import pt2kit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def package(path):
    pt2kit.export(MODEL, path, context=512)


@torch.no_grad()
def next_token(module, tokens):
    return int(module(input_ids=torch.tensor([tokens])).argmax())


def run(path, prompts, count=30):
    """The tokens and the text of each answer. Each prompt gets a fork and a thread."""
    session = pt2kit.load_modules(path, mmap=True)
    files = session.extra_files
    card = files["card.json"]
    tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(files["chat_template.jinja"], card["special_tokens"])

    def encode(prompt):
        messages = [{"role": "user", "content": prompt}]
        text = template.render(messages=messages, add_generation_prompt=True)
        return tokenizer.encode(text, add_special_tokens=False).ids

    encoded = list(map(encode, prompts))
    columns = zip(*(tokens[:-1] for tokens in encoded), strict=False)
    common = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    if common:  # Such as the system prompt.
        next_token(session["prefill"], common)

    def answer(tokens):
        own = session.fork()
        found = [next_token(own["prefill"], tokens[len(common) :])]
        while len(found) < count and found[-1] not in card["end_tokens"]:
            found.append(next_token(own["decode"], found[-1:]))
        return found, tokenizer.decode(found)

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(answer, encoded))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["package", "run"])
    parser.add_argument("path")
    parser.add_argument("prompts", nargs="*", default=["Tell me about the Moon."])
    parser.add_argument("--tokens", type=int, default=30)
    options = parser.parse_args()
    if options.action == "package":
        package(options.path)
    else:
        for _, text in run(options.path, options.prompts, options.tokens):
            print(text)
