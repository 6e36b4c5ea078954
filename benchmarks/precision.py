"""Size, quality and speed of each precision, beside ONNX Runtime's int8 and llama.cpp's schemes.

python benchmarks/precision.py FOLDER [SUITE...]

FOLDER is that of inference.py. The text is the reference manual in Python, and the pictures are
those that come with scikit-image.
"""

from __future__ import annotations

import argparse
import logging
import math
import os
import re
import runpy
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from inference import CASES, least_times, print_rates
from peers import Files, onnx_engine

import pt2kit

PRECISIONS = ("bfloat16", "int8", "int8-dynamic", "int4")
PICTURES = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina", "camera")
PICTURES += ("coins", "moon", "clock", "brick", "grass", "gravel", "immunohistochemistry")
WINDOW = 256


def _archives(files: Files, original: str, precisions: Iterable[str]) -> dict[str, str]:
    def converter(precision: str) -> Callable[[str], object]:
        return lambda path: pt2kit.convert(original, path, precision=precision, max_error=math.inf)

    return {"float32": original} | {p: files.kept(f"{p}.pt2", converter(p)) for p in precisions}


def _paragraphs() -> list[str]:
    found = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    is_prose = re.compile(r"[A-Z][\w ,;'’()\".-]{120,}\.").fullmatch
    return list(dict.fromkeys(filter(is_prose, found)))


def _table(options: argparse.Namespace, model: str, paths: dict[str, str], quality: dict) -> None:
    """Print a row for each file, with its milliseconds for each case and count of threads."""
    cases = [case for case in CASES if case.model == model]
    rows: dict[str, list[str]] = {name: [] for name in paths}
    for threads in options.threads:
        torch.set_num_threads(threads)
        engines = {name: _engine(path, threads) for name, path in paths.items()}
        for case in cases:
            args = case.inputs()
            calls = {name: lambda one=one, args=args: one(*args) for name, one in engines.items()}
            for name, seconds in least_times(calls, options.seconds).items():
                rows[name].append(f"{1000 * seconds:.3g}")
    heads = [f"{case.label}, {threads}" for threads in options.threads for case in cases]
    print(f"\n| | Size | Mean cosine | Least | {' | '.join(heads)} |")
    for name, path in paths.items():
        cosines = f"{quality[name].mean():.4f} | {quality[name].min():.4f}"
        print(f"| {name} | {_share(path, paths)} | {cosines} | {' | '.join(rows[name])} |")


def _share(path: str, paths: dict[str, str]) -> str:
    size = sum(os.path.getsize(one) for one in (path, f"{path}.data") if os.path.exists(one))
    return f"{size / os.path.getsize(paths['float32']):.1%}"


def _engine(path: str, threads: int) -> Callable[..., torch.Tensor]:
    if path.endswith(".pt2"):
        return pt2kit.load_module(path, "fast")
    engine = onnx_engine(path, threads)
    return lambda *args: torch.from_numpy(engine(*(arg.numpy() for arg in args)))


def _cosines(paths: dict[str, str], answer: Callable[[Callable], torch.Tensor]) -> dict:
    found = {name: answer(_engine(path, 1)) for name, path in paths.items()}
    return {name: torch.cosine_similarity(one, found["float32"]) for name, one in found.items()}


