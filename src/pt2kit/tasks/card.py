"""The extra files that `pt2kit.export` writes, and what its card says."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Final, Literal, TypeAlias, TypeVar, get_args

import msgspec

from pt2kit.errors import CorruptArchiveError, Pt2Error, quote

CARD: Final = "card.json"
TOKENIZER: Final = "tokenizer.json"
CHAT_TEMPLATE: Final = "chat_template.jinja"
PREPROCESSOR: Final = "preprocessor_config.json"
LABELS: Final = "labels.json"

TaskName: TypeAlias = Literal[
    "embedding",
    "text-classification",
    "token-classification",
    "reranking",
    "image-classification",
    "text-generation",
]
TASKS: Final[tuple[TaskName, ...]] = get_args(TaskName)
Activation: TypeAlias = Literal["softmax", "sigmoid", "none"]
T = TypeVar("T")


class ImageSteps(msgspec.Struct, frozen=True, kw_only=True):
    """How a picture becomes a tensor: resize it, crop its centre, then scale and shift it."""

    #: The shorter edge, or the height and the width. Bounds on this union crash msgspec 0.23.
    resize: int | tuple[int, int]
    #: One of Pillow's filters, by its number.
    resample: int
    crop: tuple[int, int]
    #: Whether half an odd margin is rounded to even, as torchvision does, and not down.
    rounds_margin: bool
    #: By channel, for values from 0 to 255.
    scale: tuple[float, float, float]
    shift: tuple[float, float, float]


class Card(msgspec.Struct, kw_only=True):
    """Where a model is from, and what is needed around its programs."""

    source: str
    revision: str | None = None
    license: str | None = None
    #: None for a function of the user's.
    task: TaskName | None = None
    #: The keywords of a call.
    inputs: list[str] = []
    #: The most tokens in one text, or in a prompt and its reply.
    max_length: int = 0
    #: What turns logits into scores.
    activation: Activation = "none"
    #: What the model wants before each text.
    prefix: str = ""
    image: ImageSteps | None = None
    #: The variables of the chat template, such as ``eos_token``.
    special_tokens: dict[str, str] = {}
    end_tokens: list[int] = []
    repetition_penalty: float = 1.0


def text_of_file(files: Mapping[str, Any], name: str) -> str:
    """An extra file as text, whether it was stored as that, as bytes or as a JSON value."""
    if name not in files:
        raise Pt2Error(
            f"The archive has no extra file {quote(name)}, which text and pictures need.",
            "Make it with pt2kit export, or call it with tensors.",
        )
    value = files[name]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else json.dumps(value)


def json_of_file(files: Mapping[str, Any], name: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text_of_file(files, name), type=kind)
    except msgspec.DecodeError as error:
        raise unreadable_file(name, error) from error


def unreadable_file(name: str, error: Exception) -> CorruptArchiveError:
    return CorruptArchiveError(
        f"The extra file {quote(name)} is not as pt2kit export writes it: {quote(str(error))}.",
        "Export the model again.",
    )
