"""A model's tokenizer or preprocessor as files, tried against transformers' own."""

from __future__ import annotations

import itertools
import json
from typing import Any, Final

import numpy as np
import tokenizers
import torch

from pt2kit.errors import UnsupportedError, quote
from pt2kit.tasks.card import CHAT_TEMPLATE, TOKENIZER, Card, ImageSteps
from pt2kit.tasks.optional import optional_module
from pt2kit.tasks.pictures import pixels_of
from pt2kit.tasks.texts import FIELDS, TextEncoder

TEXTS: Final = (
    "The ferry from Oslo reached Copenhagen at 9:40, and Zoë walked to the café.",
    "What is a comet made of?",
    "Bread needs flour, water, salt and time. A slow rise in a cool room gives it more flavour "
    "than a fast one, and a hot oven gives it a crust that sings as it cools.",
)
#: Wide and tall, so that margins are odd and even. Each is a height and a width.
_PICTURES: Final = ((301, 413), (467, 290), (120, 163), (333, 500), (375, 500), (256, 259))


def tokenizer_files(tokenizer: Any, card: Card, *, is_lower_case: bool = False) -> dict[str, Any]:
    """The tokenizer and any chat template, once they are seen to give transformers' tokens."""
    if not hasattr(tokenizer, "backend_tokenizer") or not FIELDS.keys() >= set(card.inputs):
        raise _needs_python(tokenizer, card)
    own = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    own.no_padding()
    own.no_truncation()
    if is_lower_case:
        steps = [tokenizers.normalizers.Lowercase(), own.normalizer]
        own.normalizer = tokenizers.normalizers.Sequence([one for one in steps if one is not None])
    if card.task != "text-generation":
        own.enable_truncation(card.max_length, direction=tokenizer.truncation_side)
    if card.task != "text-generation" and tokenizer.pad_token is not None:
        own.enable_padding(
            direction=tokenizer.padding_side,
            pad_id=tokenizer.pad_token_id,
            pad_type_id=tokenizer.pad_token_type_id,
            pad_token=tokenizer.pad_token,
        )
    files = {TOKENIZER: own.to_str()}
    text = TEXTS[0].lower() if is_lower_case else TEXTS[0]
    if card.task == "text-generation" and tokenizer.chat_template:
        files[CHAT_TEMPLATE] = tokenizer.get_chat_template()
        chat = [{"role": "user", "content": text}]
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        is_same = TextEncoder(files, card).prompt_tokens(text) == expected["input_ids"]
    else:
        pair = (text, text) if card.task in ("reranking", "text-classification") else (text,)
        most = card.max_length if own.truncation else None
        expected = tokenizer(
            *pair, truncation=bool(most), max_length=most, return_attention_mask=True
        )
        encoding = own.encode(*pair)
        is_same = all(getattr(encoding, FIELDS[name]) == expected[name] for name in card.inputs)
    if not is_same:
        raise _needs_python(tokenizer, card)
    return files


def _needs_python(tokenizer: Any, card: Card) -> UnsupportedError:
    return UnsupportedError(
        f"The {type(tokenizer).__name__} of {quote(card.source)} does not fit in {TOKENIZER}.",
        "Load the model in a function of your own, and export that.",
    )


def sample_pictures() -> list[Any]:
    image = optional_module("PIL.Image", "pillow")
    random = np.random.default_rng(0)
    return [image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in _PICTURES]


def settings_of(processor: Any) -> dict[str, Any]:
    return json.loads(processor.to_json_string())


def image_steps(processor: Any) -> ImageSteps | None:
    """Find the steps that give the processor's own pixels, as each has its own rules."""

    def processed(picture: Any) -> torch.Tensor:
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    image = optional_module("PIL.Image", "pillow")
    black, white = (processed(image.new("RGB", (300, 300), name)) for name in ("black", "white"))
    if len(black) != 3:
        return None
    shift = black[:, 0, 0].double()
    scale = (white[:, 0, 0] - shift) / 255
    settings = settings_of(processor)
    share = settings.get("data_config", settings).get("crop_pct") or 224 / 256
    size = settings.get("size") or {}
    crop = black.shape[1], black.shape[2]
    wider = int(crop[0] / share), int(crop[1] / share)
    sizes = [size.get("shortest_edge"), wider[0], crop, wider]
    if "height" in size:
        sizes.insert(0, (size["height"], size["width"]))
    expected = [(picture, processed(picture)) for picture in sample_pictures()]
    for resize, resample, rounds_margin in itertools.product(
        filter(None, sizes), image.Resampling, (False, True)
    ):
        steps = ImageSteps(
            resize=resize,
            resample=int(resample),
            crop=crop,
            rounds_margin=rounds_margin,
            scale=tuple(scale.tolist()),
            shift=tuple(shift.tolist()),
        )
        if all(_is_close(pixels_of(picture, steps), pixels) for picture, pixels in expected):
            return steps
    return None


def _is_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), atol=1e-5)