def minilm(options: argparse.Namespace) -> None:
    """The cosine of pooled embeddings to those in float32, on 200 sentences."""
    from onnxruntime.quantization import quantize_dynamic

    files = Files("minilm", options.folder)
    paths = _archives(files, files.archive(), PRECISIONS)
    for opset in 20, 23:

        def quantise(path: str, opset: int = opset) -> None:
            import onnx

            model = onnx.load(files.onnx(opset))
            del model.graph.value_info[:]  # Its shape inference contradicts the exporter's.
            # It would take opset 23's Attention for its own operator of that name.
            quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gather"])

        paths[f"ONNX Runtime, opset {opset}"] = files.kept(f"{opset}.int8.onnx", quantise)
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sentences = [one for part in _paragraphs() for one in re.split(r"(?<=\.) (?=[A-Z])", part)]
    chosen = sentences[:: len(sentences) // 200][:200]
    encoded = [tokenizer(one, return_tensors="pt").input_ids for one in chosen]

    def pooled(engine: Callable) -> torch.Tensor:
        return torch.cat([engine(ids, torch.ones_like(ids)).mean(1) for ids in encoded])

    _table(options, "minilm", paths, _cosines(paths, pooled))


def resnet50(options: argparse.Namespace) -> None:
    """The cosine of centred logits to those in float32."""
    import skimage

    files = Files("resnet50", options.folder)
    paths = _archives(files, files.archive(), PRECISIONS)
    pixels = []
    for name in PICTURES:
        picture = torch.from_numpy(getattr(skimage.data, name)()) / 255
        planes = picture.expand(3, -1, -1) if picture.dim() == 2 else picture.permute(2, 0, 1)
        small = torch.nn.functional.interpolate(planes[None], 224, mode="bilinear", antialias=True)
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        pixels.append((small - mean) / spread)

    def centred(engine: Callable) -> torch.Tensor:
        logits = torch.cat(list(map(engine, pixels)))
        return logits - logits.mean(1, keepdim=True)

    _table(options, "resnet50", paths, _cosines(paths, centred))


def _smollm2(options: argparse.Namespace) -> tuple[str, dict[str, str]]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
    files = Files("smollm2", options.folder)
    original = files.kept("pt2", example["package"])
    return example["MODEL"], _archives(files, original, ("int8", "int4"))


def perplexity(options: argparse.Namespace) -> None:
    """SmolLM2's on windows of 256 tokens, and that of the same weights in llama.cpp's schemes."""
    import gguf

    name, paths = _smollm2(options)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("\n\n".join(_paragraphs())).input_ids
    windows = torch.tensor(tokens[: options.windows * WINDOW]).view(-1, 1, WINDOW)

    def of(logits_for: Callable[[torch.Tensor], torch.Tensor]) -> str:
        losses = [
            torch.nn.functional.cross_entropy(logits_for(window[:, :-1]), window[0, 1:])
            for window in windows
        ]
        return f"{torch.stack(losses).mean().exp():.2f}"

    def weight_bytes(path: str) -> int:
        with pt2kit.open(path) as archive:
            return sum(size for member, size in archive.members.items() if "/weights/" in member)

    print("\n| | Size | Of the weights alone | Perplexity |")
    for precision, path in paths.items():
        session = pt2kit.load_modules(path, "fast", mmap=True)

        def decoded(window: torch.Tensor, session: pt2kit.Session = session) -> torch.Tensor:
            session.reset()
            steps = [session["decode"](input_ids=token) for token in window.T[:, None]]
            return torch.stack(steps).flatten(1)

        weights = weight_bytes(path) / weight_bytes(paths["float32"])
        print(f"| {precision} | {_share(path, paths)} | {weights:.1%} | {of(decoded)} |")
    for scheme in "F32", "Q8_0", "Q4_0":
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for path, weight in model.named_parameters():
            if weight.dim() == 2:
                # As llama-quantize does for an output layer whose rows do not suit Q6_K.
                own = "Q8_0" if "embed" in path and scheme == "Q4_0" else scheme
                kind = gguf.GGMLQuantizationType[own]
                numbers = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
                weight.copy_(torch.from_numpy(numbers))
        print(f"| {scheme} | | | {of(lambda window, model=model: model(window).logits[0])} |")


def generation(options: argparse.Namespace) -> None:
    """SmolLM2's tokens a second, for a prompt of 128 and for 64 more from an empty cache."""
    _, paths = _smollm2(options)
    del paths["float32"]
    print_rates({name: pt2kit.load_modules(path, "fast") for name, path in paths.items()}, options)


SUITES = {suite.__name__: suite for suite in (minilm, resnet50, perplexity, generation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=6, help="of turns, for each case")
    parser.add_argument("--windows", type=int, default=16, help="of text, for the perplexity")
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program")
    parser.add_argument("--gguf", nargs="+", default=[], help="SmolLM2-135M's files for it")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    for name in options.suites or SUITES:
        SUITES[name](options)


if __name__ == "__main__":
    main()
